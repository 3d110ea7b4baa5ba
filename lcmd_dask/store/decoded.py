"""Decoded chunks, which a worker keeps from task to task: nearby blocks share most of a halo."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterable

import numpy as np

from lcmd_dask.tuning import TUNING

# A chunk that gives a block only a few rows is far from it, and the next will hardly need it.
_WORTHWHILE_SHARE = 1 / 8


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
