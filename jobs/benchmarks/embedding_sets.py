"""Seven sets of deep embeddings, their variants, and the protocol that scores rankings of them.

Queries are the first 1,000 rows, or a set's own, and never count as their own hits. A ranking may
be short: the other items then follow in the order of the cosine.
"""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from datasets import DATA, labelled_set
from quality_sets import Figures
from sklearn.preprocessing import normalize

import lcmd_dask

# Constants are chosen on the first four and on the classic sets.
TUNING = ("oxford", "flowers5", "eth80", "banking77")
HELD_OUT = ("office10", "caltech101", "omniglot")
EMBEDDINGS = TUNING + HELD_OUT
LABELLED = tuple(name for name in EMBEDDINGS if name != "oxford")
MANY_CLASSES = ("eth80", "banking77", "caltech101", "omniglot")
QUERIES = LIST_LENGTH = 1000


@dataclass(frozen=True)
class Embeddings:
    """The queries are the first rows. `relevant` and `ignored` have a row for each of them."""

    vectors: np.ndarray
    relevant: np.ndarray
    ignored: np.ndarray
    labels: np.ndarray | None = None

    @classmethod
    def labelled(cls, vectors: np.ndarray, labels: np.ndarray) -> "Embeddings":
        itself = np.eye(min(QUERIES, len(labels)), len(labels), dtype=bool)
        return cls(vectors, (labels[:QUERIES, None] == labels) & ~itself, itself, labels)

    def quantised(self) -> "Embeddings":
        """After product quantisation to 8 bytes."""
        import faiss

        quantiser = faiss.ProductQuantizer(self.vectors.shape[1], 8, 8)
        quantiser.cp.seed, quantiser.cp.min_points_per_centroid = 1234, 1
        quantiser.train(self.vectors)
        decoded = quantiser.decode(quantiser.compute_codes(self.vectors))
        return replace(self, vectors=normalize(decoded))

    def thinned(self, seed: int) -> "Embeddings":
        """Between one and five random items of each class."""
        assert self.labels is not None
        rng = np.random.default_rng(seed)
        classes = (np.flatnonzero(self.labels == label) for label in np.unique(self.labels))
        chosen = [rng.permutation(rows)[: rng.integers(1, 6)] for rows in classes]
        rows = rng.permutation(np.concatenate(chosen))
        return self.labelled(self.vectors[rows], self.labels[rows])

    def first_tenth(self) -> "Embeddings":
        """The first tenth are the queries, or else the set's own, and only the rest count."""
        count = len(self.relevant) if self.labels is None else min(len(self.vectors) // 10, QUERIES)
        ignored = self.ignored[:count] | (np.arange(len(self.vectors)) < count)
        return replace(self, relevant=self.relevant[:count] & ~ignored, ignored=ignored)

    def figures(self, lists: np.ndarray | None = None) -> Figures:
        """Of a list for each query, or else of the cosine. Queries without hits are left out."""
        count = len(self.relevant)
        scores = self.vectors[:count] @ self.vectors.T
        if lists is not None:
            np.put_along_axis(scores, lists[:count], np.arange(lists.shape[1], 0, -1) + 1, axis=1)
        scores[self.ignored] = -np.inf
        order = np.argsort(-scores, axis=1, kind="stable")
        hits = np.take_along_axis(self.relevant, order, axis=1)[self.relevant.any(axis=1)]
        precisions = hits.cumsum(axis=1, dtype=np.float32) / np.arange(1, hits.shape[1] + 1)
        return {
            "mAP": 100 * float(np.mean((precisions * hits).sum(axis=1) / hits.sum(axis=1))),
            "P@1": 100 * float(hits[:, 0].mean()),
            "Recall@10": 100 * float(hits[:, :10].any(axis=1).mean()),
        }

    def by_cosine_of(self, vectors: np.ndarray) -> Figures:
        return replace(self, vectors=vectors).figures()


@cache
def embeddings(name: str) -> Embeddings:
    folder = DATA / "embeddings" / name
    if not (folder / "truth.json").exists():
        measures, _, labels = labelled_set(f"embeddings/{name}")
        return Embeddings.labelled(normalize(measures["vectors"].astype(np.float32)), labels)
    vectors = normalize(np.load(folder / "vectors.npy").astype(np.float32))
    queries = normalize(np.load(folder / "queries.npy").astype(np.float32))
    marked = np.zeros((2, len(queries), len(queries) + len(vectors)), bool)
    for query, truth in json.loads((folder / "truth.json").read_text()).items():
        for marks, kind in zip(marked, ("relevant", "ignored"), strict=True):
            marks[int(query), len(queries) + np.array(truth[kind], int)] = True
    marked[1, :, : len(queries)] = True
    return Embeddings(np.vstack([queries, vectors]), *marked)


@contextmanager
def store_of(inputs: Any, **options: Any) -> Iterator[lcmd_dask.Index]:
    with tempfile.TemporaryDirectory() as folder:
        yield lcmd_dask.index(inputs, Path(folder, "store"), **{"metric": "cosine"} | options)


def reranked(data: Embeddings, **options: Any) -> Figures:
    with store_of(data.vectors, top=LIST_LENGTH, **options) as index:
        return data.figures(index.ranks()[0])


def unseen(data: Embeddings, **options: Any) -> Figures:
    """The queries are held out of a store with default settings."""
    count = len(data.relevant)
    with store_of(data.vectors[count:], **options) as index:
        found = index.query(data.vectors[:count], top=LIST_LENGTH)
    return data.figures(found.items.astype(int) + count)
