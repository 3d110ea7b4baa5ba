"""A number of clusters that is suggested, and how sure that is."""

from dataclasses import dataclass

import numpy as np

# A level that scores this share below the best counts 1/e as much.
_TEMPERATURE = 0.05
_NEAR = 1.5
_APART = 2


@dataclass(frozen=True)
class ClusterCountSuggestion:
    """`coarser` and `finer` are the best counts that are at most half and at least twice as many.

    `confidence` is the best score, times the share of the well-scoring levels whose clusters have
    the chosen size within a factor of 1.5. `choices` has the count that each of three validity
    indices prefers.
    """

    count: int
    confidence: float
    coarser: int | None
    finer: int | None
    choices: dict[str, int]

    @classmethod
    def from_scores(
        cls,
        count: int,
        counts: np.ndarray,
        scores: np.ndarray,
        choices: dict[str, int],
        pairs: np.ndarray | None = None,
    ) -> "ClusterCountSuggestion":
        """From the scores of the levels that have `counts` clusters, and so many `pairs` in them.

        Without the pairs, the clusters are taken to be of one size.
        """
        best, sizes = scores.max(), -np.log(counts) if pairs is None else np.log1p(pairs)
        # Each halving of the size weighs the same.
        widths = 1e-9 - np.gradient(sizes) if len(sizes) > 1 else 1
        weights = np.exp((scores - best) / max(_TEMPERATURE * abs(best), 1e-9)) * widths
        near = abs(sizes - np.interp(count, counts, sizes)) <= np.log(_NEAR)
        coarser, finer = (
            int(counts[side][scores[side].argmax()]) if side.any() else None
            for side in (counts * _APART <= count, counts >= count * _APART)
        )
        confidence = round(float(np.clip(best, 0, 1) * weights[near].sum() / weights.sum()), 2)
        return cls(count, confidence, coarser, finer, choices)
