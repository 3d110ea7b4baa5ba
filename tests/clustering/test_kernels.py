from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from scipy.sparse import block_diag, coo_array, csr_array
from scipy.spatial.distance import cdist
from sklearn import metrics
from sklearn.cluster import affinity_propagation

from lcmd_dask.clustering import consensus
from lcmd_dask.clustering.affinity_propagation import SparseSimilarities
from lcmd_dask.clustering.lsh import HashBuckets, cache_sized_batches
from lcmd_dask.clustering.medoids import PartitionEnsemble, column_medoids
from lcmd_dask.clustering.merging import brute_force_neighbours
from lcmd_dask.clustering.model import AnchorIndex
from lcmd_dask.clustering.paris import ParisHierarchy, contract_graph, refine_normalised_cut
from lcmd_dask.clustering.partition import clustering_scores
from lcmd_dask.clustering.points import MinHashSample
from lcmd_dask.clustering.validity import (
    davies_bouldin_index,
    silhouette_index,
    weighted_inter_intra_index,
)

seeds = st.integers(0, 2**32 - 1)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=11).filter(any), st.integers(1, 5))
def test_medoids_cost_what_brute_force_finds(counts, groups):
    places = np.arange(len(counts))

    def cost(medoids):
        return np.abs(places[:, None] - np.array(medoids)).min(axis=1) @ counts

    medoids = column_medoids(np.array([counts]), groups)[0]
    assert cost(medoids) == min(map(cost, combinations(places, min(groups, len(places)))))
    assert (np.diff(medoids) > 0).all()


@given(seeds, st.integers(1, 699))
def test_histograms_of_blocks_add_up(seed, cut):
    rng = np.random.default_rng(seed)
    projected = rng.standard_cauchy((700, 3)).astype(np.float32)
    buckets = HashBuckets.fit(projected, 16, rng)
    whole, first, second = (
        buckets.histograms(cache_sized_batches(rows))
        for rows in (projected, projected[:cut], projected[cut:])
    )
    np.testing.assert_array_equal(whole, first + second)
    plain = np.floor((projected - buckets.origins) / buckets.widths).clip(0, 15).astype(int)
    assert np.abs(whole - [np.bincount(column, minlength=16) for column in plain.T]).sum() <= 2


def test_places_keep_the_order_and_round_to_the_groups():
    rng = np.random.default_rng(0)
    projected = np.sort(rng.standard_normal((500, 4), np.float32), axis=0)
    ensemble = PartitionEnsemble.fit(HashBuckets.fit(projected, 64, rng), projected, 4)
    places = ensemble.soft_groups(projected)
    assert (np.diff(places, axis=0) >= 0).all()
    assert (places.round() == ensemble.assign_groups(projected)).mean() > 0.95


@given(seeds, st.integers(1, 59), st.integers(1, 30))
def test_samples_merge_into_the_sample_of_the_union(seed, cut, size):
    rows = np.random.default_rng(seed).integers(0, 4, (60, 2)).astype(np.float32)
    whole = MinHashSample.from_rows(rows, size, seed)
    merged = MinHashSample.merge(
        [MinHashSample.from_rows(part, size, seed) for part in np.split(rows, [cut])], size
    )
    np.testing.assert_array_equal(merged.rows, whole.rows)
    assert len(np.unique(whole.rows, axis=0)) == min(size, len(np.unique(rows, axis=0)))


def test_neighbours_and_votes_match_a_plain_search():
    rng = np.random.default_rng(0)
    points, queries = rng.random((1200, 3), np.float32), rng.random((500, 3), np.float32)
    distances = brute_force_neighbours(points, 5, range(100, 200))[1]
    np.testing.assert_allclose(distances, np.sort(cdist(points[100:200], points))[:, 1:6], 1e-3)
    labels = (points @ [1, 1, 1]).astype(int)
    anchors, squares = AnchorIndex.build(points, labels), cdist(queries, points, "sqeuclidean")
    voters = squares.argsort()[:, :5]
    plain = [np.bincount(labels[v], 1 / row[v]).argmax() for v, row in zip(voters, squares)]  # noqa: B905
    assert (anchors.predict(queries) == plain).mean() > 0.99
    np.testing.assert_array_equal(anchors.predict(points), labels)


def random_graph(seed, size, density):
    rng = np.random.default_rng(seed)
    weights = np.triu(rng.random((size, size)) * (rng.random((size, size)) < density), 1)
    return csr_array(weights + weights.T + 1e-3 * np.eye(size))


def no_bridge(groups):
    return csr_array((groups.max() + 1,) * 2)


def normalised_cut(graph, labels):
    members = np.eye(labels.max() + 1)[labels]
    between = members.T @ graph.toarray() @ members
    np.testing.assert_allclose(contract_graph(graph, labels).toarray(), between)
    return (1 - between.diagonal() / between.sum(axis=1)).sum()


@given(seeds, st.integers(2, 14))
def test_the_hierarchy_is_that_of_merging_the_best_pair_in_turn(seed, size):
    weights = np.triu(np.exp(20 * np.random.default_rng(seed).random((size, size))), 1)
    weights += weights.T + np.exp(21) * np.eye(size)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lcmd_dask.clustering.paris._TIE_RATIO", 1)
        hierarchy, members = ParisHierarchy.build(csr_array(weights), no_bridge), np.eye(size)
    for count in range(size - 1, 0, -1):
        between = members.T @ weights @ members
        links = np.triu(between / np.outer(*[between.sum(axis=1)] * 2), 1)
        a, b = np.unravel_index(links.argmax(), links.shape)
        members[:, a] += members[:, b]
        members = np.delete(members, b, axis=1)
        assert metrics.rand_score(members.argmax(axis=1), hierarchy.raw_level(count)) == 1


@given(seeds, st.integers(2, 40), st.sampled_from([0.02, 0.1, 0.6]), st.floats(0, 1))
def test_any_graph_is_cut_into_exactly_that_many_parts(seed, size, density, share):
    graph, count = random_graph(seed, size, density), 1 + int(share * (size - 1))
    hierarchy = ParisHierarchy.build(graph, no_bridge)
    labels, cut = hierarchy.cut(count)
    assert sorted(set(labels)) == list(range(count))
    assert cut == pytest.approx(normalised_cut(graph, labels), abs=1e-6)
    assert cut <= normalised_cut(graph, hierarchy.level(count)) + 1e-6


def test_refining_returns_a_stray_node():
    graph = csr_array(block_diag([np.ones((6, 6))] * 2) + 0.01 * np.ones((12, 12)))
    assert refine_normalised_cut(graph, np.repeat([0, 1], [5, 7]))[0].tolist() == [0] * 6 + [1] * 6


def test_a_crumb_joins_the_cluster_it_hangs_on_and_takes_none_itself():
    weights = block_diag([np.ones((40, 40)), np.ones((30, 30)), np.ones((3, 3))]).toarray()
    weights[:40, 40:70] = weights[40:70, :40] = 0.05
    weights[69, 70] = weights[70, 69] = 1e-6
    hierarchy = ParisHierarchy.build(csr_array(weights), no_bridge)
    assert np.bincount(hierarchy.raw_level(2)).min() == 3
    assert hierarchy.cut(2)[0].tolist() == [0] * 40 + [1] * 33


def scattered(count, seed):
    points = np.random.default_rng(seed).normal(size=(count, 2))
    return cdist(points, points, "sqeuclidean")


@pytest.mark.parametrize("seed", range(3))
def test_propagation_finds_exemplars_as_good_as_scikit_learns(seed):
    costs, preference = scattered(80, seed), -3.0
    outcome = SparseSimilarities.from_costs(coo_array(costs), 0).propagate(preference)
    theirs = affinity_propagation(-costs, preference=preference, damping=0.8, random_state=0)[0]
    ours, theirs = (
        costs[:, chosen].min(axis=1).sum() - preference * len(chosen)
        for chosen in (np.unique(outcome.exemplars), theirs)
    )
    assert outcome.converged and ours == pytest.approx(theirs, rel=0.03)


@given(seeds, st.integers(1, 30))
def test_the_search_gives_exactly_that_many_exemplars(seed, count):
    costs = scattered(30, seed)
    exemplars = (
        SparseSimilarities.from_costs(coo_array(costs), 0).search_preference(count).exemplars
    )
    chosen = np.unique(exemplars)
    assert len(chosen) == count
    np.testing.assert_allclose(costs[range(30), exemplars], costs[:, chosen].min(axis=1), atol=2e-3)


@pytest.mark.parametrize("name", ["cspa", "hgpa", "mcla"])
def test_each_consensus_recovers_a_partition_from_renumbered_copies(name):
    rng = np.random.default_rng(0)
    truth = rng.permutation(120) % 4
    groups = np.column_stack([rng.permutation(4)[truth] for _ in range(6)])
    # HGPA counts a group as cut for one stray member, so noise leaves it nothing to go by.
    if name != "hgpa":
        groups[np.arange(120), rng.integers(0, 6, 120)] = rng.integers(0, 4, 120)
    assert metrics.rand_score(truth, consensus.consensus_labels(groups, 4, name, 0)) == 1


def test_the_result_that_agrees_most_with_the_others_is_kept():
    items = np.arange(60)
    results = {"left": items // 25, "middle": items // 20, "right": (items + 10) // 25}
    assert consensus.select_best_consensus(results) == "middle"


@given(seeds, st.integers(2, 8))
def test_the_indices_match_their_definitions(seed, count):
    rng = np.random.default_rng(seed)
    points, labels = rng.normal(size=(24, 3)), rng.permutation(24) % count
    distances, sizes = cdist(points, points).astype(np.float32), np.bincount(labels)
    expected = metrics.silhouette_score(points, labels)
    assert silhouette_index(distances, labels, sizes) == pytest.approx(expected, abs=1e-5)
    expected = metrics.davies_bouldin_score(points, labels)
    assert davies_bouldin_index(points, labels, sizes) == pytest.approx(expected)
    alike, clusters = np.exp(-distances), range(count)
    pairs = np.where(np.eye(24), np.nan, alike)
    mean = [[np.nanmean(pairs[labels == i][:, labels == j]) for j in clusters] for i in clusters]
    inter = sum(
        sizes[i] / (24 - sizes[i]) * sizes[j] * mean[i][j]
        for i in clusters
        for j in clusters
        if i != j
    )
    expected = (1 - 2 * count / 24) * (1 - inter / (sizes @ np.diag(mean)))
    assert weighted_inter_intra_index(alike, labels, sizes) == pytest.approx(expected, abs=1e-5)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 6)), min_size=2, max_size=40))
def test_scores_match_scikit_learns(pairs):
    classes, clusters = np.array(pairs).T
    table = metrics.cluster.contingency_matrix(classes, clusters)
    (_, joined), (split, agreed) = metrics.pair_confusion_matrix(classes, clusters)
    expected = {
        "nmi": metrics.normalized_mutual_info_score(classes, clusters),
        "ari": metrics.adjusted_rand_score(classes, clusters),
        "f_score": 2 * agreed / (2 * agreed + joined + split) if agreed + joined + split else 1,
        "accuracy": table[linear_sum_assignment(table, maximize=True)].sum() / len(pairs),
    }
    assert clustering_scores(classes, clusters) == pytest.approx(expected, abs=1e-9)
