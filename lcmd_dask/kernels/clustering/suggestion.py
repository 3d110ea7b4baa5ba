"""A number of clusters that is suggested, and how sure that is."""

from dataclasses import dataclass

import numpy as np

# A level that scores this share below the best counts 1/e as much.
_TEMPERATURE = 0.05
_NEAR = 1.5
_APART = 2


@dataclass(frozen=True)
class Suggestion:
    """`coarser` and `finer` are the best counts that are at most half and at least twice as many.

    `confidence` is the share of the well-scoring levels that lie within a factor of 1.5 of the
    count. `choices` has the count that each of three validity indices prefers.
    """

    count: int
    confidence: float
    coarser: int | None
    finer: int | None
    choices: dict[str, int]

    @classmethod
    def of(
        cls, count: int, counts: np.ndarray, scores: np.ndarray, choices: dict[str, int]
    ) -> "Suggestion":
        """From the scores of the levels that have `counts` clusters."""
        best = scores.max()
        # Over the count, so that each doubling weighs the same.
        weights = np.exp((scores - best) / max(_TEMPERATURE * abs(best), 1e-9)) / counts
        near = (counts * _NEAR >= count) & (counts <= count * _NEAR)
        coarser, finer = (
            int(counts[side][scores[side].argmax()]) if side.any() else None
            for side in (counts * _APART <= count, counts >= count * _APART)
        )
        confidence = round(float(weights[near].sum() / weights.sum()), 2)
        return cls(count, confidence, coarser, finer, choices)
