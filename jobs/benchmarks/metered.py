"""A bucket to measure against: SeaweedFS, behind a loopback relay that delays and counts."""

import os
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path
from socketserver import BaseRequestHandler, ThreadingTCPServer
from urllib.parse import urlsplit

from datasets import ROOT, WORK

sys.path.append(str(ROOT))
from tests.support.services import BUCKET, s3_server


class Meter(ThreadingTCPServer):
    """Waits `delay` seconds before each request. Bytes are counted with their headers."""

    daemon_threads, request_queue_size = True, 1024

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.upstream, self.delay, self.turn = upstream, 0.0, threading.Lock()
        self.requests, self.bytes = Counter(), Counter()

    def count(self, counter, key, amount=1):
        with self.turn:
            counter[key] += amount

    def taken(self):
        """The counts since the last call."""
        with self.turn:
            taken = {
                "requests": self.requests.total(),
                "methods": dict(self.requests),
                **self.bytes,
            }
            self.requests.clear()
            self.bytes.clear()
        return taken


class _Connection(BaseRequestHandler):
    """HTTP clients take turns with the server, so a request begins where an answer has ended."""

    def handle(self):
        self.answered = True
        with socket.create_connection(self.server.upstream) as upstream:
            for end in (upstream, self.request):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            (
                back := threading.Thread(target=self.pump, args=(upstream, self.request, "read"))
            ).start()
            self.pump(self.request, upstream, "written")
            back.join()

    def pump(self, source, sink, direction):
        meter, buffer = self.server, memoryview(bytearray(1 << 20))
        with suppress(OSError):
            while size := source.recv_into(buffer):
                begins, self.answered = (
                    self.answered and direction == "written",
                    direction == "read",
                )
                if begins:
                    meter.count(meter.requests, bytes(buffer[:8]).split()[0].decode())
                    time.sleep(meter.delay)
                meter.count(meter.bytes, direction, size)
                sink.sendall(buffer[:size])
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


@contextmanager
def metered_bucket():
    """Yields a store's URL and the meter. This process and its children use the bucket."""
    WORK.mkdir(exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=WORK) as folder,
        s3_server(Path(folder), gigabytes=60) as environment,
        Meter(("127.0.0.1", urlsplit(environment["AWS_ENDPOINT_URL"]).port)) as meter,
    ):
        threading.Thread(target=meter.serve_forever, daemon=True).start()
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(
            environment, AWS_ENDPOINT_URL=f"http://127.0.0.1:{meter.server_address[1]}"
        )
        try:
            yield f"s3://{BUCKET}/store", meter
        finally:
            meter.shutdown()
