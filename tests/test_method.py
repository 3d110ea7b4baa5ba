"""The engine against the dense references, and the modes against each other."""

import numpy as np
import pytest
from reference_auto import auto_scores
from reference_paper import paper_scores
from samples import assert_same_lists, assert_well_formed, blobs, dense_scores, overlap, sheet
from scipy.spatial.distance import cdist

from lcmd_dask import plan

A, B = blobs(300, 8, spread=2)[0], blobs(300, 5, seed=1, spread=2)[0]
OTHERS = ~np.eye(300, dtype=bool)


def assert_close(ours, theirs, share):
    """Scores agree to a share of each row's best."""
    ours, theirs = ours * OTHERS, theirs * OTHERS
    assert (np.abs(ours - theirs).max(axis=1) <= share * theirs.max(axis=1)).all()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weights": [3, 1], "reverse": True, "neighbours": 9},
        {"steps": 3, "alpha": 0.5, "initial_neighbours": 20, "rank_threshold": 1},
    ],
)
def test_exact_paper_matches_the_reference(build, options):
    lopsided = cdist(B, B) * np.random.default_rng(0).uniform(1, 1.1, (300, 300))
    index = build({"a": A, "b": lopsided}, metric={"b": "precomputed"}, preset="paper", **options)
    expected = paper_scores([cdist(A, A), lopsided], **options)
    assert_close(index.matrix("diffused").compute(), expected, 1e-3)
    items, scores = index.ranks()
    np.testing.assert_allclose(scores, -np.sort(-expected * OTHERS)[:, :100], rtol=1e-3)
    np.testing.assert_allclose(scores, np.take_along_axis(expected, items, axis=1), rtol=1e-3)


def test_exact_auto_matches_the_reference(build):
    index = build([A, B], weights=[2, 1])
    joint = sum(w / 3 * cdist(x, x) / cdist(x, x).mean() for w, x in [(2, A), (1, B)])
    np.testing.assert_allclose(index.matrix("distance").compute(), joint, rtol=1e-4)
    np.testing.assert_allclose(index.matrix("affinity").sum(axis=1).compute(), 1, rtol=1e-4)
    assert_close(index.matrix().compute(), auto_scores(joint), 5e-3)


@pytest.mark.parametrize("preset", ["auto", "paper"])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("second", [B, cdist(B, B)], ids=["vectors", "matrix"])
def test_candidates_mode_with_nothing_cut_equals_exact_mode(build, preset, reverse, second):
    options = {"preset": preset, "reverse": reverse, "top": 299, "initial_neighbours": 24}
    exact = build([A, second], mode="exact", **options)
    whole = build([A, second], mode="candidates", candidates=300, **options)
    assert_close(dense_scores(whole), dense_scores(exact), 1e-3)
    assert overlap(whole.ranks()[0][:, :50], exact.ranks()[0][:, :50]) > 0.999


@pytest.mark.parametrize("metric", ["cosine", "cityblock", "correlation", "chi2"])
def test_each_metric_gives_its_own_distances(build, metric):
    vectors = np.abs(A[:40])
    plain = {"chi2": lambda x, y: ((x - y) ** 2 / (x + y)).sum()}.get(metric, metric)
    ours, expected = (
        build(vectors, metric=metric).matrix("distance").compute(),
        cdist(vectors, vectors, plain),
    )
    np.testing.assert_allclose(ours / ours.max(), expected / expected.max(), atol=1e-5)


def test_a_similarity_matrix_is_its_largest_entry_minus_the_distance(build):
    similarity = build(7 - cdist(A, A), metric="similarity")
    assert_close(dense_scores(similarity), dense_scores(build(cdist(A, A))), 1e-3)


@pytest.fixture(scope="module")
def large():
    return sheet(6000)


def test_cut_candidates_stay_close_to_the_whole_graph(build, large):
    cut, whole = build(large), build(large, candidates=6000)
    info = cut.info()
    assert info["plan"]["mode"] == "candidates" and info["search"]["probes"] < 6000 / 128
    assert info["search"]["recall"] > 0.95
    assert_well_formed(cut, 100)
    assert overlap(cut.ranks()[0], whole.ranks()[0]) > 0.95


def test_the_reported_recall_is_the_true_one(build, monkeypatch):
    monkeypatch.setattr("lcmd_dask.stages.neighbours.MOST_PROBES", 16)
    noise = np.random.default_rng(0).normal(size=(6000, 30))
    index = build(noise)
    order = index._contents["input_rows"].read()
    found = order[index._contents["neighbour_rows"].read(range(6000))[::10, :100]]
    true = np.argsort(cdist(noise[order[::10]], noise), axis=1)[:, 1:101]
    assert index.info()["search"]["recall"] == pytest.approx(overlap(true, found), abs=0.02)
    assert overlap(true, found) < 0.9


def test_a_matrix_is_regrouped_so_that_queries_can_share_candidates(build, large):
    matrix = cdist(large[:2000], large[:2000])
    whole = build(matrix, mode="exact").ranks()[0][:, :50]
    regrouped, in_cells = (
        build(each, candidates=800).ranks()[0][:, :50] for each in (matrix, large[:2000])
    )
    assert overlap(regrouped, whole) > overlap(in_cells, whole) - 0.03 > 0.8


def test_copies_do_not_make_one_huge_cell(build, large):
    vectors = large.copy()
    vectors[::3] = large[0]
    index = build(vectors)
    assert index._contents["cell_sizes"].read().max() < 300
    assert index.info()["search"]["recall"] > 0.95


@pytest.mark.parametrize("length", [5, 30, 130])
def test_neighbour_lists_stand_in_for_the_vectors(build, large, length):
    distances = cdist(large[:1000], large[:1000])
    items = np.argsort(distances, axis=1)[:, : length + 1]
    index = build([items, np.take_along_axis(distances, items, axis=1)], metric="neighbours")
    assert_well_formed(index, 100)
    expected = build(large[:1000], mode="candidates").ranks()[0]
    assert (
        overlap(index.ranks()[0][:, :30], expected[:, :30]) > {5: 0.6, 30: 0.9, 130: 0.99}[length]
    )


def test_lists_that_lead_nowhere_are_padded_at_score_zero(build):
    pairs = np.column_stack([np.arange(300) ^ 1, np.full(300, -1)])
    pairs[:2] = -1
    index = build(pairs, metric="neighbours")
    assert_well_formed(index, 100)
    items, scores = index.ranks()
    assert (items[2:, 0] == pairs[2:, 0]).all()
    assert np.median(scores[2:, 1:]) < 1e-3 * scores[2:, 0].min()


@pytest.mark.parametrize("preset", ["auto", "paper"])
def test_the_memory_for_halos_does_not_change_the_result(build, large, monkeypatch, preset):
    options = {"preset": preset, "candidates": 300, "initial_neighbours": 12, "reverse": True}
    roomy = build(large[:2100], **options)
    monkeypatch.setattr(plan, "_LARGEST_HALO", 20_000)
    assert_same_lists(build(large[:2100], **options), roomy)


def test_ties_follow_the_distance_and_not_the_row_order(build):
    # Far-apart groups: no walk leaves its own, so all other items score zero.
    groups = np.repeat([0.0, 3000, 1000], 40)[:, None] + np.random.default_rng(0).random((120, 3))
    items, scores = build(groups, top=119).ranks()
    assert not scores[0, 39:].any()
    assert (np.diff(cdist(groups[:1], groups)[0, items[0, 39:]]) > -1e-3).all()
