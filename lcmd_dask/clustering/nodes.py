"""Find a store's distinct items, and run resumable stages of tasks over them.

A store is clustered by *nodes* and not by rows. A node is an item together with its exact copies,
so that copies always share a cluster and count as one point. Removed rows belong to no node.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from dask.tokenize import tokenize
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lcmd_dask.ranges import split_range
from lcmd_dask.runtime.executor import Runner
from lcmd_dask.store import Draft, Snapshot, StoreArray, schema
from lcmd_dask.store.clusters import REMOVED_MARKER
from lcmd_dask.tuning import TUNING

# Takes row numbers of a store, and returns a vector for each.
VectorReader = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class ResumableRunner:
    """A runner that records finished tasks, so that the rerun of an interrupted job skips them.

    They are recorded in `draft`, the store's unpublished next generation. Without a draft, as on a
    read-only or busy store, nothing is recorded.
    """

    runner: Runner
    draft: Draft | None

    def map(
        self, stage: str, function: Callable[[Any], Any], tasks: Sequence[Any], *depends_on: Any
    ) -> list[Any]:
        """Call `function` on each task, and return the results in order.

        Recorded results are reused only if `tasks` and `depends_on` are the same as before. They
        may not be, because a rerun recomputes these arguments, and machines can round differently.
        """
        name = f"{stage}-{tokenize(tasks, *depends_on)}"
        journal = self.draft.open_journal(name) if self.draft else None
        return self.runner.map(stage, function, tasks, journal=journal)

    def materialise(
        self, stage: str, read: VectorReader, shape: tuple[int, int], *depends_on: Any
    ) -> VectorReader:
        """Save the vectors that `read` computes in a temporary array, and return its reader.

        Without a draft, return `read` itself, which computes the vectors again on every call.
        """
        if not self.draft:
            return read
        name = f"{stage}-{tokenize(*depends_on)}"
        array = self.draft.create_array(name, shape, "float32", TUNING.clustering_block_rows)
        blocks = split_range(shape[0], TUNING.clustering_block_rows)
        self.map(stage, partial(_write_block, read, array), blocks, *depends_on)
        return array.take


def _write_block(read: VectorReader, array: StoreArray, rows: range) -> None:
    array.write(rows.start, read(np.asarray(rows)))


@dataclass(frozen=True)
class StoreNodes:
    """The nodes of one generation of a store, and the runner for the tasks that read them."""

    stages: ResumableRunner
    snapshot: Snapshot
    # Each row's node, or `REMOVED_MARKER`.
    node_of_row: np.ndarray
    # Each node's first row that is not removed, in ascending order.
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    @classmethod
    def find(cls, stages: ResumableRunner, snapshot: Snapshot) -> "StoreNodes":
        """Group the rows that are connected by distances of zero."""
        n_rows = snapshot.n_rows
        live = np.flatnonzero(snapshot.live_mask())
        blocks = split_range(n_rows, TUNING.clustering_block_rows)
        pairs = np.hstack(stages.map("copies", partial(_find_copy_pairs, snapshot), blocks))
        _, components = connected_components(
            coo_array((np.ones(pairs.shape[1]), pairs), (n_rows, n_rows))
        )
        # A component without a live row keeps the value `n_rows`, and makes no node.
        first_rows = np.full(n_rows, n_rows, np.int32)
        np.minimum.at(first_rows, components[live], live.astype(np.int32))
        rows = np.sort(first_rows[first_rows < n_rows])
        node_of_row = np.full(n_rows, REMOVED_MARKER, np.int32)
        node_of_row[live] = np.searchsorted(rows, first_rows[components[live]])
        return cls(stages, snapshot, node_of_row, rows)

    def labels_by_row(self, node_labels: np.ndarray) -> np.ndarray:
        """Give each row the label of its node, or `REMOVED_MARKER` if the row is removed."""
        is_removed = self.node_of_row == REMOVED_MARKER
        return np.where(is_removed, REMOVED_MARKER, node_labels[self.node_of_row])


def _find_copy_pairs(snapshot: Snapshot, block: range) -> np.ndarray:
    """Pair rows with their nearest neighbour where that is a copy. The shape is (2, pairs)."""
    lists = snapshot.lists(schema.NEIGHBOURS)
    rows = block.start + np.flatnonzero(lists.values.read(block)[:, 0] == 0)
    if not len(rows):
        return np.empty((2, 0), np.int32)
    neighbours, _ = lists.take(rows)
    return np.vstack([rows, neighbours[:, 0]]).astype(np.int32)
