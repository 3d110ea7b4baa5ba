"""Time the matching of all pairs of MPEG-7 silhouettes, on one core.

Matching all pairs must take at most 2.5× the bare float32 matrix products for their point costs.
The baseline counts one product a pair, although each pair is matched both plain and mirrored.
"""

import argparse
import time

import numpy as np
from datasets import DATA
from threadpoolctl import threadpool_limits

from lcmd_dask.images.decoder import decode_rgba
from lcmd_dask.images.shapes import SHAPE_MEASURES
from lcmd_dask.measures.contour_matching import unpack_contour_features

MAX_RATIO = 2.5


def product_seconds(features: np.ndarray, block: int = 8) -> float:
    """Time the products of one triangle of pairs, in blocks that stay in the cache."""
    whole = len(features) // block * block
    blocks = features[:whole].reshape(whole // block, -1, features.shape[2])
    columns = np.ascontiguousarray(blocks.transpose(0, 2, 1))
    out = np.empty((blocks.shape[1], blocks.shape[1]), np.float32)
    start = time.perf_counter()
    for at, left in enumerate(blocks):
        for right in columns[:at]:
            np.matmul(left, right, out=out)
    seconds = time.perf_counter() - start
    return seconds * len(features) * (len(features) - 1) / (whole * (whole - block))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", default=list(SHAPE_MEASURES))
    arguments = parser.parse_args()
    files = [file.read_bytes() for file in sorted((DATA / "mpeg7" / "images").iterdir())]

    missed = []
    print("measure  ms/image  µs/pair  × products")
    for name in arguments.measures:
        describer = SHAPE_MEASURES[name]
        metric = describer.metric
        warm = np.stack([describer.describe(decode_rgba(data)) for data in files[:2]])
        metric.pairwise_distances(warm, warm)

        start = time.perf_counter()
        rows = np.stack([describer.describe(decode_rgba(data)) for data in files])
        described = time.perf_counter()
        metric.pairwise_distances(rows, rows)
        seconds = time.perf_counter() - described
        ratio = seconds / product_seconds(
            unpack_contour_features(rows, metric.point_count, metric.feature_count)
        )
        print(
            f"{name:7}  {1e3 * (described - start) / len(rows):8.1f}"
            f"  {2e6 * seconds / (len(rows) * (len(rows) - 1)):7.1f}  {ratio:10.2f}"
        )
        if ratio > MAX_RATIO:
            missed.append(name)
    if missed:
        raise SystemExit(f"too slow: {', '.join(missed)}")


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
