"""The graph that the `auto` preset walks on, from a block's lists and those one hop away."""

from dataclasses import dataclass

import numpy as np

from lcmd_dask.compute.blocks import halo_batches, look_up
from lcmd_dask.kernels.affinity import places_in_their_lists
from lcmd_dask.kernels.ranking import Anchor, keep_first_page, nudge
from lcmd_dask.kernels.san import listed_sizes
from lcmd_dask.kernels.walks import distance_ratios, edges
from lcmd_dask.lcmd.san import Sizes
from lcmd_dask.store import Lists, Rows, Snapshot, schema

_LIST_LENGTH = 100
_SAN_NEIGHBOURS = 24
_MOST_EDGES = 20
_STEPS = 24
_ALPHA = 0.52
# A dominant set is only the core of a neighbourhood.
_SIZE_MARGIN = 14
# The share of a row's weight that is spread evenly over its edges, so that no clique traps a walk.
_LEAK = 0.02
# A query's walk is not stored, so it can have this many times the entries of a stored one.
_QUERY_FACTOR = 2
# The rules that keep scores close to the order of the input's distances, by their saved names.
_ANCHORS: dict[str | None, Anchor | None] = {
    "first_page": keep_first_page,
    "nudge": nudge,
    None: None,
}


def walk_constants() -> schema.Record:
    """Return the constants that a build saves, so that changing them leaves old stores alone."""
    return {"leak": _LEAK, "query_factor": _QUERY_FACTOR, "anchor": "first_page"}


@dataclass(frozen=True)
class WalkParams:
    """`length` is how much of a neighbour list is used, whatever `--top` keeps."""

    length: int
    initial: int
    rank_threshold: int
    most_edges: int
    alpha: float
    steps: int
    leak: float
    query_factor: int
    anchor: Anchor | None

    @classmethod
    def of(cls, snapshot: Snapshot) -> "WalkParams":
        settings, list_width = snapshot.settings, snapshot.plan.width
        initial = settings.initial_neighbours or _SAN_NEIGHBOURS
        most_edges = settings.neighbours or max(
            _MOST_EDGES, initial * _MOST_EDGES // _SAN_NEIGHBOURS
        )
        return cls(
            length=min(max(_LIST_LENGTH, initial, most_edges), list_width),
            initial=min(initial, list_width),
            rank_threshold=settings.rank_threshold,
            most_edges=min(most_edges, list_width),
            alpha=settings.alpha or _ALPHA,
            steps=_STEPS if settings.steps is None else settings.steps,
            leak=snapshot.record["leak"],
            query_factor=snapshot.record["query_factor"],
            anchor=_ANCHORS[snapshot.record["anchor"]],
        )


def san_sizes(lists: Lists, params: WalkParams, halo_bytes: int, rows: range) -> np.ndarray:
    """The paper's step 1 on the lists alone: shape (rows,), with 0 where SAN is not confident."""
    members = np.column_stack([rows, lists.rows.read(rows)[:, : params.initial]])
    ranks = np.empty(len(rows), np.int32)
    for part, halo, slots in halo_batches(members, halo_bytes // lists.row_bytes):
        ranks[part] = listed_sizes(
            members[part], slots, *lists.take(halo), params.length, params.rank_threshold
        )
    return np.where(ranks > 0, np.minimum(ranks + _SIZE_MARGIN, params.most_edges), 0)


def listed_ratios(
    lists: Lists, scales: Rows, rows: range, width: int
) -> tuple[np.ndarray, np.ndarray]:
    """The first `width` neighbours of each row, and the ratios of their distances."""
    listed, distances = lists.read(rows)
    listed = listed[:, :width]
    return listed, distance_ratios(distances, scales.read(rows), look_up(scales, listed))


def graph_rows(
    lists: Lists, scales: Rows, sizes: Sizes, params: WalkParams, halo_bytes: int, rows: range
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For the paper's step 2: edges and weights, of shape (rows, most_edges), and degrees."""
    listed, ratios = listed_ratios(lists, scales, rows, params.most_edges)
    returned = np.empty(listed.shape, bool)
    for part, halo, slots in halo_batches(listed, halo_bytes // lists.row_bytes):
        theirs = np.ascontiguousarray(lists.rows.take(halo)[:, : params.most_edges])
        places = places_in_their_lists(np.asarray(rows[part]), slots, theirs)
        returned[part] = places < sizes.take(halo)[slots]
    return listed, *edges(ratios, sizes.take(np.asarray(rows)), returned, params.alpha, params.leak)
