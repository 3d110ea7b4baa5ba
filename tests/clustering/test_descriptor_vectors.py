"""ELSC as published, on images and on other inputs that it does not read directly."""

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.distance import cdist

import lcmd_dask
from lcmd_dask import Index, LcmdError, cluster
from lcmd_dask.images.descriptors import colour_histogram
from tests.support.pictures import kind_of, photos, save, silhouettes, vector_file
from tests.support.samples import blobs

VECTORS = blobs(60, classes=3)[0]


@pytest.fixture
def folder(tmp_path):
    return photos(tmp_path / "photos", each=8)


def published(inputs, clusters=3, **options):
    found = cluster(inputs, clusters, preset="paper", **options)
    assert found.method == "elsc"
    return found


def accuracy(found):
    return found.evaluate({item: kind_of(item) for item in found.ids})["accuracy"]


@pytest.mark.parametrize("options", [{}, {"consensus": "mcla", "seed": 4}, {"clusters": None}])
def test_images_are_clustered_as_their_descriptors_are(folder, options):
    (folder / "broken.png").write_bytes(b"")
    found = published(folder, measures="colour", **options)
    assert len(found.ids) == 24 and "broken.png" not in found.ids
    pixels = [np.asarray(Image.open(folder / item).convert("RGBA")) for item in found.ids]
    wanted = published(np.array(list(map(colour_histogram, pixels))), **options)
    np.testing.assert_array_equal(found.labels, wanted.labels)
    np.testing.assert_array_equal(found.representatives, wanted.representatives)
    with pytest.raises(LcmdError, match=r"broken\.png"):
        published(folder, measures="colour", strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("measures", ["bow", "vocabulary-tree", ["colour", "bow"]], ids=str)
def test_visual_words_are_hashed(folder, small_dictionaries, build, measures):
    found = published(folder, measures=measures)
    assert found.count == 3
    assert found.table() == published(build(folder, measures=measures)).table()


@pytest.mark.slow
def test_silhouettes_are_hashed(tmp_path):
    assert accuracy(published(silhouettes(tmp_path, each=8))) > 0.9


def test_an_item_that_lacks_a_measure_is_clustered_by_the_others(folder, tmp_path, caplog):
    ids = sorted(str(path.relative_to(folder)) for path in folder.rglob("*.png"))
    found = published([folder, vector_file(tmp_path / "v.parquet", ids[1:])], measures="colour")
    assert sorted(found.ids) == ids and accuracy(found) > 0.9
    assert "1 of 24 items lack v" in caplog.text


def test_a_store_of_images_gives_its_images_clusters_and_keeps_its_own(folder, tmp_path, caplog):
    store = tmp_path / "store"
    lcmd_dask.index(folder, store, measures="colour", mode="candidates")
    next(folder.rglob("0.png")).unlink()
    lcmd_dask.update(store, folder)
    kept = cluster(store, 2)
    found, wanted = published(store), published(folder, measures="colour")
    assert found.table() == wanted.table() and "not kept in the store" in caplog.text
    assert Index(store).clusters().table() == kept.table()


def test_histograms_are_hashed_by_their_square_roots():
    histograms = np.square(VECTORS).astype(np.float32)
    found = published(histograms, metric="chi2")
    np.testing.assert_array_equal(found.labels, published(np.sqrt(histograms)).labels)


@pytest.mark.parametrize("metric", ["precomputed", "cityblock"])
def test_no_other_method_runs_in_its_place(metric):
    inputs = cdist(VECTORS, VECTORS) if metric == "precomputed" else VECTORS
    with pytest.raises(LcmdError, match=f"has the metric {metric}: leave out `preset`"):
        published(inputs, metric=metric)
    assert cluster(inputs, 3, metric=metric, preset="paper", method="graph").method == "graph"


def test_what_cannot_be_done_with_images_is_refused(folder, tmp_path):
    with pytest.raises(LcmdError, match="`model` needs"):
        published(folder, measures="colour", model=tmp_path / "model.npz")
    with pytest.raises(LcmdError, match="at most 128"):
        published(folder, 129, measures="colour")
    with pytest.raises(LcmdError, match="too few for 25 clusters"):
        published(folder, 25, measures="colour")
    save(Image.new("RGB", (32, 32), "red"), tmp_path / "one" / "a.png")
    with pytest.raises(LcmdError, match="nothing to cluster"):
        published(tmp_path / "one", measures="colour")
