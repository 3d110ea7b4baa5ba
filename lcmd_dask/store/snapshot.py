"""What the tables of an index's generation mean."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress
from typing import Any, Self, Unpack

import numpy as np

from lcmd_dask.ids import IdIndex, IdList
from lcmd_dask.kernels.hashtable import RowHashMap
from lcmd_dask.measures.fusion import FusedMetric, WhitenedMetric, Whitening
from lcmd_dask.measures.measure import Measure
from lcmd_dask.ranges import floor_power_of_two, split_range
from lcmd_dask.settings import Plan, Settings
from lcmd_dask.store import schema
from lcmd_dask.store.generations import Generation
from lcmd_dask.store.patches import Patch, PatchedListTable, PatchedTable
from lcmd_dask.store.table import ListTable, StoreTable, TableLike

_PAIRS_AT_ONCE = 1 << 19
_IDS_AT_ONCE = 1 << 17


class Snapshot(Generation):
    """Rows are in store order, which keeps neighbours together; `ids` names them."""

    @property
    def n_rows(self) -> int:
        return len(self[schema.INPUT_ROWS])

    @property
    def n_items(self) -> int:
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
        return Plan(**self.record["plan"])

    @cached_property
    def measures(self) -> tuple[Measure, ...]:
        return tuple(Measure(**measure) for measure in self.record["measures"])

    @cached_property
    def fused_metric(self) -> FusedMetric:
        return FusedMetric(self.measures)

    @cached_property
    def whitened_metric(self) -> WhitenedMetric:
        """The learnt metric, which is `fused` where nothing was learnt."""
        learnt = self.record["whitened"]
        whitenings = {
            m.name: Whitening(self[schema.WHITENING.format(number)].read(), **learnt[m.name])
            for number, m in enumerate(self.measures)
            if m.name in learnt
        }
        return WhitenedMetric(self.fused_metric, whitenings)

    @property
    def attribute_tables(self) -> dict[str, str]:
        """Each one's table, by its name."""
        return self.record["attributes"]

    @property
    def has_features(self) -> bool:
        """Whether the features give the distance between any two items."""
        return all(measure.has_features for measure in self.measures)

    @property
    def mean_san_size(self) -> int:
        """k̄; the smallest, where each measure has its own."""
        return min(sizes["mean_size"] for sizes in self.record["neighbourhoods"].values())

    @property
    def n_patches(self) -> int:
        """How many updates have not been compacted."""
        return self.record["patches"]

    def unpatched_table(self, name: str) -> StoreTable:
        """A table without its patches."""
        return super().__getitem__(name)

    def patch(self, names: schema.ListTableNames) -> Patch:
        own = schema.PATCH_SPECS[names]
        entries, runs = (self.unpatched_table(name) if name in self else None for name in own[:2])
        return Patch(ListTable(*map(self.unpatched_table, names)), own, entries, runs, self.is_live)

    def __getitem__(self, name: str) -> StoreTable:
        for names in schema.PATCH_SPECS if self.n_patches else ():
            if name in names:
                return PatchedTable(
                    self.unpatched_table(name).parts, self.patch(names), names.index(name)
                )
        return self.unpatched_table(name)

    @property
    def tables(self) -> dict[str, StoreTable]:
        return {name: self.unpatched_table(name) for name in self.record["tables"]}

    def with_changes(
        self, *added: Mapping[str, TableLike | None], **record: Unpack[schema.GenerationRecord]
    ) -> Self:
        """What a later generation would be with these tables, and these entries in its record."""
        given = (item for each in added for item in each.items())
        layouts = {
            name: StoreTable.stack(table).to_layout() for name, table in given if table is not None
        }
        record["tables"] = self.record["tables"] | layouts
        return replace(self, record=self.record | record)

    def with_appended(self, *added: Mapping[str, TableLike]) -> Self:
        given = (item for each in added for item in each.items())
        return self.with_changes(
            {n: StoreTable.stack(self[n], new) if n in self else new for n, new in given}
        )

    def without_tables(self, unwanted: Callable[[str], bool]) -> Self:
        kept = {name: parts for name, parts in self.record["tables"].items() if not unwanted(name)}
        return replace(self, record=self.record | {"tables": kept})

    @cached_property
    def _id_index(self) -> tuple[IdIndex, np.ndarray]:
        """Of the live rows' ids; and for each removed row, how many live ones come before it."""
        ids, removed = self[schema.IDS], np.sort(self.removed_rows)
        batches = (
            ids.read(span)[self.is_live(np.arange(span.start, span.stop))]
            for span in split_range(len(ids), _IDS_AT_ONCE)
        )
        return IdIndex(batches, len(ids) - len(removed)), removed - np.arange(len(removed))

    @property
    def has_id_index(self) -> bool:
        return "_id_index" in vars(self)

    def ids_to_rows(self, ids: IdList | Sequence[str] | np.ndarray) -> np.ndarray:
        """Each id's row, or −1. The first call with any ids reads all of the store's."""
        if not len(ids):
            return np.empty(0, np.int32)
        index, gaps = self._id_index
        places = ids.positions_in(index) if isinstance(ids, IdList) else index.find(ids)
        return places + np.searchsorted(gaps, places, side="right").astype(np.int32)

    def iter_image_files(self) -> Iterator[tuple[str, str, str]]:
        """Yield the id, path and stamp of each item's image, and then of each skipped file."""
        if schema.IMAGE_PATHS in self:
            files = zip(
                *(
                    self[n].iter_rows()
                    for n in (schema.IDS, schema.IMAGE_PATHS, schema.IMAGE_STAMPS)
                ),
                strict=True,
            )
            yield from (file for file in compress(files, self.live_mask()) if file[1])
            yield from zip(
                *(self[name].iter_rows() for name in schema.SKIPPED_TABLES[:3]), strict=True
            )

    def rows_to_ids(self, rows: np.ndarray) -> np.ndarray:
        return self[schema.IDS].take(rows.ravel()).reshape(rows.shape)

    def __getstate__(self) -> dict[str, Any]:
        """Tasks are sent the record, and nothing that was read through it."""
        return {"folder": self.folder, "number": self.number, "record": self.record}

    @cached_property
    def removed_rows(self) -> np.ndarray:
        """The rows that updates have removed, in the order in which they did."""
        return (
            self[schema.REMOVED_ROWS].read()
            if schema.REMOVED_ROWS in self
            else np.empty(0, np.int32)
        )

    @cached_property
    def _removed_places(self) -> RowHashMap:
        return RowHashMap(self.removed_rows)

    def is_live(self, rows: np.ndarray) -> np.ndarray:
        """Marks those of the rows that are items."""
        return (
            self._removed_places.lookup(rows) < 0
            if len(self.removed_rows)
            else np.ones(rows.shape, bool)
        )

    def live_mask(self) -> np.ndarray:
        """The same for all rows, which is not for a task to ask."""
        live = np.ones(self.n_rows, bool)
        live[self.removed_rows] = False
        return live

    def input_order(self) -> np.ndarray:
        """The items' rows, in the order in which the inputs had them."""
        order = np.argsort(self[schema.INPUT_ROWS].read(), kind="stable")
        return order[self.live_mask()[order]]

    def input_positions(self) -> np.ndarray:
        """For each row that is an item, its place in that order."""
        order, positions = self.input_order(), np.empty(self.n_rows, np.int32)
        positions[order] = np.arange(len(order))
        return positions

    def lists(self, names: schema.ListTableNames) -> ListTable:
        halves = self[names.rows], self[names.values]
        patched = self.n_patches and names in schema.PATCH_SPECS
        return PatchedListTable(*halves, self.patch(names)) if patched else ListTable(*halves)

    def iter_list_blocks(
        self, names: schema.ListTableNames
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Blocks of (items' rows, their lists' rows, the lists' values), cut to `top`."""
        lists, live = self.lists(names), self.live_mask()
        for span in split_range(
            self.n_rows, floor_power_of_two(_PAIRS_AT_ONCE / lists.width, 1, 8192)
        ):
            kept = live[span.start : span.stop]
            cut, (rows, values) = (kept, slice(self.top)), lists.read(span)
            yield np.asarray(span)[kept], rows[cut], values[cut]
