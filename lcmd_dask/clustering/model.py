"""Nearest neighbours among a sample that fits in memory.

Fitted ELSC models: they assign vectors to clusters, and are saved as plain arrays.
"""

import io
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property, partial
from typing import Any, get_type_hints

import numpy as np

from lcmd_dask.clustering.consensus import tally_votes
from lcmd_dask.clustering.lsh import RandomProjector, cache_sized_batches
from lcmd_dask.clustering.medoids import PartitionEnsemble
from lcmd_dask.clustering.partition import Partition, select_representatives
from lcmd_dask.clustering.points import (
    HASHABLE_METRICS,
    MinHashSample,
    MultiViewVectors,
    VectorView,
)
from lcmd_dask.errors import LcmdError, TransientError
from lcmd_dask.filesystem import Folder, Location, MissingFileError
from lcmd_dask.io.sources import ArrayInput
from lcmd_dask.kernels.jit import kernel
from lcmd_dask.kernels.kmeans import centroid_scores, group_means, lloyd_kmeans, nearest_centroids
from lcmd_dask.kernels.topk import KnnAccumulator, argsort_smallest
from lcmd_dask.ranges import split_range
from lcmd_dask.runtime.executor import Runner

_POINTS_A_PRODUCT = 1024
_VOTERS = 5
_ANCHORS_A_CELL = 64
_CELLS_AN_ANCHOR = 3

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


def _squares(vectors: np.ndarray) -> np.ndarray:
    return np.einsum("...i,...i->...", vectors, vectors)


def brute_force_neighbours(
    points: np.ndarray, count: int, rows: range
) -> tuple[np.ndarray, np.ndarray]:
    """The `count` other points nearest to each of `rows`, and the distances to them."""
    queries, nearest = points[rows.start : rows.stop], KnnAccumulator(np.asarray(rows), count)
    # With two more columns, one product gives whole squared distances.
    left = np.column_stack([-2 * queries, np.ones(len(rows), np.float32), _squares(queries)])
    for part in split_range(len(points), _POINTS_A_PRODUCT):
        others = points[part.start : part.stop]
        right = np.column_stack([others, _squares(others), np.ones(len(part), np.float32)])
        nearest.push(np.arange(part.start, part.stop), left @ right.T)
    found = nearest.result()[0]
    # That product loses small distances to rounding.
    return found, np.sqrt(_squares(points[found] - queries[:, None]))


@kernel
def _vote(
    queries: np.ndarray, voters: np.ndarray, points: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    chosen, totals = np.empty(len(queries), np.int32), np.zeros(labels.max() + 1)
    for i in range(len(queries)):
        chosen[i] = labels[voters[i, 0]]
        for voter in voters[i]:
            square = np.float32(0)
            for j in range(queries.shape[1]):
                square += (queries[i, j] - points[voter, j]) ** 2
            totals[labels[voter]] += 1 / (square + 1e-30)
            if totals[labels[voter]] > totals[chosen[i]]:
                chosen[i] = labels[voter]
        for voter in voters[i]:
            totals[labels[voter]] = 0
    return chosen


@dataclass(frozen=True)
class AnchorIndex:
    """Labelled points, listed under their nearest few k-means cells."""

    points: np.ndarray
    labels: np.ndarray
    centres: np.ndarray
    starts: np.ndarray
    members: np.ndarray

    @classmethod
    def build(cls, points: np.ndarray, labels: np.ndarray) -> "AnchorIndex":
        """`points` must be in random order."""
        centres, _ = lloyd_kmeans(points, points[: -(-len(points) // _ANCHORS_A_CELL)], 3)
        listed = argsort_smallest(
            centroid_scores(points, centres), min(_CELLS_AN_ANCHOR, len(centres))
        )
        used, sizes = np.unique(listed, return_counts=True)
        members = np.argsort(listed.ravel(), kind="stable") // listed.shape[1]
        starts = np.concatenate([[0], np.cumsum(sizes)])
        return cls(points, labels.astype(np.int32), centres[used], starts, members.astype(np.int32))

    def predict(self, queries: np.ndarray) -> np.ndarray:
        """The label of each query's nearest anchors, weighted so that an equal one decides."""
        cells = nearest_centroids(queries, self.centres)
        chosen = np.empty(len(queries), np.int32)
        for cell in np.unique(cells):
            asking = np.flatnonzero(cells == cell)
            members = self.members[self.starts[cell] : self.starts[cell + 1]]
            labels, centre = self.labels[members], self.centres[cell]
            if (labels == labels[0]).all():
                chosen[asking] = labels[0]
                continue
            near, points = queries[asking] - centre, self.points[members] - centre
            voters = argsort_smallest(centroid_scores(near, points), min(_VOTERS, len(members)))
            chosen[asking] = _vote(near, voters, points, labels)
        return chosen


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
            raise LcmdError(f"{location}: `model` needs a file's name, in a folder that exists")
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
        raise LcmdError(f"{location}: not a model that ELSC has saved, or a damaged one")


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
