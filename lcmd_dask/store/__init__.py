"""The zarr layout, its generations and its checks."""

from lcmd_dask.store.arrays import Array
from lcmd_dask.store.cache import Cached
from lcmd_dask.store.codecs import TEXT
from lcmd_dask.store.draft import Draft
from lcmd_dask.store.lists import CachedLists, Lists
from lcmd_dask.store.snapshot import Snapshot
from lcmd_dask.store.tables import Rows, Table

__all__ = ["TEXT", "Array", "Cached", "CachedLists", "Draft", "Lists", "Rows", "Snapshot", "Table"]
