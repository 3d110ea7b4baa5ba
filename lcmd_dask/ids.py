"""Ids in any number, found by their hashes."""

from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.spill import TextSpool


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

    def possible_duplicates(self) -> np.ndarray:
        """Ascending places, among which are those of all ids that occur twice."""
        pairs = np.flatnonzero(self._first[1:] == self._first[:-1])
        return np.union1d(self._order[pairs], self._order[pairs + 1])


class IdList(TextSpool):
    noun = "id"

    def build_index(self) -> IdIndex:
        return IdIndex(self.batches(), len(self))

    def positions_in(self, index: IdIndex) -> np.ndarray:
        return np.concatenate([np.empty(0, np.int32), *map(index.find, self.batches())])

    def require_unique(self) -> "IdList":
        """The same ids. Any that is repeated is refused."""
        suspects, seen = self.build_index().possible_duplicates(), dict[str, int]()
        for row, item in zip(suspects, self[suspects], strict=True):
            if seen.setdefault(item, row) != row:
                raise LcmdError(f"{self.origin}: rows {seen[item]} and {row} share the id {item!r}")
        return self
