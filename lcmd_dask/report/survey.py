"""What the report says of the whole collection, from all its rows or from runs of them."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from lcmd_dask.compute.runner import Runner
from lcmd_dask.io.labels import UNLABELLED
from lcmd_dask.kernels.evaluation import (
    count_occurrences,
    score_lists_with_gallery,
    select_gallery_items,
)
from lcmd_dask.report.figures import format_comparison_rows
from lcmd_dask.spans import floor_power_of_two, split_range, split_slices
from lcmd_dask.store import Snapshot, schema
from lcmd_dask.tuning import TUNING

REPORT_LIST_LENGTH = 20
_RUN = 512
_PAIRS_SURVEYED = 20_000_000
_PAIRS_A_TASK = 1 << 18
_CURVE_POINTS = 100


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
