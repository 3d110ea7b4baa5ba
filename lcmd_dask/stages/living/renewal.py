"""From a generation and its changes to the next generation, by an update or a rebuild."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lcmd_dask.compute.resources import Capacity
from lcmd_dask.compute.runner import Runner
from lcmd_dask.errors import LcmdError
from lcmd_dask.inputs.collection import Collection
from lcmd_dask.plan import Plan, make_plan
from lcmd_dask.stages.build import build, publish
from lcmd_dask.stages.clustering.keeping import Keeper
from lcmd_dask.stages.living.arriving import recount_missing, take_in
from lcmd_dask.stages.living.changes import (
    Changes,
    check_removal,
    drift,
    find_changes,
    reason_to_rebuild,
)
from lcmd_dask.stages.living.rebuild import rebuild_from_store
from lcmd_dask.stages.living.update import update_in_place
from lcmd_dask.stages.work import Work
from lcmd_dask.store.clusters import without_clusters
from lcmd_dask.store.contents import Contents
from lcmd_dask.store.draft import Draft, building_on, drafting, require_newest
from lcmd_dask.store.images import dictionary_table

log = logging.getLogger(__name__)


def _announce(changes: Changes, reason: str) -> None:
    log.info("{added:,} added, {changed:,} changed, {removed:,} removed".format(**changes.counts))
    if reason:
        log.info(f"rebuilding, because {reason}")


def _images_since_build(base: Contents, changes: Changes) -> int:
    """How many images will have arrived since any dictionaries were learnt."""
    assert changes.images
    arrived = changes.images.unread & changes.images.usable
    return base.record["images_since_build"] + int(arrived.sum())


@dataclass(frozen=True)
class Renewal:
    """`collection` has the offered items, if there are any."""

    runner: Runner
    capacity: Capacity
    base: Contents
    collection: Collection | None
    force: bool
    keeper: Keeper

    def run(self, whole: bool, remove: Sequence[str] = ()) -> int:
        """The number of the generation that has the changes."""
        with building_on(self.base):
            unwanted = np.array(remove, object)
            return self._publish(
                find_changes(self.runner, self.base, self.collection, whole, unwanted)
            )

    def _publish(self, changes: Changes) -> int:
        base = self.base
        if not changes and not (changes.images and changes.images.outdate(base)):
            require_newest(base.folder, base.number)
            log.info("nothing has changed")
            return self.keeper.publish_if_asked()
        plan = self._plan(changes)
        if (reason := self._reason(changes, plan)) and self._starts_afresh(changes):
            assert self.collection
            _announce(changes, reason)
            finish = partial(self._finish_build, changes, reason)
            return build(
                self.runner,
                self.collection,
                base.folder,
                base.settings,
                self.capacity,
                base.number,
                finish,
            )

        files = changes.images.files.tolist() if changes.images else []
        inputs = self.collection.inputs if self.collection else []
        orders = [each.item_rows.tolist() for each in inputs if each.item_rows is not None]
        listed = repr([changes.ids.tolist(), changes.removed.tolist(), files, orders]).encode()
        # By its tables, which a rollback or a clustering publishes again under another number.
        old = without_clusters(base).record["tables"]
        identity = [
            "update",
            old,
            changes.digests,
            changes.whole,
            hashlib.sha256(listed).hexdigest(),
        ]
        with drafting(base.folder, identity, base.number) as draft:
            work = Work(
                self.runner, draft, base.rows, base.record["plan"]["block"], plan.halo_bytes
            )
            intake, contents = None, base
            if self.collection and changes.fresh.any():
                fresh = np.flatnonzero(changes.fresh)
                intake = take_in(
                    work,
                    base,
                    self.collection,
                    fresh,
                    changes.old_rows,
                    changes.images,
                    changes.digests,
                )
                changes = replace(changes.keeping(intake.items), images=intake.images)
                plan = self._plan(changes)
            if changes.images:
                arrived = _images_since_build(base, changes)
                contents = changes.images.written(draft, base).replacing(
                    {}, images_since_build=arrived
                )
            _announce(changes, reason := self._reason(changes, plan))
            if reason:
                contents = rebuild_from_store(work, contents, changes, intake, plan)
            elif changes:
                contents = recount_missing(work, contents, changes.dropped, intake)
                contents = update_in_place(work, contents, changes, intake)
                self._check_top(contents)
            digests = [] if changes else base.record["digests"]
            contents = self._finish(changes, reason, draft, contents.replacing({}, digests=digests))
            return publish(self.runner, draft, contents)

    def _reason(self, changes: Changes, plan: Plan) -> str:
        return reason_to_rebuild(self.base, changes, plan) if changes else ""

    def _starts_afresh(self, changes: Changes) -> bool:
        """Whether a rebuild reads the inputs again. It spares images where the store will do."""
        base = self.base
        if not (changes.whole and changes.images and base.searchable):
            return changes.whole
        learnt = any(dictionary_table(measure.name) in base for measure in base.measures)
        return learnt and 2 * _images_since_build(base, changes) > changes.items_after(base)

    def _plan(self, changes: Changes) -> Plan:
        base = self.base
        check_removal(base, changes, self.force)
        return make_plan(changes.items_after(base), base.measures, base.settings, self.capacity)

    def _check_top(self, contents: Contents) -> None:
        remedy = "index the whole collection again"
        if not contents.top:
            raise LcmdError(f"{contents.folder.url}: a list would be left empty: {remedy}")
        if contents.top < min(self.base.top, contents.record["items"] - 1):
            log.warning(f"the lists are cut to {contents.top}: to lengthen them, {remedy}")

    def _finish_build(
        self, changes: Changes, reason: str, draft: Draft, built: Contents
    ) -> Contents:
        if changes.images:
            # Only now is it known which of the files could be used.
            usable = changes.fresh & (built.rows_of(changes.ids) >= 0)
            images = changes.images.as_in(built)
            changes = replace(changes.keeping(np.flatnonzero(usable)), images=images)
            check_removal(self.base, changes, self.force)
        return self._finish(changes, reason, draft, built)

    def _finish(self, changes: Changes, reason: str, draft: Draft, contents: Contents) -> Contents:
        """The contents with an account of the change, and with their clusters."""
        contents = contents.replacing(
            {},
            change={**changes.counts, "rebuilt": bool(reason), "reason": reason},
            drift=0 if reason else drift(self.base, changes),
            next_id=changes.next_id,
        )
        return self.keeper.with_clusters(draft, contents, changes.dropped)
