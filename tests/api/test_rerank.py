"""`rerank`, and scoring its results."""

import json
import tempfile

import numpy as np
import pytest
from distributed import Client

import lcmd_dask
from lcmd_dask import LcmdError, evaluate_queries, rerank, rerank_distances
from tests.support.samples import blobs

X, LABELS = blobs(500, spread=1.8)
QUERIES, GALLERY = X[400:], X[:400]
BOTH = LABELS[400:], LABELS[:400]
CAMERAS = np.random.default_rng(0).integers(0, 3, 500)


def test_without_a_gallery_the_lists_are_a_stores(build):
    scores, rows = rerank(X, top=30)
    items, stored = build(X, metric="cosine", top=30).ranks()
    np.testing.assert_array_equal(rows, items)
    np.testing.assert_array_equal(scores, stored)
    assert rerank(X[:3])[1].shape == (3, 2)


def test_the_queries_are_in_the_graph_and_not_in_the_lists(build):
    scores, rows = rerank(QUERIES, GALLERY, "euclidean", 100)
    assert rows.shape == scores.shape == (100, 100) and (scores.dtype, rows.dtype) == ("f4", "i8")
    assert all(len(set(row)) == 100 for row in rows) and rows.max() < 400
    for ours, stored in zip(rows, build(X).ranks()[0][400:], strict=True):
        assert list(ours[: (stored < 400).sum()]) == list(stored[stored < 400])
    assert sorted(rerank(X[:400], X[400:403], top=10**9)[1][0]) == [0, 1, 2]


@pytest.mark.parametrize("gallery", [GALLERY, None], ids=["gallery", "alone"])
def test_the_matrix_begins_with_the_lists_and_beats_the_input(gallery):
    queries, labels = (X, (LABELS, LABELS)) if gallery is None else (QUERIES, BOTH)
    distances, alone = rerank_distances(queries, gallery), int(gallery is None)
    assert distances.shape == (len(queries), len(labels[1])) and distances.dtype == "f4"
    np.testing.assert_array_equal(
        distances.argsort()[:, alone:][:, :100], rerank(queries, gallery)[1]
    )
    cosine = -(queries @ (X / np.linalg.norm(X, axis=1, keepdims=True))[: len(labels[1])].T)
    ours, theirs = (
        evaluate_queries(each, labels=labels)["figures"] for each in (distances, cosine)
    )
    assert ours[name := f"mAP@{len(labels[1])}"] > theirs[name] + 3


def test_no_file_is_left_and_no_cluster_is_used(tmp_path, monkeypatch):
    with Client(n_workers=0, processes=False, dashboard_address=None):
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
        monkeypatch.chdir(tmp_path)
        rerank_distances(QUERIES, GALLERY)
        with pytest.raises(LcmdError, match="at least 2 items"):
            rerank(X[:1])
        assert not list(tmp_path.iterdir())


@pytest.mark.torch
def test_tensors_are_taken():
    torch = pytest.importorskip("torch")
    gallery = torch.tensor(GALLERY).bfloat16()
    found = rerank(torch.tensor(QUERIES, requires_grad=True), gallery)
    np.testing.assert_array_equal(found[1], rerank(QUERIES, gallery.float().numpy())[1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((QUERIES, GALLERY[:, :3]), "queries: has 8 dimensions, and gallery 3"),
        ((QUERIES * (np.arange(100) != 7)[:, None], GALLERY), "queries: row 7 is all zeros"),
        ((QUERIES, GALLERY[:0]), "gallery: has no rows"),
        ((QUERIES, GALLERY, "precomputed"), "choose one of euclidean"),
        ((QUERIES, GALLERY, "cosine", 0), "`top=0`"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(LcmdError, match=message):
        rerank(*arguments)


def market_protocol(lists, asking, among):
    """mAP and CMC@1 and @5, one query at a time. `asking` and `among` are rows of X."""
    figures = []
    for query, listed in zip(asking, lists, strict=True):
        same = LABELS[among] == LABELS[query]
        junk = same & (CAMERAS[among] == CAMERAS[query])
        ranks = np.flatnonzero(same[listed[~junk[listed]]]) + 1
        precision = sum((n + 1) / rank for n, rank in enumerate(ranks)) / (same & ~junk).sum()
        figures.append([precision, (ranks <= 1).any(), (ranks <= 5).any()])
    return 100 * np.mean(figures, axis=0)


def chosen(figures):
    return [figures[name] for name in ("mAP@100", "CMC@1", "CMC@5")]


def test_cameras_follow_the_protocol_of_re_identification(build, lcmd, tmp_path):
    index = build(GALLERY)
    matches, cameras = index.query(QUERIES), (CAMERAS[400:], CAMERAS[:400])
    wanted = market_protocol(rows := matches.items.astype(int), range(400, 500), np.arange(400))
    matches.export(tmp_path / "results.csv")
    for results in (matches, rows, (matches.scores, rows), tmp_path / "results.csv"):
        found = evaluate_queries(results, labels=BOTH, cameras=cameras)
        np.testing.assert_allclose(chosen(found["figures"]), wanted)

    for name, own in (("q", slice(400, 500)), ("g", slice(400))):
        lines = [
            f"{n};{a};{b}" for n, (a, b) in enumerate(zip(LABELS[own], CAMERAS[own], strict=True))
        ]
        (tmp_path / f"{name}.csv").write_text("\n".join(["Item;Label;Cam ID", *lines]))
    flags = ["--labels", tmp_path / "g.csv", "--cameras", "--json"]
    output = lcmd(
        "evaluate", tmp_path / "results.csv", "--query-labels", tmp_path / "q.csv", *flags
    )[1]
    np.testing.assert_allclose(chosen(json.loads(output)["figures"]), wanted)
    stored = json.loads(lcmd("evaluate", index.info()["store"], *flags)[1])["reranked"]
    np.testing.assert_allclose(
        chosen(stored), market_protocol(index.ranks()[0], range(400), np.arange(400))
    )


def test_labels_score_as_the_truth_that_they_stand_for(build):
    matches = build(GALLERY).query(QUERIES)
    truth = {n: np.flatnonzero(BOTH[1] == label) for n, label in enumerate(BOTH[0])}
    assert evaluate_queries(matches, labels=BOTH) == evaluate_queries(matches, truth)
    assert (
        evaluate_queries(matches, labels=(BOTH[0] + 1, BOTH[1]))["queries"] == (BOTH[0] < 5).sum()
    )
    with pytest.raises(LcmdError, match="as a mapping from the ids"):
        evaluate_queries(
            build(GALLERY, ids=[f"g{n}" for n in range(400)]).query(QUERIES), labels=BOTH
        )


def test_without_labels_a_store_says_how_far_its_lists_moved(tmp_path, lcmd):
    first = lcmd_dask.index(GALLERY, tmp_path)
    assert first.evaluate()["previous"] is None
    second = lcmd_dask.update(tmp_path, add=QUERIES[:30], remove=range(10))
    old, new = (each.lookup(range(10, 400), top=10).items for each in (first, second))
    wanted = 100 * np.mean([len(set(a) & set(b)) / 10 for a, b in zip(old, new, strict=True)])
    figures = second.evaluate()
    assert figures["previous"]["figures"]["kept@10"] == pytest.approx(wanted) and wanted < 100
    assert 20 < figures["input"]["figures"]["kept@10"] < wanted
    output = lcmd("evaluate", tmp_path)[1]
    assert "generation 1" in output and f"{wanted:.1f}" in output and "not their accuracy" in output
