"""Walks over shared candidates, and the cosines between them."""

from collections.abc import Iterator

import numpy as np

from lcmd_dask.compute.blocks import iter_halo_batches
from lcmd_dask.kernels.lanes import LANES
from lcmd_dask.kernels.places import RowHashMap
from lcmd_dask.kernels.spmm import multiply_submatrix, scatter_to_panel
from lcmd_dask.kernels.walks import apply_boosts, closeness_boosts, compute_walk_vectors
from lcmd_dask.lcmd.candidates import iter_candidate_groups
from lcmd_dask.lcmd.ranking import ScorePanel
from lcmd_dask.spans import split_slices
from lcmd_dask.store import ListTable, TableLike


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


def iter_cosine_panels(
    walks: ListTable,
    listed: np.ndarray,
    ratios: np.ndarray,
    everything: bool,
    halo_bytes: int,
    rows: range,
) -> Iterator[ScorePanel]:
    """For the paper's step 4, second half: panels of shape (scored items, LANES).

    Scores what a group's walks visit and its lists name, or else `everything`.
    """
    visited, weights = walks.read(rows)
    boosts, support, scored = closeness_boosts(ratios), RowHashMap(), RowHashMap()
    wanted = np.column_stack([np.asarray(rows, np.int32), listed, visited])
    batches = (
        [(slice(0, len(rows)), np.arange(len(walks.rows), dtype=np.int32), wanted)]
        if everything
        else iter_halo_batches(wanted, halo_bytes // walks.row_bytes)
    )
    for batch, halo, slots in batches:
        theirs = walks.take(halo)
        for within in split_slices(len(slots), LANES):
            part = slice(batch.start + within.start, batch.start + within.stop)
            entries = support.assign(visited[part])
            own = scatter_to_panel(len(support.members), entries, weights[part])
            places = slots[within] if everything else scored.assign(slots[within])
            members = halo if everything else scored.members
            panel = multiply_submatrix(support, members, *theirs, own)
            apply_boosts(panel, places[:, 1:], boosts[part])
            yield rows[part], halo.take(members), panel
        del theirs
