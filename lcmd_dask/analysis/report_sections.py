"""What the report says of the whole collection, from all its rows or from runs of them.

The lists that the report shows, and whose they are when not all fit.

The report's galleries: the lists that changed most, clusters, duplicates, outliers and doubts.

In each, "items" are rows of the store, and "about" has an entry for each. A page that shows a
sample holds the "pinned" ones, and of the others those that it has anyway.
"""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from lcmd_dask.analysis.duplicates import find_duplicates
from lcmd_dask.analysis.evaluation import (
    count_occurrences,
    format_comparison_rows,
    score_lists_with_gallery,
    select_gallery_items,
)
from lcmd_dask.analysis.label_propagation import propagate_labels
from lcmd_dask.analysis.outliers import OUTLIER_THRESHOLD, score_outliers
from lcmd_dask.clustering.methods import cluster_store
from lcmd_dask.errors import LcmdError
from lcmd_dask.io.labels import UNLABELLED
from lcmd_dask.measures.fusion import FusedMetric, isolate_measure
from lcmd_dask.ranges import floor_power_of_two, split_batches, split_range, split_slices
from lcmd_dask.runtime.executor import Runner
from lcmd_dask.settings import ClusterParams
from lcmd_dask.store import Snapshot, schema
from lcmd_dask.store.clusters import UNCLUSTERED, StoredClusters
from lcmd_dask.tuning import TUNING

REPORT_LIST_LENGTH = 20
_RUN = 512
_PAIRS_SURVEYED = 20_000_000
_PAIRS_A_TASK = 1 << 18
_CURVE_POINTS = 100

_MOST_MEASURES = 8
_REORDERED = 100
_FEATURE_BYTES = 64 << 20
_WAVES = 12

ReportGallery = dict[str, Any]

_CHANGED = 12
_CLUSTERS, _CLUSTER_ITEMS = 100, 10
_GROUPS, _GROUP_ITEMS, _COPIES = 120, 60, 1200
_IMAGES_SEARCHED = 20_000
_PINNED = 48
_LABELLED_UP_TO = 200_000
# So many entries of a gallery are offered to a page, which holds fewer items.
_MOST = 50_000


def select_survey_ranges(snapshot: Snapshot) -> list[range]:
    """Runs are whole chunks, and the store's order spreads them over the collection."""
    width = snapshot[schema.RANKS.rows].shape[1]
    runs = split_range(snapshot.n_rows, floor_power_of_two(_PAIRS_A_TASK / width, 1, _RUN))
    most = -(-min(TUNING.report_sample_size, _PAIRS_SURVEYED // width) // len(runs[0]))
    return [runs[int(n)] for n in np.linspace(0, len(runs) - 1, min(most, len(runs))).round()]


def read_san_neighbourhoods(snapshot: Snapshot, rows: np.ndarray) -> np.ndarray:
    """Each row's SAN neighbourhood, with −1 in unused places.

    Under the `paper` preset it is the union of the measures' neighbourhoods.
    """
    members = snapshot[schema.GRAPH.rows].take(rows)
    if schema.SAN_SIZES in snapshot:
        sizes = snapshot[schema.SAN_SIZES].take(rows)[:, None]
        inside = np.arange(members.shape[1]) < np.where(sizes > 0, sizes, snapshot.mean_san_size)
    else:
        inside = snapshot[schema.GRAPH.values].take(rows) > 0
    members = np.sort(np.where(inside & (members != rows[:, None]), members, -1), axis=1)
    members[:, 1:][members[:, 1:] == members[:, :-1]] = -1
    return members


@dataclass(frozen=True)
class CollectionSurvey:
    """For each of `rows`: how many of its best results are `new`, and its neighbourhood's size.

    `listings` counts, for every row of the store, the surveyed lists that have it near the top.
    """

    rows: np.ndarray
    new_result_counts: np.ndarray
    neighbourhood_sizes: np.ndarray
    in_degrees: np.ndarray
    quality: dict[str, Any] | None


def _read_run(snapshot: Snapshot, rows: np.ndarray) -> tuple[np.ndarray, ...]:
    before, after = (
        snapshot[name].take(rows)[:, : snapshot.top]
        for name in (schema.NEIGHBOURS.rows, schema.RANKS.rows)
    )
    kept = (after[:, :REPORT_LIST_LENGTH, None] == before[:, None, :REPORT_LIST_LENGTH]).any(axis=2)
    return (
        before,
        after,
        (~kept).sum(axis=1),
        (read_san_neighbourhoods(snapshot, rows) >= 0).sum(axis=1),
    )


def _have_others(classes: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Marks the rows whose class has other items to find."""
    return (classes[rows] != UNLABELLED) & (count_occurrences(classes[rows], classes) > 1)


def _quality(
    classes: np.ndarray, in_gallery: np.ndarray, rows: np.ndarray, lists: np.ndarray
) -> dict[str, Any]:
    """The mean figures of `lcmd evaluate`, and precision and recall along the lists."""
    class_sizes, top = np.bincount(classes[classes != UNLABELLED])[classes[rows]], lists.shape[1]
    cuts = np.unique(np.linspace(1, top, _CURVE_POINTS).round().astype(int))
    sums, counts = dict[str, Any](), Counter[str]()
    for part in split_slices(len(rows), _PAIRS_A_TASK // top + 1):
        hits = classes[lists[part]] == classes[rows[part], None]
        found, others = hits.cumsum(axis=1)[:, cuts - 1], class_sizes[part, None] - 1
        curves = {"precision": 100 * found / cuts, "recall": 100 * found / others}
        figures = score_lists_with_gallery(
            hits, class_sizes[part], in_gallery[rows[part]], in_gallery[lists[part]]
        )
        for name, values in (figures | curves).items():
            sums[name], counts[name] = (
                sums.get(name, 0) + values.sum(axis=0),
                counts[name] + len(values),
            )
    means = {name: (total / counts[name]).tolist() for name, total in sums.items() if counts[name]}
    curves = {name: means.pop(name) for name in ("precision", "recall")}
    return {"cuts": cuts.tolist(), **curves, "figures": means}


def survey_collection(
    runner: Runner, snapshot: Snapshot, runs: list[range], classes: np.ndarray | None
) -> CollectionSurvey:
    live = snapshot.live_mask()
    parts = [np.asarray(run)[live[run.start : run.stop]] for run in runs]
    found = runner.map("survey", partial(_read_run, snapshot), parts)
    before, after, new, sizes = map(np.concatenate, zip(*found, strict=True))
    rows, quality = np.concatenate(parts), None
    if classes is not None and (known := _have_others(classes, rows)).any():
        in_gallery = select_gallery_items(classes, snapshot[schema.INPUT_ROWS].read())
        old, now = (
            _quality(classes, in_gallery, rows[known], own[known]) for own in (before, after)
        )
        # As text, since browsers round halves otherwise.
        figures = format_comparison_rows(old.pop("figures"), now.pop("figures"))
        quality = {"queries": int(known.sum()), "input": old, "reranked": now, "figures": figures}
    listings = np.bincount(after[:, :REPORT_LIST_LENGTH].ravel(), minlength=snapshot.n_rows)
    return CollectionSurvey(rows, new, sizes, listings, quality)


@dataclass(frozen=True)
class ReportLists:
    """`lists[i]` is the re-ranked list of `rows[i]`, its input list, and each shown measure's.

    `was` has each re-ranked result's rank in the input's list, or 0 if it had none there.
    """

    rows: np.ndarray
    lists: np.ndarray
    scores: np.ndarray
    input_ranks: np.ndarray
    neighbourhoods: np.ndarray

    def __getitem__(self, chosen: slice) -> "ReportLists":
        return ReportLists(*(values[chosen] for values in vars(self).values()))

    @classmethod
    def concatenate(cls, parts: list["ReportLists"]) -> "ReportLists":
        return cls(*map(np.concatenate, zip(*(vars(p).values() for p in parts), strict=True)))


def select_report_measures(snapshot: Snapshot) -> list[int]:
    """The heaviest measures whose own neighbours can be had. A single measure is the input."""
    measures = snapshot.measures
    known = [
        number
        for number in range(len(measures))
        if len(measures) > 1 and (snapshot.has_features or has_measure_neighbours(snapshot, number))
    ]
    return sorted(sorted(known, key=lambda number: -measures[number].weight)[:_MOST_MEASURES])


def has_measure_neighbours(snapshot: Snapshot, number: int) -> bool:
    """Whether the store has a measure's own nearest, or the input's list must be reordered."""
    return schema.MEASURE_NEIGHBOURS.format(number) in snapshot


def _reordered(
    snapshot: Snapshot, numbers: list[int], rows: np.ndarray, near: np.ndarray
) -> list[np.ndarray]:
    halo, places = np.unique(np.column_stack([rows, near]), return_inverse=True)
    features = snapshot[schema.FEATURES].take(halo)
    pairs = np.repeat(places[:, 0], near.shape[1]), places[:, 1:].ravel()
    lists = []
    for number in numbers:
        single = FusedMetric(isolate_measure(snapshot.measures, snapshot.measures[number]))
        distances = single.paired_distances(features, features, *pairs).reshape(near.shape)
        lists.append(np.take_along_axis(near, distances.argsort(axis=1, kind="stable"), axis=1))
    return lists


def _read_lists(snapshot: Snapshot, rows: np.ndarray) -> ReportLists:
    length, numbers = min(REPORT_LIST_LENGTH, snapshot.top), select_report_measures(snapshot)
    ranked = snapshot[schema.RANKS.rows].take(rows)[:, :length]
    near = snapshot[schema.NEIGHBOURS.rows].take(rows)[:, : min(snapshot.top, _REORDERED)]
    if all(has_measure_neighbours(snapshot, number) for number in numbers):
        own = [snapshot[schema.MEASURE_NEIGHBOURS.format(number)].take(rows) for number in numbers]
    else:
        own = _reordered(snapshot, numbers, rows, near)
    same = ranked[:, :, None] == near[:, None, :]
    return ReportLists(
        rows,
        np.stack([values[:, :length] for values in (ranked, near, *own)], axis=1),
        snapshot[schema.RANKS.values].take(rows)[:, :length],
        np.where(same.any(axis=2), same.argmax(axis=2) + 1, 0),
        read_san_neighbourhoods(snapshot, rows),
    )


def read_report_lists(runner: Runner, snapshot: Snapshot, rows: np.ndarray) -> ReportLists:
    row_bytes = snapshot[schema.FEATURES].row_bytes if schema.FEATURES in snapshot else 1
    size = min(_FEATURE_BYTES // (_REORDERED * row_bytes) + 1, 512)
    return ReportLists.concatenate(
        runner.map("lists", partial(_read_lists, snapshot), split_batches(rows, size))
    )


def sample_report_lists(
    runner: Runner, snapshot: Snapshot, seeds: np.ndarray, pinned: np.ndarray, most: int
) -> ReportLists:
    """Lists that name at most `most` items together with the `pinned` ones.

    After the `seeds` come, in waves, the items that the lists so far rank highest. A reader is
    likeliest to click on those, and their own lists bring few new items.
    """
    shown, votes = np.zeros(snapshot.n_rows, bool), np.zeros(snapshot.n_rows, np.float32)
    shown[pinned] = True
    waves: list[ReportLists] = []
    wave = seeds
    while len(wave):
        found = read_report_lists(runner, snapshot, wave)
        named = np.column_stack([wave, found.lists.reshape(len(wave), -1)])
        items, first = np.unique(named, return_index=True)
        brought = np.bincount(first[~shown[items]] // named.shape[1], minlength=len(wave))
        fitting = int(np.searchsorted(brought.cumsum(), most - shown.sum(), side="right"))
        waves.append(found[:fitting])
        if fitting < len(wave):
            break
        shown[named] = True
        np.add.at(votes, found.lists[:, 0], 1 / np.arange(1, found.lists.shape[2] + 1))
        votes[wave] = -np.inf
        voted = np.flatnonzero(votes > 0)
        wave = voted[np.argsort(-votes[voted], kind="stable")[: max(most // (4 * _WAVES), 1)]]
        if not len(wave):  # The groups that were reached list no others.
            rest = np.flatnonzero(snapshot.live_mask() & (votes == 0))
            wave = rest[:: len(rest) // len(seeds) + 1]
    return ReportLists.concatenate(waves)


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
