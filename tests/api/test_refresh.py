"""A reader that outlives generations."""

import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lcmd_dask
from lcmd_dask import Index, LcmdError
from tests.support.samples import blobs

X = blobs(200)[0]


def publish(store, night):
    return lcmd_dask.index(X, store, ids=[f"{night}/{n}" for n in range(200)], top=10)


def test_each_answer_comes_from_one_generation_while_threads_query(tmp_path):
    index, done = publish(tmp_path, 0), threading.Event()

    def ask(_):
        seen = []
        while not done.wait(0.005) or seen[-1:] != ["3"]:
            (night,) = {item[0] for item in index.query(X[:3], top=150).items.ravel()}
            seen.append(night)
        return seen

    with ThreadPoolExecutor(3) as pool:
        asking = pool.map(ask, range(3))
        try:
            for night in (1, 2, 3):
                publish(tmp_path, night)
                assert index.refresh() and not index.refresh()
                assert index.ids[0] == f"{night}/0" and f"{night}/5" in index and "0/5" not in index
                lcmd_dask.prune(tmp_path, keep=1)
        finally:
            done.set()
        assert all(seen == sorted(seen) for seen in asking)


@pytest.mark.parametrize("how", ["pruned", "made anew"])
@pytest.mark.parametrize(
    "ask",
    [
        lambda index: index.query(X[0]).items[0, 0] == "1/0",
        lambda index: index.lookup("1/0").queries[0] == "1/0",
        lambda index: index.recommend("1/0").items.size == 20,
        lambda index: "1/0" in index,
    ],
)
def test_a_reader_whose_generation_is_gone_recovers(tmp_path, caplog, ask, how):
    index, pinned = publish(store := tmp_path / "store", 0), Index(store, generation=1)
    if how == "made anew":
        shutil.rmtree(store)
    publish(store, 1)
    lcmd_dask.prune(store, keep=1)
    assert ask(index) and "generation 1 was pruned" in caplog.text
    with pytest.raises(LcmdError, match="call refresh"):
        ask(pinned)
    assert pinned.refresh() and ask(pinned)


def test_damage_is_not_taken_for_pruning(tmp_path):
    index = publish(tmp_path, 0)
    next(tmp_path.glob("data/*/walk_rows/c.*")).unlink()
    publish(tmp_path, 1)
    with pytest.raises(LcmdError, match="the chunk is missing"):
        index.query(X[0])


def test_unknown_ids_can_be_passed_over(tmp_path):
    index = publish(tmp_path, 0)
    found = index.lookup(iter(["x", "0/7", "y", "0/3"]), skip_unknown=True)
    assert found.table() == index.lookup(["0/7", "0/3"]).table()
    assert index.lookup("x", skip_unknown=True).items.shape == (0, 10)


def test_an_index_that_has_answered_can_be_sent_to_another_process(tmp_path):
    found = (index := publish(tmp_path, 0)).query(X[0])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(index)).query(X[0]).items, found.items)
