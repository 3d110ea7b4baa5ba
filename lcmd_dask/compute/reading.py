"""Run a function over the row blocks of an input, next to wherever the data is."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from lcmd_dask.compute.runner import Runner, TaskJournal
from lcmd_dask.io.files import unchanged
from lcmd_dask.io.sources import ArraySource, Source
from lcmd_dask.spans import spans

BlockFunction = Callable[[range, np.ndarray], Any]


def _read_and_apply(function: BlockFunction, source: Source, size: int, rows: range) -> list[Any]:
    return list(map(function, spans(rows, size), source.blocks(rows, size)))


def map_blocks(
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
        return runner.map(stage, function, spans(count, size), journal=journal, computed=blocks)
    with unchanged(source.stamps):
        results = runner.map(
            stage,
            partial(_read_and_apply, function, source, size),
            spans(count, -(-source.stride // size) * size),
            journal=journal,
            here=source.in_memory,
        )
    return [result for task in results for result in task]
