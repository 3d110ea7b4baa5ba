"""Commands for operators: `lcmd run`, `generations`, `verify`, `rollback` and `prune`."""

import json
import sys
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Exit, Option

from lcmd_dask.cli.display import format_table
from lcmd_dask.cli.messages import reword_for_job
from lcmd_dask.cli.options import JsonOption, SchedulerOption, StoreArgument, WorkersOption
from lcmd_dask.errors import LcmdError

_FAULTS_SHOWN = 20


def run(
    job: Annotated[str, Argument(metavar="JOB.toml", help="A job file.")],
    force: Annotated[
        bool, Option("--force", help="Allow more than half of the store's items to go.")
    ] = False,
    check: Annotated[
        bool, Option("--check", help="Check the file, print it as understood, and stop.")
    ] = False,
) -> None:
    """Build or update a store as a job file says.

    Prints a JSON summary.
    Exit codes: 0 done, 1 failed, 2 invalid job file, 3 store busy, 4 cluster failed, 5 index up
    to date but a later step failed, 6 storage unavailable or an input changing. After 3, 4 and 6,
    try again.
    """
    from lcmd_dask.api.nightly import run_job
    from lcmd_dask.pipeline.job import JobSummary, record_job_run
    from lcmd_dask.pipeline.job_file import JobFile

    summary = JobSummary(job, reword=reword_for_job)
    try:
        if check:
            with record_job_run(summary):
                print(JobFile.read(job).validate().model_dump_json(indent=2, exclude_none=True))
        else:
            run_job(summary, job, force)
    except LcmdError as error:
        print(f"lcmd: error: {summary.error}", file=sys.stderr)
        raise Exit(summary.exit_code or 1) from error
    finally:
        if not check:
            print(json.dumps(asdict(summary), indent=2))


def generations(store: StoreArgument, as_json: JsonOption = False) -> None:
    """List a store's generations.

    Readers open the last.
    """
    from lcmd_dask.api import maintenance

    listed = maintenance.generations(store)
    rows = [
        [
            each["generation"],
            each["completed"] or "damaged",
            f"{each['items'] or 0:,}",
            f"rollback to {each['restored']}" if each["restored"] else each["made_by"] or "",
        ]
        for each in listed
    ]
    header = ["generation", "completed", "items", "made by"]
    print(json.dumps(listed, indent=2) if as_json else format_table(header, rows))


def _numbers(numbers: list[int]) -> str:
    return f"generation{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"


def verify(
    store: StoreArgument,
    generation: Annotated[
        int | None, Option(metavar="N", help="Check only this generation. Default: all.")
    ] = None,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find a store's missing or damaged chunks."""
    from lcmd_dask.api import maintenance

    result = maintenance.verify(store, generation=generation, client=scheduler, workers=workers)
    faults = result["faults"]
    if as_json:
        print(json.dumps(result, indent=2))
    elif not faults:
        print(f"{store}: {result['files']:,} files of {_numbers(result['generations'])} are sound")
    else:
        for fault in faults[:_FAULTS_SHOWN]:
            print(f"{fault['file']}: {fault['problem']} ({_numbers(fault['generations'])})")
    if faults:
        harmed = sorted({number for fault in faults for number in fault["generations"]})
        raise LcmdError(
            f"{store}: {len(faults):,} of {result['files']:,} files are missing or damaged, in "
            f"{_numbers(harmed)}, the first being {faults[0]['file']}: roll back, or index again"
        )


def rollback(
    store: StoreArgument,
    to: Annotated[
        int | None, Option(metavar="N", help="The generation to restore. Default: the one before.")
    ] = None,
) -> None:
    """Make an earlier generation the current one."""
    from lcmd_dask.api import maintenance

    maintenance.rollback(store, to=to)
    newest = maintenance.generations(store)[-1]
    print(f"{store}: generation {newest['restored']} is back, as generation {newest['generation']}")


def prune(
    store: StoreArgument,
    keep: Annotated[int, Option(metavar="N", help="How many generations to keep.")] = 2,
    keep_days: Annotated[
        float, Option(metavar="DAYS", help="Also keep those that were current this recently.")
    ] = 0,
    unfinished: Annotated[
        bool, Option("--unfinished", help="Also delete an interrupted job's work.")
    ] = False,
) -> None:
    """Delete old generations and their data."""
    from lcmd_dask.api import maintenance

    result = maintenance.prune(store, keep=keep, keep_days=keep_days, unfinished=unfinished)
    removed = _numbers(result["removed"]) if result["removed"] else "no generation"
    print(f"{store}: removed {removed}, and freed {result['freed_bytes'] / 2**20:,.1f} MiB")


COMMANDS = (run, generations, verify, rollback, prune)
