"""Looking after a store: list its generations, verify them, go back to one, delete old ones."""

from datetime import timedelta
from typing import Any

from lcmd_dask.api.arguments import validate_arguments
from lcmd_dask.errors import LcmdError
from lcmd_dask.filesystem import Folder, Location, MissingFileError
from lcmd_dask.limits import is_finite_number, validate_integer
from lcmd_dask.ranges import split_batches
from lcmd_dask.runtime.workers import ClientLike, Resources, open_thread_runner
from lcmd_dask.store import StoreArray, history, schema
from lcmd_dask.store.array import CorruptStoreError
from lcmd_dask.store.generations import (
    ArrayFile,
    Generation,
    find_corrupt_files,
    generation_path,
    list_array_files,
    list_runs,
    require_generations,
)
from lcmd_dask.store.transaction import has_journal

_MOST_DAYS = 100_000
_FILES_A_TASK = 128


def _made_by(generation: Generation) -> str:
    record = generation.record
    own = {
        name
        for name, parts in record["tables"].items()
        if any(part["path"].startswith(f"data/{generation.number:06d}-") for part in parts)
    }
    if record["restored"]:
        return "rollback"
    if record.get("compacted") == generation.number:
        return "compact"
    if own and own <= {schema.CLUSTERS, schema.EXEMPLARS}:
        return "cluster"
    return "update" if record.get("change") else "index"


@validate_arguments
def generations(store: Location) -> list[dict[str, Any]]:
    """A store's generations, oldest first.

    Each has its `generation` number, when it was `completed`, its count of `items`, what it was
    `made_by` (index, update, compact, cluster or rollback), and which one a rollback `restored`.
    Where the record is damaged, all but the number are None.
    """
    folder, listed = Folder.at(store), []
    for number in require_generations(folder):
        try:
            generation = Generation.read(folder, number)
            record = {**generation.record, "made_by": _made_by(generation)}
        except CorruptStoreError:
            record = {}
        shown = {key: record.get(key) for key in ("completed", "items", "made_by", "restored")}
        listed.append({"generation": number, **shown})
    return listed


def _emptied(folder: Folder, number: int) -> list[int]:
    """The number, if its generation's folder is left empty and no run was about to fill it."""
    path = generation_path(number)
    if not (folder.local_path and (folder.local_path / path).is_dir()) or folder.list_names(path):
        return []
    cut_short = any(
        n == number and has_journal(folder, run) for run, n in list_runs(folder).items()
    )
    return [] if cut_short else [number]


def _faults(
    folder: Folder, needed: dict[str, ArrayFile], where: Resources
) -> list[tuple[str, str]]:
    tasks = [dict(some) for some in split_batches(sorted(needed.items()), _FILES_A_TASK)]
    # The current Dask client is not taken unasked, as its workers may not see the store.
    with (
        open_thread_runner() if where == Resources() else where.open_runner([folder.url]) as runner
    ):
        return [
            fault for found in runner.map("verify", find_corrupt_files, tasks) for fault in found
        ]


@validate_arguments
def verify(
    store: Location,
    *,
    generation: int | None = None,
    client: ClientLike = None,
    workers: int | None = None,
) -> dict[str, Any]:
    """Read every file that the generations need, or one of them does, and check it.

    Returns the `generations` and the count of `files` that were checked, and a list of `faults`,
    empty if all is well. A fault has a `file`, a `problem` and the `generations` that it harms.
    The reading is done here, unless a `client` or a number of `workers` is given.
    """
    folder = Folder.at(store)
    numbers = require_generations(folder, generation)
    if generation is None:
        numbers += _emptied(folder, numbers[-1] + 1)
    found, users = [], dict[StoreArray, list[int]]()
    for number in numbers:
        try:
            for part in Generation.read(folder, number).arrays():
                users.setdefault(part, []).append(number)
        except CorruptStoreError as error:
            problem = "missing" if isinstance(error.__cause__, MissingFileError) else "damaged"
            found.append(
                (f"{generation_path(number)}/zarr.json", f"the record is {problem}", [number])
            )
    needed = list_array_files(users)
    bad = _faults(folder, needed, Resources(client, workers))
    harmed = {key: (problem, set[int]()) for key, problem in bad}
    for part in users if harmed else ():
        for key in list_array_files([part]).keys() & harmed.keys():
            harmed[key][1].update(users[part])
    found += [(key, problem, sorted(its)) for key, (problem, its) in harmed.items()]
    return {
        "generations": numbers,
        "files": len(needed) + len(numbers),
        "faults": [dict(zip(("file", "problem", "generations"), f, strict=True)) for f in found],
    }


@validate_arguments
def rollback(store: Location, *, to: int | None = None) -> int:
    """Make an earlier generation current: the one before, or number `to`.

    It is verified and then published again under a new number, which is returned. Nothing is
    copied or deleted, so a rollback can itself be rolled back.
    """
    return history.restore_generation(Folder.at(store), to)


@validate_arguments
def prune(
    store: Location, *, keep: int = 2, keep_days: float = 0, unfinished: bool = False
) -> dict[str, Any]:
    """Delete all but the newest `keep` generations, and the data that only they need.

    A generation also stays for `keep_days` after the next one was published, for the sake of
    readers that have it open. `unfinished` also deletes what an interrupted job has done, which
    then cannot resume. Returns the generations that were `removed`, and `freed_bytes`.
    """
    keep = validate_integer("keep", keep, 1)
    if not (is_finite_number(keep_days) and 0 <= keep_days <= _MOST_DAYS):
        raise LcmdError(f"`keep_days={keep_days}`: give a number from 0 to {_MOST_DAYS:,}")
    removed, freed = history.prune_generations(
        Folder.at(store), keep, timedelta(days=keep_days), unfinished
    )
    return {"removed": removed, "freed_bytes": freed}
