import numpy as np
import pytest
from scipy.spatial.distance import cdist

from tests.support.internals import snapshot_of
from tests.support.samples import (
    assert_close,
    assert_well_formed,
    blobs,
    dense_scores,
    overlap,
)

A = blobs(300, 8, spread=2)[0]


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


@pytest.mark.slow
def test_the_reported_recall_is_the_true_one(build, tune):
    tune(max_probes=16)
    noise = np.random.default_rng(0).normal(size=(6000, 30))
    index = build(noise)
    order = snapshot_of(index)["input_rows"].read()
    found = order[snapshot_of(index)["neighbour_rows"].read(range(6000))[::10, :100]]
    true = np.argsort(cdist(noise[order[::10]], noise), axis=1)[:, 1:101]
    assert index.info()["search"]["recall"] == pytest.approx(overlap(true, found), abs=0.02)
    assert overlap(true, found) < 0.9


@pytest.mark.slow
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
    assert snapshot_of(index)["cell_sizes"].read().max() < 300
    assert index.info()["search"]["recall"] > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("length", [5, 30, 130])
def test_neighbour_lists_stand_in_for_the_vectors(build, large, length):
    distances = cdist(large[:1000], large[:1000])
    items = np.argsort(distances, axis=1)[:, : length + 1]
    index = build([items, np.take_along_axis(distances, items, axis=1)], metric="neighbours")
    assert_well_formed(index, 100)
    expected = build(distances, mode="candidates").ranks()[0]
    assert (
        overlap(index.ranks()[0][:, :30], expected[:, :30]) > {5: 0.6, 30: 0.9, 130: 0.99}[length]
    )


def test_lists_that_lead_nowhere_are_padded_at_score_zero(build):
    pairs = np.column_stack([np.arange(300) ^ 1, np.full(300, -1)])
    pairs[:2] = -1
    index = build(pairs, metric="neighbours", first_row=0)
    assert_well_formed(index, 100)
    items, scores = index.ranks()
    assert (items[2:, 0] == pairs[2:, 0]).all()
    assert np.median(scores[2:, 1:]) < 1e-3 * scores[2:, 0].min()
