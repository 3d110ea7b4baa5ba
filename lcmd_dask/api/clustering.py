"""`cluster`: from inputs or a store to a cluster for each item."""

import tempfile
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from lcmd_dask.api.hashing import fit, running
from lcmd_dask.api.partition import Clustering
from lcmd_dask.api.reader import Index
from lcmd_dask.compute.resources import Resources
from lcmd_dask.errors import LcmdError
from lcmd_dask.inputs.collection import Collection, named, open_collection
from lcmd_dask.inputs.sources import is_location
from lcmd_dask.plan import make_plan
from lcmd_dask.settings import Settings
from lcmd_dask.stages.clustering.keeping import keep
from lcmd_dask.stages.clustering.models import Model
from lcmd_dask.stages.clustering.request import Request
from lcmd_dask.stages.clustering.stores import cluster_store
from lcmd_dask.stages.clustering.views import HASHED_METRICS
from lcmd_dask.storage import Folder, Location
from lcmd_dask.store.contents import Contents
from lcmd_dask.store.generations import is_store

if TYPE_CHECKING:
    from distributed import Client


def _store_among(inputs: Any) -> Contents | None:
    values = [inputs] if isinstance(inputs, Index) else list(named(inputs).values())
    for value in values:
        if isinstance(value, Index) or (is_location(value) and is_store(Folder.at(value))):
            if len(values) > 1:
                raise LcmdError(f"{value}: is a store, and a store is clustered on its own")
            return value._contents if isinstance(value, Index) else Contents.open(Folder.at(value))
    return None


def _is_hashed(collection: Collection) -> bool:
    return not collection.images and all(m.metric in HASHED_METRICS for m in collection.measures)


def _through_a_store(collection: Collection, request: Request, resources: Resources) -> Clustering:
    from lcmd_dask.stages.build import build, require_items

    origin, count, wanted = collection.origin, collection.count, request.clusters
    require_items(origin, count)
    if wanted and wanted > count:
        raise LcmdError(f"{origin}: has only {count} items, too few for {wanted} clusters")
    settings = Settings(preset=request.preset, seed=request.seed)
    with tempfile.TemporaryDirectory(prefix="lcmd-") as scratch, resources.connect() as available:
        folder = Folder.at(scratch)
        make_plan(count, collection.measures, settings, available.capacity)
        runner = available.start(reads=collection.reads, writes=folder)
        build(runner, collection, folder, settings, available.capacity, after=0)
        contents = Contents.open(folder)
        return Clustering.of_store(contents, cluster_store(runner, contents, request, origin))


def cluster(
    inputs: Any,
    clusters: int | None = None,
    *,
    method: str = "elsc",
    preset: str = "auto",
    consensus: str | None = None,
    metric: str | Mapping[str, str] | None = None,
    measures: str | Sequence[str] | None = None,
    strict: bool = False,
    ids: Sequence[Any] | Location | None = None,
    model: Location | None = None,
    seed: int = 0,
    client: "Client | str | None" = None,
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
        elsc, or affinity for affinity propagation on the diffused scores.
    preset
        auto, or paper for the method as published.
    consensus
        For the paper preset: cspa, hgpa or mcla alone, and not the most agreed of the three.
    model
        A file to save the fitted model in, for `ELSC.load` or `lcmd assign`.
    metric, measures, strict, ids, seed, client, workers, memory_limit
        As for `index`.

    References
    ----------
    Gao, Li, Tang, Wei, "An ensemble based locality sensitive image clustering method", 2013.
    """
    request = Request(clusters, method, preset, consensus, seed)
    resources = Resources(client, workers, memory_limit)
    if (contents := _store_among(inputs)) is not None:
        given = {
            "--metric": metric,
            "--measure": measures,
            "--strict": strict,
            "--model": model,
            "--preset": preset != "auto",
            "--ids": ids is not None,
        }
        for flag in filter(given.get, given):
            raise LcmdError(f"{contents.folder.url}: is a store, and {flag} is only for inputs")
        newest = Contents.open(contents.folder) if isinstance(inputs, Index) else contents
        with running(resources, [contents.folder.url]) as runner:
            found = cluster_store(runner, contents, request)
        keep(contents, found, newest)
        return Clustering.of_store(contents, found)

    collection = open_collection(inputs, metric, ids, measures, strict)
    if method == "elsc" and _is_hashed(collection):
        if model is not None:
            Model.check_place(model)
        fitted = fit(collection, request, resources)
        if model is not None:
            fitted.model.save(model)
        return Clustering(fitted.labels, collection.ids, choices=fitted.choices)
    if model is not None or consensus is not None:
        raise LcmdError(
            f"{collection.origin}: --model and --consensus need --method elsc on vectors, under "
            f"one of the metrics {', '.join(HASHED_METRICS)}"
        )
    return _through_a_store(collection, request, resources)
