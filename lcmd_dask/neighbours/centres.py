"""The cells' centres as a tree, so that a search reads only the part of them that is near.

Consecutive cells lie together, so a node is simply the mean of a run of the level below.
"""

from dataclasses import replace

import numpy as np

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.kernels.distances import direct_pairwise_distances, paired_distances
from lcmd_dask.kernels.kmeans import centroid_scores
from lcmd_dask.kernels.row_distance import HALF_SQUARED
from lcmd_dask.kernels.selection import argpartition_smallest, argsort_smallest, take_along_rows
from lcmd_dask.spans import split_batches
from lcmd_dask.store import CachedTable, Snapshot, StoreArray, schema
from lcmd_dask.tuning import TUNING

# A query follows fewer nodes than a build, for low latency: this many, or two for each cell.
_BEAM_ALONE = 64
_NODES_A_TASK = 1024
_POINTS_AT_ONCE = 64
_FEW = 48


def _write_means(below: StoreArray, out: StoreArray, nodes: range) -> None:
    branches = TUNING.centre_tree_branches
    centres = below.read(range(nodes.start * branches, nodes.stop * branches))
    firsts = np.arange(0, len(centres), branches)
    counts = np.diff(firsts, append=len(centres))
    out.write(nodes.start, np.add.reduceat(centres, firsts) / counts[:, None])


def _in_order(gaps: np.ndarray, count: int) -> np.ndarray:
    """The columns of each row's `count` lowest, the lowest first."""
    if count <= _FEW:
        return argsort_smallest(gaps, count)
    places = argpartition_smallest(gaps, count)
    return take_along_rows(places, np.argsort(take_along_rows(gaps, places), axis=1, kind="stable"))


def _beam(count: int) -> int:
    return max(TUNING.centre_tree_beam, -(-count // 4))


def build_centroid_tree(context: BuildContext, centres: StoreArray) -> dict[str, StoreArray]:
    levels: dict[str, StoreArray] = {}
    while len(below := centres) > TUNING.centre_tree_top_nodes:
        name = schema.CENTROID_LEVELS.format(len(levels) + 1)
        nodes = replace(
            context, n_rows=-(-len(below) // TUNING.centre_tree_branches), block_size=_NODES_A_TASK
        )
        levels[name] = centres = nodes.create_array(name, below.shape[1])
        nodes.map_blocks("arrange", _write_means, below, centres, part=name)
    return levels


class CentroidTree:
    """Keeps up to `budget` bytes of each level, and uses only some `columns`."""

    def __init__(self, snapshot: Snapshot, budget: int, columns: slice) -> None:
        tables = [snapshot[schema.CELL_CENTROIDS]]
        while (name := schema.CENTROID_LEVELS.format(len(tables))) in snapshot:
            tables.append(snapshot[name])
        self._counts = list(map(len, tables))
        self._levels = [
            CachedTable(table, budget, lambda rows: rows[:, columns]) for table in tables
        ]
        self._top = np.ascontiguousarray(tables[-1].read()[:, columns])

    def __len__(self) -> int:
        return self._counts[0]

    def take(self, cells: np.ndarray) -> np.ndarray:
        return self._levels[0].take(cells)

    def candidate_cells(self, points: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Cells, ascending, with about the `count` nearest to each point among them; and gaps."""
        nodes, gaps = np.arange(len(self._top)), centroid_scores(points, self._top)
        for level, size in zip(self._levels[-2::-1], self._counts[-2::-1], strict=True):
            followed = np.zeros(len(nodes), bool)
            followed[argpartition_smallest(gaps, min(_beam(count), len(nodes)))] = True
            branches = TUNING.centre_tree_branches
            nodes = (nodes[followed, None] * branches + np.arange(branches)).ravel()
            nodes = nodes[nodes < size]
            gaps = centroid_scores(points, level.take(nodes))
        return nodes, gaps

    def nearest_cells(self, points: np.ndarray, count: int) -> np.ndarray:
        """Each point's `count` nearest cells, or all, the nearest first."""
        found, count = [], min(count, len(self))
        for some in split_batches(points, _POINTS_AT_ONCE):
            cells, gaps = self.candidate_cells(some, count)
            found.append(cells[_in_order(gaps, count)])
        return np.vstack(found)

    def nearest_cells_per_query(self, points: np.ndarray, count: int) -> np.ndarray:
        """The same, but each point goes down the tree by itself, so that no other affects it."""
        nodes, count = None, min(count, len(self))
        beam = min(_beam(count), max(2 * count, _BEAM_ALONE))
        gaps = direct_pairwise_distances(HALF_SQUARED, points, self._top)
        for level, size in zip(self._levels[-2::-1], self._counts[-2::-1], strict=True):
            followed = argpartition_smallest(gaps, min(beam, gaps.shape[1]))
            followed = followed if nodes is None else take_along_rows(nodes, followed)
            branches = TUNING.centre_tree_branches
            nodes = (followed[:, :, None] * branches + np.arange(branches)).reshape(len(gaps), -1)
            kept, places = level.locate(nodes.clip(max=size - 1).ravel())
            askers = np.arange(len(nodes)).repeat(nodes.shape[1])
            gaps = paired_distances(HALF_SQUARED, points, kept, askers, places).reshape(nodes.shape)
            gaps[nodes >= size] = np.inf
        best = _in_order(gaps, count)
        return best if nodes is None else take_along_rows(nodes, best)
