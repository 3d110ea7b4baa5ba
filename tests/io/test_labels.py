"""Scores that cannot flatter."""

import json

import numpy as np
import pandas as pd
import pytest

from lcmd_dask import LcmdError, evaluate_queries
from lcmd_dask.io.labels import folder_classes, read_labels
from tests.support.samples import blobs

X, CLASSES = blobs(60, spread=3)


def test_a_query_with_nothing_to_find_is_left_out_and_counted(build):
    index, alone = build(X), np.arange(60) < 12
    junk = index.evaluate(np.where(alone, -1, CLASSES))
    single = index.evaluate(np.where(alone, 100 + np.arange(60), CLASSES))
    counts = [[own[key] for key in ("labelled", "classes", "left_out")] for own in (junk, single)]
    assert counts == [[48, 6, 0], [60, 18, 12]] and junk["reranked"] == single["reranked"]
    with pytest.raises(LcmdError, match="no two items share a label"):
        index.evaluate(np.arange(60))


def test_lists_that_are_too_short_are_explained(caplog):
    figures = evaluate_queries(np.array([[0, 1], [2, 3]]), {0: [0, 1, 2], 1: []})
    assert figures["left_out"] == 1 and "too short" in caplog.text


def test_splits_are_not_classes(tmp_path, caplog):
    ids = np.array(["train/cat/1.jpg", "Test/cat/2.jpg", "test/dog/3.jpg"], object)
    (tmp_path / "train").mkdir()
    assert read_labels(tmp_path, ids)[1] == ["cat", "dog"] and not caplog.text
    read_labels(tmp_path, np.array(["2023/cat/1.jpg", "2024/cat/2.jpg"], object))
    assert "count as two classes" in caplog.text


@pytest.mark.parametrize(
    ("key", "options"),
    [
        ("image_id", {}),
        ("productId", {}),
        ("Artikel", {}),
        (None, {}),
        (None, {"index": False}),
        (None, {"index": False, "header": False}),
    ],
)
def test_labels_as_pandas_writes_them(tmp_path, key, options):
    labels = pd.Series(["cat", "dog", "cat"], ["a", "b", "c"], name="label").rename_axis(key)
    labels.to_csv(tmp_path / "labels.csv", **options)
    assert read_labels(tmp_path / "labels.csv", np.array([*"abc"], object))[0].tolist() == [0, 1, 0]


IMAGES = ["train/a 1.jpg", "train/b.jpg", "train/c.jpg"]
COCO = {
    "images": [{"id": n + 7, "file_name": name[6:]} for n, name in enumerate(IMAGES)],
    "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
    "annotations": [{"image_id": i, "category_id": c} for i, c in [(8, 2), (7, 1), (7, 1)]],
}


def names_of(labels, ids=IMAGES):
    classes, names = read_labels(labels, ids)
    return [None if number < 0 else names[number] for number in classes]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("coco.json", json.dumps(COCO)),
        ("train.txt", "train/b.jpg dog\ntrain/a 1.jpg cat\n"),
        ("train.lst", "C:\\data\\train\\b.jpg\tdog\nC:\\data\\train\\a 1.jpg\tcat\n"),
        ("pairs.csv", "b.jpg,dog\na 1.jpg,cat\n"),
        ("kaggle.csv", "id,breed\nb,dog\na 1,cat\nc,NA\n"),
        ("_classes.csv", "filename, cat, dog, Unlabeled\nb.jpg,0,1,0\na 1.jpg,1,0,0\nc.jpg,0,0,1"),
        ("flags.csv", "image;dog;cat\nb.jpg;TRUE;\na 1.jpg;FALSE;TRUE\nc.jpg;;\n"),
        ("lists.csv", "item,labels\nb.jpg,['dog']\na 1.jpg,['cat']\nc.jpg,[]\n"),
        ("details.csv", "Name;Export 7\n\nItem;Label\nb.jpg;dog\nItem;Label\na 1.jpg;cat\n"),
    ],
)
def test_labels_as_data_sets_ship_them(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert names_of(tmp_path / name) == ["cat", "dog", None]


def test_one_hot_rows_and_typed_text():
    assert names_of(np.eye(3)[[2, 0, 2]]) == ["2", "0", "2"]
    assert names_of(["NA", float("nan"), "None"]) == ["NA", None, "None"]


@pytest.mark.parametrize(
    "labels",
    [
        [[0, 9], [9, 0], [1]],
        {"train/b.jpg": {"cat", "dog"}},
        COCO | {"annotations": [{"image_id": 7, "category_id": each} for each in (1, 2)]},
        pd.DataFrame({"item": IMAGES, "cat": [1, 0, 1], "dog": [0, 1, 1]}),
        pd.DataFrame({"item": IMAGES[:1] * 2, "label": ["cat", "dog"]}),
    ],
)
def test_several_labels_for_one_item_are_refused(labels):
    with pytest.raises(LcmdError, match="may have only one"):
        names_of(labels)


def test_a_file_name_that_fits_two_items_is_refused():
    with pytest.raises(LcmdError, match=r"could be 'a/1\.jpg' or 'b/1\.jpg'"):
        names_of({"1.jpg": "cat"}, ["a/1.jpg", "b/1.jpg"])
    with pytest.raises(LcmdError, match="none of its items"):
        names_of({0: "cat", 1: "dog"}, ["0.jpg", "1.jpg"])


@pytest.mark.parametrize(
    "classes",
    [
        {"train/cat": "cat", "test": None, "unlabeled": None, "Unsorted/2024": None},
        {"train/bus": "bus", "train/train": "train", "val/train": "train"},
        {"bus": "bus", "train": "train", "": None},
        {"train/n01/images": "n01", "val/images": None},
    ],
)
def test_only_the_folders_of_classes_are_labels(tmp_path, classes):
    (tmp_path / "any").mkdir()
    ids = [f"{folder}/1.jpg".lstrip("/") for folder in classes]
    assert names_of(tmp_path, ids) == list(classes.values())


@pytest.mark.parametrize("layout", ["images/{}", "set/{}/images", "coco/{}2017"])
def test_a_layout_of_splits_alone_is_refused(tmp_path, layout):
    (tmp_path / "any").mkdir()
    with pytest.raises(LcmdError, match="lie in splits"):
        names_of(tmp_path, [f"{layout.format(split)}/1.jpg" for split in ("train", "val")])


@pytest.mark.parametrize("word", ["image", "target", "key", "item"])
@pytest.mark.parametrize("line", ["{0},{1}", "{1}"])
def test_a_class_that_is_spelt_like_a_heading(tmp_path, word, line):
    ids, labels = [f"p{number}" for number in range(12)], [word, "text", "audio"] * 4
    (tmp_path / "a.csv").write_text("\n".join(map(line.format, ids, labels)))
    assert names_of(tmp_path / "a.csv", ids) == labels


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", "a.jpg\tn1\t0\t3\t44\t62\nb.jpg\tn2\t5\t3\t44\t62\n", ["n1", "n2"]),
        ("a.txt", f"{-1:.18e}\n{2:.18e}\n", [None, "2"]),
        ("a.txt", "-001\n0002\n", [None, "0002"]),
        ("a.tsv", '"id"\t"label"\n"1"\t"b.jpg"\t7\n"2"\t"a.jpg"\t5\n', ["5", "7"]),
    ],
    ids=["boxes", "savetxt", "padded", "R"],
)
def test_labels_as_programs_write_them(tmp_path, name, text, expected):
    (tmp_path / name).write_text(text)
    assert names_of(tmp_path / name, ["a.jpg", "b.jpg"]) == expected


@pytest.mark.parametrize("joined", ["cat|dog", "cat; dog", "dog,cat"])
def test_labels_that_are_joined_in_one_cell_are_refused(joined):
    with pytest.raises(LcmdError, match="row 2 has several labels"):
        names_of(["cat", "dog", joined])
    assert names_of(["cat", "owl", joined])[2] == joined


def test_bins_are_labels():
    bins = pd.cut(pd.Series([1, 7, None]), [0.5, 5.5, 9.5])
    assert names_of(bins) == ["(0.5, 5.5]", "(5.5, 9.5]", None]


def test_loose_images_and_classes_that_sound_like_splits():
    paths = ["set/a.jpg", "set/cat/b.jpg", "set/dog/c.jpg"]
    assert folder_classes(paths, "").to_pylist() == [None, "set/cat", "set/dog"]
    classes = ["gallery", "kitchen", "train"]
    assert folder_classes([f"val/{name}/a.jpg" for name in classes], "").to_pylist() == classes
