"""Benchmark clustering on deep embeddings, with and without the true count, and at scale.

    python jobs/benchmarks/counting.py [embeddings] [few] [weak] [million]

Exits with 1 if a requirement is missed.
"""

import sys
import tempfile
from functools import partial

import clustering_baselines as baselines
import numpy as np
from clustering import aim, missed, must
from commands import STORE, index, lcmd
from datasets import WORK, labelled_set, moved_fashion
from embedding_sets import LABELLED, store_of
from embedding_sets import embeddings as embedding_set
from sklearn.neighbors import kneighbors_graph

import lcmd_dask
from lcmd_dask import cluster
from lcmd_dask.cli.display import format_table
from lcmd_dask.clustering.partition import clustering_scores

SEEDS = range(3)
# The mean NMI that is required, and the one that is aimed for.
NMI_TARGETS = {
    "store, true k": (0.73, 0.76),
    "store, no k": (0.70, 0.74),
    "vectors, true k": (0.695, 0.73),
    "vectors, no k": (0.665, 0.70),
}


def scores(classes, labels):
    """Return the NMI, the pairwise F-score and the number of clusters."""
    figures = clustering_scores(np.unique(classes, return_inverse=True)[1], labels)
    return figures["nmi"], figures["f_score"], len(set(labels))


def mean_scores(classes, method):
    """Average the `scores` of `method(seed=...)` over the seeds."""
    return np.mean([scores(classes, method(seed=seed)) for seed in SEEDS], axis=0)


def labels_of(*arguments, **options):
    """Call `cluster`, and return only the labels."""
    return cluster(*arguments, **options).labels


def infomap(vectors, seed):
    """Cluster the graph of 10 nearest neighbours by Infomap, which chooses the count itself."""
    from infomap import Infomap

    sources, targets = kneighbors_graph(vectors, 10).nonzero()
    search = Infomap(two_level=True, silent=True, seed=seed + 1)
    search.add_links(zip(sources.tolist(), targets.tolist(), strict=True))
    modules = search.run().modules()
    return np.array([modules[row] for row in range(len(vectors))])


def _score_methods(name):
    """Return every method's mean scores on one set. The entry "classes" has the true count."""
    data = embedding_set(name)
    vectors = data.vectors
    count = len(set(data.labels))
    with store_of(vectors) as store:
        methods = {
            "store, true k": partial(labels_of, store, count),
            "store, no k": partial(labels_of, store),
            "vectors, true k": partial(labels_of, vectors, count, metric="cosine"),
            "vectors, no k": partial(labels_of, vectors, metric="cosine"),
            "graph, true k": partial(labels_of, store, count, method="graph"),
            "k-means": partial(baselines.k_means, [vectors], "euclidean", count),
        }
        results = {method: mean_scores(data.labels, run) for method, run in methods.items()}
    return results | {"classes": np.array([0, 0, count])}


def embeddings():
    """Score the methods on each labelled set of embeddings, with the true count and without."""
    by_set = [_score_methods(name) for name in LABELLED]
    # Each table has a row per set, and the columns NMI, F-score and count.
    tables = {method: np.array([results[method] for results in by_set]) for method in by_set[0]}
    for column, (figure, form) in enumerate({"NMI": ".3f", "F": ".3f", "count": ".0f"}.items()):
        rows = []
        for method, table in tables.items():
            values = [*table[:, column], table[:, column].mean()]
            rows.append([method, *(f"{value:{form}}" for value in values)])
        print(format_table([figure, *LABELLED, "mean"], rows))
    for method, (required, wanted) in NMI_TARGETS.items():
        table = tables[method]
        mean_nmi = table[:, 0].mean()
        must(mean_nmi >= required, f"{method}: NMI {mean_nmi:.3f} ≥ {required}")
        aim(mean_nmi >= wanted, f"{method}: NMI ≥ {wanted}")
        if method.endswith("true k"):
            lead = (table - tables["k-means"])[:, 0].min()
            must(lead >= -0.02, f"{method}: the least lead over k-means is {lead:+.3f}")
        else:
            n_close = (abs(np.log(table[:, 2] / tables["classes"][:, 2])) <= np.log(3)).sum()
            must(n_close >= 5, f"{method}: the count is within a factor of 3 on {n_close} sets")
    mean_f_score = tables["store, no k"][:, 1].mean()
    must(mean_f_score >= 0.45, f"store, no k: F {mean_f_score:.3f} ≥ 0.45")


def few():
    """Compare with Infomap where classes have one to five items, and no count is given."""
    for name in ("banking77", "caltech101"):
        results = []
        for seed in SEEDS:
            data = embedding_set(name).thinned(seed)
            with store_of(data.vectors) as store:
                labellings = [labels_of(store, seed=seed), labels_of(data.vectors, seed=seed)]
            labellings.append(infomap(data.vectors, seed))
            results.append([scores(data.labels, labels) for labels in labellings])
        *ours, (_, baseline, _) = np.mean(results, axis=0)
        for kind, (_, f_score, count) in zip(("store", "vectors"), ours, strict=True):
            claim = f"{name}, {kind}: F {f_score:.3f} with {count:.0f} clusters"
            must(f_score >= baseline, f"{claim}; Infomap {baseline:.3f}")


def weak():
    """Compare with spectral clustering on scene15's weak views, side by side in one input."""
    views, _, classes = labelled_set("scene15")
    joined = np.hstack(list(views.values())).astype(np.float32)
    spectral = mean_scores(classes, partial(baselines.spectral, [joined], "euclidean", 15))[0]
    with tempfile.TemporaryDirectory() as store:
        for kind, inputs in {"vectors": joined, "store": lcmd_dask.index(joined, store)}.items():
            ours = mean_scores(classes, partial(labels_of, inputs, 15))[0]
            must(ours >= spectral - 0.02, f"{kind}: NMI {ours:.3f}; spectral {spectral:.3f}")


def million():
    """Time clustering a store of a million items against its build, on two workers of 1 GiB."""
    workers = ("--workers", 2, "--memory-limit", "1GiB")
    built = index(moved_fashion(1_000_000), *workers)[0]
    for count in ((), ("--clusters", 10), ("--clusters", 1000), ("--clusters", 300_000)):
        done = lcmd("cluster", STORE, "--out", WORK / "clusters.parquet", *count, *workers)
        print(done.log.splitlines()[-1])
        share = done.seconds / built.seconds
        peak = max(done.client, done.worker)
        claim = f"{done.seconds:.1f} s, {share:.2f} of the build's {built.seconds:.0f} s"
        must(share <= 0.25 and peak <= 1024, f"{claim}; {done.client} and {done.worker} MiB")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (embeddings, few, weak, million)}
    for name in sys.argv[1:] or parts:
        parts[name]()
    sys.exit(bool(missed))
