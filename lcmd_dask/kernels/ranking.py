"""From scores to ranked lists."""

import numpy as np

from lcmd_dask.kernels.selection import descending, largest


def rank_panel(
    panel: np.ndarray, own: np.ndarray, neighbours: np.ndarray, copies: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each query's best rows of the panel and their scores, best first. Spoils the panel.

    `own` is each query's row, and `neighbours` the rows of its neighbour list, which sets the
    length of the result and breaks ties. `copies` marks the neighbours at distance zero: they
    take the query's best score, and so come first.
    """
    queries, width = neighbours.shape
    lanes = np.arange(queries)
    rows, scores = neighbours, panel[neighbours, lanes[:, None]]
    others = min(len(panel) - width - 1, width)
    if others > 0:
        panel[neighbours, lanes[:, None]] = panel[own, lanes] = -1
        other_rows, other_scores = largest(panel, queries, others)
        rows, scores = np.hstack([rows, other_rows]), np.hstack([scores, other_scores])
    return best_first(rows, scores, copies)


def best_first(
    rows: np.ndarray, scores: np.ndarray, copies: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Sort by score, then by column, and cut to the width of `copies`, the leading columns."""
    width = copies.shape[1]
    scores[:, :width] = np.where(copies, scores.max(axis=1, keepdims=True), scores[:, :width])
    order, best = descending(scores, width)
    return np.take_along_axis(rows, order, axis=1), best
