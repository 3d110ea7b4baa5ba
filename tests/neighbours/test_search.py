"""The parts of a query's search, against plain references."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from lcmd_dask.filesystem import Folder
from lcmd_dask.kernels.topk import KnnAccumulator
from lcmd_dask.neighbours import ivf
from lcmd_dask.neighbours.ivf import expand_scan_ranges
from lcmd_dask.store import Snapshot, schema
from tests.support.samples import blobs

seeds, limits = st.integers(0, 10**6), st.integers(1, 60)


@given(seeds, st.booleans(), st.booleans(), limits, limits)
def test_runs_give_each_pair_once_under_any_limits(seed, listed, marked, most_pairs, most_rows):
    rng = np.random.default_rng(seed)
    bounds, cells = np.sort(rng.integers(0, 50, 9)), np.sort(rng.integers(0, 8, 20))
    runs = np.column_stack([rng.integers(0, 5, 20), bounds[cells], bounds[cells + 1]])
    members, marks = rng.permutation(50).astype(np.int32), rng.random(50) < 0.5
    rows = members if listed else np.arange(50)
    expected = [(q, r) for q, a, b in runs for r in rows[a:b] if marks[r] or not marked]
    found, seen = [], np.zeros(5, np.int64)
    while len(runs):
        given = members[: 50 * listed], marks[: 50 * marked], most_pairs, most_rows, seen
        queries, rows, used = expand_scan_ranges(runs, *given)
        assert used and len(rows) < most_pairs + np.diff(bounds).max() + 1
        found, runs = [*found, *zip(queries, rows, strict=True)], runs[used:]
    assert found == expected
    assert seen.tolist() == [sum(q == query for q, _ in expected) for query in range(5)]


@given(seeds, st.integers(1, 40))
def test_pairs_in_any_order_leave_the_nearest(seed, k):
    rng = np.random.default_rng(seed)
    distances, own = rng.permutation(1200).reshape(4, 300).astype(np.float32), np.arange(-1, 3)
    nearest = KnnAccumulator(own.astype(np.int32), k)
    for some in np.array_split(rng.permutation(distances.size), 3):
        queries, rows = np.divmod(some, 300)
        nearest.push_pairs(queries, rows.astype(np.int32), distances[queries, rows])
    distances[[1, 2, 3], own[1:]] = np.inf
    np.testing.assert_equal(
        nearest.result(), (distances.argsort()[:, :k], np.sort(distances)[:, :k])
    )


@pytest.mark.slow
@pytest.mark.parametrize("method", ["nearest_cells", "nearest_cells_per_query"])
def test_the_tree_of_centres_leads_to_the_nearest(build, tune, method):
    tune(centre_tree_top_nodes=4, centre_tree_branches=5, centre_tree_beam=4)
    vectors, _ = blobs(6000)
    snapshot = Snapshot.open(Folder.at(build(vectors, top=5).info()["store"]))
    assert schema.CENTROID_LEVELS.format(2) in snapshot
    points = snapshot.fused_metric.embed(snapshot[schema.FEATURES].read()[::60])
    search = getattr(ivf.CentroidTree(snapshot, 1 << 20, np.s_[:]), method)
    exact = cdist(points, snapshot[schema.CELL_CENTROIDS].read()).argsort()
    assert (search(points, 3) == exact[:, :3]).mean() > 0.95
    # The last node of a level has fewer branches.
    np.testing.assert_array_equal(np.sort(search(points, 1000)), np.sort(exact))
