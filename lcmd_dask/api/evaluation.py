"""Score a store's lists against labels, a block at a time."""

import logging
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from lcmd_dask.curation.labelling import read_item_labels
from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Folder
from lcmd_dask.images.catalogue import has_manifest_format
from lcmd_dask.io.labels import (
    CAMERA_ROLE,
    JUNK_LABEL,
    UNLABELLED,
    encode_classes,
    read_label_names,
)
from lcmd_dask.kernels.evaluation import (
    count_occurrences,
    score_lists_with_gallery,
    score_query_lists,
    select_gallery_items,
)
from lcmd_dask.store import Snapshot, schema
from lcmd_dask.store.generations import is_store

log = logging.getLogger(__name__)

# From queries' rows and their lists to the figures of those of them that count.
_Score = Callable[[np.ndarray, np.ndarray], dict[str, np.ndarray]]


def is_clusters_file(results: str) -> bool:
    """Whether the results are a file of clusters, and not a store."""
    return has_manifest_format(results) and not is_store(Folder.at(results))


def _by_class(classes: np.ndarray, in_gallery: np.ndarray) -> _Score:
    class_sizes = np.bincount(classes[classes != UNLABELLED])

    def score(queries: np.ndarray, lists: np.ndarray) -> dict[str, np.ndarray]:
        hits, sizes = classes[lists] == classes[queries, None], class_sizes[classes[queries]]
        return score_lists_with_gallery(hits, sizes, in_gallery[queries], in_gallery[lists])

    return score


def _across_cameras(
    classes: np.ndarray, views: np.ndarray, is_junk: np.ndarray, relevant: np.ndarray
) -> _Score:
    """The protocol of Market-1501, which ignores junk and a query's own class and camera."""

    def score(queries: np.ndarray, lists: np.ndarray) -> dict[str, np.ndarray]:
        hits, same_view = (each[lists] == each[queries, None] for each in (classes, views))
        return score_query_lists(hits, same_view | is_junk[lists], relevant[queries], "CMC")

    return score


def _figures(
    snapshot: Snapshot, table: schema.ListTableNames, counting: np.ndarray, score: _Score
) -> dict[str, float]:
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for queries, lists, _ in snapshot.iter_list_blocks(table):
        for name, values in score(queries[counting[queries]], lists[counting[queries]]).items():
            totals[name] += values.sum(), len(values)
    return {name: float(total / count) for name, (total, count) in totals.items() if count}


def _views(classes: np.ndarray, cameras: np.ndarray) -> np.ndarray:
    """A number for each pair of a class and a camera."""
    return classes.astype(np.int64) * (cameras.max() + 1) + cameras


def evaluate_store(snapshot: Snapshot, labels: Any, cameras: Any = None) -> dict[str, Any]:
    order = snapshot.input_order()
    ids, (classes, seen) = (
        snapshot.rows_to_ids(order),
        np.full((2, snapshot.n_rows), UNLABELLED, np.int32),
    )
    names = read_item_labels(snapshot, labels)
    classes[order] = encode_classes(names)[0]
    if cameras is None:
        score = _by_class(
            classes, select_gallery_items(classes, snapshot[schema.INPUT_ROWS].read())
        )
        others = count_occurrences(classes, classes) - 1
    else:
        seen_by = read_label_names(cameras, ids, CAMERA_ROLE, snapshot.record["frame_index"])
        seen[order] = encode_classes(seen_by, CAMERA_ROLE)[0]
        for item in ids[(seen[order] == UNLABELLED) & (classes[order] != UNLABELLED)][:1]:
            raise LcmdError(f"cameras: {item!r} has a label and no camera")
        others = count_occurrences(classes, classes) - count_occurrences(
            views := _views(classes, seen), views
        )
        is_junk = np.zeros(snapshot.n_rows, bool)
        is_junk[order] = names.values.to_numpy(zero_copy_only=False) == JUNK_LABEL
        score = _across_cameras(classes, views, is_junk, others)
    labelled = classes != UNLABELLED
    if not (counting := labelled & (others > 0)).any():
        cause = "no two items share a label" if cameras is None else None
        raise LcmdError(cause or "cameras: no label is seen by more than one")
    if left_out := int((labelled & ~counting).sum()):
        log.warning(
            f"{left_out:,} labelled items have nothing to find, and are left out as queries"
        )
    return {
        "items": len(order),
        "labelled": int(labelled.sum()),
        "classes": len(np.unique(classes[labelled])),
        "left_out": left_out,
        "input": _figures(snapshot, schema.NEIGHBOURS, counting, score),
        "reranked": _figures(snapshot, schema.RANKS, counting, score),
    }
