"""Unseen queries and updates against indexing the same items: quality and time.

python jobs/benchmarks/updating.py [small] [queries] [updates]
"""

import shutil
import sys
import time

import numpy as np
from datasets import WORK, fashion, fashion_labels, labelled_set

import lcmd_dask
from lcmd_dask.analysis.evaluation import score_ranked_lists

STORE = WORK / "living"


def build(inputs, **options):
    shutil.rmtree(STORE, ignore_errors=True)
    return lcmd_dask.index(inputs, STORE, **options)


def timed(function, *arguments, **options):
    began = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - began


def precisions(hits):
    return "P@10 {:.2f}, P@100 {:.2f}".format(*(100 * hits[:, :k].mean() for k in (10, 100)))


def small():
    """A tenth held out. Both sides rank the other nine tenths, over whole lists."""
    for name in ("digits", "mfeat"):
        measures, _, labels = labelled_set(name)
        held, count = len(labels) // 10, len(labels)
        indexed = build(measures, top=count).ranks()[0][:held]
        indexed = indexed[indexed >= held].reshape(held, -1)
        index = build({key: rows[held:] for key, rows in measures.items()}, top=count)
        unseen = index.query({key: rows[:held] for key, rows in measures.items()}).items
        sizes = np.bincount(labels[held:])[labels[:held]] + 1
        figures = [
            score_ranked_lists(labels[lists] == labels[:held, None], sizes)[
                f"mAP@{count - held}"
            ].mean()
            for lists in (indexed, unseen.astype(int) + held)
        ]
        print("{}: mAP {:.2f} indexed, {:.2f} unseen".format(name, *figures))


def queries():
    vectors, labels = np.load(fashion()), fashion_labels()
    indexed = build(vectors).ranks()[0][-1000:]
    index = build(vectors[:-1000])
    unseen = index.query(vectors[-1000:]).items.astype(int)
    for label, lists in (("indexed", indexed), ("unseen", unseen)):
        print(f"Fashion, 1,000 {label}: {precisions(labels[lists] == labels[-1000:, None])}")


def updates():
    """Ten nights that each add 1% and remove 0.5%, and then a rebuild."""
    vectors, labels = np.load(fashion()), fashion_labels()
    random, items = np.random.default_rng(0), np.arange(63_000)
    build(vectors[items])
    seconds = []
    for start in range(63_000, 70_000, 700):
        new, gone = np.arange(start, start + 700), random.choice(items, 350, replace=False)
        index, spent = timed(lcmd_dask.update, STORE, add=vectors[new], remove=gone)
        assert not index.info()["change"]["rebuilt"]
        items = np.union1d(np.setdiff1d(items, gone), new)
        seconds.append(spent)
    np.testing.assert_array_equal(index.ids.astype(int), items)
    shown = index.lookup(items[:: len(items) // 5000]).items.astype(int)
    assert np.isin(shown, items).all()
    updated = index.ranks()[0]

    rebuilt, rebuilding = timed(build, vectors[items])
    lists = rebuilt.ranks()[0]
    for label, each in (("ten updates", updated), ("a rebuild", lists)):
        hits = labels[items[each]] == labels[items, None]
        print(f"after {label}: {precisions(hits)}; new items {np.mean(items[each] >= 63_000):.1%}")
    more = np.vstack([vectors[items], vectors[np.setdiff1d(np.arange(70_000), items)[:700]]])
    times = {"--add and --remove": np.median(seconds)}
    times["the whole collection, 1% new"] = timed(lcmd_dask.update, STORE, more)[1]
    for label, spent in times.items():
        print(f"{label}: {spent:.2f} s, {spent / rebuilding:.1%} of a rebuild ({rebuilding:.1f} s)")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (small, queries, updates)}
    for name in sys.argv[1:] or parts:
        parts[name]()
    shutil.rmtree(STORE)
