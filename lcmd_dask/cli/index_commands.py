"""`lcmd index` and `lcmd demo`.

`lcmd update` and `lcmd compact`.
"""

import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import lcmd_dask
from lcmd_dask.cli.display import format_evaluation, format_stage_costs
from lcmd_dask.cli.options import (
    IdColumnOption,
    IdsOption,
    MeasuresOption,
    MemoryLimitOption,
    PerformanceReportOption,
    SchedulerOption,
    StoreArgument,
    StrictOption,
    VerboseOption,
    WorkersOption,
    add_settings_options,
    parse_named_values,
)


@add_settings_options
def index(
    inputs: Annotated[
        list[str],
        Argument(
            metavar="INPUT...",
            help="Measures of the same items: files of vectors or distances, where FILE:COLUMN "
            "picks a column; and images, in a folder, a manifest, or tar, zip or Parquet files.",
        ),
    ],
    out: Annotated[str, Option(metavar="STORE", help="The store to make or to add a build to.")],
    metric: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]M",
            help="euclidean (the default), cosine, cityblock, correlation, chi2 or hamming for "
            "vectors; precomputed or similarity for a matrix; neighbours for lists. "
            "NAME is a file's stem.",
        ),
    ] = None,
    measure: MeasuresOption = None,
    strict: StrictOption = False,
    ids: IdsOption = None,
    id_column: IdColumnOption = None,
    attribute: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="Keep a column of the inputs or of --ids, for --where."),
    ] = None,
    first_row: Annotated[
        int | None,
        Option(
            metavar="0|1", help="What neighbour lists count the rows from, if they do not show it."
        ),
    ] = None,
    weight: Annotated[
        list[str] | None,
        Option(metavar="NAME=W", help="A measure's weight; the others get 1. Default: learnt."),
    ] = None,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    memory_limit: MemoryLimitOption = None,
    performance_report: PerformanceReportOption = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan and stop.")] = False,
    verbose: VerboseOption = False,
    **settings: Any,
) -> None:
    """Fuse and re-rank the inputs into a store."""
    began = time.perf_counter()
    arguments: dict[str, Any] = {
        "metric": parse_named_values("--metric", metric, str),
        "measures": measure,
        "strict": strict,
        "ids": ids,
        "id_column": id_column,
        "attributes": attribute,
        "first_row": first_row,
        "weights": parse_named_values("--weight", weight, float),
        "client": scheduler,
        "workers": workers,
        "memory_limit": memory_limit,
        **settings,
    }
    if dry_run:
        lcmd_dask.dry_run(inputs, out, **arguments)
        return
    built = lcmd_dask.index(inputs, out, performance_report=performance_report, **arguments)
    if verbose:
        print(
            format_stage_costs(built.info()["stages"], time.perf_counter() - began), file=sys.stderr
        )
    print(f"{out}: indexed {len(built):,} items")


def demo() -> None:
    """Try it on scikit-learn's digits.

    Prints the quality before and after re-ranking.
    """
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    with tempfile.TemporaryDirectory() as folder:
        built = lcmd_dask.index({"pixels": pixels}, Path(folder, "store"), top=len(pixels) - 1)
        print(format_evaluation(built.evaluate(labels)))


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


COMMANDS = (index, demo, update, compact)
