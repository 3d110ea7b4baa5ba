"""Fitted ELSC models: they assign vectors to clusters, and are saved as plain arrays."""

import io
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property, partial
from typing import Any, get_type_hints

import numpy as np

from lcmd_dask.compute.runner import Runner
from lcmd_dask.elsc.vectors import HASHABLE_METRICS, MultiViewVectors, VectorView
from lcmd_dask.errors import LcmdError, TransientError
from lcmd_dask.folders import Folder, Location, MissingFileError
from lcmd_dask.io.sources import ArrayInput
from lcmd_dask.kernels.clustering.consensus import tally_votes
from lcmd_dask.kernels.clustering.hashing import (
    PartitionEnsemble,
    RandomProjector,
    cache_sized_batches,
)
from lcmd_dask.kernels.clustering.nearest import AnchorIndex
from lcmd_dask.kernels.clustering.partitions import Partition, select_representatives
from lcmd_dask.kernels.clustering.sampling import MinHashSample
from lcmd_dask.kernels.kmeans import group_means

MODEL_FORMAT_VERSION = 1
_FORMAT_KEY = "lcmd_model_format"
# NumPy's kind of each saved array that does not hold floats.
_KINDS = {
    "views.names": "U",
    "views.widths": "i",
    "views.metrics": "U",
    "ensemble.medoids": "i",
    "rule.anchors.labels": "i",
    "rule.anchors.starts": "i",
    "rule.anchors.members": "i",
    "sample.keys": "u",
}


@dataclass(frozen=True)
class ViewLayout:
    """The name, width and metric of each view that a model was fitted on."""

    names: np.ndarray
    widths: np.ndarray
    metrics: np.ndarray

    @classmethod
    def from_vectors(cls, vectors: MultiViewVectors) -> "ViewLayout":
        views = [(view.name, view.width, view.metric) for view in vectors.views]
        return cls(*map(np.array, zip(*views, strict=True)))

    def match_inputs(self, inputs: Sequence[ArrayInput]) -> MultiViewVectors:
        """The inputs as these views: one for each, by name or in order, or all side by side."""
        names, widths, metrics = self.names.tolist(), self.widths.tolist(), self.metrics.tolist()
        if (by_name := {each.measure.name: each for each in inputs}).keys() == set(names):
            inputs = [by_name[name] for name in names]
        sources = [each.source for each in inputs]
        if (given := [source.shape[1] for source in sources]) == widths:
            return MultiViewVectors.from_inputs(inputs, metrics)
        if given == [sum(widths)]:
            return MultiViewVectors(
                sources[0], tuple(map(partial(VectorView, sources[0].origin), widths, metrics))
            )
        raise LcmdError(
            f"{', '.join(source.origin for source in sources)}: has vectors of width "
            f"{' + '.join(map(str, given))}, but the model was fitted on width "
            f"{' + '.join(map(str, widths))}"
        )

    def is_consistent(self, width: int) -> bool:
        return bool(
            self.names.shape == self.widths.shape == self.metrics.shape == (len(self.names),)
            and self.widths.sum() == width
            and set(self.metrics.tolist()) <= set(HASHABLE_METRICS)
        )


@dataclass(frozen=True)
class AnchorVoteRule:
    """The `auto` preset's rule: a vote of the nearest anchors in the ensemble's embedding."""

    axes: np.ndarray
    anchors: AnchorIndex

    @cached_property
    def centroids(self) -> np.ndarray:
        return group_means(self.anchors.points, self.anchors.labels)

    def assign(self, ensemble: PartitionEnsemble, projected: Any) -> tuple[np.ndarray, np.ndarray]:
        """Each row's cluster, and its distance from that cluster's centre."""
        points = ensemble.embed(projected, self.axes)
        labels = self.anchors.predict(points)
        points -= self.centroids[labels]
        return labels, np.einsum("ij,ij->i", points, points)

    def renumber(self, numbers: np.ndarray) -> "AnchorVoteRule":
        return AnchorVoteRule(self.axes, replace(self.anchors, labels=numbers[self.anchors.labels]))

    def is_consistent(self, ensemble: PartitionEnsemble, clusters: int) -> bool:
        anchors = self.anchors
        return bool(
            self.axes.shape == (len(ensemble.medoids), anchors.points.shape[1])
            and anchors.centres.shape == (len(anchors.starts) - 1, self.axes.shape[1])
            and anchors.labels.shape == (len(anchors.points),)
            and (anchors.labels.min(), anchors.labels.max()) == (0, clusters - 1)
            and np.array_equal(np.unique(anchors.members), np.arange(len(anchors.points)))
            and (anchors.starts[0], anchors.starts[-1]) == (0, len(anchors.members))
            and (np.diff(anchors.starts) > 0).all()
        )


@dataclass(frozen=True)
class GroupVoteRule:
    """The `paper` preset's rule: each of an item's groups votes for clusters."""

    votes: np.ndarray

    def assign(self, ensemble: PartitionEnsemble, projected: Any) -> tuple[np.ndarray, np.ndarray]:
        """Each row's cluster, and the negative of the votes for it."""
        groups = np.concatenate(
            [ensemble.assign_groups(piece).astype(np.uint8) for piece in projected]
        )
        tallies = (
            tally_votes(piece, ensemble.medoids.shape[1], self.votes)
            for piece in cache_sized_batches(groups)
        )
        best = [(votes.argmax(axis=1), votes.max(axis=1)) for votes in tallies]
        labels, most = map(np.concatenate, zip(*best, strict=True))
        return labels.astype(np.int32), -most.astype(np.float32)

    def is_consistent(self, ensemble: PartitionEnsemble, clusters: int) -> bool:
        return self.votes.shape == (ensemble.medoids.size, clusters)


@dataclass(frozen=True)
class ElscModel:
    """`sample` holds projected rows of all the `rows` seen, from which the model can grow."""

    views: ViewLayout
    seed: int
    rows: int
    clusters: int
    projector: RandomProjector
    ensemble: PartitionEnsemble
    rule: AnchorVoteRule | GroupVoteRule
    sample: MinHashSample

    @property
    def preset(self) -> str:
        return "auto" if isinstance(self.rule, AnchorVoteRule) else "paper"

    def assign(self, runner: Runner, vectors: MultiViewVectors) -> Partition:
        # The tasks have no use for the sample, which is most of the model's size.
        light = replace(self, sample=MinHashSample(self.sample.keys[:0], self.sample.rows[:0]))
        found = vectors.map(runner, "assign", light._assign_block)
        labels, misfits = map(np.concatenate, zip(*found, strict=True))
        return Partition(labels, select_representatives(labels, misfits, self.clusters))

    def _assign_block(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.rule.assign(
            self.ensemble, map(self.projector.project, cache_sized_batches(values))
        )

    def _is_whole(self) -> bool:
        """Whether the arrays fit together; the kernels do not check their bounds."""
        projector, buckets = self.projector, self.ensemble.buckets
        width, columns = projector.directions.shape
        return bool(
            projector.centre.shape == projector.scale.shape == (width,)
            and self.views.is_consistent(width)
            and buckets.origins.shape == buckets.widths.shape == (columns,)
            and buckets.count > 0
            and len(self.ensemble.medoids) == columns
            and self.ensemble.medoids.shape[1] > 0
            and self.sample.rows.shape == (len(self.sample), columns)
            and self.rule.is_consistent(self.ensemble, self.clusters)
        )

    @classmethod
    def check_destination(cls, location: Location) -> None:
        """Refuse a place that a model cannot be saved to, or that holds some other file."""
        folder = Folder.parent_and_key(location)[0]
        if folder.local_path and not folder.local_path.is_dir():
            raise LcmdError(f"{location}: --model needs a file's name, in a folder that exists")
        try:
            cls.load(location)
        except MissingFileError:
            return
        except TransientError:
            raise
        except LcmdError:
            message = f"{location}: exists and is not a model, so it will not be overwritten"
            raise LcmdError(message) from None

    def save(self, location: Location) -> None:
        file = io.BytesIO()
        arrays = {_FORMAT_KEY: MODEL_FORMAT_VERSION, "preset": self.preset, **_flatten(self, "")}
        np.savez(file, **arrays)
        folder, key = Folder.parent_and_key(location)
        folder.put(key, file.getbuffer())

    @classmethod
    def load(cls, location: Location) -> "ElscModel":
        folder, key = Folder.parent_and_key(location)
        with folder.open(key) if folder.local_path else io.BytesIO(folder.get(key)) as file:
            try:
                arrays = np.lib.npyio.NpzFile(file, allow_pickle=False)
                if (version := int(arrays[_FORMAT_KEY])) <= MODEL_FORMAT_VERSION:
                    rule = {"auto": AnchorVoteRule, "paper": GroupVoteRule}[str(arrays["preset"])]
                    model = _rebuild(cls, arrays, "", {"rule": rule})
                    if model._is_whole():
                        return model
            except (ValueError, KeyError, TypeError, IndexError, OSError, zipfile.BadZipFile):
                version = MODEL_FORMAT_VERSION
        if version > MODEL_FORMAT_VERSION:
            raise LcmdError(
                f"{location}: the model has format version {version}, and this release of "
                f"lcmd-dask reads up to version {MODEL_FORMAT_VERSION}: upgrade lcmd-dask"
            )
        raise LcmdError(f"{location}: not a model from `lcmd cluster --model`, or a damaged one")


def _flatten(value: Any, path: str) -> dict[str, Any]:
    """A dataclass's arrays and numbers by dotted name. These names are the saved format."""
    if not is_dataclass(value):
        return {path.rstrip("."): value}
    parts = [_flatten(getattr(value, f.name), f"{path}{f.name}.") for f in fields(value)]
    return {name: array for part in parts for name, array in part.items()}


def _rebuild(kind: Any, arrays: Any, path: str, kinds: dict[str, type]) -> Any:
    if kind is int:
        return int(arrays[path.rstrip(".")])
    if kind is np.ndarray:
        array = arrays[name := path.rstrip(".")]
        if array.dtype.kind != _KINDS.get(name, "f"):
            raise TypeError(name)
        return array
    parts = (get_type_hints(kind) | kinds).items()
    return kind(**{name: _rebuild(part, arrays, f"{path}{name}.", {}) for name, part in parts})


@dataclass(frozen=True)
class ElscFit:
    """A model, and the clusters of its input."""

    model: ElscModel
    partition: Partition
