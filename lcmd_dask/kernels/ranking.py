"""From scores to ranked lists."""

from collections.abc import Callable

import numpy as np

from lcmd_dask.kernels.jit import kernel
from lcmd_dask.kernels.selection import descending, largest

# Ties scores to the input, in place. Their leading columns are its nearest, at the given distances.
Anchor = Callable[[np.ndarray, np.ndarray], None]

# The places, from 1, that the input's nearest items have at worst.
_FIRST_PAGE = (4, 6, 8, 9, 10)
_NUDGE, _USUAL_RANK = np.float32(0.1), 100


def shortlists(
    panel: np.ndarray, own: np.ndarray, neighbours: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each query's `neighbours`, then as many of its best other rows; and their scores.

    `own` is each query's row of the panel, which is spoiled.
    """
    queries, width = neighbours.shape
    lanes = np.arange(queries)
    rows, scores = neighbours, panel[neighbours, lanes[:, None]]
    others = min(len(panel) - width - 1, width)
    if others > 0:
        panel[neighbours, lanes[:, None]] = panel[own, lanes] = -1
        other_rows, other_scores = largest(panel, queries, others)
        rows, scores = np.hstack([rows, other_rows]), np.hstack([scores, other_scores])
    return rows, scores


@kernel
def _raise_to(scores: np.ndarray, places: np.ndarray) -> None:
    """Raise column c, where it is below place places[c], to just above the score there."""
    page = np.empty(places[-1], np.float32)
    last = len(page) - 1
    for row in scores:
        page[:] = -1
        for score in row:
            if score > page[last]:
                at = last
                while at and page[at - 1] < score:
                    page[at], at = page[at - 1], at - 1
                page[at] = score
        for column, place in enumerate(places):
            if row[column] < page[place - 1]:
                at = place
                while at < last and page[at] > row[column]:
                    at += 1
                row[column] = (page[place - 1] + page[place - 2]) / 2
                for moved in range(min(at, last), place - 1, -1):
                    page[moved] = page[moved - 1]
                page[place - 1] = row[column]


def keep_first_page(scores: np.ndarray, distances: np.ndarray) -> None:
    """Diffusion fills a page from one group, which may be wrong, so the input keeps a part."""
    if places := [place for place in _FIRST_PAGE[: distances.shape[1]] if place <= scores.shape[1]]:
        _raise_to(scores, np.array(places))


def nudge(scores: np.ndarray, distances: np.ndarray) -> None:
    """Where the graph is not to be trusted, the input leads, and the scores only nudge it."""
    listed, others = np.hsplit(scores, [distances.shape[1]])
    usual = np.maximum(distances[:, :_USUAL_RANK][:, -1:], np.float32(1e-35))
    listed[:], others[:] = usual / (usual + distances) * (1 + _NUDGE * listed.clip(0, 1)), 0


def best_first(
    rows: np.ndarray, scores: np.ndarray, copies: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Sort by score, then by column, and cut to the width of `copies`, the leading columns.

    `copies` marks the items at distance zero: they take the best score, and so come first.
    """
    width = copies.shape[1]
    scores[:, :width] = np.where(copies, scores.max(axis=1, keepdims=True), scores[:, :width])
    order, best = descending(scores, width)
    return np.take_along_axis(rows, order, axis=1), best
