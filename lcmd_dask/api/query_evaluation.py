"""`evaluate_queries`: score the results of queries as retrieval benchmarks do.

The items that are ranked for the queries are the *gallery*. Evaluation has three steps:

1. Results in any form become `_Results`: a ranked list, or a row of a matrix, for each query.
2. The ground truth, or else labels and cameras, become `_Judgements`, which say whether an item is
   relevant to a query or is to be ignored.
3. `_score_results` judges each list's entries, and averages the figures of `analysis.evaluation`.

Ids are encoded as integers, with −1 for one that is missing. Several lookup arrays end in an extra
element, so that indexing them with −1 gives "missing" again.
"""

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

# The number of list entries that are scored at a time.
_ENTRIES_PER_BATCH = 1 << 20
# The number of rows that are examined to tell integer distances from lists.
_ROWS_TO_EXAMINE = 256
# The relevant grades in each protocol of revisited Oxford and Paris. Items of the other grades
# are ignored, unless they are graded as irrelevant.
_PROTOCOL_GRADES = {
    "easy": (RelevanceGrade.EASY,),
    "medium": (RelevanceGrade.RELEVANT, RelevanceGrade.EASY, RelevanceGrade.HARD),
    "hard": (RelevanceGrade.HARD,),
}
# A *view* is a pair of a class and a camera, encoded as one integer. A missing view has different
# codes for queries and for items, so that two missing views do not match.
_NO_QUERY_VIEW = -2
_NO_ITEM_VIEW = -1


@dataclass(frozen=True)
class _Results:
    """The results to be scored.

    Attributes
    ----------
    origin
        The name of the results in messages.
    queries, items
        The ids of the queries, and of the items that the results refer to.
    values, metric
        A row for each query. Under `LIST_METRIC` it holds positions in `items`, best first and
        padded with −1. Otherwise it holds the distance or the similarity to every item.
    items_are_rows
        Whether the items' ids are merely their row numbers in the gallery.
    """

    origin: str
    queries: pa.Array
    items: pa.Array
    values: np.ndarray
    metric: str = LIST_METRIC
    items_are_rows: bool = False

    def ranked_lists(self, rows: np.ndarray) -> np.ndarray:
        """Return the lists of some queries as positions in `items`, best first."""
        values = self.values[rows]
        if self.metric == "similarity":
            values = -values.astype(np.float64)
        lists = values if self.metric == LIST_METRIC else values.argsort(axis=1, kind="stable")
        return np.ascontiguousarray(lists, np.int32)


@dataclass(frozen=True)
class _Judgements:
    """The right answers to some queries.

    Attributes
    ----------
    queries, n_relevant
        The ids of the judged queries, and the number of items that are relevant to each.
    mark_lists
        A function of some positions in `queries`, and of those queries' lists. It returns a mask of
        the relevant entries, and a mask of the entries to ignore.
    """

    queries: pa.Array
    n_relevant: np.ndarray
    mark_lists: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


@validate_arguments
def evaluate_queries(
    results: Any,
    truth: Any = None,
    *,
    labels: Any = None,
    cameras: Any = None,
    metric: str | None = None,
) -> dict[str, Any]:
    """Compute mAP and other retrieval figures for the results of queries.

    Ignored items are taken out of a list before it is scored. Relevant items beyond the end of a
    list count as never found.

    Parameters
    ----------
    results : Matches, array, table or path
        `Matches`, the return value of `rerank` or `rerank_distances`, or a table or file with the
        columns query, rank and item, as `lcmd query` writes. An array has a row for each query.
    truth : table, list, dict or path, optional
        Each query's relevant and ignored items. Give a table with the columns query, item and
        relevance, a list of relevant items for each query, or
        ``{query: {"relevant": [...], "ignored": [...]}}``. A file may hold any of these, or be the
        .mat file of Oxford or Paris.
    labels : pair, optional
        Instead of `truth`, the queries' labels and the gallery's, each in a form that
        `Index.evaluate` accepts. The items with a query's label are relevant to it.
    cameras : pair, optional
        With `labels`, the queries' cameras and the gallery's. This selects the protocol of
        Market-1501, which ignores the items that have both the query's label and its camera, and
        those labelled −1. Recall@k is then called CMC@k.
    metric : {"precomputed", "similarity", "neighbours"}, optional
        Whether an array of results holds distances, similarities or lists of gallery rows. By
        default, floats are distances, and integers are lists if they can be.

    Returns
    -------
    scores : dict
        - "figures": the mean of each figure, in percent.
        - "queries": the number of queries that have relevant items, and so are averaged.
        - "unanswered": how many of those have no results. They score 0.
        - "left_out": the number of queries in the results that have no relevant item.
        - "protocols": only if `truth` grades items as easy or hard, the same four keys for each of
          "easy", "medium" and "hard". The scores at the top level are those of "medium".

    Examples
    --------
    Two queries each rank a gallery of three items:

    >>> import numpy as np
    >>> from lcmd_dask import evaluate_queries
    >>> lists = np.array([[0, 2, 1], [0, 1, 2]])
    >>> scores = evaluate_queries(lists, labels=(["cat", "dog"], ["cat", "dog", "cat"]))
    >>> scores["figures"]["mAP@3"]
    75.0
    >>> evaluate_queries(lists, truth=[[0, 2], [1]])["figures"]["P@1"]
    50.0
    """
    if (truth is None) == (labels is None) or (cameras is not None and labels is None):
        raise LcmdError("give either the ground truth, or labels and perhaps cameras")
    metric = None if metric is None else parse_metric_name(metric)
    if metric not in (None, LIST_METRIC, *MATRIX_METRICS):
        raise LcmdError(f"`metric={metric!r}`: results are precomputed, similarity or neighbours")

    if labels is not None:
        query_labels, gallery_labels = map(resolve_packed_labels, _split_pair(labels, LABEL_ROLE))
        parsed_results = _open_results(results, metric, gallery_labels)
        judgements = _judge_by_labels(parsed_results, query_labels, gallery_labels, cameras)
        return _score_results(parsed_results, judgements, "Recall" if cameras is None else "CMC")

    parsed_results = _open_results(results, metric, None)
    protocols = _judge_by_truth(parsed_results, read_ground_truth(truth))
    scores = _score_results(parsed_results, protocols["medium"], "Recall")
    if len(protocols) > 1:
        scores["protocols"] = {
            name: _score_results(parsed_results, judgements, "Recall", check=False)
            for name, judgements in protocols.items()
        }
    return scores


# --- Reading the results


def _open_results(results: Any, metric: str | None, gallery_labels: Any) -> _Results:
    """Read results in any form. The gallery's labels, if any, help to tell what an array holds."""
    if isinstance(results, Matches):
        items = pa.array(results.items.ravel(), ARROW_TEXT).dictionary_encode()
        lists = items.indices.fill_null(-1).to_numpy().reshape(results.items.shape)
        return _Results("results", pa.array(results.queries, ARROW_TEXT), items.dictionary, lists)
    loaded = load_argument(results, "results", ColumnRole("result", (*QUERY_HEADINGS, "rank")))
    if not isinstance(loaded.data, InputTable):
        return _open_array_results(loaded.origin, loaded.data, metric, gallery_labels)
    pairs = read_pairs(loaded.data, best_first=True)
    lengths = np.bincount(pairs.queries)
    lists = np.full((len(lengths), lengths.max()), -1, np.int32)
    lists[np.arange(lengths.max()) < lengths[:, None]] = pairs.items
    return _Results(loaded.origin, pairs.query_ids, pairs.item_ids, lists)


def _open_array_results(
    origin: str, data: Any, metric: str | None, gallery_labels: Any
) -> _Results:
    """Read results that are one array, or a pair (scores, rows) or (rows, scores)."""
    if isinstance(data, tuple) and len(data) == 2:
        first, second = (to_array(array, origin) for array in data)
        rows_come_first = first.dtype.kind in "iu" and second.dtype.kind == "f"
        data = first if rows_come_first else second
        metric = LIST_METRIC
    values = to_array(data, origin)
    if values.ndim != 2 or not values.size or values.dtype.kind not in "iuf":
        raise LcmdError(
            f"{origin}: give a table, Matches, or what rerank or rerank_distances returns"
        )
    if values.dtype.kind == "f" and np.isnan(values.min()):
        raise LcmdError(f"{origin}: row {np.isnan(values).any(axis=1).argmax()} has a NaN")
    metric = metric or _infer_metric(origin, values, gallery_labels)
    if metric != LIST_METRIC:
        items = row_number_ids(values.shape[1])
    elif values.max() < values.size:
        items = row_number_ids(int(values.max()) + 1)
    else:
        # The row numbers may be huge, so make ids only for those that occur.
        rows, positions = np.unique(values, return_inverse=True)
        values = np.where(values < 0, -1, positions.reshape(values.shape))
        items = Column.from_values(rows, origin).names()
    return _Results(origin, row_number_ids(len(values)), items, values, metric, items_are_rows=True)


def _infer_metric(origin: str, values: np.ndarray, gallery_labels: Any) -> str:
    """Tell whether an array holds distances or lists of rows, or refuse it if that is unclear.

    Floats are distances. Integers are lists if no list would repeat a row, or name a row that the
    gallery lacks. Other integers are distances if there is a column for each item of the gallery.
    """
    if values.dtype.kind == "f":
        return "precomputed"
    head = values[:_ROWS_TO_EXAMINE]
    gallery_size = None if gallery_labels is None else len(read_label_column(gallery_labels, None))
    has_column_per_item = values.shape[1] == gallery_size
    repeats_rows = has_repeats(head)
    exceeds_gallery = has_column_per_item and head.max() >= values.shape[1]
    if not repeats_rows and not exceeds_gallery:
        return LIST_METRIC
    may_count_from_one = head.min() == 1 and head.max() == gallery_size and not repeats_rows
    if has_column_per_item and head.min() >= 0 and not may_count_from_one:
        return "precomputed"
    raise LcmdError(
        f"{origin}: its integers could be distances or lists of rows: "
        "give `metric='precomputed'`, or `metric='neighbours'` with rows that count from 0"
    )


def _find_positions(ids: pa.Array, keys: pa.Array, origin: str) -> np.ndarray:
    """Return the position of each id among `keys`, or −1."""
    return match_ids(ids, keys, origin).fill_null(-1).to_numpy()


# --- Judging by a ground truth


def _judge_by_truth(results: _Results, truth: GroundTruth) -> dict[str, _Judgements]:
    """Return the judgements under each protocol that has a relevant item."""
    # The truth has a query, an item and a grade for each pair that it judges.
    queries, items = map(pc.dictionary_encode, truth.in_terms_of(results.queries, results.items))
    item_codes = np.r_[_find_positions(results.items, items.dictionary, truth.origin), -1]
    if (item_codes < 0).all():
        example = items.dictionary[0].as_py()
        log.warning(
            f"{results.origin}: lists no item of the ground truth, whose ids are like {example!r}"
        )
    # Each pair gets one integer key. The stride leaves a key free for items with the code −1.
    stride = len(items.dictionary) + 1
    keys = queries.indices.to_numpy().astype(np.int64) * stride + items.indices.to_numpy()
    # Relevant items have positive grades, and ignored items have a negative grade.
    is_contradicted = (truth.grades > 0) & np.isin(keys, keys[truth.grades < 0])
    if is_contradicted.any():
        first = int(is_contradicted.argmax())
        raise LcmdError(
            f"{truth.origin}: {items[first].as_py()!r} is both relevant to "
            f"{queries[first].as_py()!r} and ignored"
        )

    def judge(is_relevant: np.ndarray) -> _Judgements:
        relevant = np.unique(keys[is_relevant])
        ignored = np.setdiff1d(keys[truth.grades != RelevanceGrade.IRRELEVANT], relevant)

        def mark_lists(positions: np.ndarray, lists: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            list_keys = positions[:, None].astype(np.int64) * stride + item_codes[lists]
            return find_sorted(relevant, list_keys) >= 0, find_sorted(ignored, list_keys) >= 0

        n_relevant = np.bincount(relevant // stride, minlength=len(queries.dictionary))
        return _Judgements(queries.dictionary, n_relevant, mark_lists)

    masks = {name: np.isin(truth.grades, grades) for name, grades in _PROTOCOL_GRADES.items()}
    return {name: judge(is_relevant) for name, is_relevant in masks.items() if is_relevant.any()}


# --- Judging by labels and cameras


def _split_pair(pair: Any, role: ColumnRole) -> tuple[Any, Any]:
    """Split the `labels` or `cameras` argument into the queries' part and the gallery's."""
    if not (isinstance(pair, tuple | list) and len(pair) == 2):
        raise LcmdError(f"{role.noun}s: give a pair, the queries' and the gallery's")
    return pair[0], pair[1]


def _read_query_column(values: Any, results: _Results, role: ColumnRole) -> Column:
    """Read the queries' labels or cameras, keyed by id. The results may lack some ids."""
    column = read_label_column(values, results.queries, role)
    if column.keys is not None and not column.index_keys:
        return deduplicate_keys(column, role)
    # If the queries' ids are row numbers, they index the values. Otherwise the values are taken to
    # be in the order of the results.
    row_numbers = row_number_ids(len(results.queries))
    are_row_numbers = pc.is_in(results.queries, row_numbers).false_count == 0
    ids = row_numbers if are_row_numbers else results.queries
    return replace(align_column_to_ids(column, ids, role), keys=ids)


def _key_gallery_column(column: Column, results: _Results, role: ColumnRole) -> Column:
    """Key the gallery's labels or cameras by id. Values without ids are keyed by row number."""
    if column.keys is not None and not (column.index_keys and results.items_are_rows):
        return deduplicate_keys(column, role)
    is_matrix = results.metric != LIST_METRIC
    row_numbers = row_number_ids(len(results.items) if is_matrix else len(column))
    padding = pa.array(["", "-1"], ARROW_TEXT)
    is_known = pc.is_in(results.items, pa.concat_arrays([row_numbers, padding]))
    first_unknown = first_true(pc.invert(is_known))
    if first_unknown is not None:
        raise LcmdError(
            f"the gallery's {role.noun}s are for the rows 0 to {len(column) - 1:,}, and the "
            f"results list {results.items[first_unknown].as_py()!r}: give one for each row, or "
            "give them as a mapping from the ids"
        )
    return replace(align_column_to_ids(column, row_numbers, role), keys=row_numbers)


def _align_cameras(labels: Column, cameras: Column) -> pa.Array:
    """Return the camera of each id in `labels`. Only junk (−1) or unlabelled ids may lack one."""
    assert labels.keys is not None
    aligned = align_column_to_ids(replace(cameras, index_keys=False), labels.keys, CAMERA_ROLE)
    lacks_camera = pc.and_(aligned.values.is_null(), pc.not_equal(labels.values, JUNK_LABEL))
    first = first_true(lacks_camera)
    if first is not None:
        raise LcmdError(f"cameras: {labels.keys[first].as_py()!r} has a label and no camera")
    return aligned.values


def _encode_together(query_values: pa.Array, gallery_values: pa.Array) -> list[np.ndarray]:
    """Encode two arrays as integers, with the same code for the same value, and −1 for null."""
    encoded = pa.concat_arrays([query_values, gallery_values]).dictionary_encode()
    codes = encoded.indices.fill_null(-1).to_numpy().astype(np.int64)
    return np.split(codes, [len(query_values)])


def _read_camera_codes(
    cameras: Any, results: _Results, queries: Column, gallery: Column
) -> list[np.ndarray]:
    """Return a camera code for each entry in the queries' labels, and each in the gallery's."""
    query_values, gallery_values = _split_pair(cameras, CAMERA_ROLE)
    gallery_cameras = read_label_column(gallery_values, results.items, CAMERA_ROLE)
    gallery_cameras = _key_gallery_column(gallery_cameras, results, CAMERA_ROLE)
    query_cameras = _read_query_column(query_values, results, CAMERA_ROLE)
    return _encode_together(
        _align_cameras(queries, query_cameras), _align_cameras(gallery, gallery_cameras)
    )


def _judge_by_labels(
    results: _Results, query_labels: Any, gallery_labels: Any, cameras: Any
) -> _Judgements:
    """Judge the items with a query's label to be relevant.

    Items labelled −1 are *junk*, and are never relevant. With `cameras`, junk is ignored, and so
    are the items that have both the query's label and its camera.
    """
    gallery = read_label_column(gallery_labels, results.items, all_ids=False)
    queries = _read_query_column(query_labels, results, LABEL_ROLE)
    gallery = _key_gallery_column(gallery, results, LABEL_ROLE)
    assert queries.keys is not None and gallery.keys is not None
    gallery_positions = np.r_[_find_positions(results.items, gallery.keys, gallery.origin), -1]
    if len(results.items) and (gallery_positions < 0).all():
        raise LcmdError(
            f"the gallery's labels are for ids like {gallery.keys[0].as_py()!r}, and the results "
            f"list {results.items[0].as_py()!r}"
        )

    query_classes, gallery_classes = _encode_together(queries.values, gallery.values)
    is_junk = pc.equal(gallery.values, JUNK_LABEL).fill_null(False).to_numpy(zero_copy_only=False)
    gallery_classes[is_junk] = -1
    n_relevant = np.where(query_classes < 0, 0, count_occurrences(query_classes, gallery_classes))
    if not n_relevant.any():
        raise LcmdError("no query has a relevant item: none of their labels is in the gallery")

    query_views = np.full(len(queries), _NO_QUERY_VIEW)
    gallery_views = np.full(len(gallery), _NO_ITEM_VIEW)
    if cameras is not None:
        query_cameras, gallery_cameras = _read_camera_codes(cameras, results, queries, gallery)
        stride = len(queries) + len(gallery)  # There cannot be more cameras than this.
        query_views = np.where(n_relevant > 0, query_classes * stride + query_cameras, query_views)
        gallery_views = np.where(
            gallery_classes >= 0, gallery_classes * stride + gallery_cameras, gallery_views
        )
        n_relevant -= count_occurrences(query_views, gallery_views)
        if not n_relevant.any():
            raise LcmdError("no query has a relevant item: every match is from its own camera")

    # Reindex the gallery's arrays by position in `results.items`, which is what the lists hold.
    item_classes = np.r_[gallery_classes, -1][gallery_positions]
    item_views = np.r_[gallery_views, _NO_ITEM_VIEW][gallery_positions]
    is_ignored_junk = np.r_[is_junk, False][gallery_positions] & (cameras is not None)

    def mark_lists(positions: np.ndarray, lists: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        same_class = item_classes[lists] == query_classes[positions, None]
        same_view = item_views[lists] == query_views[positions, None]
        return same_class, same_view | is_ignored_junk[lists]

    return _Judgements(queries.keys, n_relevant, mark_lists)


# --- Scoring


def _check_coverage(
    results: _Results, judgements: _Judgements, n_answered: int, unanswered: np.ndarray
) -> None:
    """Warn of judged queries that have no results, and of lists that are too short.

    `unanswered` holds positions in `judgements.queries`. If no query is answered, raise an error.
    """
    if len(unanswered):
        example = judgements.queries[unanswered[0]].as_py()
        if not n_answered:
            raise LcmdError(
                f"{results.origin}: has no query of the ground truth: it has "
                f"{results.queries[:1].to_pylist()}, and the ground truth {example!r}"
            )
        log.warning(
            f"{results.origin}: lacks {len(unanswered):,} queries, such as {example!r}; "
            "they score 0"
        )
    top = results.values.shape[1]
    n_too_short = int((judgements.n_relevant > top).sum())
    if n_too_short:
        log.warning(
            f"{results.origin}: its lists of {top:,} are too short for the relevant items of "
            f"{n_too_short:,} queries, which lowers mAP: query with a larger `top`"
        )


def _score_results(
    results: _Results, judgements: _Judgements, recall_name: str, check: bool = True
) -> dict[str, Any]:
    """Average the figures over the queries that have relevant items, and return the scores.

    `recall_name` is "Recall" or "CMC". With `check`, warn of gaps in the results.
    """
    result_rows = _find_positions(judgements.queries, results.queries, results.origin)
    has_relevant = judgements.n_relevant > 0
    answered = np.flatnonzero(has_relevant & (result_rows >= 0))
    unanswered = np.flatnonzero(has_relevant & (result_rows < 0))
    if check:
        _check_coverage(results, judgements, len(answered), unanswered)
    # Sum in the order of the results, so that rounding does not depend on the order of the truth.
    answered = answered[np.argsort(result_rows[answered])]
    n_queries = len(answered) + len(unanswered)
    batch_size = _ENTRIES_PER_BATCH // (results.values.shape[1] + 1) + 1
    means: dict[str, float] = {}
    for batch in split_batches(answered, batch_size):
        lists = results.ranked_lists(result_rows[batch]).clip(min=-1)
        hits, ignored = judgements.mark_lists(batch, lists)
        # Padding is ignored too, and so is an item that the list has already named.
        ignored |= (lists < 0) | ~mark_first_occurrences(lists + 1)
        figures = score_query_lists(hits, ignored, judgements.n_relevant[batch], recall_name)
        for name, values in figures.items():
            means[name] = means.get(name, 0) + float(values.sum()) / n_queries
    return {
        "queries": n_queries,
        "unanswered": len(unanswered),
        "left_out": len(results.queries) - len(answered),
        "figures": means,
    }
