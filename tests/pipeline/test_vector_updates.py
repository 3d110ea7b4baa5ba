"""Updates against rebuilds."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.spatial.distance import cdist

import lcmd_dask
from lcmd_dask import Index, LcmdError, update
from tests.support.internals import snapshot_of
from tests.support.samples import (
    assert_same_lists,
    assert_well_formed,
    blobs,
    files_under,
    overlap,
    sheet,
)

X = sheet(1200)
IDS = np.array([f"item {number}" for number in range(1200)], object)
both_modes = pytest.mark.parametrize("mode", ["exact", "candidates"])


def store_of(index):
    return index.info()["store"]


def change(index):
    return tuple(index.info()["change"][key] for key in ("added", "changed", "removed", "rebuilt"))


def agreement(first, second, top=30):
    assert list(first.ids) == list(second.ids)
    return overlap(first.ranks()[0][:, :top], second.ranks()[0][:, :top])


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"mode": "candidates"}, {"reverse": True}], ids=str)
def test_added_changed_and_removed_items_are_found(build, options):
    before = build(X[:1100], ids=IDS[:1100], **options)
    now, kept = X.copy(), np.random.default_rng(0).permutation(np.arange(40, 1200))
    now[50:55] = sheet(5, seed=1)
    after = update(store_of(before), now[kept], ids=IDS[kept])
    assert change(after) == (100, 5, 40, False)
    assert_well_formed(after, 100)
    assert agreement(after, build(now[kept], ids=IDS[kept], **options)) > 0.8
    assert after.query(now[50]).items[0, 0] == "item 50"
    assert set(after.query(X[:40]).items.ravel()) <= set(IDS[kept])
    assert_well_formed(before, 100)
    assert not lcmd_dask.verify(store_of(after))["faults"]


def test_new_items_enter_the_old_lists_as_often_as_in_a_rebuild(build):
    after = update(store_of(build(X[:1100], mode="candidates")), add=X[1100:])
    shares = [np.mean(index.ranks()[0][:1100, :20] >= 1100) for index in (after, build(X))]
    assert shares[0] == pytest.approx(shares[1], rel=0.25)
    assert list(after.ids[-2:]) == ["1198", "1199"]


def test_a_new_class_keeps_together(build):
    strangers = 3 + sheet(150, seed=2) / 5
    after = update(store_of(build(X, mode="candidates")), add=strangers)
    assert (after.ranks()[0][1200:] >= 1200).all()
    assert overlap(after.ranks()[0][1200:, :10] - 1200, build(strangers).ranks()[0][:, :10]) > 0.75


@pytest.mark.slow
@both_modes
def test_lists_that_run_short_are_filled_again(build, mode):
    store = store_of(build(X, ids=IDS, **({"mode": mode} if mode != "exact" else {})))
    gone = np.argsort(cdist(X[:1], X)[0])[1:200]
    after = update(store, remove=IDS[gone])
    assert change(after) == (0, 0, 199, False)
    assert_well_formed(after, 100)
    kept = np.setdiff1d(np.arange(1200), gone)
    assert agreement(after, build(X[kept], ids=IDS[kept])) > 0.85


def test_with_nothing_changed_nothing_is_written(build, tmp_path):
    vectors, matrix = build(X, ids=IDS), build(cdist(X[:300], X[:300]))
    before = files_under(tmp_path)
    update(store_of(vectors), X[::-1], ids=IDS[::-1])
    update(store_of(vectors), add=X[:5], ids=IDS[:5], remove=["never there"])
    update(store_of(matrix), cdist(X[:300], X[:300]))
    assert files_under(tmp_path) == before


@pytest.mark.slow
def test_a_small_update_shares_most_of_the_store(build, tmp_path):
    vectors = sheet(8001)
    store = store_of(build(vectors[:8000]))
    before = sum(map(len, files_under(tmp_path).values()))
    assert_well_formed(update(store, vectors), 100)
    assert sum(map(len, files_under(tmp_path).values())) < 1.2 * before
    lcmd_dask.prune(store, keep=1)
    assert not lcmd_dask.verify(store)["faults"]


@pytest.mark.slow
@both_modes
@pytest.mark.parametrize("whole", [True, False])
def test_much_change_is_a_rebuild(build, mode, whole):
    options = {"mode": mode} if mode != "exact" else {}
    store = store_of(build([X[:800], X[:800, :4]], ids=IDS[:800], **options))
    assert change(update(store, remove=IDS[:100])) == (0, 0, 100, False)
    rows = slice(100 if whole else 800, None)
    after = update(store, **{"inputs" if whole else "add": [X[rows], X[rows, :4]]}, ids=IDS[rows])
    assert change(after) == (400, 0, 0, True) and "62% of" in after.info()["change"]["reason"]
    fresh = build([X[100:], X[100:, :4]], ids=IDS[100:], **options)
    assert agreement(after, fresh) > (0.999 if whole else 0.98)
    assert change(update(store, remove=IDS[100:101])) == (0, 0, 1, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"preset": "paper"}, {"top": 10**4}, {"mode": "exact"}], ids=str
)
def test_some_stores_are_always_rebuilt(build, options):
    after = update(store_of(build(X[:299], **options)), X[:300])
    assert change(after) == (1, 0, 0, True)
    assert_same_lists(after, build(X[:300], **options))


def test_a_matrix_is_rebuilt_whole_or_thinned(build):
    matrix = cdist(X[:300], X[:300])
    store = store_of(build(matrix[:290, :290]))
    assert_same_lists(update(store, matrix), build(matrix))
    with pytest.raises(LcmdError, match="give the whole collection"):
        update(store, add=matrix[:1])
    assert_well_formed(update(store, remove=range(10)), 100)
    thinned = update(store, remove=range(10, 100))
    assert 40 < thinned.info()["top"] < 100
    assert_well_formed(thinned, thinned.info()["top"])
    assert thinned.query(matrix[150, 100:]).items[0, 0] == "150"


def test_removing_most_items_needs_force(build, tmp_path):
    store = store_of(build(X[:400]))
    before = files_under(tmp_path)
    for arguments in ({"inputs": X[:199]}, {"remove": range(201)}):
        with pytest.raises(LcmdError, match=r"remove 201 of its 400 items.*force=True"):
            update(store, **arguments)
    with pytest.raises(LcmdError, match="at least 2 items"):
        update(store, remove=range(399), force=True)
    assert files_under(tmp_path) == before
    assert_well_formed(update(store, remove=range(397), force=True), 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "give either"),
        ({"inputs": X, "add": X}, "give either"),
        ({"add": X[:3]}, "has no ids"),
        ({"add": X[:1], "ids": ["item 0"], "remove": ["item 0"]}, "both added and removed"),
        ({"add": X[:1, :3], "ids": ["a"]}, "have 3 dimensions"),
        ({"add": X[:1] * np.nan, "ids": ["a"]}, "row 0 has a NaN"),
    ],
)
def test_bad_updates_are_refused(build, arguments, message):
    with pytest.raises(LcmdError, match=message):
        update(store_of(build(X[:50], ids=IDS[:50])), **arguments)


@pytest.mark.slow
@pytest.mark.parametrize("added", [60, 300], ids=["update", "rebuild"])
@pytest.mark.parametrize("method", ["elsc", "affinity"])
def test_clusters_keep_their_numbers_and_take_new_items(build, added, method):
    vectors, labels = blobs(600 + added, spread=0.5)
    store = store_of(build(vectors[:600]))
    before = lcmd_dask.cluster(store, 6, method=method)
    after = update(store, vectors).clusters()
    np.testing.assert_array_equal(after.labels, before.labels[labels])
    if method == "affinity":
        np.testing.assert_array_equal(after.exemplars, before.exemplars)


@pytest.mark.slow
def test_the_command_with_workers_matches_threads(lcmd, build, tmp_path):
    store = store_of(build(X[:900], mode="candidates"))
    shutil.copytree(store, tmp_path / "copy")
    np.save(tmp_path / "new.npy", X[900:1100])
    (tmp_path / "gone.txt").write_text("3\n5\n")
    flags = ["--add", tmp_path / "new.npy", "--remove", tmp_path / "gone.txt", "--workers", "2"]
    code, out, _ = lcmd("update", store, *flags)
    assert code == 0 and "updated to 1,098 items (200 added, 0 changed, 2 removed)" in out
    assert_same_lists(Index(store), update(tmp_path / "copy", add=X[900:1100], remove=[3, 5]))
    assert "nothing has changed" in lcmd("update", store, "--remove", tmp_path / "gone.txt")[1]


def exact_recall(index, vectors, rows):
    """Of the stored neighbour lists of some items."""
    snapshot = snapshot_of(index)
    ids = snapshot["ids"].read().astype(int)
    found = ids[
        snapshot["neighbour_rows"].take(snapshot.ids_to_rows(list(map(str, rows))))[:, :100]
    ]
    return overlap(np.argsort(cdist(vectors[rows], vectors), axis=1)[:, 1:101], found)


@pytest.mark.slow
@pytest.mark.parametrize("batches", [[300], [30] * 4, [2800]], ids=str)
def test_a_new_class_that_scatters_over_the_cells_finds_itself(build, batches):
    random = np.random.default_rng(0)
    centres = random.normal(0, 0.7, (5, 256))
    classes = np.r_[np.arange(10_000) % 4, [4] * sum(batches)]
    vectors = (centres[classes] + random.normal(size=(len(classes), 256))).astype(np.float32)
    store = store_of(build(vectors[:10_000]))
    for rows in np.split(vectors[10_000:], np.cumsum(batches)[:-1]):
        index = update(store, add=rows)
    search, last = index.info()["search"], np.arange(len(vectors))[-batches[-1] :][:100]
    assert not change(index)[3] and (recall := exact_recall(index, vectors, last)) > 0.95
    assert search["added_recall"] == pytest.approx(recall, abs=0.03)
    whole = exact_recall(index, vectors, np.arange(0, len(vectors), 40))
    assert search["recall"] == pytest.approx(whole, abs=0.03)
    query = centres[4] + random.normal(size=256)
    nearest = np.argmin(cdist([query], vectors))
    assert str(nearest) in index.query(query).items[0]


@pytest.mark.slow
def test_a_poor_recall_of_new_items_is_shown(build, caplog, lcmd):
    vectors = np.random.default_rng(0).normal(size=(8200, 64)).astype(np.float32)
    vectors[:8000] += 20 * np.eye(64, dtype=np.float32)[np.arange(8000) % 64]
    index = update(store_of(build(vectors[:8000])), add=vectors[8000:8020] * 30)
    recall = exact_recall(
        index, np.vstack([vectors[:8000], vectors[8000:8020] * 30]), np.arange(8000, 8020)
    )
    shown = index.info()["search"]["added_recall"]
    assert shown == pytest.approx(recall, abs=0.01) and shown < 0.9
    assert f"{shown:.3f} for the new items" in caplog.text
    assert f"{shown:.3f} for the items added last" in lcmd("info", store_of(index))[1]


@pytest.mark.parametrize("name", ["gone.txt", "gone.csv", "header.csv", "gone.parquet", "gone.npy"])
def test_an_empty_list_removes_nothing(build, tmp_path, name):
    (tmp_path / name).write_text("id\n" if name == "header.csv" else "")
    if name.endswith(".npy"):
        np.save(tmp_path / name, np.array([], str))
    if name.endswith(".parquet"):
        pq.write_table(pa.table({"id": pa.array([], pa.string())}), tmp_path / name)
    store = store_of(build(X[:50]))
    assert update(store, remove=tmp_path / name).info()["generation"] == 1
    assert change(update(store, add=X[50:52], remove=tmp_path / name))[:3] == (2, 0, 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["new.npy", "new.csv", "header.csv", "new.parquet"])
def test_an_empty_list_adds_nothing(build, tmp_path, name):
    (tmp_path / name).write_text("id,a,b\n" if name == "header.csv" else "")
    if name.endswith(".npy"):
        np.save(tmp_path / name, X[:0])
    if name.endswith(".parquet"):
        pq.write_table(pa.table({"id": ["a"], "v": [X[0]]})[:0], tmp_path / name)
    store = store_of(build(X[:50], ids=IDS[:50]))
    np.save(tmp_path / "one.npy", IDS[:1].astype(str))
    assert change(update(store, add=tmp_path / name, remove=tmp_path / "one.npy"))[:3] == (0, 0, 1)
    with pytest.raises(LcmdError, match=name):
        update(store, tmp_path / name)
    with pytest.raises(LcmdError, match=name):
        update(store_of(build([X[:50], X[:50]])), add=[tmp_path / name, X[50:52]])
