"""From a generation and its changes to the next generation, by an update or a rebuild."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lcmd_dask.build import building, publish, rank
from lcmd_dask.clustering.keeping import Keeper
from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.compute.runner import Runner
from lcmd_dask.errors import LcmdError
from lcmd_dask.ingest.collection import Collection
from lcmd_dask.ingest.recording import record_of
from lcmd_dask.plan import Plan
from lcmd_dask.planning import make_plan
from lcmd_dask.store import Draft, Snapshot
from lcmd_dask.store.clusters import without_clusters
from lcmd_dask.store.draft import building_on, drafting, require_newest
from lcmd_dask.updates.append import append_items
from lcmd_dask.updates.attributes import Assigned
from lcmd_dask.updates.changes import Changes
from lcmd_dask.updates.compaction import compacted, is_due
from lcmd_dask.updates.diff import check_removal, drift, find_changes, reason_to_rebuild
from lcmd_dask.updates.insert import update_lists
from lcmd_dask.updates.rebuild import stored_items

log = logging.getLogger(__name__)


def _announce(changes: Changes, reason: str) -> None:
    log.debug("{added:,} added, {changed:,} changed, {removed:,} removed".format(**changes.counts))
    if reason:
        log.info(f"rebuilding, because {reason}")


@dataclass(frozen=True)
class Updater:
    """`collection` has the offered items, if there are any. To `patch` is to leave patches."""

    runner: Runner
    base: Snapshot
    collection: Collection | None
    force: bool
    keeper: Keeper
    patch: bool = False

    def run(
        self, whole: bool, unwanted: Sequence[str] = (), assigned: Assigned | None = None
    ) -> int:
        """The number of the generation that has the changes."""
        base, remove = self.base, np.array(unwanted, object)
        with building_on(base):
            changes = find_changes(
                self.runner, base, self.collection, whole, remove, assigned or {}
            )
            outdated = any(each.outdates(base) for each in changes.inputs)
            if not (changes or outdated or (base.patches and not self.patch)):
                require_newest(base.folder, base.number)
                log.info("nothing has changed")
                return self.keeper.publish_if_asked()
            plan, reason = self._plan(changes)
            worth = all(each.is_worth_reading(base, plan.count) for each in changes.inputs)
            if reason and whole and (worth or not base.searchable):
                return self._from_inputs(changes, reason)
            return self._from_store(changes, plan)

    def _from_inputs(self, changes: Changes, reason: str) -> int:
        assert self.collection
        _announce(changes, reason)
        base, collection = self.base, self.collection
        with building(self.runner, collection, base.folder, base.settings, base.number) as opened:
            draft, built = opened
            # Only now is it known which of the items could be used.
            inputs = [each.as_in(built) for each in changes.inputs]
            changes = changes.keeping(built.rows_of(changes.ids) >= 0, inputs)
            check_removal(self.base, changes, self.force)
            return self._publish(draft, built, changes, reason)

    def _from_store(self, changes: Changes, plan: Plan) -> int:
        """Ingest the fresh items and append them, and then update the lists or rebuild them."""
        base = self.base
        # By its tables, which a rollback or a clustering publishes again under another number.
        identity = [without_clusters(base).record["tables"], changes.identity, self.patch]
        with drafting(base.folder, identity, base.number) as draft:
            context = BuildContext(
                self.runner, draft, base.settings, base.rows, base.plan.block, plan.halo_bytes
            )
            changes, new = changes.ingest(context, base)
            plan, reason = self._plan(changes)
            _announce(changes, reason)
            snapshot = base
            for each in changes.inputs:
                snapshot = each.written(context, snapshot)
            if changes:
                snapshot = append_items(context, snapshot, changes, new, by_cell=not reason)
                if reason:
                    snapshot = rank(context, stored_items(context, snapshot, plan))
                else:
                    removals = len(changes.dropped) > 0
                    self._check_top(
                        snapshot := update_lists(context, snapshot, removals, self.patch)
                    )
            if snapshot.patches and (not self.patch or is_due(snapshot)):
                snapshot = compacted(context, snapshot)
            return self._publish(draft, snapshot, changes, reason)

    def _plan(self, changes: Changes) -> tuple[Plan, str]:
        """The plan of a rebuild, and the reason for one, if there is any."""
        base, capacity = self.base, self.runner.capacity
        check_removal(base, changes, self.force)
        plan = make_plan(changes.items_after(base), base.measures, base.settings, capacity)
        return plan, reason_to_rebuild(base, changes, plan) if changes else ""

    def _check_top(self, snapshot: Snapshot) -> None:
        remedy = "index the whole collection again"
        if not snapshot.top:
            raise LcmdError(f"{snapshot.folder.url}: a list would be left empty: {remedy}")
        if snapshot.top < min(self.base.top, snapshot.items - 1):
            log.warning(f"the lists are cut to {snapshot.top}: to lengthen them, {remedy}")

    def _publish(self, draft: Draft, snapshot: Snapshot, changes: Changes, reason: str) -> int:
        """With an account of the change, and with the clusters."""
        change = {**changes.counts, "rebuilt": bool(reason), "reason": reason}
        if snapshot.attributes:
            change["attributes"] = sum(each.edited for each in changes.inputs)
        snapshot = snapshot.replacing(
            change=change,
            drift=0 if reason else drift(self.base, changes),
            next_id=changes.next_id,
        )
        if changes.whole and self.collection:
            snapshot = snapshot.replacing(**record_of(self.collection))
        elif changes:
            # The store may no longer have what a shard holds.
            snapshot = snapshot.replacing(shards=[])
        snapshot = self.keeper.with_clusters(draft, snapshot, changes.dropped)
        return publish(self.runner, draft, snapshot)
