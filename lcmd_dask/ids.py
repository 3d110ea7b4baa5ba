"""Lists of item ids, and a compact hash index for looking them up.

A collection may have more ids than fit in memory as Python strings. `IdList` therefore keeps them
in a temporary file, and `IdIndex` maps an id to its position using only the id's hashes.
"""

from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.spill import TextSpool


def _hash_ids(ids: Sequence[str] | np.ndarray) -> np.ndarray:
    """Return two 64-bit hashes of each id, as an array of shape (2, n).

    Among a billion ids, the chance that two agree in both hashes is about 10⁻²¹.
    """
    hashes = chain(map(hash, ids), map(hash, np.asarray(ids, object) + "#"))
    return np.fromiter(hashes, np.int64, 2 * len(ids)).reshape(2, -1)


class IdIndex:
    """A map from ids to their positions, built from `count` ids that arrive in `batches`.

    It takes 20 bytes per id, and 32 while it is being built. It is valid only in the process that
    built it, because Python salts string hashes differently in each process.
    """

    def __init__(self, batches: Iterable[np.ndarray], count: int) -> None:
        self._primary = np.empty(count, np.int64)
        self._secondary = np.empty(count, np.int64)
        start = 0
        for batch in batches:
            stop = start + len(batch)
            self._primary[start:stop], self._secondary[start:stop] = _hash_ids(batch)
            start = stop
        # A slot is an index into the sorted primary hashes. `_positions[slot]` is the id's
        # position, which indexes the unsorted secondary hashes.
        self._positions = np.argsort(self._primary).astype(np.int32)
        self._primary.sort()

    def find(self, ids: Sequence[str] | np.ndarray) -> np.ndarray:
        """Return the position of each id among the indexed ids, or −1 if it is absent."""
        primary, secondary = _hash_ids(ids)
        positions = np.full(len(ids), -1, np.int32)
        pending = np.argsort(primary)
        slots = np.searchsorted(self._primary, primary[pending])
        # An id that matches only a slot's primary hash tries the next slot in the next pass.
        while True:
            n_in_range = np.searchsorted(slots, len(self._primary))
            if n_in_range == 0:
                return positions
            pending, slots = pending[:n_in_range], slots[:n_in_range]
            same_primary = self._primary[slots] == primary[pending]
            matches = same_primary & (self._secondary[self._positions[slots]] == secondary[pending])
            positions[pending[matches]] = self._positions[slots[matches]]
            collides = same_primary & ~matches
            pending, slots = pending[collides], slots[collides] + 1

    def possible_duplicates(self) -> np.ndarray:
        """Return the sorted positions of ids that share a primary hash, as all repeated ids do."""
        slots = np.flatnonzero(self._primary[1:] == self._primary[:-1])
        return np.union1d(self._positions[slots], self._positions[slots + 1])


class IdList(TextSpool):
    """A column of item ids, which moves to a temporary file when it grows large."""

    noun = "id"

    def build_index(self) -> IdIndex:
        """Build an index that maps each of these ids to its position."""
        return IdIndex(self.batches(), len(self))

    def positions_in(self, index: IdIndex) -> np.ndarray:
        """Return the position of each of these ids in `index`, or −1 if it is absent."""
        return np.concatenate([np.empty(0, np.int32), *map(index.find, self.batches())])

    def require_unique(self) -> "IdList":
        """Return this list, or raise `LcmdError` if it repeats an id."""
        suspect_rows = self.build_index().possible_duplicates()
        first_rows: dict[str, int] = {}
        for row, item in zip(suspect_rows, self[suspect_rows], strict=True):
            if item in first_rows:
                raise LcmdError(
                    f"{self.origin}: rows {first_rows[item]} and {row} share the id {item!r}"
                )
            first_rows[item] = row
        return self
