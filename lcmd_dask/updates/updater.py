"""From a generation and its changes to the next generation, by an update or a rebuild."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lcmd_dask.build import build_generation, build_index_tables, publish_snapshot
from lcmd_dask.clustering.keeping import ClusterUpdater
from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.compute.runner import Runner
from lcmd_dask.errors import LcmdError
from lcmd_dask.ingest.collection import Collection
from lcmd_dask.ingest.recording import collection_record
from lcmd_dask.plan import Plan
from lcmd_dask.planning import make_plan
from lcmd_dask.store import Draft, Snapshot
from lcmd_dask.store.clusters import without_clusters
from lcmd_dask.store.draft import detect_concurrent_prune, open_draft, require_newest
from lcmd_dask.updates.append import append_items
from lcmd_dask.updates.attributes import AttributeAssignments
from lcmd_dask.updates.changes import ChangeSet
from lcmd_dask.updates.compaction import compact_snapshot, is_compaction_due
from lcmd_dask.updates.diff import check_removal, count_drift, find_changes, reason_to_rebuild
from lcmd_dask.updates.insert import update_lists
from lcmd_dask.updates.rebuild import extract_live_items

log = logging.getLogger(__name__)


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
