"""What the tables of an index's generation mean."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from lcmd_dask.measures.measure import Measure
from lcmd_dask.settings import Settings
from lcmd_dask.spans import power_of_two, spans
from lcmd_dask.store.arrays import Rows, Table
from lcmd_dask.store.generations import Generation

# Tables that come in pairs, NAME_rows and NAME_VALUES.
LIST_VALUES = {
    "neighbour": "distances",
    "graph": "weights",
    "affinity": "weights",
    "walk": "weights",
    "rank": "scores",
}
# The distance of the entries that pad a list from which items were removed.
NO_NEIGHBOUR = float(np.finfo(np.float32).max)
MATRICES = ("distance", "affinity", "diffused")
_PAIRS_AT_ONCE = 1 << 19


class Contents(Generation):
    """Rows are in store order, which keeps neighbours together; `ids` names them."""

    @property
    def rows(self) -> int:
        return len(self["ids"])

    @property
    def top(self) -> int:
        return self.record["top"]

    @cached_property
    def settings(self) -> Settings:
        return Settings(**self.record["settings"])

    @cached_property
    def measures(self) -> tuple[Measure, ...]:
        return tuple(Measure(**measure) for measure in self.record["measures"])

    @property
    def searchable(self) -> bool:
        """Whether the features give the distance between any two items."""
        return all(measure.is_described for measure in self.measures)

    @property
    def mean_size(self) -> int:
        """k̄; the smallest, where each measure has its own."""
        return min(sizes["mean_size"] for sizes in self.record["neighbourhoods"].values())

    @property
    def tables(self) -> dict[str, Table]:
        return {name: self[name] for name in self.record["tables"]}

    def replacing(self, tables: Mapping[str, Rows], /, **record: Any) -> "Contents":
        """What a later generation would be with these tables, and these entries in its record."""
        layouts = {name: Table.of(table).layout() for name, table in tables.items()}
        return replace(
            self, record={**self.record, **record, "tables": self.record["tables"] | layouts}
        )

    def appending(self, rows: Mapping[str, Rows]) -> "Contents":
        return self.replacing(
            {name: Table.of(self[name], new) if name in self else new for name, new in rows.items()}
        )

    def without(self, names: Sequence[str]) -> "Contents":
        kept = {name: parts for name, parts in self.record["tables"].items() if name not in names}
        return replace(self, record={**self.record, "tables": kept})

    @cached_property
    def _rows_by_id(self) -> dict[str, int]:
        rows = np.flatnonzero(self.live())
        return dict(zip(self["ids"].read()[rows], rows.tolist(), strict=True))

    def rows_of(self, ids: Iterable[str]) -> np.ndarray:
        """Each id's row, or −1. The first call with any ids reads all of the store's."""
        return np.array([self._rows_by_id.get(item, -1) for item in ids], np.int32)

    def __getstate__(self) -> dict[str, Any]:
        """Tasks are sent the record, and nothing that was read through it."""
        return {"folder": self.folder, "number": self.number, "record": self.record}

    def live(self) -> np.ndarray:
        """Marks the rows that are items. The others were removed by an update."""
        live = np.ones(self.rows, bool)
        if "removed" in self:
            live[self["removed"].read()] = False
        return live

    def input_order(self) -> np.ndarray:
        """The items' rows, in the order in which the inputs had them."""
        order = np.argsort(self["input_rows"].read(), kind="stable")
        return order[self.live()[order]]

    def lists(self, name: str) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Blocks of (items' rows, their lists' rows, the lists' values), cut to `top`."""
        rows, values, live = self[f"{name}_rows"], self[f"{name}_{LIST_VALUES[name]}"], self.live()
        for span in spans(self.rows, power_of_two(_PAIRS_AT_ONCE / rows.shape[1], 1, 8192)):
            kept = live[span.start : span.stop]
            cut = kept, slice(self.top)
            yield np.asarray(span)[kept], rows.read(span)[cut], values.read(span)[cut]
