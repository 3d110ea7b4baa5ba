"""What every stage is given; its blocks of rows, and the other rows that they name."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from lcmd_dask.compute.runner import Runner
from lcmd_dask.kernels.lanes import LANES
from lcmd_dask.kernels.places import Places, ascending_members, distinct
from lcmd_dask.settings import Settings
from lcmd_dask.spans import spans
from lcmd_dask.store import TEXT, Array, Draft, Lists, Rows, Snapshot, schema
from lcmd_dask.texts import Texts

_FILLED_SHARD = 1 << 16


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
        meaning = schema.Meaning(dtype) if dtype else schema.meaning(name)
        shape = (self.count,) if width is None else (self.count, width)
        return self.draft.array(name, shape, meaning.dtype, self.block, meaning.bits)

    def filled(self, name: str, values: np.ndarray | Texts, dtype: str | None = None) -> Array:
        """An array of any length, with values that this process holds."""
        if isinstance(values, Texts):
            return self.streamed(name, len(values), values.batches(), TEXT)
        whole = replace(self, count=len(values), block=min(max(len(values), 1), _FILLED_SHARD))
        (array := whole.array(name, (*values.shape, None)[1], dtype)).write(0, values)
        return array

    def streamed(self, name: str, count: int, batches: Iterable[np.ndarray], dtype: str) -> Array:
        """The same for single values that come in batches of one size, a power of two."""
        for number, batch in enumerate(batches):
            if not number:
                array = replace(self, count=count, block=(size := len(batch))).array(
                    name, None, dtype
                )
            array.write(number * size, batch)
        return array

    def lists(self, name: str | schema.ListNames, width: int) -> Lists:
        if isinstance(name, schema.ListNames):
            return Lists(self.array(name.rows, width), self.array(name.values, width))
        rows = self.array(f"{name}_rows", width, "int32")
        return Lists(rows, self.array(f"{name}_values", width, "float32"))

    def columns(self, prefix: str, values: Mapping[str, np.ndarray | Texts]) -> dict[str, Rows]:
        """`filled`, for declared tables. The `prefix` tells the arrays from others of theirs."""
        return {
            n: self.filled(f"{prefix}_{n}", v, schema.meaning(n).dtype) for n, v in values.items()
        }

    @property
    def empty(self) -> Snapshot:
        """The draft as a generation, before it has any tables."""
        return Snapshot(self.draft.folder, self.draft.number, {"tables": {}, "patches": 0})

    def square(self, name: str) -> Array:
        """An n × n matrix, in tiles that serve reads of rows and of columns alike."""
        side = min(self.block, self.count)
        return self.draft.plain(name, (self.count, self.count), (side, side))

    def map(
        self, stage: str, function: Callable[[Any], Any], items: Sequence[Any], part: object = ""
    ) -> list[Any]:
        """One task for each item; a rerun skips the finished ones.

        `part` tells apart the calls of a stage that runs more than once.
        """
        journal = self.draft.journal(f"{stage}-{part}")
        return self.runner.map(stage, function, items, journal=journal)

    def once(self, stage: str, function: Callable[..., Any], *given: Any, part: object = "") -> Any:
        return self.map(stage, partial(function, *given[:-1]), given[-1:], part)[0]

    def each_block(
        self, stage: str, function: Callable[..., Any], *given: Any, part: object = ""
    ) -> list[Any]:
        """`function(*given, rows)` for each block of rows."""
        return self.map(stage, partial(function, *given), spans(self.count, self.block), part)


def look_up(table: Rows, rows: np.ndarray) -> np.ndarray:
    """table[rows], for a table of single values and lists that repeat their rows."""
    halo, slots = distinct(rows)
    return table.take(halo).take(slots)


def halo_batches(
    wanted: np.ndarray, most_rows: int, step: int = LANES
) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Split a block's queries into the longest parts whose wanted rows fit in memory.

    wanted[i] lists the rows that query i needs. Yields parts, cut at multiples of `step`, each
    with its distinct rows, the *halo*, and the slots of wanted[part] in that. A caller
    must let go of one halo's rows before it takes the next.
    """
    wanted, start, places = np.ascontiguousarray(wanted, np.int32), 0, Places()
    while len(rest := wanted[start:]):
        found = places.assign_first(rest, most_rows)
        count = len(rest) if len(found) == rest.size else len(found) // rest[0].size // step * step
        if count:
            found = found[: rest[:count].size].reshape(rest[:count].shape)
        else:
            found = places.assign(rest[:step])
        halo, found = ascending_members(places.members[: found.max(initial=-1) + 1], found)
        yield slice(start, start := start + len(found)), halo, found
