"""Neighbour lists as an input, UDLF's files, and the scoring of unseen queries."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.spatial.distance import cdist

from lcmd_dask import LcmdError
from lcmd_dask.api.exports import export_udlf
from lcmd_dask.api.query_evaluation import evaluate_queries
from lcmd_dask.io.column_mapping import ReadOptions
from lcmd_dask.io.columns import read_row_ids
from lcmd_dask.io.labels import read_labels
from lcmd_dask.io.ranked_lists import distances_from_ranks
from lcmd_dask.io.vectors import join_list_inputs, open_source
from tests.support.internals import snapshot_of
from tests.support.samples import blobs

X, LABELS = blobs(90)
MATRIX = cdist(X, X)
ITEMS = MATRIX.argsort(axis=1)[:, :21]
DISTANCES = np.take_along_axis(MATRIX, ITEMS, axis=1)
NAMES = np.array([f"img{number}.png" for number in range(90)])
QUERIES = np.repeat(np.arange(90), 21)


def read(value, metric="neighbours"):
    source = open_source(value, "lists", metric)
    assert source.metric == "neighbours"
    return (*np.hsplit(source.read(range(source.shape[0])), 2), source.ids())


def paired(first, second):
    (source,) = join_list_inputs({"a": first, "b": second}, ReadOptions()).values()
    return source


def assert_lists(found, distances=DISTANCES[:, 1:], names=None):
    np.testing.assert_array_equal(found[0][:, :20], ITEMS[:, 1:])
    np.testing.assert_allclose(found[1][:, :20], np.broadcast_to(distances, (90, 20)), atol=1e-6)
    assert (found[0][:, 20:] == -1).all()
    assert found[2] is None if names is None else list(found[2]) == list(names)


@given(arrays(np.int64, (7, 6), elements=st.integers(-1, 6), fill=st.nothing()))
def test_padding_repeats_and_the_query_itself_are_ignored(lists):
    lists[0, 0] = 0
    items, distances, _ = read(lists)
    for row, listed in enumerate(lists):
        kept = [item for item in dict.fromkeys(listed) if item not in (-1, row)]
        assert list(items[row]) == kept + [-1] * (6 - len(kept))
        expected = distances_from_ranks(np.minimum(np.arange(1, 7), len(kept))) if kept else 1
        np.testing.assert_allclose(distances[row], expected)


def test_ids_with_distances_read_the_same_from_any_file(tmp_path):
    np.savez(tmp_path / "faiss.npz", D=DISTANCES, I=ITEMS)
    scipy.io.savemat(tmp_path / "knnsearch.mat", {"Idx": ITEMS + 1.0, "D": DISTANCES})
    padded = np.c_[ITEMS, np.full(90, -1)], np.c_[DISTANCES, np.full(90, np.finfo("f4").max)]
    graph = scipy.sparse.csr_array((DISTANCES.ravel(), (QUERIES, ITEMS.ravel())))
    assert_lists(read(tmp_path / "faiss.npz"))
    assert_lists(read(tmp_path / "knnsearch.mat"))
    assert_lists(read(paired(*padded)))
    assert_lists(read(graph, "precomputed"))


def test_similarities_become_distances():
    cosines = 1 - DISTANCES / 20
    graph = scipy.sparse.csr_array((cosines.ravel(), (QUERIES, ITEMS.ravel())))
    for source in (paired(cosines, ITEMS), paired(ITEMS, -cosines)):
        assert_lists(read(source), DISTANCES[:, 1:] / 20)
    assert_lists(read(graph, "similarity"), DISTANCES[:, 1:] / 20)


def test_tables_of_pairs_are_recognised(tmp_path):
    mixed = np.random.default_rng(0).permutation(len(QUERIES))
    rows = zip(QUERIES, ITEMS.ravel(), DISTANCES.ravel(), strict=True)
    lines = np.array([f"{item};{query};{value}".replace(".", ",") for query, item, value in rows])
    text = "\r\n".join(["Results", "Neighbor_ID;Query;Distance", *lines[mixed], ";3;", "-1;3;"])
    (tmp_path / "pairs.csv").write_text(text)
    assert_lists(read(tmp_path / "pairs.csv", None), names=map(str, range(90)))
    lists = {"id": NAMES, "neighbors": NAMES[ITEMS].tolist(), "distances": list(DISTANCES)}
    pq.write_table(pa.table(lists), tmp_path / "lists.parquet", row_group_size=40)
    assert_lists(read(tmp_path / "lists.parquet", None), names=NAMES)


def test_ranked_lists_are_recognised(tmp_path):
    np.savetxt(tmp_path / "numbers.txt", ITEMS, "%d", newline=" \n")
    np.savetxt(tmp_path / "names.txt", NAMES[ITEMS], "%s")
    np.savetxt(tmp_path / "others.csv", ITEMS[:, 1:], "%d", ",")
    np.savetxt(tmp_path / "headed.csv", NAMES[ITEMS], "%s", ";", header="Query;1;2", comments="")
    by_rank = distances_from_ranks(np.arange(1, 21))
    assert_lists(read(ITEMS, None), by_rank)
    assert_lists(read(tmp_path / "numbers.txt", None), by_rank)
    assert_lists(read(tmp_path / "others.csv"), by_rank)
    assert_lists(read(tmp_path / "names.txt", None), by_rank, NAMES)
    assert_lists(read(tmp_path / "headed.csv"), by_rank, NAMES)


def test_what_a_sparse_matrix_leaves_out_is_far():
    upper = scipy.sparse.csr_array(([0.0, 2, 5], ([0, 0, 1], [1, 2, 3])), shape=(4, 4))
    matrix = open_source(upper, "graph", "precomputed", alone=False)
    assert matrix.metric == "precomputed"
    expected = [[0, 0, 2, 5], [0, 0, 5, 5], [2, 5, 0, 5], [5, 5, 5, 0]]
    assert matrix.read(range(4)).tolist() == expected


@pytest.mark.parametrize(
    ("value", "metric", "message"),
    [
        (DISTANCES, "neighbours", "holds fractions"),
        (ITEMS[:30] + 100, "neighbours", "not among its 30 items"),
        (scipy.sparse.csr_array(MATRIX), None, "say what it holds"),
        (scipy.sparse.csr_array(MATRIX < 3), "precomputed", "rank nothing"),
        (scipy.sparse.csr_array(X), "similarity", "is square"),
    ],
)
def test_faulty_lists_are_explained(value, metric, message):
    with pytest.raises(LcmdError, match=f"lists: .*{message}"):
        read(value, metric)


def test_udlf_files_hold_the_store_and_read_back(build, tmp_path):
    index = build(X, ids=["a b:c", *NAMES[1:]], top=20)
    export_udlf(snapshot_of(index), tmp_path / "udlf", LABELS)
    names = list(read_row_ids(tmp_path / "udlf/lists.txt"))
    assert list(names) == ["a%20b%3Ac", *NAMES[1:]]
    assert list(read_labels(tmp_path / "udlf/classes.txt", names)[0]) == list(LABELS)
    ranks = np.loadtxt(tmp_path / "udlf/ranks.txt", int)
    np.testing.assert_array_equal(ranks, np.c_[np.arange(90), index.ranks()[0]])
    np.testing.assert_array_equal(read(tmp_path / "udlf/ranks.txt", None)[0][:, :20], ranks[:, 1:])
    matrix = open_source(tmp_path / "udlf/matrix.txt", "", "similarity").read(range(90))
    np.testing.assert_array_equal(np.argsort(-matrix)[:, :6], ranks[:, :6])


def test_queries_are_scored_without_their_ignored_items(tmp_path):
    lists = {"007": ["junk", "a", "x", "a", "b"], "7": ["x", "y", "z", "w", "c"], "spare": ["a"]}
    rows = [f"{q},{r},{i},1" for q, items in lists.items() for r, i in enumerate(items, 1)]
    (tmp_path / "results.csv").write_text("\n".join(["query,rank,item,score", *rows[::-1]]))
    truth = {
        "007": {"relevant": ["a", "b", "lost"], "ignored": ["junk"]},
        "7": ["c"],
        "unanswered": {"easy": ["a"], "bbx": [0.5, 1, 2, 3]},
        "hopeless": {"junk": ["a"]},
    }
    (tmp_path / "truth.json").write_text(json.dumps(truth))
    (tmp_path / "truth.csv").write_text(
        "Query;Item;Relevance\n007;a;Good\n007;b;2\n007;lost;ok\n007;junk;JUNK\n007;x;0\n"
        "7;c;relevant\nunanswered;a;1\nhopeless;a;-1\n"
    )
    expected = {
        "mAP@5": ((1 + 2 / 3) / 3 + 1 / 5) / 3,
        "trapezoid mAP@5": ((1 + (1 / 2 + 2 / 3) / 2) / 3 + 1 / 10) / 3,
        "MRR@5": (1 + 1 / 5) / 3,
        "P@1": 1 / 3,
        "P@5": (2 / 5 + 1 / 5) / 3,
        "mP@1": 1 / 3,
        "mP@5": (2 / 5 + 1 / 5) / 3,
        "Recall@1": 1 / 3,
        "Recall@5": 2 / 3,
    }
    for source in (truth, tmp_path / "truth.json", tmp_path / "truth.csv"):
        scores = evaluate_queries(tmp_path / "results.csv", source)
        assert (scores["queries"], scores["unanswered"]) == (3, 1)
        assert scores["figures"] == pytest.approx({k: 100 * v for k, v in expected.items()})
    for faulty, message in [
        ({"other": ["a"]}, "no query of the ground truth"),
        ({"7": {"relevant": ["a"], "ignored": ["a"]}}, "both relevant"),
        ({"7": {"maybe": ["a"]}}, "'maybe' is not relevant, ignored"),
        ({"7": "a"}, "not a list"),
    ]:
        with pytest.raises(LcmdError, match=message):
            evaluate_queries(tmp_path / "results.csv", faulty)


@pytest.mark.parametrize("first", [0, 1], ids=["with itself", "without"])
def test_lists_as_pandas_and_numpy_save_them(tmp_path, first):
    lists = ITEMS[:, first:]
    pd.DataFrame(lists).to_csv(tmp_path / "a.csv", index=False)
    np.savetxt(tmp_path / "a.txt", lists)
    for name in ("a.csv", "a.txt"):
        assert np.array_equal(read(tmp_path / name)[0], read(lists)[0])


def test_a_first_row_that_the_lists_contradict_is_refused():
    with pytest.raises(LcmdError, match="counted from 0"):
        open_source(ITEMS, "lists", "neighbours", options=ReadOptions(first_row=1))
