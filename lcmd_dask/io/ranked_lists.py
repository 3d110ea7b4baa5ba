"""Bring the neighbour lists that another search engine has made into one form.

Engines differ in whether they number rows from 0 or 1, list an item as its own neighbour, give
distances or similarities or no values, and in how they pad a short list. `open_lists` infers these
conventions from the data. It returns a `ListSource`, which converts each block of lists as it is
read, so that an index can be built without vectors.
"""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.io.column_mapping import ReadOptions
from lcmd_dask.io.sources import ArraySource, Source
from lcmd_dask.kernels.topk import sort_by_distance
from lcmd_dask.measures.measure import LIST_METRIC
from lcmd_dask.ranges import split_range

log = logging.getLogger(__name__)

# The row number that pads a short list.
ABSENT_NEIGHBOUR = -1
# Engines pad their lists with the largest float, which is above this.
MAX_LIST_VALUE = 1e30
# How far rounding errors may carry a value past its bound, as a cosine past 1.
_ROUNDING = 1e-4

_CELLS_PER_BLOCK = 1 << 21
# The first rows, from which the kind of array is judged.
_HEAD_ROWS = 64
# Lists of unequal lengths are cut at twice the median length, but never shorter than this.
_MIN_CUT_LENGTH = 128


def distances_from_ranks(ranks: np.ndarray) -> np.ndarray:
    """Return stand-ins for unknown distances, as if the items were spread evenly in 4-D space."""
    return ranks**0.25


@dataclass(frozen=True)
class ListSource(Source):
    """Another engine's neighbour lists, as rows of 2k numbers.

    Row i has the row numbers of item i's k neighbours, nearest first, and then their k distances.
    A list has no repeats, and does not contain its own item. A short one is padded with
    `ABSENT_NEIGHBOUR` and with copies of its last distance, or of 1 if it is empty.

    Attributes
    ----------
    items, values
        The engine's row numbers, and its distances or similarities if it gave any.
    first_row
        The engine's number for the first row: 0 or 1.
    sign, zero
        A distance is `zero + sign * value`.
    largest
        The largest distance in any list.
    """

    items: Source
    values: Source | None
    first_row: int = 0
    sign: int = 1
    zero: float = 0
    largest: float = 1

    @property
    def metric(self) -> str:
        return LIST_METRIC

    @property
    def in_memory(self) -> bool:
        # A Dask array cannot be computed from within a task, so it too is read in this process.
        return any(part and (part.in_memory or part.lazy) for part in (self.items, self.values))

    def record(self) -> dict[str, Any]:
        """Return what a store keeps about the lists."""
        return {"distances": self.values is not None, "first_row": self.first_row}

    def entries(self, rows: range) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the neighbours' rows (counted from 0), their values, and a mask of valid ones."""
        items = self.items.read(rows).astype(np.float64) - self.first_row
        values = np.zeros(items.shape) if self.values is None else self.values.read(rows)
        values = values.astype(np.float64)
        valid = (items >= 0) & (items < self.shape[0]) & (np.abs(values) < MAX_LIST_VALUE)
        return items, np.where(valid, values, 0), valid

    def read(self, rows: range) -> np.ndarray:
        items, values, valid = self.entries(rows)
        valid &= items != np.asarray(rows)[:, None]
        distances = np.where(valid, np.maximum(self.zero + self.sign * values, 0), np.inf)
        items, distances = sort_by_distance(np.where(valid, items, ABSENT_NEIGHBOUR), distances)
        by_item = np.argsort(items, axis=1, kind="stable")
        same_as_previous = np.diff(np.take_along_axis(items, by_item, axis=1), axis=1) == 0
        repeated = np.zeros(items.shape, bool)
        np.put_along_axis(repeated, by_item[:, 1:], same_as_previous, axis=1)
        items[repeated], distances[repeated] = ABSENT_NEIGHBOUR, np.inf
        items, distances = (
            part[:, : self.shape[1] // 2] for part in sort_by_distance(items, distances)
        )
        if self.values is None:
            distances[:] = distances_from_ranks(np.arange(1, items.shape[1] + 1))
        last = distances.max(axis=1, where=items != ABSENT_NEIGHBOUR, initial=-1, keepdims=True)
        return np.hstack([items, np.where(items == ABSENT_NEIGHBOUR, np.abs(last), distances)])


@dataclass(frozen=True)
class ListMatrix(Source):
    """Neighbour lists as a distance matrix. A pair that is not listed gets the largest distance."""

    lists: ListSource

    @classmethod
    def from_lists(cls, lists: ListSource) -> "ListMatrix":
        """Present the lists as a square matrix, with the same ids."""
        shape = (lists.shape[0],) * 2
        return cls(lists.origin, shape, lists, table=lists.table, id_position=lists.id_position)

    @property
    def metric(self) -> str:
        return "precomputed"

    @property
    def in_memory(self) -> bool:
        return self.lists.in_memory

    def read(self, rows: range) -> np.ndarray:
        items, distances = np.hsplit(self.lists.read(rows), 2)
        # Padding has the index −1, so it is written to a spare last column, which is then dropped.
        matrix = np.full((len(rows), self.shape[1] + 1), self.lists.largest, np.float32)
        np.put_along_axis(matrix, items.astype(np.int64), distances, axis=1)
        matrix[np.arange(len(rows)), rows] = 0
        return matrix[:, :-1]


def is_integer_valued(values: np.ndarray) -> bool:
    """Return whether every value is a whole number. NaN counts as one."""
    values = np.nan_to_num(values)
    return bool((values == np.rint(values)).all())


def has_repeats(lists: np.ndarray) -> bool:
    """Return whether any row names an item twice. Negative numbers are padding."""
    ordered = np.sort(lists, axis=1)
    return bool(((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)).any())


def _first_row_from_self_matches(head: np.ndarray) -> int | None:
    """Return the number of the first row, 0 or 1, if most lists begin with their own item."""
    offsets = (head[:, 0] - np.arange(len(head))).tolist()
    return next((first for first in (0, 1) if offsets.count(first) >= 0.8 * len(offsets)), None)


def has_self_first(head: np.ndarray) -> bool:
    """Return whether an array's first rows can only be lists that begin with their own items."""
    if min(head.shape) < 3 or not is_integer_valued(head) or head.min() < ABSENT_NEIGHBOUR:
        return False
    return _first_row_from_self_matches(head) is not None and not has_repeats(head)


def looks_like_lists(source: Source) -> bool:
    """Return whether an array's first rows show it to be neighbour lists, and not vectors."""
    count, width = source.shape
    if source.lazy or not count or width > count:
        return False
    head = source.head(_HEAD_ROWS)
    return has_self_first(head) and head.max() <= count


def identify_items_and_values(a: Source, b: Source) -> tuple[Source, Source] | None:
    """Return two arrays as (row numbers, distances), or None if they are not such a pair."""

    def likeness_to_rows(source: Source) -> tuple[bool, bool]:
        """Return a score that is higher for whole numbers, and highest for unordered ones."""
        head = source.head(_HEAD_ROWS)
        steps = np.diff(head.clip(-MAX_LIST_VALUE, MAX_LIST_VALUE), axis=1)
        # Hamming distances are whole too. Unlike row numbers, they only rise, padding aside.
        steps = steps[head[:, 1:] != ABSENT_NEIGHBOUR]
        is_whole = is_integer_valued(head)
        is_unordered = bool((steps < 0).any() and (steps > 0).any())
        return is_whole, is_whole and is_unordered

    first, second = likeness_to_rows(a), likeness_to_rows(b)
    if a.shape != b.shape or first == second:
        return None
    return (a, b) if first > second else (b, a)


def _find_first_row(items: Source, block: int, options: ReadOptions) -> int | None:
    """Return 0 or 1 for the number of the first row (1 in MATLAB and R), or None if unsure.

    With n items, a 0 shows that the lists count from 0, and an n shows that they count from 1.
    Either number may also be padding, so it is weaker evidence at the end of a list.
    """
    count = items.shape[0]
    seen_anywhere, seen_inside = set(), set()
    for values in items.blocks(range(count), block):
        if values.dtype.kind == "f" and not is_integer_valued(values):
            raise LcmdError(
                f"{items.origin}: holds fractions, and neighbour lists are of row numbers"
            )
        for first, number in enumerate((0, count)):
            is_number = values == number
            if is_number.any():
                seen_anywhere.add(first)
            if (is_number[:, :-1] & ~is_number[:, 1:]).any():
                seen_inside.add(first)
    from_range = [firsts.pop() for firsts in (seen_inside, seen_anywhere) if len(firsts) == 1]
    from_self = _first_row_from_self_matches(items.head(_HEAD_ROWS))
    if None not in (from_self, options.first_row) and from_self != options.first_row:
        raise LcmdError(
            f"{items.origin}: its lists begin with their own rows, counted from {from_self}: "
            f"leave out `first_row={options.first_row}`"
        )
    evidence = options.first_row, from_self, *from_range, options.default_first_row
    return next((first_row for first_row in evidence if first_row is not None), None)


def _self_similarity(lowest: float, highest: float) -> float:
    """Estimate an item's similarity to itself, from the range of the similarities in all lists.

    It is 0 for negated distances, which are positive only by rounding, and 1 for cosines. For
    similarities on a larger or a much smaller scale, it is a little above the highest.
    """
    if highest <= 0 or highest <= min(_ROUNDING, -lowest):
        return 0
    if _ROUNDING < highest <= 1 + _ROUNDING:
        return 1
    return 1.05 * highest


def open_lists(
    items: Source, values: Source | None, options: ReadOptions, similarities: bool = False
) -> ListSource:
    """Check lists of row numbers, and find how their values become distances.

    Values that rise along the lists are distances. Values that fall are similarities, and are
    subtracted from `_self_similarity`. If they are in no clear order, the `similarities` argument
    decides. Without values, `distances_from_ranks` stands in.
    """
    count, width = items.shape
    origin = items.origin
    if count < 2:
        raise LcmdError(f"{origin}: a ranking needs at least 2 items, not {count}")
    block = _CELLS_PER_BLOCK // width + 1
    first_row = _find_first_row(items, block, options)
    if first_row:
        log.info(f"{origin}: its rows are numbered from 1")
    shape = count, 2 * min(width, count - 1)
    ids = items.ids()
    lists = ListSource(origin, shape, items, values, first_row or 0, mapping=items.mapping)
    lists = lists if ids is None else lists.with_ids(list(ids))
    lowest, highest = np.inf, -np.inf
    rises = falls = known = unknown = 0
    for rows in split_range(count, block):
        block_items, block_values, valid = lists.entries(rows)
        steps = np.diff(block_values, axis=1)[valid[:, 1:] & valid[:, :-1]]
        rises += int((steps > 0).sum())
        falls += int((steps < 0).sum())
        lowest = block_values.min(where=valid, initial=lowest)
        highest = block_values.max(where=valid, initial=highest)
        known += int(valid.sum())
        # Count neighbours beyond the last item, but not padding: n (SciPy) or the largest integer.
        unknown += int(((block_items > count) & (block_items < 2**31 - 2)).sum())
    if known <= unknown:
        raise LcmdError(
            f"{origin}: most of its neighbours are not among its {count:,} items: it needs a "
            "list for every item, made by searching the collection for its own items"
        )
    if first_row is None:
        raise LcmdError(
            f"{origin}: its lists do not show whether they count the rows from 0 or from 1: "
            "index them with `first_row=0` or `first_row=1`"
        )
    if unknown:
        log.warning(f"{origin}: {unknown:,} neighbours have no list of their own, and are ignored")
    if values is None:
        return replace(lists, largest=float(distances_from_ranks(np.array(width + 1))))
    if falls > 9 * rises or (similarities and rises <= 9 * falls):
        zero = _self_similarity(lowest, highest)
        log.info(f"{origin}: its values are similarities, read as distances of {zero:.3g} − value")
        return replace(lists, sign=-1, zero=zero, largest=zero - lowest)
    # Negative distances, such as pgvector's negated inner products, are shifted to 0 or above.
    zero = _self_similarity(-highest, -lowest) if -lowest > _ROUNDING * abs(highest) else 0
    return replace(lists, zero=zero, largest=zero + highest)


def lists_from_pairs(
    origin: str,
    count: int,
    pairs: tuple[np.ndarray, np.ndarray, np.ndarray | None],
    similarities: bool = False,
) -> ListSource:
    """Make lists from (queries, items, values), which are sorted by query and then best first."""
    queries, items, values = pairs
    lengths = np.bincount(queries, minlength=count)
    # One item that is near everything must not make all the lists long.
    width = int(min(lengths.max(initial=1), max(_MIN_CUT_LENGTH, 2 * np.median(lengths))))
    ranks = np.arange(len(queries)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    within_width = ranks < width

    def padded(entries: np.ndarray, dtype: type) -> Source:
        array: np.ndarray = np.full((count, width), ABSENT_NEIGHBOUR, dtype)
        array[queries[within_width], ranks[within_width]] = entries[within_width]
        return ArraySource(origin, array.shape, array)

    value_source = None if values is None else padded(values, np.float64)
    return open_lists(padded(items, np.int32), value_source, ReadOptions(first_row=0), similarities)


def lists_from_sparse(source: ArraySource, similarities: bool) -> ListSource:
    """Make lists from a sparse matrix of the pairs that are near.

    An entry that is left out means far, and not a distance of 0. A triangular matrix is mirrored.
    """
    count, width = source.shape
    if count != width:
        raise LcmdError(f"{source.origin}: is {count} × {width}, and a matrix of pairs is square")
    pairs = source.array.tocoo()
    rows, columns, values = pairs.row, pairs.col, pairs.data.astype(np.float64)
    if np.isnan(values).any():
        raise LcmdError(f"{source.origin}: row {rows[np.isnan(values).argmax()]} has a NaN")
    if (rows <= columns).all() or (rows >= columns).all():
        rows, columns, values = np.r_[rows, columns], np.r_[columns, rows], np.r_[values, values]
    off_diagonal = values[rows != columns]
    if len(off_diagonal) and np.ptp(off_diagonal) == 0:
        raise LcmdError(
            f"{source.origin}: all its entries are {off_diagonal[0]:g}, so they rank nothing: "
            "save the distances, not the connections"
        )
    order = np.lexsort([-values if similarities else values, rows])
    entries = rows[order], columns[order], values[order]
    lists = lists_from_pairs(source.origin, count, entries, similarities)
    return replace(lists, table=source.table, id_position=source.id_position)
