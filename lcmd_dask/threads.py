"""Many requests to a disk or a service at a time."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

from lcmd_dask.spans import split_batches

T = TypeVar("T")
_AT_ONCE = 32


def thread_map(function: Callable[..., T], calls: Iterable[tuple], waits: bool = True) -> list[T]:
    """`function(*call)` for each call; on threads, if a call `waits` for more than a cache."""
    calls = list(calls)
    if not waits or len(calls) < 2:
        return [function(*call) for call in calls]
    results: list[T] = []
    context = copy_context()
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        # In batches, so that Ctrl-C does not wait for them all.
        for batch in split_batches(calls, 16 * _AT_ONCE):
            results += pool.map(lambda call: context.copy().run(function, *call), batch)
    return results
