"""Compare offered attributes with the store's. A change to them alone ranks nothing again."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.ingest.attributes import read_stored_attribute
from lcmd_dask.ingest.features import PendingItems
from lcmd_dask.ingest.vectors import values_digest
from lcmd_dask.io.attributes import Attribute
from lcmd_dask.spans import split_batches, split_range
from lcmd_dask.store import TEXT_DTYPE, Snapshot, schema
from lcmd_dask.updates.changes import InputChanges

_ROWS_AT_ONCE = 1 << 16
# By name: some of the store's rows, and a value for each.
AttributeAssignments = Mapping[str, tuple[np.ndarray, Attribute]]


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
