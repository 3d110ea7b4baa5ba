"""Compare offered attributes with the store's. A change to them alone ranks nothing again.

What an update is to do, and whether a rebuild would do it better.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.ids import IdList
from lcmd_dask.io.attributes import Attribute
from lcmd_dask.io.matching import find_ids, to_float_spelling
from lcmd_dask.lcmd.presets import get_preset
from lcmd_dask.limits import check_memory
from lcmd_dask.neighbours.items import PendingItems
from lcmd_dask.pipeline.changes import ChangeSet, InputChanges, values_digest
from lcmd_dask.pipeline.collection import Collection
from lcmd_dask.pipeline.item_attributes import read_stored_attribute
from lcmd_dask.pipeline.plan import make_plan
from lcmd_dask.pipeline.store_inputs import shard_digests
from lcmd_dask.pipeline.vector_input import compare_array_input, compare_shards
from lcmd_dask.ranges import split_batches, split_range
from lcmd_dask.runtime.blocks import BuildContext
from lcmd_dask.runtime.executor import Capacity, Runner
from lcmd_dask.settings import Plan
from lcmd_dask.store import TEXT_DTYPE, Snapshot, schema

_ROWS_AT_ONCE = 1 << 16
# By name: some of the store's rows, and a value for each.
AttributeAssignments = Mapping[str, tuple[np.ndarray, Attribute]]

log = logging.getLogger(__name__)

# Old walks know nothing of the changes. Past this share, an update also costs about as much
# as a rebuild.
_MOST_DRIFT = 0.3
# In the client: the hashes of its id and of its vector, and its rows.
_BYTES_AN_ITEM = 80
_IDS_CHECKED = 1024


@dataclass(frozen=True)
class AttributeChanges(InputChanges):
    """What happens to the attributes. Each mapping is by the attributes' names.

    Attributes
    ----------
    tables, types
        What the store is to record.
    offered
        A text for each offered item.
    edits
        Ascending rows of items that stay, and their new texts.
    migrated
        The whole of each attribute that had no recorded type, in the spelling of its new one.
    retyped
        Whether an attribute that stays gets another type.
    """

    tables: dict[str, str]
    types: dict[str, Any]
    offered_texts: Mapping[str, np.ndarray]
    edits: Mapping[str, tuple[np.ndarray, np.ndarray]]
    migrated_texts: Mapping[str, np.ndarray]
    has_type_change: bool

    @property
    def identity(self) -> Any:
        edits = (part for edit in self.edits.values() for part in edit)
        digests = map(values_digest, (*self.offered_texts.values(), *edits))
        return [self.tables, self.types, list(self.edits), *digests]

    @property
    def edited_count(self) -> int:
        return len(np.unique(np.concatenate([[], *(rows for rows, _ in self.edits.values())])))

    def ingest(
        self, context: BuildContext, items: PendingItems, wanted: np.ndarray
    ) -> tuple[Self, PendingItems]:
        return self, items.with_inputs(
            **{self.tables[n]: own for n, own in self.offered_texts.items()}
        )

    def has_metadata_changes(self, base: Snapshot) -> bool:
        return bool(self.edits) or self.has_type_change or self.tables != base.attribute_tables

    def _edited_block(self, base: Snapshot, name: str, span: range) -> np.ndarray:
        if name in self.migrated_texts:
            block = self.migrated_texts[name][span.start : span.stop].copy()
        elif self.tables[name] in base:
            block = base[self.tables[name]].read(span)
        else:
            block = np.full(len(span), "", object)
        if name in self.edits:
            rows, texts = self.edits[name]
            own = slice(*np.searchsorted(rows, [span.start, span.stop]))
            block[rows[own] - span.start] = texts[own]
        return block

    def write_metadata(self, context: BuildContext, base: Snapshot) -> Snapshot:
        tables = {}
        for name in {**self.edits, **self.migrated_texts}:
            table = self.tables[name]
            blocks = (
                self._edited_block(base, name, s) for s in split_range(base.n_rows, _ROWS_AT_ONCE)
            )
            tables[table] = context.write_batches(
                f"edited_{table}", base.n_rows, blocks, TEXT_DTYPE
            )
        dropped = set(base.attribute_tables.values()) - set(self.tables.values())
        kept = base.without_tables(dropped.__contains__)
        return kept.with_changes(tables, attributes=self.tables, attribute_types=self.types)


def compare_attributes(
    base: Snapshot,
    offered: Mapping[str, Attribute] | None,
    staying: np.ndarray,
    assigned: AttributeAssignments,
) -> AttributeChanges:
    """`staying` has each offered item's row, or −1 where the item will get a new row."""
    tables = base.attribute_tables if offered is None else schema.attribute_table_names(offered)
    old_types = {n: own for n, own in base.record["attribute_types"].items() if n in tables}
    new_types = {name: attribute.type for name, attribute in (offered or {}).items()}
    migrated = {
        name: read_stored_attribute(base, name, new_types.get(name))
        for name, own in old_types.items()
        if own is None
    }
    old_types |= {name: attribute.type.record() for name, attribute in migrated.items()}
    types, edits, stays = dict(old_types), {}, staying >= 0
    given = {
        n: (staying[stays], Attribute(a.type, a.texts[stays])) for n, a in (offered or {}).items()
    }
    for name, (rows, attribute) in {**given, **assigned}.items():
        types[name], texts, order = attribute.type.record(), attribute.texts, np.argsort(rows)
        if name in old_types:
            old = migrated[name].texts if name in migrated else base[tables[name]]
            blocks = split_batches(order, _ROWS_AT_ONCE)
            differing = (some[old.take(rows[some]) != texts[some]] for some in blocks)
            order = np.concatenate([order[:0], *differing])
        if len(order) or name not in old_types:
            edits[name] = rows[order], texts[order]
    return AttributeChanges(
        fresh_mask=np.zeros(len(staying), bool),
        tables=tables,
        types=types,
        offered_texts={name: attribute.texts for name, attribute in (offered or {}).items()},
        edits=edits,
        migrated_texts={name: attribute.texts for name, attribute in migrated.items()},
        has_type_change=any(types[name]["type"] != own["type"] for name, own in old_types.items()),
    )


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
            "give it an id column, or name its rows with `ids`"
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
        log.warning(f"`remove`: {len(absent):,} ids are not in the store, such as {absent[0]!r}")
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
        from lcmd_dask.pipeline.image_input import compare_images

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
            "if that is meant, use `force=True`"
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
        return "`mode='exact'` was asked for"
    if plan.width != built.width or plan.width >= min(plan.count, built.count) - 1:
        return "each list holds the whole collection"
    if (share := count_drift(snapshot, changes) / built.count) > _MOST_DRIFT:
        return f"{share:.0%} of the items have changed since the last build"
    return ""
