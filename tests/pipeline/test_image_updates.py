"""Querying and updating stores of images."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.distance import cdist

import lcmd_dask
from lcmd_dask import LcmdError, update
from lcmd_dask.images import in_memory
from lcmd_dask.images.catalogue import open_images
from tests.support.internals import snapshot_of
from tests.support.pictures import (
    TINTS,
    assert_classes_lead,
    column,
    kind_of,
    missing,
    photo,
    photos,
    save,
    silhouette,
    silhouettes,
    skipped,
    vector_file,
    vectors,
)
from tests.support.samples import assert_well_formed, files_under

# Enough of each class that the lists are shorter than the collection, so it updates in place.
MANY, FEW = 45, 5


@pytest.fixture
def reads(monkeypatch):
    """A function that gives the names of the files described since it was last called."""
    paths, read = [], in_memory.read_image_bytes
    monkeypatch.setattr(
        in_memory, "read_image_bytes", lambda *file: paths.append(file[0]) or read(*file)
    )

    def drain():
        names = sorted(Path(path).name for path in paths)
        paths.clear()
        return names

    return drain


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


def counts(index):
    return [index.info()["change"][key] for key in ("added", "changed", "removed", "rebuilt")]


def assert_settled(store, inputs, reads):
    before = files_under(store)
    reads()
    update(store, inputs)
    assert files_under(store) == before and reads() == []


def assert_as_if_built(index, fresh):
    assert sorted(index.ids) == sorted(fresh.ids)
    assert skipped(index) == skipped(fresh) and missing(index) == missing(fresh)
    for name in ("image_paths", "image_stamps"):
        assert column(index, name) == column(fresh, name)
    ours, theirs = column(index, "features"), column(fresh, "features")
    for item in index.ids:
        np.testing.assert_array_equal(ours[item][:256], theirs[item][:256])
    assert_well_formed(index, min(100, len(index) - 1))


def test_queries_may_be_files_folders_or_manifests(lcmd, tmp_path, store):
    index = lcmd_dask.index(silhouettes(tmp_path / "in"), store)
    asked = tmp_path / "asked"
    files = [save(silhouette(kind, 99), asked / kind / "q.png") for kind in ("four", "seven")]
    (asked / "empty.png").touch()
    (asked / "list.csv").write_text("id,path\nx,four/q.png\ny,seven/q.png\n")
    together = index.query(asked, top=5)
    assert list(together.queries) == ["four/q.png", "seven/q.png"]
    assert [set(map(kind_of, items)) for items in together.items] == [{"four"}, {"seven"}]
    for inputs, options, names in [
        (files, {}, list(map(str, files))),
        (files, {"ids": ["a", "b"]}, ["a", "b"]),
        (asked / "list.csv", {}, ["x", "y"]),
        (str(files[1]), {}, ["q.png"]),
    ]:
        matches = index.query(inputs, top=5, **options)
        assert list(matches.queries) == names
        np.testing.assert_array_equal(matches.scores, together.scores[-len(names) :])
    code, out, _ = lcmd("query", store, tmp_path / "in" / "three" / "2.png", "--top", 1)
    assert code == 0 and out.split()[4:7] == ["2.png", "1", "three/2.png"]

    for inputs, message in [
        (asked / "empty.png", "empty.png: the file is empty"),
        (asked / "lost.png", "lost.png: no such file"),
        (np.ones((2, 3)), "made from images"),
    ]:
        with pytest.raises(LcmdError, match=message):
            index.query(inputs)
    with pytest.raises(LcmdError, match="is images, but the store was made from array"):
        lcmd_dask.index(np.eye(5, 3), tmp_path / "other").query(asked)


@pytest.mark.parametrize("mode", ["auto", "candidates"])
def test_a_query_may_lack_measures(tmp_path, store, mode):
    folder = photos(tmp_path / "in", MANY)
    text = vector_file(tmp_path / "text.parquet", open_images(folder).ids)
    index = lcmd_dask.index([text, folder], store, measures="colour", mode=mode)
    image, vector = save(photo("green", 7), tmp_path / "q.png"), vectors(["green/q"])[0]
    for inputs in (image, vector, [image, vector]):
        matches = index.query(inputs, top=10)
        assert set(map(kind_of, matches.items[0])) == {"green"}
        assert (matches.scores > 0).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("each", "options", "rebuilt"),
    [(MANY, {}, False), (MANY, {"mode": "candidates"}, False), (FEW, {"preset": "paper"}, True)],
)
def test_an_update_reads_only_what_has_changed(
    build, tmp_path, store, reads, each, options, rebuilt
):
    folder = photos(tmp_path / "in", each)
    for name in ("still-broken.png", "red/mended.png", "broken-and-gone.png"):
        (folder / name).touch()
    lcmd_dask.index(folder, store, measures="colour", **options)
    assert_settled(store, folder, reads)

    save(photo("blue", 1), folder / "blue" / "new.png")
    save(photo("red", 2), folder / "red" / "mended.png")
    save(photo("green", 3), folder / "green" / "3.png")
    (folder / "green" / "1.png").unlink()
    (folder / "broken-and-gone.png").unlink()
    (folder / "red" / "2.png").write_text("spoilt")
    (folder / "new-and-broken.png").touch()
    index = update(store, folder)
    assert reads() == ["2.png", "3.png", "mended.png", "new-and-broken.png", "new.png"]
    assert counts(index) == [2, 1, 2, rebuilt]
    assert list(index.ids) == sorted(index.ids)
    assert_as_if_built(index, build(folder, measures="colour", **options))
    assert_classes_lead(index, depth=3)
    assert_settled(store, folder, reads)


@pytest.mark.parametrize("each", [FEW, MANY])
def test_skipped_and_moved_files_are_noted_once(tmp_path, store, reads, each):
    folder = photos(tmp_path / "in", each)
    ranks = snapshot_of(lcmd_dask.index(folder, store, measures="colour"))["rank_rows"]
    for change, listed in [
        (lambda: (folder / "bad.png").touch(), ["bad.png"]),
        (lambda: (folder / "bad.png").write_text("still bad"), ["bad.png"]),
        (lambda: (folder / "bad.png").unlink(), []),
    ]:
        change()
        index = update(store, folder)
        assert list(skipped(index)) == listed and counts(index) == [0, 0, 0, False]
        assert snapshot_of(index)["rank_rows"] == ranks
        assert_settled(store, folder, reads)

    moved = folder.rename(tmp_path / "moved")
    save(photo("red", 1), moved / "red" / "new.png")
    index = update(store, moved)
    assert reads() == ["new.png"]
    assert all(path == f"{moved}/{item}" for item, path in column(index, "image_paths").items())
    assert_settled(store, moved, reads)


def test_a_manifest_that_points_at_another_file_of_the_same_stamp_is_a_change(tmp_path, store):
    for kind in TINTS:
        os.utime(save(photo(kind, 0), tmp_path / f"{kind}.bmp"), ns=(0, 0))
    (manifest := tmp_path / "list.csv").write_text("id,path\na,red.bmp\nb,green.bmp\n")
    lcmd_dask.index(manifest, store, measures="colour")
    manifest.write_text("id,path\na,red.bmp\nb,blue.bmp\n")
    assert counts(update(store, manifest)) == [0, 1, 0, True]


@pytest.mark.slow
@pytest.mark.parametrize("each", [FEW, MANY])
def test_added_files_get_the_ids_of_a_whole_update(lcmd, build, tmp_path, store, reads, each):
    folder = photos(tmp_path / "in", each)
    for name in ("bad.png", "worse.png"):
        (folder / name).touch()
    lcmd_dask.index(folder, store, measures="colour")
    one = save(photo("red", 1), folder / "red" / "one.png")
    save(photo("blue", 1), folder / "blue" / "more" / "two.png")
    for name in ("bad.png", "green/0.png"):
        (folder / name).unlink()
    (tmp_path / "gone.txt").write_text("bad.png\ngreen/0.png\n")
    adding = ("--add", one, "--add", folder / "blue" / "more")
    code, out, err = lcmd("update", store, *adding, "--remove", tmp_path / "gone.txt")
    assert code == 0 and "2 added, 0 changed, 1 removed" in out and "warning" not in err
    assert_as_if_built(lcmd_dask.Index(store), build(folder, measures="colour"))
    assert_settled(store, folder, reads)
    assert "nothing has changed" in lcmd("update", store, *adding)[1]

    (inbox := tmp_path / "inbox").mkdir()
    assert "nothing has changed" in lcmd("update", store, "--add", inbox)[1]
    save(photo("green", 1), inbox / "green" / "far.png")
    assert "green/far.png" in update(store, add=inbox).ids


def test_an_unmounted_or_spoilt_folder_does_not_empty_the_index(tmp_path, store):
    folder = photos(tmp_path / "in")
    text = vector_file(tmp_path / "text.parquet", open_images(folder).ids)
    lcmd_dask.index(folder, store, measures="colour")
    lcmd_dask.index([folder, text], mixed := tmp_path / "mixed", measures="colour")
    for path in sorted(folder.rglob("*.png"))[:10]:
        path.write_text("spoilt")
    (empty := tmp_path / "mount").mkdir()
    for where, inputs in [(store, empty), (store, folder), (mixed, [folder, text])]:
        with pytest.raises(LcmdError, match=r"would remove 1[05] of its 15 .*force=True"):
            update(where, inputs)
    with pytest.raises(LcmdError, match="has no images"):
        update(mixed, [empty, text])
    with pytest.raises(LcmdError, match="needs its images"):
        update(mixed, text)
    assert len(update(store, folder, force=True)) == 5
    assert missing(update(mixed, [folder, text], force=True)) == {"colour": 10, "text": 0}


def test_a_strict_update_refuses_new_and_known_faults(tmp_path, store):
    folder = photos(tmp_path / "in")
    lcmd_dask.index(folder, store, measures="colour")
    (folder / "bad.png").touch()
    for _ in range(2):
        with pytest.raises(LcmdError, match=r"bad\.png: the file is empty"):
            update(store, folder, strict=True)
        assert list(update(store, folder).skipped()) == ["bad.png"]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["auto", "candidates", "exact"])
def test_images_and_vectors_change_apart(build, tmp_path, store, reads, mode):
    folder = photos(tmp_path / "in", MANY)
    ids = list(open_images(folder).ids)
    inputs = [folder, vector_file(tmp_path / "text.parquet", ids)]
    lcmd_dask.index(inputs, store, measures="colour", mode=mode)
    reads()

    vector_file(inputs[1], [*(item for item in ids if item != "red/1.png"), "blue/unseen"])
    (folder / "green" / "1.png").unlink()
    save(photo("red", 1), folder / "red" / "new.png")
    index = update(store, inputs)
    assert reads() == ["new.png"] and counts(index) == [2, 2, 0, mode == "exact"]
    assert missing(index) == {"colour": 2, "text": 2}
    assert_as_if_built(index, build(inputs, measures="colour"))
    assert_classes_lead(index)
    assert_settled(store, inputs, reads)

    index = update(store, remove=["blue/unseen", "red/1.png", "green/1.png"])
    assert missing(index) == {"colour": 0, "text": 1}
    assert set(map(kind_of, index.query(folder / "green" / "2.png", top=9).items[0])) == {"green"}


def test_a_rebuild_copes_with_a_measure_that_no_item_has_left(tmp_path, store):
    folder = photos(tmp_path / "in")
    text = vector_file(tmp_path / "text.parquet", ["red/0.png", "red/1.png"])
    lcmd_dask.index([folder, text], store, measures="colour")
    index = update(store, remove=["red/0.png", "red/1.png"])
    assert missing(index) == {"colour": 0, "text": 13}
    assert_well_formed(index, 12)
    assert_classes_lead(index, depth=2)


def test_beside_a_matrix_a_changed_image_rebuilds(tmp_path, store, reads):
    folder = photos(tmp_path / "in")
    points = vectors(open_images(folder).ids)
    inputs = [folder, cdist(points, points)]
    index = lcmd_dask.index(inputs, store, measures="colour", metric="precomputed")
    assert kind_of(index.query(folder / "red" / "0.png").items[0, 1]) == "red"
    assert_settled(store, inputs, reads)
    (folder / "red" / "0.png").write_text("spoilt")
    assert missing(update(store, inputs)) == {"colour": 1, "array": 0}
    assert_settled(store, inputs, reads)


@pytest.mark.slow
def test_dictionaries_stay_until_most_images_are_new(tmp_path, store, reads, small_dictionaries):
    folder, tables = photos(tmp_path / "in", 1), ("dictionary_bow", "dictionary_vocabulary-tree")
    first = lcmd_dask.index(folder, store, measures=["colour", "bow", "vocabulary-tree"])
    shutil.copy(folder / "red" / "0.png", folder / "red" / "copy.png")
    save(Image.new("RGB", (9, 9), (140, 42, 28)), folder / "red" / "flat.png")
    reads()
    index = update(store, folder)
    assert reads() == ["copy.png", "flat.png"]
    assert all(snapshot_of(index)[name] == snapshot_of(first)[name] for name in tables)
    rows = column(index, "features")
    np.testing.assert_array_equal(rows["red/copy.png"], rows["red/0.png"])
    assert missing(index) == {"colour": 0, "bow": 1, "vocabulary-tree": 1}
    assert first.query(folder / "blue" / "0.png").items[0, 0] == "blue/0.png"

    for seed in (1, 2):
        save(photo("blue", seed), folder / "blue" / f"{seed}.png")
    (folder / "bad.png").touch()
    index = update(store, folder)
    assert counts(index) == [2, 0, 0, True] and list(skipped(index)) == ["bad.png"]
    assert all(snapshot_of(index)[name] != snapshot_of(first)[name] for name in tables)
    assert_settled(store, folder, reads)
