"""What updates do to a store's clusters, and to the recall of a new class.

python jobs/benchmarks/nights.py [clusters] [recall]
"""

import logging
import sys
import tempfile

import numpy as np
from datasets import labelled_set
from sklearn.neighbors import NearestNeighbors

import lcmd_dask
from lcmd_dask.filesystem import Folder
from lcmd_dask.store import Snapshot

SETS = ("digits", "coil20", "embeddings/office10", "embeddings/flowers5", "embeddings/eth80")
HELD_OUT_CLASSES = 5


def night(vectors, metric, count, **change):
    """The clusters before and after an update."""
    with tempfile.TemporaryDirectory() as store:
        before = lcmd_dask.cluster(lcmd_dask.index(vectors, store, metric=metric), count).labels
        return before, lcmd_dask.update(store, **change).clusters().labels


def clusters():
    print("set: kept when shifted; kept in another space; false new clusters; new class apart")
    for name in SETS:
        measures, _, labels = labelled_set(name)
        x, count = next(iter(measures.values())).astype(np.float32), labels.max() + 1
        metric, rng = "cosine" if "/" in name else "euclidean", np.random.default_rng(0)
        noise = x.std() * rng.normal(size=x.shape)
        before, after = night(x, metric, count, inputs=(x + noise / 1000)[1:])
        shifted = np.mean(before[1:] == after)
        turn = np.linalg.qr(rng.normal(size=(x.shape[1],) * 2))[0]
        turned = np.mean(np.equal(*night(x, metric, count, inputs=x @ turn + noise / 2)))
        false = sum(
            night(x[:cut], metric, count, add=x[cut:])[1].max() + 1 - count
            for cut in (len(x) * 9 // 10, len(x) // 2, len(x) // 8)
        )
        apart = []
        for new in range(HELD_OUT_CLASSES):
            before, after = night(x[labels != new], metric, count - 1, add=x[labels == new])
            apart.append(np.mean(after[len(before) :] >= count - 1))
        print(f"{name}: {shifted:.1%}; {turned:.1%}; {false}; {np.mean(apart):.0%}")


def recall():
    """300 items of a new class, added to 45,000 × 2,048 in 30 classes."""
    rng = np.random.default_rng(0)
    classes = np.r_[np.arange(45_000) % 30, [30] * 300]
    x = (rng.normal(0, 0.5, (31, 2048))[classes] + rng.normal(size=(45_300, 2048))).astype("f4")
    with tempfile.TemporaryDirectory() as store:
        lcmd_dask.index(x[:45_000], store)
        index = lcmd_dask.update(store, add=x[45_000:])
        snapshot = Snapshot.open(Folder.at(store))
        listed = snapshot["neighbour_rows"].take(snapshot.ids_to_rows(index.ids[45_000:]))[:, :100]
        found = snapshot["ids"].read().astype(int)[listed]
    true = NearestNeighbors(n_neighbors=101).fit(x).kneighbors(x[45_000:])[1][:, 1:]
    share = np.mean([np.isin(a, b).mean() for a, b in zip(found, true, strict=True)])
    print(f"the new items find {share:.1%} of their neighbours; shown: {index.info()['search']}")


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    parts = {part.__name__: part for part in (clusters, recall)}
    for name in sys.argv[1:] or parts:
        parts[name]()
