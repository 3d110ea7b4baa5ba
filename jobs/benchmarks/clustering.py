"""Clustering: its quality beside other methods, its speed and memory, and its dictionaries.

    python jobs/benchmarks/clustering.py [PART]... [--sets NAME...]

Exits with 1 if a requirement is missed. An aim that is missed is only printed.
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
from lcmd_dask.clustering.elsc_paper import MAX_CONSENSUS_ROWS
from lcmd_dask.runtime.workers import Resources

SEEDS = range(5)
CAP_SECONDS = 90
LEAST_ON_VECTORS = {"digits": 0.85, "coil20": 0.88, "fashion": 0.60, "blobs": 0.98}
LEAST_BY_AFFINITY = {"mpeg7_distances": 0.94, "swedish_leaf_distances": 0.92, "mfeat": 0.90}
SUGGESTED_WELL = ("digits", "coil20", "mfeat", "mpeg7_distances", "swedish_leaf_distances")
BLOB_SIZES = [2000, 1000, 500, 200, 100, 100]
missed = []


def must(holds, claim):
    print("ok    " if holds else "MISSED", claim, flush=True)
    missed.extend([] if holds else [claim])


def aim(reached, claim):
    print("ok    " if reached else "short ", "aim:", claim, flush=True)


def load(name):
    if name == "fashion":
        return {"pixels": np.load(fashion())}, "euclidean", fashion_labels()
    if name == "blobs":
        vectors, classes = make_blobs(BLOB_SIZES, 32, random_state=0)
        return {"blobs": vectors}, "euclidean", classes
    return labelled_set(name)


def mean_nmi(classes, method):
    return np.mean([nmi(classes, method(seed=seed).labels) for seed in SEEDS])


def _judge_suggestions(name, counts, count):
    if name in SUGGESTED_WELL:
        miss = abs(np.median(counts) - count)
        aim(10 * miss <= 3 * count, "the median suggestion is within 30%")


def vectors(names):
    """Both presets, unseen items, and the suggested count."""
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
        if name in LEAST_ON_VECTORS:
            must(score >= LEAST_ON_VECTORS[name], f"NMI {score:.3f} ≥ {LEAST_ON_VECTORS[name]}")
            seen, unseen = np.mean([_halves(*views.values(), classes, s) for s in SEEDS], axis=0)
            must(abs(seen - unseen) <= 0.02, f"unseen {unseen:.3f} within .02 of fitted {seen:.3f}")
        if name == "blobs":
            must(set(counts) == {count}, "the suggestion is exact")
        _judge_suggestions(name, counts, count)


def _halves(points, classes, seed):
    seen, unseen = np.array_split(np.random.default_rng(seed).permutation(len(classes)), 2)
    fitted = ELSC(len(set(classes)), random_state=seed).fit(points[seen])
    return nmi(classes[seen], fitted.labels_), nmi(classes[unseen], fitted.predict(points[unseen]))


def stores(names):
    """Every method on a default store."""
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
        if least := LEAST_BY_AFFINITY.get(name):
            must(affinity >= least, f"affinity propagation's NMI {affinity:.3f} ≥ {least}")
        _judge_suggestions(name, counts, count)


def _until_capped(method, name, equalised, scores):
    resource.setrlimit(resource.RLIMIT_CPU, (CAP_SECONDS, CAP_SECONDS))
    warnings.simplefilter("ignore")
    views, metric, classes = load(name)
    views = [view.astype(np.float32) for view in views.values()]
    if equalised:
        spread = np.mean if metric == "precomputed" else lambda view: view.var(axis=0).sum() ** 0.5
        views = [view / spread(view) for view in views]
    for seed in SEEDS:
        scores[seed] = nmi(classes, method(views, metric, len(set(classes)), seed))


def _capped(method, name, equalised):
    """The mean NMI of the seeds that finish within the cap, and how many do."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "clustering_baselines"])
    scores = context.Array("d", [np.nan] * len(SEEDS), lock=False)
    process = context.Process(target=_until_capped, args=(method, name, equalised, scores))
    process.start()
    process.join()
    if process.exitcode > 0:
        raise RuntimeError(f"{method.__name__} failed on {name}")
    finished = [score for score in scores if not np.isnan(score)]
    return (np.mean(finished) if finished else 0.0), len(finished)


def others(names):
    """The baselines. Several views count as they are or equally, whichever scores higher."""
    for name in names:
        views, metric, classes = load(name)
        methods = [baselines.k_means, baselines.ek_means] if metric == "euclidean" else []
        ways = [False, True] if len(views) > 1 else [False]
        scores = {
            method.__name__: max(_capped(method, name, way) for way in ways)
            for method in [*methods, baselines.spectral]
        }
        if len(views) > 1:
            scores["co_trained"] = _capped(baselines.co_trained, name, False)
        print(
            format_table(
                [name, "NMI", "seeds"], [[n, f"{s:.3f}", c] for n, (s, c) in scores.items()]
            )
        )
        ours = mean_nmi(classes, partial(cluster, views, len(set(classes)), metric=metric))
        theirs, finished = scores["spectral"]
        aim(finished and ours >= theirs, f"auto's {ours:.3f} is at least spectral clustering's")


def _seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _faiss(points, count, seed, **options):
    import faiss

    means = faiss.Kmeans(points.shape[1], count, seed=seed, **options)
    means.train(points)
    return means


def speed(names):
    """Fashion from its file to labels, beside k-means. Workers are started beforehand."""
    path = fashion()

    def by_faiss(seed):
        points = np.load(path)
        _faiss(points, 10, seed, max_points_per_centroid=len(points)).assign(points)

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
    """A million rows beside 100,000, on two workers of 1 GiB."""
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
    """Of corel1k, an image after another."""
    path = WORK / "corel1k-sift.npy"
    if not path.exists():
        import cv2

        files, sift = sorted((DATA / "corel1k" / "images").iterdir()), cv2.SIFT_create()
        files = np.random.default_rng(0).permutation(files)
        found = [sift.detectAndCompute(cv2.imread(str(file), 0), None)[1] for file in files]
        WORK.mkdir(exist_ok=True)
        np.save(path, np.vstack([each for each in found if each is not None]).astype(np.uint8))
    return path


def dictionary(names):
    """1,024 words beside faiss k-means, by squared error on 50,000 held-out rows."""
    for path in (_sift(), moved_fashion(1_000_000)):
        rows = np.load(path, mmap_mode="r")
        train, held_out = rows[:-50_000], rows[-50_000:]
        began = time.process_time()
        ours = Dictionary.fit(train, 1024)
        between = time.process_time()
        theirs = Dictionary(_faiss(np.asarray(train, np.float32), 1024, 0).centroids)
        ratio = (between - began) / (time.process_time() - between)
        errors = [np.mean(each.assign(held_out)[1] ** 2) for each in (ours, theirs)]
        print(f"{path.name}: {len(train):,} rows, in {ratio:.2f} times faiss's processor time")
        must(errors[0] <= 1.01 * errors[1], f"the error is {errors[0] / errors[1]:.4f} of faiss's")


def main():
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
