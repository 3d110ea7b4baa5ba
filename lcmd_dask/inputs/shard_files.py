"""Which files of a folder are the parts of one table or array, and in which order."""

import re
from collections.abc import Iterator, Sequence
from urllib.parse import unquote

from lcmd_dask.folders import Location, names_in
from lcmd_dask.inputs.files import suffix

# A folder's shards are of the first of these groups that it has any of.
VECTOR_SUFFIXES = (
    (".npy", ".parquet", ".pq"),
    (".fvecs", ".bvecs", ".ivecs", ".safetensors", ".h5", ".hdf5", ".hdf"),
)
_DEEPEST = 8


def _natural(name: str) -> list[int | str]:
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d+)", name))]


def _under(folder: str, suffixes: Sequence[str], depth: int, every: bool) -> Iterator[str]:
    """Spark's and macOS's own files are passed over, and so is a store."""
    names = [name for name in names_in(folder) if not name.startswith((".", "_"))]
    if "zarr.json" in names:
        return
    every |= not any(suffix(name) in suffixes for name in names)
    for name in sorted(names, key=_natural):
        inside = depth and ("=" in name or (every and not suffix(name)[1:2].isalpha()))
        if suffix(name) in suffixes and not ("=" in name and names_in(f"{folder}/{name}")):
            yield f"{folder}/{name}"
        elif inside:
            yield from _under(f"{folder}/{name}", suffixes, depth - 1, every)


def files_under(location: Location, suffixes: Sequence[str], every: bool = False) -> list[str]:
    """part-2 comes before part-10.

    Hive's partitions are entered. Other subfolders are if there is nothing beside them, or `every`.
    """
    return list(_under(str(location).rstrip("/"), suffixes, _DEEPEST, every))


def shard_files(location: Location) -> list[str]:
    found = (files_under(location, suffixes) for suffixes in VECTOR_SUFFIXES)
    return next(filter(None, found), [])


def partition_of(file: str, folder: str) -> dict[str, str]:
    """The columns that Hive keeps in the names of the folders between the two."""
    names = file.removeprefix(folder.rstrip("/")).split("/")[:-1]
    pairs = (map(unquote, name.split("=", 1)) for name in names if "=" in name)
    return {name: value.replace("__HIVE_DEFAULT_PARTITION__", "") for name, value in pairs}
