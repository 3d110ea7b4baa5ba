"""The submatrices on which groups of nearby queries diffuse."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lcmd_dask.kernels.candidates import spread
from lcmd_dask.kernels.lanes import LANES
from lcmd_dask.kernels.places import Places, new_keys
from lcmd_dask.kernels.spmm import Sparse, submatrix
from lcmd_dask.spans import spans
from lcmd_dask.store import Cached, CachedLists, Lists, Rows

_GROWTH_ROUNDS = 5


@dataclass(frozen=True)
class Group:
    """Queries, their candidates, and each matrix cut to those candidates."""

    queries: range
    members: np.ndarray
    own_places: np.ndarray
    matrices: list[Sparse]
    values: np.ndarray


def whole_matrix(matrix: Lists) -> Sparse:
    count = len(matrix.rows)
    everything = np.arange(count, dtype=np.int32)
    return submatrix(Places(everything), everything, *matrix.read(range(count)))


def _grow(
    graph: CachedLists, group: range, limit: int, table: tuple[np.ndarray, np.ndarray]
) -> np.ndarray:
    members, mass = np.asarray(group, np.int32), np.ones(len(group), np.float32)
    for _ in range(_GROWTH_ROUNDS):
        members, mass = spread(members, mass, len(group), *graph.locate(members), limit, *table)
    return members


def candidate_groups(
    matrices: list[Lists], rows: range, limit: int, halo_bytes: int, table: Rows | None = None
) -> Iterator[Group]:
    """Groups of LANES rows, each with up to `limit` candidates grown along the first matrix.

    A group's `values` are its candidates' entries in `table`.
    """
    count = len(matrices[0].rows)
    places, groups = Places(), spans(rows, LANES)
    if limit >= count:
        everything = np.arange(count, dtype=np.int32)
        whole = [whole_matrix(matrix) for matrix in matrices]
        values = table.read() if table else everything
        yield from (Group(group, everything, np.asarray(group), whole, values) for group in groups)
        return
    keys = new_keys(2 * limit * (matrices[0].width + 1))
    sums, row_bytes = np.zeros(len(keys), np.float32), sum(matrix.row_bytes for matrix in matrices)
    around = [
        CachedLists(matrix, halo_bytes * matrix.row_bytes // row_bytes) for matrix in matrices
    ]
    entries = Cached(table, halo_bytes // 16) if table else None
    for group in groups:
        members = _grow(around[0], group, limit, (keys, sums))
        places.assign(members)
        cut = [submatrix(places, *matrix.locate(members)) for matrix in around]
        values = entries.take(members) if entries else members
        yield Group(group, members, np.arange(len(group)), cut, values)
