"""The whole `lcmd index` command against baselines on the same cores.

python jobs/benchmarks/speed.py [fashion] [hnsw] [start] [paper] [matrix]
"""

import sys
import time

import faiss
import numpy as np
from commands import STORE, describe, index, run
from datasets import DATA, ROOT, WORK, fashion_labels
from datasets import fashion as fashion_file

import lcmd_dask

sys.path.append(str(ROOT))
from tests.lcmd.reference_paper import paper_scores


def precisions(lists):
    labels = fashion_labels()
    hits = labels[lists] == labels[:, None]
    return ", ".join(f"P@{k} {100 * hits[:, :k].mean():.2f}" for k in (1, 10, 100))


def distances(vectors):
    return np.sqrt(
        faiss.pairwise_distances(vectors, vectors).clip(0)
        * (1 - np.eye(len(vectors), dtype=np.float32))
    )


def fashion():
    vectors, began = np.load(fashion_file()), time.perf_counter()
    exact = faiss.knn(vectors, vectors, 101)[1][:, 1:]
    baseline = time.perf_counter() - began
    print(f"faiss.knn: {baseline:.1f} s; {precisions(exact)}")
    done, info = index(fashion_file(), "--workers", 2)
    print(f"lcmd index: {done.seconds / baseline:.2f}× faiss; {describe(done, info)}")
    print(f"  {precisions(lcmd_dask.Index(STORE).ranks()[0])}")


def hnsw():
    """Medians of five runs, taken in turn. The baseline is spared its start and its output."""
    vectors, pairs = np.load(fashion_file()), []
    for _ in range(5):
        began, graph = time.perf_counter(), faiss.IndexHNSWFlat(vectors.shape[1], 16)
        graph.hnsw.efConstruction, graph.hnsw.efSearch = 60, 110
        graph.add(vectors)
        graph.search(vectors, 101)
        baseline, (done, info) = time.perf_counter() - began, index(fashion_file())
        print(f"HNSW: {baseline:.1f} s; lcmd index: {describe(done, info)}", flush=True)
        pairs.append((baseline, done.seconds))
    baseline, seconds = np.median(pairs, axis=0)
    print(f"{seconds:.1f} s against {baseline:.1f} s: {seconds / baseline:.2f}×")


def start():
    imports = "import distributed, zarr, numba, faiss"
    baseline = min(run(sys.executable, "-c", imports).seconds for _ in range(3))
    seconds = min(index(DATA / "digits" / "pixels.npy")[0].seconds for _ in range(3))
    print(f"digits: {seconds:.2f} s, {seconds / baseline:.2f}× `{imports}` ({baseline:.2f} s)")


def paper():
    """The baseline is spared SAN, which in NumPy would take far longer than its iteration."""
    vectors = np.load(fashion_file())[:5000]
    np.save(WORK / "five.npy", vectors)
    done, info = index(WORK / "five.npy", "--preset", "paper", "--mode", "exact", "--workers", 2)
    began = time.perf_counter()
    paper_scores([distances(vectors)], neighbours=info["neighbourhoods"]["five"]["mean_size"])
    baseline = time.perf_counter() - began
    print(f"paper: {baseline / done.seconds:.1f}× as fast as NumPy ({baseline:.1f} s)")
    print(f"  {describe(done, info)}")


def matrix():
    file = WORK / "matrix.npy"
    np.save(file, distances(np.load(fashion_file())[:20_000]))
    for preset in ("auto", "paper"):
        flags = ["--preset", preset, "--mode", "exact", "--workers", 2, "--memory-limit", "1GiB"]
        print(f"20,000², exact {preset}: {describe(*index(file, *flags))}")
    file.unlink()


if __name__ == "__main__":
    parts = {part.__name__: part for part in (fashion, hnsw, start, paper, matrix)}
    for name in sys.argv[1:] or parts:
        parts[name]()
