"""The report's galleries: the lists that changed most, clusters, duplicates and outliers.

In each, the values under "items" are rows of the store.
"""

from typing import Any

import numpy as np

from lcmd_dask.clustering.methods import cluster_store
from lcmd_dask.clustering.params import ClusterParams
from lcmd_dask.compute.runner import Runner
from lcmd_dask.curation.duplicates import find_duplicates
from lcmd_dask.curation.outliers import FAR_OUT, score_outliers
from lcmd_dask.errors import LcmdError
from lcmd_dask.inputs.labels import UNLABELLED
from lcmd_dask.report.survey import Survey
from lcmd_dask.store import Snapshot, schema
from lcmd_dask.store.clusters import UNCLUSTERED, Clusters

Gallery = dict[str, Any]

_CHANGED = 12
_CLUSTERED_UP_TO = 20_000
_CLUSTERS, _CLUSTER_ITEMS = 100, 10
_GROUPS, _GROUP_ITEMS = 120, 6
_IMAGES_SEARCHED = 20_000
_OUTLIERS = 48


def _absent(snapshot: Snapshot, error: LcmdError) -> Gallery:
    return {"absent": str(error).removeprefix(f"{snapshot.folder.url}: ")}


def changed(survey: Survey) -> Gallery:
    order = np.argsort(-survey.new, kind="stable")[:_CHANGED]
    order = order[survey.new[order] > 0]
    return {
        "items": survey.rows[order],
        "new": survey.new[order].tolist(),
        "mean": float(survey.new.mean()),
    }


def _cluster(
    found: Clusters, number: int, members: np.ndarray, survey: Survey, classes: np.ndarray | None
) -> Gallery:
    """Its representative if it has one, and members from the most listed to the middling."""
    order = members[np.argsort(-survey.listings[members], kind="stable")]
    step = max(np.count_nonzero(survey.listings[members]) // (2 * _CLUSTER_ITEMS), 1)
    items = order[::step]
    if found.exemplars is not None and (exemplar := found.exemplars[number]) in members:
        items = np.r_[exemplar, items[items != exemplar]]
    cluster = {"number": number, "size": len(members), "items": items[:_CLUSTER_ITEMS]}
    if classes is not None and len(known := classes[members][classes[members] != UNLABELLED]):
        counts = np.bincount(known)
        cluster |= {"label": int(counts.argmax()), "share": float(counts.max() / len(known))}
    return cluster


def clusters(
    runner: Runner, snapshot: Snapshot, survey: Survey, classes: np.ndarray | None
) -> tuple[Gallery, np.ndarray | None]:
    """The gallery, and each row's cluster. A small store that keeps none is clustered for it."""
    found = kept = Clusters.read(snapshot)
    if found is None:
        if snapshot.items > _CLUSTERED_UP_TO:
            return {"absent": "Run lcmd cluster on this store to see its clusters here."}, None
        try:
            found = cluster_store(runner, snapshot, ClusterParams())
        except LcmdError as error:
            return _absent(snapshot, error), None
    rows = np.flatnonzero(snapshot.live())
    labels = found.labels[rows]
    sizes = np.bincount(labels)
    sizes[sizes < found.summary.min_size] = 0
    largest = np.argsort(-sizes, kind="stable")[: min(_CLUSTERS, np.count_nonzero(sizes))]
    groups = [_cluster(found, int(n), rows[labels == n], survey, classes) for n in largest]
    count, shown = int(np.count_nonzero(sizes)), np.full(snapshot.rows, UNCLUSTERED)
    shown[rows] = np.where(sizes[labels], labels, UNCLUSTERED)
    return {"count": count, "kept": kept is not None, "groups": groups}, shown


def duplicates(runner: Runner, snapshot: Snapshot, runs: list[range]) -> Gallery:
    if schema.PATHS in snapshot:  # Their pairs are decoded and compared, which takes far longer.
        runs = runs[:: -(-sum(map(len, runs)) // _IMAGES_SEARCHED)]
    try:
        found = find_duplicates(runner, snapshot, runs)
    except LcmdError as error:
        return _absent(snapshot, error)
    sizes = np.bincount(found.groups)
    starts = (np.cumsum(sizes) - sizes)[:_GROUPS]
    groups = [
        {"size": int(size), "items": found.rows[start : start + min(size, _GROUP_ITEMS)]}
        for start, size in zip(starts, sizes, strict=False)
    ]
    searched = int(snapshot.live()[np.concatenate(runs)].sum())
    return {"count": len(sizes), "searched": searched, "members": len(found.rows), "groups": groups}


def outliers(runner: Runner, snapshot: Snapshot, runs: list[range]) -> Gallery:
    try:
        rows, scores = score_outliers(runner, snapshot, runs)
    except LcmdError as error:
        return _absent(snapshot, error) | {"items": np.arange(0)}
    return {
        "count": int((scores > FAR_OUT).sum()),
        "threshold": FAR_OUT,
        "items": rows[:_OUTLIERS],
        "scores": [round(float(score), 2) for score in scores[:_OUTLIERS]],
    }
