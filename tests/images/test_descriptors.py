import colorsys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.spatial.distance import cdist

import lcmd_dask
from lcmd_dask.images import network, visual_words
from lcmd_dask.images.decoder import decode_rgba
from lcmd_dask.images.descriptors import colour_histogram
from lcmd_dask.images.visual_words import root_sift
from lcmd_dask.measures.metrics import (
    MAX_SPARSE_WORDS,
    MAX_WORDS_PER_IMAGE,
    OverlapMetric,
    pack_sparse_histogram,
)
from tests.support.pictures import assert_classes_lead, lists, photo, photos, save


def rgba(image):
    return np.asarray(image.convert("RGBA"))


def test_colours_are_roots_of_hsv_shares():
    pixels = np.array([(200, 30, 40)] * 9 + [(20, 90, 100)] * 16, np.uint8)
    expected = np.zeros((16, 4, 4))
    for pixel in pixels:
        expected[tuple((colorsys.rgb_to_hsv(*pixel / 256) * np.array([16, 4, 4])).astype(int))] += 1
    found = colour_histogram(rgba(Image.fromarray(pixels.reshape(5, 5, 3))))
    np.testing.assert_allclose(found, np.sqrt(expected.ravel() / 25), rtol=1e-6)


def test_what_is_transparent_is_white():
    hidden = rgba(photo("red", 0)).copy()
    hidden[..., 3] = 0
    np.testing.assert_array_equal(
        colour_histogram(hidden), colour_histogram(np.full_like(hidden, 255))
    )


def test_a_large_photograph_has_the_colours_of_its_small_copy(tmp_path):
    small = photo("green", 0)
    data = save(small.resize((3000, 2250)), tmp_path / "a.jpg", quality=95).read_bytes()
    assert decode_rgba(data, 512).shape == (384, 512, 4)
    assert colour_histogram(decode_rgba(data, 512)) @ colour_histogram(rgba(small)) > 0.95


@pytest.mark.slow
def test_bow_tells_textures_apart_without_colour(build, tmp_path):
    for path in photos(tmp_path / "in").rglob("*.png"):
        save(Image.open(path).convert("L"), path)
    assert_classes_lead(build(tmp_path / "in", measures="bow"))


def test_the_pyramid_knows_where_a_texture_is():
    top, bottom = (np.asarray(photo(kind, 0, (160, 320)).convert("L")) for kind in ("red", "green"))
    upright, swapped = (rgba(Image.fromarray(np.vstack(h))) for h in ((top, bottom), (bottom, top)))
    words = root_sift(visual_words.dense_sift_descriptors(upright))[::40]
    first, second = (
        visual_words.bag_of_words_histogram(words, image) for image in (upright, swapped)
    )
    whole, cells = np.split(np.abs(first - second), [visual_words.BOW_WORDS])
    assert first.sum() == pytest.approx(1) and cells.sum() > 5 * whole.sum()


@pytest.mark.slow
def test_the_tree_finds_other_views_of_a_scene(build, tmp_path):
    for scene in range(6):
        image = photo("blue", scene, (200, 200))
        views = (
            image,
            image.rotate(90).resize((150, 150)),
            image.rotate(25).crop((30, 30, 170, 170)),
        )
        for number, view in enumerate(views):
            save(view, tmp_path / "in" / str(scene) / f"{number}.jpg")
    assert_classes_lead(build(tmp_path / "in", measures="vocabulary-tree"), depth=2)


def test_a_descriptor_descends_by_the_nearest_child():
    descriptors = np.random.default_rng(0).integers(1, 255, (900, 128)).astype(np.float32)
    points = root_sift(descriptors)
    trunk = cdist(points, points[:3]).argmin(axis=1)
    grown = [visual_words.grow_subtree(points[trunk == number], 0) for number in range(3)]
    nodes = visual_words.assemble_vocabulary_tree(points[:3], grown)
    leaves = visual_words.VocabularyTree(nodes).find_leaves(descriptors)
    for point, leaf in zip(points, leaves, strict=True):
        node = 0
        while count := int(nodes[node, -2]):
            children = int(nodes[node, -3]) + np.arange(count)
            node = children[cdist([point], nodes[children, :128]).argmin()]
        assert node == leaf
    assert len(set(leaves)) > 60

    visual_words.set_idf_weights(nodes, [descriptors[:1], descriptors[:1], descriptors])
    assert nodes[leaves[0], -1] == pytest.approx(np.log(4 / 3))
    assert nodes[leaves[leaves != leaves[0]], -1] == pytest.approx(np.log(4))


@given(
    st.integers(0, 2**32 - 1), st.lists(st.integers(1, MAX_WORDS_PER_IMAGE), min_size=1, max_size=5)
)
def test_overlap_is_half_the_cityblock_distance(seed, sizes):
    rng = np.random.default_rng(seed)
    pool = np.append(
        rng.choice(MAX_SPARSE_WORDS - 1, MAX_WORDS_PER_IMAGE + 200, replace=False) + 1, 0
    )
    dense, rows = np.zeros((len(sizes), len(pool))), []
    for histogram, size in zip(dense, sizes, strict=True):
        used = rng.choice(len(pool), size, replace=False)
        histogram[used] = rng.uniform(0.1, 5, size)
        rows.append(pack_sparse_histogram(pool[used], histogram[used]))
    dense /= dense.sum(axis=1, keepdims=True)
    rows, metric = np.array(rows), OverlapMetric()
    distances = metric.pairwise_distances(rows, rows)
    np.testing.assert_allclose(distances, cdist(dense, dense, "cityblock") / 2, atol=2e-4)
    assert not distances.diagonal().any() and (distances == distances.T).all()
    sketched = cdist(metric.embed(rows), metric.embed(rows))
    np.testing.assert_allclose(sketched, cdist(np.sqrt(dense), np.sqrt(dense)), atol=0.3)


def test_without_the_extra_photographs_get_colour_and_bow(lcmd, tmp_path, monkeypatch):
    monkeypatch.setattr(network, "find_spec", lambda name: None)
    for number, size in enumerate([(1, 1), (1, 3000), (3000, 2), (5, 5)]):
        save(photo("red", 0).resize(size), tmp_path / "in" / f"{number}.png")
    save(photo("red", 0), tmp_path / "in" / "red.png")
    save(photo("red", 0), tmp_path / "in" / "copy.png")
    code, _, err = lcmd("index", tmp_path / "in", "--strict", "--out", tmp_path / "store")
    assert (
        code == 0 and "photographs, so they are compared by --measure colour --measure bow" in err
    )
    assert network.NETWORK_INSTALL_COMMAND in err
    assert lists(lcmd_dask.Index(tmp_path / "store"))["red.png"][0] == "copy.png"
    code, _, err = lcmd("index", tmp_path / "in", "--measure", "net=a/b", "--out", tmp_path / "s")
    assert code and network.NETWORK_INSTALL_COMMAND in err
