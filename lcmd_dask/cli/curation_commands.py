"""`lcmd report`, `lcmd duplicates`, `lcmd outliers` and `lcmd label`."""

from typing import Annotated, Any

from typer import Option

import lcmd_dask
from lcmd_dask.cli.display import format_table
from lcmd_dask.cli.options import LabelsOption, SchedulerOption, StoreArgument, check_no_overwrite

_ROWS_PRINTED = 20

FindingsOutOption = Annotated[
    str | None,
    Option(metavar="FILE", help="A .parquet or .csv file for all of them. Default: print a few."),
]


def report(
    store: StoreArgument,
    out: Annotated[str, Option(metavar="FILE.html", help="The page to write.")],
    labels: LabelsOption = None,
    scheduler: SchedulerOption = None,
) -> None:
    """Write one offline page about a store.

    It shows neighbours, clusters, duplicates, outliers and costs.
    """
    lcmd_dask.Index(store).report(out, labels=labels, client=scheduler)
    print(f"{out}: open it in a browser")


def _cell(value: Any) -> Any:
    return "" if value is None else f"{value:.3f}" if isinstance(value, float) else value


def _conclude(found: Any, finding: str, out: str | None) -> None:
    if len(found) and not out:
        rows = (map(_cell, row.values()) for row in found[:_ROWS_PRINTED].to_pylist())
        print(format_table(found.column_names, map(list, rows)))
    more = "; --out writes them all" if len(found) > _ROWS_PRINTED else ""
    print(f"{out}: {finding}" if out else finding + more)


def duplicates(
    store: StoreArgument,
    out: FindingsOutOption = None,
    threshold: Annotated[
        float | None,
        Option(
            metavar="RATIO",
            help="Copies are at most this share of the way to the 50th neighbour; 0 for exact "
            "ones. Default: chosen from the data. Images are always compared by their pixels too.",
        ),
    ] = None,
    against: Annotated[
        str | None, Option(metavar="STORE", help="List the items that have a copy in this store.")
    ] = None,
    details: Annotated[
        bool, Option("--details", help="Add keep, width, height, bytes and reason.")
    ] = False,
    scheduler: SchedulerOption = None,
) -> None:
    """Find groups of near-duplicates.

    The columns are item, group and ratio.
    """
    index = lcmd_dask.Index(store)
    found = index.duplicates(
        out, threshold=threshold, against=against, details=details, client=scheduler
    )
    if against:
        _conclude(found, f"{len(found):,} of {len(index):,} items have a copy in {against}", out)
    else:
        groups = len(found["group"].unique())
        _conclude(found, f"{len(found):,} near-duplicates in {groups:,} groups", out)


def outliers(
    store: StoreArgument,
    out: FindingsOutOption = None,
    top: Annotated[
        int | None, Option(metavar="N", help="The N farthest out. Default: all that score above 1.")
    ] = None,
    scheduler: SchedulerOption = None,
) -> None:
    """Find the items that belong nowhere.

    The columns are item and score.
    """
    from lcmd_dask.analysis.outliers import OUTLIER_THRESHOLD

    found = lcmd_dask.Index(store).outliers(out, top=top, client=scheduler)
    count = int((found["score"].to_numpy() > OUTLIER_THRESHOLD).sum())
    among = f" among the {len(found):,} farthest out" if top else ""
    _conclude(found, f"{count:,} outliers{among}", out)


def label(
    store: StoreArgument,
    labels: Annotated[
        str, Option(metavar="FILE", help="Labels for a few items or all, as for `lcmd evaluate`.")
    ],
    out: Annotated[str, Option(metavar="FILE", help="A .parquet or .csv name.")],
    scheduler: SchedulerOption = None,
) -> None:
    """Suggest labels, and find those that may be wrong.

    The columns are item, given, suggested, confidence and doubt.
    """
    import pyarrow.compute as pc

    check_no_overwrite([labels], [out])
    found = lcmd_dask.Index(store).label(labels, out, client=scheduler)
    given = len(found) - found["given"].null_count
    other = pc.sum(pc.not_equal(found["given"], found["suggested"])).as_py()
    print(f"{out}: labelled {len(found):,} items from {given:,}, of which {other:,} are doubtful")


COMMANDS = (report, duplicates, outliers, label)
