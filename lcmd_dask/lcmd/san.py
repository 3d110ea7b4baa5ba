"""Neighbourhood sizes: what both presets do with SAN's answers."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.spans import split_range
from lcmd_dask.store import StoreArray, TableLike

log = logging.getLogger(__name__)

_UNSURE_SIZE = 10


@dataclass(frozen=True)
class NeighbourhoodSizes:
    """Each row's size as SAN found it, with 0 for a row that falls back on the `mean`, k̄."""

    table: TableLike
    mean: int
    maximum: int
    fallback_share: float

    def take(self, rows: np.ndarray) -> np.ndarray:
        found = self.table.take(rows)
        return np.where(found > 0, found, self.mean)

    def summary(self) -> dict[str, float]:
        return {"mean_size": self.mean, "fallback_share": self.fallback_share}


def _size_block(size_of: Callable[[range], np.ndarray], out: StoreArray, rows: range) -> list[int]:
    sizes = size_of(rows)
    out.write(rows.start, sizes)
    return [int(np.count_nonzero(sizes)), int(sizes.sum()), int(sizes.max())]


def _fixed(size: int, rows: range) -> np.ndarray:
    return np.full(len(rows), size)


def compute_neighbourhood_sizes(
    context: BuildContext,
    name: str,
    label: str,
    size_of: Callable[[range], np.ndarray],
    blocks_a_task: int = 1,
) -> NeighbourhoodSizes:
    """Step 1: a size for each item, shape (n,), by `size_of` each block, unless it is fixed."""
    if fixed := context.settings.neighbours:
        size_of = partial(_fixed, min(fixed, context.n_rows - 1))
    out = context.create_array(name, None, "int32")
    tasks = split_range(context.n_rows, context.block_size * blocks_a_task)
    counts = np.array(context.map("san", partial(_size_block, size_of, out), tasks, name))
    confident, total, _ = counts.sum(axis=0)
    mean = int(total / confident + 0.5) if confident else min(_UNSURE_SIZE, context.n_rows - 1)
    longest = max(int(counts[:, 2].max()), mean)
    sizes = NeighbourhoodSizes(out, mean, longest, float(1 - confident / context.n_rows))
    if confident:
        log.debug(
            f"{label}: k̄ = {mean}, and {sizes.fallback_share:.1%} of the rows fell back on it"
        )
    else:
        log.warning(f"{label}: no row has a confident neighbourhood, so all take {mean} neighbours")
    return sizes
