"""`rerank` with several views, with settings, and from distance matrices."""

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

from lcmd_dask import LcmdError, evaluate_queries, rerank, rerank_distances
from tests.support.samples import blobs

X, LABELS = blobs(300, spread=1.8)
Q, G = X[240:], X[:240]
A, B = X[:, :4], X[:, 4:]
QUERY_VIEWS, GALLERY_VIEWS = [A[240:], B[240:]], [A[:240], B[:240]]
Q_G, Q_Q, G_G = cdist(Q, G), cdist(Q, Q), cdist(G, G)
MATRICES = {"metric": "precomputed", "within": (Q_Q, G_G)}


def mean_ap(distances, n_gallery=240):
    labels = LABELS[n_gallery:], LABELS[:n_gallery]
    return evaluate_queries(distances, labels=labels)["figures"][f"mAP@{n_gallery}"]


def assert_lists_begin_as_stored(rows, index):
    for ours, stored in zip(rows, index.ranks()[0][240:], strict=True):
        assert list(ours[: (stored < 240).sum()]) == list(stored[stored < 240])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"preset": "paper", "alpha": 0.4},
        {"weights": [3, 1], "neighbours": 7, "steps": 2, "reverse": True},
        {"preset": "paper", "mode": "candidates", "seed": 3},
    ],
    ids=str,
)
def test_views_and_settings_mean_what_they_do_for_index(build, settings):
    rows = rerank(QUERY_VIEWS, GALLERY_VIEWS, **settings)[1]
    assert_lists_begin_as_stored(rows, build([A, B], metric="cosine", **settings))
    distances = rerank_distances(QUERY_VIEWS, GALLERY_VIEWS, **settings)
    np.testing.assert_array_equal(distances.argsort()[:, :100], rows)
    assert mean_ap(distances) > mean_ap(cdist(A[240:], A[:240], "cosine"))


def test_named_views_take_their_own_metrics_and_weights(build):
    options = {"metric": {"b": "cityblock"}, "weights": {"a": 2}}
    rows = rerank({"a": A[240:], "b": B[240:]}, {"b": B[:240], "a": A[:240]}, **options)[1]
    options["metric"]["a"] = "cosine"
    assert_lists_begin_as_stored(rows, build({"a": A, "b": B}, **options))


def test_lists_of_rows_are_one_array():
    wanted = rerank(Q, G)[1]
    for convert in (np.ndarray.tolist, list, lambda rows: list(rows[:, None]), lambda rows: [rows]):
        np.testing.assert_array_equal(rerank(convert(Q), convert(G))[1], wanted)
    one_query = [view[:1] for view in QUERY_VIEWS]
    assert rerank(one_query, GALLERY_VIEWS)[1].shape == (1, 100)


@pytest.mark.parametrize("preset", ["auto", "paper"])
@pytest.mark.parametrize("mode", ["exact", "candidates"])
def test_three_matrices_are_ranked_as_their_whole(build, preset, mode):
    settings = {"preset": preset, "mode": mode}
    rows = rerank(Q_G, **MATRICES, **settings)[1]
    assert_lists_begin_as_stored(rows, build(cdist(X, X), metric="precomputed", **settings))
    distances = rerank_distances(Q_G, **MATRICES, **settings)
    assert distances.shape == Q_G.shape and distances.dtype == "f4"
    np.testing.assert_array_equal(distances.argsort()[:, :100], rows)
    assert mean_ap(distances) > mean_ap(Q_G)


def test_the_published_order_covers_the_whole_gallery(build):
    diffused = np.asarray(build(X, preset="paper").matrix("diffused"))[240:, :240]
    order = rerank_distances(Q, G, "euclidean", preset="paper").argsort()
    assert (np.diff(np.take_along_axis(diffused, order, axis=1)) <= 0).all()


def test_a_small_gallery_is_found_among_many_queries():
    vectors = blobs(900, spread=1.8)[0]
    queries, gallery = vectors[40:], vectors[:40]
    options = {
        "metric": "precomputed",
        "within": (cdist(queries, queries), cdist(gallery, gallery)),
    }
    exact, approximate = (
        rerank(cdist(queries, gallery), top=10, mode=mode, **options)[1]
        for mode in ("exact", "candidates")
    )
    assert (exact == approximate).mean() > 0.97


def test_matrices_may_be_similarities_frames_or_several():
    wanted = rerank(Q_G, top=5, **MATRICES)[1]
    frames = [pd.DataFrame(matrix) for matrix in (Q_G, Q_Q, G_G)]
    for rows in (
        rerank(-Q_G, metric="similarity", top=5, within=(-Q_Q, -G_G))[1],
        rerank(frames[0], metric="precomputed", top=5, within=frames[1:])[1],
        rerank([Q_G] * 2, metric="precomputed", top=5, within=([Q_Q] * 2, [G_G] * 2))[1],
    ):
        assert (rows == wanted).mean() > 0.98
    lone = rerank_distances(Q_G[:1], metric="precomputed", within=([[-1e-9]], G_G))
    assert lone.shape == (1, 240)


@pytest.mark.parametrize("settings", [{}, {"preset": "paper"}, {"mode": "candidates"}], ids=str)
def test_a_square_matrix_ranks_its_items_against_each_other(build, settings):
    inputs = {"a": cdist(A, A), "b": B}
    metric = {"a": "precomputed", "b": "euclidean"}
    order = rerank_distances(inputs, metric=metric, **settings).argsort()
    np.testing.assert_array_equal(order[:, 0], np.arange(300))
    stored = build(inputs, metric=metric, **settings).ranks()[0]
    np.testing.assert_array_equal(order[:, 1:101], stored)


@pytest.mark.parametrize("function", [rerank, rerank_distances])
@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((QUERY_VIEWS, G), {}, "views is 2 in queries, and 1 in gallery"),
        (({"a": Q}, {"b": G}), {}, "with the same names"),
        (([Q, Q[:9]], [G, G]), {}, r"queries\[1\] has 9 queries and a gallery of 240"),
        (([Q, Q], GALLERY_VIEWS), {}, r"queries\[0\]: has 8 dimensions, and gallery\[0\] 4"),
        (([], G), {}, "queries: has no rows"),
        ((["a.npy", "b.npy"],), {}, "files are for `index`"),
        ((QUERY_VIEWS, GALLERY_VIEWS), {"weights": [1]}, "1 weights were given for 2"),
        ((QUERY_VIEWS, GALLERY_VIEWS), {"weights": [0, 0]}, "every measure has weight 0"),
        ((Q, G), {"metric": {"a": "chi2"}}, "no measure is called 'a'"),
        ((Q, G), {"alpha": -1}, "`alpha=-1`"),
        ((Q, G), {"k1": 20}, "`k1` is not a setting"),
        ((Q_G,), {"metric": "precomputed"}, "60 × 240 matrix .* give `within="),
        ((Q_G[:, :60],), {"metric": "precomputed"}, "60 × 60 matrix .* give `within="),
        ((Q_G,), {"within": (Q_Q, G_G)}, "`within` is for matrices"),
        ((Q_G, G), MATRICES, "leave out `gallery`"),
        ((Q_G,), MATRICES | {"within": G_G}, "not a pair"),
        ((Q_G,), MATRICES | {"within": (G_G, Q_Q)}, r"within\[0\]: is 240 × 240, and must be 60"),
        ((Q_G,), MATRICES | {"within": (Q_Q, G_G * np.nan)}, r"within\[1\]: row 0 has a NaN"),
        ((-Q_G,), MATRICES, "queries: row 0 has a negative distance"),
    ],
)
def test_bad_arguments_are_refused(function, arguments, options, message):
    with pytest.raises(LcmdError, match=message):
        function(*arguments, **options)
