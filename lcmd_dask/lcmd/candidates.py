"""The submatrices on which groups of nearby queries diffuse."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lcmd_dask.kernels.candidates import expand_candidates
from lcmd_dask.kernels.lanes import LANES
from lcmd_dask.kernels.places import RowHashMap, new_hash_keys
from lcmd_dask.kernels.spmm import CsrMatrix, extract_submatrix
from lcmd_dask.spans import split_range
from lcmd_dask.store import CachedListTable, CachedTable, ListTable, TableLike

_GROWTH_ROUNDS = 5


@dataclass(frozen=True)
class CandidateGroup:
    """Queries, their candidates, and each matrix cut to those candidates."""

    queries: range
    candidates: np.ndarray
    query_positions: np.ndarray
    submatrices: list[CsrMatrix]
    values: np.ndarray


def lists_to_csr(matrix: ListTable) -> CsrMatrix:
    count = len(matrix.rows)
    everything = np.arange(count, dtype=np.int32)
    return extract_submatrix(RowHashMap(everything), everything, *matrix.read(range(count)))


def _grow(
    graph: CachedListTable, group: range, limit: int, table: tuple[np.ndarray, np.ndarray]
) -> np.ndarray:
    members, mass = np.asarray(group, np.int32), np.ones(len(group), np.float32)
    for _ in range(_GROWTH_ROUNDS):
        members, mass = expand_candidates(
            members, mass, len(group), *graph.locate(members), limit, *table
        )
    return members


def iter_candidate_groups(
    matrices: list[ListTable],
    rows: range,
    limit: int,
    halo_bytes: int,
    table: TableLike | None = None,
) -> Iterator[CandidateGroup]:
    """Groups of LANES rows, each with up to `limit` candidates grown along the first matrix.

    A group's `values` are its candidates' entries in `table`.
    """
    count = len(matrices[0].rows)
    places, groups = RowHashMap(), split_range(rows, LANES)
    if limit >= count:
        everything = np.arange(count, dtype=np.int32)
        whole = [lists_to_csr(matrix) for matrix in matrices]
        values = table.read() if table else everything
        yield from (
            CandidateGroup(group, everything, np.asarray(group), whole, values) for group in groups
        )
        return
    keys = new_hash_keys(2 * limit * (matrices[0].width + 1))
    sums, row_bytes = np.zeros(len(keys), np.float32), sum(matrix.row_bytes for matrix in matrices)
    around = [
        CachedListTable(matrix, halo_bytes * matrix.row_bytes // row_bytes) for matrix in matrices
    ]
    entries = CachedTable(table, halo_bytes // 16) if table else None
    for group in groups:
        members = _grow(around[0], group, limit, (keys, sums))
        places.assign(members)
        cut = [extract_submatrix(places, *matrix.locate(members)) for matrix in around]
        values = entries.take(members) if entries else members
        yield CandidateGroup(group, members, np.arange(len(group)), cut, values)
