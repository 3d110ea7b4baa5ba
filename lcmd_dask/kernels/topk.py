"""The k best of many, for each shape of data: rows, a panel's columns, and a stream.

A non-negative float32 orders as its bits do, so a value and a tie-breaking number pack into
one 64-bit key. Keys are distinct, which makes every selection deterministic.
"""

import numpy as np

from lcmd_dask.kernels.jit import kernel
from lcmd_dask.kernels.simd import (
    LANES,
    count_trailing_zeros,
    simd_broadcast,
    simd_less_equal,
    simd_load,
)

MAX_SORT_KEY = np.uint64(2**64 - 1)
_SHIFT = np.uint64(32)
_LOW = np.uint64(2**32 - 1)
_MAGNITUDE = np.uint32(2**31 - 1)
_ONE = np.uint64(1)
_INFINITY = np.uint64(np.float32(np.inf).view(np.uint32))


@kernel
def ascending_key(bits: np.uint32, number: int) -> np.uint64:
    return (np.uint64(bits & _MAGNITUDE) << _SHIFT) | np.uint64(number)


@kernel
def descending_key(bits: np.uint32, number: int) -> np.uint64:
    """Larger values get smaller keys."""
    return ascending_key(np.uint32(bits ^ _MAGNITUDE), number)


@kernel
def key_index(key: np.uint64) -> int:
    return int(np.int64(key & _LOW))


@kernel
def unpack_keys(keys: np.ndarray, k: int, falling: bool) -> tuple[np.ndarray, np.ndarray]:
    """The numbers and the values in the first k keys of each row."""
    numbers = np.empty((len(keys), k), np.int32)
    bits, flip = np.empty(numbers.shape, np.uint32), _MAGNITUDE * np.uint32(falling)
    for i in range(len(keys)):
        for j in range(k):
            numbers[i, j], bits[i, j] = key_index(keys[i, j]), (keys[i, j] >> _SHIFT) ^ flip
    return numbers, bits.view(np.float32)


@kernel
def pack_keys(values: np.ndarray, falling: bool) -> np.ndarray:
    bits, flip = values.view(np.uint32), _MAGNITUDE * np.uint32(falling)
    keys = np.empty(values.shape, np.uint64)
    for i in range(len(keys)):
        for j in range(values.shape[1]):
            keys[i, j] = ascending_key(np.uint32(bits[i, j] ^ flip), j)
    return keys


@kernel
def sort_and_unpack_keys(keys: np.ndarray, k: int, falling: bool) -> tuple[np.ndarray, np.ndarray]:
    """`unpack` for one row of a few hundred keys, which are sorted by counting the smaller ones."""
    signed, ordered = keys.view(np.int64), np.empty((1, len(keys)), np.uint64)
    for i in range(len(keys)):
        key, place = signed[i], 0
        for j in range(len(signed)):
            place += signed[j] < key
        ordered[0, place] = keys[i]
    return unpack_keys(ordered, k, falling)


def _in_order(values: np.ndarray, k: int, falling: bool) -> tuple[np.ndarray, np.ndarray]:
    # NumPy sorts with vector instructions, and numba does not.
    (keys := pack_keys(np.ascontiguousarray(values, np.float32), falling)).sort(axis=1)
    return unpack_keys(keys, min(k, keys.shape[1]), falling)


def top_k_descending(values: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The columns and values of each row's k largest entries. Of equal ones, the first leads."""
    return _in_order(values, k, falling=True)


def sort_ascending(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The same for all entries, from the smallest."""
    return _in_order(values, values.shape[1], falling=False)


@kernel
def partition_smallest(keys: np.ndarray, count: int, k: int) -> None:
    """Move the k smallest of keys[:count] to the front, the largest of them last."""
    low, high, target = np.uint64(0), np.uint64(count - 1), np.uint64(k - 1)
    while low < high:
        middle = (low + high) >> _ONE
        a, b, c = keys[low], keys[middle], keys[high]
        pivot = max(min(a, b), min(max(a, b), c))
        keys[low if pivot == a else middle if pivot == b else high] = c
        # No branch depends on the data: mispredictions would cost more than the moves.
        split = low
        for i in range(low, high):
            key = keys[i]
            keys[i] = keys[split]
            keys[split] = key
            split += np.uint64(key < pivot)
        keys[high] = keys[split]
        keys[split] = pivot
        if split == target:
            return
        if split < target:
            low = split + _ONE
        else:
            high = split - _ONE


@kernel
def _offer(
    keys: np.ndarray,
    counts: np.ndarray,
    bounds: np.ndarray,
    k: int,
    own_rows: np.ndarray,
    queries: np.ndarray,
    rows: np.ndarray,
    distances: np.ndarray,
) -> None:
    bits, tail = distances.view(np.uint32), np.zeros(LANES, np.float32)
    for i in range(len(queries)):
        query = queries[i]
        held, count, bound, own = keys[query], counts[query], bounds[query], own_rows[query]
        for start in range(0, len(rows), LANES):
            farthest = np.uint32(min(bound >> _SHIFT, _INFINITY))
            limit, at = simd_broadcast(farthest.view(np.float32)), i * len(rows) + start
            if at + LANES <= distances.size:
                mask = simd_less_equal(simd_load(distances, at), limit)
            else:
                tail[: len(rows) - start] = distances[i, start:]
                mask = simd_less_equal(simd_load(tail, 0), limit)
            mask &= ~np.uint64(0) >> np.uint64(max(start + LANES - len(rows), 0))
            while mask:
                j, mask = np.uint64(start) + count_trailing_zeros(mask), mask & (mask - _ONE)
                key = ascending_key(bits[i, j], rows[j])
                if key < bound and rows[j] != own:
                    held[count] = key
                    count += 1
            if count + LANES > len(held) or (count >= k and bound == MAX_SORT_KEY):
                partition_smallest(held, count, k)
                count, bound = k, held[k - 1]
        counts[query], bounds[query] = count, bound


@kernel
def _offer_pairs(
    keys: np.ndarray,
    counts: np.ndarray,
    bounds: np.ndarray,
    k: int,
    own_rows: np.ndarray,
    queries: np.ndarray,
    rows: np.ndarray,
    distances: np.ndarray,
) -> None:
    bits, i, end = distances.view(np.uint32), np.uint64(0), np.uint64(len(rows))
    while i < end:
        query = queries[i]
        held, count, bound = keys[query], np.uint64(counts[query]), bounds[query]
        own, room = own_rows[query], np.uint64(keys.shape[1])
        while i < end and queries[i] == query:
            held[count] = key = ascending_key(bits[i], rows[i])
            count += np.uint64((key < bound) & (rows[i] != own))
            if count == room:
                partition_smallest(held, keys.shape[1], k)
                count, bound = np.uint64(k), held[k - 1]
            i += _ONE
        counts[query], bounds[query] = count, bound


@kernel
def _kept(keys: np.ndarray, counts: np.ndarray, k: int) -> np.ndarray:
    """The k smallest of each row's first `counts` keys, in no order."""
    kept = np.full((len(keys), k), MAX_SORT_KEY)
    for i in range(len(keys)):
        if counts[i] > k:
            partition_smallest(keys[i], counts[i], k)
        for j in range(min(counts[i], k)):
            kept[i, j] = keys[i, j]
    return kept


class KnnAccumulator:
    """Keeps, for each query, the k nearest of the rows offered so far, the query itself aside."""

    def __init__(self, own_rows: np.ndarray, k: int) -> None:
        self._own_rows = own_rows.astype(np.int32)
        self._k = k
        self._keys = np.empty((len(own_rows), k + min(k, 1024) + LANES), np.uint64)
        self._counts = np.zeros(len(own_rows), np.int64)
        self._bounds = np.full(len(own_rows), MAX_SORT_KEY)

    def push(
        self, rows: np.ndarray, distances: np.ndarray, queries: np.ndarray | None = None
    ) -> None:
        """Offer `rows`, each only once, to all queries or to those with the given positions."""
        if queries is None:
            queries = np.arange(len(self._keys))
        state = (self._keys, self._counts, self._bounds, self._k, self._own_rows)
        _offer(*state, queries, rows.astype(np.int32), np.ascontiguousarray(distances, np.float32))

    def push_pairs(self, queries: np.ndarray, rows: np.ndarray, distances: np.ndarray) -> None:
        """Offer rows[i] to the query at position queries[i]."""
        state = (self._keys, self._counts, self._bounds, self._k, self._own_rows)
        _offer_pairs(*state, queries, rows, distances)

    def result(self) -> tuple[np.ndarray, np.ndarray]:
        """Rows and distances, nearest first. Missing entries have row −1 and distance NaN."""
        (keys := _kept(self._keys, self._counts, self._k)).sort(axis=1)
        return unpack_keys(keys, self._k, False)


@kernel
def _thresholds(bits: np.ndarray, k: int) -> np.ndarray:
    """For each column, a value that at least k entries reach and not many more do."""
    floors = np.zeros(LANES, np.int32)
    trial, reached = np.empty(LANES, np.int32), np.empty(LANES, np.int32)
    # Bisect on the exponent and two bits of the fraction, in all columns at once.
    for bit in range(30, 20, -1):
        trial[:] = floors | np.int32(1 << bit)
        reached[:] = 0
        for row in range(len(bits)):
            values = bits[row]
            for lane in range(len(values)):
                reached[lane] += values[lane] >= trial[lane]
        for lane in range(LANES):
            if reached[lane] >= k:
                floors[lane] = trial[lane]
    return floors


@kernel
def top_k_per_column(panel: np.ndarray, columns: int, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows and values of the k largest entries of each column, in no order.

    At least k entries of a column must not be negative. Of equal entries, the first is taken.
    """
    bits = panel.view(np.int32)
    floors = _thresholds(bits, k).view(np.float32)
    keys = np.empty((columns, len(bits) + 1), np.uint64)
    counts, used = np.zeros(columns, np.uint64), ~np.uint64(0) >> np.uint64(LANES - columns)
    for row in range(len(bits)):
        mask = simd_less_equal(simd_load(floors, 0), simd_load(panel, row * LANES)) & used
        while mask:
            lane, mask = count_trailing_zeros(mask), mask & (mask - _ONE)
            keys[lane, counts[lane]] = descending_key(np.uint32(bits[row, lane]), row)
            counts[lane] += _ONE
    for lane in range(columns):
        partition_smallest(keys[lane], np.int64(counts[lane]), k)
    return unpack_keys(keys, k, True)


@kernel
def take_along_rows(values: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """As `np.take_along_axis` on axis 1, which is several times slower."""
    found = np.empty(columns.shape, values.dtype)
    for i in range(len(found)):
        for j in range(found.shape[1]):
            found[i, j] = values[i, np.uint32(columns[i, j])]
    return found


@kernel
def put_along_rows(out: np.ndarray, columns: np.ndarray, values: np.ndarray) -> None:
    """The same for `np.put_along_axis`. The columns are cut to the shape of the values."""
    for i in range(len(values)):
        for j in range(values.shape[1]):
            out[i, np.uint32(columns[i, j])] = values[i, j]


@kernel
def argsort_smallest(scores: np.ndarray, count: int) -> np.ndarray:
    """The columns of each row's `count` lowest scores, lowest first. For a small `count`."""
    columns = np.zeros((len(scores), count), np.int32)
    values = np.empty(count, scores.dtype)
    for i in range(len(scores)):
        row, places = scores[i], columns[i]
        values[:] = bar = np.inf
        for j in range(len(row)):
            if row[j] < bar:
                at = count - 1
                while at and values[at - 1] > row[j]:
                    values[at], places[at] = values[at - 1], places[at - 1]
                    at -= 1
                values[at], places[at] = row[j], j
                bar = values[-1]
    return columns


def sort_by_distance(
    rows: np.ndarray, distances: np.ndarray, width: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Lists in order of distance, cut to `width`. Ties keep their order."""
    order = np.argsort(distances, axis=1, kind="stable")[:, :width]
    return np.take_along_axis(rows, order, axis=1), np.take_along_axis(distances, order, axis=1)


def argpartition_smallest(scores: np.ndarray, count: int) -> np.ndarray:
    """The columns of each row's `count` lowest scores, in no order."""
    return np.argpartition(scores, count - 1, axis=1)[:, :count]


def first_true_columns(marks: np.ndarray, count: int) -> np.ndarray:
    """The columns of each row's first `count` marks, filled up with unmarked ones."""
    return np.argsort(~marks, axis=1, kind="stable")[:, :count]
