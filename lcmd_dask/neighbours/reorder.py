"""Reorder the rows along the neighbour graph, for inputs that have no vectors to cut into cells."""

import numpy as np

from lcmd_dask.compute.blocks import BuildContext, look_up
from lcmd_dask.kernels.lanes import LANES
from lcmd_dask.kernels.ordering import bisection_order
from lcmd_dask.plan import Plan
from lcmd_dask.spans import spans
from lcmd_dask.store import Array, Snapshot, Table, schema

# Random vectors, averaged over the graph again and again, end up alike where items are near.
_DIMENSIONS = 16
_EDGES = 16
_ROUNDS = 24


def _find_order(
    neighbour_rows: Table, block: int, seed: int, old_rows: Array, new_rows: Array
) -> None:
    count = len(neighbour_rows)
    edges = np.vstack([neighbour_rows.read(s)[:, :_EDGES].copy() for s in spans(count, block)])
    points = np.random.default_rng(seed).standard_normal((count, _DIMENSIONS), np.float32)
    for _round in range(_ROUNDS):
        points = sum((points[column] for column in edges.T), points)
        points -= points.mean(axis=0)
        points /= np.linalg.norm(points, axis=1, keepdims=True) + np.float32(1e-30)
    order = bisection_order(points, LANES)
    old_rows.write(0, order)
    new_rows.write(0, np.argsort(order))


def _move_block(
    old_rows: Array, new_rows: Array, moves: list[tuple[Table, Array, bool]], rows: range
) -> None:
    picks = old_rows.read(rows)
    for source, out, holds_rows in moves:
        values = source.take(picks)
        out.write(rows.start, look_up(new_rows, values) if holds_rows else values)


def in_nearby_order(context: BuildContext, snapshot: Snapshot, plan: Plan) -> Snapshot:
    """Queries can share candidates only if consecutive rows are near each other."""
    if plan.mode == "exact" or schema.CELL_CENTRES in snapshot:
        return snapshot
    old_rows, new_rows = (context.array(name, None, "int32") for name in ("old_rows", "new_rows"))
    listed, seed = snapshot[schema.NEIGHBOURS.rows], context.settings.seed
    context.once("sort", _find_order, listed, context.block, seed, old_rows, new_rows)
    moved = {
        name: context.draft.array(f"ordered_{name}", table.shape, table.dtype, context.block)
        for name, table in snapshot.tables.items()
    }
    moves = [(snapshot[name], out, schema.meaning(name).holds_rows) for name, out in moved.items()]
    context.each_block("arrange", _move_block, old_rows, new_rows, moves, part="regroup")
    return snapshot.replacing(moved)
