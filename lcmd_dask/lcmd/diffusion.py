"""Grow the set of candidates that a group of nearby queries shares.

The submatrices on which groups of nearby queries diffuse.

S = Kᵗ P (Kᵗ)ᵀ, by sparse products only.

Walks over shared candidates, and the cosines between them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from lcmd_dask.kernels.hashtable import RowHashMap, claim_slot, new_hash_keys
from lcmd_dask.kernels.jit import kernel
from lcmd_dask.kernels.simd import LANES, array_sum, prefetch
from lcmd_dask.kernels.sparse import (
    CsrMatrix,
    apply_matrix_power,
    extract_submatrix,
    multiply_panel,
    new_panel,
    one_hot_panel,
    sum_walk_steps,
    transpose_csr,
)
from lcmd_dask.kernels.topk import descending_key, key_index, partition_smallest, top_k_per_column
from lcmd_dask.lcmd.ranking import RankWriter, ScorePanel
from lcmd_dask.ranges import split_range
from lcmd_dask.runtime.blocks import BuildContext
from lcmd_dask.store import CachedListTable, CachedTable, ListTable, StoreArray, TableLike

_ROWS_AHEAD = 8

_GROWTH_ROUNDS = 5

ENTRIES_PER_WALK = 128
_DEGREE_FLOOR = np.float32(0.03)


@kernel
def expand_candidates(
    members: np.ndarray,
    mass: np.ndarray,
    queries: int,
    slots: np.ndarray,
    edge_rows: np.ndarray,
    edge_weights: np.ndarray,
    limit: int,
    keys: np.ndarray,
    sums: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Add to each item the mass that flows to it in one step, and keep the `limit` heaviest.

    The first `queries` members stay first. `slots` says where each member's edges are.
    `keys` and `sums` are a hash table with room for all that is reached, and are left empty.
    """
    width = edge_rows.shape[1]
    used = np.empty(len(members) * (width + 1) + 1, np.uint32)
    for i in range(len(members)):
        used[i] = claim_slot(keys, members[i])
        sums[used[i]] = mass[i]
    count = np.uint64(len(members))
    for i in range(len(members)):
        ahead = slots[min(i + _ROWS_AHEAD, len(members) - 1)]
        for e in (0, width - 1):
            prefetch(edge_rows, ahead, e)
            prefetch(edge_weights, ahead, e)
        targets, weights, own = edge_rows[slots[i]], edge_weights[slots[i]], mass[i]
        for e in range(width):
            slot = claim_slot(keys, targets[e])
            before = sums[slot]
            # The floor keeps a reached item from looking unreached when its mass underflows.
            sums[slot] = before + max(own * weights[e], np.float32(1e-30))
            used[count] = slot
            count += np.uint64(before == 0)

    total = np.int64(count)
    reached, masses = np.empty(total, np.int32), np.empty(total, np.float32)
    for i in range(total):
        slot = used[i]
        reached[i], masses[i], keys[slot], sums[slot] = keys[slot] - 1, sums[slot], 0, 0
    if total <= limit:
        return reached, masses
    bits = masses.view(np.uint32)
    order = np.empty(total, np.uint64)
    for i in range(total):
        order[i] = np.uint64(i) if i < queries else descending_key(bits[i], i)
    partition_smallest(order, total, limit)
    kept = np.zeros(total, np.bool_)
    for key in order[:limit]:
        kept[key_index(key)] = True
    return reached[kept], masses[kept]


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


def _powers(
    graph: CsrMatrix, columns: np.ndarray, steps: int
) -> Iterator[tuple[slice, np.ndarray]]:
    """Kᵗ times the columns, a panel at a time."""
    for span in split_range(columns.shape[1], LANES):
        part, panel = slice(span.start, span.stop), new_panel(len(columns))
        panel[:, : len(span)] = columns[:, part]
        yield part, apply_matrix_power(graph, panel, steps)


def _left_block(
    graph: ListTable, affinity: StoreArray, steps: int, out: StoreArray, block: range
) -> None:
    columns = affinity.read(None, block)
    for part, panel in _powers(lists_to_csr(graph), columns, steps):
        columns[:, part] = panel[:, : part.stop - part.start]
    out.write(0, columns, block.start)


def _right_block(
    graph: ListTable, left: StoreArray, steps: int, ranker: RankWriter, rows: range
) -> None:
    everything = np.arange(len(left), dtype=np.int32)
    panels = _powers(lists_to_csr(graph), left.read(rows).T, steps)
    ranker.write(rows, ((rows[part], everything, panel) for part, panel in panels))


def diffuse_exact(
    context: BuildContext, graph: ListTable, affinity: StoreArray, steps: int, ranker: RankWriter
) -> None:
    """Step 4 on (n, n): Kᵗ P by blocks of columns, then that times (Kᵗ)ᵀ by blocks of rows."""
    left = context.create_square_matrix("left_product")
    context.map_blocks("diffusion", _left_block, graph, affinity, steps, left, part="left")
    context.map_blocks("diffusion", _right_block, graph, left, steps, ranker, part="right")


def _candidate_block(
    matrices: list[ListTable],
    steps: int,
    limit: int,
    halo_bytes: int,
    ranker: RankWriter,
    rows: range,
) -> None:
    def scored() -> Iterator[ScorePanel]:
        for group in iter_candidate_groups(matrices, rows, limit, halo_bytes):
            graph, affinity = group.submatrices
            walks = apply_matrix_power(
                transpose_csr(graph),
                one_hot_panel(len(group.candidates), group.query_positions),
                steps,
            )
            panel = apply_matrix_power(graph, multiply_panel(transpose_csr(affinity), walks), steps)
            yield group.queries, group.candidates, panel

    ranker.write(rows, scored())


def diffuse_on_candidates(
    context: BuildContext,
    graph: ListTable,
    affinity: ListTable,
    steps: int,
    limit: int,
    ranker: RankWriter,
) -> None:
    """Step 4 on submatrices of shape (limit, limit).

    Row q of S is (e_q Kᵗ) P (Kᵗ)ᵀ: out along the graph, one step of P, and back.
    """
    block = partial(_candidate_block, [graph, affinity], steps, limit, context.halo_bytes, ranker)
    context.map_blocks("diffusion", block)


@kernel
def _most_visited(
    visits: np.ndarray, factors: np.ndarray, queries: int, entries: int
) -> tuple[np.ndarray, np.ndarray]:
    for i in range(len(visits)):
        row, factor = visits[i], factors[i]
        for lane in range(len(row)):
            row[lane] = max(row[lane], np.float32(0)) * factor
    return top_k_per_column(visits, queries, entries)


def compute_walk_vectors(
    graph: CsrMatrix, starts: np.ndarray, degrees: np.ndarray, steps: int, entries: int
) -> tuple[np.ndarray, np.ndarray]:
    """The walk from each start as `entries` places and weights: a vector of unit length."""
    visits = sum_walk_steps(transpose_csr(graph), starts, steps)
    # Well-connected items collect visits from everywhere, which says little about the start.
    factors = 1 / np.sqrt(degrees + _DEGREE_FLOOR)
    places, masses = _most_visited(visits, factors, len(starts), entries)
    return places, sqrt_normalise(masses)


@kernel
def sqrt_normalise(masses: np.ndarray) -> np.ndarray:
    roots = np.empty(masses.shape, np.float32)
    for i in range(len(masses)):
        total = max(array_sum(masses[i]), np.float32(1e-35))
        for j in range(masses.shape[1]):
            roots[i, j] = np.sqrt(masses[i, j] / total)
    return roots


def compute_block_walks(
    graph: ListTable,
    degrees: TableLike,
    steps: int,
    entries: int,
    limit: int,
    halo_bytes: int,
    rows: range,
) -> tuple[np.ndarray, np.ndarray]:
    """For the paper's step 4, first half: each row's summed walk on up to `limit` candidates.

    Returns the rows that it visits most and their weights, of shape (rows, entries).
    """
    # A walk that reaches fewer items is filled up with its own row, at weight zero.
    visited = np.repeat(np.asarray(rows, np.int32)[:, None], entries, axis=1)
    weights = np.zeros(visited.shape, np.float32)
    for group in iter_candidate_groups([graph], rows, limit, halo_bytes, degrees):
        part = slice(group.queries.start - rows.start, group.queries.stop - rows.start)
        reached = min(entries, len(group.candidates))
        places, weights[part, :reached] = compute_walk_vectors(
            group.submatrices[0], group.query_positions, group.values, steps, reached
        )
        visited[part, :reached] = group.candidates.take(places)
    return visited, weights
