"""From scores to ranked lists."""

from collections.abc import Callable

import numpy as np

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


def keep_first_page(scores: np.ndarray, distances: np.ndarray) -> None:
    """Diffusion fills a page from one group, which may be wrong, so the input keeps a part."""
    for column, place in enumerate(_FIRST_PAGE[: distances.shape[1]]):
        if place < scores.shape[1]:
            ordered = np.partition(scores, -place, axis=1)
            own, bar, above = scores[:, column], ordered[:, -place], ordered[:, 1 - place :]
            scores[:, column] = np.where(own < bar, (bar + above.min(axis=1)) / 2, own)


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
