"""Mark the rows that go, and append the new items' features, ids and columns."""

from dataclasses import replace
from functools import partial

import numpy as np

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.ingest.features import AlignedFeatures, PendingItems, align_features, gather_to_array
from lcmd_dask.measures.fused import FusedMetric
from lcmd_dask.neighbours.cells import IvfCells
from lcmd_dask.spans import split_batches
from lcmd_dask.store import Snapshot, StoreTable, schema
from lcmd_dask.texts import TextSpool
from lcmd_dask.updates.changes import ChangeSet


def _count_lacking(
    fused: FusedMetric, features: StoreTable | AlignedFeatures, rows: np.ndarray
) -> list[int]:
    values = features.take(rows)
    return [
        int(np.isnan(fused.measure_features(measure, values)[:, 0]).sum())
        if measure.has_features
        else 0
        for measure in fused.measures
    ]


def _recounted(
    context: BuildContext,
    base: Snapshot,
    features: StoreTable | AlignedFeatures,
    rows: np.ndarray,
    sign: int,
) -> Snapshot:
    """The snapshot with each measure's `missing` as it is when these rows come, or go."""
    count = partial(_count_lacking, base.fused_metric, features)
    counts = np.sum(
        context.map("compare", count, split_batches(rows, context.block_size), sign), axis=0
    )
    measures = zip(base.record["measures"], (sign * counts).tolist(), strict=True)
    return base.with_changes(
        measures=[m | {"missing": m["missing"] + more} for m, more in measures]
    )


def _home_cells(snapshot: Snapshot, aligned: AlignedFeatures, rows: range) -> list[int]:
    points = snapshot.fused_metric.embed(aligned.read(rows))
    return IvfCells(snapshot).centroids.nearest_cells(points, 1)[:, 0].tolist()


def _input_places(base: Snapshot, changes: ChangeSet) -> tuple[np.ndarray, np.ndarray]:
    """Where each old row, and each fresh item, stands in the input order."""
    places, old_rows = base[schema.INPUT_ROWS].read(), changes.old_rows
    if changes.is_whole_collection:
        places[old_rows[old_rows >= 0]] = np.flatnonzero(old_rows >= 0)
        return places, np.flatnonzero(changes.fresh_mask)
    offered = np.where(old_rows < 0, places.max() + np.cumsum(old_rows < 0), places[old_rows])
    return places, offered[changes.fresh_mask]


def append_items(
    context: BuildContext, base: Snapshot, changes: ChangeSet, new: PendingItems, sort_by_cell: bool
) -> Snapshot:
    """`new` has the fresh items. They come in their own order, or `by_cell` of the store."""
    snapshot = base.with_changes(items=changes.item_count_after(base), digests=[])
    if len(dropped := changes.dropped_rows):
        snapshot = snapshot.with_appended(
            context.write_tables("new", {schema.REMOVED_ROWS: dropped})
        )
        if schema.FEATURES in base and any(measure.missing for measure in base.measures):
            snapshot = _recounted(context, snapshot, base[schema.FEATURES], np.sort(dropped), -1)
    places, new_places = _input_places(base, changes)
    if not np.array_equal(places, base[schema.INPUT_ROWS].read()):
        snapshot = snapshot.with_changes(context.write_tables("old", {schema.INPUT_ROWS: places}))
    if not new.count:
        return snapshot
    aligned, order = align_features(context, new.inputs, "new_aligned"), np.arange(new.count)
    if any(measure.of_images for measure in base.measures):
        snapshot = _recounted(context, snapshot, aligned, order, 1)
    context = replace(context, n_rows=new.count)
    columns: dict[str, np.ndarray | TextSpool] = {
        **new.columns,
        schema.IDS: changes.ids[changes.fresh_mask],
        schema.INPUT_ROWS: new_places,
    }
    if sort_by_cell and schema.CELL_CENTROIDS in base:
        homes = np.concatenate(context.map_blocks("assign", _home_cells, snapshot, aligned))
        columns[schema.ADDED_CELLS], order = homes, np.argsort(homes, kind="stable")
    tables = context.write_tables("new", {name: values[order] for name, values in columns.items()})
    tables[schema.FEATURES] = gather_to_array(context, "new_features", aligned, order)
    return snapshot.with_appended(tables)
