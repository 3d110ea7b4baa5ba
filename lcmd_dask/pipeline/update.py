"""Mark the rows that go, and append the new items' features, ids and columns.

The store's own features as the input of a rebuild.

From a generation and its changes to the next generation, by an update or a rebuild.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lcmd_dask.clustering.incremental import ClusterUpdater
from lcmd_dask.errors import LcmdError
from lcmd_dask.measures.fusion import FusedMetric
from lcmd_dask.neighbours.items import (
    AlignedFeatures,
    IngestedItems,
    IngestedMeasure,
    PendingItems,
    align_features,
    gather_to_array,
)
from lcmd_dask.neighbours.ivf import IvfCells
from lcmd_dask.pipeline.build import build_generation, build_index_tables, publish_snapshot
from lcmd_dask.pipeline.changes import ChangeSet
from lcmd_dask.pipeline.collection import Collection
from lcmd_dask.pipeline.compaction import compact_snapshot, is_compaction_due
from lcmd_dask.pipeline.diff import (
    AttributeAssignments,
    check_removal,
    count_drift,
    find_changes,
    reason_to_rebuild,
)
from lcmd_dask.pipeline.insertion import update_lists
from lcmd_dask.pipeline.plan import make_plan
from lcmd_dask.pipeline.store_inputs import collection_record
from lcmd_dask.ranges import split_batches
from lcmd_dask.runtime.blocks import BuildContext
from lcmd_dask.runtime.executor import Runner
from lcmd_dask.runtime.sort import write_columns
from lcmd_dask.settings import Plan
from lcmd_dask.spill import TextSpool
from lcmd_dask.store import Draft, Snapshot, StoreArray, StoreTable, schema
from lcmd_dask.store.clusters import without_clusters
from lcmd_dask.store.transaction import detect_concurrent_prune, open_draft, require_newest

_COLUMNS = (schema.IDS, schema.INPUT_ROWS, schema.IMAGE_PATHS, schema.IMAGE_STAMPS)

log = logging.getLogger(__name__)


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


def _split(
    snapshot: Snapshot,
    picks: StoreArray,
    inputs: list[StoreArray],
    columns: Mapping[str, StoreArray],
    rows: range,
) -> None:
    features = snapshot[schema.FEATURES].take(picked := picks.read(rows))
    for measure, array in zip(snapshot.measures, inputs, strict=True):
        array.write(rows.start, snapshot.fused_metric.measure_features(measure, features))
    write_columns(columns, rows, {name: snapshot[name].take(picked) for name in columns})


def extract_live_items(context: BuildContext, snapshot: Snapshot, plan: Plan) -> IngestedItems:
    """The live items. What was learnt from the inputs stays as it is."""
    context, measures = (
        replace(context, n_rows=plan.count, block_size=plan.block),
        snapshot.measures,
    )
    # Matrices are in input order. Otherwise, store order is the quicker to read.
    rows = snapshot.input_order() if plan.dense else np.flatnonzero(snapshot.live_mask())
    arrays = [
        context.create_array(f"stored-{n}", m.width, "float32") for n, m in enumerate(measures)
    ]
    columns = {
        name: context.create_array(f"stored_{name}", None, snapshot[name].dtype)
        for name in (*_COLUMNS, *snapshot.attribute_tables.values())
        if name in snapshot
    }
    picks = context.write_array("kept", rows, "int32")
    context.map_blocks("read", _split, snapshot, picks, arrays, columns, part="stored")
    lasting = snapshot.without_tables(lambda name: schema.table_spec(name).valid_until != "ingest")
    return IngestedItems(len(rows), lasting, tuple(map(IngestedMeasure, measures, arrays)), columns)


def _announce(changes: ChangeSet, reason: str) -> None:
    log.debug("{added:,} added, {changed:,} changed, {removed:,} removed".format(**changes.counts))
    if reason:
        log.info(f"rebuilding, because {reason}")


@dataclass(frozen=True)
class StoreUpdater:
    """`collection` has the offered items, if there are any. To `patch` is to leave patches."""

    runner: Runner
    base: Snapshot
    collection: Collection | None
    force: bool
    cluster_updater: ClusterUpdater
    keep_patches: bool = False

    def run(
        self,
        whole_collection: bool,
        unwanted: Sequence[str] = (),
        assigned: AttributeAssignments | None = None,
    ) -> int:
        """The number of the generation that has the changes."""
        base, remove = self.base, np.array(unwanted, object)
        with detect_concurrent_prune(base):
            changes = find_changes(
                self.runner, base, self.collection, whole_collection, remove, assigned or {}
            )
            outdated = any(each.has_metadata_changes(base) for each in changes.inputs)
            if not (changes or outdated or (base.n_patches and not self.keep_patches)):
                require_newest(base.folder, base.number)
                log.info("nothing has changed")
                return self.cluster_updater.publish_if_requested()
            plan, reason = self._plan(changes)
            worth = all(each.should_reread(base, plan.count) for each in changes.inputs)
            if reason and whole_collection and (worth or not base.has_features):
                return self._from_inputs(changes, reason)
            return self._from_store(changes, plan)

    def _from_inputs(self, changes: ChangeSet, reason: str) -> int:
        assert self.collection
        _announce(changes, reason)
        base, collection = self.base, self.collection
        with build_generation(
            self.runner, collection, base.folder, base.settings, base.number
        ) as opened:
            draft, built = opened
            # Only now is it known which of the items could be used.
            inputs = [each.with_build_skips(built) for each in changes.inputs]
            changes = changes.restrict_to_usable(built.ids_to_rows(changes.ids) >= 0, inputs)
            check_removal(self.base, changes, self.force)
            return self._publish(draft, built, changes, reason)

    def _from_store(self, changes: ChangeSet, plan: Plan) -> int:
        """Ingest the fresh items and append them, and then update the lists or rebuild them."""
        base = self.base
        # By its tables, which a rollback or a clustering publishes again under another number.
        identity = [without_clusters(base).record["tables"], changes.identity, self.keep_patches]
        with open_draft(base.folder, identity, base.number) as draft:
            context = BuildContext(
                self.runner, draft, base.settings, base.n_rows, base.plan.block, plan.halo_bytes
            )
            changes, new = changes.ingest(context, base)
            plan, reason = self._plan(changes)
            _announce(changes, reason)
            snapshot = base
            for each in changes.inputs:
                snapshot = each.write_metadata(context, snapshot)
            if changes:
                snapshot = append_items(context, snapshot, changes, new, sort_by_cell=not reason)
                if reason:
                    snapshot = build_index_tables(
                        context, extract_live_items(context, snapshot, plan)
                    )
                else:
                    removals = len(changes.dropped_rows) > 0
                    self._check_top(
                        snapshot := update_lists(context, snapshot, removals, self.keep_patches)
                    )
            if snapshot.n_patches and (not self.keep_patches or is_compaction_due(snapshot)):
                snapshot = compact_snapshot(context, snapshot)
            return self._publish(draft, snapshot, changes, reason)

    def _plan(self, changes: ChangeSet) -> tuple[Plan, str]:
        """The plan of a rebuild, and the reason for one, if there is any."""
        base, capacity = self.base, self.runner.capacity
        check_removal(base, changes, self.force)
        plan = make_plan(changes.item_count_after(base), base.measures, base.settings, capacity)
        return plan, reason_to_rebuild(base, changes, plan) if changes else ""

    def _check_top(self, snapshot: Snapshot) -> None:
        remedy = "index the whole collection again"
        if not snapshot.top:
            raise LcmdError(f"{snapshot.folder.url}: a list would be left empty: {remedy}")
        if snapshot.top < min(self.base.top, snapshot.n_items - 1):
            log.warning(f"the lists are cut to {snapshot.top}: to lengthen them, {remedy}")

    def _publish(self, draft: Draft, snapshot: Snapshot, changes: ChangeSet, reason: str) -> int:
        """With an account of the change, and with the clusters."""
        change = {**changes.counts, "rebuilt": bool(reason), "reason": reason}
        if snapshot.attribute_tables:
            change["attributes"] = sum(each.edited_count for each in changes.inputs)
        snapshot = snapshot.with_changes(
            change=change,
            drift=0 if reason else count_drift(self.base, changes),
            next_id=changes.next_id,
        )
        if changes.is_whole_collection and self.collection:
            snapshot = snapshot.with_changes(**collection_record(self.collection))
        elif changes:
            # The store may no longer have what a shard holds.
            snapshot = snapshot.with_changes(shards=[])
        snapshot = self.cluster_updater.attach_clusters(draft, snapshot, changes.dropped_rows)
        return publish_snapshot(self.runner, draft, snapshot)
