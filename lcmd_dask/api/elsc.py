"""Fit ELSC's model to vectors, and assign vectors by it."""

from typing import Any

from lcmd_dask.api.partition import Clustering
from lcmd_dask.clustering.params import ClusterParams
from lcmd_dask.compute.resources import Resources
from lcmd_dask.elsc import auto, paper
from lcmd_dask.elsc.model import Fit, Model
from lcmd_dask.elsc.vectors import Vectors
from lcmd_dask.errors import LcmdError
from lcmd_dask.images.catalogue import is_images
from lcmd_dask.ingest.collection import Collection, Earlier, named, open_collection
from lcmd_dask.io.column_mapping import ColumnMapping


def open_views(
    inputs: Any, metric: str = "euclidean", ids: Any = None, model: Model | None = None
) -> Collection:
    """A `model` keeps no names of columns, so for one they are matched by position."""
    for value in filter(is_images, named(inputs).values()):
        raise LcmdError(
            f"{value}: holds images, and ELSC's models are for vectors: "
            "cluster a store of images, and extend it with `lcmd update`"
        )
    mappings = dict.fromkeys(model.views.names.tolist() if model else (), ColumnMapping())
    return open_collection(inputs, metric, ids, earlier=Earlier(mappings))


def fit(collection: Collection, params: ClusterParams, resources: Resources) -> Fit:
    vectors = Vectors.of(collection.arrays, [each.measure.metric for each in collection.arrays])
    preset = {"auto": auto, "paper": paper}[params.preset]
    preset.check(vectors, params)
    with resources.running(collection.reads) as runner:
        return preset.fit(runner, vectors, params)


def assign(model: Model, inputs: Any, resources: Resources, ids: Any = None) -> Clustering:
    collection = open_views(inputs, ids=ids, model=model)
    vectors = model.views.read(collection.arrays)
    with resources.running(collection.reads) as runner:
        return Clustering.of_vectors(model.assign(runner, vectors), collection)
