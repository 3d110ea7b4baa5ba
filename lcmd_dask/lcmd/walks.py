"""Walks over shared candidates, and the cosines between them."""

from collections.abc import Iterator

import numpy as np

from lcmd_dask.compute.blocks import halo_batches
from lcmd_dask.kernels.lanes import LANES
from lcmd_dask.kernels.places import Places
from lcmd_dask.kernels.spmm import multiply_once, panel_of
from lcmd_dask.kernels.walks import boost, closeness_boosts, walk_vectors
from lcmd_dask.lcmd.candidates import candidate_groups
from lcmd_dask.lcmd.ranking import Scored
from lcmd_dask.spans import slices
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
        visited[part, :reached] = group.members.take(places)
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
    visited, weights = walks.read(rows)
    boosts, support, scored = closeness_boosts(ratios), Places(), Places()
    wanted = np.column_stack([np.asarray(rows, np.int32), listed, visited])
    batches = (
        [(slice(0, len(rows)), np.arange(len(walks.rows), dtype=np.int32), wanted)]
        if everything
        else halo_batches(wanted, halo_bytes // walks.row_bytes)
    )
    for batch, halo, slots in batches:
        theirs = walks.take(halo)
        for within in slices(len(slots), LANES):
            part = slice(batch.start + within.start, batch.start + within.stop)
            entries = support.assign(visited[part])
            own = panel_of(len(support.members), entries, weights[part])
            places = slots[within] if everything else scored.assign(slots[within])
            members = halo if everything else scored.members
            panel = multiply_once(support, members, *theirs, own)
            boost(panel, places[:, 1:], boosts[part])
            yield rows[part], halo.take(members), panel
        del theirs
