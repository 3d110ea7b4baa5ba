"""Several examples as one query."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import lcmd_dask
from lcmd_dask import LcmdError
from tests.support.samples import blobs

X, LABELS = blobs(600)
# One class is much tighter, so its scores are higher and flatter.
X[LABELS == 0] = (X[LABELS == 0] + 9 * X[LABELS == 0].mean(axis=0)) / 10


@pytest.fixture(scope="module", params=["auto", "paper"])
def index(request, tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    return lcmd_dask.index(
        X, store, preset=request.param, attributes={"odd": np.arange(600) % 12 > 5}
    )


def classes(matches):
    return np.bincount(LABELS[matches.items[0].astype(int)], minlength=6)


@pytest.mark.parametrize(
    "like", [[0, "1"], np.array([0, 1]), X[:2] + 0.01, [0, X[1] + 0.01]], ids=str
)
def test_each_example_gets_its_share(index, like):
    found = index.recommend(like)
    assert found.items.shape == (1, 20) and (np.diff(found.scores) <= 0).all()
    assert classes(found)[:2].min() >= 4 and classes(found)[:2].sum() == 20


def test_examples_are_left_out_and_distances_are_to_the_nearest(index):
    found = index.recommend([0, 1, 7], top=50, where={"odd": True})
    rows = found.items[0].astype(int)
    assert len(rows) == 50 and (rows % 12 > 5).all() and 7 not in rows
    np.testing.assert_allclose(found.distances[0], cdist(X[[0, 1, 7]], X[rows]).min(axis=0), 1e-3)


def test_what_is_unliked_gives_way(index):
    assert classes(index.recommend([1, 2], unlike=[8, 14]))[1] >= 18


def test_one_example_gives_its_own_list(index):
    np.testing.assert_array_equal(index.recommend(5).items, index.lookup(5, top=20).items)
    vector = (X[5] + 0.2).tolist()
    np.testing.assert_array_equal(index.recommend(vector).items, index.query(vector, top=20).items)


def test_text_is_an_id_and_never_a_file(index, tmp_path):
    np.save(file := tmp_path / "new.npy", X[:1] + 0.1)
    assert classes(index.recommend(file))[0] == 20
    with pytest.raises(LcmdError, match="has no item"):
        index.recommend(str(file))
    with pytest.raises(LcmdError, match="at least one example"):
        index.recommend([], [1])


def test_the_command_recommends(index, lcmd):
    store = index.info()["store"]
    lines = lcmd("query", store, "--like", 1, "--like", 2, "--unlike", 8)[1].splitlines()
    assert [line.split()[2] for line in lines[1:]] == list(index.recommend([1, 2], [8]).items[0])
    assert "--like and perhaps --unlike" in lcmd("query", store, "--unlike", 8)[2]
