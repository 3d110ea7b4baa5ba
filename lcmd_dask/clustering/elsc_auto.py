"""The `auto` preset: many small partitions, which a sample's rows merge into one."""

import logging
from dataclasses import replace

import numpy as np

from lcmd_dask.clustering.lsh import (
    HashBuckets,
    RandomProjector,
    cache_sized_batches,
    orthogonal_directions,
)
from lcmd_dask.clustering.medoids import PartitionEnsemble, fit_ensemble
from lcmd_dask.clustering.merging import SampleStructure
from lcmd_dask.clustering.model import AnchorIndex, AnchorVoteRule, ElscFit, ElscModel, ViewLayout
from lcmd_dask.clustering.partition import cluster_numbers_by_size, match_cluster_numbers
from lcmd_dask.clustering.points import MinHashSample, MultiViewVectors
from lcmd_dask.errors import LcmdError
from lcmd_dask.runtime.executor import Runner
from lcmd_dask.settings import ClusterParams
from lcmd_dask.tuning import TUNING

log = logging.getLogger(__name__)

MAX_AUTO_CLUSTERS = 32_768
_LEAST_SAMPLE = 8192
# With fewer sampled items to a cluster, many clusters have none.
MIN_SAMPLES_PER_CLUSTER = 16
_PROJECTIONS = 256
_BUCKETS = 64
_GROUPS = 4
# Enough to place a medoid well within one bucket.
_ROWS_COUNTED = 16_384
_USE_A_STORE = "run `lcmd index`, and cluster the store"


def _sample_size(rows: int, clusters: int | None) -> int:
    if clusters is None:
        return TUNING.elsc_sample_size
    usual = min(max(rows // 16, 128 * clusters, _LEAST_SAMPLE), TUNING.elsc_sample_size)
    return max(usual, min(2 * MIN_SAMPLES_PER_CLUSTER * clusters, TUNING.max_elsc_sample_size))


def fit_projector(
    rows: np.ndarray, widths: tuple[int, ...], rng: np.random.Generator
) -> RandomProjector:
    return RandomProjector.fit(rows, widths, orthogonal_directions(sum(widths), _PROJECTIONS, rng))


def fit_ensemble_on_sample(projected: np.ndarray, rng: np.random.Generator) -> PartitionEnsemble:
    return PartitionEnsemble.fit(HashBuckets.fit(projected, _BUCKETS, rng), projected, _GROUPS)


def fit_hashing(
    runner: Runner, vectors: MultiViewVectors, sample: np.ndarray, seed: int
) -> tuple[RandomProjector, PartitionEnsemble, np.ndarray]:
    """Steps 2 and 3, with 256 projections of 4 groups. Also the sample, projected."""
    projector = fit_projector(sample, vectors.widths, rng := np.random.default_rng(seed))
    buckets = HashBuckets.fit(projected := projector.project(sample), _BUCKETS, rng)
    share = _ROWS_COUNTED / len(vectors)
    return projector, fit_ensemble(runner, vectors, projector, buckets, _GROUPS, share), projected


def check_auto_elsc_limits(vectors: MultiViewVectors, params: ClusterParams) -> None:
    if (clusters := params.clusters) and clusters > MAX_AUTO_CLUSTERS:
        raise LcmdError(
            f"`clusters={clusters}`: vectors make at most {MAX_AUTO_CLUSTERS:,} clusters; "
            f"for more, {_USE_A_STORE}"
        )


def fit_auto_elsc(
    runner: Runner, vectors: MultiViewVectors, params: ClusterParams, size: int = 0
) -> ElscFit:
    """Steps 2 and 3, then 1 and 4 on a sample of about `size` rows.

    Holds a sample of shape (m, 256), with m at most 65,536, and returns labels of shape (n,).
    """
    count, seed, suggestion = params.clusters, params.seed, None
    size = size or _sample_size(len(vectors), count)
    sample = vectors.sample_for_clusters(runner, size, seed, count or 1)
    projector, ensemble, projected = fit_hashing(runner, vectors, sample.rows, seed)
    sample = replace(sample, rows=projected)
    survey = SampleStructure.analyse(runner, ensemble, projected, count, seed)
    merging = survey.choose_cut(runner, ensemble, projected)
    if count is None:
        count = (suggestion := survey.suggest_count(merging, seed)).count
        if size < len(vectors) and count * MIN_SAMPLES_PER_CLUSTER > size:
            if size < TUNING.max_elsc_sample_size:
                return fit_auto_elsc(runner, vectors, params, TUNING.max_elsc_sample_size)
            log.warning(
                f"{vectors.origin}: has many small clusters, and a sample of {size:,} rows misses "
                f"some of them; to find all, {_USE_A_STORE}"
            )
    rule = AnchorVoteRule(merging.axes, AnchorIndex.build(merging.points, merging.cut(count)[0]))
    model = ElscModel(
        ViewLayout.from_vectors(vectors),
        seed,
        len(vectors),
        count,
        projector,
        ensemble,
        rule,
        sample,
    )
    found = replace(model.assign(runner, vectors), suggestion=suggestion)
    numbers = cluster_numbers_by_size(found.labels, count)
    return ElscFit(replace(model, rule=rule.renumber(numbers)), found.renumber(numbers))


def _renumbered(before: np.ndarray, after: np.ndarray, rule: AnchorVoteRule) -> AnchorVoteRule:
    """Give each cluster the number that most of the model's earlier items keep by it."""
    numbers = match_cluster_numbers(after, before, len(rule.centroids))
    log.warning(
        "the new batch changed the clusters' shapes: %.0f%% of the earlier items keep their number",
        100 * (numbers[after] == before).mean(),
    )
    return rule.renumber(numbers)


def partial_fit_elsc(runner: Runner, model: ElscModel, vectors: MultiViewVectors) -> ElscModel:
    """The model refitted on a sample of all it has seen and of a new batch."""
    rows, count = model.rows + len(vectors), model.clusters
    size = _sample_size(rows, count)
    batch = vectors.sample(runner, size, model.seed)
    batch = replace(batch, rows=model.projector.project(batch.rows))
    sample = MinHashSample.merge([model.sample, batch], size)
    earlier = model.rule.assign(model.ensemble, cache_sized_batches(sample.rows))[0]
    # The first batch may have covered a corner of the data, so the buckets are laid anew.
    ensemble = fit_ensemble_on_sample(sample.rows, np.random.default_rng(model.seed))
    survey = SampleStructure.analyse(runner, ensemble, sample.rows, count, model.seed)
    merging = survey.choose_cut(runner, ensemble, sample.rows)
    labels, cost = merging.cut(count)
    kept, kept_cost = earlier, np.inf
    if len(np.unique(earlier)) == count:
        kept, kept_cost = merging.refine(earlier)
    better = cost < merging.replacement_cost_ratio * kept_cost - 1e-6
    rule = AnchorVoteRule(
        merging.axes, AnchorIndex.build(merging.points, labels if better else kept)
    )
    if better:
        before = model.rule.assign(model.ensemble, cache_sized_batches(model.sample.rows))[0]
        rule = _renumbered(
            before, rule.assign(ensemble, cache_sized_batches(model.sample.rows))[0], rule
        )
    return replace(model, rows=rows, ensemble=ensemble, rule=rule, sample=sample)
