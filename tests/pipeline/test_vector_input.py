"""Inputs that break other tools."""

import subprocess
import sys

import numpy as np
import pytest
import zarr
from scipy.spatial.distance import cdist

from lcmd_dask import LcmdError
from tests.support.samples import assert_same_lists, assert_well_formed, blobs, overlap

X, LABELS = blobs(200)
QUICK = {"initial_neighbours": 24}

every_path = pytest.mark.parametrize(
    "options",
    [
        {"preset": preset, **QUICK, **mode}
        for preset in ("auto", "paper")
        for mode in ({"mode": "exact"}, {"candidates": 128})
    ],
    ids=["auto-exact", "auto-candidates", "paper-exact", "paper-candidates"],
)


@every_path
def test_copies_rank_first(build, options):
    vectors = np.vstack([X, np.tile(X[0], (150, 1)), X[1]])
    index = build(vectors, **options)
    assert_well_formed(index, 100)
    items, _ = index.ranks()
    assert (vectors[items[[0, *range(200, 350)]]] == X[0]).all()
    assert items[1, 0] == 350 and items[350, 0] == 1


@every_path
def test_all_rows_identical(build, options):
    assert_well_formed(build([np.ones((300, 4)), np.zeros((300, 2))], **options), 100)


@every_path
@pytest.mark.parametrize("count", [2, 3, 50])
def test_tiny_collections_get_lists_of_all_others(build, options, count):
    assert_well_formed(build([X[:count], X[:count, :3]], top=10**6, **options), count - 1)


@pytest.mark.parametrize("count", [0, 1])
def test_fewer_than_two_items_are_refused(build, count):
    with pytest.raises(LcmdError, match="at least 2 items"):
        build(X[:count])


@pytest.mark.parametrize(
    ("metric", "row", "cause"),
    [
        ("euclidean", [1, np.nan, 2], "NaN"),
        ("cityblock", [1, -np.inf, 2], "infinite"),
        ("cosine", [0, 0, 0], "all zeros"),
        ("correlation", [2, 2, 2], "constant"),
        ("chi2", [1, -1, 2], "negative"),
    ],
)
def test_a_bad_row_is_named_before_anything_is_written(build, tmp_path, metric, row, cause):
    vectors = np.abs(blobs(400, 3)[0])
    vectors[333] = row
    with pytest.raises(LcmdError, match=f"pixels: row 333 .*{cause}"):
        build({"pixels": vectors}, metric=metric)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["exact", "candidates"])
@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.astype(np.uint8),
        lambda x: x.astype(np.float16),
        lambda x: x.astype(">f4"),
        np.asfortranarray,
        lambda x: (x + 1000).astype(np.float32),
        lambda x: x * 2.0**900,
        lambda x: x / 2.0**900,
    ],
    ids=["uint8", "float16", "big-endian", "fortran", "offset", "huge", "tiny"],
)
def test_the_form_of_the_numbers_does_not_matter(build, tmp_path, mode, form):
    whole_numbers = np.round((X - X.min()) * 255 / np.ptp(X))
    np.save(tmp_path / "x.npy", form(whole_numbers))
    assert_same_lists(build(tmp_path / "x.npy", mode=mode), build(whole_numbers, mode=mode))


@pytest.mark.slow
@every_path
@pytest.mark.parametrize("far", [1e4, 1e30])
def test_an_outlier_and_a_constant_column_do_no_harm(build, options, far):
    vectors, labels = blobs(200, spread=2)
    second = blobs(200, 5, seed=1, spread=2)[0]
    odd = np.column_stack([np.vstack([vectors, np.full(8, far)]), np.full(201, 5)])
    options = {**options, "candidates": 201} if "candidates" in options else options
    index = build([odd, np.vstack([second, second[0] + 1])], **options)
    assert_well_formed(index, 100)
    if options["preset"] == "auto":
        known = dict(enumerate(labels))
        before = build([vectors, second], **options).evaluate(known)["reranked"]["mAP@100"]
        assert index.evaluate(known)["reranked"]["mAP@100"] == pytest.approx(before, abs=1)


def test_different_row_counts_are_refused(build):
    with pytest.raises(LcmdError, match="b: has 199 rows, but a has 200"):
        build({"a": X, "b": X[1:]})


@pytest.mark.parametrize("similarity", [np.exp(-cdist(X, X)), np.corrcoef(X), -cdist(X, X)])
def test_similarities_passed_as_distances_name_the_flag(build, similarity):
    with pytest.raises(LcmdError, match=r"metric=.*similarity"):
        build(similarity, metric="precomputed")


def test_a_distance_matrix_is_recognised_unless_a_metric_is_given(build):
    assert build(cdist(X, X)).info()["measures"][0]["metric"] == "precomputed"
    assert build(cdist(X, X), metric="euclidean").info()["measures"][0]["metric"] == "euclidean"


@pytest.mark.slow
def test_very_wide_vectors_are_searched_through_a_sketch(build):
    wide = X @ np.random.default_rng(0).normal(size=(8, 3000))
    assert overlap(build(wide, mode="candidates").ranks()[0], build(wide).ranks()[0]) > 0.99


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top": 0}, "top=0"),
        ({"alpha": float("nan")}, "alpha=nan"),
        ({"preset": "best"}, "auto, paper"),
        ({"metric": "mahalanobis"}, "choose one of euclidean"),
        ({"metric": "precomputed"}, "is square"),
        ({"metric": {"b": "cosine"}}, "no measure is called 'b'"),
        ({"weights": {"array": 0}}, "every measure has weight 0"),
        ({"weights": [-1]}, "0 or more"),
        ({"candidates": 5}, "from 128"),
        ({"ids": ["a"] * 200}, "share the id 'a'"),
        ({"memory_limit": "plenty"}, "not a size"),
        ({"memory_limit": "100MiB"}, r"use `memory_limit='\d+MiB"),
    ],
)
def test_bad_options_are_refused(build, options, message):
    with pytest.raises(LcmdError, match=message):
        build(X, **options)


@pytest.mark.parametrize(
    ("options", "key", "row"),
    [
        ({"chunks": (10, 8)}, "c/2/0", 20),
        ({"chunks": (10, 8), "zarr_format": 2}, "0.0", 0),
        ({"chunks": (5, 8), "shards": (20, 8)}, "c/1/0", 20),
    ],
)
def test_rows_in_a_missing_chunk_are_refused(build, tmp_path, options, key, row):
    zarr.create_array(tmp_path / "g.zarr", name="a", data=blobs(45)[0], **options)
    build(path := tmp_path / "g.zarr/a")
    (path / key).unlink()
    for given in (path, zarr.open_group(path.parent)["a"]):
        with pytest.raises(LcmdError, match=f"row {row} is unusable, as it lies in a missing"):
            build(given)


def test_rows_that_lack_one_of_their_chunks_are_a_warning(build, tmp_path, caplog):
    key, rows = "c/2/2", "40 to 44"
    zarr.create_array(tmp_path / "g.zarr", name="a", data=blobs(45)[0], chunks=(20, 3))
    build(path := tmp_path / "g.zarr/a")
    assert "lacks" not in caplog.text
    (path / key).unlink()
    build(path), build(zarr.open_group(path.parent)["a"])
    assert caplog.text.count(f"lacks chunks in rows {rows}, which are read as 0") == 2


IMPORT_CHECK = """
import sys
import numpy as np
import lcmd_dask

def loaded(*modules):
    return [name for name in modules if name in sys.modules]

vectors = np.random.default_rng(0).normal(size=(150, 8))
index = lcmd_dask.index(vectors, sys.argv[1])
index.query(vectors[:2])
index.query(vectors[:2].tolist())
print(loaded("cv2", "PIL", "lcmd_dask.clustering"))
lcmd_dask.update(sys.argv[1], add=vectors[:3] + 1)
print(loaded("cv2", "PIL"))
"""


@pytest.mark.slow
def test_vectors_load_no_libraries_for_images_or_clustering(tmp_path):
    command = [sys.executable, "-c", IMPORT_CHECK, tmp_path / "store"]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert output.split() == ["[]", "[]"]
