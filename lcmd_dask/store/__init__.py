"""The zarr layout, its generations and its checks."""

from lcmd_dask.store.array import TEXT_DTYPE, StoreArray
from lcmd_dask.store.snapshot import Snapshot
from lcmd_dask.store.table import CachedListTable, CachedTable, ListTable, StoreTable, TableLike
from lcmd_dask.store.transaction import Draft

__all__ = [
    "TEXT_DTYPE",
    "CachedListTable",
    "CachedTable",
    "Draft",
    "ListTable",
    "Snapshot",
    "StoreArray",
    "StoreTable",
    "TableLike",
]
