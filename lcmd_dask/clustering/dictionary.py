"""Learn a dictionary of visual words, which are cluster centres of local image descriptors.

A sample is embedded by ensemble locality-sensitive clustering (ELSC) and grouped by k-means. Each
group's mean descriptor is an initial word. Lloyd's algorithm then refines the words, in ten rounds
on growing subsets of the descriptors and a last round on all of them. The descriptors are read in
blocks, so they need not fit in memory.
"""

from functools import partial, reduce

import numpy as np

from lcmd_dask.clustering.elsc import fit_auto_ensemble, fit_auto_projector
from lcmd_dask.clustering.lsh import RandomProjector
from lcmd_dask.clustering.merging import embed_sample
from lcmd_dask.clustering.points import MultiViewVectors
from lcmd_dask.errors import LcmdError
from lcmd_dask.io.sources import Source
from lcmd_dask.kernels.kmeans import initialise_words, sum_by_nearest_word
from lcmd_dask.runtime.executor import Runner

MAX_DICTIONARY_WORDS = 16_384
# The size of the sample that gives the initial words.
_SAMPLES_PER_WORD = 16
_MIN_SAMPLE_SIZE = 1024
# Descriptors per word in each of Lloyd's rounds but the last.
_DESCRIPTORS_PER_WORD = (32, 32, 64, 64, 64, 128, 128, 256, 256, 256)
# Words keep moving in one direction, so stepping past the mean saves about half of the rounds.
_OVER_RELAXATION = 1.6


def fit_visual_words(runner: Runner, source: Source, count: int, seed: int = 0) -> np.ndarray:
    """Learn `count` words from descriptors of shape (n, d), as float32 of shape (count, d)."""
    if count not in range(1, MAX_DICTIONARY_WORDS + 1):
        raise LcmdError(f"a dictionary has from 1 to {MAX_DICTIONARY_WORDS:,} words, not {count}")
    count = int(count)
    vectors = MultiViewVectors.from_source(source)
    rng = np.random.default_rng(seed)

    sample_size = max(_SAMPLES_PER_WORD * count, _MIN_SAMPLE_SIZE)
    sample = vectors.sample_for_clusters(runner, sample_size, seed, count).rows
    projector = fit_auto_projector(sample, vectors.widths, rng)
    projected = projector.project(sample)
    _, points = embed_sample(fit_auto_ensemble(projected, rng), projected)
    words = initialise_words(projector.standardise(sample), points, count, rng)

    for round_number, per_word in enumerate(_DESCRIPTORS_PER_WORD):
        stride = max(len(vectors) // (per_word * count), 1)
        rows = slice(round_number % stride, None, stride)
        _move_words(runner, vectors, projector, words, rows, step=_OVER_RELAXATION)
    _move_words(runner, vectors, projector, words, rows=slice(None), step=1.0)
    # Undo the standardisation.
    return (words / projector.scale + projector.centre).astype(np.float32)


def _move_words(
    runner: Runner,
    vectors: MultiViewVectors,
    projector: RandomProjector,
    words: np.ndarray,
    rows: slice,
    step: float,
) -> None:
    """Run one of Lloyd's rounds in place, on the given `rows` of every block.

    Each word moves towards the mean of its nearest descriptors. A `step` of 1 reaches that mean.
    """
    parts = vectors.map(runner, "words", partial(_sum_block, projector, words, rows))
    sums, sizes = (reduce(np.add, arrays) for arrays in zip(*parts, strict=True))
    used = sizes > 0
    words[used] += step * (sums[used] / sizes[used, None] - words[used])


def _sum_block(
    projector: RandomProjector, words: np.ndarray, rows: slice, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each word, the sum and the number of the descriptors nearest to it."""
    return sum_by_nearest_word(projector.standardise(values[rows]), words)
