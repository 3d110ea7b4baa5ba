"""`lcmd cluster` and `lcmd assign`."""

from typing import Annotated

from typer import Argument, Option

import lcmd_dask
from lcmd_dask.commands.display import table
from lcmd_dask.commands.options import (
    Ids,
    Measures,
    MemoryLimit,
    Preset,
    Scheduler,
    Seed,
    Strict,
    Workers,
    by_name,
    check_distinct,
)
from lcmd_dask.errors import LcmdError

Out = Annotated[str, Option(metavar="FILE", help="A .parquet or .csv file: item, cluster.")]

_INDICES = {"silhouette": "Silhouette", "davies_bouldin": "Davies-Bouldin", "wint": "Wint"}


def cluster(
    inputs: Annotated[
        list[str], Argument(metavar="INPUT...|STORE", help="What `lcmd index` takes, or a store.")
    ],
    out: Out,
    clusters: Annotated[
        int | None, Option(metavar="K", help="How many clusters. Default: suggest a number.")
    ] = None,
    method: Annotated[
        str, Option(metavar="elsc|affinity", help="Affinity propagation also gives exemplars.")
    ] = "elsc",
    preset: Preset = "auto",
    consensus: Annotated[
        str | None,
        Option(metavar="cspa|hgpa|mcla", help="With --preset paper: this consensus alone."),
    ] = None,
    metric: Annotated[
        list[str] | None, Option(metavar="[NAME=]M", help="As for `lcmd index`.")
    ] = None,
    measures: Measures = None,
    strict: Strict = False,
    ids: Ids = None,
    model: Annotated[
        str | None, Option(metavar="FILE", help="Save the fitted model, for `lcmd assign`.")
    ] = None,
    exemplars: Annotated[
        str | None,
        Option(metavar="FILE", help="With --method affinity: write each cluster's exemplar."),
    ] = None,
    seed: Seed = 0,
    workers: Workers = None,
    scheduler: Scheduler = None,
    memory_limit: MemoryLimit = None,
) -> None:
    """Group the items of the inputs, or of a store, into clusters."""
    import numpy as np

    from lcmd_dask.api.partition import Clustering
    from lcmd_dask.outputs.tables import check_table_name

    check_table_name(out)
    if exemplars:
        check_table_name(exemplars)
        if method != "affinity":
            raise LcmdError("--exemplars is for --method affinity")
    check_distinct([*inputs, ids], [out, model, exemplars])
    found = lcmd_dask.cluster(
        inputs,
        clusters,
        method=method,
        preset=preset,
        consensus=consensus,
        metric=by_name("--metric", metric, str),
        measures=measures,
        strict=strict,
        ids=ids,
        model=model,
        seed=seed,
        client=scheduler,
        workers=workers,
        memory_limit=memory_limit,
    )
    found.export(out)
    count = int(found.labels.max()) + 1
    if exemplars:
        Clustering(np.arange(count, dtype=np.int32), found.ids[found.exemplars]).export(exemplars)
    if found.choices:
        print(table(["index", "clusters"], [[_INDICES[n], k] for n, k in found.choices.items()]))
    if clusters is None:
        print(f"{count:,} clusters is a suggestion: set the number with --clusters")
    print(f"{out}: {len(found.labels):,} items in {count:,} clusters")


def assign(
    model: Annotated[str, Argument(metavar="MODEL", help="From `lcmd cluster --model`.")],
    inputs: Annotated[
        list[str], Argument(metavar="INPUT...", help="New vectors, in the model's views.")
    ],
    out: Out,
    ids: Ids = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    memory_limit: MemoryLimit = None,
) -> None:
    """Put new vectors in a saved model's clusters, without re-clustering."""
    from lcmd_dask.api import elsc
    from lcmd_dask.compute.resources import Resources
    from lcmd_dask.elsc.model import Model
    from lcmd_dask.outputs.tables import check_table_name

    check_table_name(out)
    check_distinct([model, *inputs, ids], [out])
    resources = Resources(scheduler, workers, memory_limit)
    found = elsc.assign(Model.load(model), inputs, resources, ids)
    found.export(out)
    print(f"{out}: assigned {len(found.labels):,} items")


COMMANDS = (cluster, assign)
