"""Ranges of rows or of bytes."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T", bound=Any)


def split_range(rows: int | range, size: int) -> list[range]:
    """Consecutive ranges of `size` rows that cover `rows`; the last may be shorter."""
    return split_batches(range(rows) if isinstance(rows, int) else rows, size)


def split_batches(values: T, size: int) -> list[T]:
    """The same for an array or a list."""
    return [values[start : start + size] for start in range(0, len(values), size)]


def batched(values: Iterable[T], size: int) -> Iterator[list[T]]:
    """The same for values that come one by one."""
    rest = iter(values)
    return iter(lambda: list(islice(rest, size)), [])


def split_slices(rows: int | range, size: int) -> list[slice]:
    return [slice(span.start, span.stop) for span in split_range(rows, size)]


def merge_ranges(ascending: Iterable[range], gap: int = 0) -> list[range]:
    """Ranges with at most `gap` between them become one."""
    runs: list[range] = []
    for span in ascending:
        meets = runs and span.start - runs[-1].stop <= gap
        runs.append(range(runs.pop().start, span.stop) if meets else span)
    return runs


def floor_power_of_two(value: float, low: int, high: int) -> int:
    """The largest power of two up to `value`, kept between `low` and `high`."""
    return min(max(1 << (max(int(value), 1).bit_length() - 1), low), high)


def expand_ranges(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """The rows of many ranges, one range after the other."""
    lengths = stops - starts
    return np.arange(lengths.sum()) + (stops - lengths.cumsum()).repeat(lengths)


def find_sorted(ascending: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Where each value first stands, or −1."""
    if not len(ascending):
        return np.full(values.shape, -1)
    places = np.searchsorted(ascending, values)
    return np.where(ascending.take(places, mode="clip") == values, places, -1)
