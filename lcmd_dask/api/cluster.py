"""Fit ELSC's model to vectors, and assign vectors by it.

`cluster`: from inputs or a store to a cluster for each item.
"""

import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

from lcmd_dask.api.arguments import validate_arguments
from lcmd_dask.api.cluster_result import Clustering
from lcmd_dask.api.index import Index
from lcmd_dask.clustering.elsc_auto import check_auto_elsc_limits, fit_auto_elsc
from lcmd_dask.clustering.elsc_paper import check_paper_elsc_limits, fit_paper_elsc
from lcmd_dask.clustering.incremental import cluster_and_publish
from lcmd_dask.clustering.methods import cluster_store
from lcmd_dask.clustering.model import ElscFit, ElscModel
from lcmd_dask.clustering.points import HASHABLE_METRICS, MultiViewVectors
from lcmd_dask.errors import LcmdError
from lcmd_dask.filesystem import Folder, Location
from lcmd_dask.images.catalogue import is_image_input
from lcmd_dask.io.column_mapping import ColumnMapping
from lcmd_dask.io.objects import is_location
from lcmd_dask.pipeline.collection import (
    Collection,
    ReadHistory,
    combine_id_arguments,
    name_inputs,
    open_collection,
)
from lcmd_dask.pipeline.plan import make_plan
from lcmd_dask.runtime.workers import ClientLike, Resources
from lcmd_dask.settings import ClusterParams, Settings
from lcmd_dask.store import Snapshot
from lcmd_dask.store.generations import is_store

_PRESETS = {
    "auto": (check_auto_elsc_limits, fit_auto_elsc),
    "paper": (check_paper_elsc_limits, fit_paper_elsc),
}


def open_vector_inputs(
    inputs: Any, metric: str = "euclidean", ids: Any = None, model: ElscModel | None = None
) -> Collection:
    """A `model` keeps no names of columns, so for one they are matched by position."""
    for value in filter(is_image_input, name_inputs(inputs).values()):
        raise LcmdError(
            f"{value}: holds images, and ELSC's models are for vectors: "
            "cluster a store of images, and extend it with `lcmd update`"
        )
    mappings = dict.fromkeys(model.views.names.tolist() if model else (), ColumnMapping())
    return open_collection(inputs, metric, ids, history=ReadHistory(mappings))


def fit_elsc(collection: Collection, params: ClusterParams, resources: Resources) -> ElscFit:
    vectors = MultiViewVectors.from_inputs(
        collection.array_inputs, [each.measure.metric for each in collection.array_inputs]
    )
    check_limits, fit_preset = _PRESETS[params.preset]
    check_limits(vectors, params)
    with resources.open_runner(collection.read_locations) as runner:
        return fit_preset(runner, vectors, params)


def assign_clusters(
    model: ElscModel, inputs: Any, resources: Resources, ids: Any = None
) -> Clustering:
    collection = open_vector_inputs(inputs, ids=ids, model=model)
    vectors = model.views.match_inputs(collection.array_inputs)
    with resources.open_runner(collection.read_locations) as runner:
        return Clustering.from_partition(model.assign(runner, vectors), collection)


def _store_among(inputs: Any) -> Snapshot | None:
    values = [inputs] if isinstance(inputs, Index) else list(name_inputs(inputs).values())
    for value in values:
        if isinstance(value, Index) or (is_location(value) and is_store(Folder.at(value))):
            if len(values) > 1:
                raise LcmdError(f"{value}: is a store, and a store is clustered on its own")
            return value._snapshot if isinstance(value, Index) else Snapshot.open(Folder.at(value))
    return None


def _is_hashed(collection: Collection) -> bool:
    return all(m.metric in HASHABLE_METRICS and not m.of_images for m in collection.measures)


def _through_a_store(
    collection: Collection, params: ClusterParams, resources: Resources
) -> Clustering:
    from lcmd_dask.pipeline.build import build_generation, check_item_count

    origin, count, wanted = collection.origin, collection.count, params.clusters
    check_item_count(origin, count)
    if wanted and wanted > count:
        raise LcmdError(f"{origin}: has only {count} items, too few for {wanted} clusters")
    settings = Settings(preset=params.preset, seed=params.seed)
    with tempfile.TemporaryDirectory(prefix="lcmd-") as scratch, resources.connect() as available:
        folder = Folder.at(scratch)
        make_plan(count, collection.measures, settings, available.capacity)
        runner = available.start(reads=collection.read_locations, writes=folder)
        with build_generation(runner, collection, folder, settings, 0) as (draft, snapshot):
            found = cluster_store(runner, snapshot, params, draft, origin)
            return Clustering.from_store(snapshot, found, persistent=False)


@validate_arguments
def cluster(
    inputs: Any,
    clusters: int | None = None,
    *,
    method: str = "elsc",
    min_size: int = 1,
    preset: str = "auto",
    consensus: str | None = None,
    metric: str | Mapping[str, str] | None = None,
    measures: str | Sequence[str] | None = None,
    strict: bool = False,
    ids: Any = None,
    id_column: str | None = None,
    model: Location | None = None,
    seed: int = 0,
    client: ClientLike = None,
    workers: int | None = None,
    memory_limit: int | str | None = None,
) -> Clustering:
    """Cluster vectors, images, distance matrices or a store.

    Parameters
    ----------
    inputs
        A store or an `Index`, or what `index` takes. ELSC hashes vectors under the euclidean,
        cosine or correlation metric as they are; all else is indexed into a temporary store.
        A store that is given keeps its clusters, in a new generation.
    clusters
        How many. By default a number is suggested.
    method
        elsc; graph, which cuts the graph of the re-ranked lists; or affinity, for affinity
        propagation on them. On a store without diffused vectors, elsc runs the graph cut.
    min_size
        The items of a smaller cluster are left unclustered, with the number −1.
    preset
        auto, or paper for the method as published.
    consensus
        For the paper preset: cspa, hgpa or mcla alone, and not the most agreed of the three.
    model
        A file to save the fitted model in, for `ELSC.load` or `lcmd assign`.
    metric, measures, strict, ids, id_column, seed, client, workers, memory_limit
        As for `index`.

    References
    ----------
    Gao, Li, Tang, Wei, "An ensemble based locality sensitive image clustering method", 2013.
    """
    params = ClusterParams(clusters, method, preset, consensus, seed, min_size)
    resources = Resources(client, workers, memory_limit)
    if (snapshot := _store_among(inputs)) is not None:
        given = {
            "metric": metric,
            "measures": measures,
            "strict": strict,
            "model": model,
            "preset": preset != "auto",
            "ids": ids is not None,
            "id_column": id_column,
        }
        refused = [name for name, value in given.items() if value]
        if refused:
            raise LcmdError(
                f"{snapshot.folder.url}: is a store, and `{refused[0]}` is only for inputs"
            )
        newest = Snapshot.open(snapshot.folder) if isinstance(inputs, Index) else snapshot
        with resources.open_runner([snapshot.folder.url]) as runner:
            found = cluster_and_publish(runner, snapshot, newest, params)
        return Clustering.from_store(snapshot, found)

    collection = open_collection(
        inputs, metric, combine_id_arguments(ids, id_column), measures, strict
    )
    if method == "elsc" and _is_hashed(collection):
        if model is not None:
            ElscModel.check_destination(model)
        fitted = fit_elsc(collection, params, resources)
        if model is not None:
            fitted.model.save(model)
        return Clustering.from_partition(fitted.partition, collection, params.min_size)
    if model is not None or consensus is not None:
        raise LcmdError(
            f"{collection.origin}: `model` and `consensus` need `method='elsc'` on vectors, under "
            f"one of the metrics {', '.join(HASHABLE_METRICS)}"
        )
    return _through_a_store(collection, params, resources)
