"""Visual dictionaries."""

from functools import partial
from typing import Any

import numpy as np

from lcmd_dask.api.arguments import validate_arguments
from lcmd_dask.compute.resources import ClientLike, Resources
from lcmd_dask.elsc.dictionary import fit_visual_words
from lcmd_dask.elsc.vectors import MultiViewVectors
from lcmd_dask.errors import LcmdError
from lcmd_dask.io.vectors import open_source
from lcmd_dask.kernels.clustering.words import nearest_words
from lcmd_dask.limits import check_memory
from lcmd_dask.measures.measure import check_metric_domain
from lcmd_dask.settings import Settings


class Dictionary:
    """Words for local descriptors such as SIFT.

    `words` is a float32 array with one row a word, and is all there is to save.
    """

    def __init__(self, words: Any) -> None:
        source = open_source(words, "words")
        check_memory(source.origin, source.shape[0], 12 * source.shape[1], "give fewer words")
        self.words = source.read(range(len(MultiViewVectors.from_source(source)))).astype(
            np.float32
        )
        check_metric_domain("euclidean", self.words, source.origin)

    @classmethod
    @validate_arguments
    def fit(
        cls,
        descriptors: Any,
        words: int,
        *,
        seed: int = 0,
        client: ClientLike = None,
        workers: int | None = None,
        memory_limit: int | str | None = None,
    ) -> "Dictionary":
        """Learn that many words from a file or a NumPy, zarr or Dask array, read in blocks."""
        source = open_source(descriptors, "descriptors")
        seed = Settings(seed=seed).seed
        with Resources(client, workers, memory_limit).open_runner() as runner:
            return cls(fit_visual_words(runner, source, words, seed))

    @validate_arguments
    def assign(self, descriptors: Any, nearest: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Each descriptor's nearest words and its Euclidean distances to them.

        Both have shape (descriptors, nearest), with the nearest word first.
        """
        source = open_source(descriptors, "descriptors")
        count, width = self.words.shape
        if nearest not in range(1, count + 1):
            raise LcmdError(f"nearest must be from 1 to the number of words, {count}")
        if source.shape[1] != width:
            raise LcmdError(
                f"{source.origin}: has vectors of width {source.shape[1]}, "
                f"but the words have width {width}"
            )
        search = partial(nearest_words, words=self.words, count=int(nearest))
        if not source.shape[0]:
            return search(np.empty((0, width), np.float32))
        check_memory(source.origin, source.shape[0], 16 * nearest, "assign them in batches")
        with Resources().open_runner() as runner:
            parts = MultiViewVectors.from_source(source).map(runner, "assign", search)
        numbers, distances = map(np.concatenate, zip(*parts, strict=True))
        return numbers, distances
