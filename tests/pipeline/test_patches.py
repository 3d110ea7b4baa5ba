"""Updates that leave patches, and their compaction."""

import re
import shutil

import numpy as np
import pytest

import lcmd_dask
from lcmd_dask import Index, compact, update
from lcmd_dask.filesystem import Folder
from tests.support.internals import snapshot_of
from tests.support.samples import assert_same_lists, assert_well_formed, files_under, overlap, sheet
from tests.support.services import ROOT
from tests.support.stores import assert_sound, tables

X = sheet(3100)
BUILT = 3000
RELEASED_RECIPE = """
import numpy as np, zarr
root = zarr.open_group("store", mode="r")
generations = root["generations"]
record = generations[max(generations.group_keys())].attrs
def table(name):
    parts = record["tables"].get(name, [])
    return np.concatenate([root[p["path"]][slice(*p["rows"])] for p in parts] or [[]])
ids, ranks = table("ids"), table("rank_rows")[:, : record["top"]]
items = np.setdiff1d(np.arange(len(ids)), table("removed"))
lists = {ids[row]: list(ids[ranks[row]]) for row in items}
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    store = tmp_path_factory.mktemp("built")
    lcmd_dask.index(X[:BUILT], store, mode="candidates")
    lcmd_dask.cluster(store, 4)
    return store


@pytest.fixture
def store(built, tmp_path):
    return shutil.copytree(built, tmp_path / "store")


def crowd(count=45):
    """So many of one place that their removal leaves the lists around it short."""
    return np.argsort(np.linalg.norm(X[:BUILT] - X[0], axis=1))[:count]


def nights(store, **options):
    update(store, add=X[BUILT : BUILT + 20], **options)
    update(store, remove=[*crowd(), BUILT + 1], **options)
    return update(store, add=X[BUILT + 20 : BUILT + 40], remove=[BUILT + 2], **options)


def lists_of(index):
    return dict(zip(index.ids, index.ids[index.ranks()[0]].tolist(), strict=True))


def test_a_patch_gives_the_lists_of_an_update_and_writes_little(store, built, tmp_path):
    other, before = shutil.copytree(built, tmp_path / "other"), files_under(store)
    change = {"add": X[BUILT : BUILT + 10], "remove": crowd()}
    patched, updated = update(store, **change, patch=True), update(other, **change)
    assert (patched.info()["patches"], updated.info()["patches"]) == (1, 0)
    assert_same_lists(patched, updated)
    np.testing.assert_array_equal(patched.clusters().labels, updated.clusters().labels)
    written = sum(len(data) for path, data in files_under(store).items() if path not in before)
    assert written < sum(map(len, before.values())) / 20


def test_many_patches_give_nearly_the_lists_of_as_many_updates(store, built, tmp_path):
    patched, updated = nights(store, patch=True), nights(shutil.copytree(built, tmp_path / "other"))
    assert_well_formed(patched, 100)
    assert overlap(patched.ranks()[0], updated.ranks()[0]) > 0.995


def test_compaction_changes_no_answer(store, lcmd):
    patched = nights(store, patch=True)
    assert lcmd("compact", store)[:2] == (0, f"{store}: patches folded in: 3\n")
    after, some = Index(store), ["5", str(BUILT + 30), "5", str(crowd(50)[-1])]
    assert after.info()["patches"] == 0
    assert lcmd_dask.generations(store)[-1]["made_by"] == "compact"
    assert_same_lists(patched, after)
    assert patched.lookup(some).table() == after.lookup(some).table()
    assert patched.query(X[-5:]).table() == after.query(X[-5:]).table()
    np.testing.assert_array_equal(patched.clusters().labels, after.clusters().labels)
    assert compact(store).info()["generation"] == after.info()["generation"]
    expected = lists_of(after)
    lcmd_dask.rollback(store)
    lcmd_dask.prune(store, keep=1)
    assert_sound(store)
    assert Index(store).info()["patches"] == 3
    assert lists_of(Index(store)) == expected


@pytest.mark.parametrize("change", [{"add": X[-2:]}, {"remove": []}], ids=["added", "nothing"])
def test_an_update_without_the_flag_leaves_no_patches(store, change):
    update(store, add=X[BUILT : BUILT + 5], patch=True)
    assert update(store, **change).info()["patches"] == 0
    assert not [name for name in tables(store) if "patch" in name]


@pytest.mark.slow
def test_patches_are_compacted_when_due_and_small_parts_are_joined(store, tune):
    tune(max_patches=8)
    pending = [update(store, add=X[[BUILT + n]], patch=True).info()["patches"] for n in range(10)]
    assert pending == [*range(1, 9), 0, 1]
    index = Index(store)
    assert {len(snapshot_of(index)[name].parts) for name in ("ids", "features", "walk_rows")} == {3}
    assert list(index.query(X[BUILT : BUILT + 10]).items[:, 0]) == list(index.ids[BUILT:])
    assert update(store, add=sheet(600, seed=1), patch=True).info()["patches"] == 0


def test_a_whole_collection_is_not_copied_for_a_few_new_rows(store, monkeypatch):
    written, put = [], Folder.put

    def counting(folder, key, data, **options):
        written.append(len(data) * ("/input-" in key))
        put(folder, key, data, **options)

    monkeypatch.setattr(Folder, "put", counting)
    index = update(store, X[: BUILT + 3], patch=True)
    assert 0 < sum(written) < X.nbytes / 20
    assert list(index.query(X[BUILT : BUILT + 3]).items[:, 0]) == list(index.ids[BUILT:])


@pytest.mark.slow
def test_the_recipes_for_zarr_alone(store, monkeypatch):
    monkeypatch.chdir(store.parent)
    plain, patching = re.findall(
        r"^```python\n(.*?)^```", (ROOT / "docs/store.md").read_text(), re.M | re.S
    )
    expected = lists_of(nights(store, patch=True))
    for recipe in (RELEASED_RECIPE, plain):
        with pytest.raises(KeyError, match="lcmd compact"):
            exec(recipe, {})
    exec(plain.partition("\nids, ranks =")[0] + patching, names := {})
    assert names["lists"] == expected
    compact(store)
    for recipe in (RELEASED_RECIPE, plain):
        exec(recipe, names := {})
        assert names["lists"] == expected


def test_a_job_can_patch(store, tmp_path):
    np.save(tmp_path / "array.npy", X[: BUILT + 5])
    job = 'store = "store"\ninputs = "array.npy"\nsettings.mode = "candidates"\n'
    for more, action, patches in (
        ("patch = true", "updated", 1),
        ("patch = true", "unchanged", 1),
        ("", "updated", 0),
    ):
        (tmp_path / "job.toml").write_text(job + more)
        assert lcmd_dask.run(tmp_path / "job.toml")["action"] == action
        assert Index(store).info()["patches"] == patches
