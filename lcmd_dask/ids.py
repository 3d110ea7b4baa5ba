"""Ids in any number, without a Python string for each in memory."""

import hashlib
import json
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np

from lcmd_dask.errors import LcmdError

_BATCH = 1 << 16
_BYTES_IN_MEMORY = 16 << 20


def _hashes(ids: Sequence[str] | np.ndarray) -> np.ndarray:
    """128 bits for each id: that two of a billion share them has a chance of 10⁻²¹."""
    both = chain(map(hash, ids), map(hash, np.asarray(ids, object) + "#"))
    return np.fromiter(both, np.int64, 2 * len(ids)).reshape(2, -1)


class IdIndex:
    """Finds ids by their hashes, in 20 bytes an id. It holds only in the process that made it."""

    def __init__(self, batches: Iterable[np.ndarray], count: int) -> None:
        self._first, self._second, start = np.empty(count, np.int64), np.empty(count, np.int64), 0
        for batch in batches:
            span = slice(start, start := start + len(batch))
            self._first[span], self._second[span] = _hashes(batch)
        self._order = np.argsort(self._first).astype(np.int32)
        self._first.sort()

    def find(self, ids: Sequence[str] | np.ndarray) -> np.ndarray:
        """Each id's place among the indexed ones, or −1."""
        first, second = _hashes(ids)
        found, pending = np.full(len(ids), -1, np.int32), np.argsort(first)
        at = np.searchsorted(self._first, first[pending])
        while len(pending := pending[: np.searchsorted(at, len(self._first))]):
            alike = self._first[at := at[: len(pending)]] == first[pending]
            same = alike & (self._second[self._order[at]] == second[pending])
            found[pending[same]] = self._order[at[same]]
            pending, at = pending[alike & ~same], at[alike & ~same] + 1
        return found

    def repeated(self) -> np.ndarray:
        """Ascending places, among which are those of all ids that occur twice."""
        pairs = np.flatnonzero(self._first[1:] == self._first[:-1])
        return np.union1d(self._order[pairs], self._order[pairs + 1])


class IdList:
    """Ids as text. Past a few megabytes they lie in a temporary file. `origin` is for messages."""

    def __init__(self, ids: Iterable[Any], origin: str = "ids") -> None:
        self.origin, self._count, self._ends = origin, 0, [0]
        self._file = SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._turn, digest, texts = threading.Lock(), hashlib.sha256(), map(str, ids)
        while batch := list(islice(texts, _BATCH)):
            digest.update(data := self._encoded(batch))
            self._ends.append(self._ends[-1] + self._file.write(data))
            self._count += len(batch)
        self.digest = digest.hexdigest()

    def _encoded(self, batch: list[str]) -> bytes:
        try:
            return json.dumps(batch, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            bad = next(item for item in batch if error.object[error.start] in item)
            raise LcmdError(f"{self.origin}: the id {bad!r} is not valid Unicode") from None

    def __len__(self) -> int:
        return self._count

    def _batch(self, number: int) -> np.ndarray:
        with self._turn:
            self._file.seek(self._ends[number])
            data = self._file.read(self._ends[number + 1] - self._ends[number])
        return np.array(json.loads(data), object)

    def batches(self) -> Iterator[np.ndarray]:
        return map(self._batch, range(len(self._ends) - 1))

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(self.batches())

    def read(self) -> np.ndarray:
        return np.concatenate([np.empty(0, object), *self.batches()])

    def __getitem__(self, place: int) -> str:
        return self._batch(place // _BATCH)[place % _BATCH]

    def where(self, marked: np.ndarray) -> "IdList":
        starts = range(0, len(self), _BATCH)
        kept = (
            self._batch(number)[own]
            for number, start in enumerate(starts)
            if (own := marked[start : start + _BATCH]).any()
        )
        return IdList(chain.from_iterable(kept), self.origin)

    def index(self) -> IdIndex:
        return IdIndex(self.batches(), len(self))

    def places_in(self, index: IdIndex) -> np.ndarray:
        return np.concatenate([np.empty(0, np.int32), *map(index.find, self.batches())])

    def distinct(self) -> "IdList":
        """The same ids. Any that is repeated is refused."""
        suspects, seen = self.index().repeated(), dict[str, int]()
        marked = np.zeros(len(self), bool)
        marked[suspects] = True
        for row, item in zip(suspects, self.where(marked), strict=True):
            if seen.setdefault(item, row) != row:
                raise LcmdError(f"{self.origin}: rows {seen[item]} and {row} share the id {item!r}")
        return self
