"""The parameters of the `auto` preset: its constants, and the settings that override them."""

from dataclasses import dataclass

from lcmd_dask.lcmd.ranking import (
    ScoreAdjustment,
    promote_input_neighbours,
    score_by_input_distance,
)
from lcmd_dask.store import Snapshot, schema

_LIST_LENGTH = 100
_SAN_NEIGHBOURS = 24
_MOST_EDGES = 20
_STEPS = 24
_ALPHA = 0.52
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
    """`length` is how much of a neighbour list is used, whatever `top` keeps."""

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
