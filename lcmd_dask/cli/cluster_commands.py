"""`lcmd cluster` and `lcmd assign`."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import lcmd_dask
from lcmd_dask.cli.display import format_table
from lcmd_dask.cli.options import (
    IdColumnOption,
    IdsOption,
    MeasuresOption,
    MemoryLimitOption,
    PresetOption,
    SchedulerOption,
    SeedOption,
    StrictOption,
    WorkersOption,
    check_no_overwrite,
    parse_named_values,
)

if TYPE_CHECKING:
    from lcmd_dask.api.cluster_result import Clustering


ClustersOutOption = Annotated[
    str, Option(metavar="FILE", help="A .parquet or .csv file: item, cluster.")
]

_INDICES = {"silhouette": "Silhouette", "davies_bouldin": "Davies-Bouldin", "wint": "Wint"}


def _say_how_sure(found: "Clustering") -> None:
    assert found.choices and found.confidence is not None
    if found.count == sorted(found.choices.values())[1]:
        print(
            format_table(
                ["index", "clusters"], [[_INDICES[n], k] for n, k in found.choices.items()]
            )
        )
    levels = {"coarser": found.coarser, "finer": found.finer}
    others = "".join(f"; {name}: {count:,}" for name, count in levels.items() if count)
    print(f"{found.count:,} clusters is a suggestion: set the number with --clusters")
    print(f"confidence {found.confidence:.2f}{others}")


def cluster(
    inputs: Annotated[
        list[str], Argument(metavar="INPUT...|STORE", help="What `lcmd index` takes, or a store.")
    ],
    out: ClustersOutOption,
    clusters: Annotated[
        int | None, Option(metavar="K", help="How many clusters. Default: suggest a number.")
    ] = None,
    method: Annotated[
        str,
        Option(metavar="elsc|graph|affinity", help="ELSC, a graph cut, or affinity propagation."),
    ] = "elsc",
    min_size: Annotated[
        int, Option(metavar="N", help="The items of a smaller cluster get the number -1.")
    ] = 1,
    preset: PresetOption = "auto",
    consensus: Annotated[
        str | None,
        Option(metavar="cspa|hgpa|mcla", help="With --preset paper: this consensus alone."),
    ] = None,
    metric: Annotated[
        list[str] | None, Option(metavar="[NAME=]M", help="As for `lcmd index`.")
    ] = None,
    measures: MeasuresOption = None,
    strict: StrictOption = False,
    ids: IdsOption = None,
    id_column: IdColumnOption = None,
    model: Annotated[
        str | None, Option(metavar="FILE", help="Save the fitted model, for `lcmd assign`.")
    ] = None,
    exemplars: Annotated[
        str | None,
        Option(metavar="FILE", help="Write a typical item of each cluster."),
    ] = None,
    seed: SeedOption = 0,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    memory_limit: MemoryLimitOption = None,
) -> None:
    """Group items into clusters."""
    import numpy as np

    from lcmd_dask.api.cluster_result import Clustering
    from lcmd_dask.io.writers import check_output_table_name

    check_output_table_name(out)
    if exemplars:
        check_output_table_name(exemplars)
    check_no_overwrite([*inputs, ids], [out, model, exemplars])
    found = lcmd_dask.cluster(
        inputs,
        clusters,
        method=method,
        min_size=min_size,
        preset=preset,
        consensus=consensus,
        metric=parse_named_values("--metric", metric, str),
        measures=measures,
        strict=strict,
        ids=ids,
        id_column=id_column,
        model=model,
        seed=seed,
        client=scheduler,
        workers=workers,
        memory_limit=memory_limit,
    )
    found.export(out)
    if exemplars:
        numbers = np.flatnonzero((members := found.representatives) >= 0)
        Clustering(numbers, found.ids[members[numbers]]).export(exemplars)
    if clusters is None:
        _say_how_sure(found)
    why = "" if found.method == method else ", as there are no diffused vectors to hash"
    print(f"method: {found.method}{why}")
    alone = np.count_nonzero(found.labels < 0)
    rest = f", and {alone:,} in none" if alone else ""
    print(f"{out}: {len(found.labels) - alone:,} items in {found.count:,} clusters{rest}")


def assign(
    model: Annotated[str, Argument(metavar="MODEL", help="From `lcmd cluster --model`.")],
    inputs: Annotated[
        list[str], Argument(metavar="INPUT...", help="New vectors, in the model's views.")
    ],
    out: ClustersOutOption,
    ids: IdsOption = None,
    id_column: IdColumnOption = None,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    memory_limit: MemoryLimitOption = None,
) -> None:
    """Put new vectors in a saved model's clusters."""
    from lcmd_dask.api import cluster as elsc
    from lcmd_dask.clustering.model import ElscModel
    from lcmd_dask.io.writers import check_output_table_name
    from lcmd_dask.pipeline.collection import combine_id_arguments
    from lcmd_dask.runtime.workers import Resources

    check_output_table_name(out)
    check_no_overwrite([model, *inputs, ids], [out])
    resources = Resources(scheduler, workers, memory_limit)
    found = elsc.assign_clusters(
        ElscModel.load(model), inputs, resources, combine_id_arguments(ids, id_column)
    )
    found.export(out)
    print(f"{out}: assigned {len(found.labels):,} items")


COMMANDS = (cluster, assign)
