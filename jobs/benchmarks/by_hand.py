"""What is written by hand beside a library, against that library.

python jobs/benchmarks/by_hand.py
"""

import subprocess
import sys
import tempfile
import timeit

import numpy as np
import zarr
from sklearn import metrics
from threadpoolctl import threadpool_limits

from lcmd_dask.clustering import consensus, validity
from lcmd_dask.filesystem import Folder
from lcmd_dask.store import StoreArray

rng = np.random.default_rng(0)


def seconds(function):
    return min(timeit.repeat(function, number=1, repeat=5))


def compare(name, ours, theirs):
    np.testing.assert_allclose(ours(), theirs(), rtol=1e-3, atol=1e-6)
    own, other = seconds(ours), seconds(theirs)
    print(f"{name}: {own * 1e3:.1f} ms, and the library takes {other / own:.1f} times as long")


def chunks():
    """Lists of 100,000 items in a build's chunks, in the page cache."""
    with tempfile.TemporaryDirectory() as scratch:
        ours = StoreArray(
            Folder.at(scratch), "lists", (100_000, 120), "float32", (4096, 120)
        ).with_sharding()
        ours.write_metadata()
        ours.write(0, rng.random(ours.shape, np.float32))
        theirs = zarr.open_array(f"{scratch}/lists", mode="r")
        halo = np.sort(rng.choice(len(ours), 20_000, replace=False))
        compare("read a block", lambda: ours.read(range(4096)), lambda: theirs[:4096])
        compare("read a halo", lambda: ours.take(halo), lambda: theirs.oindex[halo])


def indices():
    """As for a suggested count: 1,500 points, in every tenth of the counts up to 200."""
    points = rng.standard_normal((1500, 64))
    distances = metrics.pairwise_distances(points).astype(np.float32)
    levels = [rng.permutation(1500) % count for count in range(2, 200, 10)]
    compare(
        "silhouette",
        lambda: [validity.silhouette_index(distances, each, np.bincount(each)) for each in levels],
        lambda: [
            metrics.silhouette_score(distances, each, metric="precomputed") for each in levels
        ],
    )
    compare(
        "Davies-Bouldin",
        lambda: [validity.davies_bouldin_index(points, each, np.bincount(each)) for each in levels],
        lambda: [metrics.davies_bouldin_score(points, each) for each in levels],
    )
    a, b = rng.integers(0, 20, (2, 400))
    compare(
        "NMI",
        lambda: consensus.normalised_mutual_information(a, b),
        lambda: metrics.normalized_mutual_info_score(a, b),
    )


def importing():
    def run(more):
        code = f"import lcmd_dask.api.cluster{more}"
        return seconds(lambda: subprocess.run([sys.executable, "-c", code], check=True))

    print(f"importing sklearn.metrics adds {run(', sklearn.metrics') - run(''):.2f} s")


if __name__ == "__main__":
    with threadpool_limits(1):
        chunks()
        indices()
    importing()
