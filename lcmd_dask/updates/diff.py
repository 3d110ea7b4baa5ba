"""What an update is to do, and whether a rebuild would do it better."""

import logging
from dataclasses import replace
from functools import partial

import numpy as np

from lcmd_dask.compute.runner import Capacity, Runner
from lcmd_dask.errors import LcmdError
from lcmd_dask.ids import IdList
from lcmd_dask.ingest.collection import Collection
from lcmd_dask.ingest.recording import shard_digests
from lcmd_dask.io.matching import find_ids, to_float_spelling
from lcmd_dask.lcmd.presets import get_preset
from lcmd_dask.limits import check_memory
from lcmd_dask.plan import Plan
from lcmd_dask.planning import make_plan
from lcmd_dask.store import Snapshot, schema
from lcmd_dask.updates.attributes import AttributeAssignments, compare_attributes
from lcmd_dask.updates.changes import ChangeSet, InputChanges
from lcmd_dask.updates.vectors import compare_array_input, compare_shards

log = logging.getLogger(__name__)

# Old walks know nothing of the changes. Past this share, an update also costs about as much
# as a rebuild.
_MOST_DRIFT = 0.3
# In the client: the hashes of its id and of its vector, and its rows.
_BYTES_AN_ITEM = 80
_IDS_CHECKED = 1024


def check_update_size(snapshot: Snapshot, collection: Collection, capacity: Capacity) -> None:
    """Refuse more items than a build could take, before they are compared with the store's."""
    check_memory(collection.origin, collection.count, _BYTES_AN_ITEM, "use `lcmd index`")
    if collection.count > snapshot.n_items:
        make_plan(collection.count, snapshot.measures, snapshot.settings, capacity)


def respell_ids_as_stored(collection: Collection, snapshot: Snapshot) -> Collection:
    """Spell the id 3 as `3.0` where the store does. Readers drop the `.0` of whole numbers."""
    ids = collection.ids
    if not ids or to_float_spelling(ids[0]) == ids[0]:
        return collection
    first_stored = snapshot[schema.IDS].read(range(min(snapshot.n_rows, _IDS_CHECKED)))
    if not any(item.endswith(".0") for item in first_stored):
        return collection
    floats = IdList(map(to_float_spelling, ids))
    only_as_float = (snapshot.ids_to_rows(ids) < 0) & (snapshot.ids_to_rows(floats) >= 0)
    respelt = only_as_float & (floats.positions_in(ids.build_index()) < 0)
    chosen = (new if use else old for old, new, use in zip(ids, floats, respelt, strict=True))
    return replace(collection, ids=IdList(chosen, ids.origin))


def _offered_ids(
    snapshot: Snapshot, collection: Collection, whole: bool
) -> tuple[IdList, int | None]:
    """The ids, and the next number for an item that comes without one."""
    next_id = snapshot.record["next_id"]
    if collection.ids is not None:
        return collection.ids, None
    if next_id is None:
        raise LcmdError(
            f"{collection.origin}: has no ids, but the store's items have: "
            "give it an id column, or name its rows with --ids"
        )
    numbers = range(first := 0 if whole else next_id, first + collection.count)
    return IdList(numbers), numbers.stop


def find_changes(
    runner: Runner,
    snapshot: Snapshot,
    collection: Collection | None,
    whole: bool,
    remove: np.ndarray,
    assigned: AttributeAssignments,
) -> ChangeSet:
    removed = find_ids(remove, snapshot.ids_to_rows)
    skipped = set(snapshot[schema.SKIPPED_IDS].read() if schema.SKIPPED_IDS in snapshot else ())
    if absent := [item for item in remove[removed < 0] if item not in skipped]:
        # Not an error, so that running the same command twice is harmless.
        log.warning(f"--remove: {len(absent):,} ids are not in the store, such as {absent[0]!r}")
    removed = np.unique(removed[removed >= 0])
    ids, next_id = IdList(()), snapshot.record["next_id"]
    if collection:
        ids, next_id = _offered_ids(snapshot, collection, whole)
    # Numbers that go on from the last are new, which spares reading the store's ids.
    numbered_on = not whole and next_id is not None
    old_rows = np.full(len(ids), -1, np.int32) if numbered_on else snapshot.ids_to_rows(ids)
    if (both := np.isin(old_rows, removed)).any():
        raise LcmdError(f"the id {ids[int(both.argmax())]!r} is both added and removed")
    if whole:
        removed = np.flatnonzero(
            ~np.isin(np.arange(snapshot.n_rows), old_rows) & snapshot.live_mask()
        )
    tokens = shard_digests(collection) if collection and snapshot.record["shards"] else []
    compare = partial(compare_shards, tokens) if tokens else compare_array_input
    inputs: list[InputChanges] = [
        compare(runner, snapshot, each, old_rows)
        for each in (collection.array_inputs if collection else ())
    ]
    if places := [n for n, measure in enumerate(snapshot.measures) if measure.of_images]:
        # Imported here, so that a collection of vectors never loads OpenCV.
        from lcmd_dask.updates.images import compare_images

        inputs.insert(places[0], compare_images(snapshot, collection, old_rows, whole, remove))
    fresh = np.any([np.zeros(len(ids), bool), *(each.fresh_mask for each in inputs)], axis=0)
    offered = collection.attributes if collection else None
    if offered or snapshot.attribute_tables:
        staying = np.where(fresh, -1, old_rows)
        inputs.append(compare_attributes(snapshot, offered, staying, assigned))
    return ChangeSet(ids, old_rows, fresh, removed, whole, next_id, inputs)


def check_removal(snapshot: Snapshot, changes: ChangeSet, force: bool) -> None:
    url, items = snapshot.folder.url, snapshot.n_items
    if 2 * len(changes.removed_rows) > items and not force:
        raise LcmdError(
            f"{url}: the update would remove {len(changes.removed_rows):,} of its {items:,} items: "
            "if that is meant, use --force"
        )
    for each in () if force else changes.inputs:
        each.check_mass_removal(snapshot)
    if (left := changes.item_count_after(snapshot)) < 2:
        raise LcmdError(f"{url}: a ranking needs at least 2 items, and {left} would be left")


def count_drift(snapshot: Snapshot, changes: ChangeSet) -> int:
    """How many items will have been added, changed or removed since the last build."""
    return snapshot.record["drift"] + sum(changes.counts.values())


def reason_to_rebuild(snapshot: Snapshot, changes: ChangeSet, plan: Plan) -> str:
    """Empty where an update will do. `plan` is that of a rebuild."""
    built, settings = snapshot.plan, snapshot.settings
    if not snapshot.has_features:
        return (
            "a matrix or neighbour lists can only be indexed whole"
            if changes.is_whole_collection
            else ""
        )
    if not get_preset(settings).insert:
        return f"the {settings.preset} preset keeps no walks to extend"
    if settings.mode == "exact":
        return "--mode exact was asked for"
    if plan.width != built.width or plan.width >= min(plan.count, built.count) - 1:
        return "each list holds the whole collection"
    if (share := count_drift(snapshot, changes) / built.count) > _MOST_DRIFT:
        return f"{share:.0%} of the items have changed since the last build"
    return ""
