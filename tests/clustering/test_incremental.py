"""Items keep their cluster numbers from one generation to the next."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score

import lcmd_dask
from lcmd_dask import Index, cluster, update
from lcmd_dask.clustering.carry_over import find_closed_groups, match_points

RANDOM = np.random.default_rng(0)
CENTRES = RANDOM.normal(0, 5, (8, 16))
TURN = np.linalg.qr(RANDOM.normal(size=(16, 16)))[0]
GROUPS = RANDOM.permutation(600) % 6
X = CENTRES[GROUPS] + RANDOM.normal(size=(600, 16))
NOISE = RANDOM.normal(size=(3000, 16))

methods = pytest.mark.parametrize("method", ["elsc", "affinity"])


def clustered(folder, rows=X, count=6, method="elsc", **options):
    lcmd_dask.index(rows, folder, **options)
    return cluster(folder, count, method=method)


@pytest.mark.slow
@methods
@pytest.mark.parametrize(
    ("rows", "order"),
    [
        pytest.param(X * 1.000001, np.s_[:], id="computed again"),
        pytest.param(X, np.s_[1:], id="first row deleted"),
        pytest.param(X + NOISE[:600] / 1000, np.s_[1:], id="both"),
        pytest.param(X, np.r_[:550, 551:600], id="late row deleted"),
        pytest.param(X, np.s_[::-1], id="reversed"),
        pytest.param(X @ TURN * 3 + NOISE[:600], np.s_[:], id="another network"),
    ],
)
def test_the_same_items_keep_their_numbers(tmp_path, caplog, rows, order, method):
    before = clustered(tmp_path, method=method)
    after = update(tmp_path, rows[order]).clusters()
    np.testing.assert_array_equal(after.labels, before.labels[order])
    if method == "affinity":
        np.testing.assert_array_equal(np.arange(600)[order][after.exemplars], before.exemplars)
    assert "WARNING" not in caplog.text


def test_row_numbers_that_shift_onto_other_whole_groups_are_seen_through(tmp_path):
    rows = CENTRES[np.arange(600) % 6] + NOISE[:600]
    before = clustered(tmp_path, rows)
    np.testing.assert_array_equal(update(tmp_path, rows[1:]).clusters().labels, before.labels[1:])


def test_items_on_the_borders_keep_their_numbers_too(tmp_path):
    pixels = load_digits().data[:900]
    before = clustered(tmp_path, pixels, 10)
    after = update(tmp_path, pixels[1:] * 1.000001).clusters()
    np.testing.assert_array_equal(after.labels, before.labels[1:])


@pytest.mark.parametrize("matrix", [False, True])
def test_items_that_cannot_be_recognised_are_clustered_afresh(tmp_path, caplog, matrix):
    old, new = (cdist(X, X), cdist(X[1:], X[1:])) if matrix else (X, X[1:] @ TURN)
    clustered(tmp_path, old)
    assert adjusted_rand_score(GROUPS[1:], update(tmp_path, new).clusters().labels) == 1
    assert "clustered afresh" in caplog.text and "have another cluster number" in caplog.text


def test_an_item_that_has_moved_to_another_group_is_a_warning(tmp_path, caplog):
    before, other = clustered(tmp_path).labels, np.flatnonzero(GROUPS[0] != GROUPS)[0]
    after = update(tmp_path, add=X[other, None] + NOISE[:1], ids=["0"]).clusters().labels
    np.testing.assert_array_equal(after, np.r_[before[other], before[1:]])
    assert "1 of 600 earlier items have another cluster number" in caplog.text


@pytest.mark.slow
@methods
@pytest.mark.parametrize("mode", ["auto", "candidates"])
@pytest.mark.parametrize("sizes", [(60, 0), (20, 40), (300, 150)], ids=str)
def test_each_far_new_group_is_a_cluster(tmp_path, caplog, sizes, mode, method):
    before = clustered(tmp_path, method=method, mode=mode).labels
    groups = np.r_[np.repeat([6, 7], sizes), GROUPS[:30]]
    after = update(tmp_path, add=CENTRES[groups] + NOISE[: len(groups)]).clusters()
    np.testing.assert_array_equal(after.labels[:600], before)
    assert adjusted_rand_score(np.r_[GROUPS, groups], after.labels) == 1
    assert f"{sum(sizes)} items fit no cluster" in caplog.text
    if method == "affinity":
        assert after.labels[after.exemplars].tolist() == list(range(groups.max() + 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "like"),
    [
        pytest.param(X[0] + NOISE[:60] / 50, np.zeros(60, int), id="a burst of copies"),
        pytest.param(
            CENTRES[np.tile(GROUPS, 5)] + NOISE, np.arange(3000) % 600, id="five times more"
        ),
    ],
)
def test_more_of_the_same_makes_no_cluster(tmp_path, rows, like):
    before = clustered(tmp_path).labels
    np.testing.assert_array_equal(update(tmp_path, add=rows).clusters().labels[600:], before[like])


def test_a_jobs_numbers_last_through_a_new_class_and_new_settings(tmp_path):
    def night(rows, clusters=6, top=100):
        np.save(tmp_path / "a.npy", rows)
        (job := tmp_path / "job.toml").write_text(
            f'store = "s"\ninputs = "a.npy"\nclustering.clusters = {clusters}\nsettings.top = {top}'
        )
        warnings = " ".join(lcmd_dask.run(job)["warnings"])
        return Index(tmp_path / "s").clusters().labels, warnings

    first, grown = night(X)[0], np.vstack([X, CENTRES[6] + NOISE[:150]])
    labels, warnings = night(grown)
    np.testing.assert_array_equal(labels, np.r_[first, [6] * 150])
    assert "there are 7 now, though 6 were asked for" in warnings
    np.testing.assert_equal(night(grown), (labels, ""))
    np.testing.assert_equal(night(grown[1:], top=20), (labels[1:], ""))
    finer, warnings = night(grown[1:], clusters=8, top=20)
    assert finer.max() == 7 and (lost := np.count_nonzero(finer != labels[1:])) <= 75
    assert f"{lost} of 749 earlier items have another" in warnings


@given(arrays(int, (12, 3), elements=st.integers(-1, 11)), arrays(bool, 12))
def test_closed_groups_against_a_plain_reference(targets, inside):
    kept = set(np.flatnonzero(inside))
    while leaving := {node for node in kept if sum(t in kept for t in targets[node]) < 2}:
        kept -= leaving
    parts = [{node} for node in kept]
    for node, target in ((n, t) for n in kept for t in targets[n] if t in kept):
        joined = [part for part in parts if {node, target} & part]
        parts = [part for part in parts if part not in joined] + [set().union(*joined)]
    groups = find_closed_groups(targets, inside)
    found = {frozenset(np.flatnonzero(groups == group)) for group in groups if group >= 0}
    assert found == set(map(frozenset, parts))


@given(*[arrays(float, (9, 2), elements=st.integers(0, 5))] * 2, st.sampled_from([0, 1.2]))
def test_same_points_against_all_distances(points, others, within):
    found, near = (
        match_points(points, others, np.arange(9), within),
        cdist(points, others) <= within,
    )
    np.testing.assert_array_equal(found >= 0, near.any(axis=1))
    assert near[found >= 0, found[found >= 0]].all()
    np.testing.assert_array_equal(found == np.arange(9), near.diagonal())
