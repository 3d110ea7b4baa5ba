"""The zarr layout, its generations and its checks."""

from lcmd_dask.store.arrays import StoreArray
from lcmd_dask.store.cache import CachedTable
from lcmd_dask.store.codecs import TEXT_DTYPE
from lcmd_dask.store.draft import Draft
from lcmd_dask.store.lists import CachedListTable, ListTable
from lcmd_dask.store.snapshot import Snapshot
from lcmd_dask.store.tables import StoreTable, TableLike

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
