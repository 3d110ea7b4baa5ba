"""Clustering: its quality beside other methods, its speed and memory, and its dictionaries.

    python jobs/benchmarks/clustering.py [PART]... [--sets NAME...]

Each PART is one function below, and all run by default. The script exits with 1 if a requirement
is missed. An aim that is missed is only printed.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
import warnings
from functools import partial

import clustering_baselines as baselines
import numpy as np
from datasets import DATA, SETS, WORK, fashion, fashion_labels, labelled_set, moved_fashion
from sklearn.cluster import KMeans
from sklearn.datasets import make_blobs
from sklearn.metrics import normalized_mutual_info_score as nmi

import lcmd_dask
from lcmd_dask import ELSC, Dictionary, cluster
from lcmd_dask.cli.display import format_table
from lcmd_dask.clustering.consensus import MAX_CONSENSUS_ROWS
from lcmd_dask.runtime.workers import Resources

SEEDS = range(5)
# Processor time that a baseline may use for all seeds of one data set.
CAP_SECONDS = 90
# The required mean NMI of ELSC on vectors, and of affinity propagation on a store.
MIN_NMI_ON_VECTORS = {"digits": 0.85, "coil20": 0.88, "fashion": 0.60, "blobs": 0.98}
MIN_NMI_BY_AFFINITY = {"mpeg7_distances": 0.94, "swedish_leaf_distances": 0.92, "mfeat": 0.90}
# The data sets on which the suggested count should be close to the true one.
COUNTABLE_SETS = ("digits", "coil20", "mfeat", "mpeg7_distances", "swedish_leaf_distances")
BLOB_SIZES = [2000, 1000, 500, 200, 100, 100]
# The claims of the requirements that have been missed so far.
missed = []


def must(holds, claim):
    """Print whether a requirement holds, and record it if it does not."""
    print("ok    " if holds else "MISSED", claim, flush=True)
    if not holds:
        missed.append(claim)


def aim(reached, claim):
    """Print whether an aim is reached. Missing it is not a failure."""
    print("ok    " if reached else "short ", "aim:", claim, flush=True)


def load(name):
    """Return a data set's views by name, their metric, and the true classes."""
    if name == "fashion":
        return {"pixels": np.load(fashion())}, "euclidean", fashion_labels()
    if name == "blobs":
        vectors, classes = make_blobs(BLOB_SIZES, 32, random_state=0)
        return {"blobs": vectors}, "euclidean", classes
    return labelled_set(name)


def mean_nmi(classes, method):
    """Return the mean NMI of `method(seed=...)` over the seeds."""
    return np.mean([nmi(classes, method(seed=seed).labels) for seed in SEEDS])


def _judge_suggestions(name, counts, count):
    if name in COUNTABLE_SETS:
        miss = abs(np.median(counts) - count)
        aim(10 * miss <= 3 * count, "the median suggestion is within 30%")


def vectors(names):
    """Score both presets on vectors, on unseen items, and by the suggested count."""
    for name in names:
        views, metric, classes = load(name)
        if metric == "precomputed":
            continue
        count = len(set(classes))
        score = mean_nmi(classes, partial(cluster, views, count))
        consensus = "mcla" if len(classes) > MAX_CONSENSUS_ROWS["cspa"] else None
        paper = mean_nmi(
            classes, partial(cluster, views, count, preset="paper", consensus=consensus)
        )
        counts = [int(cluster(views, seed=seed).labels.max()) + 1 for seed in SEEDS]
        print(f"{name}: auto {score:.3f}, paper {paper:.3f}; suggested {counts}, true {count}")
        if name in MIN_NMI_ON_VECTORS:
            min_nmi = MIN_NMI_ON_VECTORS[name]
            must(score >= min_nmi, f"NMI {score:.3f} ≥ {min_nmi}")
            halves = [_score_halves(*views.values(), classes, seed) for seed in SEEDS]
            seen, unseen = np.mean(halves, axis=0)
            must(abs(seen - unseen) <= 0.02, f"unseen {unseen:.3f} within .02 of fitted {seen:.3f}")
        if name == "blobs":
            must(set(counts) == {count}, "the suggestion is exact")
        _judge_suggestions(name, counts, count)


def _score_halves(points, classes, seed):
    """Fit on a random half, and return the NMI on that half and on the other."""
    seen, unseen = np.array_split(np.random.default_rng(seed).permutation(len(classes)), 2)
    fitted = ELSC(len(set(classes)), random_state=seed).fit(points[seen])
    return nmi(classes[seen], fitted.labels_), nmi(classes[unseen], fitted.predict(points[unseen]))


def stores(names):
    """Score every method on a default store."""
    for name in names:
        views, metric, classes = load(name)
        count = len(set(classes))
        with tempfile.TemporaryDirectory() as store:
            lcmd_dask.index(views, store, metric=metric)
            elsc, cut, affinity = (
                mean_nmi(classes, partial(cluster, store, count, method=method))
                for method in ("elsc", "graph", "affinity")
            )
            counts = [int(cluster(store, seed=seed).labels.max()) + 1 for seed in SEEDS]
        scores = f"elsc {elsc:.3f}, graph {cut:.3f}, affinity {affinity:.3f}"
        print(f"{name}: {scores}; suggested {counts}, true {count}")
        if name in MIN_NMI_BY_AFFINITY:
            min_nmi = MIN_NMI_BY_AFFINITY[name]
            must(affinity >= min_nmi, f"affinity propagation's NMI {affinity:.3f} ≥ {min_nmi}")
        _judge_suggestions(name, counts, count)


def _score_until_killed(method, name, equalised, scores):
    """Write each seed's NMI to the shared array `scores`, until the time cap ends this process."""
    resource.setrlimit(resource.RLIMIT_CPU, (CAP_SECONDS, CAP_SECONDS))
    warnings.simplefilter("ignore")
    views, metric, classes = load(name)
    views = [view.astype(np.float32) for view in views.values()]
    if equalised:
        spread = np.mean if metric == "precomputed" else lambda view: view.var(axis=0).sum() ** 0.5
        views = [view / spread(view) for view in views]
    for seed in SEEDS:
        scores[seed] = nmi(classes, method(views, metric, len(set(classes)), seed))


def _score_with_cap(method, name, equalised):
    """Return the mean NMI of the seeds that finish within the time cap, and their number."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "clustering_baselines"])
    scores = context.Array("d", [np.nan] * len(SEEDS), lock=False)
    process = context.Process(target=_score_until_killed, args=(method, name, equalised, scores))
    process.start()
    process.join()
    if process.exitcode > 0:
        raise RuntimeError(f"{method.__name__} failed on {name}")
    finished = [score for score in scores if not np.isnan(score)]
    return (np.mean(finished) if finished else 0.0), len(finished)


def others(names):
    """Score the baselines. Views are left as they are or scaled alike, whichever scores higher."""
    for name in names:
        views, metric, classes = load(name)
        methods = [baselines.k_means, baselines.ek_means] if metric == "euclidean" else []
        scalings = [False, True] if len(views) > 1 else [False]
        scores = {
            method.__name__: max(_score_with_cap(method, name, equalised) for equalised in scalings)
            for method in [*methods, baselines.spectral]
        }
        if len(views) > 1:
            scores["co_trained"] = _score_with_cap(baselines.co_trained, name, False)
        rows = [[method, f"{score:.3f}", seeds] for method, (score, seeds) in scores.items()]
        print(format_table([name, "NMI", "seeds"], rows))
        ours = mean_nmi(classes, partial(cluster, views, len(set(classes)), metric=metric))
        spectral, finished = scores["spectral"]
        aim(finished and ours >= spectral, f"auto's {ours:.3f} is at least spectral clustering's")


def _seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _fit_faiss_kmeans(points, count, seed, **options):
    import faiss

    means = faiss.Kmeans(points.shape[1], count, seed=seed, **options)
    means.train(points)
    return means


def speed(names):
    """Time Fashion-MNIST from file to labels, beside k-means. Workers are started beforehand."""
    path = fashion()

    def by_faiss(seed):
        points = np.load(path)
        _fit_faiss_kmeans(points, 10, seed, max_points_per_centroid=len(points)).assign(points)

    with Resources(workers=2).connect() as available:
        client = available.start().client
        methods = {
            "threads": lambda seed: cluster(path, 10, seed=seed),
            "workers": lambda seed: cluster(path, 10, seed=seed, client=client),
            "scikit-learn": lambda seed: KMeans(10, n_init=1, random_state=seed).fit(np.load(path)),
            "faiss": by_faiss,
        }
        # The first round warms up. k-means's time varies with its start, hence the mean.
        rounds = [[_seconds(partial(m, seed)) for m in methods.values()] for seed in (0, *SEEDS)]
    seconds = dict(zip(methods, np.mean(rounds[1:], axis=0), strict=True))
    print(format_table(["fashion", "seconds"], [[name, f"{s:.2f}"] for name, s in seconds.items()]))
    for name in ("threads", "workers"):
        ratio = seconds[name] / seconds["scikit-learn"]
        must(ratio <= 2, f"on {name}, {ratio:.2f} times scikit-learn's k-means, at most 2")
        ratio = seconds[name] / seconds["faiss"]
        aim(ratio <= 1, f"on {name}, {ratio:.2f} times faiss k-means on all points")


def _peak_mib():
    with open("/proc/self/status") as status:  # noqa: PTH123
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) >> 10


def scale(names):
    """Time a million rows against 100,000, on two workers of 1 GiB."""
    paths = [moved_fashion(count) for count in (100_000, 1_000_000)]
    with Resources(workers=2, memory_limit="1GiB").connect() as available:
        client = available.start().client
        runs = [partial(cluster, path, 10, client=client) for path in paths]
        small, large = np.median([list(map(_seconds, runs)) for _ in range(3)], axis=0)
        peak = max(client.run(_peak_mib).values())
    must(
        large <= 12 * small, f"{large:.1f} s is {large / small:.1f} times {small:.1f} s, at most 12"
    )
    must(peak <= 1024, f"a worker's peak is {peak} MiB, at most 1,024")


def _sift():
    """Return the path of a file with corel1k's SIFT descriptors, computing it on first use."""
    path = WORK / "corel1k-sift.npy"
    if not path.exists():
        import cv2

        sift = cv2.SIFT_create()
        files = sorted((DATA / "corel1k" / "images").iterdir())
        files = np.random.default_rng(0).permutation(files)
        per_image = [sift.detectAndCompute(cv2.imread(str(file), 0), None)[1] for file in files]
        WORK.mkdir(exist_ok=True)
        np.save(path, np.vstack([rows for rows in per_image if rows is not None]).astype(np.uint8))
    return path


def dictionary(names):
    """Compare 1,024 words with faiss k-means, by squared error on 50,000 held-out rows."""
    for path in (_sift(), moved_fashion(1_000_000)):
        rows = np.load(path, mmap_mode="r")
        train, held_out = np.split(rows, [-50_000])
        began = time.process_time()
        ours = Dictionary.fit(train, 1024)
        between = time.process_time()
        by_faiss = Dictionary(_fit_faiss_kmeans(np.asarray(train, np.float32), 1024, 0).centroids)
        ratio = (between - began) / (time.process_time() - between)
        errors = [np.mean(words.assign(held_out)[1] ** 2) for words in (ours, by_faiss)]
        print(f"{path.name}: {len(train):,} rows, in {ratio:.2f} times faiss's processor time")
        must(errors[0] <= 1.01 * errors[1], f"the error is {errors[0] / errors[1]:.4f} of faiss's")


def main():
    """Run the chosen parts, and return whether a requirement was missed."""
    parts = {part.__name__: part for part in (vectors, stores, others, speed, scale, dictionary)}
    sets = [*SETS, "blobs", "fashion"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--sets", nargs="+", choices=sets, default=sets)
    arguments = parser.parse_args()
    for name in arguments.parts or parts:
        print(f"\n{name}: {parts[name].__doc__}")
        parts[name](arguments.sets)
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
