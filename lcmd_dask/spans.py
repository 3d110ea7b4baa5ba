"""Row ranges."""

from typing import Any, TypeVar

T = TypeVar("T", bound=Any)


def spans(rows: int | range, size: int) -> list[range]:
    """Consecutive ranges of `size` rows that cover `rows`; the last may be shorter."""
    return parts(range(rows) if isinstance(rows, int) else rows, size)


def parts(values: T, size: int) -> list[T]:
    """The same for an array or a list."""
    return [values[start : start + size] for start in range(0, len(values), size)]


def slices(rows: int | range, size: int) -> list[slice]:
    return [slice(span.start, span.stop) for span in spans(rows, size)]


def power_of_two(value: float, low: int, high: int) -> int:
    """The largest power of two up to `value`, kept between `low` and `high`."""
    return min(max(1 << (max(int(value), 1).bit_length() - 1), low), high)
