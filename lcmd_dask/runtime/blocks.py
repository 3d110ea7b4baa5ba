"""What every stage is given; its blocks of rows, and the other rows that they name.

Run a function over the row blocks of an input, next to wherever the data is.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from lcmd_dask.io.files import ensure_unchanged
from lcmd_dask.io.sources import ArraySource, Source
from lcmd_dask.kernels.hashtable import RowHashMap, sort_members, unique_with_inverse
from lcmd_dask.kernels.simd import LANES
from lcmd_dask.ranges import split_range
from lcmd_dask.runtime.executor import Runner, TaskJournal
from lcmd_dask.settings import Settings
from lcmd_dask.spill import TextSpool
from lcmd_dask.store import TEXT_DTYPE, Draft, ListTable, Snapshot, StoreArray, TableLike, schema

_FILLED_SHARD = 1 << 16

BlockFunction = Callable[[range, np.ndarray], Any]


@dataclass(frozen=True)
class BuildContext:
    """`count` items in blocks of `block` rows. A task may hold `halo_bytes` of others' rows."""

    runner: Runner
    draft: Draft
    settings: Settings
    n_rows: int
    block_size: int
    halo_bytes: int

    def create_array(
        self, name: str, width: int | None = None, dtype: str | None = None
    ) -> StoreArray:
        """A row for each item, or one value without a `width`. A declared table has its type."""
        meaning = schema.TableSpec(dtype) if dtype else schema.table_spec(name)
        shape = (self.n_rows,) if width is None else (self.n_rows, width)
        return self.draft.create_array(
            name, shape, meaning.dtype, self.block_size, meaning.mantissa_bits
        )

    def write_array(
        self, name: str, values: np.ndarray | TextSpool, dtype: str | None = None
    ) -> StoreArray:
        """An array of any length, with values that this process holds."""
        if isinstance(values, TextSpool):
            return self.write_batches(name, len(values), values.batches(), TEXT_DTYPE)
        whole = replace(
            self, n_rows=len(values), block_size=min(max(len(values), 1), _FILLED_SHARD)
        )
        (array := whole.create_array(name, (*values.shape, None)[1], dtype)).write(0, values)
        return array

    def write_batches(
        self, name: str, count: int, batches: Iterable[np.ndarray], dtype: str
    ) -> StoreArray:
        """The same for single values that come in batches of one size, a power of two."""
        for number, batch in enumerate(batches):
            if not number:
                array = replace(self, n_rows=count, block_size=(size := len(batch))).create_array(
                    name, None, dtype
                )
            array.write(number * size, batch)
        return array

    def create_lists(self, name: str | schema.ListTableNames, width: int) -> ListTable:
        if isinstance(name, schema.ListTableNames):
            return ListTable(
                self.create_array(name.rows, width), self.create_array(name.values, width)
            )
        rows = self.create_array(f"{name}_rows", width, "int32")
        return ListTable(rows, self.create_array(f"{name}_values", width, "float32"))

    def write_tables(
        self, prefix: str, values: Mapping[str, np.ndarray | TextSpool]
    ) -> dict[str, TableLike]:
        """`filled`, for declared tables. The `prefix` tells the arrays from others of theirs."""
        return {
            n: self.write_array(f"{prefix}_{n}", v, schema.table_spec(n).dtype)
            for n, v in values.items()
        }

    @property
    def empty_snapshot(self) -> Snapshot:
        """The draft as a generation, before it has any tables."""
        return Snapshot(self.draft.folder, self.draft.number, {"tables": {}, "patches": 0})

    def create_square_matrix(self, name: str) -> StoreArray:
        """An n × n matrix, in tiles that serve reads of rows and of columns alike."""
        side = min(self.block_size, self.n_rows)
        return self.draft.create_tiled_array(name, (self.n_rows, self.n_rows), (side, side))

    def map(
        self, stage: str, function: Callable[[Any], Any], items: Sequence[Any], part: object = ""
    ) -> list[Any]:
        """One task for each item; a rerun skips the finished ones.

        `part` tells apart the calls of a stage that runs more than once.
        """
        journal = self.draft.open_journal(f"{stage}-{part}")
        return self.runner.map(stage, function, items, journal=journal)

    def run_once(
        self, stage: str, function: Callable[..., Any], *given: Any, part: object = ""
    ) -> Any:
        return self.map(stage, partial(function, *given[:-1]), given[-1:], part)[0]

    def map_blocks(
        self, stage: str, function: Callable[..., Any], *given: Any, part: object = ""
    ) -> list[Any]:
        """`function(*given, rows)` for each block of rows."""
        return self.map(
            stage, partial(function, *given), split_range(self.n_rows, self.block_size), part
        )


def gather_values(table: TableLike, rows: np.ndarray) -> np.ndarray:
    """table[rows], for a table of single values and lists that repeat their rows."""
    halo, slots = unique_with_inverse(rows)
    return table.take(halo).take(slots)


def iter_halo_batches(
    wanted: np.ndarray, most_rows: int, step: int = LANES
) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Split a block's queries into the longest parts whose wanted rows fit in memory.

    wanted[i] lists the rows that query i needs. Yields parts, cut at multiples of `step`, each
    with its distinct rows, the *halo*, and the slots of wanted[part] in that. A caller
    must let go of one halo's rows before it takes the next.
    """
    wanted, start, places = np.ascontiguousarray(wanted, np.int32), 0, RowHashMap()
    while len(rest := wanted[start:]):
        found = places.assign_up_to(rest, most_rows)
        count = len(rest) if len(found) == rest.size else len(found) // rest[0].size // step * step
        if count:
            found = found[: rest[:count].size].reshape(rest[:count].shape)
        else:
            found = places.assign(rest[:step])
        halo, found = sort_members(places.members[: found.max(initial=-1) + 1], found)
        yield slice(start, start := start + len(found)), halo, found


def _read_and_apply(function: BlockFunction, source: Source, size: int, rows: range) -> list[Any]:
    return list(map(function, split_range(rows, size), source.blocks(rows, size)))


def map_source_blocks(
    runner: Runner,
    stage: str,
    function: BlockFunction,
    source: Source,
    size: int,
    journal: TaskJournal | None = None,
) -> list[Any]:
    """`function(rows, values)` for each block of `size` rows; the results in row order."""
    count = source.shape[0]
    if isinstance(source, ArraySource) and source.lazy:
        blocks = source.array.rechunk((size, -1)).to_delayed().ravel().tolist()
        return runner.map(
            stage, function, split_range(count, size), journal=journal, delayed_args=blocks
        )
    with ensure_unchanged(source.stamps):
        results = runner.map(
            stage,
            partial(_read_and_apply, function, source, size),
            split_range(count, -(-source.stride // size) * size),
            journal=journal,
            in_process=source.in_memory,
        )
    return [result for task in results for result in task]
