"""Mark the rows that go, and append the new items' features, ids and columns."""

from dataclasses import replace
from functools import partial

import numpy as np

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.ingest.features import Aligned, Ingested, align, gather
from lcmd_dask.measures.fused import FusedMetric
from lcmd_dask.neighbours.cells import Cells
from lcmd_dask.spans import parts
from lcmd_dask.store import Snapshot, Table, schema
from lcmd_dask.texts import Texts
from lcmd_dask.updates.changes import Changes


def _count_lacking(fused: FusedMetric, features: Table | Aligned, rows: np.ndarray) -> list[int]:
    values = features.take(rows)
    return [
        int(np.isnan(fused.part(measure, values)[:, 0]).sum()) if measure.has_features else 0
        for measure in fused.measures
    ]


def _recounted(
    context: BuildContext, base: Snapshot, features: Table | Aligned, rows: np.ndarray, sign: int
) -> Snapshot:
    """The snapshot with each measure's `missing` as it is when these rows come, or go."""
    count = partial(_count_lacking, base.fused, features)
    counts = np.sum(context.map("compare", count, parts(rows, context.block), sign), axis=0)
    measures = zip(base.record["measures"], (sign * counts).tolist(), strict=True)
    return base.replacing(measures=[m | {"missing": m["missing"] + more} for m, more in measures])


def _home_cells(snapshot: Snapshot, aligned: Aligned, rows: range) -> list[int]:
    points = snapshot.fused.embed(aligned.read(rows))
    return Cells(snapshot).centres.nearest(points, 1)[:, 0].tolist()


def _input_places(base: Snapshot, changes: Changes) -> tuple[np.ndarray, np.ndarray]:
    """Where each old row, and each fresh item, stands in the input order."""
    places, old_rows = base[schema.INPUT_ROWS].read(), changes.old_rows
    if changes.whole:
        places[old_rows[old_rows >= 0]] = np.flatnonzero(old_rows >= 0)
        return places, np.flatnonzero(changes.fresh)
    offered = np.where(old_rows < 0, places.max() + np.cumsum(old_rows < 0), places[old_rows])
    return places, offered[changes.fresh]


def append_items(
    context: BuildContext, base: Snapshot, changes: Changes, new: Ingested, by_cell: bool
) -> Snapshot:
    """`new` has the fresh items. They come in their own order, or `by_cell` of the store."""
    snapshot = base.replacing(items=changes.items_after(base), digests=[])
    if len(dropped := changes.dropped):
        snapshot = snapshot.appending(context.columns("new", {schema.REMOVED_ROWS: dropped}))
        if schema.FEATURES in base and any(measure.missing for measure in base.measures):
            snapshot = _recounted(context, snapshot, base[schema.FEATURES], np.sort(dropped), -1)
    places, new_places = _input_places(base, changes)
    if not np.array_equal(places, base[schema.INPUT_ROWS].read()):
        snapshot = snapshot.replacing(context.columns("old", {schema.INPUT_ROWS: places}))
    if not new.count:
        return snapshot
    aligned, order = align(context, new.inputs, "new_aligned"), np.arange(new.count)
    if any(measure.of_images for measure in base.measures):
        snapshot = _recounted(context, snapshot, aligned, order, 1)
    context = replace(context, count=new.count)
    columns: dict[str, np.ndarray | Texts] = {
        **new.columns,
        schema.IDS: changes.ids[changes.fresh],
        schema.INPUT_ROWS: new_places,
    }
    if by_cell and schema.CELL_CENTRES in base:
        homes = np.concatenate(context.each_block("assign", _home_cells, snapshot, aligned))
        columns[schema.ADDED_CELLS], order = homes, np.argsort(homes, kind="stable")
    tables = context.columns("new", {name: values[order] for name, values in columns.items()})
    tables[schema.FEATURES] = gather(context, "new_features", aligned, order)
    return snapshot.appending(tables)
