"""Old stores and new builds give the answers that are saved in tests/golden.

Processors round differently, so by default scores may drift a little and near-ties may swap.
Answers whose names end in `.strict` depend on such ties, and are not compared. With
LCMD_GOLDEN_EXACT=1, on the machine that wrote the answers, all items must be equal, and all scores
within 1e-6.
"""

import os

import numpy as np
import pytest

from tests.golden.cases import CASES, run, saved_answers_path

EXACT = os.environ.get("LCMD_GOLDEN_EXACT") == "1"
# How far a value may drift, as a share of the largest in its row.
TOLERANCE = 1e-3
# The share of rows that may differ by more, because a near-tie changed a neighbourhood.
OUTLIER_SHARE = 0.03


def allowed_drift(expected):
    return TOLERANCE * np.nan_to_num(np.abs(expected)).max(axis=-1, keepdims=True)


def close_rows(found, expected):
    """Mark the rows whose values all agree within the tolerance."""
    found, expected = np.atleast_2d(found, expected)
    close = np.abs(found - expected) <= allowed_drift(expected)
    return (close | (np.isnan(found) & np.isnan(expected))).all(axis=1)


def same_items_but_for_ties(items, expected_items, expected_scores):
    """Whether each item's expected score is close to that of the place where it was found."""
    score_of = dict(zip(expected_items, expected_scores, strict=True))
    # An item that was not listed can only have been tied with the last one.
    scores = np.array([score_of.get(item, expected_scores[-1]) for item in items])
    moved = np.abs(scores - expected_scores) > 2 * allowed_drift(expected_scores)
    return not moved.any() and len(set(items)) == len(score_of)


def agreeing_rows(name, found, expected):
    """Mark the rows of one answer that agree with the saved ones."""
    scores = name.removesuffix("items") + "scores"
    if name.endswith(".items") and scores in expected:
        lists = zip(found[name], expected[name], expected[scores], strict=True)
        return np.array([same_items_but_for_ties(*row) for row in lists])
    if expected[name].dtype.kind == "f":
        return close_rows(found[name], expected[name])
    return np.atleast_1d(np.array_equal(found[name], expected[name]))


def assert_answers_agree(found, expected, exact):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        if name.endswith(".strict") and not exact:
            continue
        assert found[name].shape == values.shape, name
        if not exact:
            differing = np.flatnonzero(~agreeing_rows(name, found, expected))
            allowed = int(OUTLIER_SHARE * len(np.atleast_2d(values)))
            assert len(differing) <= allowed, f"{name} differs in rows {differing}"
        elif values.dtype.kind == "f":
            np.testing.assert_allclose(found[name], values, rtol=0, atol=1e-6, err_msg=name)
        else:
            np.testing.assert_array_equal(found[name], values, err_msg=name)


@pytest.mark.parametrize("case", CASES)
def test_answers(case, tmp_path):
    with np.load(saved_answers_path(case)) as expected:
        assert_answers_agree(run(case, tmp_path), dict(expected), EXACT)


def test_the_comparison_allows_only_ties_and_drift():
    def lists(items, scores):
        return {"a.items": np.array([list(items)]), "a.scores": np.array([scores])}

    expected = lists("abc", [0.9, 0.8999, 0.5])
    assert_answers_agree(lists("bac", [0.9001, 0.9, 0.5]), expected, exact=False)
    for wrong in (lists("acb", [0.9, 0.8999, 0.5]), lists("abc", [0.9, 0.8999, 0.51])):
        with pytest.raises(AssertionError):
            assert_answers_agree(wrong, expected, exact=False)
