"""Visual dictionaries: ELSC on a sample gives first words, and streamed rounds improve them."""

from functools import partial, reduce

import numpy as np

from lcmd_dask.clustering import elsc_auto
from lcmd_dask.clustering.lsh import RandomProjector
from lcmd_dask.clustering.merging import embed_sample
from lcmd_dask.clustering.points import MultiViewVectors
from lcmd_dask.errors import LcmdError
from lcmd_dask.io.sources import Source
from lcmd_dask.kernels.kmeans import initialise_words, sum_by_nearest_word
from lcmd_dask.runtime.executor import Runner

MAX_DICTIONARY_WORDS = 16_384
_SAMPLED_A_WORD = 16
# Descriptors a word that each of Lloyd's rounds looks at. One more round looks at all.
_ROUNDS = (32, 32, 64, 64, 64, 128, 128, 256, 256, 256)
# Words creep in one direction for many rounds, so stepping past the mean saves about half.
_OVERSTEP = 1.6


def _sums(
    projector: RandomProjector, words: np.ndarray, rows: slice, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    return sum_by_nearest_word(projector.standardise(values[rows]), words)


def fit_visual_words(runner: Runner, source: Source, count: int, seed: int = 0) -> np.ndarray:
    """`count` words for the source's descriptors, as float32 rows."""
    if count not in range(1, MAX_DICTIONARY_WORDS + 1):
        raise LcmdError(f"a dictionary has from 1 to {MAX_DICTIONARY_WORDS:,} words, not {count}")
    count, vectors, rng = (
        int(count),
        MultiViewVectors.from_source(source),
        np.random.default_rng(seed),
    )
    rows = vectors.sample_for_clusters(runner, max(_SAMPLED_A_WORD * count, 1024), seed, count).rows
    projector = elsc_auto.fit_projector(rows, vectors.widths, rng)
    projected = projector.project(rows)
    points = embed_sample(elsc_auto.fit_ensemble_on_sample(projected, rng), projected)[1]
    words = initialise_words(projector.standardise(rows), points, count, rng)
    schedule = [(max(len(vectors) // (each * count), 1), _OVERSTEP) for each in _ROUNDS]
    for number, (stride, step) in enumerate([*schedule, (1, 1.0)]):
        share = slice(number % stride, None, stride)
        parts = vectors.map(runner, "words", partial(_sums, projector, words, share))
        sums, sizes = (reduce(np.add, part) for part in zip(*parts, strict=True))
        used = sizes > 0
        words[used] += step * (sums[used] / sizes[used, None] - words[used])
    return (words / projector.scale + projector.centre).astype(np.float32)
