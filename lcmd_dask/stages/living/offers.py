"""New items on their way into the lists of old ones.

Each task sorts its offers by the row that they are for, so a block of old rows reads only
its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lcmd_dask.store.arrays import Array, Table
from lcmd_dask.store.draft import Draft

_CHUNK = 1 << 13


def _array(draft: Draft, name: str, count: int) -> Array:
    """A row for each offer: the old row, the new row, and the bits of the value."""
    path = f"{draft.path}/offers-{name}"
    return Array(draft.folder, path, (count, 3), "int32", (_CHUNK, 3))


def post_offers(
    draft: Draft,
    first_new: int,
    block: int,
    name: str,
    own: np.ndarray,
    rows: np.ndarray,
    values: np.ndarray,
) -> list[int]:
    """Offer own[i] to the old ones among rows[i]. Returns the bounds of each block's offers."""
    offers = np.stack(np.broadcast_arrays(rows, own[:, None], values.view(np.int32)), axis=-1)
    offers = offers[rows < first_new]
    blocks = offers[:, 0] // block
    _array(draft, name, len(offers)).write(0, offers[np.argsort(blocks, kind="stable")])
    return [0, *np.bincount(blocks, minlength=-(-first_new // block)).cumsum().tolist()]


@dataclass(frozen=True)
class Offers:
    arrays: Sequence[Array]
    starts: Sequence[Sequence[int]]

    @classmethod
    def gather(cls, draft: Draft, names: list[str], starts: Sequence[list[int]]) -> "Offers":
        pairs = zip(names, starts, strict=True)
        return cls([_array(draft, name, own[-1]) for name, own in pairs], starts)

    def for_block(self, block: int) -> Table | None:
        cuts = [
            array.cut(range(*starts[block : block + 2]))
            for array, starts in zip(self.arrays, self.starts, strict=True)
        ]
        return Table(tuple(filter(len, cuts))) if any(map(len, cuts)) else None
