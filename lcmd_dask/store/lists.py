"""Pairs of tables that hold a list for each item."""

from dataclasses import dataclass

import numpy as np

from lcmd_dask.store.arrays import StoreArray
from lcmd_dask.store.cache import CachedTables
from lcmd_dask.store.schema import ListTableNames
from lcmd_dask.store.tables import TableLike


@dataclass(frozen=True)
class ListTable:
    """A fixed number of (row, value) pairs for each item: neighbours, edges, walks or ranks."""

    rows: TableLike
    values: TableLike

    def as_tables(self, names: ListTableNames) -> dict[str, TableLike]:
        return {names.rows: self.rows, names.values: self.values}

    @property
    def width(self) -> int:
        return self.rows.shape[1]

    @property
    def row_bytes(self) -> int:
        return self.rows.row_bytes + self.values.row_bytes

    def read(self, span: range) -> tuple[np.ndarray, np.ndarray]:
        return self.rows.read(span), self.values.read(span)

    def take(self, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.rows.take(items), self.values.take(items)

    def write(self, start: int, rows: np.ndarray, values: np.ndarray) -> None:
        assert isinstance(self.rows, StoreArray) and isinstance(self.values, StoreArray)
        self.rows.write(start, rows)
        self.values.write(start, values)


class CachedListTable(CachedTables):
    """Lists whose chunks are read only once, as long as they fit in `budget` bytes."""

    def __init__(self, lists: ListTable, budget: int) -> None:
        super().__init__([lists.rows, lists.values], budget)
        self.width = lists.width

    def locate(self, items: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The slots of the items' lists in the two arrays that follow, until the next call."""
        slots, (rows, values) = self._locate(items)
        return slots, rows, values
