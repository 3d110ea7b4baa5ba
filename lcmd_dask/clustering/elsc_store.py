"""ELSC on a store: hash its diffused vectors, merge on a sample, and stream all past that."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lcmd_dask.clustering import elsc_auto, regions
from lcmd_dask.clustering.lsh import RandomProjector, cache_sized_batches
from lcmd_dask.clustering.medoids import PartitionEnsemble
from lcmd_dask.clustering.merging import GraphCut, SampleStructure, WardCut
from lcmd_dask.clustering.model import AnchorIndex, AnchorVoteRule
from lcmd_dask.clustering.partition import Partition, select_representatives
from lcmd_dask.clustering.points import MultiViewVectors, ResumableRunner, VectorReader
from lcmd_dask.io.sources import ArraySource
from lcmd_dask.lcmd.embedding import DiffusionEmbedder, mean_whitened_vector
from lcmd_dask.ranges import split_batches
from lcmd_dask.settings import ClusterParams
from lcmd_dask.store import Snapshot, schema
from lcmd_dask.tuning import TUNING

_HALO_BYTES = 128 << 20


def _features(snapshot: Snapshot, rows: np.ndarray) -> np.ndarray:
    return snapshot.fused_metric.embed(snapshot[schema.FEATURES].take(rows))


def _diffused(snapshot: Snapshot, mean: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return DiffusionEmbedder(snapshot, _HALO_BYTES, mean, single_use=True).embed_rows(rows)


@dataclass(frozen=True)
class _Hashing:
    read: VectorReader
    projector: RandomProjector
    ensemble: PartitionEnsemble

    def embed(self, axes: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return self.ensemble.embed(
            map(self.projector.project, cache_sized_batches(self.read(rows))), axes
        )

    def assign(self, rule: AnchorVoteRule, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return rule.assign(
            self.ensemble, map(self.projector.project, cache_sized_batches(self.read(rows)))
        )


def _hashed(
    stages: ResumableRunner, stage: str, read: VectorReader, sample: np.ndarray, seed: int
) -> tuple[_Hashing, np.ndarray]:
    """Steps 2 and 3 on a sample of rows. Also those rows, projected."""
    order = np.argsort(sample)
    blocks = sample[order] // TUNING.clustering_block_rows
    tasks = np.split(sample[order], np.flatnonzero(np.diff(blocks)) + 1)
    values = np.vstack(stages.map(stage, read, tasks))[np.argsort(order)]
    vectors = MultiViewVectors.from_source(ArraySource(stage, values.shape, values))
    projector, ensemble, projected = elsc_auto.fit_hashing(stages.runner, vectors, values, seed)
    return _Hashing(read, projector, ensemble), projected


def _assigned(
    stages: ResumableRunner,
    hashing: _Hashing,
    rule: AnchorVoteRule,
    rows: np.ndarray,
    sampled: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Each node's cluster, and each cluster's representative. The rule's anchors are `sampled`."""
    anchors = rule.anchors
    blocks = split_batches(rows, TUNING.clustering_block_rows)
    found = stages.map("assign", partial(hashing.assign, rule), blocks, anchors.labels)
    labels, misfits = map(np.concatenate, zip(*found, strict=True))
    # Items that diffusion has made equal may be in different clusters.
    labels[sampled] = anchors.labels
    return labels, select_representatives(labels, misfits, len(rule.centroids))


def cluster_store_by_elsc(
    stages: ResumableRunner,
    snapshot: Snapshot,
    nodes: np.ndarray,
    rows: np.ndarray,
    params: ClusterParams,
) -> Partition:
    """Clusters of the nodes, whose `rows` ascend. Holds a sample, and a few numbers a node."""
    runner, count, seed, suggestion = stages.runner, params.clusters, params.seed, None
    sample_size = min(len(rows), TUNING.elsc_sample_size)
    sampled = np.random.default_rng(seed).choice(len(rows), sample_size, False)
    hashing, projected = _hashed(
        stages, "survey", partial(_features, snapshot), rows[sampled], seed
    )
    survey = SampleStructure.analyse(runner, hashing.ensemble, projected, count, seed)
    is_partial = len(sampled) < len(rows)
    too_many = is_partial and (count or 0) * elsc_auto.MIN_SAMPLES_PER_CLUSTER > len(sampled)
    merging: GraphCut | WardCut
    # Where items lack a measure, their features would form clusters by that.
    if survey.is_separable and not too_many and not any(each.missing for each in snapshot.measures):
        merging = survey.choose_cut(runner, hashing.ensemble, projected)
    else:
        read = partial(_diffused, snapshot, mean_whitened_vector(snapshot))
        hashing, projected = _hashed(stages, "sample", read, rows[sampled], seed)
        merging = WardCut.from_diffused(runner, hashing.ensemble, projected)
    embed = partial(hashing.embed, merging.axes)
    by_regions = regions.RegionalWard(stages, snapshot, nodes, rows, embed)
    if count is None:
        suggestion = survey.suggest_count(merging, seed)
        if is_partial and isinstance(merging, WardCut):
            suggestion = by_regions.revise_suggestion(
                suggestion, merging.gammas[0].max(axis=1), seed
            )
            too_many = suggestion.count * elsc_auto.MIN_SAMPLES_PER_CLUSTER > len(sampled)
        count = suggestion.count
    if too_many:
        stored = stages.materialise(
            "embed", embed, snapshot.n_rows, merging.axes.shape[1], merging.axes
        )
        return Partition(*replace(by_regions, embed=stored).cluster(count), suggestion)
    rule = AnchorVoteRule(merging.axes, AnchorIndex.build(merging.points, merging.cut(count)[0]))
    return Partition(*_assigned(stages, hashing, rule, rows, sampled), suggestion)
