"""Whether arrays are whole: every chunk that a record needs is there and has its checksum."""

import json
from collections.abc import Iterable

from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import MissingFileError
from lcmd_dask.store.arrays import CorruptStoreError, StoreArray
from lcmd_dask.threads import thread_map

# A file's position, or None for the array's zarr.json.
ArrayFile = tuple[StoreArray, tuple[int, ...] | None]


def list_array_files(parts: Iterable[StoreArray]) -> dict[str, ArrayFile]:
    """The files that the parts need, by key."""
    found: dict[str, ArrayFile] = {}
    for part in set(parts):
        found[f"{part.path}/zarr.json"] = part, None
        found.update(
            (part.file_key(position), (part, position)) for position in part.file_positions()
        )
    return found


def _metadata_fault(array: StoreArray) -> str | None:
    key = f"{array.path}/zarr.json"
    try:
        stored = json.loads(bytes(array.folder.get(key)))
        chunks = stored["chunk_grid"]["configuration"]["chunk_shape"]
        described = tuple(stored["shape"]), stored["data_type"], tuple(chunks)
    except MissingFileError:
        return "the array's description is missing"
    except LcmdError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError):
        return "the array's description is damaged"
    agrees = described == (array.shape, array.dtype, array.file_shape)
    return None if agrees else "the array's description differs from the generation's record"


def _fault(array: StoreArray, position: tuple[int, ...] | None) -> str | None:
    if position is None:
        return _metadata_fault(array)
    try:
        array.verify_file(position)
    except CorruptStoreError as error:
        missing = isinstance(error.__cause__, MissingFileError)
        return f"the chunk is {'missing' if missing else 'damaged'}"
    except LcmdError:
        raise
    except ValueError:
        return "the chunk has the wrong size"
    return None


def find_corrupt_files(needed: dict[str, ArrayFile]) -> list[tuple[str, str]]:
    """Read every piece, and give the key and the fault of each bad one."""
    found = zip(needed, thread_map(_fault, needed.values()), strict=True)
    return sorted((key, fault) for key, fault in found if fault)
