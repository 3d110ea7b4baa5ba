"""Run a function over the row blocks of an input, next to wherever the data is."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from lcmd_dask.compute.runner import Runner, TaskJournal
from lcmd_dask.io.files import ensure_unchanged
from lcmd_dask.io.sources import ArraySource, Source
from lcmd_dask.spans import split_range

BlockFunction = Callable[[range, np.ndarray], Any]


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
