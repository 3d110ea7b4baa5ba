"""`evaluate_queries`: score unseen queries' results as retrieval benchmarks do."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lcmd_dask.analysis.evaluation import count_occurrences, score_query_lists
from lcmd_dask.api.arguments import validate_arguments
from lcmd_dask.api.matches import Matches
from lcmd_dask.errors import LcmdError
from lcmd_dask.images.annotations import resolve_packed_labels
from lcmd_dask.io.arrow_types import ARROW_TEXT, first_true
from lcmd_dask.io.columns import load_argument
from lcmd_dask.io.ground_truth import GroundTruth, RelevanceGrade, read_ground_truth
from lcmd_dask.io.headings import QUERY_HEADINGS, ColumnRole
from lcmd_dask.io.labels import CAMERA_ROLE, JUNK_LABEL, LABEL_ROLE, read_label_column
from lcmd_dask.io.list_tables import read_pairs
from lcmd_dask.io.matching import align_column_to_ids, deduplicate_keys, match_ids, row_number_ids
from lcmd_dask.io.ranked_lists import has_repeats
from lcmd_dask.io.sources import to_array
from lcmd_dask.io.tables import Column, InputTable
from lcmd_dask.kernels.sparse_rows import mark_first_occurrences
from lcmd_dask.measures.measure import LIST_METRIC, MATRIX_METRICS, parse_metric_name
from lcmd_dask.ranges import find_sorted, split_batches

log = logging.getLogger(__name__)

_ENTRIES_AT_ONCE = 1 << 20
_ROWS_CHECKED = 256
# The relevant grades of each protocol of revisited Oxford and Paris. The others are ignored.
_PROTOCOLS = {
    "easy": (RelevanceGrade.EASY,),
    "medium": (RelevanceGrade.RELEVANT, RelevanceGrade.EASY, RelevanceGrade.HARD),
    "hard": (RelevanceGrade.HARD,),
}


@dataclass(frozen=True)
class _Results:
    """The queries' results. `values` has a row for each query, and `metric` says what it holds.

    Under `LIST_METRIC` that is positions in `items`, best first and padded with −1. Otherwise it is
    a distance or a similarity to every item. `of_rows` says that the items are rows of a gallery.
    """

    origin: str
    queries: pa.Array
    items: pa.Array
    values: np.ndarray
    metric: str = LIST_METRIC
    of_rows: bool = False

    def lists(self, chosen: np.ndarray) -> np.ndarray:
        values = self.values[chosen]
        if self.metric == "similarity":
            values = -values.astype(np.float64)
        ranked = values if self.metric == LIST_METRIC else values.argsort(axis=1, kind="stable")
        return np.ascontiguousarray(ranked, np.int32)


@dataclass(frozen=True)
class _Judgements:
    """The queries that are judged, with the number of items that are `relevant` to each.

    `marks(numbers, lists)` returns the hits and the ignored entries in some of their lists.
    """

    queries: pa.Array
    relevant: np.ndarray
    marks: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


def _array_metric(origin: str, values: np.ndarray, gallery: Any) -> str:
    """Floats are distances. Integers are lists of rows, unless a row has one of them twice.

    `gallery` is the labels of the gallery, if there are any.
    """
    if values.dtype.kind == "f":
        return "precomputed"
    head = values[:_ROWS_CHECKED]
    gallery_size = None if gallery is None else len(read_label_column(gallery, None))
    is_whole_gallery = values.shape[1] == gallery_size
    if not has_repeats(head) and not (is_whole_gallery and head.max() >= values.shape[1]):
        return LIST_METRIC
    counts_from_one = head.min() == 1 and head.max() == gallery_size and not has_repeats(head)
    if is_whole_gallery and head.min() >= 0 and not counts_from_one:
        return "precomputed"
    raise LcmdError(
        f"{origin}: its integers could be distances or lists of rows: "
        'give metric="precomputed" or metric="neighbours" with rows that count from 0'
    )


def _array_results(origin: str, data: Any, metric: str | None, gallery: Any) -> _Results:
    if isinstance(data, tuple) and len(data) == 2:
        scores, rows = (to_array(each, origin) for each in data)
        data = scores if scores.dtype.kind in "iu" and rows.dtype.kind == "f" else rows
        metric = LIST_METRIC
    values = to_array(data, origin)
    if values.ndim != 2 or not values.size or values.dtype.kind not in "iuf":
        raise LcmdError(
            f"{origin}: give a table, Matches, or what rerank or rerank_distances returns"
        )
    if values.dtype.kind == "f" and np.isnan(values.min()):
        raise LcmdError(f"{origin}: row {np.isnan(values).any(axis=1).argmax()} has a NaN")
    metric, queries = (
        metric or _array_metric(origin, values, gallery),
        row_number_ids(len(values)),
    )
    if metric != LIST_METRIC:
        return _Results(origin, queries, row_number_ids(values.shape[1]), values, metric, True)
    if values.max() < values.size:
        return _Results(
            origin, queries, row_number_ids(int(values.max()) + 1), values, metric, True
        )
    rows, lists = np.unique(values, return_inverse=True)
    lists = np.where(values < 0, -1, lists.reshape(values.shape))
    return _Results(origin, queries, Column.from_values(rows, origin).names(), lists, metric, True)


def _open_results(results: Any, metric: str | None, gallery: Any) -> _Results:
    if isinstance(results, Matches):
        coded = pa.array(results.items.ravel(), ARROW_TEXT).dictionary_encode()
        lists = coded.indices.fill_null(-1).to_numpy().reshape(results.items.shape)
        return _Results("results", pa.array(results.queries, ARROW_TEXT), coded.dictionary, lists)
    loaded = load_argument(results, "results", ColumnRole("result", (*QUERY_HEADINGS, "rank")))
    if not isinstance(loaded.data, InputTable):
        return _array_results(loaded.origin, loaded.data, metric, gallery)
    pairs = read_pairs(loaded.data, best_first=True)
    lengths = np.bincount(pairs.queries)
    lists = np.full((len(lengths), lengths.max()), -1, np.int32)
    lists[np.arange(lengths.max()) < lengths[:, None]] = pairs.items
    return _Results(loaded.origin, pairs.query_ids, pairs.item_ids, lists)


def _positions(ids: pa.Array, keys: pa.Array, origin: str) -> np.ndarray:
    return match_ids(ids, keys, origin).fill_null(-1).to_numpy()


def _judge_by_truth(results: _Results, truth: GroundTruth) -> dict[str, _Judgements]:
    """Return the judgements under each protocol that has a relevant item."""
    queries, items = (
        ids.dictionary_encode() for ids in truth.in_terms_of(results.queries, results.items)
    )
    codes = np.r_[_positions(results.items, items.dictionary, truth.origin), -1]
    if (codes < 0).all():
        first = items.dictionary[0].as_py()
        log.warning(
            f"{results.origin}: lists no item of the ground truth, whose ids are like {first!r}"
        )
    # A pair of a query and an item is one number. An item that is never judged has code −1.
    stride = len(items.dictionary) + 1
    pairs = queries.indices.to_numpy().astype(np.int64) * stride + items.indices.to_numpy()
    both = (truth.grades > 0) & np.isin(pairs, pairs[truth.grades < 0])
    if both.any():
        query, item = (ids[int(both.argmax())].as_py() for ids in (queries, items))
        raise LcmdError(f"{truth.origin}: {item!r} is both relevant to {query!r} and ignored")

    def judge(is_relevant: np.ndarray) -> _Judgements:
        relevant = np.unique(pairs[is_relevant])
        ignored = np.setdiff1d(pairs[truth.grades != RelevanceGrade.IRRELEVANT], relevant)

        def marks(numbers: np.ndarray, lists: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            listed = numbers[:, None].astype(np.int64) * stride + codes[lists]
            return find_sorted(relevant, listed) >= 0, find_sorted(ignored, listed) >= 0

        counts = np.bincount(relevant // stride, minlength=len(queries.dictionary))
        return _Judgements(queries.dictionary, counts, marks)

    chosen = {name: np.isin(truth.grades, grades) for name, grades in _PROTOCOLS.items()}
    return {name: judge(is_relevant) for name, is_relevant in chosen.items() if is_relevant.any()}


def _pair(given: Any, role: ColumnRole) -> tuple[Any, Any]:
    if not (isinstance(given, tuple | list) and len(given) == 2):
        raise LcmdError(f"{role.noun}s: give a pair, the queries' and the gallery's")
    return (
        (resolve_packed_labels(given[0]), resolve_packed_labels(given[1]))
        if role is LABEL_ROLE
        else (given[0], given[1])
    )


def _query_column(given: Any, results: _Results, role: ColumnRole) -> Column:
    """Return a value for each query, by its id. There may be queries that have no results."""
    column, queries = read_label_column(given, results.queries, role), results.queries
    if column.keys is not None and not column.index_keys:
        return deduplicate_keys(column, role)
    numbers = row_number_ids(len(queries))
    queries = numbers if pc.is_in(queries, numbers).false_count == 0 else queries
    return replace(align_column_to_ids(column, queries, role), keys=queries)


def _gallery_column(column: Column, results: _Results, role: ColumnRole) -> Column:
    """Return a value for each item of the gallery, by its id. Without ids, those are its rows."""
    if column.keys is not None and not (column.index_keys and results.of_rows):
        return deduplicate_keys(column, role)
    is_matrix = results.metric != LIST_METRIC
    rows = row_number_ids(len(results.items) if is_matrix else len(column))
    known = pa.concat_arrays([rows, pa.array(["", "-1"], ARROW_TEXT)])
    unknown = first_true(pc.invert(pc.is_in(results.items, known)))
    if unknown is not None:
        raise LcmdError(
            f"the gallery's {role.noun}s are for the rows 0 to {len(column) - 1:,}, and the "
            f"results list {results.items[unknown].as_py()!r}: give one for each row, or give "
            "them as a mapping from the ids"
        )
    return replace(align_column_to_ids(column, rows, role), keys=rows)


def _camera_of_each(labels: Column, cameras: Column) -> pa.Array:
    assert labels.keys is not None
    values = align_column_to_ids(
        replace(cameras, index_keys=False), labels.keys, CAMERA_ROLE
    ).values
    lacking = first_true(pc.and_(values.is_null(), pc.not_equal(labels.values, JUNK_LABEL)))
    if lacking is not None:
        raise LcmdError(f"cameras: {labels.keys[lacking].as_py()!r} has a label and no camera")
    return values


def _codes(queries: pa.Array, gallery: pa.Array) -> list[np.ndarray]:
    """Number the values of both sides alike. Null is −1."""
    coded = pa.concat_arrays([queries, gallery]).dictionary_encode()
    return np.split(coded.indices.fill_null(-1).to_numpy().astype(np.int64), [len(queries)])


def _judge_by_labels(
    results: _Results, asking: Column, gallery: Column, cameras: Any
) -> _Judgements:
    assert asking.keys is not None and gallery.keys is not None
    listed = np.r_[_positions(results.items, gallery.keys, gallery.origin), -1]
    if len(results.items) and (listed < 0).all():
        raise LcmdError(
            f"the gallery's labels are for ids like {gallery.keys[0].as_py()!r}, and the results "
            f"list {results.items[0].as_py()!r}"
        )
    own_class, item_class = _codes(asking.values, gallery.values)
    is_junk = pc.equal(gallery.values, JUNK_LABEL).fill_null(False).to_numpy(zero_copy_only=False)
    item_class[is_junk] = -1
    relevant = np.where(own_class < 0, 0, count_occurrences(own_class, item_class))
    if not relevant.any():
        raise LcmdError("no query has a relevant item: none of their labels is in the gallery")
    # A view is a class as one camera sees it. Without cameras, no item shares a query's view.
    own_view, item_view = np.full(len(asking), -2), np.full(len(gallery), -1)
    if cameras is not None:
        of_queries, of_gallery = _pair(cameras, CAMERA_ROLE)
        seen_by = _gallery_column(
            read_label_column(of_gallery, results.items, CAMERA_ROLE), results, CAMERA_ROLE
        )
        own_camera, item_camera = _codes(
            _camera_of_each(asking, _query_column(of_queries, results, CAMERA_ROLE)),
            _camera_of_each(gallery, seen_by),
        )
        stride = len(asking) + len(gallery)
        own_view = np.where(relevant > 0, own_class * stride + own_camera, -2)
        item_view = np.where(item_class < 0, -1, item_class * stride + item_camera)
        relevant -= count_occurrences(own_view, item_view)
        if not relevant.any():
            raise LcmdError("no query has a relevant item: every match is from its own camera")
    listed_class, listed_view = (np.r_[codes, -1][listed] for codes in (item_class, item_view))
    listed_junk = np.r_[is_junk, False][listed] & (cameras is not None)

    def marks(numbers: np.ndarray, lists: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        same_view = listed_view[lists] == own_view[numbers, None]
        return listed_class[lists] == own_class[numbers, None], same_view | listed_junk[lists]

    return _Judgements(asking.keys, relevant, marks)


def _score(
    results: _Results, judged: _Judgements, first_hit: str, warn: bool = True
) -> dict[str, Any]:
    rows = _positions(judged.queries, results.queries, results.origin)
    counted = judged.relevant > 0
    answered, unanswered = (
        np.flatnonzero(counted & (rows >= 0)),
        np.flatnonzero(counted & (rows < 0)),
    )
    # Summed in the order of the results, the figures do not depend on that of the truth.
    answered = answered[np.argsort(rows[answered])]
    top, count = results.values.shape[1], int(counted.sum())
    if warn and len(unanswered):
        lacking = judged.queries[unanswered[0]].as_py()
        if not len(answered):
            raise LcmdError(
                f"{results.origin}: has no query of the ground truth: it has "
                f"{results.queries[:1].to_pylist()}, and the ground truth {lacking!r}"
            )
        log.warning(
            f"{results.origin}: lacks {len(unanswered):,} queries, such as {lacking!r}; "
            "they score 0"
        )
    short = int((judged.relevant > top).sum())
    if warn and short:
        log.warning(
            f"{results.origin}: its lists of {top:,} are too short for the relevant items of "
            f"{short:,} queries, which lowers mAP: query with a larger `top`"
        )
    figures: dict[str, float] = {}
    for numbers in split_batches(answered, _ENTRIES_AT_ONCE // (top + 1) + 1):
        lists = results.lists(rows[numbers]).clip(-1)
        hits, ignored = judged.marks(numbers, lists)
        ignored |= (lists < 0) | ~mark_first_occurrences(lists + 1)
        for name, values in score_query_lists(
            hits, ignored, judged.relevant[numbers], first_hit
        ).items():
            figures[name] = figures.get(name, 0) + float(values.sum()) / count
    left_out = len(results.queries) - len(answered)
    return {
        "queries": count,
        "unanswered": len(unanswered),
        "left_out": left_out,
        "figures": figures,
    }


@validate_arguments
def evaluate_queries(
    results: Any,
    truth: Any = None,
    *,
    labels: Any = None,
    cameras: Any = None,
    metric: str | None = None,
) -> dict[str, Any]:
    """Score queries' results against each query's relevant and ignored items.

    Parameters
    ----------
    results
        `Matches`; what `rerank` or `rerank_distances` returns; or a table or a file with the
        columns query, rank and item, as `lcmd query` writes.
    truth
        A table with the columns query, item and relevance; a list of relevant items for each
        query; ``{query: {"relevant": [...], "ignored": [...]}}``; or a file of any of those, or
        the .mat file of Oxford or Paris.
    labels
        Instead of `truth`, a pair: the queries' labels and the gallery's, each as for
        `Index.evaluate`. Items of a query's label are relevant.
    cameras
        A pair in the same forms, for the protocol of Market-1501: items of the query's label and
        camera are ignored, and so are those labelled −1. Recall@k is then called CMC@k.
    metric
        What an array of results holds, where its type does not show it: precomputed for distances,
        similarity, or neighbours for lists of rows.

    Returns
    -------
    The number of `queries` that have relevant items, how many of them are `unanswered` and
    so score 0, how many others are `left_out`, and the mean `figures` in percent. Ignored items
    are taken out of the lists first, and relevant items beyond a list's end count as never found.
    If the truth grades items as easy or hard, `protocols` has the same for each of easy, medium and
    hard, and `figures` are those of medium.
    """
    if (truth is None) == (labels is None) or (cameras is not None and labels is None):
        raise LcmdError("give either the ground truth, or labels and perhaps cameras")
    metric = None if metric is None else parse_metric_name(metric)
    if metric not in (None, LIST_METRIC, *MATRIX_METRICS):
        raise LcmdError(f"metric {metric}: results are precomputed, similarity or neighbours")
    if labels is not None:
        of_queries, of_gallery = _pair(labels, LABEL_ROLE)
        found = _open_results(results, metric, of_gallery)
        gallery = read_label_column(of_gallery, found.items, all_ids=False)
        asking = _query_column(of_queries, found, LABEL_ROLE)
        judged = _judge_by_labels(
            found, asking, _gallery_column(gallery, found, LABEL_ROLE), cameras
        )
        return _score(found, judged, "Recall" if cameras is None else "CMC")
    found = _open_results(results, metric, None)
    protocols = _judge_by_truth(found, read_ground_truth(truth))
    scores = _score(found, protocols["medium"], "Recall")
    if len(protocols) > 1:
        scores["protocols"] = {
            name: _score(found, judged, "Recall", warn=False) for name, judged in protocols.items()
        }
    return scores
