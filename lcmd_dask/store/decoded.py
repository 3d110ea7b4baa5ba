"""Decoded chunks, which a worker keeps from task to task: nearby blocks share most of a halo."""

import threading
from collections import OrderedDict
from collections.abc import Hashable

import numpy as np

KEPT_BYTES = 96 << 20


class ChunkCache:
    """The chunks that were used last."""

    def __init__(self) -> None:
        self._turn, self._chunks, self._bytes = (
            threading.Lock(),
            OrderedDict[Hashable, np.ndarray](),
            0,
        )

    def get(self, key: Hashable) -> np.ndarray | None:
        with self._turn:
            if key in self._chunks:
                self._chunks.move_to_end(key)
            return self._chunks.get(key)

    def put(self, key: Hashable, chunk: np.ndarray) -> None:
        # The size of text is not known.
        if chunk.dtype.hasobject:
            return
        chunk = chunk.copy()
        with self._turn:
            self._bytes += chunk.nbytes * (self._chunks.setdefault(key, chunk) is chunk)
            while self._bytes > KEPT_BYTES:
                self._bytes -= self._chunks.popitem(last=False)[1].nbytes

    def close(self) -> None:
        with self._turn:
            self._chunks.clear()
            self._bytes = 0
