"""New items on their way into the lists of old ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from lcmd_dask.store import Array, Draft, Table, schema

_CHUNK = 1 << 13


@dataclass(frozen=True)
class ReverseEdges:
    """Each task sorts its edges by old row, so a `block` of the `old` rows reads only its own."""

    draft: Draft
    old: int
    block: int

    def _array(self, names: schema.ListNames, task: range, count: int) -> Array:
        """A row for each edge: the old row, the new row, and the bits of the value."""
        path = f"{self.draft.path}/to_{names.rows}-{task.start}"
        return Array(self.draft.folder, path, (count, 3), "int32", (_CHUNK, 3))

    def post(
        self,
        names: schema.ListNames,
        task: range,
        own: np.ndarray,
        rows: np.ndarray,
        values: np.ndarray,
    ) -> list[int]:
        """Edges to own[i] from the old ones among rows[i]. Returns the bounds of each block's."""
        edges = np.stack(np.broadcast_arrays(rows, own[:, None], values.view(np.int32)), axis=-1)
        edges = edges[rows < self.old]
        blocks = edges[:, 0] // self.block
        self._array(names, task, len(edges)).write(0, edges[np.argsort(blocks, kind="stable")])
        return [0, *np.bincount(blocks, minlength=-(-self.old // self.block)).cumsum().tolist()]

    def by_block(
        self, names: schema.ListNames, tasks: list[range], bounds: Sequence[list[int]]
    ) -> list[Table | None]:
        cuts = [
            [self._array(names, task, own[-1]).cut(range(*ends)) for ends in pairwise(own)]
            for task, own in zip(tasks, bounds, strict=True)
        ]
        filled = (tuple(filter(len, block)) for block in zip(*cuts, strict=True))
        return [Table(parts) if parts else None for parts in filled]
