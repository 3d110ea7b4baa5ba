"""S = Kᵗ P (Kᵗ)ᵀ, by sparse products only."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.kernels.lanes import LANES
from lcmd_dask.kernels.spmm import Sparse, multiply, new_panel, power, transpose, unit_panel
from lcmd_dask.lcmd.candidates import candidate_groups, whole_matrix
from lcmd_dask.lcmd.ranking import Ranker, Scored
from lcmd_dask.spans import spans
from lcmd_dask.store import Array, Lists


def _powers(graph: Sparse, columns: np.ndarray, steps: int) -> Iterator[tuple[slice, np.ndarray]]:
    """Kᵗ times the columns, a panel at a time."""
    for span in spans(columns.shape[1], LANES):
        part, panel = slice(span.start, span.stop), new_panel(len(columns))
        panel[:, : len(span)] = columns[:, part]
        yield part, power(graph, panel, steps)


def _left_block(graph: Lists, affinity: Array, steps: int, out: Array, block: range) -> None:
    columns = affinity.read(None, block)
    for part, panel in _powers(whole_matrix(graph), columns, steps):
        columns[:, part] = panel[:, : part.stop - part.start]
    out.write(0, columns, block.start)


def _right_block(graph: Lists, left: Array, steps: int, ranker: Ranker, rows: range) -> None:
    everything = np.arange(len(left), dtype=np.int32)
    panels = _powers(whole_matrix(graph), left.read(rows).T, steps)
    ranker.write(rows, ((rows[part], everything, panel) for part, panel in panels))


def diffuse_whole(
    context: BuildContext, graph: Lists, affinity: Array, steps: int, ranker: Ranker
) -> None:
    """Step 4 on (n, n): Kᵗ P by blocks of columns, then that times (Kᵗ)ᵀ by blocks of rows."""
    left = context.square("left_product")
    context.each_block("diffusion", _left_block, graph, affinity, steps, left, part="left")
    context.each_block("diffusion", _right_block, graph, left, steps, ranker, part="right")


def _candidate_block(
    matrices: list[Lists], steps: int, limit: int, halo_bytes: int, ranker: Ranker, rows: range
) -> None:
    def scored() -> Iterator[Scored]:
        for group in candidate_groups(matrices, rows, limit, halo_bytes):
            graph, affinity = group.matrices
            walks = power(transpose(graph), unit_panel(len(group.members), group.own_places), steps)
            panel = power(graph, multiply(transpose(affinity), walks), steps)
            yield group.queries, group.members, panel

    ranker.write(rows, scored())


def diffuse_on_candidates(
    context: BuildContext, graph: Lists, affinity: Lists, steps: int, limit: int, ranker: Ranker
) -> None:
    """Step 4 on submatrices of shape (limit, limit).

    Row q of S is (e_q Kᵗ) P (Kᵗ)ᵀ: out along the graph, one step of P, and back.
    """
    block = partial(_candidate_block, [graph, affinity], steps, limit, context.halo_bytes, ranker)
    context.each_block("diffusion", block)
