"""Find exact neighbours from n × n distance matrices.

This serves `mode="exact"`, and inputs that are matrices. Each *measure*, or way of comparing items,
has a matrix, which is written to the store in square *tiles*. `FusedMatrix` reads a weighted sum of
the matrices, the *joint distances*, and each item's nearest neighbours are selected from its row.
"""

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

# A function that computes the tile at (rows, columns).
_TileFunction = Callable[[range, range], np.ndarray]


def compute_distance_matrix(
    context: BuildContext, name: str, fused: FusedMetric, measure: Measure, features: TableLike
) -> tuple[StoreArray, float]:
    """Write one measure's distance matrix, and return it with its largest entry."""
    compute_tile = partial(_distance_tile, fused, measure, features)
    is_expensive = measure.implementation.is_expensive
    return _write_symmetric_matrix(context, name, compute_tile, task_per_tile=is_expensive)


def _distance_tile(
    fused: FusedMetric, measure: Measure, features: TableLike, rows: range, columns: range
) -> np.ndarray:
    row_features = features.read(rows)
    column_features = row_features if rows == columns else features.read(columns)
    return fused.measure_pairwise_distances(measure, row_features, column_features)


def symmetrise_matrix(
    context: BuildContext, name: str, matrix: StoreArray
) -> tuple[StoreArray, float]:
    """Write (D + Dᵀ)/2, and return it with its largest entry. The given matrix is deleted."""
    result = _write_symmetric_matrix(context, name, partial(_symmetrised_tile, matrix))
    context.draft.discard(matrix)
    return result


def _symmetrised_tile(matrix: StoreArray, rows: range, columns: range) -> np.ndarray:
    return (matrix.read(rows, columns) + matrix.read(columns, rows).T) / 2


def _write_symmetric_matrix(
    context: BuildContext, name: str, compute_tile: _TileFunction, task_per_tile: bool = False
) -> tuple[StoreArray, float]:
    """Write a symmetric matrix with a zero diagonal, and return it with its largest entry.

    Only tiles on or above the diagonal are computed, by default in one task per row of tiles.
    """
    out = context.create_square_matrix(name)
    blocks = split_range(context.n_rows, context.block_size)
    tasks = [(rows, blocks[number:]) for number, rows in enumerate(blocks)]
    if task_per_tile:
        tasks = [(rows, [columns]) for rows, column_blocks in tasks for columns in column_blocks]
    maxima = context.map("distances", partial(_write_tiles, compute_tile, out), tasks, part=name)
    return out, max(maxima)


def _write_tiles(
    compute_tile: _TileFunction, out: StoreArray, task: tuple[range, list[range]]
) -> float:
    """Write some tiles of one block of rows, and their transposes. Return the largest entry."""
    rows, column_blocks = task
    largest = 0.0
    for columns in column_blocks:
        tile = compute_tile(rows, columns)
        if rows == columns:
            # Zero the diagonal, but keep the NaN of an item that lacks the measure.
            np.fill_diagonal(tile, tile.diagonal() * 0)
        else:
            out.write(columns.start, tile.T, rows.start)
        out.write(rows.start, tile, columns.start)
        largest = max(largest, float(np.fmax.reduce(tile, axis=None, initial=0)))
    return largest


@dataclass(frozen=True)
class FusedMatrix:
    """The matrix of joint distances, computed from one matrix for each measure as it is read."""

    measures: tuple[Measure, ...]
    matrices: tuple[StoreArray, ...]

    def read(self, rows: range) -> np.ndarray:
        """Return the joint distances from some rows to all items."""
        active = [number for number, measure in enumerate(self.measures) if measure.weight]
        return fuse_distances(
            [self.measures[number] for number in active],
            (self.matrices[number].read(rows) for number in active),
        )

    def iter_local_distances(self, members: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield the distances among the m items in each row of `members`.

        `IvfIndex` has the same method, which yields batches. Here one batch, of shape (rows, m, m),
        covers all the rows.
        """
        local = np.empty((*members.shape, members.shape[1]), np.float32)
        for rows in split_range(len(self.matrices[0]), self.matrices[0].chunks[0]):
            _gather_local_distances(local, members, self.read(rows), rows.start)
        yield slice(None), local


@kernel
def _gather_local_distances(
    local: np.ndarray, members: np.ndarray, band: np.ndarray, start: int
) -> None:
    """Set local[i, a] = D[members[i, a], members[i]], for the rows of D that are in `band`.

    `band` holds consecutive rows of the distance matrix D, from row `start`.
    """
    for i in range(len(members)):
        for a in range(members.shape[1]):
            if start <= members[i, a] < start + len(band):
                local[i, a] = band[members[i, a] - start][members[i]]


def find_matrix_neighbours(
    context: BuildContext,
    name: str,
    distances: FusedMatrix,
    width: int,
    matrix_out: StoreArray | None = None,
) -> ListTable:
    """Write each item's `width` nearest neighbours. Copy the matrix to `matrix_out`, if given."""
    out = context.create_lists(name, width)
    context.map_blocks(
        "neighbours", _select_block_neighbours, distances, out, matrix_out, part=name
    )
    return out


def _select_block_neighbours(
    distances: FusedMatrix, out: ListTable, matrix_out: StoreArray | None, rows: range
) -> None:
    band = distances.read(rows)
    accumulator = KnnAccumulator(np.asarray(rows), out.width)
    accumulator.push(np.arange(band.shape[1]), band)
    out.write(rows.start, *accumulator.result())
    if matrix_out is not None:
        matrix_out.write(rows.start, band)
