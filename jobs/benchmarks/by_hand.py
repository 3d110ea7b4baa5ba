"""Time the routines that this project implements itself against the libraries that offer them.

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

from lcmd_dask.clustering.consensus import normalised_mutual_information
from lcmd_dask.clustering.validity import davies_bouldin_index, silhouette_index
from lcmd_dask.filesystem import Folder
from lcmd_dask.store import StoreArray

rng = np.random.default_rng(0)


def seconds(function):
    """Return the shortest time of five calls."""
    return min(timeit.repeat(function, number=1, repeat=5))


def compare(name, ours, library):
    """Check that two functions give the same result, and print how their times compare."""
    np.testing.assert_allclose(ours(), library(), rtol=1e-3, atol=1e-6)
    our_seconds = seconds(ours)
    ratio = seconds(library) / our_seconds
    print(f"{name}: {our_seconds * 1e3:.1f} ms, and the library takes {ratio:.1f} times as long")


def chunks():
    """Compare reads with zarr's, on lists of 100,000 items that are in the page cache."""
    with tempfile.TemporaryDirectory() as scratch:
        ours = StoreArray(
            Folder.at(scratch), "lists", (100_000, 120), "float32", (4096, 120)
        ).with_sharding()
        ours.write_metadata()
        ours.write(0, rng.random(ours.shape, np.float32))
        by_zarr = zarr.open_array(f"{scratch}/lists", mode="r")
        halo = np.sort(rng.choice(len(ours), 20_000, replace=False))
        compare("read a block", lambda: ours.read(range(4096)), lambda: by_zarr[:4096])
        compare("read a halo", lambda: ours.take(halo), lambda: by_zarr.oindex[halo])


def indices():
    """Compare validity indices and NMI with scikit-learn's, at the sizes used to suggest k."""
    points = rng.standard_normal((1500, 64))
    distances = metrics.pairwise_distances(points).astype(np.float32)
    levels = [rng.permutation(1500) % count for count in range(2, 200, 10)]
    compare(
        "silhouette",
        lambda: [silhouette_index(distances, labels, np.bincount(labels)) for labels in levels],
        lambda: [
            metrics.silhouette_score(distances, labels, metric="precomputed") for labels in levels
        ],
    )
    compare(
        "Davies-Bouldin",
        lambda: [davies_bouldin_index(points, labels, np.bincount(labels)) for labels in levels],
        lambda: [metrics.davies_bouldin_score(points, labels) for labels in levels],
    )
    a, b = rng.integers(0, 20, (2, 400))
    compare(
        "NMI",
        lambda: normalised_mutual_information(a, b),
        lambda: metrics.normalized_mutual_info_score(a, b),
    )


def importing():
    """Print how much longer a clustering would take to start if it imported scikit-learn."""

    def run(extra_imports):
        code = f"import lcmd_dask.api.cluster{extra_imports}"
        return seconds(lambda: subprocess.run([sys.executable, "-c", code], check=True))

    print(f"importing sklearn.metrics adds {run(', sklearn.metrics') - run(''):.2f} s")


if __name__ == "__main__":
    with threadpool_limits(1):
        chunks()
        indices()
    importing()
