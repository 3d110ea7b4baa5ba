"""`lcmd update` and `lcmd compact`."""

import sys
import time
from typing import Annotated

from typer import Argument, Option

import lcmd_dask
from lcmd_dask.commands.display import format_stage_costs
from lcmd_dask.commands.options import (
    IdColumnOption,
    IdsOption,
    MemoryLimitOption,
    PerformanceReportOption,
    SchedulerOption,
    StoreArgument,
    StrictOption,
    VerboseOption,
    WorkersOption,
)


def update(
    store: StoreArgument,
    inputs: Annotated[
        list[str] | None,
        Argument(metavar="[INPUT]...", help="The collection as it is now, as for `lcmd index`."),
    ] = None,
    add: Annotated[
        list[str] | None,
        Option(metavar="INPUT", help="Only the new and changed items; once for each input."),
    ] = None,
    remove: Annotated[
        str | None, Option(metavar="IDS", help="A file of ids to remove: one a line, or a table.")
    ] = None,
    ids: IdsOption = None,
    id_column: IdColumnOption = None,
    attributes: Annotated[
        str | None,
        Option(metavar="FILE", help="A table of ids with new values of the store's attributes."),
    ] = None,
    patch: Annotated[
        bool, Option("--patch", help="Write little: leave the change to old lists as a patch.")
    ] = False,
    force: Annotated[
        bool, Option("--force", help="Allow more than half of the items to be removed.")
    ] = False,
    strict: StrictOption = False,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    memory_limit: MemoryLimitOption = None,
    performance_report: PerformanceReportOption = None,
    verbose: VerboseOption = False,
) -> None:
    """Bring a store up to date.

    It is rebuilt only where much has changed.
    """
    began, before = time.perf_counter(), lcmd_dask.Index(store).info()["generation"]
    info = lcmd_dask.update(
        store,
        inputs or None,
        add=add or None,
        remove=remove,
        ids=ids,
        id_column=id_column,
        attributes=attributes,
        patch=patch,
        force=force,
        strict=strict,
        client=scheduler,
        workers=workers,
        memory_limit=memory_limit,
        performance_report=performance_report,
    ).info()
    if info["generation"] == before:
        print(f"{store}: nothing has changed")
        return
    if verbose:
        print(format_stage_costs(info["stages"], time.perf_counter() - began), file=sys.stderr)
    change = "{added:,} added, {changed:,} changed, {removed:,} removed".format(**info["change"])
    if edited := info["change"].get("attributes"):
        change += f", {edited:,} with new attributes"
    done = "rebuilt" if info["change"]["rebuilt"] else "updated"
    print(f"{store}: {done} to {info['items']:,} items ({change})")


def compact(
    store: StoreArgument,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    memory_limit: MemoryLimitOption = None,
) -> None:
    """Fold a store's patches into its lists.

    `lcmd update --patch` leaves them.
    """
    patches = lcmd_dask.Index(store).info()["patches"]
    lcmd_dask.compact(store, client=scheduler, workers=workers, memory_limit=memory_limit)
    print(f"{store}: patches folded in: {patches}" if patches else f"{store}: has no patches")


COMMANDS = (update, compact)
