"""Images in archives: all are read, their ids never move, and their labels come with them."""

import io
import tarfile
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import lcmd_dask
from lcmd_dask.images.annotations import resolve_packed_labels
from lcmd_dask.images.archives import KnownImages
from lcmd_dask.images.catalogue import open_images, read_image_bytes
from tests.io.test_columns import saved
from tests.support.internals import snapshot_of
from tests.support.samples import assert_same_lists


def picture(seed):
    pixels = np.random.default_rng(seed).integers(0, 255, (8, 8, 3), np.uint8)
    Image.fromarray(pixels).save(data := io.BytesIO(), "png")
    return data.getvalue()


def pictures(first, count=4, name="{}.png"):
    return [(name.format(number), picture(first + number)) for number in range(count)]


def write(path, members):
    """A member whose data is text is a hard link to the member of that name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in members:
                archive.writestr(name, data)
        return path
    with tarfile.open(path, "w" if path.suffix == ".tar" else "w:gz") as archive:
        for name, data in members:
            entry = tarfile.TarInfo(name)
            if isinstance(data, str):
                entry.type, entry.linkname, data = tarfile.LNKTYPE, data, b""
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return path


def contents(rows):
    return {item: read_image_bytes(path) for item, path, _ in rows}


@pytest.mark.parametrize("name", ["a.tgz", "a.tar.gz"])
def test_a_gzipped_tar_ranks_as_a_plain_one(tmp_path, build, name):
    members = pictures(0, 8)
    index = build(write(tmp_path / name, members), measures="colour")
    assert_same_lists(index, build(write(tmp_path / "a.tar", members), measures="colour"))
    assert contents(list(open_images(tmp_path / name).rows())[::-1]) == dict(members)


def test_no_member_of_a_tar_is_lost(tmp_path, build):
    first = write(tmp_path / "a.tar", [*pictures(0, 2), ("link.png", "1.png"), ("lost.png", "x")])
    second = write(tmp_path / "b.tar", pictures(10, 3))
    (tmp_path / "all.tar").write_bytes(first.read_bytes() + second.read_bytes())
    index = build(tmp_path / "all.tar", measures="colour")
    assert list(index.skipped()) == ["lost.png"]
    found = contents(file for file in snapshot_of(index).iter_image_files() if file[0] in index)
    assert sorted(found.values()) == sorted(map(picture, [0, 1, 1, 10, 11, 12]))
    assert (found["0.png"], found["all.tar/0.png"]) == (picture(0), picture(10))


def test_a_zip_with_unflagged_names_keeps_the_ids_that_a_store_has(tmp_path):
    file = write(tmp_path / "a.zip", pictures(0, 1, "caf??.png"))
    file.write_bytes(file.read_bytes().replace(b"caf??", "café".encode()))
    ((item, path, stamp),) = open_images(file).rows()
    assert item == "café.png"
    garbled = "café".encode().decode("cp437")
    known = KnownImages(lambda: [(f"{garbled}.png", path.replace("café", garbled), stamp)])
    assert list(open_images(file, known=known).ids) == [f"{garbled}.png"]


@given(st.lists(st.sets(st.integers(0, 3), min_size=1), min_size=2, max_size=5), st.booleans())
def test_ids_never_move_or_collide(tmp_path_factory, nights, moving):
    root, stored, earlier = tmp_path_factory.mktemp("nights"), [], {}
    for night, present in enumerate(nights):
        folder = root / str(night * moving)
        for file in folder.glob("*"):
            file.unlink()
        for n in present:
            members = [*pictures(10 * n, 2), (f"only{n}.png", picture(10 * n + 2))]
            write(folder / f"{n}.{['tar', 'zip'][n % 2]}", members)
        stored = list(open_images(folder, known=KnownImages(stored.copy)).rows())
        ids = {data: item for item, data in contents(stored).items()}
        assert len(ids) == 3 * len(present) and {f"only{n}.png" for n in present} < {*ids.values()}
        assert all(ids[data] == earlier[data] for data in ids.keys() & earlier.keys())
        earlier = ids


def test_added_archives_replace_nothing(tmp_path):
    store, data = tmp_path / "store", tmp_path / "data"
    lcmd_dask.index(write(data / "b/0.tar", pictures(0)), store, measures="colour")
    added = [write(data / day / "0.tar", pictures(first)) for day, first in (("a", 10), ("c", 20))]
    index = lcmd_dask.update(store, add=added)
    expected = contents(snapshot_of(index).iter_image_files())
    assert len(set(expected.values())) == 12 and expected["0.png"] == picture(0)
    for again in ({"add": added[0]}, {"inputs": data}):
        assert lcmd_dask.update(store, **again).info()["generation"] == 2
    (data / "b/0.tar").unlink()
    rebuilt = contents(
        snapshot_of(lcmd_dask.index(data, store, measures="colour")).iter_image_files()
    )
    assert len(rebuilt) == 8 and rebuilt.items() < expected.items()


def given_labels(index, labels):
    table = index.label(labels)
    return dict(zip(table["item"].to_pylist(), table["given"].to_pylist(), strict=True))


@pytest.mark.parametrize("suffix", [".zip", ".tar", ".tgz"])
def test_class_folders_and_class_members_are_labels(tmp_path, build, suffix):
    members = [*pictures(0, 2, "train/cat/{}.png"), *pictures(2, 2, "test/dog/{}.png")]
    file = write(tmp_path / f"folders{suffix}", members)
    expected = {name: name.split("/")[1] for name, _ in members}
    assert given_labels(build(file, measures="colour"), file) == expected
    for shard in (0, 1):
        classes = [(f"{n}.cls", b"%d\n" % (shard + 2 * n)) for n in range(2)]
        write(tmp_path / f"shards/{shard}{suffix}", [*pictures(10 * shard, 3), *classes])
    index = build(tmp_path / "shards", measures="colour")
    labels = given_labels(index, tmp_path / "shards")
    assert list(labels.values()) == ["0", "2", None, "1", "3", None]
    assert given_labels(index, tmp_path / f"shards/1{suffix}")["0.png"] is None


def test_the_table_beside_each_tar_has_attributes_and_labels(tmp_path, build):
    for shard in (0, 1):
        write(tmp_path / f"in/{shard}.tar", pictures(10 * shard, 3, f"{shard}0{{}}.png"))
        keys = [f"{shard}0{n}" for n in (9, 2, 1, 0)]
        columns = {"url": list("wxyz"), "key": keys, "width": [0, 30, 20, 10], "label": [*"-aab"]}
        saved(tmp_path / f"in/{shard}.parquet", columns)
    index = build(tmp_path / "in", measures="colour", attributes="width")
    assert sorted(index.query(picture(0), where={"width": 30}).items[0]) == ["002.png", "102.png"]
    assert "".join(given_labels(index, tmp_path / "in").values()) == "baabaa"
    assert given_labels(index, f"{tmp_path}/in:width")["101.png"] == "20"


def test_the_images_of_one_sample_share_its_class(tmp_path):
    members = [*pictures(0, 2, "{}.left.png"), *pictures(2, 2, "{}.right.png")]
    archive = write(tmp_path / "a.tar", [*members, ("0.cls", b"7"), ("1.cls", b"8")])
    column = resolve_packed_labels(archive)
    classes = dict(zip(column.keys.to_pylist(), column.values.to_pylist(), strict=True))
    assert classes == {name: "78"[int(name[0])] for name, _ in members}
