"""The report's galleries: the lists that changed most, clusters, duplicates, outliers and doubts.

In each, "items" are rows of the store, and "about" has an entry for each. A page that shows a
sample holds the "pinned" ones, and of the others those that it has anyway.
"""

from itertools import pairwise
from typing import Any

import numpy as np

from lcmd_dask.clustering.methods import cluster_store
from lcmd_dask.clustering.params import ClusterParams
from lcmd_dask.compute.runner import Runner
from lcmd_dask.curation.duplicates import find_duplicates
from lcmd_dask.curation.labelling import propagate_labels
from lcmd_dask.curation.outliers import OUTLIER_THRESHOLD, score_outliers
from lcmd_dask.errors import LcmdError
from lcmd_dask.io.labels import UNLABELLED
from lcmd_dask.report.survey import CollectionSurvey
from lcmd_dask.store import Snapshot, schema
from lcmd_dask.store.clusters import UNCLUSTERED, StoredClusters
from lcmd_dask.tuning import TUNING

ReportGallery = dict[str, Any]

_CHANGED = 12
_CLUSTERS, _CLUSTER_ITEMS = 100, 10
_GROUPS, _GROUP_ITEMS, _COPIES = 120, 60, 1200
_IMAGES_SEARCHED = 20_000
_PINNED = 48
_LABELLED_UP_TO = 200_000
# So many entries of a gallery are offered to a page, which holds fewer items.
_MOST = 50_000


def _absent(snapshot: Snapshot, error: LcmdError) -> ReportGallery:
    return {"absent": str(error).removeprefix(f"{snapshot.folder.url}: ")}


def build_changed_gallery(survey: CollectionSurvey) -> ReportGallery:
    order = np.argsort(-survey.new_result_counts, kind="stable")[:_CHANGED]
    order = order[survey.new_result_counts[order] > 0]
    return {
        "items": survey.rows[order],
        "pinned": survey.rows[order],
        "about": survey.new_result_counts[order].tolist(),
        "mean": float(survey.new_result_counts.mean()),
    }


def _cluster(
    found: StoredClusters,
    number: int,
    members: np.ndarray,
    survey: CollectionSurvey,
    classes: np.ndarray | None,
) -> ReportGallery:
    """Its representative if it has one, and members from the most listed to the middling."""
    order = members[np.argsort(-survey.in_degrees[members], kind="stable")]
    step = max(np.count_nonzero(survey.in_degrees[members]) // (2 * _CLUSTER_ITEMS), 1)
    items = order[::step]
    if found.exemplars is not None and (exemplar := found.exemplars[number]) in members:
        items = np.r_[exemplar, items[items != exemplar]]
    cluster = {"number": number, "size": len(members), "items": items[:_CLUSTER_ITEMS]}
    if classes is not None and len(known := classes[members][classes[members] != UNLABELLED]):
        counts = np.bincount(known)
        cluster |= {"label": int(counts.argmax()), "share": float(counts.max() / len(known))}
    return cluster


def build_cluster_gallery(
    runner: Runner, snapshot: Snapshot, survey: CollectionSurvey, classes: np.ndarray | None
) -> tuple[ReportGallery, np.ndarray | None]:
    """The gallery, and each row's cluster. A small store that keeps none is clustered for it."""
    found = kept = StoredClusters.read(snapshot)
    if found is None:
        if snapshot.n_items > TUNING.max_report_items_to_cluster:
            return {"absent": "Run lcmd cluster on this store to see its clusters here."}, None
        try:
            found = cluster_store(runner, snapshot, ClusterParams())
        except LcmdError as error:
            return _absent(snapshot, error), None
    rows = np.flatnonzero(snapshot.live_mask())
    labels = found.labels[rows]
    sizes = np.bincount(labels)
    sizes[sizes < found.summary.min_size] = 0
    largest = np.argsort(-sizes, kind="stable")[: min(_CLUSTERS, np.count_nonzero(sizes))]
    groups = [_cluster(found, int(n), rows[labels == n], survey, classes) for n in largest]
    count, shown = int(np.count_nonzero(sizes)), np.full(snapshot.n_rows, UNCLUSTERED)
    shown[rows] = np.where(sizes[labels], labels, UNCLUSTERED)
    pinned = np.concatenate([rows[:0], *(group["items"] for group in groups)])
    return {"count": count, "kept": kept is not None, "groups": groups, "pinned": pinned}, shown


def build_duplicate_gallery(runner: Runner, snapshot: Snapshot, runs: list[range]) -> ReportGallery:
    if (
        schema.IMAGE_PATHS in snapshot
    ):  # Their pairs are decoded and compared, which takes far longer.
        runs = runs[:: -(-sum(map(len, runs)) // _IMAGES_SEARCHED)]
    try:
        found = find_duplicates(runner, snapshot, runs)
    except LcmdError as error:
        return _absent(snapshot, error)
    ends = (sizes := np.bincount(found.groups)).cumsum()
    facts = zip(found.keep.tolist(), found.reasons, *found.sizes.T.tolist(), strict=True)
    about = list(facts)
    groups: list[dict[str, Any]] = [
        {
            "number": number,
            "size": end - start,
            "items": found.rows[start:end],
            "about": about[start:end],
        }
        for number, (start, end) in enumerate(pairwise([0, *ends[:_MOST].tolist()]))
    ]
    pinned = np.concatenate(
        [found.rows[:0], *(g["items"][:_GROUP_ITEMS] for g in groups[:_GROUPS])]
    )
    return {
        "count": len(sizes),
        "searched": int(snapshot.live_mask()[np.concatenate(runs)].sum()),
        "members": len(found.rows),
        "unreadable": found.n_unreadable,
        "groups": groups,
        "pinned": pinned[:_COPIES],
    }


def _ranked(rows: np.ndarray, about: list[Any], count: int) -> ReportGallery:
    return {"count": count, "items": rows, "about": about, "pinned": rows[:_PINNED]}


def build_outlier_gallery(runner: Runner, snapshot: Snapshot, runs: list[range]) -> ReportGallery:
    try:
        rows, scores = score_outliers(runner, snapshot, runs)
    except LcmdError as error:
        return _absent(snapshot, error)
    shown = min(max(count := int((scores > OUTLIER_THRESHOLD).sum()), _PINNED), _MOST)
    about = [[round(float(score), 2), bool(score > OUTLIER_THRESHOLD)] for score in scores[:shown]]
    return _ranked(rows[:shown], about, count) | {"threshold": OUTLIER_THRESHOLD}


def build_doubtful_label_gallery(
    runner: Runner, snapshot: Snapshot, classes: np.ndarray
) -> ReportGallery:
    """The labelled items for which another label is suggested, the most doubtful first."""
    if snapshot.n_items > _LABELLED_UP_TO:
        return {"absent": "Run lcmd label on this store to find its doubtful labels."}
    try:
        found = propagate_labels(runner, snapshot, classes)
    except LcmdError as error:
        return _absent(snapshot, error)
    rows = np.flatnonzero((classes != UNLABELLED) & (found.suggested != classes))
    shown = rows[np.argsort(-found.doubt[rows], kind="stable")[:_MOST]]
    about = [{"label": int(found.suggested[r]), "doubt": float(found.doubt[r])} for r in shown]
    return _ranked(shown, about, len(rows))
