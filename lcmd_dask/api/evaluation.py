"""Score a store's lists against labels, a block at a time."""

from collections import defaultdict
from typing import Any

import numpy as np

from lcmd_dask.folders import Folder
from lcmd_dask.inputs.labels import UNLABELLED, class_numbers
from lcmd_dask.kernels.evaluation import gallery, list_figures, nearest_gallery_hits
from lcmd_dask.store import Snapshot, schema
from lcmd_dask.store.generations import is_store


def is_clusters_file(results: str) -> bool:
    """Whether the results are a file of clusters, and not a store."""
    named_as_one = results.lower().endswith((".csv", ".tsv", ".parquet", ".pq"))
    return named_as_one and not is_store(Folder.at(results))


def _figures(
    snapshot: Snapshot, table: schema.ListNames, classes: np.ndarray, in_gallery: np.ndarray
) -> dict[str, float]:
    class_sizes = np.bincount(classes[classes != UNLABELLED])
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for queries, lists, _ in snapshot.list_blocks(table):
        labelled = classes[queries] != UNLABELLED
        queries, lists = queries[labelled], lists[labelled]
        hits = classes[lists] == classes[queries, None]
        figures = list_figures(hits, class_sizes[classes[queries]])
        outside = ~in_gallery[queries]
        figures[f"1-NN@{snapshot.top}"] = nearest_gallery_hits(hits, in_gallery[lists])[outside]
        for name, values in figures.items():
            totals[name] += values.sum(), len(values)
    return {name: float(total / count) for name, (total, count) in totals.items() if count}


def evaluate(snapshot: Snapshot, labels: Any) -> dict[str, Any]:
    order = snapshot.input_order()
    classes = np.full(snapshot.rows, UNLABELLED, np.int32)
    classes[order] = class_numbers(labels, snapshot.ids_of(order))
    in_gallery = gallery(classes, snapshot[schema.INPUT_ROWS].read())
    return {
        "items": len(order),
        "labelled": int((classes != UNLABELLED).sum()),
        "input": _figures(snapshot, schema.NEIGHBOURS, classes, in_gallery),
        "reranked": _figures(snapshot, schema.RANKS, classes, in_gallery),
    }
