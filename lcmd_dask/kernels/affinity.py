"""Gaussian affinities, and the transition matrices made of them."""

from collections.abc import Iterable

import numpy as np

from lcmd_dask.kernels.jit import kernel

# Stands in for a zero width: copies then have affinity 1, and all else next to none.
_NARROWEST = 1e-30


def log_affinity(
    distances: np.ndarray, own_radii: np.ndarray, their_radii: np.ndarray, alpha: float
) -> np.ndarray:
    """−d²/σ², with σ = α · the mean of the two radii. In float64, which cannot overflow here."""
    exponents = np.add(own_radii[:, None], their_radii, dtype=np.float64)
    exponents *= alpha / 2
    np.maximum(exponents, _NARROWEST, out=exponents)
    np.divide(distances, exponents, out=exponents)
    np.square(exponents, out=exponents)
    return np.negative(exponents, out=exponents)


def softmax_rows(logarithms: np.ndarray) -> np.ndarray:
    """exp of each row, scaled to sum to 1. An outlier's row does not underflow to nothing."""
    weights = np.exp(logarithms - logarithms.max(axis=1, keepdims=True))
    weights /= weights.sum(axis=1, keepdims=True)
    return weights.astype(np.float32)


def log_sum_exp(logarithms: Iterable[np.ndarray]) -> np.ndarray:
    """log Σ exp, with two of the terms in memory at a time."""
    terms = iter(logarithms)
    total = next(terms)
    for term in terms:
        np.logaddexp(total, term, out=total)
    return total


@kernel
def find_reverse_ranks(own: np.ndarray, slots: np.ndarray, lists: np.ndarray) -> np.ndarray:
    """Where item own[i] stands in lists[slots[i, j]]; the lists' width where it is absent."""
    places = np.empty(slots.shape, np.int32)
    width = np.int32(lists.shape[1])
    for i in range(len(own)):
        item = np.int32(own[i])
        for j in range(slots.shape[1]):
            theirs, place = lists[slots[i, j]], width
            for p in range(len(theirs)):
                place = min(place, np.int32(p) if theirs[p] == item else width)
            places[i, j] = place
    return places
