"""A generation that is being written: its arrays, and a journal of the finished tasks."""

import hashlib
import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from lcmd_dask.errors import LcmdError, TransientError
from lcmd_dask.folders import PROBE, Folder, is_temporary
from lcmd_dask.release import kernels_digest
from lcmd_dask.store import schema
from lcmd_dask.store.arrays import Array, DamageError
from lcmd_dask.store.generations import (
    Generation,
    create_store,
    generation_path,
    newest_number,
    publish,
    put_group,
    raise_format_version,
    runs,
    write_receipt,
)
from lcmd_dask.store.integrity import faults, pieces
from lcmd_dask.store.journal import Journal
from lcmd_dask.store.lock import BusyError, Confirm, writer_lock
from lcmd_dask.store.tables import Rows, Table
from lcmd_dask.threads import at_once

log = logging.getLogger(__name__)

_JOURNAL = "journal"


@dataclass(frozen=True)
class Draft:
    """The next generation. No reader sees any of it before `publish`."""

    folder: Folder
    number: int
    path: str
    _resumed: bool
    _spared: list[str]
    _other_runs: list[str]
    _confirm_lock: Confirm
    _stages: set[str] = field(default_factory=set)

    def __getstate__(self) -> dict[str, Any]:
        """A task may get a draft, but the lock stays here, and with it the right to publish."""
        return {name: value for name, value in vars(self).items() if name != "_confirm_lock"}

    def array(
        self, name: str, shape: tuple[int, ...], dtype: str, height: int, bits: int | None = None
    ) -> Array:
        """An array with `height` rows to a shard. `publish` describes it to zarr, or deletes it."""
        height = min(height, max(shape[0], 1))
        whole = Array(self.folder, f"{self.path}/{name}", shape, dtype, (height, *shape[1:]))
        return replace(whole.sharded(), bits=bits)

    def plain(self, name: str, shape: tuple[int, int], chunks: tuple[int, int]) -> Array:
        """The same for floats that are read in whole chunks, and would not compress."""
        return Array(self.folder, f"{self.path}/{name}", shape, "float32", chunks)

    def discard(self, *arrays: Array) -> None:
        """Free the space of arrays that only finished, journalled stages read and write."""
        # A worker that was given up for lost may still be writing; `publish` tries again.
        with suppress(LcmdError):
            at_once(self.folder.delete, zip(array.path for array in arrays), self.folder.remote)

    def journal(self, stage: str) -> Journal:
        """A second stage of one name would take the first one's results for its own."""
        if stage in self._stages:
            raise AssertionError(f"{self.path}: two stages keep the journal {stage}")
        self._stages.add(stage)
        return Journal(self.folder, f"{self.path}/{_JOURNAL}/{stage}", self._resumed)

    def abandon(self) -> None:
        """For a run that has nothing to publish, and nothing to resume."""
        with suppress(LcmdError):
            _delete_run(self.folder, self.path)

    def _secure(self, parts: list[Array]) -> None:
        """See that the run's own arrays are whole, and on the disk before any record names them."""
        folder, needed = self.folder, pieces(parts)
        paths = {part.path: part for part in parts}
        at_once(Array.create, zip(paths.values()), folder.remote)
        listed = zip(paths, at_once(folder.names, zip(paths), folder.remote), strict=True)
        present = {f"{path}/{name}" for path, names in listed for name in names}
        for key in sorted(needed.keys() - present):
            raise DamageError(f"{folder.url}/{key}: the chunk is missing")
        # After a power cut the journal can be ahead of the chunks.
        for key, fault in faults(needed) if self._resumed and folder.local else ():
            raise DamageError(f"{folder.url}/{key}: {fault}")
        folder.remove(*filter(is_temporary, present))
        groups = ["data", self.path]
        folder.flush([*needed, *paths, *groups, *(f"{group}/zarr.json" for group in groups)])

    def publish(
        self, record: schema.Record, tables: Mapping[str, Rows], restored: int | None = None
    ) -> Generation:
        """`restored` is the number of the generation that this one repeats."""
        whole = {name: Table.of(table) for name, table in tables.items()}
        parts = [part for table in whole.values() for part in table.parts]
        self._secure([part for part in parts if part.path.startswith(f"{self.path}/")])
        stamp: schema.Record = {
            "completed": datetime.now(UTC).isoformat(timespec="seconds"),
            "written_by": version("lcmd-dask"),
            "restored": restored,
            "spared": self._spared,
            "tables": {name: table.layout() for name, table in whole.items()},
        }
        self._confirm_lock()
        raise_format_version(self.folder)
        generation = publish(self.folder, self.number, record | stamp)
        _tidy(self.folder, self.number, [self.path, *self._other_runs])
        return generation


def _delete_run(folder: Folder, run: str) -> None:
    """The journal goes first, so that it never speaks of chunks that are gone."""
    folder.delete(f"{run}/{_JOURNAL}")
    folder.delete(run)


def _tidy(folder: Folder, number: int, earlier_runs: Iterable[str] = ()) -> None:
    """Delete what the runs for a published generation left, and it neither names nor spares.

    That is safe even without the lock: a later generation shares only what this one names, and
    resumes only what it spares.
    """
    try:
        generation = Generation.read(folder, number)
        used = {part.path for part in generation.parts()}
        own = {run for run, its_number in runs(folder).items() if its_number == number}
        for run in sorted({*own, *earlier_runs} - {*generation.record["spared"]}):
            paths = {f"{run}/{name}" for name in folder.names(run) if "zarr.json" not in name}
            if paths & used:
                at_once(folder.delete, zip(sorted(paths - used)), folder.remote)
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
    names = folder.names(group) if folder.local else []
    strays = [name for name in names if is_temporary(name) and not name.startswith(PROBE)]
    folder.remove(*(f"{group}/{name}".lstrip("/") for name in strays))


def has_journal(folder: Folder, run: str) -> bool:
    return _JOURNAL in folder.names(run)


def unfinished_runs(folder: Folder, newest: int) -> set[str]:
    """The interrupted runs: those for a later generation, and those that the newest has spared."""
    spared: list[str] = []
    with suppress(DamageError):
        spared = Generation.read(folder, newest).record["spared"] if newest else []
    return {run for run, number in runs(folder).items() if number > newest or run in spared}


def unfinished_bytes(folder: Folder) -> int:
    """The space that interrupted runs take, which the next run will use or free."""
    unfinished = unfinished_runs(folder, newest_number(folder))
    return sum(file.size for run in unfinished for file in folder.files(run))


def require_newest(folder: Folder, number: int) -> None:
    if (newest := newest_number(folder)) != number:
        raise BusyError(f"{folder.url}: another job has just published generation {newest}")


@contextmanager
def building_on(base: Generation) -> Iterator[None]:
    """For a writer that reads without the lock: a rival may publish, and then prune, meanwhile."""
    try:
        yield
    except DamageError:
        require_newest(base.folder, base.number)
        raise


@contextmanager
def drafting(
    folder: Folder, identity: Any, after: int, *, sparing: bool = False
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
        others = unfinished_runs(folder, after)
        path = max(
            (run for run in others if run.endswith(digest)),
            default=f"data/{after + 1:06d}-{digest}",
        )
        resumed, others = path in others, others - {path}
        spared = {run for run in others if sparing and has_journal(folder, run)}
        draft = Draft(
            folder, after + 1, path, resumed, sorted(spared), sorted(others), confirm_lock
        )
        # A lease may have been taken from a writer that only stalled. Its data must stay until
        # `publish` has taken the number from it.
        for run in others - spared if folder.local else ():
            _delete_run(folder, run)
        put_group(folder, "data")
        put_group(folder, draft.path)
        try:
            yield draft
        except DamageError as error:
            if draft.path not in str(error):
                raise
            # Whoever took a lease over has deleted this run, and that is the thing to report.
            confirm_lock()
            folder.delete(f"{draft.path}/{_JOURNAL}")
            message = f"{error}; nothing was published, and a rerun starts over"
            raise TransientError(message) from error
