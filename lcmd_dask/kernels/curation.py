"""What neighbour lists say of items that are unusually near to another, or far from all."""

import numpy as np

_CHANCE = 1e-4
_LARGEST_RATIO = 0.3
_NEAREST_PAIRED = 3
# Of the normal distribution. Outliers move neither it nor the median.
_UPPER_DECILE = 1.2816
_LEAST_DEVIATION = 0.02
_NEARLY = 0.9
_DEVIATIONS = np.array([2.25, 5.5])


def _chance_ratio_below(distances: np.ndarray, rank: int) -> float:
    """From how the distances grow between a fifth of `rank` and `rank`."""
    inner = max(rank // 5, 1)
    near, far, last = distances[distances[:, inner - 1] > 0][:, [inner - 1, rank - 1, -1]].T
    if inner == rank or not len(near):
        return _CHANCE
    per_dimension = np.median(np.log(far / near)) / np.log(rank / inner)
    return float((_CHANCE / rank) ** per_dimension * np.median(far / last))


def estimate_chance_ratio(distances: np.ndarray) -> float:
    """A ratio of a list's first distance to its last that one item in 10,000 has by chance.

    Where items lie at random in D dimensions, the number within a distance grows as its D-th
    power. So points in a plane come very near each other without being copies, and embeddings do
    not. D is read from the lists, which makes the ratio fit squared distances too. The edge of a
    class or of a group of copies makes D seem small, so it is read at two depths.
    """
    length = distances.shape[1]
    ratios = [_chance_ratio_below(distances, rank) for rank in (length, max(length // 5, 1))]
    return min(max(ratios), _LARGEST_RATIO)


def select_near_pairs(ratios: np.ndarray, threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """The lists and places of enough pairs within the threshold to hold each group together."""
    within = (ratios <= threshold).sum(axis=1, keepdims=True)
    places = np.arange(ratios.shape[1])
    lists, chosen = np.nonzero(
        (places < np.minimum(within, _NEAREST_PAIRED)) | (places == within - 1)
    )
    return lists, chosen


def outlier_scores_from_radii(radii: np.ndarray, typical: float) -> np.ndarray:
    """0 for the median radius, and 1 for one that is nearly the `typical` distance of any pair.

    An item that far from its nearest has no neighbours to speak of. Embeddings can be no farther,
    so a fixed number of standard deviations would never find one among them; but 1 is kept
    within `_DEVIATIONS`, for collections with very tight classes or with none.
    """
    middle, upper = np.quantile(radii, [0.5, 0.9])
    deviation = max((upper - middle) / _UPPER_DECILE, _LEAST_DEVIATION * middle)
    unit = np.clip(_NEARLY * (typical - middle), *(_DEVIATIONS * deviation))
    return (radii - middle) / (unit or 1)
