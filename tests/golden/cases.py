"""The cases whose answers are saved. They use the public API alone.

A case is a function of an empty folder, which returns arrays by name. Ranked lists are two arrays,
`NAME.items` and `NAME.scores`. The data come from NumPy's legacy generator, whose stream is fixed.
"""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

import lcmd_dask
from lcmd_dask import ELSC, Dictionary, Index

TESTS = Path(__file__).parents[1]
# The lists and embeddings of a new build are saved for about this many items.
SAVED_ROWS = 80


def saved_answers_path(case):
    folder = "old" if case in OLD_CASES else "new"
    return TESTS / "golden" / folder / f"{case}.npz"


def run(case, folder):
    """Run a case, and return its answers as arrays that can be saved without pickling."""
    arrays = {name: np.asarray(values) for name, values in CASES[case](folder).items()}
    return {name: a.astype(str) if a.dtype == object else a for name, a in arrays.items()}


# Answers as arrays


def prefixed(prefix, answers):
    return {f"{prefix}.{name}": values for name, values in answers.items()}


def from_matches(name, matches):
    answers = {"items": matches.items, "scores": matches.scores}
    # Sorted, so that they stay in place when two near-ties swap.
    if matches.distances is not None:
        answers["distances"] = np.sort(matches.distances, axis=1)
    if matches.ratios is not None:
        answers["ratios"] = np.sort(matches.ratios, axis=1)
    return prefixed(name, answers)


def from_ranks(index, whole=False):
    step = 1 if whole else max(1, len(index) // SAVED_ROWS)
    items, scores = index.ranks()
    # Counted from the end, where an update puts the new items.
    rows = np.arange(len(index))[::-step]
    return {
        "ids": index.ids[rows],
        "ranks.items": index.ids[items[rows]],
        "ranks.scores": scores[rows],
    }


def from_clustering(clustering):
    """Number the clusters in the order of their first members."""
    _, firsts, numbers = np.unique(clustering.labels, return_index=True, return_inverse=True)
    return {
        "labels": firsts.argsort().argsort()[numbers],
        "numbers.strict": clustering.labels,
        "representatives.strict": clustering.representatives,
        "method": clustering.method,
    }


def from_table(name, table):
    """Return the columns of a table, with its rows in the order of their items' ids."""
    table = table.sort_by("item")
    columns = {key: table[key].to_numpy(zero_copy_only=False) for key in table.column_names}
    return prefixed(name, columns)


def from_searches(index, queries):
    """Return the answers to one query and to a batch, with and without a filter."""
    ids = list(index.ids)
    return {
        **from_matches("single", index.query(queries[:1])),
        **from_matches("batch", index.query(queries)),
        **from_matches("allowed", index.query(queries, allowed=ids[::3])),
        **from_matches("recommend", index.recommend(ids[:2], ids[2:3], top=10)),
    }


# Stores and models of earlier releases


def old_store_answers(index, name, query):
    ids = list(index.ids)
    answers = {
        **from_ranks(index, whole=True),
        **from_matches("lookup", index.lookup(ids[:6])),
        **from_matches("lookup_allowed", index.lookup(ids[:6], allowed=ids[::2])),
        **from_matches("recommend", index.recommend(ids[:2], ids[2:3], top=3)),
    }
    if query is not None:
        answers |= from_matches("query", index.query(query))
        answers |= from_matches("query_allowed", index.query(query, allowed=ids[::2]))
    if name in ("updated", "patched"):
        answers |= from_matches("batch", index.query(old_store_vectors(8)))
        answers["embeddings"] = index.embeddings()
        answers["query_embedding"] = index.embeddings(query)
        answers |= prefixed("clusters", from_clustering(index.clusters()))
    if "size" in index.info()["attributes"]:
        answers |= from_matches("where", index.query(query, where={"size": {">": 5}}))
    return answers


def old_store_vectors(count):
    return np.random.RandomState(count).normal(size=(count, 4)) + 3 * (np.c_[:count] % 3)


def old_store(version, name, folder):
    shutil.unpack_archive(TESTS / "stores" / f"format-{version}.zip", folder)
    store, query = folder / name, next(folder.glob(f"{name}-query*"), None)
    answers = old_store_answers(Index(store), name, query)
    if name in ("updated", "patched"):
        updated = lcmd_dask.update(store, add=old_store_vectors(3), remove=[20])
    elif name == "images":
        shutil.copy(query / "0.png", folder / "added.png")
        updated = lcmd_dask.update(store, add=folder / "added.png")
    else:
        return answers
    return answers | prefixed("update", old_store_answers(updated, name, query))


def old_model(preset, folder):
    model = ELSC.load(TESTS / "clustering" / f"format-1-{preset}.npz")
    rows = np.c_[:201]
    # The model's three groups lie at 0, 100 and 200. These rows also fill the gaps between them.
    answers = {"predicted": model.predict(rows + np.sin(rows * [1, 2, 3]))}
    if preset == "auto":
        answers["grown"] = model.partial_fit(100 * (rows % 3) + np.sin(rows * [1, 2, 3])).labels_
    return answers


_OLD_STORES = {
    1: ("updated", "paper", "images"),
    2: ("updated", "patched", "paper", "images"),
    3: ("updated", "patched", "paper", "images", "lists"),
}
OLD_CASES = {
    **{
        f"old_format{version}_{name}": partial(old_store, version, name)
        for version, names in _OLD_STORES.items()
        for name in names
    },
    **{f"old_model_{preset}": partial(old_model, preset) for preset in ("auto", "paper")},
}


# New builds


def blobs(count, width=8, spread=1.0, seed=0):
    """Return vectors around six centres. Row i belongs to centre i % 6."""
    centres = np.random.RandomState(width).normal(0, 2, (6, width))
    noise = np.random.RandomState(seed).normal(0, spread, (count, width))
    return centres[np.arange(count) % 6] + noise


def separated(count, seed=0):
    return blobs(count, spread=0.15, seed=seed)


def distances(rows, columns):
    return np.linalg.norm(rows[:, None] - columns, axis=2)


def build(folder, inputs, **options):
    return lcmd_dask.index(inputs, folder / "store", top=10, **options)


def one_measure(folder, count=400, **options):
    index = build(folder, blobs(count), **options)
    return from_ranks(index) | from_searches(index, blobs(8, seed=1))


def several_measures(folder, **options):
    def measures(count, seed):
        return {"a": blobs(count, 8, 1.0, seed), "b": blobs(count, 5, 2.0, seed + 10)}

    index = build(folder, measures(400, 0), metric={"a": "euclidean", "b": "cosine"}, **options)
    answers = from_ranks(index) | from_matches("single", index.query(measures(1, 1)))
    answers["weights"] = [measure["weight"] for measure in index.info()["measures"]]
    return answers | from_matches("batch", index.query(measures(8, 1)))


def vector_metric(metric, folder):
    vectors = blobs(308, 96 if metric == "hamming" else 12, spread=1.5)
    if metric == "chi2":
        vectors = np.abs(vectors)
    if metric == "hamming":
        vectors = (vectors > 0).astype(np.uint8)
    index = build(folder, vectors[:300], metric=metric, mode="candidates")
    return from_ranks(index) | from_searches(index, vectors[300:])


def quantised(folder):
    """Vectors decoded from product-quantiser codes, which `auto` ranks by another rule."""
    random = np.random.RandomState(0)
    vectors = np.hstack([blobs(200, 4, seed=n)[random.randint(200, size=708)] for n in range(8)])
    index = build(folder, vectors[:700])
    answers = from_ranks(index) | from_searches(index, vectors[700:])
    return answers | {"quantised": index.info()["quantised"]}


def distance_matrix(preset, folder):
    vectors = blobs(200)
    index = build(folder, distances(vectors, vectors), metric="precomputed", preset=preset)
    answers = from_ranks(index) | from_searches(index, distances(blobs(8, seed=1), vectors))
    return answers | {"diffused": index.matrix()[:8].compute()}


def imported_lists(with_distances, folder):
    vectors = blobs(300)
    matrix = distances(vectors, vectors)
    nearest = matrix.argsort(axis=1)[:, :40]
    arrays = {"indices": nearest}
    if with_distances:
        arrays["distances"] = np.take_along_axis(matrix, nearest, axis=1)
    np.savez(folder / "lists.npz", **arrays)
    return from_ranks(build(folder, folder / "lists.npz", metric="neighbours"))


def photograph(number):
    """Return noisy stripes, whose colour and direction depend on the class, `number` % 3."""
    random, kind = np.random.RandomState(number), number % 3
    y, x = np.mgrid[:64, :64]
    angle = kind + random.uniform(0, 0.5)
    stripes = np.sin((x * np.cos(angle) + y * np.sin(angle)) * random.uniform(0.3, 0.6))
    tint = 0.4 + 0.4 * np.eye(3)[kind] + random.uniform(0, 0.2, 3)
    pixels = (150 + 70 * stripes[..., None]) * tint + random.uniform(0, 30, (64, 64, 3))
    return pixels.astype(np.uint8)


def silhouette(number):
    """Return a white, irregular shape on black, with 3, 4 or 5 lobes."""
    random = np.random.RandomState(number)
    y, x = np.mgrid[-48:48, -48:48]
    angles = np.arctan2(y, x) + random.uniform(0, 6)
    lobes = random.uniform(0.2, 0.4) * np.cos((3 + number % 3) * angles)
    radii = 28 * (1 + lobes + random.uniform(0.05, 0.15) * np.sin(2 * angles + 1))
    return (255 * (np.hypot(x, y) < radii)).astype(np.uint8)


def images(draw, measures, folder):
    for number in range(14):
        path = folder / ("items" if number < 12 else "queries") / f"{number:02}.png"
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(draw(number)).save(path)
    index = build(folder, folder / "items", measures=measures)
    return from_ranks(index) | from_matches("batch", index.query(folder / "queries"))


def filters(folder):
    attributes = {"size": np.arange(400) % 50, "colour": ["red", "green", "blue", "grey"] * 100}
    index = build(folder, blobs(400), attributes=attributes, mode="candidates")
    queries = blobs(8, seed=1)
    return {
        **from_matches("common", index.query(queries, where={"colour": "red"})),
        **from_matches("rare", index.query(queries, where={"colour": "red", "size": {">": 46}})),
        **from_matches("lookup", index.lookup(range(8), where={"size": {"<": 25}})),
        **from_matches("recommend", index.recommend([0, 1], [2], where={"colour": "blue"})),
    }


def embeddings(folder):
    index = build(folder, blobs(400))
    items, queries = index.embeddings()[::10], index.embeddings(blobs(8, seed=1))
    return {"items": items, "queries": queries}


def update(preset, folder, added=12):
    build(folder, blobs(400), preset=preset, mode="candidates")
    index = lcmd_dask.update(folder / "store", add=blobs(added, seed=2), remove=[3, 50])
    answers = from_ranks(index) | from_searches(index, blobs(8, seed=1))
    return answers | {"rebuilt": index.info()["change"]["rebuilt"]}


def patch_and_compact(folder):
    store, queries = folder / "store", blobs(8, seed=1)
    build(folder, blobs(400), mode="candidates")
    lcmd_dask.update(store, add=blobs(5, seed=2), remove=[3], patch=True)
    index = lcmd_dask.update(store, add=blobs(5, seed=3), remove=[401], patch=True)
    patched = from_ranks(index) | from_searches(index, queries)
    patched["patches"] = index.info()["patches"]
    lcmd_dask.compact(store)
    compacted = from_ranks(Index(store)) | from_matches("batch", Index(store).query(queries))
    return prefixed("patched", patched) | prefixed("compacted", compacted)


def rerank(folder):
    queries, gallery = blobs(12, seed=1), blobs(200)
    scores, items = lcmd_dask.rerank(queries, gallery, top=10)
    answers = {"rerank.items": items, "rerank.scores": scores}
    return answers | {"distances": lcmd_dask.rerank_distances(queries, gallery)[:4]}


def cluster_store(method, folder):
    store = folder / "store"
    build(folder, separated(300))
    answers = prefixed("asked", from_clustering(lcmd_dask.cluster(store, 6, method=method)))
    updated = lcmd_dask.update(store, add=separated(6, seed=1), remove=[4])
    answers |= prefixed("update", from_clustering(updated.clusters()))
    # More clusters than classes: their borders depend on every detail of the method.
    answers["fine.strict"] = lcmd_dask.cluster(store, 15, method=method).labels
    suggested = lcmd_dask.cluster(store, method=method)
    return answers | {"suggested.strict": suggested.labels}


def elsc(preset, folder):
    answers = from_clustering(lcmd_dask.cluster(separated(300), 6, preset=preset))
    answers["suggested.strict"] = lcmd_dask.cluster(separated(300), preset=preset).labels
    model = ELSC(15, preset=preset).fit(blobs(300))
    answers["fine.strict"] = model.labels_
    answers["predicted.strict"] = model.predict(blobs(100, seed=1))
    if preset == "auto":
        answers["grown.strict"] = model.partial_fit(blobs(100, seed=2)).labels_
    return answers


def dictionary(folder):
    fitted = Dictionary.fit(separated(600).astype(np.float32), 6)
    order = fitted.words[:, 0].argsort()
    assigned, _ = fitted.assign(separated(60, seed=1).astype(np.float32))
    fine = Dictionary.fit(blobs(600).astype(np.float32), 20)
    return {
        "words": fitted.words[order],
        "assigned": order.argsort()[assigned],
        "fine.strict": fine.words,
    }


def curation(folder):
    vectors = blobs(300, 16)
    vectors[290:296] = vectors[:6] + np.random.RandomState(1).normal(0, 0.01, (6, 16))
    vectors[296:] += 30 * np.eye(4, 16)
    index = build(folder, vectors)
    labels = {str(row): f"class {row % 6}" for row in range(60)} | {"7": "class 0"}
    return {
        **from_table("duplicates", index.duplicates().drop_columns("group")),
        **from_table("outliers", index.outliers(top=8)),
        **from_table("label", index.label(labels).slice(0, 290)),
    }


_PRESETS = ("auto", "paper")
_MODES = {"exact": {"mode": "exact"}, "candidates": {"mode": "candidates", "candidates": 256}}
_METRICS = ("euclidean", "cosine", "cityblock", "chi2", "correlation", "hamming")
NEW_CASES = {
    **{
        f"{case.__name__}_{preset}_{mode}": partial(case, preset=preset, **options)
        for case in (one_measure, several_measures)
        for preset in _PRESETS
        for mode, options in _MODES.items()
    },
    "many_cells": partial(one_measure, count=5000, **_MODES["candidates"]),
    **{f"reverse_{p}": partial(one_measure, preset=p, reverse=True) for p in _PRESETS},
    **{f"metric_{metric}": partial(vector_metric, metric) for metric in _METRICS},
    "quantised": quantised,
    **{f"matrix_{preset}": partial(distance_matrix, preset) for preset in _PRESETS},
    "lists_with_distances": partial(imported_lists, True),
    "lists_without_distances": partial(imported_lists, False),
    "images_photographs": partial(images, photograph, ["colour"]),
    "images_shapes": partial(images, silhouette, ["sc", "idsc", "air", "chords", "closed"]),
    "filters": filters,
    "embeddings": embeddings,
    **{f"update_{preset}": partial(update, preset) for preset in _PRESETS},
    "update_rebuild": partial(update, "auto", added=300),
    "patch_and_compact": patch_and_compact,
    "rerank": rerank,
    **{f"cluster_{name}": partial(cluster_store, name) for name in ("elsc", "graph", "affinity")},
    **{f"elsc_{preset}": partial(elsc, preset) for preset in _PRESETS},
    "dictionary": dictionary,
    "curation": curation,
}
CASES = OLD_CASES | NEW_CASES
