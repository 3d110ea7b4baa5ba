import logging
import re
import sys

import dask.array
import numpy as np
import pytest
import zarr
from distributed import Client
from sklearn.datasets import load_digits, make_blobs, make_circles
from sklearn.metrics import normalized_mutual_info_score as nmi
from sklearn.utils.estimator_checks import check_estimator

from lcmd_dask import ELSC, LcmdError, cluster
from tests.support.samples import blobs


def separated(sizes, width, seed):
    centres = 30 * np.random.default_rng(seed).standard_normal((400, width))
    kept = []
    for centre in centres:
        if all(np.linalg.norm(centre - other) > 25 for other in kept):
            kept.append(centre)
    return make_blobs(sizes, centers=kept[: len(sizes)], random_state=seed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "width"),
    [
        ([2000, 1000, 400, 200, 100], 32),
        ([2000, 2000, 2000, 100], 2),
        ([20_000, 1000, 1000], 8),
        ([40] * 12, 300),
        ([30, 30], 1),
    ],
)
def test_separated_blobs_are_counted_and_found(sizes, width):
    vectors, classes = separated(sizes, width, 0)
    found = cluster(vectors)
    assert nmi(classes, found.labels) == pytest.approx(1)
    assert np.bincount(found.labels).tolist() == sizes
    assert set(found.choices) == {"silhouette", "davies_bouldin", "wint"}
    np.testing.assert_array_equal(cluster(vectors, len(sizes)).labels, found.labels)


def test_clusters_need_not_be_convex():
    vectors, rings = make_circles(600, noise=0.03, factor=0.4, random_state=0)
    assert nmi(rings, cluster(vectors, 2).labels) == pytest.approx(1)


def test_curves_through_many_dimensions_are_followed():
    rng, angles = np.random.default_rng(0), np.linspace(0, 2 * np.pi, 150, endpoint=False)
    waves = np.hstack([wave(np.outer(angles, [1, 2, 3])) for wave in (np.sin, np.cos)])
    vectors = np.vstack([waves @ rng.standard_normal((6, 64)) for _ in range(8)])
    assert nmi(np.repeat(range(8), 150), cluster(vectors, 8).labels) == pytest.approx(1)


@pytest.mark.slow
def test_digits_are_clustered_well_and_unseen_ones_too():
    pixels, digits = load_digits(return_X_y=True)
    fitted = ELSC(10).fit(pixels[::2])
    assert nmi(digits[1::2], fitted.predict(pixels[1::2])) > nmi(digits[::2], fitted.labels_) - 0.03
    assert np.mean([nmi(digits, cluster(pixels, 10, seed=s).labels) for s in range(5)]) > 0.85


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x + 1e6,
        lambda x: x * 1e-20,
        lambda x: np.asfortranarray(x * 100, np.float16),
        lambda x: (8 * x + 128).astype(np.uint8),
        lambda x: np.column_stack([x, np.ones(len(x))]),
        lambda x: np.vstack([x, np.full(8, 1e30)]),
        lambda x: np.vstack([x, np.tile(x[:3], (400, 1))]),
    ],
    ids=["offset", "tiny", "float16", "uint8", "constant column", "outlier", "copies"],
)
def test_awkward_values_do_no_harm(change):
    vectors, classes = blobs(600, spread=0.5)
    assert nmi(classes, cluster(change(vectors), 6).labels[:600]) == pytest.approx(1)


@pytest.mark.parametrize("preset", ["auto", "paper"])
@pytest.mark.parametrize(
    ("rows", "count"), [(2, 2), (2, None), (3, 1), (3, 3), (5, None), (50, 50)]
)
def test_tiny_collections_get_numbers_without_gaps(preset, rows, count, caplog):
    labels = cluster(blobs(rows)[0], count, preset=preset).labels
    assert labels.shape == (rows,) and np.bincount(labels).all()
    # The paper's consensus may leave clusters empty, and must then say so.
    found, asked = labels.max() + 1, count or 2
    unfilled = re.findall(r"filled only (\d+) of the (\d+) clusters", caplog.text)
    assert unfilled == ([] if found == asked else [(str(found), str(asked))])
    assert found in {"auto": [asked], "paper": range(1, asked + 1)}[preset]


def test_views_count_equally_whatever_their_units():
    halves, thirds = blobs(600, 4, 2, spread=0.2), blobs(600, 9, 3, spread=0.2)
    found = cluster({"a": 1e4 * halves[0], "b": thirds[0]}, 6)
    assert nmi(np.arange(600) % 6, found.labels) == pytest.approx(1)


def test_cosine_ignores_lengths():
    vectors, classes = blobs(spread=0.3)
    stretched = vectors * np.exp(3 * np.random.default_rng(0).normal(size=(300, 1)))
    assert nmi(classes, cluster(stretched, 6, metric="cosine").labels) == pytest.approx(1)


@pytest.mark.slow
def test_every_kind_of_array_and_of_worker_gives_the_same_clusters(tmp_path, build):
    vectors = blobs(17_000, spread=2)[0].astype(np.float32)
    np.save(file := tmp_path / "vectors.npy", vectors)
    chunked = zarr.create_array(tmp_path / "vectors.zarr", data=vectors, chunks=(700, 8))
    lazy = dask.array.from_array(vectors, chunks=(1000, 3))
    streamed = {"preset": "paper", "consensus": "mcla"}
    expected, published = cluster(vectors, 6).labels, cluster(vectors, 6, **streamed).labels
    assert (cluster(vectors, 6, seed=1).labels != expected).any()
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "set_as_default": False}
    with Client(n_workers=2, threads_per_worker=1, **options) as client:
        for given in (file, chunked, lazy):
            np.testing.assert_array_equal(cluster(given, 6).labels, expected)
            np.testing.assert_array_equal(cluster(given, 6, client=client).labels, expected)
        np.testing.assert_array_equal(cluster(file, 6, client=client, **streamed).labels, published)
        store = build(vectors[:400], mode="candidates")
        for method in ("elsc", "graph", "affinity"):
            here, there = (cluster(store, 6, method=method, client=c) for c in (None, client))
            np.testing.assert_array_equal(here.labels, there.labels)


@pytest.mark.parametrize("consensus", [None, "cspa", "hgpa", "mcla"])
def test_the_paper_preset_finds_what_every_projection_shows(consensus):
    classes = np.arange(300) % 3
    noise = np.random.default_rng(0).normal(size=(2, 300, 5))
    vectors, unseen = 1000 * classes[:, None] + noise
    fitted = ELSC(3, preset="paper", consensus=consensus).fit(vectors)
    assert nmi(classes, fitted.labels_) == pytest.approx(1)
    np.testing.assert_array_equal(fitted.predict(unseen), fitted.labels_)


def test_the_paper_preset_votes_on_the_count():
    vectors = 1000 * (np.arange(90) % 3)[:, None] + np.random.default_rng(0).normal(size=(90, 5))
    assert cluster(vectors, preset="paper").choices["silhouette"] == 3


def test_the_paper_preset_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pymetis", None)
    with pytest.raises(LcmdError, match=r"lcmd-dask\[partitioners\]"):
        cluster(blobs()[0], 3, preset="paper")


@pytest.mark.slow
def test_batches_keep_the_clusters_numbers():
    vectors, classes = blobs(6000, spread=1.1)
    grown = ELSC(6).partial_fit(vectors[:500])
    first = grown.labels_
    for batch in np.array_split(vectors[500:], 4):
        assert len(grown.partial_fit(batch).labels_) == len(batch)
        assert (grown.predict(vectors[:500]) == first).mean() > 0.95
    assert nmi(classes, grown.predict(vectors)) > nmi(classes, ELSC(6).fit_predict(vectors)) - 0.02


def test_a_batch_of_a_new_kind_takes_the_number_that_is_least_needed(caplog):
    vectors, classes = separated([300] * 4, 8, 1)
    old = classes < 3
    grown = ELSC(4).fit(vectors[old])
    before = grown.labels_
    with caplog.at_level(logging.WARNING):
        after = grown.partial_fit(vectors[~old]).predict(vectors)
    assert nmi(classes, after) == pytest.approx(1)
    assert (after[old] == before).mean() > 0.8
    assert "keep their number" in caplog.text


@pytest.mark.slow
def test_scikit_learns_conventions():
    results = check_estimator(ELSC(3), on_skip=None)
    assert {"check_clustering", "check_estimators_partial_fit_n_features"} <= {
        result["check_name"] for result in results if result["status"] == "passed"
    }


def with_nan():
    vectors = blobs(3000)[0]
    vectors[2500, 1] = np.nan
    return vectors


@pytest.mark.parametrize(
    ("vectors", "options", "message"),
    [
        (np.tile(blobs(4)[0], (900, 1)), {"clusters": 5}, "only 4 distinct points"),
        (np.tile(blobs(4)[0], (9, 1)), {"clusters": 5, "preset": "paper"}, "only 4 distinct"),
        (np.ones((50, 3)), {}, "all its rows are equal"),
        (np.ones((1, 3)), {}, "only 1 sample"),
        (np.ones((0, 3)), {}, "no rows"),
        (with_nan(), {}, "row 2500 has a NaN"),
        (np.eye(3, 4) * [1, 0, 1, 1], {"metric": "cosine"}, "row 1 is all zeros"),
        (blobs()[0], {"clusters": 0}, "1 or more"),
        (blobs()[0], {"clusters": 2.5}, "whole number"),
        (blobs()[0], {"clusters": 32_769}, "at most 32,768 clusters; for more, run `lcmd index`"),
        (blobs()[0], {"method": "kmeans"}, "elsc, graph, affinity"),
        (blobs()[0], {"preset": "best"}, "auto, paper"),
        (blobs()[0], {"consensus": "cspa"}, "preset='paper'"),
        (blobs()[0], {"consensus": "vote", "preset": "paper"}, "cspa, hgpa, mcla"),
        (blobs()[0], {"clusters": 129, "preset": "paper"}, "at most 128"),
        (np.zeros((5001, 1)), {"preset": "paper"}, "n × n graph and takes at most 5,000"),
        (np.zeros((50_001, 1)), {"preset": "paper", "consensus": "hgpa"}, "at most 50,000"),
        (blobs()[0], {"measures": "colour"}, "`measures` is for images"),
        (blobs()[0], {"model": "no/such/folder"}, "folder that exists"),
        (
            blobs()[0],
            {"model": "m", "method": "affinity"},
            "`model` needs `method='elsc'` on vectors",
        ),
    ],
)
def test_bad_requests_get_one_line(vectors, options, message):
    with pytest.raises(LcmdError, match=message) as caught:
        cluster(vectors, **options)
    assert "\n" not in str(caught.value)
