"""A store's distinct items, which are what is clustered, and stages over them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from dask.tokenize import tokenize
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lcmd_dask.compute.runner import Runner
from lcmd_dask.spans import split_range
from lcmd_dask.store import Draft, Snapshot, StoreArray, schema
from lcmd_dask.store.clusters import REMOVED_MARKER
from lcmd_dask.tuning import TUNING

# The vectors of some of the store's rows.
VectorReader = Callable[[np.ndarray], np.ndarray]


def _store(read: VectorReader, out: StoreArray, rows: range) -> None:
    out.write(rows.start, read(np.asarray(rows)))


@dataclass(frozen=True)
class ResumableRunner:
    """With a `draft`, its journal lets a rerun skip the finished tasks."""

    runner: Runner
    draft: Draft | None

    def map(
        self, stage: str, function: Callable[[Any], Any], items: Sequence[Any], *given: Any
    ) -> list[Any]:
        """One task for each item. Noted results count only for the same items and all else `given`.

        The client works those out anew, and on another machine may round them differently.
        """
        name = f"{stage}-{tokenize(items, *given)}"
        journal = self.draft.open_journal(name) if self.draft else None
        return self.runner.map(stage, function, items, journal=journal)

    def materialise(
        self, stage: str, read: VectorReader, count: int, width: int, *given: Any
    ) -> VectorReader:
        """For vectors that are costly to work out, and are read several times."""
        if not self.draft:
            return read
        name = f"{stage}-{tokenize(*given)}"
        out = self.draft.create_array(name, (count, width), "float32", TUNING.clustering_block_rows)
        blocks = split_range(count, TUNING.clustering_block_rows)
        self.map(stage, partial(_store, read, out), blocks, *given)
        return out.take


def _copies(snapshot: Snapshot, span: range) -> np.ndarray:
    """Pairs of rows, one above the other."""
    lists = snapshot.lists(schema.NEIGHBOURS)
    rows = span.start + np.flatnonzero(lists.values.read(span)[:, 0] == 0)
    return np.vstack([rows, lists.take(rows)[0][:, 0] if len(rows) else rows]).astype(np.int32)


def find_distinct_items(
    stages: ResumableRunner, snapshot: Snapshot
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's *node*, which its copies share, or `REMOVED_MARKER`; and each node's first row."""
    count, live = snapshot.n_rows, np.flatnonzero(snapshot.live_mask())
    blocks = split_range(count, TUNING.clustering_block_rows)
    pairs = np.hstack(stages.map("copies", partial(_copies, snapshot), blocks))
    same = connected_components(coo_array((np.ones(pairs.shape[1]), pairs), (count, count)))[1]
    firsts = np.full(count, count, np.int32)
    np.minimum.at(firsts, same[live], live.astype(np.int32))
    rows, nodes = np.sort(firsts[firsts < count]), np.full(count, REMOVED_MARKER, np.int32)
    nodes[live] = np.searchsorted(rows, firsts[same[live]])
    return nodes, rows
