"""`lcmd report`, `lcmd duplicates` and `lcmd outliers`."""

from typing import Annotated

from typer import Option

import lcmd_dask
from lcmd_dask.commands.display import table
from lcmd_dask.commands.options import Labels, Scheduler, Store

_ROWS_PRINTED = 20

Out = Annotated[
    str | None,
    Option(metavar="FILE", help="A .parquet or .csv file for all of them. Default: print a few."),
]


def report(
    store: Store,
    out: Annotated[str, Option(metavar="FILE.html", help="The page to write.")],
    labels: Labels = None,
    scheduler: Scheduler = None,
) -> None:
    """Write one offline page about a store.

    It shows neighbours, clusters, duplicates, outliers and costs.
    """
    lcmd_dask.Index(store).report(out, labels=labels, client=scheduler)
    print(f"{out}: open it in a browser")


def _conclude(finding: str, out: str | None, lines: int) -> None:
    more = "; --out writes them all" if lines > _ROWS_PRINTED else ""
    print(f"{out}: {finding}" if out else finding + more)


def duplicates(
    store: Store,
    out: Out = None,
    threshold: Annotated[
        float | None,
        Option(
            metavar="RATIO",
            help="Copies are at most this share of the way to the 50th neighbour; 0 for exact "
            "ones. Default: compare the images, or choose a ratio from the data.",
        ),
    ] = None,
    scheduler: Scheduler = None,
) -> None:
    """Find groups of near-duplicates.

    The columns are item, group and ratio.
    """
    found = lcmd_dask.Index(store).duplicates(out, threshold=threshold, client=scheduler)
    if len(found) and not out:
        rows = [
            [r["item"], r["group"], f"{r['ratio']:.3f}"] for r in found[:_ROWS_PRINTED].to_pylist()
        ]
        print(table(found.column_names, rows))
    groups = len(found["group"].unique())
    _conclude(f"{len(found):,} near-duplicates in {groups:,} groups", out, len(found))


def outliers(
    store: Store,
    out: Out = None,
    top: Annotated[
        int | None, Option(metavar="N", help="The N farthest out. Default: all that score above 1.")
    ] = None,
    scheduler: Scheduler = None,
) -> None:
    """Find the items that belong nowhere.

    The columns are item and score.
    """
    found = lcmd_dask.Index(store).outliers(out, top=top, client=scheduler)
    if len(found) and not out:
        rows = [[r["item"], f"{r['score']:.2f}"] for r in found[:_ROWS_PRINTED].to_pylist()]
        print(table(found.column_names, rows))
    _conclude(f"{len(found):,} outliers", out, len(found))


COMMANDS = (report, duplicates, outliers)
