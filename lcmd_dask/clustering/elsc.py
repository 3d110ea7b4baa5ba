"""Run ELSC, ensemble locality-sensitive clustering (Gao, Li, Tang and Wei, 2013).

ELSC projects vectors onto random directions, partitions the items into *groups* along each
direction, and merges those partitions into k clusters. The `paper` preset follows the publication,
which merges by three *consensus functions*: CSPA, HGPA and MCLA. The `auto` preset uses many coarse
partitions, and merges them on a sample. Both take the paper's five steps:

    Step           `paper`                            `auto`
    1. Choose k    by validity indices (validity.py)  after step 4, on its hierarchy (validity.py)
    2. Hash        k Gaussian directions (lsh.py)     256 orthogonal directions (lsh.py)
    3. Partition   k medoids each (medoids.py)        4 medoids each (medoids.py)
    4. Merge       CSPA, HGPA, MCLA (consensus.py)    a graph cut or Ward's method (merging.py)
    5. Select      by agreement (consensus.py)        before step 4, from the sample (merging.py)

`fit_auto_elsc` sees its items only through `ElscInput`, which elsc_inputs.py implements for
vectors and for stores. The fitted rule that assigns items to clusters is in model.py.
"""

import logging
from dataclasses import replace
from math import isqrt
from typing import NamedTuple, Protocol

import numpy as np

from lcmd_dask.clustering.consensus import (
    check_consensus_limits,
    co_membership_votes,
    consensus_labels,
    select_best_consensus,
    tally_votes,
    winning_mcla_votes,
)
from lcmd_dask.clustering.lsh import (
    HashBuckets,
    RandomProjector,
    cache_sized_batches,
    gaussian_directions,
    orthogonal_directions,
)
from lcmd_dask.clustering.medoids import PartitionEnsemble, fit_ensemble
from lcmd_dask.clustering.merging import SampleCut, SampleStructure, WardCut
from lcmd_dask.clustering.model import (
    AnchorIndex,
    AnchorVoteRule,
    ElscModel,
    GroupVoteRule,
    Hashing,
    ViewLayout,
)
from lcmd_dask.clustering.partition import (
    make_result,
    match_cluster_numbers,
    select_representatives,
)
from lcmd_dask.clustering.points import MinHashSample, MultiViewVectors
from lcmd_dask.clustering.validity import ClusterCountSuggestion, vote_on_cluster_count
from lcmd_dask.errors import LcmdError
from lcmd_dask.runtime.executor import Runner
from lcmd_dask.settings import ClusterParams
from lcmd_dask.store.clusters import ClusterResult
from lcmd_dask.tuning import TUNING

log = logging.getLogger(__name__)

# The most clusters that each preset makes of vectors.
MAX_PAPER_CLUSTERS = 128
MAX_AUTO_CLUSTERS = 32_768

USE_A_STORE_ADVICE = "run `lcmd index`, and cluster the store"

# The `paper` preset's hash buckets per direction, and the rows that it samples to fit them.
_PAPER_BUCKETS = 256
_PAPER_SAMPLE_SIZE = 8192
# To choose k, that preset clusters this many rows once for every k up to the maximum.
_VOTE_SAMPLE_SIZE = 400
_MAX_VOTED_CLUSTERS = 40

# Directions, and hash buckets and groups per direction, under the `auto` preset.
_AUTO_DIRECTIONS = 256
_AUTO_BUCKETS = 64
_AUTO_GROUPS = 4

_MIN_AUTO_SAMPLE_SIZE = 8192
# With fewer sampled items per cluster than this, many clusters have no sampled item at all.
MIN_SAMPLES_PER_CLUSTER = 16
# Histograms count only about this many rows, which locate a medoid to much less than a bucket.
_HISTOGRAM_ROWS = 16_384


class ElscFit(NamedTuple):
    """A fitted model, and the clusters of the vectors that it was fitted on."""

    model: ElscModel
    clusters: ClusterResult


def check_elsc_limits(params: ClusterParams, n_items: int, origin: str) -> None:
    """Raise `LcmdError`, before any work, if the preset cannot cluster the items of `origin`."""
    count = params.clusters or 0
    if params.preset == "paper":
        if count > MAX_PAPER_CLUSTERS:
            raise LcmdError(
                f"`clusters={count}`: the paper preset makes at most {MAX_PAPER_CLUSTERS}"
            )
        check_consensus_limits(params.consensus_functions, n_items, origin)
    elif count > MAX_AUTO_CLUSTERS:
        raise LcmdError(
            f"`clusters={count}`: vectors make at most {MAX_AUTO_CLUSTERS:,} clusters; "
            f"for more, {USE_A_STORE_ADVICE}"
        )


# --- The `paper` preset


def fit_paper_elsc(runner: Runner, vectors: MultiViewVectors, params: ClusterParams) -> ElscFit:
    """Cluster n vectors into k clusters by ELSC as published.

    This process holds every item's groups, of shape (n, k), unless MCLA is the only consensus
    function and n is large. The model is then fitted on a sample, and assigns the items in blocks.
    """
    count = params.clusters
    seed = params.seed
    sample = vectors.sample_for_clusters(runner, _PAPER_SAMPLE_SIZE, seed, count or 1).rows

    # Step 1: choose k.
    suggestion = None
    if count is None:
        suggestion = _suggest_paper_count(vectors, sample, params)
        count = suggestion.count

    # Step 2: hash.
    projector, buckets = _fit_paper_hash(sample, vectors.widths, count, seed)

    # Step 3: partition each direction.
    ensemble = fit_ensemble(runner, vectors, projector, buckets, count)
    assign_groups = Hashing(projector, ensemble).assign_groups

    # Steps 4 and 5: merge the partitions in several ways, and select the best result.
    labels = None
    if params.consensus_functions == ("mcla",) and len(vectors) > _PAPER_SAMPLE_SIZE:
        function = "mcla"
        groups = assign_groups(sample)
    else:
        groups = np.concatenate(vectors.map(runner, "group", assign_groups))
        function, labels = _merge_and_select(groups, count, params)
        labels = np.unique(labels, return_inverse=True)[1].astype(np.int32)
        log.info("consensus by %s", function.upper())

    # The model assigns an item by the votes of the groups that it falls into.
    if labels is None or function == "mcla":
        votes = winning_mcla_votes(groups, count, seed)
    else:
        votes = co_membership_votes(groups, count, labels)
    n_filled = votes.shape[1]
    if n_filled < count:
        log.warning("%s filled only %d of the %d clusters", function.upper(), n_filled, count)
    model = ElscModel(
        views=ViewLayout.from_vectors(vectors),
        seed=seed,
        rows=len(vectors),
        clusters=n_filled,
        projector=projector,
        ensemble=ensemble,
        rule=GroupVoteRule(votes),
        # This preset has no `partial_fit`, so it keeps no sample.
        sample=MinHashSample(np.empty(0, np.uint64), np.empty((0, count), np.float32)),
    )

    if labels is None:
        labels, misfits = model.hashing.assign_all(runner, vectors, model.rule)
    else:
        misfits = -tally_votes(groups, count, votes)[np.arange(len(labels)), labels]
    representatives = select_representatives(labels, misfits, n_filled)
    return ElscFit(model, make_result(params, labels, representatives, suggestion))


def _suggest_paper_count(
    vectors: MultiViewVectors, sample: np.ndarray, params: ClusterParams
) -> ClusterCountSuggestion:
    """Run steps 2 to 5 on a few rows for each k up to √(n/2), and let validity indices vote."""
    max_count = max(min(isqrt(len(vectors) // 2), _MAX_VOTED_CLUSTERS, len(sample) // 2), 2)
    rows = sample[:_VOTE_SAMPLE_SIZE]
    partitions = []
    for count in range(2, max_count + 1):
        projector, buckets = _fit_paper_hash(rows, vectors.widths, count, params.seed)
        projected = projector.project(rows)
        groups = PartitionEnsemble.fit(buckets, projected, count).assign_groups(projected)
        _, labels = _merge_and_select(groups, count, params)
        partitions.append((count, labels))
    return vote_on_cluster_count(projector.standardise(rows), partitions).suggestion


def _fit_paper_hash(
    sample: np.ndarray, widths: tuple[int, ...], count: int, seed: int
) -> tuple[RandomProjector, HashBuckets]:
    """Draw `count` Gaussian directions, and lay out buckets that span the sample on each."""
    rng = np.random.default_rng(seed)
    projector = RandomProjector.fit(sample, widths, gaussian_directions(sum(widths), count, rng))
    return projector, HashBuckets.fit(projector.project(sample), _PAPER_BUCKETS, rng)


def _merge_and_select(
    groups: np.ndarray, count: int, params: ClusterParams
) -> tuple[str, np.ndarray]:
    """Run each consensus function (step 4), and return the best one's name and labels (step 5)."""
    results = {
        function: consensus_labels(groups, count, function, params.seed)
        for function in params.consensus_functions
    }
    best = select_best_consensus(results)
    return best, results[best]


# --- The `auto` preset


class Sample(NamedTuple):
    """A random sample of m items, in random order."""

    # Shape (m,). They identify the items to the `ElscInput` that drew them.
    keys: np.ndarray
    # Shape (m, d).
    values: np.ndarray
    # The vectors whose histograms place the medoids: the whole input, or the sample itself.
    population: MultiViewVectors


class HashedSample(NamedTuple):
    """A sample's keys, its projections of shape (m, 256), and the hashing fitted to it."""

    keys: np.ndarray
    projected: np.ndarray
    hashing: Hashing


class AutoFit(NamedTuple):
    """The clusters that the `auto` preset found, and the parts from which to make a model."""

    clusters: ClusterResult
    sample: HashedSample
    # None if the clusters were not derived from the sample.
    rule: AnchorVoteRule | None


class ElscInput(Protocol):
    """The items that the `auto` preset clusters. They can be sampled, and then read in blocks."""

    @property
    def runner(self) -> Runner:
        """The runner of all tasks."""

    def draw_sample(self) -> Sample:
        """Read a random sample of distinct items."""

    def switch_to_diffused(self, structure: SampleStructure) -> "ElscInput | None":
        """Return an input that reads a store's diffused vectors, if they suit better, or None."""

    def revise_suggestion(
        self, suggestion: ClusterCountSuggestion, sample: HashedSample, cut: SampleCut
    ) -> ClusterCountSuggestion:
        """Return the sample's suggestion, or a better one from the items outside the sample."""

    def fit_beyond_sample(
        self,
        count: int,
        suggestion: ClusterCountSuggestion | None,
        sample: HashedSample,
        cut: SampleCut,
    ) -> AutoFit | None:
        """Fit on more items if `count` is too large for the sample, or else return None."""

    def assign(self, sample: HashedSample, rule: AnchorVoteRule) -> tuple[np.ndarray, np.ndarray]:
        """Read all items, and return each one's cluster and squared distance from its centre."""


def fit_auto_elsc(items: ElscInput, params: ClusterParams) -> AutoFit:
    """Cluster a sample of the items, and then assign each item by its nearest sampled ones.

    This process holds a sample of shape (m, 256), with m at most 65,536, and a few numbers per
    item.
    """
    runner = items.runner
    count = params.clusters
    seed = params.seed

    # Steps 2 and 3: hash, and partition each direction.
    sample = _hash_and_partition(runner, items.draw_sample(), seed)

    # Steps 5 and 4: select the way of merging that suits the sample, and merge the partitions.
    ensemble = sample.hashing.ensemble
    structure = SampleStructure.analyse(runner, ensemble, sample.projected, count, seed)
    diffused_items = items.switch_to_diffused(structure)
    if diffused_items is None:
        cut = structure.choose_cut(runner, ensemble, sample.projected)
    else:
        items = diffused_items
        sample = _hash_and_partition(runner, items.draw_sample(), seed)
        cut = WardCut.from_diffused(runner, sample.hashing.ensemble, sample.projected)

    # Step 1: choose k. It can come last, because the merge gives a hierarchy with every k.
    suggestion = None
    if count is None:
        suggestion = items.revise_suggestion(structure.suggest_count(cut, seed), sample, cut)
        count = suggestion.count
    other_fit = items.fit_beyond_sample(count, suggestion, sample, cut)
    if other_fit is not None:
        return other_fit

    # Cut the sample into k clusters, and assign all items to them.
    sample_labels, _ = cut.cut(count)
    rule = AnchorVoteRule(cut.axes, AnchorIndex.build(cut.points, sample_labels))
    labels, misfits = items.assign(sample, rule)
    representatives = select_representatives(labels, misfits, count)
    return AutoFit(make_result(params, labels, representatives, suggestion), sample, rule)


def _hash_and_partition(runner: Runner, sample: Sample, seed: int) -> HashedSample:
    population = sample.population
    rng = np.random.default_rng(seed)
    projector = fit_auto_projector(sample.values, population.widths, rng)
    projected = projector.project(sample.values)
    buckets = HashBuckets.fit(projected, _AUTO_BUCKETS, rng)
    counted_fraction = _HISTOGRAM_ROWS / len(population)
    ensemble = fit_ensemble(runner, population, projector, buckets, _AUTO_GROUPS, counted_fraction)
    return HashedSample(sample.keys, projected, Hashing(projector, ensemble))


def auto_sample_size(n_rows: int, count: int | None) -> int:
    """Return how many of `n_rows` vectors to sample for `count` clusters."""
    if count is None:
        return TUNING.elsc_sample_size
    usual = min(max(n_rows // 16, 128 * count, _MIN_AUTO_SAMPLE_SIZE), TUNING.elsc_sample_size)
    for_many_clusters = min(2 * MIN_SAMPLES_PER_CLUSTER * count, TUNING.max_elsc_sample_size)
    return max(usual, for_many_clusters)


def fit_auto_projector(
    sample: np.ndarray, widths: tuple[int, ...], rng: np.random.Generator
) -> RandomProjector:
    """Fit the `auto` preset's projection to a sample. `widths` counts each input's columns."""
    directions = orthogonal_directions(sum(widths), _AUTO_DIRECTIONS, rng)
    return RandomProjector.fit(sample, widths, directions)


def fit_auto_ensemble(projected: np.ndarray, rng: np.random.Generator) -> PartitionEnsemble:
    """Fit the `auto` preset's buckets and medoids to a projected sample, in this process."""
    buckets = HashBuckets.fit(projected, _AUTO_BUCKETS, rng)
    return PartitionEnsemble.fit(buckets, projected, _AUTO_GROUPS)


def partial_fit_elsc(runner: Runner, model: ElscModel, vectors: MultiViewVectors) -> ElscModel:
    """Refit a model of the `auto` preset on a sample of its earlier batches and a new one.

    The existing clusters are kept and refined, unless clustering afresh lowers the cost (the
    normalised cut or the squared error) below the cut's `replacement_cost_ratio` times theirs.
    """
    n_rows = model.rows + len(vectors)
    count = model.clusters
    size = auto_sample_size(n_rows, count)
    batch = vectors.sample(runner, size, model.seed)
    batch = replace(batch, rows=model.projector.project(batch.rows))
    sample = MinHashSample.merge([model.sample, batch], size)
    old_labels = _label_sample(model.rule, model.ensemble, sample)

    # The first batch may have covered only a corner of the data, so the buckets are laid out anew.
    ensemble = fit_auto_ensemble(sample.rows, np.random.default_rng(model.seed))
    structure = SampleStructure.analyse(runner, ensemble, sample.rows, count, model.seed)
    cut = structure.choose_cut(runner, ensemble, sample.rows)
    new_labels, new_cost = cut.cut(count)
    old_cost = np.inf
    if len(np.unique(old_labels)) == count:
        old_labels, old_cost = cut.refine(old_labels)

    if new_cost < cut.replacement_cost_ratio * old_cost - 1e-6:
        rule = AnchorVoteRule(cut.axes, AnchorIndex.build(cut.points, new_labels))
        rule = _renumber_like_model(rule, ensemble, model)
    else:
        rule = AnchorVoteRule(cut.axes, AnchorIndex.build(cut.points, old_labels))
    return replace(model, rows=n_rows, ensemble=ensemble, rule=rule, sample=sample)


def _label_sample(
    rule: AnchorVoteRule | GroupVoteRule, ensemble: PartitionEnsemble, sample: MinHashSample
) -> np.ndarray:
    """Return the cluster of each row of a sample that is already projected."""
    return rule.assign(ensemble, cache_sized_batches(sample.rows))[0]


def _renumber_like_model(
    rule: AnchorVoteRule, ensemble: PartitionEnsemble, model: ElscModel
) -> AnchorVoteRule:
    """Renumber a new rule's clusters so that most of the model's items keep their number."""
    before = _label_sample(model.rule, model.ensemble, model.sample)
    after = _label_sample(rule, ensemble, model.sample)
    numbers = match_cluster_numbers(after, before, len(rule.centroids))
    log.warning(
        "the new batch changed the clusters' shapes: %.0f%% of the earlier items keep their number",
        100 * (numbers[after] == before).mean(),
    )
    return rule.renumber(numbers)
