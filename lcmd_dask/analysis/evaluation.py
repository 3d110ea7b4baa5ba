"""Retrieval figures. As in the literature, a query counts as the first hit of its own list.

Retrieval figures as text, alike in a terminal and on a page.

Score a store's lists against labels, a block at a time.

How far a store's lists have moved, which is all that can be told without labels.
"""

import logging
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from lcmd_dask.analysis.label_propagation import read_item_labels
from lcmd_dask.errors import LcmdError
from lcmd_dask.filesystem import Folder
from lcmd_dask.images.catalogue import has_manifest_format
from lcmd_dask.io.labels import (
    CAMERA_ROLE,
    JUNK_LABEL,
    UNLABELLED,
    encode_classes,
    read_label_names,
)
from lcmd_dask.kernels.sparse_rows import look_up_values
from lcmd_dask.neighbours.items import sample_rows
from lcmd_dask.store import Snapshot, schema
from lcmd_dask.store.generations import is_store, list_generations

RANK_CUTOFFS = (1, 5, 10, 20, 100)
GALLERY_ITEMS_PER_CLASS = 25

log = logging.getLogger(__name__)

# From queries' rows and their lists to the figures of those of them that count.
_Score = Callable[[np.ndarray, np.ndarray], dict[str, np.ndarray]]

LIST_CHANGE_NOTE = (
    "This is how much the lists have changed, and not their accuracy, which needs labels."
)
_SAMPLE = 2000
_CUTS = (1, 10, 100)


def score_ranked_lists(hits: np.ndarray, class_sizes: np.ndarray) -> dict[str, np.ndarray]:
    """Each query's figures, in percent but for N-S.

    hits[i, r] says whether the item at rank r + 1 of list i has its query's class, which has
    class_sizes[i] items. Relevant items beyond the list count as never found.
    """
    top = hits.shape[1]
    with_query = np.column_stack([np.ones(len(hits), bool), hits])
    found = with_query.cumsum(axis=1)
    precisions = (with_query * found / np.arange(1, top + 2)).sum(axis=1)

    def found_within(lengths: np.ndarray) -> np.ndarray:
        return found[np.arange(len(found)), np.minimum(lengths - 1, top)]

    figures = {
        f"mAP@{top}": 100 * precisions / class_sizes,
        f"bull's eye@{top}": 100 * found_within(2 * class_sizes) / class_sizes,
        f"top-c rate@{top}": 100 * found_within(class_sizes) / class_sizes,
    }
    if top >= 3:
        figures["N-S"] = found[:, 3]
    cuts = [k for k in RANK_CUTOFFS if k <= top]
    figures.update({f"P@{k}": 100 * (found[:, k] - 1) / k for k in cuts})
    figures.update({f"Recall@{k}": 100 * (found[:, k] > 1) for k in cuts})
    return figures


def score_query_lists(
    hits: np.ndarray, ignored: np.ndarray, relevant: np.ndarray, first_hit: str = "Recall"
) -> dict[str, np.ndarray]:
    """The same for queries that are not their own hits, each with so many `relevant` items.

    `ignored` entries are taken out of a list first. Re-identification calls Recall@k the CMC.
    """
    top, hits = hits.shape[1], hits & ~ignored
    lists, places = hits.nonzero()
    ranks = (~ignored).cumsum(axis=1, dtype=np.int32)[lists, places]
    found = hits.cumsum(axis=1, dtype=np.int32)[lists, places]
    just_before = np.where(ranks > 1, (found - 1) / np.maximum(ranks - 1, 1), 1)

    def summed(values: np.ndarray) -> np.ndarray:
        return 100 * np.bincount(lists, values, len(hits))

    cuts = [k for k in RANK_CUTOFFS if k <= top]
    # The mP@k of revisited Oxford and Paris cuts k at the rank of the last relevant item.
    last = np.bincount(lists, ranks * (found == relevant[lists]), len(hits))
    last = np.where(last > 0, last, np.inf)
    oxford_cuts = cuts if first_hit == "Recall" else []
    return {
        f"mAP@{top}": summed(found / ranks) / relevant,
        f"trapezoid mAP@{top}": summed(found / ranks + just_before) / 2 / relevant,
        f"MRR@{top}": summed((found == 1) / ranks),
        **{f"P@{k}": summed(ranks <= k) / k for k in cuts},
        **{f"mP@{k}": summed(ranks <= k) / np.minimum(last, k) for k in oxford_cuts},
        **{f"{first_hit}@{k}": summed((found == 1) & (ranks <= k)) for k in cuts},
    }


def count_occurrences(values: np.ndarray, among: np.ndarray) -> np.ndarray:
    """How often each of the values occurs."""
    among = np.sort(among)
    return np.searchsorted(among, values, side="right") - np.searchsorted(among, values)


def select_gallery_items(classes: np.ndarray, input_rows: np.ndarray) -> np.ndarray:
    """Marks the first items of each class, in input order. Class −1 is unlabelled."""
    order = np.lexsort([input_rows, classes])
    places = np.arange(len(order)) - np.searchsorted(classes[order], classes[order])
    chosen = np.empty(len(order), bool)
    chosen[order] = places < GALLERY_ITEMS_PER_CLASS
    return chosen & (classes >= 0)


def nearest_gallery_hits(hits: np.ndarray, in_gallery: np.ndarray) -> np.ndarray:
    """100 where a list's best gallery item is a hit; 0 where it is not, or there is none."""
    return 100 * (hits & in_gallery)[np.arange(len(hits)), in_gallery.argmax(axis=1)]


def score_lists_with_gallery(
    hits: np.ndarray, class_sizes: np.ndarray, own: np.ndarray, listed: np.ndarray
) -> dict[str, np.ndarray]:
    """`score_ranked_lists`, and for the queries outside the gallery whether their best in it is a hit.

    `own` and `listed` mark the queries and the entries that are in the gallery.
    """
    nearest = nearest_gallery_hits(hits, listed)
    return score_ranked_lists(hits, class_sizes) | {f"1-NN@{hits.shape[1]}": nearest[~own]}


def format_comparison_rows(before: dict[str, float], after: dict[str, float]) -> list[list[str]]:
    """Each figure's name, its two values and the change."""
    return [
        [name, f"{before[name]:.2f}", f"{value:.2f}", f"{value - before[name]:+.2f}"]
        for name, value in after.items()
    ]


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


def _kept(lists: np.ndarray, earlier: np.ndarray) -> dict[str, float]:
    """The percentage of each list's first k that were among the first k of the `earlier` one."""
    top, figures = min(lists.shape[1], earlier.shape[1]), {}
    for k in sorted({min(k, top) for k in _CUTS}) if len(lists) else ():
        ours, theirs = (np.ascontiguousarray(each[:, :k], np.int32) for each in (lists, earlier))
        found = look_up_values(theirs + 1, np.ones(theirs.shape, np.float32), ours + 1)
        figures[f"kept@{k}"] = 100 * float((found > 0).mean())
    return figures


def _shown(snapshot: Snapshot, names: schema.ListTableNames, rows: np.ndarray) -> np.ndarray:
    return snapshot[names.rows].take(rows)[:, : min(snapshot.top, max(_CUTS))]


def measure_list_changes(snapshot: Snapshot) -> dict[str, Any]:
    live = np.flatnonzero(snapshot.live_mask())
    rows = live[sample_rows(len(live), _SAMPLE, 0)]
    lists, previous = _shown(snapshot, schema.RANKS, rows), None
    if numbers := [n for n in list_generations(snapshot.folder) if n < snapshot.number]:
        earlier = Snapshot.read(snapshot.folder, numbers[-1])
        both = (then := earlier.ids_to_rows(snapshot.rows_to_ids(rows))) >= 0
        renumbered = earlier.ids_to_rows(snapshot.rows_to_ids(lists[both].ravel()))
        theirs = _shown(earlier, schema.RANKS, then[both])
        kept = _kept(renumbered.reshape(lists[both].shape), theirs)
        previous = {"generation": earlier.number, "sampled": int(both.sum()), "figures": kept}
    return {
        "items": snapshot.n_items,
        "input": {
            "sampled": len(rows),
            "figures": _kept(lists, _shown(snapshot, schema.NEIGHBOURS, rows)),
        },
        "previous": previous,
        "note": LIST_CHANGE_NOTE,
    }
