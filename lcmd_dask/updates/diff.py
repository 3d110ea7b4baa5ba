"""What an update is to do, and whether a rebuild would do it better."""

import logging
from dataclasses import replace
from functools import partial

import numpy as np

from lcmd_dask.compute.runner import Capacity, Runner
from lcmd_dask.errors import LcmdError
from lcmd_dask.ids import IdList
from lcmd_dask.ingest.collection import Collection
from lcmd_dask.ingest.recording import shard_tokens
from lcmd_dask.io.matching import find_ids, float_name
from lcmd_dask.lcmd.presets import preset_of
from lcmd_dask.limits import check_memory
from lcmd_dask.plan import Plan
from lcmd_dask.planning import make_plan
from lcmd_dask.store import Snapshot, schema
from lcmd_dask.updates.attributes import Assigned, compare_attributes
from lcmd_dask.updates.changes import Changes, InputChanges
from lcmd_dask.updates.vectors import compare_array, compare_shards

log = logging.getLogger(__name__)

# Old walks know nothing of the changes. Past this share, an update also costs about as much
# as a rebuild.
_MOST_DRIFT = 0.3
# In the client: the hashes of its id and of its vector, and its rows.
_BYTES_AN_ITEM = 80
_IDS_CHECKED = 1024


def check_offer(snapshot: Snapshot, collection: Collection, capacity: Capacity) -> None:
    """Refuse more items than a build could take, before they are compared with the store's."""
    check_memory(collection.origin, collection.count, _BYTES_AN_ITEM, "use `lcmd index`")
    if collection.count > snapshot.items:
        make_plan(collection.count, snapshot.measures, snapshot.settings, capacity)


def with_stored_ids(collection: Collection, snapshot: Snapshot) -> Collection:
    """Spell the id 3 as `3.0` where the store does. Readers drop the `.0` of whole numbers."""
    ids = collection.ids
    if not ids or float_name(ids[0]) == ids[0]:
        return collection
    first_stored = snapshot[schema.IDS].read(range(min(snapshot.rows, _IDS_CHECKED)))
    if not any(item.endswith(".0") for item in first_stored):
        return collection
    floats = IdList(map(float_name, ids))
    only_as_float = (snapshot.rows_of(ids) < 0) & (snapshot.rows_of(floats) >= 0)
    respelt = only_as_float & (floats.places_in(ids.index()) < 0)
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
    assigned: Assigned,
) -> Changes:
    removed = find_ids(remove, snapshot.rows_of)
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
    old_rows = np.full(len(ids), -1, np.int32) if numbered_on else snapshot.rows_of(ids)
    if (both := np.isin(old_rows, removed)).any():
        raise LcmdError(f"the id {ids[int(both.argmax())]!r} is both added and removed")
    if whole:
        removed = np.flatnonzero(~np.isin(np.arange(snapshot.rows), old_rows) & snapshot.live())
    tokens = shard_tokens(collection) if collection and snapshot.record["shards"] else []
    compare = partial(compare_shards, tokens) if tokens else compare_array
    inputs: list[InputChanges] = [
        compare(runner, snapshot, each, old_rows)
        for each in (collection.arrays if collection else ())
    ]
    if places := [n for n, measure in enumerate(snapshot.measures) if measure.of_images]:
        # Imported here, so that a collection of vectors never loads OpenCV.
        from lcmd_dask.updates.images import compare_images

        inputs.insert(places[0], compare_images(snapshot, collection, old_rows, whole, remove))
    fresh = np.any([np.zeros(len(ids), bool), *(each.fresh for each in inputs)], axis=0)
    offered = collection.attributes if collection else None
    if offered or snapshot.attributes:
        staying = np.where(fresh, -1, old_rows)
        inputs.append(compare_attributes(snapshot, offered, staying, assigned))
    return Changes(ids, old_rows, fresh, removed, whole, next_id, inputs)


def check_removal(snapshot: Snapshot, changes: Changes, force: bool) -> None:
    url, items = snapshot.folder.url, snapshot.items
    if 2 * len(changes.removed) > items and not force:
        raise LcmdError(
            f"{url}: the update would remove {len(changes.removed):,} of its {items:,} items: "
            "if that is meant, use --force"
        )
    for each in () if force else changes.inputs:
        each.check_loss(snapshot)
    if (left := changes.items_after(snapshot)) < 2:
        raise LcmdError(f"{url}: a ranking needs at least 2 items, and {left} would be left")


def drift(snapshot: Snapshot, changes: Changes) -> int:
    """How many items will have been added, changed or removed since the last build."""
    return snapshot.record["drift"] + sum(changes.counts.values())


def reason_to_rebuild(snapshot: Snapshot, changes: Changes, plan: Plan) -> str:
    """Empty where an update will do. `plan` is that of a rebuild."""
    built, settings = snapshot.plan, snapshot.settings
    if not snapshot.searchable:
        return "a matrix or neighbour lists can only be indexed whole" if changes.whole else ""
    if not preset_of(settings).insert:
        return f"the {settings.preset} preset keeps no walks to extend"
    if settings.mode == "exact":
        return "--mode exact was asked for"
    if plan.width != built.width or plan.width >= min(plan.count, built.count) - 1:
        return "each list holds the whole collection"
    if (share := drift(snapshot, changes) / built.count) > _MOST_DRIFT:
        return f"{share:.0%} of the items have changed since the last build"
    return ""
