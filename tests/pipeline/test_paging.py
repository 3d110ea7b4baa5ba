"""A short list is the beginning of a long one, so that paging neither repeats nor skips items."""

import numpy as np
import pytest

import lcmd_dask
from tests.support.samples import blobs

X = blobs(910, 16, spread=1)[0]
STORES = [("auto", "exact"), ("auto", "candidates"), ("paper", "exact")]


@pytest.fixture(scope="module", params=STORES, ids="-".join)
def index(request, tmp_path_factory):
    preset, mode = request.param
    store = tmp_path_factory.mktemp("store")
    return lcmd_dask.index(
        X[:900], store, preset=preset, mode=mode, attributes={"odd": np.arange(900) % 2 == 1}
    )


@pytest.mark.parametrize("where", [None, {"odd": True}], ids=["all", "filtered"])
@pytest.mark.parametrize(
    "method, arguments",
    [
        ("query", [X[900:]]),
        ("lookup", [range(10)]),
        ("recommend", [[0, X[900]]]),
        ("recommend", [[0, 1], [2]]),
    ],
    ids=["query", "lookup", "like", "unlike"],
)
def test_the_first_results_do_not_depend_on_top(index, method, arguments, where):
    search = getattr(index, method)
    whole = search(*arguments, top=900, where=where)
    for items, scores in zip(whole.items, whole.scores, strict=True):
        listed = [item for item in items if item is not None]
        assert len(set(listed)) == len(listed) >= (448 if where else 897)
        assert (np.diff(scores[: len(listed)]) <= 0).all()
    for top in (1, 10, 100, 101, 130, 300):
        page = search(*arguments, top=top, where=where)
        np.testing.assert_array_equal(page.items, whole.items[:, :top])
        np.testing.assert_array_equal(page.scores, whole.scores[:, :top])
        np.testing.assert_array_equal(page.distances, whole.distances[:, :top])
