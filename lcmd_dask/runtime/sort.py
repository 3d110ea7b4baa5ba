"""Sort rows by a key, in passes that no size makes quadratic: a merge sort over stored blocks.

Each block is sorted and stored. A pass then merges many sorted runs into one. The task
for a block of the result finds its rows by itself, in a *window* of each run, which the client
cuts by a few of each block's keys, its *marks*. Dask's own shuffle would do as well on a cluster,
but it does not run on threads, starts over when a worker is lost, and leaves nothing to resume.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from math import ceil, log
from typing import Any

import numpy as np

from lcmd_dask.ranges import split_range
from lcmd_dask.runtime.blocks import BuildContext
from lcmd_dask.store import StoreArray
from lcmd_dask.tuning import TUNING

_ROWS_FROM_A_RUN = 64
_MARKS_A_BLOCK = 32
_KEY = "key"

SortColumns = dict[str, np.ndarray]
# The width, or None for single values, and the type of each column.
SortLayout = Mapping[str, tuple[int | None, str]]


def max_merge_fan_in(block: int) -> int:
    """How many a pass merges: so many that a block takes about a chunk from each."""
    return max(TUNING.min_sort_fan_in, block // _ROWS_FROM_A_RUN)


@dataclass(frozen=True)
class _Share:
    """A block of a pass's result: the windows' rows, in order of key, but for the first `skip`."""

    rows: range
    windows: np.ndarray
    skip: int


def _shares(marks: np.ndarray, step: int, rows: range, run: int, block: int) -> Iterator[_Share]:
    """For the merge of `rows`, in sorted runs of `run`. A mark is the last of `step` keys."""
    starts = np.arange(rows.start, rows.stop, run)
    stops, runs = np.minimum(starts + run, rows.stop), len(starts)
    own = marks[rows.start // step : -(-rows.stop // step)]
    owners = np.argsort(own, kind="stable") // (run // step)
    blocks = split_range(len(rows), block)

    def passed(counts: list[int]) -> np.ndarray:
        """How many of the lowest marks, for each of the ascending counts, each run has."""
        pieces = np.split(owners, counts)[:-1]
        return np.cumsum([np.bincount(piece, minlength=runs) for piece in pieces], axis=0)

    # Below a mark lie the steps of the lower marks, and less than one more step of each run.
    lows = starts + step * passed([max(span.start // step - runs, 0) for span in blocks])
    highs = starts + step * (passed([span.stop // step + 2 for span in blocks]) + 1)
    for span, low, high in zip(
        blocks, np.minimum(lows, stops), np.minimum(highs, stops), strict=True
    ):
        skip = span.start - int((low - starts).sum())
        yield _Share(rows[span.start : span.stop], np.column_stack([low, high]), skip)


def _merged(runs: Mapping[str, StoreArray], share: _Share) -> SortColumns:
    rows = np.concatenate([np.arange(*window) for window in share.windows])
    keys = runs[_KEY].take(rows)
    order = np.argsort(keys, kind="stable")[share.skip :][: len(share.rows)]
    others = {name: array.take(rows[order]) for name, array in runs.items() if name != _KEY}
    return {_KEY: keys[order], **others}


def _store(
    out: Mapping[str, StoreArray], step: int, rows: range, columns: SortColumns
) -> list[float]:
    write_columns(out, rows, columns)
    return columns[_KEY][np.minimum(np.arange(0, len(rows), step) + step, len(rows)) - 1].tolist()


def _sort_block(
    produce: Callable[[range], tuple[np.ndarray, SortColumns]],
    store: Callable[..., Any],
    rows: range,
) -> list[float]:
    keys, columns = produce(rows)
    order = np.argsort(keys, kind="stable")
    return store(rows, {name: values[order] for name, values in {**columns, _KEY: keys}.items()})


def _pass_on(runs: Mapping[str, StoreArray], store: Callable[..., Any], share: _Share) -> Any:
    return store(share.rows, _merged(runs, share))


def _without_key(
    consume: Callable[[range, SortColumns], None], rows: range, columns: SortColumns
) -> None:
    consume(rows, {name: values for name, values in columns.items() if name != _KEY})


def write_columns(out: Mapping[str, StoreArray], rows: range, columns: SortColumns) -> None:
    for name, values in columns.items():
        out[name].write(rows.start, values)


def sort_rows(
    context: BuildContext,
    name: str,
    layout: SortLayout,
    produce: Callable[[range], tuple[np.ndarray, SortColumns]],
    consume: Callable[[range, SortColumns], None],
    segment: int | None = None,
) -> None:
    """`produce` each block's keys and columns, and `consume` blocks of them in order of key.

    Equal keys keep their order. With a `segment`, a multiple of the block, rows are sorted only
    within runs of so many.
    """
    count, block = context.n_rows, context.block_size
    if count <= block:
        context.map_blocks(
            "arrange", _sort_block, produce, partial(_without_key, consume), part=name
        )
        return
    step = block // _MARKS_A_BLOCK if block % _MARKS_A_BLOCK == 0 else block
    blocks = -(-(segment or count) // block)
    passes = max(ceil(log(blocks, max_merge_fan_in(block)) - 1e-9), 1)
    fan_in = ceil(blocks ** (1 / passes) - 1e-9)

    def arrays(number: int) -> dict[str, StoreArray]:
        columns = {**layout, _KEY: (None, "float64")}.items()
        return {
            column: context.create_array(f"{name}-{number}-{column}", *kind)
            for column, kind in columns
        }

    runs = arrays(0)
    found = context.map_blocks(
        "assign", _sort_block, produce, partial(_store, runs, step), part=name
    )
    for number in range(1, passes + 1):
        marks, run = np.concatenate(found), block * fan_in ** (number - 1)
        groups = (
            group
            for part in split_range(count, segment or count)
            for group in split_range(part, run * fan_in)
        )
        shares = [share for rows in groups for share in _shares(marks, step, rows, run, block)]
        if number < passes:
            longer = arrays(number)
            task = partial(_pass_on, runs, partial(_store, longer, step))
            found = context.map("sort", task, shares, f"{name}-{number}")
        else:
            longer = {}
            context.map(
                "arrange", partial(_pass_on, runs, partial(_without_key, consume)), shares, name
            )
        context.draft.discard(*runs.values())
        runs = longer
