"""`evaluate_queries`: score unseen queries' results as retrieval benchmarks do."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from lcmd_dask.api.matches import Matches
from lcmd_dask.errors import LcmdError
from lcmd_dask.inputs.held import without_torch
from lcmd_dask.inputs.labels import labels_by_id
from lcmd_dask.inputs.list_files import read_pairs
from lcmd_dask.inputs.relevance import read_truth
from lcmd_dask.inputs.sources import is_location
from lcmd_dask.inputs.tables import composed
from lcmd_dask.kernels.evaluation import count_equal, query_figures
from lcmd_dask.kernels.lists import first_mentions
from lcmd_dask.spans import parts

log = logging.getLogger(__name__)

_ENTRIES_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class _Results:
    """A row of `values` a query: places in `items` and −1 after them, or distances to all."""

    origin: str
    queries: list[str]
    items: list[str]
    values: np.ndarray

    def lists(self, chosen: np.ndarray) -> np.ndarray:
        values = self.values[chosen]
        places = values.argsort(axis=1, kind="stable") if values.dtype.kind == "f" else values
        return np.ascontiguousarray(places, np.int32)


@dataclass(frozen=True)
class _Judged:
    """The queries that count, and how many items are `relevant` to each.

    `marks` gives the hits and the ignored entries of some of them, by number, and their lists.
    """

    queries: list[str]
    relevant: np.ndarray
    marks: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


def _numbers(count: int) -> list[str]:
    return list(map(str, range(count)))


def _opened(results: Any) -> _Results:
    if is_location(results):
        pairs = read_pairs([results], str(results))
        lengths = np.bincount(pairs.queries)
        lists = np.full((len(lengths), lengths.max()), -1, np.int32)
        lists[np.arange(lengths.max()) < lengths[:, None]] = pairs.items
        ids = (list(map(composed, own.to_pylist())) for own in (pairs.query_ids, pairs.item_ids))
        return _Results(str(results), next(ids), next(ids), lists)
    if isinstance(results, Matches):
        coded = pa.array(results.items.ravel(), pa.string()).dictionary_encode()
        lists = coded.indices.fill_null(-1).to_numpy().reshape(results.items.shape)
        items = list(map(composed, coded.dictionary.to_pylist()))
        return _Results("results", list(map(composed, results.queries)), items, lists)
    values = np.asarray(without_torch(results[1] if isinstance(results, tuple) else results))
    if values.ndim != 2 or not values.size or values.dtype.kind not in "iuf":
        raise LcmdError("results: give a file, Matches, or what rerank or rerank_distances returns")
    count = values.shape[1] if values.dtype.kind == "f" else values.max() + 1
    return _Results("results", _numbers(len(values)), _numbers(count), values)


def _by_truth(results: _Results, truth: Any) -> _Judged:
    wanted = {query: own for query, own in read_truth(truth).items() if own.relevant}
    relevant = set[str]().union(*(own.relevant for own in wanted.values()))
    if relevant.isdisjoint(results.items) and not wanted.keys().isdisjoint(results.queries):
        log.warning(
            f"{results.origin}: lists no item of the ground truth, whose ids are like "
            f"{min(relevant)!r}"
        )
    places, truths = {item: n for n, item in enumerate(results.items)}, list(wanted.values())

    def marks(numbers: np.ndarray, lists: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        found = np.empty((2, *lists.shape), bool)
        for n, number in enumerate(numbers):
            for kind, items in enumerate((truths[number].relevant, truths[number].ignored)):
                found[kind, n] = np.isin(lists[n], [places[i] for i in items if i in places])
        return found[0], found[1]

    return _Judged(list(wanted), np.array([len(own.relevant) for own in truths]), marks)


def _both(given: Any, results: _Results, what: str) -> tuple[dict[str, str], dict[str, str]]:
    if not (isinstance(given, tuple | list) and len(given) == 2):
        raise LcmdError(f"{what}s: give a pair, the queries' and the gallery's")
    asking = labels_by_id(given[0], np.array(results.queries, object), what)
    return asking, labels_by_id(given[1], None, what)


def _by_labels(results: _Results, labels: Any, cameras: Any) -> _Judged:
    asking, gallery = _both(labels, results, "label")
    if results.items and gallery.keys().isdisjoint(results.items):
        raise LcmdError(
            f"the gallery's labels are for ids like {next(iter(gallery))!r}, and the results list "
            f"{results.items[0]!r}: give them as a mapping from the ids"
        )
    seen = _both(cameras, results, "camera") if cameras is not None else ({}, {})
    for named, known in zip((asking, gallery), seen, strict=True):
        for item in named.keys() - known.keys() if cameras is not None else ():
            raise LcmdError(f"cameras: {item!r} has a label and no camera")
    codes: dict[Any, int] = {}

    def coded(ids: Any, side: int) -> np.ndarray:
        """Numbers for the label, and for label and camera, which without cameras never match."""
        named, by = (asking, gallery)[side], seen[side]
        keys = [key for i in ids for key in (named.get(i), (named.get(i), by.get(i, side)))]
        return np.array([codes.setdefault(key, len(codes)) for key in keys]).reshape(-1, 2).T

    own, all_, listed = coded(asking, 0), coded(gallery, 1), coded([*results.items, None], 1)
    relevant = count_equal(own[0], all_[0]) - count_equal(own[1], all_[1])
    if not relevant.any():
        raise LcmdError("no query has a relevant item: none of their labels is in the gallery")
    own, queries = own[:, relevant > 0], [q for q, n in zip(asking, relevant, strict=True) if n]

    def marks(numbers: np.ndarray, lists: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return listed[0, lists] == own[0, numbers, None], listed[1, lists] == own[1, numbers, None]

    return _Judged(queries, relevant[relevant > 0], marks)


def evaluate_queries(
    results: Any, truth: Any = None, *, labels: Any = None, cameras: Any = None
) -> dict[str, Any]:
    """Score queries' results against each query's relevant and ignored items.

    Parameters
    ----------
    results
        `Matches`; what `rerank` or `rerank_distances` returns; or a CSV or Parquet file with the
        columns query, rank and item, as `lcmd query` writes.
    truth
        A CSV or Parquet file with the columns query, item and relevance; or a JSON file or
        a mapping, ``{query: {"relevant": [...], "ignored": [...]}}``.
    labels
        Instead of `truth`, a pair: the queries' labels and the gallery's. Each is a table of item
        and label, a mapping from ids, or a label for each row. Items of a query's label are
        relevant.
    cameras
        A pair in the same forms, for re-identification: items of the query's label and camera
        are ignored, and Recall@k is called CMC@k.

    Returns
    -------
    The number of `queries` that have relevant items, how many of them are `unanswered` and
    so score 0, how many others are `left_out`, and the mean `figures` in percent. Ignored items
    are taken out of the lists first, and relevant items beyond a list's end count as never found.
    """
    if (truth is None) == (labels is None) or (cameras is not None and labels is None):
        raise LcmdError("give either the ground truth, or labels and perhaps cameras")
    found = _opened(results)
    judged = _by_truth(found, truth) if labels is None else _by_labels(found, labels, cameras)
    places = {query: number for number, query in enumerate(found.queries)}
    rows = np.array([places.get(query, -1) for query in judged.queries])
    unanswered = [judged.queries[number] for number in np.flatnonzero(rows < 0)]
    if len(unanswered) == len(rows):
        raise LcmdError(
            f"{found.origin}: has no query of the ground truth: it has "
            f"{next(iter(places), None)!r}, and the ground truth {unanswered[0]!r}"
        )
    if unanswered:
        log.warning(
            f"{found.origin}: lacks {len(unanswered):,} queries, such as {unanswered[0]!r}; "
            "they score 0"
        )
    totals, first_hit = dict[str, float](), "Recall" if cameras is None else "CMC"
    for numbers in parts(
        np.flatnonzero(rows >= 0), _ENTRIES_AT_ONCE // (found.values.shape[1] + 1) + 1
    ):
        hits, ignored = judged.marks(numbers, lists := found.lists(rows[numbers]))
        ignored |= (lists < 0) | ~first_mentions(lists.clip(-1) + 1)
        for name, values in query_figures(
            hits, ignored, judged.relevant[numbers], first_hit
        ).items():
            totals[name] = totals.get(name, 0) + float(values.sum()) / len(rows)
    if short := int((judged.relevant > (top := found.values.shape[1])).sum()):
        log.warning(
            f"{found.origin}: its lists of {top:,} are too short for the relevant items of "
            f"{short:,} queries, which lowers mAP: give `lcmd query` a larger --top"
        )
    left_out = len(places.keys() - judged.queries)
    counts = {"queries": len(rows), "unanswered": len(unanswered), "left_out": left_out}
    return {**counts, "figures": totals}
