"""The learnt metric, and the diffused vectors that are made with it."""

import numpy as np
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.cluster.vq import kmeans2
from scipy.spatial.distance import cdist

import lcmd_dask
from lcmd_dask import LcmdError
from lcmd_dask.kernels.projection import project_affine, split_into_panels
from lcmd_dask.lcmd.whitening import is_product_quantised
from tests.lcmd import reference_auto as reference
from tests.support.samples import assert_close, assert_well_formed, blobs, overlap

X = blobs(300, 8, spread=2)[0]


def with_nuisance(count, width):
    """Classes of 20 that differ in all columns a little, and noise that is strong in three."""
    rng, labels = np.random.default_rng(0), np.arange(count) % (count // 20)
    vectors = rng.normal(size=(count // 20, width))[labels] + rng.normal(0, 0.3, (count, width))
    vectors[:, :3] += rng.normal(0, 1.5 * width**0.5, (count, 3))
    return vectors @ np.linalg.qr(rng.normal(size=(width, width)))[0], labels


def decoded(vectors, parts):
    """After product quantisation."""
    books = [kmeans2(part, 256, 2, minit="points", seed=0) for part in np.hsplit(vectors, parts)]
    return np.hstack([centres[codes] for centres, codes in books])


@given(st.integers(1, 40), st.integers(1, 70), st.integers(1, 140), st.integers(0, 99))
def test_a_projection_is_a_product_that_rounds_each_row_alone(count, width, out, seed):
    rng = np.random.default_rng(seed)
    rows, matrix = (rng.standard_normal(s, np.float32) for s in [(count, width), (width + 1, out)])
    found = project_affine(rows, split_into_panels(matrix))
    np.testing.assert_allclose(found[:, :out], rows @ matrix[:-1] + matrix[-1], atol=1e-4)
    np.testing.assert_array_equal(project_affine(rows[-1:], split_into_panels(matrix)), found[-1:])


def test_cosines_and_diffused_vectors_match_the_reference(build):
    vectors = blobs(300, 30, spread=3)[0]
    index, joint = build(vectors, metric="cosine"), cdist(vectors, vectors, "cosine")
    rows = reference.whitened(reference.unit(vectors), joint)
    lists = reference.learnt_lists(joint, [(1, rows)])
    assert_close(index.matrix().compute(), reference.auto_scores(*lists), 5e-3)
    expected = reference.unit(reference.auto_walks(*lists) ** 2 @ (rows - rows.mean(axis=0)))
    found = index.embeddings()
    np.testing.assert_allclose(found @ found.T, expected @ expected.T, atol=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["exact", "candidates"])
@pytest.mark.parametrize("width", [40, 600])
def test_what_neighbours_differ_in_counts_less(build, monkeypatch, mode, width):
    vectors, labels = with_nuisance(800, width)

    def hits():
        index = build(vectors[:760], mode=mode, top=10)
        unseen = index.query(vectors[760:]).items.astype(int)
        lists = np.vstack([index.ranks()[0], unseen])
        same = labels[lists] == labels[:, None]
        return np.array([same[:760].mean(), same[760:].mean()])

    learnt = hits()
    monkeypatch.setattr("lcmd_dask.lcmd.whitening.select_whitenable_measures", lambda _: [])
    assert (learnt > hits() + 0.1).all()


def test_an_outlier_does_not_change_what_is_learnt(build):
    plain, spoiled = build(X), build(np.vstack([X, np.full(8, 1e9)]))
    assert overlap(plain.ranks()[0][:, :20], spoiled.ranks()[0][:300, :20]) > 0.97


def test_whitening_makes_no_hubs(build):
    rng, labels = np.random.default_rng(0), np.arange(900) % 18
    noise = rng.normal(size=(900, 200)) * rng.uniform(0.9, 1.1, (900, 1))
    lists = build(rng.normal(0, 0.42, (18, 200))[labels] + noise, top=40).ranks()[0]
    assert (labels[lists] == labels[:, None]).mean() > 0.85


def test_a_flat_collection_keeps_its_distances_from_the_centre(build):
    plane = np.random.default_rng(0).uniform(-1, 1, (600, 2))
    vectors = 10 + plane @ np.linalg.qr(np.random.default_rng(1).normal(size=(100, 2)))[0].T
    for metric in ("euclidean", "cosine"):
        lists = build(vectors, metric=metric, top=10).ranks()[0]
        assert overlap(lists, np.argsort(cdist(plane, plane))[:, 1:21]) > 0.9


def test_very_wide_vectors_are_folded_first(build):
    vectors, labels = blobs(120, 5000)
    index = build(vectors, top=10)
    assert (labels[index.ranks()[0]] == labels[:, None]).all()
    assert index.embeddings(vectors[:2]).shape == (2, 512)


def test_the_inputs_nearest_stay_on_the_first_page(build):
    vectors, _ = with_nuisance(800, 40)
    index = build(vectors[:700])
    lists = np.vstack([index.ranks()[0], index.query(vectors[700:]).items.astype(int)])
    distances = cdist(vectors, vectors[:700]) + 1e9 * np.eye(800, 700)
    places = (lists[:, None] == np.argsort(distances)[:, :5, None]).argmax(axis=2) + 1
    assert (places <= reference.FIRST_PAGE).all() and places[:, 0].max() == 4


def test_only_short_codes_count_as_quantised():
    vectors = np.random.default_rng(0).normal(size=(1500, 64))
    assert is_product_quantised(decoded(vectors, 8)) and is_product_quantised(
        reference.unit(decoded(vectors, 4))
    )
    others = [vectors, decoded(vectors, 16), np.rint(30 * vectors), np.tile(vectors[:200], (7, 1))]
    assert not any(map(is_product_quantised, [*others, vectors > 2]))


def test_quantised_vectors_keep_nearly_their_order(build, caplog):
    vectors = decoded(blobs(1500, 64, classes=50)[0], 8)
    index = build(vectors[:1400], metric="cosine")
    assert index.info()["quantised"] and "quantised" in caplog.text
    assert_well_formed(index, 100)
    nearest = np.argsort(cdist(vectors, vectors[:1400], "cosine") + 9 * np.eye(1500, 1400))
    lists = np.vstack([index.ranks()[0], index.query(vectors[1400:]).items.astype(int)])
    assert 0.9 < overlap(lists[:, :50], nearest[:, :50]) < 1


@pytest.mark.parametrize("mode", ["exact", "candidates"])
def test_new_items_are_embedded_beside_their_class(build, mode):
    vectors, labels = blobs(340, 16)
    index = build({"a": vectors[:300, :9], "b": vectors[:300, 9:]}, mode=mode)
    items = index.embeddings()
    assert items.shape == (300, 16) and items.dtype == np.float32
    new = index.embeddings({"a": vectors[300:, :9], "b": vectors[300:, 9:]})
    np.testing.assert_allclose(np.linalg.norm([*items, *new], axis=1), 1, rtol=1e-5)
    assert (labels[(new @ items.T).argmax(axis=1)] == labels[300:]).mean() > 0.95
    alone = index.embeddings({"a": vectors[303:304, :9], "b": vectors[303:304, 9:]})
    np.testing.assert_array_equal(alone, new[3:4])


def test_an_update_moves_no_vector(tmp_path):
    before = lcmd_dask.index(X[:290], tmp_path / "store", mode="candidates").embeddings()
    lcmd_dask.update(tmp_path / "store", add=X[290:], remove=[0])
    index = lcmd_dask.Index(tmp_path / "store")
    assert not index.info()["change"]["rebuilt"]
    after = index.embeddings()
    np.testing.assert_array_equal(after[:289], before[1:])
    assert (np.sum(after[289:] * index.embeddings(X[290:]), axis=1) > 0.95).all()


def test_equal_items_have_unit_vectors(build):
    found = build(np.ones((30, 4))).embeddings()
    np.testing.assert_allclose(np.linalg.norm(found, axis=1), 1)


def test_the_command_writes_items_and_vectors(lcmd, tmp_path):
    store, out, ids = tmp_path / "store", tmp_path / "out.parquet", [f"={n}" for n in range(290)]
    index = lcmd_dask.index(X[:290], store, ids=ids, mode="candidates")
    np.save(new := tmp_path / "new.npy", X[290:])
    for inputs, names, vectors in [
        ([], ids, index.embeddings()),
        ([new], map(str, range(10)), index.embeddings(X[290:])),
    ]:
        assert lcmd("embed", store, *inputs, "--out", out)[0] == 0
        table = pyarrow.parquet.read_table(out).to_pydict()
        assert list(table) == ["item", "vector"]
        assert dict(zip(*table.values(), strict=True)) == dict(
            zip(names, vectors.tolist(), strict=True)
        )
    assert "must end in .parquet" in lcmd("embed", store, "--out", tmp_path / "out.npy")[2]
    assert "--ids" in lcmd("embed", store, "--ids", new, "--out", out)[2]


@pytest.mark.parametrize(
    "inputs, options, cause",
    [(cdist(X, X), {}, "from distances"), (X, {"preset": "paper"}, "paper'` keeps no walks")],
)
def test_a_store_without_vectors_says_why(build, inputs, options, cause):
    index = build(inputs, **options)
    for new in (None, inputs[:1]):
        with pytest.raises(LcmdError, match=f"no diffused vectors, because .*{cause}"):
            index.embeddings(new)


def test_a_broken_image_cannot_shift_the_rows(build, tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (9, 32, 32, 3))):
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
    index = build(folder, measures="colour")
    assert index.embeddings(folder).shape == index.embeddings().shape == (9, 256)
    (folder / "0.png").write_text("no picture")
    with pytest.raises(LcmdError, match="1 of the images cannot be used"):
        index.embeddings(folder)
