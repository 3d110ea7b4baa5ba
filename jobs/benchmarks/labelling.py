"""`lcmd label` on the labelled sets of embeddings, beside plainer methods. Means of three draws.

python jobs/benchmarks/labelling.py
"""

import numpy as np
from embedding_sets import LABELLED, embeddings, store_of
from sklearn.metrics import average_precision_score
from sklearn.neighbors import NearestNeighbors
from sklearn.semi_supervised import LabelSpreading

from lcmd_dask.cli.display import format_table

EXAMPLES, WRONG = 5, 0.1


def few_labels(classes, rng):
    given = np.full(len(classes), -1)
    for label in np.unique(classes):
        given[rng.permutation(np.flatnonzero(classes == label))[:EXAMPLES]] = label
    return given


def some_wrong(classes, rng):
    given, count = classes.copy(), classes.max() + 1
    rows = rng.permutation(len(classes))[: int(WRONG * len(classes))]
    given[rows] = (classes[rows] + rng.integers(1, count, len(rows))) % count
    return given


def figures(index, vectors, classes, nearest, seed):
    given = few_labels(classes, rng := np.random.default_rng(seed))
    known, noisy = np.flatnonzero(given >= 0), some_wrong(classes, rng)

    def accuracy(found):
        return np.mean(found[given < 0] == classes[given < 0])

    def spreading(alpha):
        method = LabelSpreading("knn", n_neighbors=10, alpha=alpha, max_iter=1000)
        return accuracy(method.fit(vectors, given).transduction_)

    doubt, votes = index.label(noisy)["doubt"], (noisy[nearest] != noisy[:, None]).mean(axis=1)
    return {
        "accuracy": accuracy(np.array(index.label(given)["suggested"].to_pylist(), int)),
        "  nearest example": accuracy(given[known[(vectors @ vectors[known].T).argmax(axis=1)]]),
        "  LabelSpreading, α 0.2": spreading(0.2),
        "  LabelSpreading, α 0.9": spreading(0.9),
        "AP of doubt": average_precision_score(noisy != classes, doubt),
        "  10-nearest vote": average_precision_score(noisy != classes, votes),
    }


def main():
    found = {}
    for name in LABELLED:
        data = embeddings(name)
        classes = np.unique(data.labels, return_inverse=True)[1]
        nearest = NearestNeighbors(n_neighbors=10).fit(data.vectors).kneighbors()[1]
        with store_of(data.vectors) as index:
            draws = [figures(index, data.vectors, classes, nearest, seed) for seed in range(3)]
        found[name] = [100 * np.mean([draw[key] for draw in draws]) for key in draws[0]]
    rows = zip(draws[0], np.transpose(list(found.values())), strict=True)
    cells = [[key, *(f"{value:.1f}" for value in (*own, own.mean()))] for key, own in rows]
    print(format_table(["percent", *found, "mean"], cells))


if __name__ == "__main__":
    main()
