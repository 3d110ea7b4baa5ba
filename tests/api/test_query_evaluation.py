"""Scores equal those of the protocols of Market-1501 and of revisited Oxford and Paris."""

import json

import numpy as np
import pandas as pd
import pytest
import scipy.io
from hypothesis import given
from hypothesis import strategies as st

from lcmd_dask import LcmdError, evaluate_queries
from tests.support.samples import blobs

SIZE = 30


def ranks_of_hits(ranked, relevant, ignored):
    kept = [item for item in ranked if item not in ignored]
    return [rank for rank, item in enumerate(kept, 1) if item in relevant]


def trapezoid_ap(ranks):
    pairs = [((n - 1) / (r - 1) if r > 1 else 1, n / r) for n, r in enumerate(ranks, 1)]
    return np.mean(pairs)


def market_scores(lists, labels, cameras, gallery_labels, gallery_cameras):
    """mAP, its trapezoid form, and CMC at 1 and 5, one query at a time."""
    scores = []
    for ranked, label, camera in zip(lists, labels, cameras, strict=True):
        same = gallery_labels == label
        junk = (gallery_labels == -1) | (same & (gallery_cameras == camera))
        ranks = ranks_of_hits(ranked, np.flatnonzero(same), np.flatnonzero(junk))
        if ranks:
            precisions = np.arange(1, len(ranks) + 1) / ranks
            scores.append([precisions.mean(), trapezoid_ap(ranks), ranks[0] <= 1, ranks[0] <= 5])
    return 100 * np.mean(scores, axis=0)


def market_figures(figures, top):
    return [figures[name] for name in (f"mAP@{top}", f"trapezoid mAP@{top}", "CMC@1", "CMC@5")]


@given(st.integers(0, 1000))
def test_market(seed):
    rng = np.random.default_rng(seed)
    distances = rng.random((8, SIZE))
    labels = rng.integers(1, 6, 8), rng.integers(-1, 5, SIZE)
    cameras = rng.integers(0, 3, 8), rng.integers(0, 3, SIZE)
    expected = market_scores(distances.argsort(), labels[0], cameras[0], labels[1], cameras[1])
    for results, metric in [
        (distances, None),
        (distances.argsort(), None),
        (-distances, "similarity"),
    ]:
        found = evaluate_queries(results, labels=labels, cameras=cameras, metric=metric)
        np.testing.assert_allclose(market_figures(found["figures"], SIZE), expected)


def test_a_store_ignores_junk_too(build):
    vectors, labels = blobs(SIZE, classes=3, spread=3)
    labels[::4], cameras, index = -1, np.arange(SIZE) % 2, build(vectors)
    expected = market_scores(index.ranks()[0], labels, cameras, labels, cameras)
    found = index.evaluate(labels, cameras=cameras)["reranked"]
    np.testing.assert_allclose(market_figures(found, SIZE - 1), expected)


def test_whole_distances_are_told_from_lists_or_refused():
    distances = np.random.default_rng(0).integers(0, 9, (4, SIZE))
    labels, truth = (range(4), np.arange(SIZE) % 4), [[0], [1], [2], [3]]
    assert evaluate_queries(distances, labels=labels) == evaluate_queries(
        distances * 1.0, labels=labels
    )
    with pytest.raises(LcmdError, match="`metric='precomputed'`"):
        evaluate_queries(distances, truth)
    expected = evaluate_queries(distances * 1.0, truth)
    assert evaluate_queries(distances, truth, metric="precomputed") == expected


def test_revisited_oxford(tmp_path, lcmd):
    rng = np.random.default_rng(0)
    lists = np.array([rng.permutation(SIZE) for _ in range(5)])
    graded = [
        np.split(rng.permutation(ranked[:12])[:8], [2, 2 + n]) for n, ranked in enumerate(lists)
    ]
    gnd = np.zeros((1, 5), [(name, object) for name in ("easy", "hard", "junk", "bbx")])
    for number, (easy, hard, junk) in enumerate(graded):
        gnd[0, number] = easy + 1.0, hard + 1.0, junk + 1.0, rng.random(4)
    images, queries = [f"all_souls_{n:06d}" for n in range(SIZE)], [f"q_{n}" for n in range(5)]
    names = {"imlist": np.array(images, object), "qimlist": np.array(queries, object)}
    scipy.io.savemat(tmp_path / "gnd.mat", {"gnd": gnd, **names})
    rows = [
        (f"{query}.jpg", rank, f"jpg/{images[item]}.jpg")
        for query, ranked in zip(queries, lists, strict=True)
        for rank, item in enumerate(ranked, 1)
    ]
    pd.DataFrame(rows, columns=["query", "rank", "item"]).to_csv(tmp_path / "results.csv")
    command = "evaluate", tmp_path / "results.csv", "--truth", tmp_path / "gnd.mat"
    as_lists = [dict(zip(("easy", "hard", "junk"), own, strict=True)) for own in graded]
    protocols = {"easy": [0], "medium": [0, 1], "hard": [1]}
    for found in (
        evaluate_queries(lists, tmp_path / "gnd.mat"),
        evaluate_queries(lists, as_lists),
        json.loads(lcmd(*command, "--json")[1]),
    ):
        assert found["figures"] == found["protocols"]["medium"]["figures"]
        for name, grades in protocols.items():
            scores = []
            for ranked, own in zip(lists, graded, strict=True):
                relevant = {item for grade in grades for item in own[grade]}
                ranks = ranks_of_hits(ranked, relevant, set(np.concatenate(own)) - relevant)
                if ranks:
                    cuts = [min(k, ranks[-1]) for k in (1, 5, 10)]
                    precisions = [sum(rank <= cut for rank in ranks) / cut for cut in cuts]
                    scores.append([trapezoid_ap(ranks), *precisions])
            figures = found["protocols"][name]["figures"]
            ours = [figures[key] for key in (f"trapezoid mAP@{SIZE}", "mP@1", "mP@5", "mP@10")]
            np.testing.assert_allclose(ours, 100 * np.mean(scores, axis=0))
    assert lcmd(*command)[1].splitlines()[1].split() == ["figure", "easy", "medium", "hard"]


def test_ground_truth_that_marks_every_pair():
    rng = np.random.default_rng(0)
    distances, marks = rng.random((4, SIZE)), rng.random((4, SIZE)) < 0.3
    expected = evaluate_queries(distances, [np.flatnonzero(row) for row in marks])
    queries, items = np.indices(marks.shape).reshape(2, -1)
    table = pd.DataFrame({"query-id": queries, "corpus-id": items, "score": marks.ravel() * 1})
    for truth in (marks, marks * 1, table):
        assert evaluate_queries(distances, truth) == expected
    with pytest.raises(LcmdError, match="'match' could say which items are relevant"):
        evaluate_queries(distances, table.rename(columns={"score": "match"}))


def test_rows_that_count_from_one_are_not_taken_for_distances():
    with pytest.raises(LcmdError, match="could be distances or lists"):
        evaluate_queries(np.array([[3, 1, 2]]), labels=(["a"], ["a", "b", "a"]))


def test_scores_that_rise_along_the_lists_keep_their_order():
    results = pd.DataFrame({"query": "q", "item": [*"abc"], "score": [0.1, 0.5, 0.9]})
    assert evaluate_queries(results, {"q": ["a"]})["figures"]["MRR@3"] == 100
    assert evaluate_queries(results.iloc[[1, 2, 0]], {"q": ["c"]})["figures"]["MRR@3"] == 100
