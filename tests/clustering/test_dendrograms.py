import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.cluster.hierarchy import cut_tree, linkage
from sklearn.metrics import adjusted_rand_score

from lcmd_dask.clustering.merging import (
    TransitionMatrix,
    brute_force_neighbours,
    centred_unit_vectors,
)
from lcmd_dask.clustering.partition import select_representatives
from lcmd_dask.clustering.regions import most_linked_groups, order_groups_by_region
from lcmd_dask.clustering.validity import ClusterCountSuggestion, hubert_gammas
from lcmd_dask.clustering.ward import apply_merges, leaf_order, ward_linkage
from lcmd_dask.kernels.sparse_rows import weighted_sums

seeds, counts = st.integers(0, 2**32 - 1), st.integers(2, 40)


def random_points(seed, count, width=5):
    return np.random.default_rng(seed).normal(size=(count, width)).astype(np.float32)


def level(merges, count):
    return apply_merges(len(merges) + 1, merges[: len(merges) + 1 - count])[1]


@given(seeds, counts)
def test_ward_merges_as_scipy_does_on_repeated_points(seed, count):
    points, sizes = random_points(seed, count), np.random.default_rng(seed).integers(1, 4, count)
    merges, costs = ward_linkage(points, sizes)
    tree = linkage(points.repeat(sizes, axis=0), "ward")
    np.testing.assert_allclose(costs, tree[1 - count :, 2] ** 2 / 2, rtol=1e-3, atol=1e-4)
    half = count // 2
    if count == 2 or costs[-half] > 1.001 * costs[-half - 1] or half == 1:
        theirs = cut_tree(tree, half)[:, 0]
        assert adjusted_rand_score(level(merges, half).repeat(sizes), theirs) == 1


@given(seeds, counts)
def test_ward_stopped_early_makes_some_of_the_same_merges(seed, count):
    points = random_points(seed, count)
    whole, early = ({*map(tuple, ward_linkage(points, None, left)[0])} for left in (1, count // 2))
    assert early <= whole and count - len(early) <= count // 2


@given(seeds, counts, st.sampled_from([3, 64, 100, 192]))
def test_weighted_sums_of_any_width(seed, count, width):
    points, shares = random_points(seed, count, width), random_points(seed + 1, 7)
    slots = np.random.default_rng(seed).integers(0, count, shares.shape, np.int32)
    expected = np.einsum("ie,iew->iw", shares, points[slots])
    np.testing.assert_allclose(weighted_sums(slots, shares, points), expected, atol=1e-5)


def test_ward_merges_copies_first_and_at_no_cost():
    merges, costs = ward_linkage(np.tile(random_points(0, 3), (2000, 1)))
    assert not costs[:-2].any() and costs[-2:].all()
    assert adjusted_rand_score(level(merges, 3), np.arange(6000) % 3) == 1
    assert ward_linkage(random_points(0, 1))[0].shape == (0, 2)


@given(seeds, counts)
def test_every_group_is_a_run_of_the_leaves(seed, count):
    merges = ward_linkage(random_points(seed, count).round())[0]
    order, joins = leaf_order(merges)
    assert sorted(order) == [*range(count)]
    for groups in range(1, count + 1):
        labels = level(merges, groups)[order]
        assert len(set(labels)) == groups
        np.testing.assert_array_equal(np.diff(labels) == 0, joins < count - groups)


@given(seeds, counts)
def test_gamma_is_the_cosine_between_similarities_and_memberships(seed, count):
    units = centred_unit_vectors(random_points(seed, count))
    merges, pairs = ward_linkage(units)[0], ~np.eye(count, dtype=bool)
    cosines, expected = (units @ units.T)[pairs].clip(0).astype(float), []
    for labels in (level(merges, groups) for groups in range(1, count)):
        same = (labels[:, None] == labels)[pairs]
        powers = (cosines**power for power in (2, 4, 8))
        expected.append([w @ same / np.sqrt(w @ w * same.sum() + 1e-300) for w in powers])
    np.testing.assert_allclose(hubert_gammas(units, merges)[0], expected, atol=1e-4)


@given(seeds, counts)
def test_diffusion_and_smoothing_are_powers_of_the_transitions(seed, count):
    points, width = random_points(seed, count), min(count - 1, 6)
    graph = TransitionMatrix.from_neighbours(
        *brute_force_neighbours(points, width, range(count)), 0.6
    )
    np.put_along_axis(step := np.zeros((count, count)), graph.targets, graph.probabilities, axis=1)
    np.testing.assert_allclose(step.sum(axis=1), 1, atol=1e-5)
    visits = np.mean([np.linalg.matrix_power(step, power) for power in range(4)], axis=0)
    np.testing.assert_allclose(graph.diffuse(points, 3), visits @ points, atol=1e-5)
    lazy = np.linalg.matrix_power((step + np.eye(count)) / 2, 3)
    np.testing.assert_allclose(graph.smooth(points, 3), lazy @ points, atol=1e-5)


@pytest.mark.parametrize(
    ("peaks", "confidence", "coarser", "finer"),
    [({40: 1, 8: 0.6, 300: 0.5}, 1, 8, 300), ({40: 1, 10: 1 - 0.05 * np.log(4)}, 0.5, 10, 80)],
)
def test_a_rival_level_lowers_the_confidence(peaks, confidence, coarser, finer):
    levels = np.arange(2, 1000)
    scores = np.array([peaks.get(count, 0) for count in levels], float)
    assert ClusterCountSuggestion.from_scores(40, levels, scores, {}) == ClusterCountSuggestion(
        40, confidence, coarser, finer, {}
    )


def test_the_first_of_the_best_members_represents_a_cluster():
    labels, misfits = np.array([2, 0, 2, 0, 2]), np.array([3.0, 1, 2, 1, 2])
    assert select_representatives(labels, misfits, 4).tolist() == [1, -1, 2, -1]


@given(seeds, counts)
def test_a_group_is_put_with_the_one_that_it_lists_most(seed, count):
    rng = np.random.default_rng(seed)
    heads = rng.integers(-1, count, (count, 3), np.int32)
    groups = np.unique(rng.integers(count, size=count), return_inverse=True)[1].astype(np.int32)
    links, own = np.zeros((groups.max() + 1,) * 2), np.arange(groups.max() + 1)
    for (node, rank), head in np.ndenumerate(heads):
        links[groups[node], groups[head]] += (head >= 0) / (rank + 1)
    links = links / np.sqrt(np.bincount(groups)) * (own[:, None] != own)
    best = most_linked_groups(heads, groups, np.argsort(groups, kind="stable"))
    np.testing.assert_allclose(links[own, best], links.max(axis=1))
    assert sorted(order_groups_by_region(best, 0.3)) == own.tolist()


def test_groups_that_point_to_each_other_share_a_run():
    assert order_groups_by_region(np.array([3, 4, 3, 0, 1]), 0).tolist() == [0, 2, 3, 1, 4]
