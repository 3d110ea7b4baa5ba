"""The compiled path of a query against the general one."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lcmd_dask
from lcmd_dask import Index
from lcmd_dask.kernels.topk import pack_keys, sort_and_unpack_keys
from lcmd_dask.neighbours.search import QueryBatch
from lcmd_dask.pipeline.query import Searcher
from tests.support.internals import record_general_calls, snapshot_of
from tests.support.samples import blobs

X = abs(blobs(7000, 40, spread=3)[0])


def assert_both_paths_agree(snapshot, tops):
    # Unseen items, copies, and one far from everything.
    queries = np.vstack([X[-150:], X[:20], X[:1] * 50])
    points, searcher = QueryBatch(snapshot.measures[0].to_features(queries)), Searcher(snapshot)
    counts = record_general_calls(searcher)
    for top in tops:
        expected = Searcher(snapshot).rank_queries(points, top, None)
        searcher.rank_queries(points, top, None)
        counts.clear()
        np.testing.assert_equal(searcher.rank_queries(points, top, None), expected)
        assert not counts


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "correlation", "cityblock", "chi2"])
@pytest.mark.parametrize("added", [0, 60, 1000])
def test_both_paths_give_the_same_bits(tmp_path, metric, added):
    lcmd_dask.index(X[:5800], store := tmp_path / "store", metric=metric)
    if added:
        lcmd_dask.update(store, add=X[5800 : 5800 + added], remove=range(100, 200), patch=True)
    snapshot = snapshot_of(Index(store))
    assert bool(snapshot.record["whitened"]) == (metric not in ("cityblock", "chi2"))
    assert_both_paths_agree(snapshot, tops=(100, 3, 170))


@pytest.mark.slow
def test_both_paths_follow_the_rules_of_quantised_and_old_stores(build):
    snapshot = snapshot_of(build(X[:5800]))
    assert_both_paths_agree(snapshot.with_changes(anchor="nudge"), tops=(100, 3))
    format_1 = snapshot.with_changes(anchor=None, leak=0, query_factor=1)
    assert_both_paths_agree(format_1, tops=(100, 3))


@pytest.mark.slow
@pytest.mark.parametrize("budget", [1 << 18, 1 << 22, 1 << 28])
def test_what_is_not_in_memory_is_left_to_the_general_path(build, budget):
    snapshot = snapshot_of(build(X[:6000]))
    points = QueryBatch(snapshot.measures[0].to_features(X[-60:]))
    expected, searcher = (
        Searcher(snapshot).rank_queries(points, 20, None),
        Searcher(snapshot, budget),
    )
    counts = record_general_calls(searcher)
    found = [
        searcher.rank_queries(points.select(np.s_[i : i + 3]), 20, None) for i in range(0, 60, 3)
    ]
    np.testing.assert_equal([np.vstack(each) for each in zip(*found, strict=True)], list(expected))
    assert len(counts) > 1


@given(st.lists(st.integers(0, 30), min_size=1, max_size=300), st.booleans())
def test_a_few_keys_are_sorted_stably(numbers, falling):
    values = np.array([numbers], np.float32)
    order = np.argsort(-values if falling else values, kind="stable")[:, :50]
    found = sort_and_unpack_keys(pack_keys(values, falling)[0], order.shape[1], falling)
    np.testing.assert_equal(found, (order, values[0, order]))
