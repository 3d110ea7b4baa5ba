"""The caches that a worker keeps from task to task, and its background writes to a bucket.

A task processes one block of rows, and also reads the block's *halo*: the rows of its items'
neighbours. Nearby blocks share most of their halos, so each worker process has two LRU caches:

- `ChunkCache` holds decoded chunks of the store's zarr arrays in memory.
- `PageCache` holds *pages*, which are fixed-size pieces of a bucket's objects, on the local disk.

The executor runs each task inside `task_io_scope`, and `StoreArray` reads and writes through the
other public functions here. Outside such a scope, they are plain reads and writes with no cache.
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
from itertools import chain
from math import ceil
from typing import IO, Any

import numpy as np

from lcmd_dask.filesystem import Folder, thread_map
from lcmd_dask.ranges import merge_ranges, split_batches
from lcmd_dask.tuning import TUNING

# The unit in which tasks fetch a bucket's objects and cache them.
PAGE_BYTES = 256 << 10
# The Dask setting for the size of each worker's page cache.
PAGE_CACHE_CONFIG_KEY = "lcmd.cache"
# A chunk is cached if a read needs at least this share of its rows. If a block needs fewer, the
# chunk's items are far from the block's, so the next block is unlikely to need the chunk.
_MIN_SHARE_TO_CACHE = 1 / 8
# Ranges this close share a request to a bucket. Reading the gap costs about as much as a request.
_MAX_GAP_BYTES = 64 << 10
# Uploads that one task may have in flight.
_MAX_UPLOADS_PER_TASK = 8
# A task that only waits for its uploads can let the worker start another. These limit the number of
# such tasks on a worker, and the unsent bytes that each of them holds.
_MAX_WAITING_TASKS = 4
_MAX_WAITING_BYTES = 8 << 20


class ChunkCache:
    """A thread-safe LRU cache of decoded chunks. The arrays are shared, so do not alter them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._chunks = OrderedDict[Hashable, np.ndarray]()
        self._bytes = 0

    def get(self, keys: Iterable[Hashable]) -> list[np.ndarray | None]:
        """Return the chunk for each key, or None where it is not cached."""
        chunks = []
        with self._lock:
            for key in keys:
                chunk = self._chunks.get(key)
                if chunk is not None:
                    self._chunks.move_to_end(key)
                chunks.append(chunk)
        return chunks

    def put(self, key: Hashable, chunk: np.ndarray) -> None:
        """Add a chunk, unless it is text, whose size in memory is unknown."""
        if chunk.dtype.hasobject:
            return
        with self._lock:
            if key not in self._chunks:
                self._chunks[key] = chunk
                self._bytes += chunk.nbytes
            while self._bytes > TUNING.chunk_cache_bytes:
                _, evicted = self._chunks.popitem(last=False)
                self._bytes -= evicted.nbytes

    def close(self) -> None:
        """Free the memory. The cache can still be used afterwards."""
        with self._lock:
            self._chunks.clear()
            self._bytes = 0


class PageCache:
    """A thread-safe LRU cache of pages. Its file is anonymous, so a crash leaves nothing behind."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None
        # Each page's offset in the file, and its length.
        self._extents = OrderedDict[Hashable, tuple[int, int]]()
        self._max_pages = 0

    def _open(self) -> IO[bytes]:
        """Read the cache's size from Dask's settings, and create its file."""
        import dask.config
        from dask.utils import parse_bytes

        self._max_pages = parse_bytes(dask.config.get(PAGE_CACHE_CONFIG_KEY, "2GiB")) // PAGE_BYTES
        return tempfile.TemporaryFile(dir=dask.config.get("temporary-directory", None))

    def get(self, page: Hashable, part: range) -> bytes | None:
        """Return a range of a page's bytes, cut off at its end, or None if it is not cached."""
        with self._lock:
            if not self._file or page not in self._extents:
                return None
            self._extents.move_to_end(page)
            offset, length = self._extents[page]
            n_bytes = len(range(length)[part.start : part.stop])
            return os.pread(self._file.fileno(), n_bytes, offset + part.start)

    def put(self, page: Hashable, data: Any) -> None:
        """Add or replace a page. A full or read-only disk shrinks the cache, and is no error."""
        with self._lock, suppress(OSError):
            self._file = self._file or self._open()
            if page in self._extents:
                offset, _ = self._extents.pop(page)
            elif len(self._extents) < self._max_pages:
                offset = len(self._extents) * PAGE_BYTES
            elif self._extents:
                _, (offset, _) = self._extents.popitem(last=False)
            else:
                return
            # A failed write can leave a hole in the file, after which a new page's offset would be
            # that of a cached one. So stop the cache from growing, unless the write succeeds.
            max_pages = self._max_pages
            self._max_pages = len(self._extents)
            if os.pwrite(self._file.fileno(), data, offset) == len(data):
                self._extents[page] = (offset, len(data))
                self._max_pages = max_pages

    def close(self) -> None:
        """Free the disk space. The cache can still be used afterwards."""
        with self._lock:
            if self._file:
                self._file.close()
            self._file = None
            self._extents.clear()


_page_cache = PageCache()
_chunk_cache = ChunkCache()


def _free_caches() -> None:
    _page_cache.close()
    _chunk_cache.close()


class _IdleTimer:
    """A context that every task enters. It frees the caches when no task has run for a while."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._n_running = 0
        self._timer: threading.Timer | None = None

    def __enter__(self) -> None:
        with self._lock:
            self._n_running += 1
            if self._timer:
                self._timer.cancel()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._n_running -= 1
            if not self._n_running:
                self._timer = threading.Timer(TUNING.cache_idle_seconds, _free_caches)
                self._timer.daemon = True
                self._timer.start()


@dataclass
class _TaskState:
    """The run that a task belongs to, and its background uploads with the size of each."""

    run_id: str
    upload_pool: ThreadPoolExecutor
    uploads: list[tuple[Future, int]] = field(default_factory=list)


class _CacheMissError(Exception):
    """A read that was limited to the page cache would need a request to the bucket."""


_idle_timer = _IdleTimer()
_waiting_task_slots = threading.Semaphore(_MAX_WAITING_TASKS)
_current_task: ContextVar[_TaskState | None] = ContextVar("current_task", default=None)
# While this is set, a miss in the page cache raises `_CacheMissError`.
_cache_only = ContextVar("cache_only", default=False)


@contextmanager
def task_io_scope(run_id: str, release_thread: Callable[[], None] | None = None) -> Iterator[None]:
    """Turn on caching and background uploads for one task, and wait for its uploads at the end.

    Only tasks with the same `run_id` share cached data. A task must not read what it has written,
    as that may not have arrived. `release_thread` is called if the worker may start another task
    while this one waits.
    """
    with _idle_timer, ExitStack() as stack:
        task = _TaskState(run_id, stack.enter_context(ThreadPoolExecutor(_MAX_UPLOADS_PER_TASK)))
        token = _current_task.set(task)
        try:
            yield
        finally:
            _current_task.reset(token)
        unsent_bytes = sum(size for upload, size in task.uploads if not upload.done())
        if (
            release_thread
            and 0 < unsent_bytes <= _MAX_WAITING_BYTES
            and _waiting_task_slots.acquire(blocking=False)
        ):
            stack.callback(_waiting_task_slots.release)
            release_thread()
        for upload, _ in task.uploads:
            upload.result()


def write_behind(folder: Folder, key: str, data: bytes) -> None:
    """Write a file. A task's write to a bucket goes on in the background, and is cached."""
    task = _current_task.get()
    if not task or not folder.is_remote:
        folder.put(key, data)
        return
    if len(task.uploads) == _MAX_UPLOADS_PER_TASK:
        oldest, _ = task.uploads.pop(0)
        oldest.result()
    task.uploads.append((task.upload_pool.submit(folder.put, key, data), len(data)))
    for number, page in enumerate(split_batches(memoryview(data), PAGE_BYTES)):
        _page_cache.put((task.run_id, folder.url, key, number), page)


def read_byte_ranges(
    folder: Folder, key: str, spans: Sequence[range], prefetch_bytes: int = 0
) -> list[memoryview]:
    """Read ascending byte ranges of a file. A range is cut short at the end of the file.

    If a task has to fetch the start of the file from a bucket, it fetches the first
    `prefetch_bytes` into the page cache with the same request.
    """
    merged = merge_ranges(spans, _MAX_GAP_BYTES if folder.is_remote else 0)
    task = _current_task.get()
    if task and folder.is_remote:
        buffers = _read_through_page_cache(task.run_id, folder, key, merged, prefetch_bytes)
    else:
        buffers = folder.get_spans(key, merged)

    results = []
    number = 0
    for span in spans:
        if span.stop > merged[number].stop:
            number += 1
        start = span.start - merged[number].start
        results.append(buffers[number][start : start + len(span)])
    return results


def _split_into_pages(span: range) -> list[tuple[int, range]]:
    """Return the number of each page that a byte range touches, and the range within that page.

    A range within a page may extend past the page's end.
    """
    pieces = []
    for number in range(span.start // PAGE_BYTES, ceil(span.stop / PAGE_BYTES)):
        page_start = number * PAGE_BYTES
        pieces.append((number, range(max(span.start - page_start, 0), span.stop - page_start)))
    return pieces


def _fetch_pages(
    run_id: str, folder: Folder, key: str, numbers: Iterable[int]
) -> dict[int, memoryview]:
    """Fetch the numbered pages of an object and cache them. Adjacent pages share a request."""
    spans = merge_ranges(
        range(number * PAGE_BYTES, (number + 1) * PAGE_BYTES) for number in sorted(numbers)
    )
    pages = {}
    for span, data in zip(spans, folder.get_spans(key, spans), strict=True):
        for number, page in enumerate(split_batches(data, PAGE_BYTES), span.start // PAGE_BYTES):
            pages[number] = page
            _page_cache.put((run_id, folder.url, key, number), page)
    return pages


def _read_through_page_cache(
    run_id: str, folder: Folder, key: str, spans: list[range], prefetch_bytes: int
) -> list[memoryview]:
    """Assemble byte ranges of an object from cached pages, and fetch the pages that are missing."""
    pieces_by_span = [_split_into_pages(span) for span in spans]
    cached: dict[tuple[int, range], bytes] = {}
    missing = set[int]()
    for number, part in chain.from_iterable(pieces_by_span):
        data = _page_cache.get((run_id, folder.url, key, number), part)
        if data is None:
            missing.add(number)
        else:
            cached[number, part] = data
    if missing and _cache_only.get():
        raise _CacheMissError
    if 0 in missing:
        missing.update(range(ceil(prefetch_bytes / PAGE_BYTES)))
    fetched = _fetch_pages(run_id, folder, key, missing)

    def piece_bytes(number: int, part: range) -> bytes | memoryview:
        # A page beyond the end of the object is neither cached nor fetched.
        return cached.get((number, part)) or fetched.get(number, b"")[part.start : part.stop]

    return [
        memoryview(b"".join(piece_bytes(number, part) for number, part in pieces))
        for pieces in pieces_by_span
    ]


def read_shards(folder: Folder, read: Callable[..., None], calls: Iterable[tuple]) -> None:
    """Run `read(*call)` for each call, where a call reads from one shard (file) of an array.

    Only the calls that need requests to a bucket run on threads. To find those, a task first tries
    each call on the page cache alone, so `read` must be safe to interrupt and run again.
    """
    if folder.is_remote and _current_task.get():
        calls = _try_from_page_cache(read, calls)
    thread_map(read, calls, folder.is_remote)


def _try_from_page_cache(read: Callable[..., None], calls: Iterable[tuple]) -> list[tuple]:
    """Run the reads that the page cache can serve, and return the calls that need the bucket."""
    remaining = []
    token = _cache_only.set(True)
    try:
        for call in calls:
            try:
                read(*call)
            except _CacheMissError:
                remaining.append(call)
    finally:
        _cache_only.reset(token)
    return remaining


def is_worth_caching(shares: np.ndarray, array_bytes: int) -> np.ndarray:
    """Return a mask of the chunks to cache, given the share of each one's rows that a read needs.

    Every chunk is cached if the whole array fits in half of the cache.
    """
    return (shares >= _MIN_SHARE_TO_CACHE) | (2 * array_bytes <= TUNING.chunk_cache_bytes)


def get_cached_chunks(folder: Folder, path: str, numbers: Sequence[int]) -> list[np.ndarray | None]:
    """Return the numbered chunks of the array at `path`, with None for each that is not cached."""
    task = _current_task.get()
    if not task:
        return [None] * len(numbers)
    array_name = f"{task.run_id} {folder.url}/{path}"
    return _chunk_cache.get([(array_name, number) for number in numbers])


def cache_chunk(folder: Folder, path: str, number: int, values: np.ndarray) -> None:
    """Cache a decoded chunk of the array at `path`, if this is called from a task."""
    task = _current_task.get()
    if task:
        _chunk_cache.put((f"{task.run_id} {folder.url}/{path}", number), values)
