"""The metric that a build chooses, and rows whose lengths do not fit the stored ones."""

import logging

import dask.array as da
import numpy as np
import pytest

import lcmd_dask
from lcmd_dask import LcmdError
from lcmd_dask.measures.lengths import are_embeddings
from tests.support.samples import assert_same_lists, blobs


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def metric_of(index):
    return index.info()["measures"][0]["metric"]


def nearest(index, queries):
    return index.query(queries, top=5).items.astype(int)


RNG = np.random.default_rng(0)
BLOBS, LABELS = blobs(400, 96, classes=20, spread=2)
# Only their directions have a meaning.
EMBEDDINGS = BLOBS * RNG.lognormal(0, 0.5, (400, 1))
# Like a network's activations, these lie far from the origin.
POSITIVE = np.maximum(BLOBS + 3, 0)
NOISE = RNG.normal(size=(400, 512))

OTHER_DATA = {
    "blobs": BLOBS,
    "positive": POSITIVE,
    "noise": NOISE,
    "principal components": NOISE / np.arange(1, 513) ** 0.4,
    "few dimensions": NOISE[:, :4] @ NOISE[:4],
    "classes along a ray": NOISE + 1 + LABELS[:, None] % 5,
    "pixels": (NOISE + np.roll(NOISE, 1, axis=1) + 2).clip(0) * RNG.uniform(0.2, 1, (400, 1)),
    "sparse bits": (NOISE > 2).astype(float),
    "one outlier": np.vstack([NOISE, 1e30 * NOISE[0]]),
    "equal rows": np.ones((400, 64)),
    "zeros": np.zeros((400, 64)),
    "one-hot": np.eye(64)[LABELS] * (1 + LABELS[:, None]),
}


@pytest.mark.parametrize("name", OTHER_DATA)
@pytest.mark.parametrize("offset", [0, 1, 1000])
def test_other_data_are_not_embeddings(name, offset):
    assert not are_embeddings(OTHER_DATA[name] + offset)


@pytest.mark.parametrize("factor", [1, 2.0**900, 2.0**-900])
def test_embeddings_are_recognised_despite_copies_and_zeros(factor):
    assert are_embeddings(factor * np.vstack([EMBEDDINGS, EMBEDDINGS, np.zeros((50, 96))]))


@pytest.mark.parametrize("form", [np.asarray, lambda x: da.from_array(x, chunks=70)])
def test_embeddings_get_the_cosine(build, caplog, form):
    with caplog.at_level(logging.INFO, "lcmd_dask"):
        index = build(form(EMBEDDINGS))
    assert metric_of(index) == "cosine"
    assert "chose `metric='cosine'`" in caplog.text
    assert_same_lists(index, build(EMBEDDINGS, metric="cosine"))
    assert (nearest(index, unit(EMBEDDINGS[:20]))[:, 0] == np.arange(20)).all()


def test_a_given_metric_is_obeyed(build):
    assert metric_of(build(EMBEDDINGS, metric="euclidean")) == "euclidean"


def test_a_constant_changes_nothing_in_other_data(build):
    whole_numbers = np.round(8 * POSITIVE)
    assert_same_lists(build(whole_numbers + 1000), build(whole_numbers, metric="euclidean"))


def test_a_chosen_cosine_takes_zero_rows(tmp_path):
    zero = np.zeros((1, 96))
    index = lcmd_dask.index(np.vstack([EMBEDDINGS, zero]), tmp_path)
    assert metric_of(index) == "cosine"
    assert nearest(index, zero)[0, 0] == 400
    assert np.mean(index.ranks()[0][:400, :10] == 400) < 0.005
    assert len(lcmd_dask.update(tmp_path, add=zero)) == 402


@pytest.mark.parametrize(
    ("first", "then", "metric"), [(EMBEDDINGS, BLOBS, "cosine"), (BLOBS, EMBEDDINGS, "euclidean")]
)
def test_updates_and_jobs_keep_the_metric(tmp_path, first, then, metric):
    job, store = tmp_path / "job.toml", tmp_path / "store"

    def run(vectors, more=""):
        np.save(tmp_path / "x.npy", vectors)
        job.write_text(f'store = "store"\ninputs = ["x.npy"]\n{more}')
        summary = lcmd_dask.run(job)
        return summary["action"], metric_of(lcmd_dask.Index(store))

    assert run(first) == ("built", metric)
    assert run(first) == ("unchanged", metric)
    assert run(np.vstack([first, then[:5]])) == ("updated", metric)
    assert metric_of(lcmd_dask.update(store, then)) == metric
    assert run(then) == ("unchanged", metric)
    assert run(then, "settings.top = 20") == ("rebuilt", metric)
    assert run(then, 'settings.top = 20\nmeasures.metric = "l1"') == ("rebuilt", "cityblock")


@pytest.mark.parametrize(
    ("stored", "new"), [(POSITIVE, unit(POSITIVE)), (unit(POSITIVE), POSITIVE)]
)
def test_rows_that_differ_in_normalisation_are_adapted(tmp_path, stored, new):
    index = lcmd_dask.index(stored[:360], tmp_path)
    assert metric_of(index) == "euclidean"
    found = nearest(index, new[360:])
    assert (LABELS[found] == LABELS[360:, None]).all()
    assert (nearest(index, new[360]) == found[0]).all()

    # The update adapts them, and so does a build, whichever kind is the majority.
    updated = lcmd_dask.update(tmp_path, add=new[360:])
    built = lcmd_dask.index(np.vstack([stored[:360], new[360:]]), tmp_path)
    for index in (updated, built):
        assert (LABELS[index.ranks()[0][:, :5]] == LABELS[:, None]).all()


def test_a_given_euclidean_metric_refuses_normalised_rows(tmp_path):
    index = lcmd_dask.index(POSITIVE, tmp_path, metric="euclidean")
    with pytest.raises(LcmdError, match=r"length 1, but .*`metric='cosine'`"):
        index.query(unit(POSITIVE)[0])
    with pytest.raises(LcmdError, match="length 1, but"):
        lcmd_dask.update(tmp_path, add=unit(POSITIVE)[:1])


@pytest.mark.parametrize("factor", [1 / 255, 10])
def test_rows_on_another_scale_are_refused(tmp_path, factor):
    index = lcmd_dask.index(POSITIVE[:380], tmp_path)
    scaled = factor * POSITIVE
    with pytest.raises(LcmdError, match="scale them alike"):
        index.query(scaled[380:])
    with pytest.raises(LcmdError, match="scale them alike"):
        lcmd_dask.update(tmp_path, add=scaled[380:])
    with pytest.raises(LcmdError, match="scale them alike"):
        lcmd_dask.update(tmp_path, np.vstack([POSITIVE[:380], scaled[380:]]))
    # A whole new collection brings its own scale.
    assert nearest(lcmd_dask.update(tmp_path, scaled), scaled[:20])[3, 0] == 3


@pytest.mark.parametrize("metric", [None, "euclidean"])
def test_outliers_zeros_and_distant_clusters_are_not_refused(tmp_path, metric):
    index = lcmd_dask.index(POSITIVE, tmp_path, metric=metric)
    odd = np.vstack([100 * POSITIVE[0], POSITIVE[1] / 100, np.zeros(96), np.eye(96)[0]])
    for rows in (*odd[:, None], odd, np.zeros((20, 96)), POSITIVE[:20] + 100):
        assert len(nearest(index, rows)) == len(rows)
    assert len(lcmd_dask.update(tmp_path, add=np.vstack([odd, POSITIVE[:20] + 100]))) == 424


def test_a_euclidean_store_is_checked_for_leaks_against_one_that_chose_the_cosine(build):
    train = build(EMBEDDINGS)
    test = build(np.vstack([unit(EMBEDDINGS[:3]), unit(NOISE[:40, :96])]))
    assert (metric_of(train), metric_of(test)) == ("cosine", "euclidean")
    leaks = test.duplicates(against=train)
    assert sorted(leaks["item"].to_pylist()) == sorted(leaks["copy"].to_pylist()) == ["0", "1", "2"]
