"""A store is a series of immutable generations. Writing a generation's record publishes it.

Whether arrays are whole: every chunk that a record needs is there and has its checksum.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from lcmd_dask.errors import BusyError, LcmdError
from lcmd_dask.filesystem import (
    PROBE_PREFIX,
    AccessDeniedError,
    Folder,
    MissingFileError,
    WriteConflictError,
    check_writable_url,
    is_temporary_file,
    thread_map,
)
from lcmd_dask.limits import validate_integer
from lcmd_dask.store.array import CorruptStoreError, StoreArray
from lcmd_dask.store.migrations import upgrade_record
from lcmd_dask.store.schema import PATCHED_TABLES, UNPATCHED_NAME, GenerationRecord
from lcmd_dask.store.table import StoreTable

FORMAT_VERSION = 3
_FORMAT_KEY = "lcmd_format"
_CHECKSUM = "checksum"
# Written after a record and beside it, so that the record cannot be lost without a trace.
_RECEIPT = "published"
_PENDING = "patches are pending - apply them, or run lcmd compact"
_RECORD = re.compile(rf"generations/([0-9]{{6,}})/(zarr\.json|{_RECEIPT})")
_RUN = re.compile(r"([0-9]{6,})-[0-9a-f]+")

# A file's position, or None for the array's zarr.json.
ArrayFile = tuple[StoreArray, tuple[int, ...] | None]


def write_zarr_group(
    folder: Folder, path: str, attributes: Mapping[str, Any] | None = None
) -> None:
    """Write a zarr group. One with attributes is a record, and is never written over."""
    group = {"zarr_format": 3, "node_type": "group", "attributes": attributes or {}}
    folder.put_json(f"{path}/zarr.json".lstrip("/"), group, exclusive=bool(attributes))


def is_store(folder: Folder) -> bool:
    """Whether the folder is a store. A store of a later format is refused."""
    if folder.local_path and not folder.is_local_folder():
        return False
    try:
        group = folder.get_json("zarr.json")
    except MissingFileError:
        return False
    except AccessDeniedError:
        # Without the right to list, S3 does not say that a key is missing.
        if folder.is_file():
            return False
        raise
    attributes = group.get("attributes") if isinstance(group, dict) else None
    version = attributes.get(_FORMAT_KEY) if isinstance(attributes, dict) else None
    if version is not None and version not in range(1, FORMAT_VERSION + 1):
        raise LcmdError(
            f"{folder.url}: the store has format version {version}, and this release of "
            f"lcmd-dask reads up to version {FORMAT_VERSION}: upgrade lcmd-dask"
        )
    return version is not None


def require_writable_store(folder: Folder) -> None:
    """Refuse a place that holds anything but a store."""
    check_writable_url(folder.url)
    # Listed first, so that a store which another job makes meanwhile is seen as one.
    names = folder.list_names()
    if is_store(folder):
        return
    # A fresh volume has lost+found, and a killed first run leaves its temporary files.
    foreign = [
        n
        for n in names
        if not (n == "lost+found" or n.startswith(PROBE_PREFIX) or is_temporary_file(n))
    ]
    if foreign or folder.is_file():
        raise LcmdError(f"{folder.url}: exists and is not a store, so it will not be overwritten")


def create_store(folder: Folder) -> None:
    """Make an empty store, unless there is one."""
    require_writable_store(folder)
    if is_store(folder):
        return
    if folder.local_path:
        with folder.translate_errors("create", ""):
            folder.local_path.mkdir(parents=True, exist_ok=True)
    with suppress(WriteConflictError):
        write_zarr_group(folder, "", {_FORMAT_KEY: FORMAT_VERSION})


def raise_format_version(folder: Folder) -> None:
    """Let a store hold what this release writes. Its older generations stay as they are.

    That takes one atomic write, so a kill leaves a store of either format, and both open.
    """
    root = folder.get_json("zarr.json")
    if root["attributes"][_FORMAT_KEY] < FORMAT_VERSION:
        root["attributes"][_FORMAT_KEY] = FORMAT_VERSION
        folder.put_json("zarr.json", root, durable=True)


def generation_path(number: int) -> str:
    return f"generations/{number:06d}"


def list_generations(folder: Folder) -> list[int]:
    """The published generations, oldest first, with those whose records have been lost."""
    found = [m for file in folder.list_files("generations") if (m := _RECORD.fullmatch(file.key))]
    # An older receipt is what a killed prune has left.
    oldest = min((int(match[1]) for match in found if match[2] != _RECEIPT), default=0)
    return sorted({int(match[1]) for match in found if int(match[1]) >= oldest})


def newest_generation_number(folder: Folder) -> int:
    """0 where nothing has been published."""
    return max(list_generations(folder), default=0)


def write_receipt(folder: Folder, number: int) -> None:
    if _RECEIPT not in folder.list_names(generation_path(number)):
        folder.put(f"{generation_path(number)}/{_RECEIPT}", b"")


def require_generations(folder: Folder, only: int | None = None) -> list[int]:
    """The same, or `only` one of them, of what must be a store with such a generation."""
    if not is_store(folder):
        raise LcmdError(f"{folder.url}: not a store (`lcmd index` makes one)")
    if not (numbers := list_generations(folder)):
        raise LcmdError(f"{folder.url}: the store is incomplete: run `lcmd index` again")
    if only is not None and (only := validate_integer("generation", only, 0)) not in numbers:
        raise LcmdError(f"{folder.url}: no generation {only}; it has {numbers}")
    return numbers if only is None else [only]


def list_runs(folder: Folder) -> dict[str, int]:
    """The path of each run's data, and the number of the generation that it was for."""
    matches = map(_RUN.fullmatch, folder.list_names("data"))
    return {f"data/{run[0]}": int(run[1]) for run in matches if run}


@dataclass(frozen=True)
class Generation:
    """One published state of a store: its record, and the tables that the record names."""

    folder: Folder
    number: int
    record: GenerationRecord

    @classmethod
    def open(cls, folder: Folder, number: int | None = None) -> Self:
        """A generation by its number, or the newest."""
        return cls.read(folder, require_generations(folder, number)[-1])

    @classmethod
    def read(cls, folder: Folder, number: int) -> Self:
        """A generation that is known to be published."""
        key = f"{generation_path(number)}/zarr.json"
        try:
            data = bytes(folder.get(key))
        except MissingFileError as error:
            cause = "the record is missing, so the store is incomplete: see `lcmd rollback`"
            raise CorruptStoreError(f"{folder.url}/{key}: {cause}") from error
        try:
            record = json.loads(data)["attributes"]
            if record.pop(_CHECKSUM, None) in (None, _checksum(record)):
                return cls(folder, number, _as_used(upgrade_record(record)))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            pass
        raise CorruptStoreError(f"{folder.url}/{key}: the record is damaged: see `lcmd rollback`")

    def __contains__(self, name: str) -> bool:
        return name in self.record["tables"]

    def __getitem__(self, name: str) -> StoreTable:
        return StoreTable.from_layout(self.folder, self.record["tables"][name])

    def arrays(self) -> list[StoreArray]:
        return [part for name in self.record["tables"] for part in self[name].parts]


def _checksum(record: GenerationRecord) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()


def _as_saved(record: GenerationRecord) -> GenerationRecord:
    """A reader that knows nothing of patches must fail, and not take old lists for current."""
    tables = dict(record["tables"])
    for name in PATCHED_TABLES if record["patches"] else ():
        tables[UNPATCHED_NAME.format(name)] = tables[name]
        tables[name] = [{"path": _PENDING, "rows": [0, 0]}]
    return record | {"tables": tables}


def _as_used(record: GenerationRecord) -> GenerationRecord:
    for name in PATCHED_TABLES if record["patches"] else ():
        record["tables"][name] = record["tables"].pop(UNPATCHED_NAME.format(name))
    return record


def publish_record(folder: Folder, number: int, record: GenerationRecord) -> Generation:
    """Make a record the store's newest generation, in one atomic write."""
    record = json.loads(json.dumps(record))
    write_zarr_group(folder, "generations")
    folder.fsync(["generations/zarr.json"])
    saved = _as_saved(record)
    try:
        write_zarr_group(folder, generation_path(number), {**saved, _CHECKSUM: _checksum(saved)})
    except WriteConflictError:
        # A request that is sent again may find its own first attempt.
        if Generation.read(folder, number).record != record:
            message = f"{folder.url}: another job has published generation {number} meanwhile"
            raise BusyError(message) from None
    return Generation(folder, number, record)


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
