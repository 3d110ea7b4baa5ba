"""Reorder the rows along the neighbour graph, for inputs that have no vectors to cut into cells.

Random vectors, averaged over the graph again and again, end up alike where items are near. They
are then shuffled as features are.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np

from lcmd_dask.compute.blocks import BuildContext, look_up
from lcmd_dask.compute.sorting import Columns, sort_rows, write_columns
from lcmd_dask.ingest.features import Aligned, Numbers
from lcmd_dask.kernels.lanes import LANES
from lcmd_dask.kernels.ordering import average_neighbours, bisection_order
from lcmd_dask.kernels.whitening import unit_rows
from lcmd_dask.neighbours.shuffle import Source, shuffle
from lcmd_dask.plan import Plan
from lcmd_dask.spans import power_of_two, spans
from lcmd_dask.store import Array, Snapshot, Table, schema

_DIMENSIONS = 16
_EDGES = 16
_ROUNDS = 24
_BYTES_A_TASK = 64 << 20


def _dimensions_a_task(count: int) -> int:
    return power_of_two(_BYTES_A_TASK / (4 * count), 1, _DIMENSIONS)


def ordering_bytes(count: int) -> int:
    """What a task holds. Dimensions are averaged apart, so one is enough."""
    return 4 * count * _dimensions_a_task(count)


def _write_edges(listed: Table, out: Array, rows: range) -> None:
    edges = listed.read(rows, range(out.shape[1]))
    out.write(rows.start, np.where(edges < 0, np.asarray(rows)[:, None], edges))


def _smooth(edges: Array, seed: int, block: int, task: tuple[int, Array]) -> None:
    number, out = task
    points = np.random.default_rng([seed, number]).standard_normal(out.shape, np.float32)
    for _ in range(_ROUNDS):
        for rows in spans(len(edges), block):
            points[rows.start : rows.stop] = average_neighbours(
                points, rows.start, edges.read(rows)
            )
    points -= points.mean(axis=0, dtype=np.float64).astype(np.float32)
    out.write(0, points)


def _write_order(old_rows: Array, rows: range, columns: Columns) -> None:
    order = bisection_order(unit_rows(columns[schema.FEATURES]), LANES)
    old_rows.write(rows.start, columns[schema.INPUT_ROWS][order])


def _numbered(old_rows: Array, rows: range) -> tuple[np.ndarray, Columns]:
    return old_rows.read(rows).astype(float), {"row": np.asarray(rows)}


def _new_rows(context: BuildContext, listed: Table) -> Array:
    """Where each row goes."""
    edges = context.array("edges", min(listed.shape[1], _EDGES), "int32")
    context.each_block("sort", _write_edges, listed, edges, part="edges")
    width = _dimensions_a_task(context.count)
    points = [context.array(f"points-{n}", width, "float32") for n in range(_DIMENSIONS // width)]
    smooth = partial(_smooth, edges, context.settings.seed, context.block)
    context.map("sort", smooth, list(enumerate(points)), "points")
    old_rows, new_rows = (context.array(name, None, "int32") for name in ("old_rows", "new_rows"))
    source = Source(unit_rows, _DIMENSIONS, Aligned(points), {schema.INPUT_ROWS: Numbers("int32")})
    shuffle(context, source, partial(_write_order, old_rows))
    invert = partial(_numbered, old_rows), partial(write_columns, {"row": new_rows})
    sort_rows(context, "inverse", {"row": (None, "int32")}, *invert)
    return new_rows


def _renumbered(
    tables: Mapping[str, Table], new_rows: Array, rows: range
) -> tuple[np.ndarray, Columns]:
    columns = {name: table.read(rows) for name, table in tables.items()}
    for name, values in columns.items():
        if schema.meaning(name).holds_rows:
            values[values >= 0] = look_up(new_rows, values[values >= 0])
    return new_rows.read(rows).astype(float), columns


def reordered(context: BuildContext, snapshot: Snapshot) -> Snapshot:
    """Queries can share candidates only if consecutive rows are near each other.

    Lists may end in −1.
    """
    tables, new_rows = snapshot.tables, _new_rows(context, snapshot[schema.NEIGHBOURS.rows])
    layout = {name: ((*table.shape, None)[1], table.dtype) for name, table in tables.items()}
    moved = {name: context.array(f"ordered_{name}", *kind) for name, kind in layout.items()}
    produce = partial(_renumbered, tables, new_rows)
    sort_rows(context, "regroup", layout, produce, partial(write_columns, moved))
    return snapshot.replacing(moved)


def in_nearby_order(context: BuildContext, snapshot: Snapshot, plan: Plan) -> Snapshot:
    """For lists from matrices, which are of use only in input order."""
    return reordered(context, snapshot) if plan.dense and plan.mode != "exact" else snapshot
