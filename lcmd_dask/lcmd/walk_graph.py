"""The graph that the `auto` preset walks on, from a block's lists and those one hop away."""

from dataclasses import dataclass

import numpy as np

from lcmd_dask.compute.blocks import gather_values, iter_halo_batches
from lcmd_dask.kernels.affinity import find_reverse_ranks
from lcmd_dask.kernels.ranking import (
    ScoreAdjustment,
    promote_input_neighbours,
    score_by_input_distance,
)
from lcmd_dask.kernels.san import san_sizes_from_lists
from lcmd_dask.kernels.walks import compute_edge_weights, distance_ratios
from lcmd_dask.lcmd.san import NeighbourhoodSizes
from lcmd_dask.store import ListTable, Snapshot, TableLike, schema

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
_ANCHORS: dict[str | None, ScoreAdjustment | None] = {
    "first_page": promote_input_neighbours,
    "nudge": score_by_input_distance,
    None: None,
}


def walk_constants() -> schema.GenerationRecord:
    """Return the constants that a build saves, so that changing them leaves old stores alone."""
    return {"leak": _LEAK, "query_factor": _QUERY_FACTOR, "anchor": "first_page"}


@dataclass(frozen=True)
class WalkParams:
    """`length` is how much of a neighbour list is used, whatever `--top` keeps."""

    list_length: int
    initial_neighbours: int
    rank_threshold: int
    max_edges: int
    alpha: float
    steps: int
    leak: float
    query_walk_factor: int
    adjust_scores: ScoreAdjustment | None

    @classmethod
    def from_snapshot(cls, snapshot: Snapshot) -> "WalkParams":
        settings, list_width = snapshot.settings, snapshot.plan.width
        initial = settings.initial_neighbours or _SAN_NEIGHBOURS
        most_edges = settings.neighbours or max(
            _MOST_EDGES, initial * _MOST_EDGES // _SAN_NEIGHBOURS
        )
        return cls(
            list_length=min(max(_LIST_LENGTH, initial, most_edges), list_width),
            initial_neighbours=min(initial, list_width),
            rank_threshold=settings.rank_threshold,
            max_edges=min(most_edges, list_width),
            alpha=settings.alpha or _ALPHA,
            steps=_STEPS if settings.steps is None else settings.steps,
            leak=snapshot.record["leak"],
            query_walk_factor=snapshot.record["query_factor"],
            adjust_scores=_ANCHORS[snapshot.record["anchor"]],
        )


def compute_block_san_sizes(
    lists: ListTable, params: WalkParams, halo_bytes: int, rows: range
) -> np.ndarray:
    """The paper's step 1 on the lists alone: shape (rows,), with 0 where SAN is not confident."""
    members = np.column_stack([rows, lists.rows.read(rows)[:, : params.initial_neighbours]])
    ranks = np.empty(len(rows), np.int32)
    for part, halo, slots in iter_halo_batches(members, halo_bytes // lists.row_bytes):
        ranks[part] = san_sizes_from_lists(
            members[part], slots, *lists.take(halo), params.list_length, params.rank_threshold
        )
    return np.where(ranks > 0, np.minimum(ranks + _SIZE_MARGIN, params.max_edges), 0)


def read_distance_ratios(
    lists: ListTable, scales: TableLike, rows: range, width: int
) -> tuple[np.ndarray, np.ndarray]:
    """The first `width` neighbours of each row, and the ratios of their distances."""
    listed, distances = lists.read(rows)
    listed = listed[:, :width]
    return listed, distance_ratios(distances, scales.read(rows), gather_values(scales, listed))


def compute_graph_block(
    lists: ListTable,
    scales: TableLike,
    sizes: NeighbourhoodSizes,
    params: WalkParams,
    halo_bytes: int,
    rows: range,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For the paper's step 2: edges and weights, of shape (rows, most_edges), and degrees."""
    listed, ratios = read_distance_ratios(lists, scales, rows, params.max_edges)
    returned = np.empty(listed.shape, bool)
    for part, halo, slots in iter_halo_batches(listed, halo_bytes // lists.row_bytes):
        theirs = np.ascontiguousarray(lists.rows.take(halo)[:, : params.max_edges])
        places = find_reverse_ranks(np.asarray(rows[part]), slots, theirs)
        returned[part] = places < sizes.take(halo)[slots]
    return listed, *compute_edge_weights(
        ratios, sizes.take(np.asarray(rows)), returned, params.alpha, params.leak
    )
