"""Images beside vectors and matrices, and items that lack a measure."""

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.distance import cdist

import lcmd_dask
from lcmd_dask import LcmdError
from lcmd_dask.images.catalogue import open_images
from tests.support.pictures import (
    assert_classes_lead,
    column,
    kind_of,
    lists,
    missing,
    photos,
    save,
    skipped,
    vector_file,
    vectors,
)
from tests.support.samples import assert_same_lists, assert_well_formed


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["auto", "paper"])
@pytest.mark.parametrize(("mode", "each"), [("exact", 12), ("candidates", 100)])
def test_an_item_that_lacks_a_measure_is_ranked_by_the_others(lcmd, tmp_path, preset, mode, each):
    folder = photos(tmp_path / "in", each)
    pictured = list(open_images(folder).ids)
    listed = [item for item in pictured[::-1] if not item.endswith(("/1.png", "/2.png"))]
    text = vector_file(tmp_path / "text.parquet", [*listed, "red/unseen", "blue/unseen"])
    for broken in ("green/0.png", "green/1.png"):
        (folder / broken).write_bytes(b"")
    options = ("--measure", "colour", "--preset", preset, "--mode", mode)
    code, _, err = lcmd("index", folder, text, *options, "--out", tmp_path / "store")
    assert code == 0, err
    index = lcmd_dask.Index(tmp_path / "store")
    assert set(index.ids) == {*pictured, "red/unseen", "blue/unseen"} - {"green/1.png"}
    assert missing(index) == {"colour": 3, "text": 5}
    assert f"3 of {len(index)} items lack colour" in err and "items lack text" in err
    assert list(skipped(index)) == ["green/0.png", "green/1.png"]
    pathless = {item for item, path in column(index, "image_paths").items() if not path}
    assert pathless == {"green/0.png", "red/unseen", "blue/unseen"}
    assert_well_formed(index, min(100, len(index) - 1))
    assert_classes_lead(index)


def test_rows_without_ids_are_in_the_images_order(build, tmp_path, caplog):
    folder = photos(tmp_path / "in")
    ids = open_images(folder).ids.read()
    options = {"measures": "colour", "weights": [3, 1]}
    unnamed = build([vectors(ids), folder], **options)
    assert "blue/0.png, blue/1.png" in caplog.text
    assert [m["weight"] for m in unnamed.info()["measures"]] == [0.75, 0.25]
    assert_same_lists(unnamed, build([vector_file(tmp_path / "v.parquet", ids), folder], **options))
    backwards = build([vectors(ids)[::-1], folder], ids=ids[::-1], **options)
    assert {q: set(r[:4]) for q, r in lists(backwards).items()} == {
        q: set(r[:4]) for q, r in lists(unnamed).items()
    }


def test_a_matrix_covers_for_a_broken_image(build, tmp_path):
    folder = photos(tmp_path / "in")
    points = vectors(open_images(folder).ids)
    (folder / "red" / "3.png").write_bytes(b"")
    index = build([folder, cdist(points, points)], measures="colour", metric="precomputed")
    assert len(index) == 15 and missing(index) == {"colour": 1, "array": 0}
    assert_classes_lead(index)


def test_inputs_that_cannot_be_matched_are_refused(build, tmp_path):
    folder = photos(tmp_path / "in")
    ids = open_images(folder).ids.read()
    stems = [item.removesuffix(".png") for item in ids]
    for other, options, message in [
        (vectors(ids[1:]), {}, "14 rows and no ids, but .* 15 images"),
        (vector_file(tmp_path / "v.parquet", stems), {}, "such as 'blue/0', .* as 'blue/0.png'"),
        (vector_file(tmp_path / "colour.parquet", ids), {}, "called colour too"),
        (1 - np.eye(14), {"ids": ids[1:], "metric": "precomputed"}, "none for 'blue/0.png'"),
    ]:
        with pytest.raises(LcmdError, match=message):
            build([folder, other], measures="colour", **options)


def test_an_image_with_no_detail_is_ranked_by_its_colour(build, tmp_path):
    folder = photos(tmp_path / "in")
    save(Image.new("RGB", (50, 50), (140, 42, 28)), folder / "red" / "flat.png")
    index = build(folder, measures=["colour", "vocabulary-tree"], strict=True)
    assert missing(index) == {"colour": 0, "vocabulary-tree": 1}
    assert kind_of(lists(index)["red/flat.png"][0]) == "red"


def test_a_measure_that_no_image_has_is_left_out(build, tmp_path, caplog):
    for number in range(4):
        save(Image.new("RGB", (9, 9), (60 * number, 0, 9)), tmp_path / "in" / f"{number}.png")
    index = build(tmp_path / "in", measures=["bow", "colour", "sc"])
    assert missing(index) == {"colour": 0} and "bow finds nothing" in caplog.text
    with pytest.raises(LcmdError, match="any detail"):
        build(tmp_path / "in", measures="bow")
