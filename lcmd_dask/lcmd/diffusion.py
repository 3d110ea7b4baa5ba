"""S = Kᵗ P (Kᵗ)ᵀ, by sparse products only."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.kernels.lanes import LANES
from lcmd_dask.kernels.spmm import (
    CsrMatrix,
    apply_matrix_power,
    multiply_panel,
    new_panel,
    one_hot_panel,
    transpose_csr,
)
from lcmd_dask.lcmd.candidates import iter_candidate_groups, lists_to_csr
from lcmd_dask.lcmd.ranking import RankWriter, ScorePanel
from lcmd_dask.spans import split_range
from lcmd_dask.store import ListTable, StoreArray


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
