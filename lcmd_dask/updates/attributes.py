"""Compare offered attributes with the store's. A change to them alone ranks nothing again."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.ingest.features import Ingested
from lcmd_dask.ingest.vectors import values_digest
from lcmd_dask.spans import parts, spans
from lcmd_dask.store import TEXT, Snapshot, schema
from lcmd_dask.updates.changes import InputChanges

_ROWS_AT_ONCE = 1 << 16

# By name: some of the store's rows, and a value for each.
Assigned = Mapping[str, tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class AttributeChanges(InputChanges):
    """The store is to keep `tables`. `offered` has a value for each offered item.

    `edits` are for the items that stay, in ascending rows.
    """

    tables: dict[str, str]
    offered: Mapping[str, np.ndarray]
    edits: Assigned

    @property
    def identity(self) -> Any:
        edits = (part for edit in self.edits.values() for part in edit)
        return [
            self.tables,
            list(self.edits),
            *map(values_digest, (*self.offered.values(), *edits)),
        ]

    @property
    def edited(self) -> int:
        return len(np.unique(np.concatenate([[], *(rows for rows, _ in self.edits.values())])))

    def ingest(
        self, context: BuildContext, items: Ingested, wanted: np.ndarray
    ) -> tuple[Self, Ingested]:
        return self, items.adding(**{self.tables[n]: own for n, own in self.offered.items()})

    def outdates(self, base: Snapshot) -> bool:
        return bool(self.edits) or self.tables != base.attributes

    def written(self, context: BuildContext, base: Snapshot) -> Snapshot:
        def edited(name: str, span: range) -> np.ndarray:
            table, (rows, values) = self.tables[name], self.edits[name]
            block = base[table].read(span) if table in base else np.full(len(span), "", object)
            own = slice(*np.searchsorted(rows, [span.start, span.stop]))
            block[rows[own] - span.start] = values[own]
            return block

        blocks, dropped = spans(base.rows, _ROWS_AT_ONCE), set(base.attributes.values())
        dropped -= set(self.tables.values())
        tables = {
            self.tables[name]: context.streamed(
                f"edited_{self.tables[name]}", base.rows, (edited(name, s) for s in blocks), TEXT
            )
            for name in self.edits
        }
        return base.without(dropped.__contains__).replacing(tables, attributes=self.tables)


def compare_attributes(
    base: Snapshot,
    offered: Mapping[str, np.ndarray] | None,
    staying: np.ndarray,
    assigned: Assigned,
) -> AttributeChanges:
    """`staying` has each offered item's row, or −1 where it will get a new one."""
    tables = base.attributes if offered is None else schema.attribute_tables(offered)
    kept, edits = staying >= 0, {}
    given = {name: (staying[kept], values[kept]) for name, values in (offered or {}).items()}
    for name, (rows, values) in {**given, **assigned}.items():
        order = np.argsort(rows)
        if tables[name] in base:
            differing = (
                some[base[tables[name]].take(rows[some]) != values[some]]
                for some in parts(order, _ROWS_AT_ONCE)
            )
            order = np.concatenate([order[:0], *differing])
        if len(order) or tables[name] not in base:
            edits[name] = rows[order], values[order]
    return AttributeChanges(np.zeros(len(staying), bool), tables, offered or {}, edits)
