"""Fit ELSC's model to vectors, and assign vectors by it."""

from typing import Any

from lcmd_dask.api.partition import Clustering
from lcmd_dask.clustering.params import ClusterParams
from lcmd_dask.compute.resources import Resources
from lcmd_dask.elsc.auto import check_auto_elsc_limits, fit_auto_elsc
from lcmd_dask.elsc.model import ElscFit, ElscModel
from lcmd_dask.elsc.paper import check_paper_elsc_limits, fit_paper_elsc
from lcmd_dask.elsc.vectors import MultiViewVectors
from lcmd_dask.errors import LcmdError
from lcmd_dask.images.catalogue import is_image_input
from lcmd_dask.ingest.collection import Collection, ReadHistory, name_inputs, open_collection
from lcmd_dask.io.column_mapping import ColumnMapping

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
