"""ELSC on a store: hash its diffused vectors, merge on a sample, and stream all past that."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lcmd_dask.clustering import regions
from lcmd_dask.clustering.nodes import Reader, Stages
from lcmd_dask.clustering.params import ClusterParams
from lcmd_dask.elsc import auto
from lcmd_dask.elsc.merging import GraphCut, Survey, WardCut
from lcmd_dask.elsc.model import GraphRule
from lcmd_dask.elsc.vectors import Vectors
from lcmd_dask.io.sources import ArraySource
from lcmd_dask.kernels.clustering.hashing import Ensemble, Projector, pieces
from lcmd_dask.kernels.clustering.nearest import Anchors
from lcmd_dask.kernels.clustering.partitions import Partition, best_members
from lcmd_dask.lcmd.diffused_vectors import DiffusedVectors, mean_point
from lcmd_dask.spans import parts
from lcmd_dask.store import Snapshot, schema
from lcmd_dask.tuning import TUNING

_HALO_BYTES = 128 << 20


def _features(snapshot: Snapshot, rows: np.ndarray) -> np.ndarray:
    return snapshot.fused.embed(snapshot[schema.FEATURES].take(rows))


def _diffused(snapshot: Snapshot, mean: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return DiffusedVectors(snapshot, _HALO_BYTES, mean, once=True).of_rows(rows)


@dataclass(frozen=True)
class _Hashing:
    read: Reader
    projector: Projector
    ensemble: Ensemble

    def embed(self, axes: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return self.ensemble.embed(map(self.projector.project, pieces(self.read(rows))), axes)

    def assign(self, rule: GraphRule, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return rule.assign(self.ensemble, map(self.projector.project, pieces(self.read(rows))))


def _hashed(
    stages: Stages, stage: str, read: Reader, sample: np.ndarray, seed: int
) -> tuple[_Hashing, np.ndarray]:
    """Steps 2 and 3 on a sample of rows. Also those rows, projected."""
    order = np.argsort(sample)
    blocks = sample[order] // TUNING.clustering_block_rows
    tasks = np.split(sample[order], np.flatnonzero(np.diff(blocks)) + 1)
    values = np.vstack(stages.map(stage, read, tasks))[np.argsort(order)]
    vectors = Vectors.plain(ArraySource(stage, values.shape, values))
    projector, ensemble, projected = auto.hashed(stages.runner, vectors, values, seed)
    return _Hashing(read, projector, ensemble), projected


def _assigned(
    stages: Stages, hashing: _Hashing, rule: GraphRule, rows: np.ndarray, sampled: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each node's cluster, and each cluster's representative. The rule's anchors are `sampled`."""
    anchors = rule.anchors
    blocks = parts(rows, TUNING.clustering_block_rows)
    found = stages.map("assign", partial(hashing.assign, rule), blocks, anchors.labels)
    labels, misfits = map(np.concatenate, zip(*found, strict=True))
    # Items that diffusion has made equal may be in different clusters.
    labels[sampled] = anchors.labels
    return labels, best_members(labels, misfits, len(rule.centres))


def hash_store(
    stages: Stages, snapshot: Snapshot, nodes: np.ndarray, rows: np.ndarray, params: ClusterParams
) -> Partition:
    """Clusters of the nodes, whose `rows` ascend. Holds a sample, and a few numbers a node."""
    runner, count, seed, suggestion = stages.runner, params.clusters, params.seed, None
    sample_size = min(len(rows), TUNING.elsc_sample_size)
    sampled = np.random.default_rng(seed).choice(len(rows), sample_size, False)
    hashing, projected = _hashed(
        stages, "survey", partial(_features, snapshot), rows[sampled], seed
    )
    survey = Survey.of(runner, hashing.ensemble, projected, count, seed)
    is_partial = len(sampled) < len(rows)
    too_many = is_partial and (count or 0) * auto.ITEMS_A_CLUSTER > len(sampled)
    merging: GraphCut | WardCut
    # Where items lack a measure, their features would form clusters by that.
    if survey.plain and not too_many and not any(each.missing for each in snapshot.measures):
        merging = survey.merging(runner, hashing.ensemble, projected)
    else:
        read = partial(_diffused, snapshot, mean_point(snapshot))
        hashing, projected = _hashed(stages, "sample", read, rows[sampled], seed)
        merging = WardCut.of_diffused(runner, hashing.ensemble, projected)
    embed = partial(hashing.embed, merging.axes)
    by_regions = regions.Regions(stages, snapshot, nodes, rows, embed)
    if count is None:
        suggestion = survey.suggest(merging, seed)
        if is_partial and isinstance(merging, WardCut):
            suggestion = by_regions.reconsider(suggestion, merging.gammas[0].max(axis=1), seed)
            too_many = suggestion.count * auto.ITEMS_A_CLUSTER > len(sampled)
        count = suggestion.count
    if too_many:
        stored = stages.stored("embed", embed, snapshot.rows, merging.axes.shape[1], merging.axes)
        return Partition(*replace(by_regions, embed=stored).merged(count), suggestion)
    rule = GraphRule(merging.axes, Anchors.of(merging.points, merging.cut(count)[0]))
    return Partition(*_assigned(stages, hashing, rule, rows, sampled), suggestion)
