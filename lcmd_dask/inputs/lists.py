"""Neighbour lists that another search engine made, put in one form."""

import logging
from dataclasses import dataclass, field, replace

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.inputs.sources import ArraySource, Source
from lcmd_dask.kernels.selection import sorted_by
from lcmd_dask.measures.measure import LIST_METRIC

log = logging.getLogger(__name__)

ABSENT = -1
# Engines pad with the largest float.
LARGEST_VALUE = 1e30
_ROUNDING = 1e-4
_CELLS_AT_ONCE = 1 << 21
_ROWS_TO_RECOGNISE = 64
_SHORTEST_CUT = 128


def rank_distances(ranks: np.ndarray) -> np.ndarray:
    """For lists that come without distances: those of points spread evenly in four dimensions."""
    return ranks**0.25


@dataclass(frozen=True)
class ListSource(Source):
    """Row i is k neighbours' rows, nearest first, and then their k distances.

    A list has no repeats and not its own item. A short one ends in `ABSENT`, at its last
    distance. A distance is `zero` + `sign` × the engine's value, and `first` is its first row.
    """

    items: Source
    values: Source | None
    names: np.ndarray | None = field(repr=False)
    first: int = 0
    sign: int = 1
    zero: float = 0
    largest: float = 1

    @property
    def metric(self) -> str:
        return LIST_METRIC

    @property
    def in_memory(self) -> bool:
        # A Dask array cannot be computed from within a task.
        parts = [self.items, self.values]
        return any(part and (part.in_memory or getattr(part, "lazy", False)) for part in parts)

    def ids(self) -> np.ndarray | None:
        return self.names

    def read(self, rows: range) -> np.ndarray:
        items, values, valid = self.entries(rows)
        valid &= items != np.asarray(rows)[:, None]
        distances = np.where(valid, np.maximum(self.zero + self.sign * values, 0), np.inf)
        items, distances = sorted_by(np.where(valid, items, ABSENT), distances)
        by_item = np.argsort(items, axis=1, kind="stable")
        repeated = np.zeros(items.shape, bool)
        again = np.diff(np.take_along_axis(items, by_item, axis=1), axis=1) == 0
        np.put_along_axis(repeated, by_item[:, 1:], again, axis=1)
        items[repeated], distances[repeated] = ABSENT, np.inf
        items, distances = (part[:, : self.shape[1] // 2] for part in sorted_by(items, distances))
        if self.values is None:
            distances[:] = rank_distances(np.arange(1, items.shape[1] + 1))
        last = distances.max(axis=1, where=items != ABSENT, initial=-1, keepdims=True)
        return np.hstack([items, np.where(items == ABSENT, np.abs(last), distances)])

    def entries(self, rows: range) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The engine's rows and values, and which of them are not padding."""
        items = self.items.read(rows).astype(np.float64) - self.first
        values = np.zeros(items.shape) if self.values is None else self.values.read(rows)
        values = values.astype(np.float64)
        valid = (items >= 0) & (items < self.shape[0]) & (np.abs(values) < LARGEST_VALUE)
        return items, np.where(valid, values, 0), valid


@dataclass(frozen=True)
class ListMatrix(Source):
    """Lists as a distance matrix, in which all that is not listed is as far as the farthest."""

    lists: ListSource

    @property
    def metric(self) -> str:
        return "precomputed"

    @property
    def in_memory(self) -> bool:
        return self.lists.in_memory

    def ids(self) -> np.ndarray | None:
        return self.lists.names

    def read(self, rows: range) -> np.ndarray:
        items, distances = np.hsplit(self.lists.read(rows), 2)
        # The spare last column takes what is `ABSENT`.
        matrix = np.full((len(rows), self.shape[1] + 1), self.lists.largest, np.float32)
        np.put_along_axis(matrix, items.astype(np.int64), distances, axis=1)
        matrix[np.arange(len(rows)), rows] = 0
        return matrix[:, :-1]


def _head(source: Source) -> np.ndarray:
    return source.read(range(min(source.shape[0], _ROWS_TO_RECOGNISE))).astype(np.float64)


def _is_whole(values: np.ndarray) -> bool:
    return bool((np.nan_to_num(values) == np.rint(np.nan_to_num(values))).all())


def lead_with_themselves(head: np.ndarray) -> bool:
    """Whether the first rows of an array can only be lists, each with its own item first."""
    if min(head.shape) < 3 or not _is_whole(head) or head.min() < ABSENT:
        return False
    own = max((head[:, 0] == np.arange(len(head)) + first).mean() for first in (0, 1))
    ordered = np.sort(head, axis=1)
    return own >= 0.8 and not ((np.diff(ordered, axis=1) == 0) & (ordered[:, 1:] >= 0)).any()


def looks_like_lists(source: Source) -> bool:
    if getattr(source, "lazy", False) or not source.shape[0] or source.shape[1] > source.shape[0]:
        return False
    head = _head(source)
    return lead_with_themselves(head) and head.max() <= source.shape[0]


def items_and_values(a: Source, b: Source) -> tuple[Source, Source] | None:
    """Two arrays as (ids, distances), if that is what they are, in either order."""

    def likeness_to_ids(source: Source) -> tuple[bool, bool]:
        head = _head(source)
        steps = np.diff(head.clip(-LARGEST_VALUE, LARGEST_VALUE), axis=1)
        whole = _is_whole(head)
        return whole, whole and bool((steps < 0).any() and (steps > 0).any())

    first, second = likeness_to_ids(a), likeness_to_ids(b)
    if a.shape != b.shape or first == second:
        return None
    return (a, b) if first > second else (b, a)


def _first_row(items: Source, block: int) -> int:
    """1 if the rows are numbered as in MATLAB and R, and else 0."""
    count, has_last, has_zero = items.shape[0], False, False
    for values in items.blocks(range(count), block):
        if values.dtype.kind == "f" and not _is_whole(values):
            raise LcmdError(
                f"{items.origin}: holds fractions, and neighbour lists are of row numbers"
            )
        has_last |= bool((values == count).any())
        has_zero |= bool((values == 0).any())
    if has_last and not has_zero:
        log.info(f"{items.origin}: its rows are numbered from 1")
        return 1
    return 0


def _zero_of_similarities(highest: float) -> float:
    """The similarity of an item to itself: 0 for negated distances and 1 for cosines."""
    return next((best for best in (0, 1) if highest <= best + _ROUNDING), 1.05 * highest)


def open_lists(
    items: Source, values: Source | None = None, *, similarities: bool = False
) -> ListSource:
    """Values that fall along the lists are similarities; in no order, `similarities` decides."""
    (count, width), origin = items.shape, items.origin
    if count < 2:
        raise LcmdError(f"{origin}: a ranking needs at least 2 items, not {count}")
    block = _CELLS_AT_ONCE // width + 1
    shape = (count, 2 * min(width, count - 1))
    names = None if (ids := items.ids()) is None else np.fromiter(ids, object)
    lists = ListSource(
        origin, shape, items, values, names, _first_row(items, block), reading=items.reading
    )
    lowest, highest, rises, falls, known, unknown = np.inf, -np.inf, 0, 0, 0, 0
    for start in range(0, count, block):
        listed, found, valid = lists.entries(range(count)[start : start + block])
        steps = np.diff(found, axis=1)[valid[:, 1:] & valid[:, :-1]]
        rises, falls = rises + int((steps > 0).sum()), falls + int((steps < 0).sum())
        lowest = found.min(where=valid, initial=lowest)
        highest = found.max(where=valid, initial=highest)
        known += int(valid.sum())
        unknown += int(((listed > count) & (listed < 2**31 - 2)).sum())
    if known <= unknown:
        raise LcmdError(
            f"{origin}: most of its neighbours are not among its {count:,} items: it needs a "
            "list for every item, made by searching the collection for its own items"
        )
    if unknown:
        log.warning(f"{origin}: {unknown:,} neighbours have no list of their own, and are ignored")
    if values is None:
        return replace(lists, largest=float(rank_distances(np.array(width + 1))))
    if falls > 9 * rises or (similarities and rises <= 9 * falls):
        zero = _zero_of_similarities(highest)
        log.info(f"{origin}: its values are similarities, read as distances of {zero:.3g} − value")
        return replace(lists, sign=-1, zero=zero, largest=zero - lowest)
    # Negative distances are negated similarities, as pgvector gives inner products.
    zero = _zero_of_similarities(-lowest) if -lowest > _ROUNDING * abs(highest) else 0
    return replace(lists, zero=zero, largest=zero + highest)


def lists_of_pairs(
    origin: str,
    count: int,
    pairs: tuple[np.ndarray, np.ndarray, np.ndarray | None],
    names: np.ndarray | None,
    *,
    similarities: bool,
) -> ListSource:
    """Lists from (queries, items, values), sorted by query and best first within each."""
    queries, items, values = pairs
    lengths = np.bincount(queries, minlength=count)
    # One item that is near everything must not make all the lists long.
    width = int(min(lengths.max(initial=1), max(_SHORTEST_CUT, 2 * np.median(lengths))))
    places = np.arange(len(queries)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    kept = places < width

    def table(entries: np.ndarray, dtype: type) -> ArraySource:
        array: np.ndarray = np.full((count, width), ABSENT, dtype)
        array[queries[kept], places[kept]] = entries[kept]
        return ArraySource(origin, array.shape, array, names)

    found = None if values is None else table(values, np.float64)
    return open_lists(table(items, np.int32), found, similarities=similarities)


def lists_of_sparse(source: ArraySource, *, similarities: bool) -> ListSource:
    """A sparse matrix lists the pairs that are near: what it leaves out is far, not at 0."""
    count, width = source.shape
    if count != width:
        raise LcmdError(f"{source.origin}: is {count} × {width}, and a matrix of pairs is square")
    pairs = source.array.tocoo()
    rows, columns, values = pairs.row, pairs.col, pairs.data.astype(np.float64)
    for place in np.flatnonzero(np.isnan(values))[:1]:
        raise LcmdError(f"{source.origin}: row {rows[place]} has a NaN")
    if (rows <= columns).all() or (rows >= columns).all():
        rows, columns, values = np.r_[rows, columns], np.r_[columns, rows], np.r_[values, values]
    off_diagonal = values[rows != columns]
    if len(off_diagonal) and np.ptp(off_diagonal) == 0:
        raise LcmdError(
            f"{source.origin}: all its entries are {off_diagonal[0]:g}, so they rank nothing: "
            "save the distances, not the connections"
        )
    order = np.lexsort([-values if similarities else values, rows])
    found = (rows[order], columns[order], values[order])
    return lists_of_pairs(source.origin, count, found, source.names, similarities=similarities)
