"""What every stage is given; its blocks of rows, and the other rows that they name."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from lcmd_dask.compute.runner import Runner
from lcmd_dask.kernels.lanes import LANES
from lcmd_dask.settings import Settings
from lcmd_dask.spans import power_of_two, spans
from lcmd_dask.store import Array, Draft, Lists, Rows, Snapshot, schema

# Small enough that the rows around a block cost little more than themselves to read.
_CHUNK_BYTES = 128 << 10


@dataclass(frozen=True)
class BuildContext:
    """`count` items in blocks of `block` rows. A task may hold `halo_bytes` of others' rows."""

    runner: Runner
    draft: Draft
    settings: Settings
    count: int
    block: int
    halo_bytes: int

    def array(self, name: str, width: int | None = None, dtype: str | None = None) -> Array:
        """A row for each item, or one value without a `width`. A declared table has its type."""
        row, dtype = () if width is None else (width,), dtype or schema.meaning(name).dtype
        height = power_of_two(_CHUNK_BYTES / (4 * (width or 8)), 1, self.block)
        return self.draft.array(name, (self.count, *row), dtype, (height, *row))

    def filled(self, name: str, values: np.ndarray, dtype: str | None = None) -> Array:
        """An array of any length, with values that this process holds."""
        array = replace(self, count=len(values)).array(name, None, dtype)
        array.write(0, values)
        return array

    def lists(self, name: str | schema.ListNames, width: int) -> Lists:
        rows, values = (f"{name}_rows", f"{name}_values") if isinstance(name, str) else name
        return Lists(self.array(rows, width, "int32"), self.array(values, width, "float32"))

    def columns(self, prefix: str, values: Mapping[str, np.ndarray]) -> dict[str, Rows]:
        """`filled`, for declared tables. The `prefix` tells the arrays from others of theirs."""
        return {
            n: self.filled(f"{prefix}_{n}", v, schema.meaning(n).dtype) for n, v in values.items()
        }

    @property
    def empty(self) -> Snapshot:
        """The draft as a generation, before it has any tables."""
        return Snapshot(self.draft.folder, self.draft.number, {"tables": {}})

    def square(self, name: str) -> Array:
        """An n × n matrix, in tiles that serve reads of rows and of columns alike."""
        side = min(self.block, self.count)
        return self.draft.array(name, (self.count, self.count), "float32", (side, side))

    def map(
        self, stage: str, function: Callable[[Any], Any], items: Sequence[Any], part: object = ""
    ) -> list[Any]:
        """One task for each item; a rerun skips the finished ones.

        `part` tells apart the calls of a stage that runs more than once.
        """
        journal = self.draft.journal(f"{stage}-{part}")
        return self.runner.map(stage, function, items, journal=journal)

    def once(self, stage: str, function: Callable[..., Any], *given: Any) -> Any:
        return self.map(stage, partial(function, *given[:-1]), given[-1:])[0]

    def each_block(
        self, stage: str, function: Callable[..., Any], *given: Any, part: object = ""
    ) -> list[Any]:
        """`function(*given, rows)` for each block of rows."""
        return self.map(stage, partial(function, *given), spans(self.count, self.block), part)


def distinct(rows: np.ndarray, count: int) -> np.ndarray:
    """The sorted, distinct row numbers; faster than sorting, as most of them repeat."""
    seen = np.zeros(count, bool)
    seen[rows] = True
    return np.flatnonzero(seen).astype(np.int32)


def slot_table(halo: np.ndarray) -> np.ndarray:
    """A table that gives each row of the sorted `halo` its place in it."""
    slots = np.empty(halo[-1] + 1, np.int32)
    slots[halo] = np.arange(len(halo))
    return slots


def look_up(table: Rows, rows: np.ndarray) -> np.ndarray:
    """table[rows], for a table of single values and lists that repeat their rows."""
    halo = distinct(rows, len(table))
    return table.take(halo)[slot_table(halo)[rows]]


def halo_batches(
    wanted: np.ndarray, count: int, most_rows: int, step: int = LANES
) -> Iterator[tuple[slice, np.ndarray]]:
    """Split a block's queries until the rows that each part wants fit in memory.

    wanted[i] lists the rows that query i needs. Yields parts, cut at multiples of `step`, with
    their distinct rows: the part's *halo*.
    """
    pending = [range(len(wanted))]
    while pending:
        part = pending.pop()
        halo = distinct(wanted[part.start : part.stop], count)
        if len(halo) <= most_rows or len(part) <= step:
            yield slice(part.start, part.stop), halo
        else:
            half = -(-len(part) // (2 * step)) * step
            pending += [part[half:], part[:half]]
