"""The n × n distance matrices, tile by tile, and neighbour lists from their rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from lcmd_dask.kernels.jit import kernel
from lcmd_dask.kernels.topk import KnnAccumulator
from lcmd_dask.measures.fusion import FusedMetric, fuse_distances
from lcmd_dask.measures.measure import Measure
from lcmd_dask.ranges import split_range
from lcmd_dask.runtime.blocks import BuildContext
from lcmd_dask.store import ListTable, StoreArray, TableLike

_Tiler = Callable[[range, range], np.ndarray]


def _write_tiles(tile_of: _Tiler, out: StoreArray, task: tuple[range, list[range]]) -> float:
    """Write tiles on or above the diagonal, and their mirror images. Returns the largest entry."""
    rows, tiles = task
    largest = 0.0
    for columns in tiles:
        tile = tile_of(rows, columns)
        if rows == columns:
            np.fill_diagonal(tile, tile.diagonal() * 0)  # NaN stays, for a missing measure
        else:
            out.write(columns.start, tile.T, rows.start)
        out.write(rows.start, tile, columns.start)
        largest = max(largest, float(np.fmax.reduce(tile, axis=None, initial=0)))
    return largest


def _symmetric(
    context: BuildContext, name: str, tile_of: _Tiler, costly: bool = False
) -> tuple[StoreArray, float]:
    out, bands = context.create_square_matrix(name), split_range(context.n_rows, context.block_size)
    tasks = [(rows, bands[first:]) for first, rows in enumerate(bands)]
    if costly:
        tasks = [(rows, [columns]) for rows, tiles in tasks for columns in tiles]
    return out, max(context.map("distances", partial(_write_tiles, tile_of, out), tasks, name))


def _mean_tile(matrix: StoreArray, rows: range, columns: range) -> np.ndarray:
    return (matrix.read(rows, columns) + matrix.read(columns, rows).T) / 2


def symmetrise_matrix(
    context: BuildContext, name: str, matrix: StoreArray
) -> tuple[StoreArray, float]:
    """(D + Dᵀ)/2 and its largest entry. The given matrix is deleted."""
    result = _symmetric(context, name, partial(_mean_tile, matrix))
    context.draft.discard(matrix)
    return result


def _feature_tile(
    fused: FusedMetric, measure: Measure, features: TableLike, rows: range, columns: range
) -> np.ndarray:
    own = features.read(rows)
    return fused.measure_pairwise_distances(
        measure, own, own if rows == columns else features.read(columns)
    )


def compute_distance_matrix(
    context: BuildContext, name: str, fused: FusedMetric, measure: Measure, features: TableLike
) -> tuple[StoreArray, float]:
    """One measure's distance matrix and its largest entry."""
    tile_of = partial(_feature_tile, fused, measure, features)
    return _symmetric(context, name, tile_of, measure.implementation.is_expensive)


@kernel
def _fill_local(local: np.ndarray, members: np.ndarray, band: np.ndarray, start: int) -> None:
    for i in range(len(members)):
        for a in range(members.shape[1]):
            if start <= members[i, a] < start + len(band):
                local[i, a] = band[members[i, a] - start][members[i]]


@dataclass(frozen=True)
class FusedMatrix:
    """The weighted sum of the measures' matrices, made as it is read."""

    measures: tuple[Measure, ...]
    matrices: tuple[StoreArray, ...]

    def read(self, rows: range) -> np.ndarray:
        used = [
            (m, array) for m, array in zip(self.measures, self.matrices, strict=True) if m.weight
        ]
        return fuse_distances(
            [measure for measure, _ in used], (array.read(rows) for _, array in used)
        )

    def iter_local_distances(self, members: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """The distances among the items that each row of `members` lists, in one pass."""
        local = np.empty((*members.shape, members.shape[1]), np.float32)
        for band in split_range(len(self.matrices[0]), self.matrices[0].chunks[0]):
            _fill_local(local, members, self.read(band), band.start)
        yield slice(None), local


def _list_block(
    distances: FusedMatrix, out: ListTable, copy: StoreArray | None, rows: range
) -> None:
    band = distances.read(rows)
    nearest = KnnAccumulator(np.asarray(rows), out.width)
    nearest.push(np.arange(band.shape[1]), band)
    out.write(rows.start, *nearest.result())
    if copy:
        copy.write(rows.start, band)


def find_matrix_neighbours(
    context: BuildContext,
    name: str,
    distances: FusedMatrix,
    width: int,
    copy: StoreArray | None = None,
) -> ListTable:
    """Each item's `width` nearest. Also fills `copy` with the blended matrix."""
    out = context.create_lists(name, width)
    context.map_blocks("neighbours", _list_block, distances, out, copy, part=name)
    return out
