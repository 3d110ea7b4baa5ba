import pickle
from pathlib import Path

import numpy as np
import pytest

from lcmd_dask import ELSC, LcmdError, cluster
from tests.support.samples import blobs

VECTORS, CLASSES = blobs(spread=0.5)


@pytest.mark.parametrize("preset", ["auto", "paper"])
def test_a_saved_model_assigns_as_the_fitted_one(tmp_path, preset):
    fitted = ELSC(6, preset=preset, metric="cosine", random_state=3).fit(VECTORS)
    fitted.save(tmp_path / "model")
    loaded, unseen = ELSC.load(tmp_path / "model"), blobs(seed=1)[0]
    np.testing.assert_array_equal(loaded.predict(5 * unseen), fitted.predict(unseen))
    assert loaded.get_params() == fitted.get_params()
    assert hasattr(loaded, "partial_fit") == (preset == "auto")


def format_1_rows(start, stop):
    """Three groups along a line. No random numbers, whose streams may change."""
    rows = np.arange(start, stop)[:, None]
    return 100 * (rows % 3) + np.sin(rows * [1, 2, 3])


@pytest.mark.parametrize(("preset", "numbers"), [("auto", [0, 1, 2]), ("paper", [0, 1, 2])])
def test_models_of_format_1_still_work(preset, numbers):
    """Each file was fitted on rows 0 to 11 with 3 clusters. Never make them anew."""
    model = ELSC.load(Path(__file__).parents[1] / "clustering" / f"format-1-{preset}.npz")
    assert model.predict(format_1_rows(12, 42)).tolist() == numbers * 10
    if preset == "auto":
        assert model.partial_fit(format_1_rows(42, 102)).labels_.tolist() == numbers * 20


def test_views_are_matched_by_name_or_order_or_side_by_side(tmp_path):
    left, right = np.hsplit(VECTORS, 2)
    labels = cluster({"left": left, "right": right}, 6, model=tmp_path / "model").labels
    model = ELSC.load(tmp_path / "model")
    for given in ({"right": right, "left": left}, {"a": left, "b": right}, VECTORS):
        np.testing.assert_array_equal(model.predict(given), labels)
    with pytest.raises(LcmdError, match=r"width 4, but the model was fitted on width 4 \+ 4"):
        model.predict({"left": left})


@pytest.fixture
def model(tmp_path):
    ELSC(6).fit(VECTORS).save(tmp_path / "model.npz")
    return tmp_path / "model.npz"


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:50_000] + bytes(8) + data[50_008:],
        lambda data: pickle.dumps(ELSC()),
    ],
    ids=["empty", "truncated", "overwritten", "pickle"],
)
def test_a_damaged_file_is_refused(model, damage):
    model.write_bytes(damage(model.read_bytes()))
    with pytest.raises(LcmdError, match="not a model"):
        ELSC.load(model)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("lcmd_model_format", lambda old: 2, "upgrade lcmd-dask"),
        ("preset", lambda old: np.array([print], object), "not a model"),
        ("projector.centre", lambda old: old[1:], "not a model"),
        ("projector.centre", lambda old: old.astype(str), "not a model"),
        ("ensemble.medoids", lambda old: old[:, :0], "not a model"),
        ("rule.anchors.members", lambda old: old + 1, "not a model"),
        ("rule.anchors.labels", lambda old: np.where(old, old, -9), "not a model"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(model, name, change, message):
    with np.load(model) as file:
        arrays = {**file, name: change(file[name])}
    np.savez(model, **arrays)
    with pytest.raises(LcmdError, match=message):
        ELSC.load(model)
