"""A loopback relay in front of the test's S3 server, for what Amazon does and SeaweedFS does not.

The answers follow Amazon's API reference: `SlowDown` is a 503; an archived object can be listed
and looked at, but reading it is a 403 `InvalidObjectState`; without the right to list, a missing
key is a 403 too; and a key may hold any text, so the console's folders are keys that end in `/`.
"""

import threading
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

from tests.support.services import BUCKET

_DENIED = 403, "AccessDenied", "Access Denied"
_ARCHIVED = 403, "InvalidObjectState", "The operation is not valid for the object's storage class"
_OBJECT = (
    "<Contents><Key>{}</Key><LastModified>2026-01-01T00:00:00.000Z</LastModified>"
    '<ETag>"0"</ETag><Size>{}</Size></Contents>'
)


class Relay(ThreadingHTTPServer):
    """Set its attributes to change how the bucket behaves. Keys are given as s3:// URLs."""

    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.url = urlsplit(upstream).netloc, f"http://127.0.0.1:{self.server_port}"
        self.throttled_until, self.throttled_names, self.refused = 0, "", 0
        self.unlistable, self.archived, self.only_listed = None, set(), set()

    def throttle(self, seconds, names=""):
        self.throttled_until, self.throttled_names = time.monotonic() + seconds, names

    def listed(self, prefix, delimiter):
        """The entries that a listing gains."""
        for key in (url.removeprefix(f"s3://{BUCKET}/") for url in self.only_listed):
            if key.startswith(prefix):
                folder, slash, _ = key.removeprefix(prefix).partition("/")
                if delimiter and slash:
                    yield f"<CommonPrefixes><Prefix>{prefix}{folder}/</Prefix></CommonPrefixes>"
                else:
                    yield _OBJECT.format(escape(key), 0 if key.endswith("/") else 100)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers.items():
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        length = headers.get("Content-Length", 0) if self.command == "HEAD" else len(body)
        self.send_header("Content-Length", length)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def refuse(self, status, code, message):
        self.server.refused += 1
        text = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
        self.answer(status, {}, text.encode())

    def relay(self):
        relay, parts = self.server, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        query = {name: values[0] for name, values in parse_qs(parts.query).items()}
        listing, prefix = "list-type" in query, query.get("prefix", "")
        url = f"s3://{BUCKET}/{prefix}" if listing else f"s3:/{unquote(parts.path)}"
        hidden = relay.unlistable and url.startswith(relay.unlistable)
        if time.monotonic() < relay.throttled_until and relay.throttled_names in url:
            return self.refuse(503, "SlowDown", "Please reduce your request rate.")
        if listing and hidden:
            return self.refuse(*_DENIED)
        if self.command == "GET" and url in relay.archived:
            return self.refuse(*_ARCHIVED)
        with closing(HTTPConnection(relay.upstream)) as connection:
            connection.request(self.command, self.path, body, dict(self.headers))
            reply = connection.getresponse()
            data = reply.read()
        if hidden and reply.status == 404:
            return self.refuse(*_DENIED)
        if listing and "continuation-token" not in query:
            more = "".join(relay.listed(prefix, query.get("delimiter")))
            data = data.replace(b"</ListBucketResult>", f"{more}</ListBucketResult>".encode())
        return self.answer(reply.status, reply.headers, data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


@contextmanager
def relaying(upstream):
    with Relay(upstream) as relay:
        threading.Thread(target=relay.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield relay
        finally:
            relay.shutdown()
