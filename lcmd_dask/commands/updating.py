"""`lcmd query`, `lcmd embed`, `lcmd update` and `lcmd compact`."""

import sys
import time
from typing import Annotated

from typer import Argument, Option

import lcmd_dask
from lcmd_dask.commands.display import costs_table, table
from lcmd_dask.commands.options import (
    Ids,
    MemoryLimit,
    PerformanceReport,
    Scheduler,
    Store,
    Strict,
    Workers,
    check_distinct,
)
from lcmd_dask.errors import LcmdError


def query(
    store: Store,
    inputs: Annotated[
        list[str] | None,
        Argument(
            metavar="[INPUT]...",
            help="The queries: vectors or rows of distances for each measure, or images.",
        ),
    ] = None,
    item: Annotated[
        list[str] | None, Option("--id", metavar="ID", help="Look up an indexed item instead.")
    ] = None,
    ids: Ids = None,
    top: Annotated[int | None, Option(help="Length of each list. Default: the store's.")] = None,
    out: Annotated[
        str | None, Option(metavar="FILE", help="A .parquet or .csv name. Default: print.")
    ] = None,
) -> None:
    """Rank the collection for items that are not in it, or look up items by id."""
    from lcmd_dask.outputs.tables import check_table_name

    if bool(inputs) == bool(item):
        raise LcmdError("give either the queries, or --id")
    if out:
        check_table_name(out)
        check_distinct([*(inputs or []), ids], [out])
    index = lcmd_dask.Index(store)
    matches = index.lookup(item, top=top) if item else index.query(inputs, ids=ids, top=top)
    if out:
        matches.export(out)
        return
    results = matches.table().to_pydict()
    results["score"] = [f"{score:.6g}" for score in results["score"]]
    print(table(list(results), zip(*results.values(), strict=True)))


def embed(
    store: Store,
    out: Annotated[str, Option(metavar="FILE", help="A .parquet name.")],
    inputs: Annotated[
        list[str] | None,
        Argument(metavar="[INPUT]...", help="As for `lcmd query`. Default: the store's items."),
    ] = None,
    ids: Ids = None,
) -> None:
    """Write diffused vectors, for another search engine: item, vector."""
    from lcmd_dask.api.embedding import write_vectors

    if ids and not inputs:
        raise LcmdError("--ids names the rows of an INPUT, and none is given")
    check_distinct([*(inputs or []), ids], [out])
    print(f"{out}: wrote the vectors of {write_vectors(store, inputs or None, ids, out):,} items")


def update(
    store: Store,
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
    ids: Ids = None,
    patch: Annotated[
        bool, Option("--patch", help="Write little: leave the change to old lists as a patch.")
    ] = False,
    force: Annotated[
        bool, Option("--force", help="Allow more than half of the items to be removed.")
    ] = False,
    strict: Strict = False,
    workers: Workers = None,
    scheduler: Scheduler = None,
    memory_limit: MemoryLimit = None,
    performance_report: PerformanceReport = None,
) -> None:
    """Bring a store up to date, without a rebuild where little has changed."""
    began, before = time.perf_counter(), lcmd_dask.Index(store).info()["generation"]
    info = lcmd_dask.update(
        store,
        inputs or None,
        add=add or None,
        remove=remove,
        ids=ids,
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
    print(costs_table(info["stages"], time.perf_counter() - began), file=sys.stderr)
    change = "{added:,} added, {changed:,} changed, {removed:,} removed".format(**info["change"])
    done = "rebuilt" if info["change"]["rebuilt"] else "updated"
    print(f"{store}: {done} to {info['items']:,} items ({change})")


def compact(
    store: Store,
    workers: Workers = None,
    scheduler: Scheduler = None,
    memory_limit: MemoryLimit = None,
) -> None:
    """Fold the patches of `lcmd update --patch` into the store's lists."""
    patches = lcmd_dask.Index(store).info()["patches"]
    lcmd_dask.compact(store, client=scheduler, workers=workers, memory_limit=memory_limit)
    print(f"{store}: patches folded in: {patches}" if patches else f"{store}: has no patches")


COMMANDS = (query, embed, update, compact)
