"""Roll a store back to an older generation, and prune the generations that are no longer needed.

A *generation* is an immutable version of the index, and its *record* lists the arrays that it uses.
Each array lies in the folder of the *run* (one job's work) that wrote it, and may serve many
generations. A rollback publishes a new record that lists the old generation's arrays. Pruning
deletes old records, and then every file that no remaining record needs.
"""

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


def restore_generation(folder: Folder, number: int | None) -> int:
    """Verify an earlier generation, publish it again, and return its new number.

    If `number` is None, go back one step. The work of any interrupted run is left alone.
    """
    numbers = require_generations(folder)
    if number is None:
        number = _previous_generation(folder, numbers)
    if number == numbers[-1]:
        raise LcmdError(f"{folder.url}: generation {number} is the newest already")
    (number,) = require_generations(folder, only=number)
    with open_draft(
        folder, identity=["rollback", number], after=numbers[-1], keep_unfinished=True
    ) as draft:
        old = Generation.open(folder, number)
        corrupt = find_corrupt_files(list_array_files(old.arrays()))
        if corrupt:
            key, fault = corrupt[0]
            raise LcmdError(f"{folder.url}/{key}: {fault}, so generation {number} is of no use")
        tables = {name: old[name] for name in old.record["tables"]}
        return draft.publish(old.record, tables, restored=old.record["restored"] or number).number


def _previous_generation(folder: Folder, numbers: list[int]) -> int:
    """Return the generation before the current one.

    If the newest is a rollback, the current one is the generation that it restored. Two rollbacks
    therefore go back two steps.
    """
    try:
        current = Generation.read(folder, numbers[-1]).record["restored"] or numbers[-1]
    except CorruptStoreError:
        current = numbers[-1]
    earlier = [number for number in numbers if number < current]
    if not earlier:
        raise LcmdError(f"{folder.url}: has no generation before {current} to roll back to")
    return earlier[-1]


def prune_generations(
    folder: Folder, keep: int, keep_for: timedelta, unfinished: bool
) -> tuple[list[int], int]:
    """Delete old generations and all unused files. Return those generations and the bytes freed.

    Parameters
    ----------
    keep
        The number of newest generations that are always kept.
    keep_for
        How long a generation is kept after it was superseded, so that its readers can finish.
    unfinished
        Whether to delete interrupted runs too. They can then no longer be resumed.
    """
    require_generations(folder)
    with writer_lock(folder) as confirm_lock:
        numbers = list_generations(folder)
        expired = _expired_generations(folder, numbers, keep, keep_for)
        retained = [Generation.read(folder, number) for number in numbers if number not in expired]
        arrays = (array for generation in retained for array in generation.arrays())
        # A key has the form RUN/ARRAY/FILE.
        used_keys = list_array_files(arrays).keys()
        used_arrays = {key.rpartition("/")[0] for key in used_keys}
        used_runs = {path.rpartition("/")[0] for path in used_arrays}
        used_group_keys = {f"{run}/zarr.json" for run in used_runs}

        runs = set(list_runs(folder))
        if not unfinished:
            runs -= list_unfinished_runs(folder, numbers[-1])
        unused_files = [
            file
            for run in sorted(runs)
            for file in folder.list_files(run)
            if file.key not in used_keys and file.key not in used_group_keys
        ]

        # Delete the records first, and durably, so that no generation outlives its data.
        confirm_lock()
        _delete_records(folder, expired, oldest_retained=retained[0].number)
        confirm_lock()
        folder.delete_files(*(file.key for file in unused_files))
        for run in sorted(runs):
            if run in used_runs:
                _delete_unused_arrays(folder, run, used_arrays)
            else:
                folder.delete_prefix(run)
        # A killed job may have left the files with which it tested its workers' access.
        probes = [name for name in folder.list_names() if name.startswith(PROBE_PREFIX)]
        folder.delete_files(*probes)
    return expired, sum(file.size for file in unused_files)


def _expired_generations(
    folder: Folder, numbers: list[int], keep: int, keep_for: timedelta
) -> list[int]:
    """Return the generations superseded more than `keep_for` ago, except the newest `keep`."""

    def is_recent(number: int) -> bool:
        try:
            completed = Generation.read(folder, number).record["completed"]
        except CorruptStoreError:
            # Its time is lost, so use the next generation's, which is later.
            return number == numbers[-1] or is_recent(numbers[numbers.index(number) + 1])
        return datetime.now(UTC) - datetime.fromisoformat(completed) < keep_for

    candidates = list(pairwise(numbers))[: max(len(numbers) - keep, 0)]
    return [number for number, successor in candidates if not (keep_for and is_recent(successor))]


def _delete_records(folder: Folder, expired: list[int], oldest_retained: int) -> None:
    """Durably delete the expired records, and whatever a killed prune left of older ones."""
    for name in folder.list_names("generations"):
        if name.isdecimal() and (int(name) in expired or int(name) < oldest_retained):
            folder.delete_prefix(f"generations/{name}")
    folder.fsync(["generations"])


def _delete_unused_arrays(folder: Folder, run: str, used_arrays: set[str]) -> None:
    """Delete the folders of a run that are not among `used_arrays`."""
    paths = {f"{run}/{name}" for name in folder.list_names(run) if name != "zarr.json"}
    for path in paths - used_arrays:
        folder.delete_prefix(path)
