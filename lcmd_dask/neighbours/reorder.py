"""Reorder the rows along the neighbour graph, for inputs that have no vectors to cut into cells.

Random vectors, averaged over the graph again and again, end up alike where items are near. They
are then shuffled as features are.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np

from lcmd_dask.compute.blocks import BuildContext, gather_values
from lcmd_dask.compute.sorting import SortColumns, sort_rows, write_columns
from lcmd_dask.ingest.features import AlignedFeatures, RowNumberColumn
from lcmd_dask.kernels.lanes import LANES
from lcmd_dask.kernels.ordering import average_neighbours, bisection_order
from lcmd_dask.kernels.whitening import l2_normalise
from lcmd_dask.neighbours.shuffle import ShuffleInput, shuffle_by_locality
from lcmd_dask.plan import Plan
from lcmd_dask.spans import floor_power_of_two, split_range
from lcmd_dask.store import Snapshot, StoreArray, StoreTable, schema

_DIMENSIONS = 16
_EDGES = 16
_ROUNDS = 24
_BYTES_A_TASK = 64 << 20


def _dimensions_a_task(count: int) -> int:
    return floor_power_of_two(_BYTES_A_TASK / (4 * count), 1, _DIMENSIONS)


def reordering_task_bytes(count: int) -> int:
    """What a task holds. Dimensions are averaged apart, so one is enough."""
    return 4 * count * _dimensions_a_task(count)


def _write_edges(listed: StoreTable, out: StoreArray, rows: range) -> None:
    edges = listed.read(rows, range(out.shape[1]))
    out.write(rows.start, np.where(edges < 0, np.asarray(rows)[:, None], edges))


def _smooth(edges: StoreArray, seed: int, block: int, task: tuple[int, StoreArray]) -> None:
    number, out = task
    points = np.random.default_rng([seed, number]).standard_normal(out.shape, np.float32)
    for _ in range(_ROUNDS):
        for rows in split_range(len(edges), block):
            points[rows.start : rows.stop] = average_neighbours(
                points, rows.start, edges.read(rows)
            )
    points -= points.mean(axis=0, dtype=np.float64).astype(np.float32)
    out.write(0, points)


def _write_order(old_rows: StoreArray, rows: range, columns: SortColumns) -> None:
    order = bisection_order(l2_normalise(columns[schema.FEATURES]), LANES)
    old_rows.write(rows.start, columns[schema.INPUT_ROWS][order])


def _numbered(old_rows: StoreArray, rows: range) -> tuple[np.ndarray, SortColumns]:
    return old_rows.read(rows).astype(float), {"row": np.asarray(rows)}


def _new_rows(context: BuildContext, listed: StoreTable) -> StoreArray:
    """Where each row goes."""
    edges = context.create_array("edges", min(listed.shape[1], _EDGES), "int32")
    context.map_blocks("sort", _write_edges, listed, edges, part="edges")
    width = _dimensions_a_task(context.n_rows)
    points = [
        context.create_array(f"points-{n}", width, "float32") for n in range(_DIMENSIONS // width)
    ]
    smooth = partial(_smooth, edges, context.settings.seed, context.block_size)
    context.map("sort", smooth, list(enumerate(points)), "points")
    old_rows, new_rows = (
        context.create_array(name, None, "int32") for name in ("old_rows", "new_rows")
    )
    source = ShuffleInput(
        l2_normalise,
        _DIMENSIONS,
        AlignedFeatures(points),
        {schema.INPUT_ROWS: RowNumberColumn("int32")},
    )
    shuffle_by_locality(context, source, partial(_write_order, old_rows))
    invert = partial(_numbered, old_rows), partial(write_columns, {"row": new_rows})
    sort_rows(context, "inverse", {"row": (None, "int32")}, *invert)
    return new_rows


def _renumbered(
    tables: Mapping[str, StoreTable], new_rows: StoreArray, rows: range
) -> tuple[np.ndarray, SortColumns]:
    columns = {name: table.read(rows) for name, table in tables.items()}
    for name, values in columns.items():
        if schema.table_spec(name).holds_rows:
            values[values >= 0] = gather_values(new_rows, values[values >= 0])
    return new_rows.read(rows).astype(float), columns


def reorder_by_graph(context: BuildContext, snapshot: Snapshot) -> Snapshot:
    """Queries can share candidates only if consecutive rows are near each other.

    Lists may end in −1.
    """
    tables, new_rows = snapshot.tables, _new_rows(context, snapshot[schema.NEIGHBOURS.rows])
    layout = {name: ((*table.shape, None)[1], table.dtype) for name, table in tables.items()}
    moved = {name: context.create_array(f"ordered_{name}", *kind) for name, kind in layout.items()}
    produce = partial(_renumbered, tables, new_rows)
    sort_rows(context, "regroup", layout, produce, partial(write_columns, moved))
    return snapshot.with_changes(moved)


def reorder_if_needed(context: BuildContext, snapshot: Snapshot, plan: Plan) -> Snapshot:
    """For lists from matrices, which are of use only in input order."""
    return reorder_by_graph(context, snapshot) if plan.dense and plan.mode != "exact" else snapshot
