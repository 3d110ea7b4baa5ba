"""A uniform sample of the distinct rows: those whose contents have the lowest hashes.

Such samples of different blocks or batches merge into a sample of their union.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lcmd_dask.kernels.jit import kernel


@kernel
def _row_keys(values: np.ndarray, salts: np.ndarray) -> np.ndarray:
    keys = np.empty(len(values), np.uint64)
    zero, one, half = np.uint64(0), np.uint64(1), np.uint64(32)
    for i in range(len(values)):
        key = zero
        for j in range(len(salts)):
            bits = np.float64(values[i, j]).view(np.uint64)
            bits = bits if bits << one else zero  # −0 is 0
            mixed = (bits ^ (bits >> half) ^ salts[j]) * np.uint64(0x9E3779B97F4A7C15)
            key += (mixed ^ (mixed >> half)) * np.uint64(0xBF58476D1CE4E5B9)
        keys[i] = key
    return keys


@dataclass(frozen=True)
class MinHashSample:
    """Distinct rows by ascending key, so the first few are a random sample too."""

    keys: np.ndarray
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.keys)

    @classmethod
    def from_rows(cls, values: np.ndarray, size: int, seed: int) -> "MinHashSample":
        salts = np.random.default_rng(seed).integers(2**64, size=values.shape[1], dtype=np.uint64)
        return cls._lowest(_row_keys(values, salts), values, size)

    @classmethod
    def merge(cls, samples: Sequence["MinHashSample"], size: int) -> "MinHashSample":
        keys = np.concatenate([sample.keys for sample in samples])
        return cls._lowest(keys, np.concatenate([sample.rows for sample in samples]), size)

    @classmethod
    def _lowest(cls, keys: np.ndarray, rows: np.ndarray, size: int) -> "MinHashSample":
        keys, first = np.unique(keys, return_index=True)
        return cls(keys[:size], rows[first[:size]])
