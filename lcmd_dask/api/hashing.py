"""Fit ELSC's model to vectors, and assign vectors by it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from lcmd_dask.api.partition import Clustering
from lcmd_dask.compute.resources import Resources
from lcmd_dask.compute.runner import Runner
from lcmd_dask.errors import LcmdError
from lcmd_dask.inputs.collection import Collection, named, open_collection
from lcmd_dask.inputs.images import is_images
from lcmd_dask.stages.clustering import auto, paper
from lcmd_dask.stages.clustering.models import Fit, Model
from lcmd_dask.stages.clustering.request import CONSENSUS_FUNCTIONS, Request
from lcmd_dask.stages.clustering.views import Vectors
from lcmd_dask.storage import Location


@contextmanager
def running(resources: Resources, reads: Iterable[Location]) -> Iterator[Runner]:
    with resources.connect() as available:
        yield available.start(reads=reads)


def open_vectors(inputs: Any, metric: str = "euclidean", ids: Any = None) -> Collection:
    for value in filter(is_images, named(inputs).values()):
        raise LcmdError(
            f"{value}: holds images, and ELSC's models are for vectors: "
            "cluster a store of images, and extend it with `lcmd update`"
        )
    return open_collection(inputs, metric, ids)


def fit(collection: Collection, request: Request, resources: Resources) -> Fit:
    vectors = Vectors.of(collection.inputs, [each.measure.metric for each in collection.inputs])
    if request.preset == "auto":
        auto.check(request.clusters)
        with running(resources, collection.reads) as runner:
            return auto.fit(runner, vectors, request.clusters, request.seed)
    names = (request.consensus,) if request.consensus else CONSENSUS_FUNCTIONS
    paper.check(vectors, request.clusters, names)
    with running(resources, collection.reads) as runner:
        return paper.fit(runner, vectors, request.clusters, request.seed, names)


def assign(model: Model, inputs: Any, resources: Resources, ids: Any = None) -> Clustering:
    collection = open_vectors(inputs, ids=ids)
    vectors = model.views.read(collection.inputs)
    with running(resources, collection.reads) as runner:
        return Clustering(model.assign(runner, vectors), collection.ids)
