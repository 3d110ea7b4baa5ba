"""A store's older generations: going back to one, and deleting them."""

from datetime import UTC, datetime, timedelta
from itertools import pairwise

from lcmd_dask.errors import LcmdError
from lcmd_dask.filesystem import PROBE_PREFIX, Folder
from lcmd_dask.store.array import CorruptStoreError
from lcmd_dask.store.generations import (
    Generation,
    find_corrupt_files,
    list_array_files,
    list_generations,
    list_runs,
    require_generations,
)
from lcmd_dask.store.lock import writer_lock
from lcmd_dask.store.transaction import list_unfinished_runs, open_draft


def _before_newest(folder: Folder, numbers: list[int]) -> int:
    """Counts from the generation that the newest repeats, so two rollbacks go back two steps."""
    try:
        shown = Generation.read(folder, numbers[-1]).record["restored"] or numbers[-1]
    except CorruptStoreError:
        shown = numbers[-1]
    earlier = [number for number in numbers if number < shown]
    if not earlier:
        raise LcmdError(f"{folder.url}: has no generation before {shown} to roll back to")
    return earlier[-1]


def restore_generation(folder: Folder, number: int | None) -> int:
    """Publish an earlier generation again as the newest, whose number is returned."""
    numbers = require_generations(folder)
    number = _before_newest(folder, numbers) if number is None else number
    if number == numbers[-1]:
        raise LcmdError(f"{folder.url}: generation {number} is the newest already")
    (number,) = require_generations(folder, number)
    with open_draft(folder, ["rollback", number], numbers[-1], keep_unfinished=True) as draft:
        old = Generation.open(folder, number)
        for key, fault in find_corrupt_files(list_array_files(old.arrays())):
            raise LcmdError(f"{folder.url}/{key}: {fault}, so generation {number} is of no use")
        tables = {name: old[name] for name in old.record["tables"]}
        return draft.publish(old.record, tables, old.record["restored"] or number).number


def _expired(folder: Folder, numbers: list[int], keep: int, keep_for: timedelta) -> list[int]:
    """A generation's readers are given `keep_for` from the moment that it was superseded."""

    def is_recent(number: int) -> bool:
        try:
            completed = Generation.read(folder, number).record["completed"]
        except CorruptStoreError:
            # It was published before the next one was.
            return number == numbers[-1] or is_recent(numbers[numbers.index(number) + 1])
        return datetime.now(UTC) - datetime.fromisoformat(completed) < keep_for

    candidates = list(pairwise(numbers))[: max(len(numbers) - keep, 0)]
    return [number for number, successor in candidates if not (keep_for and is_recent(successor))]


def prune_generations(
    folder: Folder, keep: int, keep_for: timedelta, unfinished: bool
) -> tuple[list[int], int]:
    """Delete old generations and all that only they need; returns them and the bytes freed."""
    require_generations(folder)
    with writer_lock(folder) as confirm_lock:
        numbers = list_generations(folder)
        expired = _expired(folder, numbers, keep, keep_for)
        kept = [Generation.read(folder, number) for number in numbers if number not in expired]
        needed = list_array_files(part for generation in kept for part in generation.arrays())
        arrays = {key.rpartition("/")[0] for key in needed}
        used_runs = {path.rpartition("/")[0] for path in arrays}
        # An interrupted run stays, to be resumed, unless it is asked for.
        swept = sorted(
            list_runs(folder).keys()
            - (() if unfinished else list_unfinished_runs(folder, numbers[-1]))
        )
        unused = [
            file
            for run in swept
            for file in folder.list_files(run)
            if file.key not in needed and (run not in used_runs or file.key != f"{run}/zarr.json")
        ]
        confirm_lock()
        # The records go first, and for good: no generation is ever there without its data.
        for name in folder.list_names("generations"):
            if name.isdecimal() and (int(name) in expired or int(name) < kept[0].number):
                folder.delete_prefix(f"generations/{name}")
        folder.fsync(["generations"])
        confirm_lock()
        folder.delete_files(*(file.key for file in unused))
        for run in swept:
            paths = {f"{run}/{name}" for name in folder.list_names(run) if name != "zarr.json"}
            for path in paths - arrays if run in used_runs else [run]:
                folder.delete_prefix(path)
        folder.delete_files(
            *(name for name in folder.list_names() if name.startswith(PROBE_PREFIX))
        )
    return expired, sum(file.size for file in unused)
