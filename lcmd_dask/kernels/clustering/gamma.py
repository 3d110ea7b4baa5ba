"""Hubert's Γ of every level of a dendrogram: how well its clusters agree with the similarities.

Γ is the cosine between two n × n matrices: the similarities, and 1 for each pair in one cluster.
Unlike the silhouette, it takes an item that stands alone as it comes.
"""

import numpy as np

from lcmd_dask.kernels.clustering.dendrogram import leaf_order
from lcmd_dask.kernels.jit import kernel
from lcmd_dask.spans import split_batches

_PROBES = 1024
_PROBES_A_PRODUCT = 64
# Similarities are the cosine to the powers 2, 4 and 8. Tight classes show under a high one.
_POWERS = 3
# Where no level fits well, coarse clusters are arbitrary, and finer ones are at least pure.
_TILT = 0.4
# Two powers whose counts are within this factor see the same clusters, unless those are tiny.
_SAME_SCALE, _TINY = 2.5, 16
# Splitting off a few strays hardly changes Γ, so the coarsest level that is as good is taken.
_AS_GOOD = 0.998


@kernel
def _add_pairs(
    cosines: np.ndarray, probes: np.ndarray, joins: np.ndarray, sums: np.ndarray, totals: np.ndarray
) -> None:
    """To the row of the merge that joins a pair, add its similarities and 1."""
    for i in range(len(probes)):
        for step in (-1, 1):
            join = 0
            for place in range(probes[i] + step, -1 if step < 0 else len(joins) + 1, step):
                join = max(join, joins[place - max(step, 0)])
                similarity = max(np.float64(cosines[i, place]), 0.0)
                for power in range(_POWERS):
                    similarity *= similarity
                    sums[join, power] += similarity
                    totals[power] += similarity * similarity
                sums[join, _POWERS] += 1


def hubert_gammas(units: np.ndarray, merges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Γ for 1, 2, … n − 1 clusters of unit vectors in random order: a column for each power.

    It is estimated from the pairs of the first vectors. Also how many of those each level joins.
    """
    order, joins = leaf_order(merges)
    ordered, sums, totals = units[order], np.zeros((len(merges), _POWERS + 1)), np.zeros(_POWERS)
    for probes in split_batches(np.flatnonzero(order < _PROBES), _PROBES_A_PRODUCT):
        _add_pairs(ordered[probes] @ ordered.T, probes, joins, sums, totals)
    inside = sums.cumsum(axis=0)[::-1]
    return inside[:, :-1] / np.sqrt(inside[:, -1:] * totals + 1e-300), inside[:, -1]


def best_gamma_level(table: np.ndarray) -> tuple[int, np.ndarray]:
    """From Γ for 2, 3, … clusters: the best count, and a score for each."""
    counts = np.arange(len(table)) + 2
    scores = table * counts[:, None] ** (_TILT * (1 - table.max()) ** 2)
    peaks = counts[(scores >= _AS_GOOD * scores.max(axis=0)).argmax(axis=0)]
    power = scores.max(axis=0).argmax()
    # The higher power then only splits them.
    if (
        power
        and _TINY * peaks[power] < len(table)
        and _SAME_SCALE * peaks[power - 1] >= peaks[power]
    ):
        power -= 1
    return int(peaks[power]), scores.max(axis=1)
