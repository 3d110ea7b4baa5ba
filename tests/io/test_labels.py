"""Scores that cannot flatter."""

import numpy as np
import pandas as pd
import pytest

from lcmd_dask import LcmdError, evaluate_queries
from lcmd_dask.io.labels import read_labels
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
