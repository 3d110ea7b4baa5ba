"""Unseen queries, and lookups by id."""

import csv
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy.spatial.distance import cdist

import lcmd_dask
from lcmd_dask import Index, LcmdError
from lcmd_dask.filesystem import Folder
from tests.support.samples import blobs, overlap, sheet

X, LABELS = blobs(500, spread=1.7)
Y = blobs(500, 5, seed=1, spread=1.7)[0]
OLD, NEW = slice(400), slice(400, None)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    vectors, store = sheet(12_000), tmp_path_factory.mktemp("large")
    lcmd_dask.index(vectors[100:], store)
    return vectors, store


def precision(items, labels):
    return np.mean(LABELS[items.astype(int)[:, :30]] == labels[:, None])


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"mode": "candidates"}, {"reverse": True}, {"preset": "paper"}], ids=str
)
def test_a_query_gains_about_as_much_as_an_indexed_item(build, options):
    matches = build([X[OLD], Y[OLD]], **options).query([X[NEW], Y[NEW]])
    indexed = build([X, Y], **options).ranks()[0][NEW]
    assert matches.items.shape == (100, 100) and (np.diff(matches.scores) <= 0).all()
    assert all(len(set(row)) == 100 for row in matches.items)
    assert precision(matches.items, LABELS[NEW]) > precision(indexed, LABELS[NEW]) - 0.03


@pytest.mark.slow
def test_a_query_agrees_with_the_list_that_indexing_gives(build, large):
    vectors, store = large
    found = Index(store).query(vectors[:100]).items.astype(int) + 100
    assert overlap(found[:, :50], build(vectors).ranks()[0][:100, :50]) > 0.85


def test_an_answer_depends_on_neither_batch_nor_threads_nor_cache(large):
    vectors, store = large
    index = Index(store)
    batch = index.query(vectors[:20])
    with ThreadPoolExecutor(4) as pool:
        singles = list(pool.map(index.query, vectors[:20]))
    np.testing.assert_array_equal(np.vstack([one.scores for one in singles]), batch.scores)
    for budget in (1 << 10, 1 << 20):
        small = Index(store, memory_limit=budget)
        np.testing.assert_array_equal(small.query(vectors[:20]).items, batch.items)


def test_a_batch_is_read_in_blocks_that_change_no_answer(large, tmp_path, tune):
    vectors, store = large
    whole = Index(store).query(vectors[:50], ids=range(50, 100))
    tune(query_block_bytes=300)
    np.save(tmp_path / "new.npy", vectors[:50])
    for given in (vectors[:50], tmp_path / "new.npy", vectors[:50].tolist()):
        assert Index(store).query(given, ids=range(50, 100)).table(details=True) == whole.table(
            details=True
        )
    with pytest.raises(LcmdError, match="row 49 has a NaN"):
        Index(store).query(np.vstack([vectors[:49], vectors[:1] * np.nan]))


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "correlation", "cityblock"])
@pytest.mark.parametrize("mode", ["exact", "candidates"])
def test_distances_are_the_inputs_own(build, metric, mode):
    vectors = 37 * X + 5
    index, truth = (
        build(vectors[OLD], metric=metric, mode=mode),
        cdist(vectors, vectors[OLD], metric),
    )
    usual = np.median(np.sort(truth[OLD])[:, 10])
    for rows, found in ((NEW, index.query(vectors[NEW])), (OLD, index.lookup(range(400)))):
        wanted = np.take_along_axis(truth[rows], found.items.astype(int), axis=1)
        np.testing.assert_allclose(found.distances, wanted, rtol=1e-3)
        np.testing.assert_allclose(found.ratios, wanted / usual, rtol=1e-3)


def test_a_matrix_gives_its_entries_as_distances(build):
    truth = 9 * cdist(X, X[OLD])
    index = build(truth[OLD], metric="precomputed")
    for rows, found in ((NEW, index.query(truth[NEW])), (OLD, index.lookup(range(400), top=200))):
        wanted = np.take_along_axis(truth[rows], found.items.astype(int), axis=1)
        np.testing.assert_allclose(found.distances, wanted, rtol=1e-3)


def test_a_ratio_tells_noise_from_a_real_query(large):
    vectors, store = large
    noise = np.random.default_rng(0).normal(size=(100, 12))
    real, unreal = (Index(store).query(each).ratios.min(axis=1) for each in (vectors[:100], noise))
    assert real.max() < 2 < unreal.min()


def test_a_query_reads_a_small_part_of_the_store(large, monkeypatch):
    vectors, store = large
    read, get_spans = [], Folder.get_spans
    monkeypatch.setattr(Folder, "get_spans", lambda *at: read.append(get_spans(*at)) or read[-1])
    index = Index(store)
    assert not read
    index.query(vectors[0])
    whole = sum(path.stat().st_size for path in store.rglob("c.*"))
    assert 0 < sum(len(data) for spans in read for data in spans) < whole / 8


def test_a_copy_finds_its_original_first(large):
    vectors, store = large
    assert list(Index(store).query(vectors[100:110], top=3).items[:, 0]) == list(
        map(str, range(10))
    )


def test_rows_of_distances_stand_in_for_vectors(build):
    # No metric is learnt for these, as none can be for a matrix.
    given, distances = {"metric": "cityblock"}, cdist(X, X[OLD], "cityblock")
    by_vectors = build({"x": X[OLD], "y": Y[OLD]}, **given).query({"y": Y[NEW], "x": X[NEW]})
    index = build({"x": distances[OLD], "y": Y[OLD]}, metric={"x": "precomputed", "y": "cityblock"})
    assert overlap(index.query([distances[NEW], Y[NEW]]).items, by_vectors.items) > 0.99
    alone = build(5 - distances[OLD], metric="similarity").query(5 - distances[NEW])
    assert overlap(alone.items, build(X[OLD], **given).query(X[NEW]).items) > 0.99
    with pytest.raises(LcmdError, match="one for each of the store's 400 items"):
        index.query([cdist(X[NEW], X), Y[NEW]])


@pytest.mark.parametrize("mode", ["exact", "candidates"])
def test_a_tiny_store_gives_all_of_its_items(build, mode):
    assert sorted(build(X[:2], mode=mode).query(X[5]).items[0]) == ["0", "1"]
    assert len(set(build(X, mode=mode).query(X[5] + 1, top=10**4).items[0])) == 500


@pytest.mark.parametrize(
    ("queries", "message"),
    [
        ([X, X], "the queries have 8 dimensions, but the store .* has 5"),
        (X, "an input for each of x, y"),
        ([X[:2], Y[:3]], "has 3 rows"),
        ([X[:2], Y[:2] * [[1], [np.nan]]], "row 1 has a NaN"),
    ],
)
def test_bad_queries_are_refused(build, queries, message):
    with pytest.raises(LcmdError, match=message):
        build({"x": X[:50], "y": Y[:50]}).query(queries)


def test_the_command_queries_and_looks_up(lcmd, tmp_path):
    index = lcmd_dask.index(X[OLD], tmp_path / "store", ids=[f"{n:03}" for n in range(400)])
    np.save(tmp_path / "new.npy", X[NEW])
    assert (
        lcmd("query", tmp_path / "store", tmp_path / "new.npy", "--out", tmp_path / "o.csv")[0] == 0
    )
    with (tmp_path / "o.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0]) == ["query", "rank", "item", "score"]
    assert [row["item"] for row in rows] == list(index.query(X[NEW]).items.ravel())

    assert "would be overwritten" in lcmd("query", "store", "q.csv", "--out", "q.csv")[2]

    lines = lcmd("query", tmp_path / "store", "--id", "007", "--top", "2")[1].splitlines()
    assert [line.split()[2] for line in lines[1:]] == list(index.ids[index.ranks()[0][7, :2]])
    assert "has no item '7'" in lcmd("query", tmp_path / "store", "--id", "7")[2]

    new = tmp_path / "new.npy"
    assert (
        lcmd("query", tmp_path / "store", new, "--details", "--out", tmp_path / "o.parquet")[0] == 0
    )
    assert pq.read_table(tmp_path / "o.parquet") == index.query(new).table(details=True)
    output = lcmd(
        "query", tmp_path / "store", "--id", "7", "--id", "007", "--skip-unknown", "--details"
    )[1]
    assert output.split()[:7] == ["query", "rank", "item", "score", "distance", "ratio", "007"]
