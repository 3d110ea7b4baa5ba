"""ELSC as a scikit-learn estimator.

Visual dictionaries.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from numbers import Integral
from typing import Any, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClusterMixin
from sklearn.utils import check_random_state
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data

from lcmd_dask.api.arguments import check_argument, validate_arguments
from lcmd_dask.api.cluster import assign_clusters, fit_elsc, open_vector_inputs
from lcmd_dask.clustering import elsc_auto
from lcmd_dask.clustering.dictionary import fit_visual_words
from lcmd_dask.clustering.model import ElscModel
from lcmd_dask.clustering.points import HASHABLE_METRICS, MultiViewVectors
from lcmd_dask.errors import LcmdError
from lcmd_dask.filesystem import Location
from lcmd_dask.io.objects import is_location
from lcmd_dask.io.vectors import open_source
from lcmd_dask.kernels.kmeans import nearest_words
from lcmd_dask.limits import check_memory
from lcmd_dask.measures.measure import check_metric_domain, parse_metric_name
from lcmd_dask.runtime.workers import ClientLike, Resources
from lcmd_dask.settings import ClusterParams, Settings


class _WrongTypeError(LcmdError, TypeError):
    """scikit-learn's conventions ask for a `TypeError` where an array holds objects."""


@contextmanager
def _as_own_errors() -> Iterator[None]:
    try:
        yield
    except TypeError as error:
        raise _WrongTypeError(str(error)) from error
    except (ValueError, OverflowError, RuntimeError) as error:
        raise LcmdError(str(error)) from error


class ELSC(ClusterMixin, BaseEstimator):
    """Ensemble-based locality sensitive clustering.

    X may also be a zarr or Dask array or the path of a file, which is read in blocks, or a
    mapping from names to several views. The work runs on the current Dask client, if any.

    Parameters
    ----------
    n_clusters
        By default a number is suggested.
    preset
        auto, or paper for the method as published.
    consensus
        For the paper preset: cspa, hgpa or mcla alone, and not the most agreed of the three.
    metric
        euclidean, cosine or correlation.
    random_state
        The seed of the sample and the projections.

    Attributes
    ----------
    labels_
        The cluster of each row of the last X fitted.
    n_clusters_
        How many clusters there are.
    choices_
        Without `n_clusters`, the number that each of three validity indices prefers; else None.

    References
    ----------
    Gao, Li, Tang, Wei, "An ensemble based locality sensitive image clustering method", 2013.
    """

    def __init__(
        self,
        n_clusters: int | None = None,
        *,
        preset: str = "auto",
        consensus: str | None = None,
        metric: str = "euclidean",
        random_state: Any = 0,
    ) -> None:
        self.n_clusters = n_clusters
        self.preset = preset
        self.consensus = consensus
        self.metric = metric
        self.random_state = random_state

    def _checked(self, X: Any, *, reset: bool) -> Mapping[str, Any]:
        views = isinstance(X, Mapping) and not issparse(X)
        # Files and chunked arrays may not fit in memory; values are checked block by block.
        if not views and not is_location(X) and not hasattr(X, "chunks"):
            with _as_own_errors():
                X = validate_data(self, X, reset=reset, ensure_all_finite=False)
        elif reset and hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        return X if views else {"X": X}

    def _adopt(self, model: ElscModel) -> Self:
        self._model = model
        self.n_clusters_, self.n_features_in_ = model.clusters, int(model.views.widths.sum())
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")

    def fit(self, X: Any, y: Any = None) -> Self:
        seed: Any = self.random_state
        if not isinstance(seed, Integral):
            with _as_own_errors():
                seed = check_random_state(seed).randint(2**31)
        for name in ("preset", "consensus", "metric"):
            check_argument(name, getattr(self, name))
        params = ClusterParams(self.n_clusters, "elsc", self.preset, self.consensus, int(seed))
        if parse_metric_name(self.metric) not in HASHABLE_METRICS:
            raise LcmdError(
                f"metric {self.metric!r}: ELSC hashes vectors under {', '.join(HASHABLE_METRICS)}; "
                "lcmd_dask.cluster takes the others"
            )
        collection = open_vector_inputs(self._checked(X, reset=True), self.metric)
        fitted = fit_elsc(collection, params, Resources())
        self.labels_, suggestion = fitted.partition.labels, fitted.partition.suggestion
        self.choices_ = suggestion.choices if suggestion else None
        return self._adopt(fitted.model)

    @available_if(lambda self: self.preset == "auto")
    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Take in a batch. The clusters keep their numbers, and how many there are is fixed."""
        if not self.__sklearn_is_fitted__():
            return self.fit(X)
        collection = open_vector_inputs(self._checked(X, reset=False))
        vectors = self._model.views.match_inputs(collection.array_inputs)
        with Resources().open_runner(collection.read_locations) as runner:
            model = elsc_auto.partial_fit_elsc(runner, self._model, vectors)
            self.labels_ = model.assign(runner, vectors).labels
        return self._adopt(model)

    def predict(self, X: Any) -> np.ndarray:
        """The cluster of each row, without re-clustering."""
        check_is_fitted(self)
        return assign_clusters(self._model, self._checked(X, reset=False), Resources()).labels

    def save(self, file: Location) -> None:
        """Write the fitted model as plain arrays, with no pickle."""
        check_is_fitted(self)
        self._model.save(file)

    @classmethod
    def load(cls, file: Location) -> Self:
        """An estimator that can `predict` and `partial_fit`, from a saved model."""
        model = ElscModel.load(file)
        metric = str(model.views.metrics[0])
        estimator = cls(model.clusters, preset=model.preset, metric=metric, random_state=model.seed)
        return estimator._adopt(model)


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
