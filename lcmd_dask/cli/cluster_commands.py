"""The commands for clustering: `cluster`, and `assign`, which applies a saved model to new items.

Their docstrings are their help texts.
"""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import lcmd_dask
from lcmd_dask.cli.display import format_table
from lcmd_dask.cli.options import (
    METHOD,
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

# The printed name of each validity index, by its key in `Clustering.choices`.
_VALIDITY_INDEX_NAMES = {
    "silhouette": "Silhouette",
    "davies_bouldin": "Davies-Bouldin",
    "wint": "Wint",
}

ClustersOutOption = Annotated[
    str,
    Option(
        metavar="FILE", help="The .parquet or .csv file to write. Its columns are item and cluster."
    ),
]


def cluster(
    inputs: Annotated[
        list[str],
        Argument(metavar="STORE|INPUT", help="A store, or inputs as for `lcmd index`."),
    ],
    out: ClustersOutOption,
    clusters: Annotated[
        int | None,
        Option(metavar="K", help="The number of clusters. Default: suggested from the data."),
    ] = None,
    metric: Annotated[
        list[str] | None,
        Option(metavar="[NAME=]METRIC", help="The distance metric, as for `lcmd index`."),
    ] = None,
    measures: MeasuresOption = None,
    model: Annotated[
        str | None, Option(metavar="FILE", help="Save the fitted model, for `lcmd assign`.")
    ] = None,
    exemplars: Annotated[
        str | None,
        Option(metavar="FILE", help="Write a table with a typical item of each cluster."),
    ] = None,
    ids: IdsOption = None,
    id_column: IdColumnOption = None,
    strict: StrictOption = False,
    method: Annotated[
        str,
        Option(
            metavar="elsc|graph|affinity",
            help="Use ELSC (ensemble-based locality sensitive clustering), a graph cut, or "
            "affinity propagation.",
            rich_help_panel=METHOD,
        ),
    ] = "elsc",
    min_size: Annotated[
        int,
        Option(
            metavar="N",
            help="Label items as cluster -1 if their cluster has fewer than N items.",
            rich_help_panel=METHOD,
        ),
    ] = 1,
    preset: PresetOption = "auto",
    consensus: Annotated[
        str | None,
        Option(
            metavar="cspa|hgpa|mcla",
            help="With --preset paper, combine ELSC's ensemble by only this consensus function.",
            rich_help_panel=METHOD,
        ),
    ] = None,
    seed: SeedOption = 0,
    workers: WorkersOption = None,
    memory_limit: MemoryLimitOption = None,
    scheduler: SchedulerOption = None,
) -> None:
    """Group items into clusters."""
    from lcmd_dask.io.writers import check_output_table_name

    check_output_table_name(out)
    if exemplars:
        check_output_table_name(exemplars)
    check_no_overwrite([*inputs, ids], [out, model, exemplars])
    clustering = lcmd_dask.cluster(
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
    clustering.export(out)
    if exemplars:
        from lcmd_dask.api.cluster_result import export_representatives

        export_representatives(clustering, exemplars)
    if clusters is None:
        _print_suggestion(clustering)
    _print_summary(clustering, method, out)


def _print_suggestion(clustering: "Clustering") -> None:
    """Say that the number of clusters was suggested, how confidently, and what else would fit."""
    assert clustering.choices and clustering.confidence is not None
    # The suggestion does not always come from the three validity indices. Their votes are shown
    # only if their median agrees with it.
    median_vote = sorted(clustering.choices.values())[1]
    if clustering.count == median_vote:
        votes = [[_VALIDITY_INDEX_NAMES[key], count] for key, count in clustering.choices.items()]
        print(format_table(["index", "clusters"], votes))
    levels = {"coarser": clustering.coarser, "finer": clustering.finer}
    alternatives = "".join(f"; {name}: {count:,}" for name, count in levels.items() if count)
    print(f"{clustering.count:,} clusters is a suggestion: set the number with --clusters")
    print(f"confidence {clustering.confidence:.2f}{alternatives}")


def _print_summary(clustering: "Clustering", requested_method: str, out: str) -> None:
    if clustering.method == requested_method:
        print(f"method: {clustering.method}")
    else:
        print(f"method: {clustering.method}, as there are no diffused vectors to hash")
    n_unclustered = int((clustering.labels < 0).sum())
    n_clustered = len(clustering.labels) - n_unclustered
    summary = f"{out}: {n_clustered:,} items in {clustering.count:,} clusters"
    if n_unclustered:
        summary += f", and {n_unclustered:,} in none"
    print(summary)


def assign(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A model saved by `lcmd cluster --model`.")
    ],
    inputs: Annotated[
        list[str],
        Argument(
            metavar="INPUT",
            help="The new vectors: a file for each input that the model was fit on.",
        ),
    ],
    out: ClustersOutOption,
    ids: IdsOption = None,
    id_column: IdColumnOption = None,
    workers: WorkersOption = None,
    memory_limit: MemoryLimitOption = None,
    scheduler: SchedulerOption = None,
) -> None:
    """Put new vectors in a saved model's clusters."""
    from lcmd_dask.api.cluster import assign_clusters
    from lcmd_dask.clustering.model import ElscModel
    from lcmd_dask.io.writers import check_output_table_name
    from lcmd_dask.pipeline.collection import combine_id_arguments
    from lcmd_dask.runtime.workers import Resources

    check_output_table_name(out)
    check_no_overwrite([model, *inputs, ids], [out])
    resources = Resources(scheduler, workers, memory_limit)
    clustering = assign_clusters(
        ElscModel.load(model), inputs, resources, combine_id_arguments(ids, id_column)
    )
    clustering.export(out)
    print(f"{out}: assigned {len(clustering.labels):,} items")
