"""What the tables of an index's generation mean."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Self, Unpack

import numpy as np

from lcmd_dask.measures.fused import FusedMetric
from lcmd_dask.measures.measure import Measure
from lcmd_dask.plan import Plan
from lcmd_dask.settings import Settings
from lcmd_dask.spans import power_of_two, spans
from lcmd_dask.store import schema
from lcmd_dask.store.arrays import Rows, Table
from lcmd_dask.store.generations import Generation
from lcmd_dask.store.lists import Lists

_PAIRS_AT_ONCE = 1 << 19


class Snapshot(Generation):
    """Rows are in store order, which keeps neighbours together; `ids` names them."""

    @property
    def rows(self) -> int:
        return len(self[schema.INPUT_ROWS])

    @property
    def items(self) -> int:
        return self.record["items"]

    @property
    def top(self) -> int:
        return self.record["top"]

    @cached_property
    def settings(self) -> Settings:
        return Settings(**self.record["settings"])

    @cached_property
    def plan(self) -> Plan:
        """That of the last build."""
        return Plan.from_record(self.record["plan"])

    @cached_property
    def measures(self) -> tuple[Measure, ...]:
        return tuple(Measure(**measure) for measure in self.record["measures"])

    @cached_property
    def fused(self) -> FusedMetric:
        return FusedMetric(self.measures)

    @property
    def searchable(self) -> bool:
        """Whether the features give the distance between any two items."""
        return all(measure.has_features for measure in self.measures)

    @property
    def mean_size(self) -> int:
        """k̄; the smallest, where each measure has its own."""
        return min(sizes["mean_size"] for sizes in self.record["neighbourhoods"].values())

    @property
    def tables(self) -> dict[str, Table]:
        return {name: self[name] for name in self.record["tables"]}

    def replacing(self, *added: Mapping[str, Rows | None], **record: Unpack[schema.Record]) -> Self:
        """What a later generation would be with these tables, and these entries in its record."""
        given = (item for each in added for item in each.items())
        layouts = {name: Table.of(table).layout() for name, table in given if table is not None}
        record["tables"] = self.record["tables"] | layouts
        return replace(self, record=self.record | record)

    def appending(self, *added: Mapping[str, Rows]) -> Self:
        given = (item for each in added for item in each.items())
        return self.replacing({n: Table.of(self[n], new) if n in self else new for n, new in given})

    def without(self, unwanted: Callable[[str], bool]) -> Self:
        kept = {name: parts for name, parts in self.record["tables"].items() if not unwanted(name)}
        return replace(self, record=self.record | {"tables": kept})

    @cached_property
    def _rows_by_id(self) -> dict[str, int]:
        rows = np.flatnonzero(self.live())
        return dict(zip(self[schema.IDS].read()[rows], rows.tolist(), strict=True))

    def rows_of(self, ids: Iterable[str]) -> np.ndarray:
        """Each id's row, or −1. The first call with any ids reads all of the store's."""
        return np.array([self._rows_by_id.get(item, -1) for item in ids], np.int32)

    def ids_of(self, rows: np.ndarray) -> np.ndarray:
        return self[schema.IDS].take(rows.ravel()).reshape(rows.shape)

    def __getstate__(self) -> dict[str, Any]:
        """Tasks are sent the record, and nothing that was read through it."""
        return {"folder": self.folder, "number": self.number, "record": self.record}

    def live(self) -> np.ndarray:
        """Marks the rows that are items. The others were removed by an update."""
        live = np.ones(self.rows, bool)
        if schema.REMOVED_ROWS in self:
            live[self[schema.REMOVED_ROWS].read()] = False
        return live

    def input_order(self) -> np.ndarray:
        """The items' rows, in the order in which the inputs had them."""
        order = np.argsort(self[schema.INPUT_ROWS].read(), kind="stable")
        return order[self.live()[order]]

    def lists(self, names: schema.ListNames) -> Lists:
        return Lists(self[names.rows], self[names.values])

    def list_blocks(
        self, names: schema.ListNames
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Blocks of (items' rows, their lists' rows, the lists' values), cut to `top`."""
        rows, values, live = self[names.rows], self[names.values], self.live()
        for span in spans(self.rows, power_of_two(_PAIRS_AT_ONCE / rows.shape[1], 1, 8192)):
            kept = live[span.start : span.stop]
            cut = kept, slice(self.top)
            yield np.asarray(span)[kept], rows.read(span)[cut], values.read(span)[cut]
