"""What a square input holds, where the user has not said."""

import logging

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.inputs.sources import Source

log = logging.getLogger(__name__)

_FEWEST_ROWS, _ROWS_READ = 16, 64
_CLEAR_CORRELATION = 0.3


def _is_similarities(rows: np.ndarray) -> bool:
    """Whether the entries are large between items whose rows are alike, as no distances are."""
    own, pairs = np.arange(len(rows)), np.triu_indices(len(rows), 1)
    rows[own, own] = rows.mean(axis=1)
    # Some items are far from all, which makes all rows alike.
    profiles = rows - rows.mean(axis=0)
    with np.errstate(all="ignore"):
        return np.corrcoef(np.corrcoef(profiles)[pairs], rows[pairs])[0, 1] > _CLEAR_CORRELATION


def default_metric(source: Source) -> str:
    count, width = source.shape
    if count == width and count >= _FEWEST_ROWS:
        rows = source.read(range(min(count, _ROWS_READ))).astype(np.float64)
        corner = rows[:_FEWEST_ROWS, :_FEWEST_ROWS]
        if not corner.diagonal().any() and (corner > 0).mean() > 0.5:
            if _is_similarities(rows):
                raise LcmdError(
                    f"{source.origin}: has a zero diagonal, but is largest between items that are "
                    "alike: use --metric similarity, or --metric precomputed for distances"
                )
            return "precomputed"
        log.warning(
            f"{source.origin}: square, but read as vectors; for a matrix, use "
            "--metric precomputed or --metric similarity"
        )
    return "euclidean"
