"""Find what an update has to change, and decide whether a rebuild would do it better.

The items that are given to an update are the *offered* items. They are matched with the store's by
id, and each input's reader says which of them are *fresh*, that is, new or changed. A changed item
is treated as one that is removed and added again. The result is a `ChangeSet`, which `update`
applies. Only `ChangeSet.ingest` and `ChangeSet.write_metadata` write anything. They write to the
*draft*: the store's next generation (version), which is not yet published.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.ids import IdList
from lcmd_dask.images.catalogue import ImageFiles
from lcmd_dask.io.matching import find_ids, to_float_spelling
from lcmd_dask.io.sources import ArrayInput
from lcmd_dask.lcmd.presets import get_preset
from lcmd_dask.limits import check_memory
from lcmd_dask.neighbours.items import PendingItems
from lcmd_dask.pipeline.collection import Collection, make_input_reader
from lcmd_dask.pipeline.ingest import (
    ImageInput,
    InputReader,
    OfferedItems,
    ingest_inputs,
    values_digest,
)
from lcmd_dask.pipeline.item_attributes import (
    AttributeAssignments,
    AttributeChanges,
    compare_attributes,
)
from lcmd_dask.pipeline.plan import make_plan
from lcmd_dask.pipeline.store_inputs import image_measures_of, shard_digests
from lcmd_dask.runtime.blocks import BuildContext
from lcmd_dask.runtime.executor import Capacity, Runner
from lcmd_dask.settings import Plan
from lcmd_dask.store import Snapshot, schema

log = logging.getLogger(__name__)

# The share of the items that may be added, changed or removed between builds. An update does not
# diffuse the old items again, so their rankings slowly go stale. Past this share, an update also
# costs about as much as a rebuild.
_MAX_DRIFT = 0.3
# The client's memory for one offered item: its row numbers, and hashes of its id and its vector.
_CLIENT_BYTES_PER_ITEM = 80
# How many stored ids are read to tell whether the store has ids such as "3.0".
_IDS_SAMPLED_FOR_SPELLING = 1024


@dataclass(frozen=True)
class ChangeSet:
    """The differences between a generation of a store and the items that an update offers.

    Attributes
    ----------
    ids, old_rows, fresh_mask
        For each offered item: its id, its row in the store or −1, and whether it is new or changed.
    removed_rows
        The rows whose ids leave the store.
    is_whole_collection
        Whether the offered items are the whole collection, and not just additions to it.
    next_id
        The number for the next item that comes without an id, or None if the items have ids.
    readers
        A reader for each input, which has been compared with the store.
    attributes
        The changes to the items' attributes.
    """

    ids: IdList
    old_rows: np.ndarray
    fresh_mask: np.ndarray
    removed_rows: np.ndarray
    is_whole_collection: bool
    next_id: int | None
    readers: Sequence[InputReader]
    attributes: AttributeChanges

    @property
    def has_item_changes(self) -> bool:
        """Whether any item is added, changed or removed, so that the ranked lists change."""
        return bool(self.fresh_mask.any() or len(self.removed_rows))

    @property
    def dropped_rows(self) -> np.ndarray:
        """The rows of the removed items, and the old rows of the changed items."""
        changed_rows = self.old_rows[self.fresh_mask & (self.old_rows >= 0)]
        return np.concatenate([self.removed_rows, changed_rows])

    @property
    def counts(self) -> dict[str, int]:
        """The numbers of items that are `added`, `changed` and `removed`."""
        n_added = int((self.fresh_mask & (self.old_rows < 0)).sum())
        return {
            "added": n_added,
            "changed": int(self.fresh_mask.sum()) - n_added,
            "removed": len(self.removed_rows),
        }

    @property
    def identity(self) -> Any:
        """A JSON value that identifies the changes. An interrupted update resumes if it matches."""
        return [
            self.is_whole_collection,
            self.ids.digest,
            values_digest(self.removed_rows),
            *(reader.identity for reader in self.readers),
            self.attributes.identity,
        ]

    def item_count_after(self, base: Snapshot) -> int:
        """Return the number of items that the store will have."""
        return base.n_items + self.counts["added"] - len(self.removed_rows)

    def drift_after(self, base: Snapshot) -> int:
        """Return how many items will have been added, changed or removed since the last build."""
        return base.record["drift"] + sum(self.counts.values())

    def has_metadata_changes(self, base: Snapshot) -> bool:
        """Return whether anything changes that rankings ignore, such as an attribute or a path."""
        in_inputs = any(reader.has_metadata_changes(base) for reader in self.readers)
        return in_inputs or self.attributes.differ_from(base)

    def write_metadata(self, context: BuildContext, base: Snapshot) -> Snapshot:
        """Write the changes that rankings ignore, and return the snapshot that has them."""
        snapshot = base
        for reader in self.readers:
            snapshot = reader.write_metadata(context, snapshot)
        return self.attributes.write(context, snapshot)

    def ingest(self, context: BuildContext, base: Snapshot) -> tuple["ChangeSet", PendingItems]:
        """Write the fresh items' inputs into the draft.

        Return the changes, less any items that prove unusable, and the fresh items that remain.
        """
        if not self.fresh_mask.any():
            return self, PendingItems(0, base)
        items = PendingItems(len(self.ids), base)
        readers, items = ingest_inputs(context, self.readers, items, self.fresh_mask)
        items = items.with_inputs(**self.attributes.offered_columns)
        changes = self._restrict_to_usable(items.usable_mask(), readers)
        return changes, items.select(np.flatnonzero(changes.fresh_mask))

    def with_build_skips(self, built: Snapshot) -> "ChangeSet":
        """Return the changes without the items that the rebuild `built` has found unusable."""
        readers = [reader.with_build_skips(built) for reader in self.readers]
        return self._restrict_to_usable(built.ids_to_rows(self.ids) >= 0, readers)

    def _restrict_to_usable(
        self, usable: np.ndarray, readers: Sequence[InputReader]
    ) -> "ChangeSet":
        """Drop the fresh items that are not `usable`, and remove any stored versions of them."""
        lost_rows = self.old_rows[self.fresh_mask & ~usable]
        removed_rows = np.concatenate([self.removed_rows, lost_rows[lost_rows >= 0]])
        return replace(
            self, fresh_mask=self.fresh_mask & usable, removed_rows=removed_rows, readers=readers
        )


def find_changes(
    runner: Runner,
    base: Snapshot,
    collection: Collection | None,
    whole_collection: bool,
    ids_to_remove: np.ndarray,
    assignments: AttributeAssignments,
) -> ChangeSet:
    """Compare what an update offers with the generation `base` of a store.

    `collection` has the offered items. It is None if the update only removes items, or only makes
    `assignments` to the attributes of stored items.
    """
    removed_rows = _find_rows_to_remove(base, ids_to_remove)
    ids, next_id = _offered_ids(base, collection, whole_collection)
    if next_id is not None and not whole_collection:
        # Numbers that continue the store's are all new, so the store's ids need not be read.
        old_rows = np.full(len(ids), -1, np.int32)
    else:
        old_rows = base.ids_to_rows(ids)
    is_also_removed = np.isin(old_rows, removed_rows)
    if is_also_removed.any():
        raise LcmdError(f"the id {ids[int(is_also_removed.argmax())]!r} is both added and removed")
    if whole_collection:
        removed_rows = np.flatnonzero(~np.isin(np.arange(base.n_rows), old_rows) & base.live_mask())

    shards = shard_digests(collection) if collection and base.record["shards"] else []
    offered = OfferedItems(old_rows, whole_collection, ids_to_remove, shards)
    readers = []
    fresh_mask = np.zeros(len(ids), bool)
    for input_ in _inputs_in_store_order(base, collection):
        reader, is_fresh = make_input_reader(input_).compare(runner, base, offered)
        readers.append(reader)
        fresh_mask |= is_fresh

    offered_attributes = collection.attributes if collection else None
    staying_rows = np.where(fresh_mask, -1, old_rows)
    attributes = compare_attributes(base, offered_attributes, staying_rows, assignments)
    return ChangeSet(
        ids, old_rows, fresh_mask, removed_rows, whole_collection, next_id, readers, attributes
    )


def _find_rows_to_remove(base: Snapshot, ids: np.ndarray) -> np.ndarray:
    """Return the distinct rows of the ids, in ascending order, and warn of unknown ids."""
    rows = find_ids(ids, base.ids_to_rows)
    skipped_ids = set(base[schema.SKIPPED_IDS].read() if schema.SKIPPED_IDS in base else ())
    unknown = [item for item in ids[rows < 0] if item not in skipped_ids]
    if unknown:
        # Not an error, so that running the same command twice is harmless.
        log.warning(f"`remove`: {len(unknown):,} ids are not in the store, such as {unknown[0]!r}")
    return np.unique(rows[rows >= 0])


def _offered_ids(
    base: Snapshot, collection: Collection | None, whole_collection: bool
) -> tuple[IdList, int | None]:
    """Return the offered items' ids, which may be row numbers, and the store's new `next_id`."""
    next_id = base.record["next_id"]
    if collection is None:
        return IdList(()), next_id
    if collection.ids is not None:
        return collection.ids, None
    if next_id is None:
        raise LcmdError(
            f"{collection.origin}: has no ids, but the store's items have: "
            "give it an id column, or name its rows with `ids`"
        )
    first = 0 if whole_collection else next_id
    numbers = range(first, first + collection.count)
    return IdList(numbers), numbers.stop


def _inputs_in_store_order(
    base: Snapshot, collection: Collection | None
) -> list[ArrayInput | ImageInput]:
    """Return the offered inputs in the order of the store's measures.

    A store of images gets an image input even if nothing is offered, because removing an id can
    change its list of skipped files.
    """
    inputs: list[ArrayInput | ImageInput] = list(collection.array_inputs) if collection else []
    measures = image_measures_of(base)
    if measures:
        images = collection.image_input if collection else None
        if images is None:
            images = ImageInput(ImageFiles.from_rows("", ()), measures, np.empty(0, np.int32))
        inputs.insert(base.measures.index(measures[0]), images)
    return inputs


def respell_ids_as_stored(collection: Collection, snapshot: Snapshot) -> Collection:
    """Spell an offered id such as `3` as `3.0`, if that is how the store spells it.

    The file readers drop the `.0` of whole numbers, so such an item would otherwise seem new.
    """
    ids = collection.ids
    if not ids or to_float_spelling(ids[0]) == ids[0]:
        return collection
    sample = snapshot[schema.IDS].read(range(min(snapshot.n_rows, _IDS_SAMPLED_FOR_SPELLING)))
    if not any(item.endswith(".0") for item in sample):
        return collection
    as_floats = IdList(map(to_float_spelling, ids))
    is_stored_as_float = (snapshot.ids_to_rows(ids) < 0) & (snapshot.ids_to_rows(as_floats) >= 0)
    # An id keeps its spelling if another offered item already has the new one.
    use_float = is_stored_as_float & (as_floats.positions_in(ids.build_index()) < 0)
    respelt = (new if use else old for old, new, use in zip(ids, as_floats, use_float, strict=True))
    return replace(collection, ids=IdList(respelt, ids.origin))


def check_update_size(snapshot: Snapshot, collection: Collection, capacity: Capacity) -> None:
    """Refuse more items than the client can compare, or than the workers could build."""
    check_memory(collection.origin, collection.count, _CLIENT_BYTES_PER_ITEM, "use `lcmd index`")
    if collection.count > snapshot.n_items:
        # The plan is not needed, but making it raises an error if the build would not fit.
        make_plan(collection.count, snapshot.measures, snapshot.settings, capacity)


def check_removal(base: Snapshot, changes: ChangeSet, force: bool) -> None:
    """Refuse to leave under 2 items. Removing over half of the items or images needs `force`."""
    url = base.folder.url
    if not force:
        n_removed = len(changes.removed_rows)
        if 2 * n_removed > base.n_items:
            raise LcmdError(
                f"{url}: the update would remove {n_removed:,} of its {base.n_items:,} items: "
                "if that is meant, use `force=True`"
            )
        for reader in changes.readers:
            reader.check_mass_removal(base)
    n_left = changes.item_count_after(base)
    if n_left < 2:
        raise LcmdError(f"{url}: a ranking needs at least 2 items, and {n_left} would be left")


def reason_to_rebuild(base: Snapshot, changes: ChangeSet, plan: Plan) -> str:
    """Return why the changes call for a rebuild, or "". `plan` is the plan for that rebuild."""
    if not changes.has_item_changes:
        return ""
    if not base.has_features:
        if changes.is_whole_collection:
            return "a matrix or neighbour lists can only be indexed whole"
        return ""
    settings, last_plan = base.settings, base.plan
    if not get_preset(settings).insert:
        return f"the {settings.preset} preset keeps no walks to extend"
    if settings.mode == "exact":
        return "`mode='exact'` was asked for"
    # A plan's `width` is the length of its stored lists, which a small collection limits.
    if plan.width != last_plan.width or plan.width >= min(plan.count, last_plan.count) - 1:
        return "each list holds the whole collection"
    drift = changes.drift_after(base) / last_plan.count
    if drift > _MAX_DRIFT:
        return f"{drift:.0%} of the items have changed since the last build"
    return ""
