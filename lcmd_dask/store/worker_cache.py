"""Decoded chunks, which a worker keeps from task to task: nearby blocks share most of a halo.

Pages of a bucket's objects, which a worker keeps on its own disk from task to task.

How a task reads through its worker's caches, and has its writes to a bucket sent behind it.

Outside a task, these are plain reads and writes.
"""

import os
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np

from lcmd_dask.filesystem import Folder, thread_map
from lcmd_dask.ranges import merge_ranges, split_batches
from lcmd_dask.tuning import TUNING

# A chunk that gives a block only a few rows is far from it, and the next will hardly need it.
_WORTHWHILE_SHARE = 1 / 8

PAGE_BYTES = 256 << 10
PAGE_CACHE_CONFIG_KEY = "lcmd.cache"

# Bytes that take about as long to fetch as to ask for.
_GAP_IN_A_BUCKET = 64 << 10
_WRITES_AT_ONCE = 8
# So many tasks of a worker may wait for their writes, each for so many bytes, while others run.
_TASKS_ASIDE, _BYTES_ASIDE = 4, 8 << 20
_places_aside = threading.Semaphore(_TASKS_ASIDE)
_may_wait = ContextVar("may_wait", default=True)


def is_worth_caching(shares: np.ndarray, table_bytes: int) -> np.ndarray:
    """Marks the chunks to keep, by the share of each one's rows that is wanted."""
    return (shares >= _WORTHWHILE_SHARE) | (2 * table_bytes <= TUNING.chunk_cache_bytes)


class ChunkCache:
    """The chunks that were used last. They are shared, so none may be written to."""

    def __init__(self) -> None:
        self._turn, self._bytes = threading.Lock(), 0
        self._chunks = OrderedDict[Hashable, np.ndarray]()

    def get(self, keys: Iterable[Hashable]) -> list[np.ndarray | None]:
        found = []
        with self._turn:
            for key in keys:
                if (chunk := self._chunks.get(key)) is not None:
                    self._chunks.move_to_end(key)
                found.append(chunk)
        return found

    def put(self, key: Hashable, chunk: np.ndarray) -> None:
        # The size of text is not known.
        if chunk.dtype.hasobject:
            return
        with self._turn:
            self._bytes += chunk.nbytes * (self._chunks.setdefault(key, chunk) is chunk)
            while self._bytes > TUNING.chunk_cache_bytes:
                self._bytes -= self._chunks.popitem(last=False)[1].nbytes

    def close(self) -> None:
        with self._turn:
            self._chunks.clear()
            self._bytes = 0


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


_pages, _chunks = PageCache(), ChunkCache()


def _free_caches() -> None:
    _pages.close()
    _chunks.close()


class _IdleTimer:
    """Gives the caches' space back when no task has run for a while."""

    def __init__(self) -> None:
        self._turn, self._running = threading.Lock(), 0
        self._timer: threading.Timer | None = None

    def __enter__(self) -> None:
        with self._turn:
            self._running += 1
            if self._timer:
                self._timer.cancel()

    def __exit__(self, *_: object) -> None:
        with self._turn:
            self._running -= 1
            if not self._running:
                self._timer = threading.Timer(TUNING.cache_idle_seconds, _free_caches)
                self._timer.daemon = True
                self._timer.start()


_using_caches = _IdleTimer()


@dataclass
class _Task:
    run: str
    pool: ThreadPoolExecutor
    # With the size of each.
    writes: list[tuple[Future, int]] = field(default_factory=list)


_task: ContextVar[_Task | None] = ContextVar("task", default=None)


class _NotAtHandError(Exception):
    """A read would have to ask the bucket."""


@contextmanager
def task_io_scope(run: str, step_aside: Callable[[], None] | None = None) -> Iterator[None]:
    """Ends when all that was written has arrived. Only tasks of one `run` share what is cached.

    A task must not read what it has written. `step_aside` lets the next begin meanwhile.
    """
    with _using_caches, ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(_WRITES_AT_ONCE))
        token = _task.set(task := _Task(run, pool))
        try:
            yield
        finally:
            _task.reset(token)
        unsent = sum(size for write, size in task.writes if not write.done())
        if step_aside and 0 < unsent <= _BYTES_ASIDE and _places_aside.acquire(blocking=False):
            stack.callback(_places_aside.release)
            step_aside()
        for write, _ in task.writes:
            write.result()


def write_behind(folder: Folder, key: str, data: bytes) -> None:
    if not (folder.is_remote and (task := _task.get())):
        folder.put(key, data)
        return
    if len(task.writes) == _WRITES_AT_ONCE:
        task.writes.pop(0)[0].result()
    task.writes.append((task.pool.submit(folder.put, key, data), len(data)))
    for number, page in enumerate(split_batches(memoryview(data), PAGE_BYTES)):
        _pages.put((task.run, folder.url, key, number), page)


def _through_pages(
    run: str, folder: Folder, key: str, spans: list[range], ahead: int
) -> list[memoryview]:
    wanted = [
        [
            (
                number,
                range(max(span.start - number * PAGE_BYTES, 0), span.stop - number * PAGE_BYTES),
            )
            for number in range(span.start // PAGE_BYTES, -(-span.stop // PAGE_BYTES))
        ]
        for span in spans
    ]
    found: dict[tuple[int, range], bytes | memoryview] = {}
    missing = set[int]()
    for number, part in (piece for pieces in wanted for piece in pieces):
        if (kept := _pages.get((run, folder.url, key, number), part)) is None:
            missing.add(number)
        else:
            found[number, part] = kept
    if missing and not _may_wait.get():
        raise _NotAtHandError
    if 0 in missing:
        missing.update(range(-(-ahead // PAGE_BYTES)))
    runs = merge_ranges(
        range(number * PAGE_BYTES, (number + 1) * PAGE_BYTES) for number in sorted(missing)
    )
    fetched = {
        span.start // PAGE_BYTES + number: page
        for span, data in zip(runs, folder.get_spans(key, runs), strict=True)
        for number, page in enumerate(split_batches(data, PAGE_BYTES))
    }
    for number, page in fetched.items():
        _pages.put((run, folder.url, key, number), page)
    return [
        memoryview(
            b"".join(
                found.get((number, part)) or fetched.get(number, b"")[part.start : part.stop]
                for number, part in pieces
            )
        )
        for pieces in wanted
    ]


def read_byte_ranges(
    folder: Folder, key: str, ascending: Sequence[range], ahead: int = 0
) -> list[memoryview]:
    """The bytes of each span. One that passes the end of the file is short.

    A task that has to ask a bucket for the start of the file asks for `ahead` bytes of it.
    """
    task = _task.get() if folder.is_remote else None
    runs = merge_ranges(ascending, _GAP_IN_A_BUCKET if folder.is_remote else 0)
    data = (
        _through_pages(task.run, folder, key, runs, ahead) if task else folder.get_spans(key, runs)
    )
    found, number = [], 0
    for span in ascending:
        number += span.stop > runs[number].stop
        start = span.start - runs[number].start
        found.append(data[number][start : start + len(span)])
    return found


def get_cached_chunks(folder: Folder, path: str, numbers: Sequence[int]) -> list[np.ndarray | None]:
    """What the worker has of an array, for each of the numbers that it was kept under."""
    if not (task := _task.get()):
        return [None] * len(numbers)
    name = f"{task.run} {folder.url}/{path}"
    return _chunks.get([(name, number) for number in numbers])


def cache_chunk(folder: Folder, path: str, number: int, values: np.ndarray) -> None:
    if task := _task.get():
        _chunks.put((f"{task.run} {folder.url}/{path}", number), values)


def read_shards(folder: Folder, read: Callable[..., None], calls: Iterable[tuple]) -> None:
    """`read(*call)` for each call. Only those that must wait for a bucket are worth a thread."""
    if folder.is_remote and _task.get():
        token, tried, calls = _may_wait.set(False), calls, []
        try:
            for call in tried:
                try:
                    read(*call)
                except _NotAtHandError:
                    calls.append(call)
        finally:
            _may_wait.reset(token)
    thread_map(read, calls, folder.is_remote)
