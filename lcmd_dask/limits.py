"""Refusals of numbers and sizes that no run could serve, made before any work is done."""

import math
import runpy
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from numbers import Integral
from pathlib import Path
from typing import Any

from lcmd_dask.errors import LcmdError

MIB = 1 << 20
# Row numbers are 32-bit.
MAX_ITEMS = 2**31 - 1
_LARGEST = 2**63 - 1


def format_size(size: float) -> str:
    return f"{size / MIB:,.0f} MiB" if size < 2048 * MIB else f"{size / 1024 / MIB:,.1f} GiB"


def validate_integer(name: str, value: Any, low: int, high: int = _LARGEST) -> int:
    """The value as Python's own integer, which JSON can hold."""
    if type(value) is int and low <= value <= high:
        return value
    if isinstance(value, Integral) and abs(int(value)) > _LARGEST:
        raise LcmdError(f"`{name}`: the number is too large: give one from {low} to {high:,}")
    if isinstance(value, Integral):
        value = int(value)
    if not isinstance(value, int) or not low <= value <= high:
        allowed = f"of {low} or more" if high == _LARGEST else f"from {low} to {high:,}"
        raise LcmdError(f"`{name}={value!r}`: give a whole number {allowed}")
    return value


def parse_size(name: str, size: int | str) -> int:
    from dask.utils import parse_bytes

    with suppress(ValueError, OverflowError, AttributeError):
        # Dask reads an empty text as one byte.
        count = parse_bytes(size) if str(size).strip() else 0
        if count > 0:
            return count
    raise LcmdError(f"`{name}={size!r}` is not a size such as 4GiB")


def is_finite_number(value: Any) -> bool:
    """Whether the value is a number that a float can hold."""
    try:
        return math.isfinite(value)
    except (TypeError, OverflowError):
        return False


def check_row_limit(origin: str, rows: int) -> None:
    if rows > MAX_ITEMS:
        raise LcmdError(f"{origin}: has {rows:,} rows; the limit is {MAX_ITEMS:,}")


@cache
def host_memory() -> int:
    """The memory of this machine or its container, as Dask's workers measure it."""
    spec: Any = find_spec("distributed")
    # By path, because importing the package would take half a second.
    return runpy.run_path(str(Path(spec.origin).with_name("system.py")))["MEMORY_LIMIT"]


def check_memory(origin: str, rows: int, row_bytes: int, remedy: str) -> None:
    """Refuse rows for each of which this process would have to hold so many bytes."""
    if (needed := rows * row_bytes) > host_memory():
        raise LcmdError(
            f"{origin}: its {rows:,} rows need {format_size(needed)} of memory, and there is "
            f"{format_size(host_memory())}: {remedy}"
        )
