"""Pages of a bucket's objects, which a worker keeps on its own disk from task to task."""

import os
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Hashable
from contextlib import suppress
from typing import IO, Any

PAGE_BYTES = 256 << 10
PAGE_CACHE_CONFIG_KEY = "lcmd.cache"


class PageCache:
    """The pages that were used last, in a file without a name, which no kill can leave behind."""

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._file: IO[bytes] | None = None
        # Each page's place in the file, and its length.
        self._places = OrderedDict[Hashable, tuple[int, int]]()
        self._room = 0

    def close(self) -> None:
        with self._turn:
            if self._file:
                self._file.close()
            self._file = None
            self._places.clear()

    def _open(self) -> IO[bytes]:
        import dask.config
        from dask.utils import parse_bytes

        self._room = parse_bytes(dask.config.get(PAGE_CACHE_CONFIG_KEY, "2GiB")) // PAGE_BYTES
        return tempfile.TemporaryFile(dir=dask.config.get("temporary-directory", None))

    def get(self, page: Hashable, part: range) -> bytes | None:
        with self._turn:
            if not self._file or page not in self._places:
                return None
            self._places.move_to_end(page)
            place, length = self._places[page]
            return os.pread(
                self._file.fileno(), len(range(length)[part.start : part.stop]), place + part.start
            )

    def put(self, page: Hashable, data: Any) -> None:
        """A disk that is full or read-only makes the cache smaller, and is no error."""
        with self._turn, suppress(OSError):
            self._file = self._file or self._open()
            if page in self._places:
                place, _ = self._places.pop(page)
            elif len(self._places) < self._room:
                place = len(self._places) * PAGE_BYTES
            elif self._places:
                _, (place, _) = self._places.popitem(last=False)
            else:
                return
            room, self._room = self._room, len(self._places)
            if os.pwrite(self._file.fileno(), data, place) == len(data):
                self._places[page], self._room = (place, len(data)), room
