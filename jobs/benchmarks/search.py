"""Search as other programs use it: `rerank`, filters, examples, thresholds, and their costs.

python jobs/benchmarks/search.py [quality] [filters] [examples] [threshold] [text] [speed] [million]
    [rerank] [batch]
"""

import shutil
import sys
import time

import numpy as np
from commands import run
from datasets import DATA, WORK, fashion, fashion_labels, moved_fashion
from embedding_sets import EMBEDDINGS, LIST_LENGTH, embeddings, store_of
from threadpoolctl import threadpool_limits

import lcmd_dask


def quality():
    """Each set's first tenth against the rest; the store holds both, as `rerank`'s graph does."""
    for name in EMBEDDINGS:
        data = embeddings(name).first_tenth()
        count = len(data.relevant)
        given = data.vectors[:count], data.vectors[count:]
        with store_of(data.vectors, top=LIST_LENGTH) as index:
            lists = {"cosine": None, "store": index.ranks()[0]}
        lists["rerank"] = lcmd_dask.rerank(*given, top=LIST_LENGTH)[1] + count
        lists["rerank_distances"] = lcmd_dask.rerank_distances(*given).argsort() + count
        print(name, {key: round(data.figures(own)["mAP"], 2) for key, own in lists.items()})


def _labelled(name):
    """Vectors, labels, the metric, and how many of the first are held out."""
    if name == "fashion":
        return np.load(fashion()), fashion_labels(), "euclidean", 1000
    return (data := embeddings(name)).vectors, data.labels, "cosine", len(data.labels) // 10


def processor_time(function, *arguments, **options):
    began = time.process_time()
    function(*arguments, **options)
    return time.process_time() - began


def one_by_one(search, queries, **options):
    return processor_time(lambda: [search(query[None], **options) for query in queries])


def _by_class(labels, rng):
    """5% of the items, from three classes or as many more as it takes: one would be too easy."""
    classes, wanted = rng.permutation(labels.max() + 1), len(labels) // 20
    count = max(np.searchsorted(np.bincount(labels)[classes].cumsum(), wanted) + 1, 3)
    chosen = rng.choice(np.flatnonzero(np.isin(labels, classes[:count])), wanted, replace=False)
    return np.isin(np.arange(len(labels)), chosen)


def filters(names=("fashion", "caltech101")):
    """Means over five filters of each kind, and over the queries that some passing item suits."""
    from sklearn.metrics import pairwise_distances

    for name in names:
        vectors, labels, metric, held = _labelled(name)
        rng, own = np.random.default_rng(0), labels[held:]
        kinds = {
            "at random": [rng.random(len(own)) < 0.05 for _ in range(5)],
            "by class": [_by_class(own, rng) for _ in range(5)],
        }
        kept = {f"{kind} {n}": marks for kind in kinds for n, marks in enumerate(kinds[kind])}
        with store_of(vectors[held:], metric=metric, attributes=kept) as index:
            index.query(queries := vectors[:held])
            for kind, masks in kinds.items():
                figures = []
                for number, marks in enumerate(masks):
                    where, rows = {f"{kind} {number}": True}, np.flatnonzero(marks)
                    ours = index.query(queries, where=where).items[:, :10].astype(int)
                    exact = rows[
                        pairwise_distances(queries, vectors[held:][rows], metric).argsort()[:, :10]
                    ]
                    suited = np.isin(labels[:held], own[rows])
                    hits = [
                        100 * (own[each] == labels[:held, None])[suited].mean()
                        for each in (ours, exact)
                    ]
                    plain, *filtered = (
                        one_by_one(index.query, queries[:300], **options)
                        for options in ({}, {"where": where}, {"allowed": list(index.ids[rows])})
                    )
                    figures.append([*hits, *np.divide(filtered, plain)])
                line = (
                    "P@10 {:.2f}, exact search {:.2f}; costs {:.2f}× by where, {:.2f}× by allowed"
                )
                print(f"{name}, {kind}: {line.format(*np.mean(figures, axis=0))}", flush=True)


def examples(names=("caltech101",)):
    for name in names:
        data, rng = embeddings(name), np.random.default_rng(0)
        pairs = rng.integers(len(data.labels), size=(1000, 2))
        pairs = pairs[np.ptp(data.labels[pairs], axis=1) > 0]
        scores = data.vectors[pairs].sum(axis=1) @ data.vectors.T
        np.put_along_axis(scores, pairs, -np.inf, axis=1)
        with store_of(data.vectors) as index:
            lists = {"recommend": [index.recommend(pair).items[0].astype(int) for pair in pairs]}
            others = [rng.choice(np.flatnonzero(data.labels == data.labels[b])) for _, b in pairs]
            unliked = [
                index.recommend(pair, other).items[0].astype(int)
                for pair, other in zip(pairs, others, strict=True)
            ]
        lists |= {
            "the mean vector": np.argsort(-scores)[:, :20],
            "unlike the second's class": unliked,
        }
        for how, rows in lists.items():
            hits = data.labels[np.array(rows)][:, None] == data.labels[pairs][:, :, None]
            shares = ", ".join(f"{share:.1%}" for share in hits.mean(axis=(0, 2)))
            both = hits.any(axis=2).all(axis=1).mean()
            print(f"{name}, {how}: both classes {both:.1%}; shares {shares}")


def threshold():
    vectors, _, metric, held = _labelled("caltech101")
    noise = np.random.default_rng(0).normal(size=(1000, vectors.shape[1]))
    with store_of(vectors[held:], metric=metric) as index:
        real, unreal = index.query(vectors[:held]), index.query(noise)
    for name, key in (("ratio", lambda m: m.ratios[:, 0]), ("−score", lambda m: -m.scores[:, 0])):
        limit = np.quantile(key(real), 0.95)
        print(f"first {name} ≤ {limit:.2f} passes {np.mean(key(unreal) <= limit):.1%} of the noise")


COREL = (
    *("people of an African village", "a beach", "ancient buildings", "a bus", "a dinosaur"),
    *("an elephant", "a flower", "horses", "mountains", "food"),
)


def text():
    """corel1k has 100 photographs of each class, in this order."""
    store, words = WORK / "siglip", [f"a photo of {name}" for name in COREL]
    if not store.exists():
        measure = "siglip=google/siglip-base-patch16-224"
        lcmd_dask.index(DATA / "corel1k" / "images", store, measures=measure)
    found = lcmd_dask.Index(store).query(text=words, top=1000)
    classes = np.array(
        [[int(item.partition(".")[0]) // 100 for item in row] for row in found.items]
    )
    by_cosine = np.take_along_axis(classes, found.distances.argsort(), axis=1)
    for name, ranked in (("SigLIP's cosine", by_cosine), ("re-ranked", classes)):
        hits = ranked == np.arange(10)[:, None]
        precision = (hits * hits.cumsum(axis=1) / np.arange(1, 1001)).sum() / 10
        print(f"{name}: mAP {precision:.1f}, P@10 {100 * hits[:, :10].mean():.1f}")


def _query_times(index, queries, baseline=None):
    """µs a query, one by one and in a batch: medians of five sets of 1,000 new queries."""
    searches = [index.query, *([baseline] if baseline else [])]
    with threadpool_limits(1):
        first = one_by_one(index.query, queries[:1000])
        for search in searches:
            search(queries[1000:-10_000])
        rounds = [
            [[one_by_one(search, alone), processor_time(search, batch)] for search in searches]
            for alone, batch in queries[-10_000:].reshape(5, 2, 1000, -1)
        ]
    print(f"the first 1,000 of {len(index):,}, which read the store: {1000 * first:.0f} µs each")
    return 1000 * np.median(rounds, axis=0)


def speed():
    import faiss

    vectors = np.load(fashion())
    items, queries = vectors[:-12_000], vectors[-12_000:]
    graph = faiss.IndexHNSWFlat(128, 16)
    graph.hnsw.efConstruction, graph.hnsw.efSearch = 60, 110
    graph.add(items)
    with store_of(items, metric="euclidean") as index:
        ours, theirs = _query_times(index, queries, lambda some: graph.search(some, 100))
    for how, own, other in zip(("one query", "a batch"), ours, theirs, strict=True):
        print(f"{how}: {own:.0f} µs against HNSW's {other:.0f}: {own / other:.2f}×")
    return ours


def million():
    small, vectors = speed(), np.load(moved_fashion(1_000_000), mmap_mode="r")
    with store_of(vectors[:-30_000], metric="euclidean") as index:
        (large,) = _query_times(index, np.array(vectors[-30_000:]))
    for how, own, other in zip(("one query", "a batch"), large, small, strict=True):
        print(f"{how} at a million: {own:.0f} µs, {own / other:.2f}× Fashion's")


_CALL = """
import sys; sys.path.insert(0, {here!r})
import time, numpy as np, lcmd_dask, baselines
x = np.load({file!r}); queries, gallery = x[:3000], x[3000:]
began = time.perf_counter(); found = {call}; seconds = time.perf_counter() - began
np.save({out!r}, found); print(seconds)
"""


def rerank():
    """Each in a process of its own, whose peak memory counts, and with its imports timed."""
    vectors, labels = np.load(fashion(512))[:19_000], fashion_labels()[:19_000]
    np.save(file := WORK / "rerank.npy", vectors)
    dense = "np.sqrt(abs(2 - 2 * (u := x / np.linalg.norm(x, axis=1, keepdims=True)) @ u.T))"
    calls = {
        "k-reciprocal": f"-baselines.k_reciprocal([{dense}], 20)[:3000, 3000:]",
        "rerank": "lcmd_dask.rerank(queries, gallery)[1]",
        "rerank_distances": "lcmd_dask.rerank_distances(queries, gallery)",
    }
    seconds, out = {}, WORK / "found.npy"
    for name, call in calls.items():
        program = _CALL.format(here=sys.path[0], file=str(file), call=call, out=str(out))
        done = run(sys.executable, "-c", program)
        seconds[name] = float(done.log.split()[-1])
        figures = lcmd_dask.evaluate_queries(np.load(out), labels=np.split(labels, [3000]))[
            "figures"
        ]
        shown = {key: round(figures[key], 2) for key in (next(iter(figures)), "P@10")}
        share = seconds[name] / seconds["k-reciprocal"]
        print(
            f"{name}: {seconds[name]:.1f} s ({share:.3f}), {done.client} MiB, {shown}", flush=True
        )


def batch():
    """Fashion, spread over 4,096 dimensions by a random map."""
    spread = np.random.default_rng(0).normal(size=(128, 4096)).astype(np.float32)
    vectors, store = np.load(fashion())[:50_000] @ spread, WORK / "wide"
    shutil.rmtree(store, ignore_errors=True)
    lcmd_dask.index(vectors[20_000:], store)
    np.save(file := WORK / "batch.npy", vectors[:20_000])
    call = f"lcmd_dask.Index({str(store)!r}).query(numpy.load({str(file)!r}))"
    done = run(sys.executable, "-c", f"import numpy, lcmd_dask; {call}")
    beyond = done.client - (vectors[:20_000].nbytes >> 20)
    print(f"20,000 × 4,096 among 30,000: {beyond} MiB beyond the input, {done.seconds:.0f} s")
    shutil.rmtree(store)


if __name__ == "__main__":
    every = (quality, filters, examples, threshold, text, speed, million, rerank, batch)
    parts = {part.__name__: part for part in every}
    for name in sys.argv[1:] or parts:
        parts[name]()
