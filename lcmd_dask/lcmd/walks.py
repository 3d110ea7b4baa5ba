"""Walks over shared candidates, and the cosines between them."""

from collections.abc import Iterator

import numpy as np

from lcmd_dask.compute.blocks import halo_batches, slot_table
from lcmd_dask.kernels.lanes import LANES
from lcmd_dask.kernels.spmm import Places, multiply, new_panel
from lcmd_dask.kernels.walks import closeness_boosts, walk_vectors
from lcmd_dask.lcmd.candidates import candidate_groups
from lcmd_dask.lcmd.ranking import Scored
from lcmd_dask.spans import spans
from lcmd_dask.store import Lists, Rows


def walk_rows(
    graph: Lists, degrees: Rows, steps: int, entries: int, limit: int, halo_bytes: int, rows: range
) -> tuple[np.ndarray, np.ndarray]:
    """For the paper's step 4, first half: each row's summed walk on up to `limit` candidates.

    Returns the rows that it visits most and their weights, of shape (rows, entries).
    """
    # A walk that reaches fewer items is filled up with its own row, at weight zero.
    visited = np.repeat(np.asarray(rows, np.int32)[:, None], entries, axis=1)
    weights = np.zeros(visited.shape, np.float32)
    for group in candidate_groups([graph], rows, limit, halo_bytes, degrees):
        part = slice(group.queries.start - rows.start, group.queries.stop - rows.start)
        reached = min(entries, len(group.members))
        places, weights[part, :reached] = walk_vectors(
            group.matrices[0], group.own_places, group.values, steps, reached
        )
        visited[part, :reached] = group.members[places]
    return visited, weights


def cosines(
    walks: Lists,
    listed: np.ndarray,
    ratios: np.ndarray,
    everything: bool,
    halo_bytes: int,
    rows: range,
) -> Iterator[Scored]:
    """For the paper's step 4, second half: panels of shape (scored items, LANES).

    Scores what a group's walks visit and its lists name, or else `everything`.
    """
    count = len(walks.rows)
    visited, weights = walks.read(rows)
    wanted = np.column_stack([np.asarray(rows, np.int32), visited, listed])
    boosts, support, scored = closeness_boosts(ratios), Places(count), Places(count)
    batches = (
        [(slice(0, len(rows)), np.arange(count))]
        if everything
        else halo_batches(wanted, count, halo_bytes // walks.row_bytes)
    )
    for batch, halo in batches:
        theirs, slots = walks.take(halo), slot_table(halo)
        for span in spans(range(batch.start, batch.stop), LANES):
            part, lanes = slice(span.start, span.stop), np.arange(len(span))[:, None]
            own = new_panel(len(support.collect(visited[part])))
            np.add.at(own.reshape(-1), support.of(visited[part]) * LANES + lanes, weights[part])
            members = scored.collect(halo if everything else wanted[part])
            panel = multiply(support.submatrix(slots[members], *theirs), own)
            panel[scored.of(listed[part, : boosts.shape[1]]), lanes] *= boosts[part]
            yield rows[part], members, panel
