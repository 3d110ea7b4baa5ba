"""What lets a stage go on where it was interrupted.

A generation that is being written: its arrays, and a journal of the finished tasks.
"""

import base64
import hashlib
import io
import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import numpy as np

from lcmd_dask.errors import LcmdError, TransientError
from lcmd_dask.filesystem import PROBE_PREFIX, Folder, is_temporary_file, thread_map
from lcmd_dask.kernels.jit import kernels_digest
from lcmd_dask.store import schema
from lcmd_dask.store.array import CorruptStoreError, StoreArray
from lcmd_dask.store.generations import (
    Generation,
    create_store,
    find_corrupt_files,
    generation_path,
    list_array_files,
    list_runs,
    newest_generation_number,
    publish_record,
    raise_format_version,
    write_receipt,
    write_zarr_group,
)
from lcmd_dask.store.lock import BusyError, LockCheck, writer_lock
from lcmd_dask.store.table import StoreTable, TableLike

_ARRAY = "$npy"

log = logging.getLogger(__name__)

_JOURNAL = "journal"


def _as_json(array: np.ndarray) -> dict[str, str]:
    np.save(file := io.BytesIO(), array, allow_pickle=False)
    return {_ARRAY: base64.b64encode(file.getbuffer()).decode()}


def _from_json(entries: dict[str, Any]) -> Any:
    if entries.keys() != {_ARRAY}:
        return entries
    return np.load(io.BytesIO(base64.b64decode(entries[_ARRAY], validate=True)))


@dataclass(frozen=True)
class Journal:
    """The results of a stage's finished tasks, which a rerun takes instead of running them."""

    folder: Folder
    path: str
    resumed: bool

    def read_results(self) -> dict[int, Any]:
        results = {}

        def read(name: str) -> None:
            data = bytes(self.folder.get(f"{self.path}/{name}"))
            # A power cut can leave a note empty; its tasks run again.
            with suppress(ValueError):
                noted = json.loads(data, object_hook=_from_json)
                results.update({int(task): result for task, result in noted.items()})

        names = self.folder.list_names(self.path) if self.resumed else []
        thread_map(
            read, zip(name for name in names if name.endswith(".json")), self.folder.is_remote
        )
        return results

    def write_results(self, results: Mapping[int, Any]) -> None:
        text = json.dumps(results, default=_as_json)
        self.folder.put(f"{self.path}/{min(results)}.json", text.encode())

    def clear(self) -> None:
        with suppress(LcmdError):
            self.folder.delete_prefix(self.path)


@dataclass(frozen=True)
class Draft:
    """The next generation. No reader sees any of it before `publish`."""

    folder: Folder
    number: int
    path: str
    _resumed: bool
    _spared: list[str]
    _other_runs: list[str]
    _confirm_lock: LockCheck
    _stages: set[str] = field(default_factory=set)

    def __getstate__(self) -> dict[str, Any]:
        """A task may get a draft, but the lock stays here, and with it the right to publish."""
        return {name: value for name, value in vars(self).items() if name != "_confirm_lock"}

    def create_array(
        self, name: str, shape: tuple[int, ...], dtype: str, height: int, bits: int | None = None
    ) -> StoreArray:
        """An array with `height` rows to a shard. `publish` describes it to zarr, or deletes it."""
        height = min(height, max(shape[0], 1))
        whole = StoreArray(self.folder, f"{self.path}/{name}", shape, dtype, (height, *shape[1:]))
        return replace(whole.with_sharding(), mantissa_bits=bits)

    def create_tiled_array(
        self, name: str, shape: tuple[int, int], chunks: tuple[int, int]
    ) -> StoreArray:
        """The same for floats that are read in whole chunks, and would not compress."""
        return StoreArray(self.folder, f"{self.path}/{name}", shape, "float32", chunks)

    def discard(self, *arrays: StoreArray) -> None:
        """Free the space of arrays that only finished, journalled stages read and write."""
        # A worker that was given up for lost may still be writing; `publish` tries again.
        with suppress(LcmdError):
            thread_map(
                self.folder.delete_prefix,
                zip(array.path for array in arrays),
                self.folder.is_remote,
            )

    def open_journal(self, stage: str) -> Journal:
        """A second stage of one name would take the first one's results for its own."""
        if stage in self._stages:
            raise AssertionError(f"{self.path}: two stages keep the journal {stage}")
        self._stages.add(stage)
        return Journal(self.folder, f"{self.path}/{_JOURNAL}/{stage}", self._resumed)

    def abandon(self) -> None:
        """For a run that has nothing to publish, and nothing to resume."""
        with suppress(LcmdError):
            _delete_run(self.folder, self.path)

    def _secure(self, parts: list[StoreArray]) -> None:
        """See that the run's own arrays are whole, and on the disk before any record names them."""
        folder, needed = self.folder, list_array_files(parts)
        paths = {part.path: part for part in parts}
        thread_map(StoreArray.write_metadata, zip(paths.values()), folder.is_remote)
        listed = zip(
            paths, thread_map(folder.list_names, zip(paths), folder.is_remote), strict=True
        )
        present = {f"{path}/{name}" for path, names in listed for name in names}
        for key in sorted(needed.keys() - present):
            raise CorruptStoreError(f"{folder.url}/{key}: the chunk is missing")
        # After a power cut the journal can be ahead of the chunks.
        for key, fault in find_corrupt_files(needed) if self._resumed and folder.local_path else ():
            raise CorruptStoreError(f"{folder.url}/{key}: {fault}")
        folder.delete_files(*filter(is_temporary_file, present))
        groups = ["data", self.path]
        folder.fsync([*needed, *paths, *groups, *(f"{group}/zarr.json" for group in groups)])

    def publish(
        self,
        record: schema.GenerationRecord,
        tables: Mapping[str, TableLike],
        restored: int | None = None,
    ) -> Generation:
        """`restored` is the number of the generation that this one repeats."""
        whole = {name: StoreTable.stack(table) for name, table in tables.items()}
        parts = [part for table in whole.values() for part in table.parts]
        self._secure([part for part in parts if part.path.startswith(f"{self.path}/")])
        stamp: schema.GenerationRecord = {
            "completed": datetime.now(UTC).isoformat(timespec="seconds"),
            "written_by": version("lcmd-dask"),
            "restored": restored,
            "spared": self._spared,
            "tables": {name: table.to_layout() for name, table in whole.items()},
        }
        self._confirm_lock()
        raise_format_version(self.folder)
        generation = publish_record(self.folder, self.number, record | stamp)
        _tidy(self.folder, self.number, [self.path, *self._other_runs])
        return generation


def _delete_run(folder: Folder, run: str) -> None:
    """The journal goes first, so that it never speaks of chunks that are gone."""
    folder.delete_prefix(f"{run}/{_JOURNAL}")
    folder.delete_prefix(run)


def _tidy(folder: Folder, number: int, earlier_runs: Iterable[str] = ()) -> None:
    """Delete what the runs for a published generation left, and it neither names nor spares.

    That is safe even without the lock: a later generation shares only what this one names, and
    resumes only what it spares.
    """
    try:
        generation = Generation.read(folder, number)
        used = {part.path for part in generation.arrays()}
        own = {run for run, its_number in list_runs(folder).items() if its_number == number}
        for run in sorted({*own, *earlier_runs} - {*generation.record["spared"]}):
            paths = {f"{run}/{name}" for name in folder.list_names(run) if "zarr.json" not in name}
            if paths & used:
                thread_map(folder.delete_prefix, zip(sorted(paths - used)), folder.is_remote)
                _remove_strays(folder, run)
            else:
                _delete_run(folder, run)
        for group in ("", "data", "generations", generation_path(number)):
            _remove_strays(folder, group)
        # Last, when a full disk has room again.
        write_receipt(folder, number)
    except LcmdError as error:
        log.warning(f"some unused files are left for `lcmd prune`: {error}")


def _remove_strays(folder: Folder, group: str) -> None:
    # A write to a bucket needs no temporary file.
    names = folder.list_names(group) if folder.local_path else []
    strays = [
        name for name in names if is_temporary_file(name) and not name.startswith(PROBE_PREFIX)
    ]
    folder.delete_files(*(f"{group}/{name}".lstrip("/") for name in strays))


def has_journal(folder: Folder, run: str) -> bool:
    return _JOURNAL in folder.list_names(run)


def list_unfinished_runs(folder: Folder, newest: int) -> set[str]:
    """The interrupted runs: those for a later generation, and those that the newest has spared."""
    spared: list[str] = []
    with suppress(CorruptStoreError):
        spared = Generation.read(folder, newest).record["spared"] if newest else []
    return {run for run, number in list_runs(folder).items() if number > newest or run in spared}


def count_unfinished_bytes(folder: Folder) -> int:
    """The space that interrupted runs take, which the next run will use or free."""
    unfinished = list_unfinished_runs(folder, newest_generation_number(folder))
    return sum(file.size for run in unfinished for file in folder.list_files(run))


def require_newest(folder: Folder, number: int) -> None:
    if (newest := newest_generation_number(folder)) != number:
        raise BusyError(f"{folder.url}: another job has just published generation {newest}")


@contextmanager
def detect_concurrent_prune(base: Generation) -> Iterator[None]:
    """For a writer that reads without the lock: a rival may publish, and then prune, meanwhile."""
    try:
        yield
    except CorruptStoreError:
        require_newest(base.folder, base.number)
        raise


@contextmanager
def open_draft(
    folder: Folder, identity: Any, after: int, *, keep_unfinished: bool = False
) -> Iterator[Draft]:
    """Lock the store, which is created if need be, and begin its next generation.

    `after` is the generation that was the newest when the run began, or 0, and must still be.
    `identity` is all that the result depends on, as JSON. An interrupted run with the same
    identity is continued. Any other is cleared away, unless the draft is `sparing`, as one that
    makes no index is.
    """
    create_store(folder)
    with writer_lock(folder) as confirm_lock:
        require_newest(folder, after)
        if after:
            _tidy(folder, after)
        text = json.dumps([version("lcmd-dask"), kernels_digest(), identity], sort_keys=True)
        digest = hashlib.sha256(text.encode()).hexdigest()[:12]
        others = list_unfinished_runs(folder, after)
        path = max(
            (run for run in others if run.endswith(digest)),
            default=f"data/{after + 1:06d}-{digest}",
        )
        resumed, others = path in others, others - {path}
        spared = {run for run in others if keep_unfinished and has_journal(folder, run)}
        draft = Draft(
            folder, after + 1, path, resumed, sorted(spared), sorted(others), confirm_lock
        )
        # A lease may have been taken from a writer that only stalled. Its data must stay until
        # `publish` has taken the number from it.
        for run in others - spared if folder.local_path else ():
            _delete_run(folder, run)
        write_zarr_group(folder, "data")
        write_zarr_group(folder, draft.path)
        try:
            yield draft
        except CorruptStoreError as error:
            if draft.path not in str(error):
                raise
            # Whoever took a lease over has deleted this run, and that is the thing to report.
            confirm_lock()
            folder.delete_prefix(f"{draft.path}/{_JOURNAL}")
            message = f"{error}; nothing was published, and a rerun starts over"
            raise TransientError(message) from error
