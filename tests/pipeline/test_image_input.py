"""Finding, decoding and skipping files."""

import os
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageOps

import lcmd_dask
from lcmd_dask import LcmdError
from lcmd_dask.errors import UnusableImageError
from lcmd_dask.images import catalogue, descriptors
from lcmd_dask.images.catalogue import open_images
from lcmd_dask.images.descriptors import parse_image_measures
from lcmd_dask.images.in_memory import file_image_loaders
from lcmd_dask.images.shapes import DEFAULT_SHAPE_MEASURES
from tests.support.internals import snapshot_of
from tests.support.pictures import (
    assert_classes_lead,
    column,
    lists,
    photo,
    photos,
    save,
    silhouette,
    silhouettes,
    skipped,
)
from tests.support.samples import assert_same_lists, assert_well_formed

ODD_NAMES = [
    "crème brûlée.png",
    "cre\u0300me.png",
    'a, "b" it\'s.png',
    "#1 100%25?.png",
    "🌿/🌿.png",
    "LOUD.JPG",
    " padded .jpeg",
    "=1+1.png",
    "folder.png/deep/er.tiff",
]


@pytest.fixture
def folder(tmp_path):
    return photos(tmp_path / "photos")


def test_silhouettes_are_recognised_and_ranked(lcmd, tmp_path):
    code, out, err = lcmd("index", silhouettes(tmp_path / "in"), "--out", tmp_path / "store")
    assert (code, "15 items" in out) == (0, True)
    assert "look like silhouettes" in err
    assert all(f"--measure {name}" in err for name in DEFAULT_SHAPE_MEASURES)
    assert_classes_lead(lcmd_dask.Index(tmp_path / "store"))


def test_ids_are_the_exact_paths_and_other_files_are_passed_over(build, tmp_path):
    for number, name in enumerate(ODD_NAMES):
        save(photo("red", number), tmp_path / "é #" / name)
    for name in (".DS_Store", "._LOUD.JPG", "Thumbs.db", "notes.txt", "labels.csv"):
        (tmp_path / "é #" / name).write_bytes(b"\0\5\x16\7")
    save(photo("red", 0), tmp_path / "é #" / ".thumbnails" / "small.png")
    index = build(tmp_path / "é #", measures="colour", strict=True)
    assert list(index.ids) == sorted(ODD_NAMES)
    assert index.info()["skipped"] == {"count": 0, "first": []}
    for item, path in column(index, "image_paths").items():
        facts = (tmp_path / "é #" / item).stat()
        assert path == f"{tmp_path}/é #/{item}"
        assert column(index, "image_stamps")[item] == f"{facts.st_size}:{facts.st_mtime_ns}"
    index.export(tmp_path / "lists.parquet")
    assert set(pq.read_table(tmp_path / "lists.parquet")["query"].to_pylist()) == set(ODD_NAMES)


def test_links_are_followed_but_not_in_circles(folder, tmp_path):
    save(photo("red", 9), tmp_path / "elsewhere" / "far.png")
    (folder / "linked").symlink_to(tmp_path / "elsewhere")
    (folder / "red" / "up").symlink_to(folder)
    (folder / "knot").symlink_to("knot")
    ids = list(open_images(folder).ids)
    assert len(ids) == 16 and "linked/far.png" in ids


def test_every_way_of_saving_a_photograph_describes_what_a_viewer_shows(tmp_path):
    image = photo("red", 0).quantize(64).convert("RGB")
    exif = Image.Exif()
    exif[0x0112] = 6
    save(image, tmp_path / "a.png")
    save(image.convert("CMYK"), tmp_path / "cmyk.tif")
    save(image.convert("P", palette=Image.Palette.ADAPTIVE), tmp_path / "palette.png")
    save(image.rotate(90, expand=True), tmp_path / "turned.png", exif=exif)
    grey = np.asarray(image.convert("L"))
    save(Image.fromarray(grey), tmp_path / "z16.png")
    save(Image.fromarray(grey * np.uint16(257)), tmp_path / "z8.png")
    files = open_images(tmp_path)
    index = lcmd_dask.index(tmp_path, tmp_path / "store", measures="colour")
    rows = np.array([column(index, "features")[item] for item in files.ids])
    assert (rows[:4] == rows[0]).all() and (rows[4] == rows[5]).all() and (rows[0] != rows[4]).any()


def test_a_silhouette_is_the_same_on_white_on_black_and_in_alpha(build, tmp_path):
    folder, shape = silhouettes(tmp_path / "in"), silhouette("four", 0)
    save(ImageOps.invert(shape), folder / "four" / "dark.png")
    save(Image.merge("LA", [Image.new("L", shape.size), shape]), folder / "four" / "alpha.png")
    rows = column(build(folder), "features")
    for name in ("dark", "alpha"):
        assert rows[f"four/{name}.png"].tobytes() == rows["four/0.png"].tobytes()


def spoil(folder):
    """Add unusable files, and return a word of the reason for each."""
    whole = save(photo("red", 0), folder / "cut.jpg").read_bytes()
    (folder / "cut.jpg").write_bytes(whole[: len(whole) // 2])
    (folder / "red" / "empty.png").touch()
    (folder / "page.jpg").write_text("<html>Not found</html>")
    (folder / "phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    (folder / "dangling.png").symlink_to(folder / "gone")
    save(Image.new("1", (8001, 8000)), folder / "huge.png")
    save(photo("red", 0), folder / os.fsdecode(b"caf\xe9.png"))
    return {
        "caf\\xe9.png": "not UTF-8",
        "cut.jpg": "truncated",
        "dangling.png": "no such file",
        "huge.png": "64,000,000 pixels",
        "page.jpg": "not a readable image",
        "phone.HEIC": "not a readable image",
        "red/empty.png": "empty",
    }


def test_unusable_files_are_skipped_counted_and_listed(lcmd, build, folder, tmp_path):
    clean, reasons = build(folder, measures="colour"), spoil(folder)
    code, _, err = lcmd("index", folder, "--measure", "colour", "--out", tmp_path / "store")
    assert code == 0 and "skipped 7 of 22 files" in err
    index = lcmd_dask.Index(tmp_path / "store")
    assert_same_lists(index, clean)
    assert list(skipped(index)) == list(reasons)
    shown = lcmd("info", tmp_path / "store")[1]
    for item, word in reasons.items():
        assert word in skipped(index)[item] and item in shown


def test_the_record_lists_a_hundred_skipped_files_and_the_tables_all(build, folder):
    for number in range(130):
        (folder / f"{number:03}.png").touch()
    index = build(folder, measures="colour")
    assert (index.info()["skipped"]["count"], len(skipped(index))) == (130, 100)
    assert snapshot_of(index)["skipped_ids"].read().tolist() == [f"{n:03}.png" for n in range(130)]
    assert all(stamp.startswith("0:") for stamp in snapshot_of(index)["skipped_stamps"].read())


def test_strict_names_the_file_and_keeps_the_last_generation(lcmd, folder, tmp_path):
    arguments = ("index", folder, "--measure", "colour", "--strict", "--out", tmp_path / "store")
    assert lcmd(*arguments)[0] == 0
    (folder / "red" / "empty.png").touch()
    code, _, err = lcmd(*arguments)
    assert code and "red/empty.png: the file is empty" in err.splitlines()[-1]
    assert lcmd_dask.Index(tmp_path / "store").info()["generation"] == 1


def test_a_blank_silhouette_is_skipped_and_has_no_say_in_the_choice(build, tmp_path):
    folder = silhouettes(tmp_path / "in", each=2)
    for number in range(8):
        save(Image.new("L", (40, 40), 255 * (number % 2)), folder / f"blank-{number}.png")
    index = build(folder)
    assert len(index) == 6 and set(skipped(index).values()) == {"the image is blank"}


def test_what_may_not_be_read_is_skipped(build, folder, monkeypatch):
    # Permissions do not bind root, who runs the tests in CI.
    monkeypatch.setattr("os.access", lambda path, _: not str(path).endswith(("blue", "red/0.png")))
    found = skipped(build(folder, measures="colour"))
    assert found == {"blue/": "permission denied", "red/0.png": "permission denied"}


def test_an_impossible_path_is_named(tmp_path):
    (tmp_path / "list.csv").write_text(f"path\n{'x' * 300}.png\n")
    with pytest.raises(LcmdError, match=r"xx\.png: cannot read"):
        open_images(tmp_path / "list.csv")


def test_a_huge_file_is_skipped_unread(build, folder):
    with (folder / "film.tif").open("wb") as file:
        file.truncate(catalogue.MAX_FILE_BYTES + 1)
    assert "larger than 1 GiB" in skipped(build(folder, measures="colour"))["film.tif"]


@pytest.mark.parametrize(
    ("usable", "broken", "message"),
    [(0, 0, "has no"), (1, 0, "at least 2"), (1, 3, "at least 2"), (0, 3, "0.png: the file is")],
)
def test_too_few_images_are_refused(build, tmp_path, usable, broken, message):
    (folder := photos(tmp_path / "in", 0)).mkdir()
    for number in range(usable):
        save(photo("red", number), folder / f"good{number}.png")
    for number in range(broken):
        (folder / f"{number}.png").touch()
    with pytest.raises(LcmdError, match=message):
        build(folder, measures="colour")


MANIFESTS = {
    "plain.csv": "id,path\n" + "{id},photos/{item}\n",
    "saved.csv": "\ufeffMy photos\r\n\r\nPath;Note;ID\r\n" + "./photos/{item};;{id}\r\n",
    "absolute.tsv": "item\tfilename\n" + "{id}\t{folder}/{item}\n",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*MANIFESTS, "table.parquet"])
def test_a_manifest_stands_in_for_a_folder(build, folder, tmp_path, name):
    whole = build(folder, measures="colour")
    items = [*whole.ids, "lost.png"]
    ids = [f"{number:03}" for number in range(len(items))]
    if name in MANIFESTS:
        *head, line = MANIFESTS[name].splitlines(keepends=True)
        rows = [line.format(id=i, item=n, folder=folder) for i, n in zip(ids, items, strict=True)]
        (tmp_path / name).write_text("".join(head + rows))
    else:
        table = pa.table({"path": [f"photos/{item}" for item in items], "id": ids})
        pq.write_table(table, tmp_path / name)
    index = build(tmp_path / name, measures="colour")
    assert list(index.ids) == ids[:-1] and skipped(index) == {"015": "no such file"}
    assert_same_lists(index, whole)


def test_a_manifest_of_paths_alone_names_items_by_them(build, folder):
    (folder / "some.csv").write_text("path\nred/1.png\nblue/0.png\n")
    assert list(build(folder / "some.csv", measures="colour").ids) == ["red/1.png", "blue/0.png"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,path\na,red/0.png\na,red/1.png\n", "share the id 'a'"),
        ("id,path\na,red/0.png\nb,\n", "line 3 has no path"),
        ("id,path\n", "has no"),
        ("id,path\n,red/0.png\n", "line 2 has no id"),
        ("id,path\na,ftp://127.0.0.1/a.png\n", "only local paths and s3"),
    ],
)
def test_a_bad_manifest_is_refused(build, folder, text, message):
    (folder / "list.csv").write_text(text)
    with pytest.raises(LcmdError, match=f"list.csv: .*{message}"):
        build(folder / "list.csv", measures="colour")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"measures": "sift"}, "choose one of .*colour"),
        ({"measures": "bow=a/b"}, "choose one of"),
        ({"measures": ["net=a/b", "net=a/c"]}, "same name"),
        ({"measures": "colour", "metric": "cosine"}, "images take `measures`"),
        ({"measures": "colour", "weights": {"bow": 1}}, "no measure is called 'bow'"),
    ],
)
def test_bad_options_are_refused(build, folder, options, message):
    with pytest.raises(LcmdError, match=message):
        build(folder, **options)


def test_inputs_that_do_not_go_together_are_refused(build, folder):
    with pytest.raises(LcmdError, match="only one input can be images"):
        build([folder / "red", folder / "blue"])
    with pytest.raises(LcmdError, match="`measures` is for images"):
        build(np.eye(5, 3), measures="colour")


def test_names_are_forgiving():
    found = parse_image_measures(["Color", "colour", " Vocabulary_Tree", "SC"])
    assert [measure.name for measure in found] == ["colour", "vocabulary-tree", "sc"]


def test_an_interrupted_build_resumes(build, tmp_path, monkeypatch, small_dictionaries):
    folder, store = photos(tmp_path / "in", each=6), tmp_path / "store"
    (folder / "blue" / "empty.png").touch()
    options = {"measures": ["colour", "bow"]}
    undisturbed = build(folder, **options)

    def fail(*_):
        raise LcmdError("input/output error")

    with monkeypatch.context() as patch, pytest.raises(LcmdError, match="input/output"):
        patch.setattr("lcmd_dask.pipeline.build.build_index_tables", fail)
        lcmd_dask.index(folder, store, **options)
    monkeypatch.setattr("lcmd_dask.images.in_memory.read_image_bytes", fail)
    with pytest.raises(LcmdError, match="the file is empty"):
        lcmd_dask.index(folder, store, strict=True, **options)
    index = lcmd_dask.index(folder, store, **options)
    stages = index.info()["stages"]
    assert stages["describe"]["resumed"] == 2 and "sift" not in stages
    assert lists(index) == lists(undisturbed) and skipped(index) == skipped(undisturbed)


def test_a_fault_of_the_disk_is_an_error_and_not_a_skipped_file(tmp_path):
    with pytest.raises(LcmdError, match="cannot read") as raised:
        catalogue.read_image_bytes(str(tmp_path))
    assert not isinstance(raised.value, UnusableImageError)


@pytest.mark.slow
def test_worker_processes_give_the_same_lists(build, tmp_path, small_dictionaries):
    folder = photos(tmp_path / "in", each=2)
    options = {"measures": ["colour", "bow", "vocabulary-tree"]}
    assert_same_lists(build(folder, workers=1, **options), build(folder, **options))


@pytest.mark.slow
def test_paths_follow_their_items_into_cell_order(build, tmp_path):
    folder = photos(tmp_path / "in", each=100)
    (folder / "blue" / "00.png").touch()
    index = build(folder, measures="colour", mode="candidates")
    assert_well_formed(index, 100)
    assert list(snapshot_of(index)["ids"].read()) != list(index.ids)
    assert all(path == f"{folder}/{item}" for item, path in column(index, "image_paths").items())


def test_decoded_images_are_not_held(tmp_path):
    file = open_images(save(photo("red", 0, (512, 512)), tmp_path / "one.bmp"))
    describers, peaks = descriptors.DescriberSet(parse_image_measures(["colour"]), {}), []
    for count in (2, 40):
        tracemalloc.start()
        describers.describe(file_image_loaders(file.paths, file.stamps) * count)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[0] > 1 << 20 and peaks[1] < 1.2 * peaks[0]
