"""Clusters of deep embeddings, with the true number and without; and of a million items.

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
from embedding_sets import EMBEDDINGS, store_of
from embedding_sets import embeddings as embedding_set
from sklearn.neighbors import kneighbors_graph

import lcmd_dask
from lcmd_dask import cluster
from lcmd_dask.cli.display import format_table
from lcmd_dask.clustering.partition import clustering_scores

SEEDS = range(3)
LABELLED = [name for name in EMBEDDINGS if name != "oxford"]
# The least mean NMI, and the aim.
BARS = {
    "store, true k": (0.73, 0.76),
    "store, no k": (0.70, 0.74),
    "vectors, true k": (0.695, 0.73),
    "vectors, no k": (0.665, 0.70),
}


def scores(classes, labels):
    """NMI, pairwise F and the count."""
    found = clustering_scores(np.unique(classes, return_inverse=True)[1], labels)
    return found["nmi"], found["f_score"], len(set(labels))


def mean_scores(classes, method):
    return np.mean([scores(classes, method(seed=seed)) for seed in SEEDS], axis=0)


def labels_of(*given, **options):
    return cluster(*given, **options).labels


def infomap(vectors, seed):
    """On the graph of 10 neighbours."""
    from infomap import Infomap

    graph, search = (
        kneighbors_graph(vectors, 10),
        Infomap(two_level=True, silent=True, seed=seed + 1),
    )
    search.add_links(zip(*(each.tolist() for each in graph.nonzero()), strict=True))
    modules = search.run().modules()
    return np.array([modules[row] for row in range(len(vectors))])


def embeddings():
    found = {}
    for name in LABELLED:
        data = embedding_set(name)
        count, vectors = len(set(data.labels)), data.vectors
        with store_of(vectors) as store:
            methods = {
                "store, true k": partial(labels_of, store, count),
                "store, no k": partial(labels_of, store),
                "vectors, true k": partial(labels_of, vectors, count, metric="cosine"),
                "vectors, no k": partial(labels_of, vectors, metric="cosine"),
                "graph, true k": partial(labels_of, store, count, method="graph"),
                "k-means": partial(baselines.k_means, [vectors], "euclidean", count),
            }
            own = {way: mean_scores(data.labels, method) for way, method in methods.items()}
        found[name] = own | {"classes": np.array([0, 0, count])}
    of = {way: np.array([each[way] for each in found.values()]) for way in found[name]}
    for column, (figure, form) in enumerate({"NMI": ".3f", "F": ".3f", "count": ".0f"}.items()):
        rows = [
            [w, *(f"{v:{form}}" for v in (*a[:, column], a[:, column].mean()))]
            for w, a in of.items()
        ]
        print(format_table([figure, *LABELLED, "mean"], rows))
    for way, (least, wanted) in BARS.items():
        must((mean := of[way][:, 0].mean()) >= least, f"{way}: NMI {mean:.3f} ≥ {least}")
        aim(mean >= wanted, f"{way}: NMI ≥ {wanted}")
        if way.endswith("true k"):
            lead = (of[way] - of["k-means"])[:, 0].min()
            must(lead >= -0.02, f"{way}: the least lead over k-means is {lead:+.3f}")
        else:
            near = (abs(np.log(of[way][:, 2] / of["classes"][:, 2])) <= np.log(3)).sum()
            must(near >= 5, f"{way}: the count is within a factor of 3 on {near} sets")
    must((mean := of["store, no k"][:, 1].mean()) >= 0.45, f"store, no k: F {mean:.3f} ≥ 0.45")


def few():
    """One to five items a class, and no k."""
    for name in ("banking77", "caltech101"):
        found = []
        for seed in SEEDS:
            data = embedding_set(name).thinned(seed)
            with store_of(data.vectors) as store:
                ours = (labels_of(store, seed=seed), labels_of(data.vectors, seed=seed))
            found.append([scores(data.labels, own) for own in (*ours, infomap(data.vectors, seed))])
        *ours, (_, theirs, _) = np.mean(found, axis=0)
        for way, (_, f_score, count) in zip(("store", "vectors"), ours, strict=True):
            claim = (
                f"{name}, {way}: F {f_score:.3f} with {count:.0f} clusters; Infomap {theirs:.3f}"
            )
            must(f_score >= theirs, claim)


def weak():
    """scene15's views, side by side in one input."""
    views, _, classes = labelled_set("scene15")
    joined = np.hstack(list(views.values())).astype(np.float32)
    theirs = mean_scores(classes, partial(baselines.spectral, [joined], "euclidean", 15))[0]
    with tempfile.TemporaryDirectory() as store:
        for way, given in {"vectors": joined, "store": lcmd_dask.index(joined, store)}.items():
            ours = mean_scores(classes, partial(labels_of, given, 15))[0]
            must(ours >= theirs - 0.02, f"{way}: NMI {ours:.3f}; spectral {theirs:.3f}")


def million():
    """A store, on two workers of 1 GiB, against its build."""
    workers = ("--workers", 2, "--memory-limit", "1GiB")
    built = index(moved_fashion(1_000_000), *workers)[0]
    for count in ((), ("--clusters", 10), ("--clusters", 1000), ("--clusters", 300_000)):
        done = lcmd("cluster", STORE, "--out", WORK / "clusters.parquet", *count, *workers)
        print(done.log.splitlines()[-1])
        share, peak = done.seconds / built.seconds, max(done.client, done.worker)
        claim = f"{done.seconds:.1f} s, {share:.2f} of the build's {built.seconds:.0f} s"
        must(share <= 0.25 and peak <= 1024, f"{claim}; {done.client} and {done.worker} MiB")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (embeddings, few, weak, million)}
    for name in sys.argv[1:] or parts:
        parts[name]()
    sys.exit(bool(missed))
