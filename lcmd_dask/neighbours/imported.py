"""Neighbour lists from another search engine, brought to the length that the stages need."""

import numpy as np

from lcmd_dask.compute.blocks import BuildContext, halo_batches
from lcmd_dask.kernels.completion import extend_lists, pad_lists
from lcmd_dask.kernels.weights import typical
from lcmd_dask.store import Array, Lists, schema

STEPPING_STONES = 16
_MOST_ROUNDS = 6
# So far that the padding gets no edges and no score.
FAR = 1000
_FARTHEST = 1e15


def _take_block(given: Array, scale: float, out: Lists, rows: range) -> int:
    listed, distances = (half[:, : out.width] for half in np.hsplit(given.read(rows), 2))
    padding = ((0, 0), (0, out.width - listed.shape[1]))
    listed = np.pad(listed, padding, constant_values=-1)
    out.write(rows.start, listed, np.pad(np.minimum(distances / scale, _FARTHEST), padding))
    return int((listed < 0).sum())


def _extend_block(lists: Lists, halo_bytes: int, out: Lists, rows: range) -> int:
    listed, distances = lists.read(rows)
    short = listed[:, -1:] < 0
    stones = np.where(short, listed[:, :STEPPING_STONES].clip(0), 0)
    for part, halo, slots in halo_batches(stones, halo_bytes // lists.row_bytes):
        extend_lists(rows[part].start, listed[part], distances[part], slots, *lists.take(halo))
    out.write(rows.start, listed, distances)
    return int((listed < 0).sum())


def _pad_block(lists: Lists, seed: int, out: Lists, rows: range) -> None:
    listed, distances = lists.read(rows)
    if listed.min() < 0:
        # Not in row order, which would flatter a collection that is sorted by class.
        count, rng = len(lists.rows), np.random.default_rng([seed, rows.start])
        pool = rng.choice(count, min(len(rows) + out.width, count), replace=False)
        pad_lists(rows.start, listed, distances, pool, FAR)
    out.write(rows.start, listed, distances)


def complete_lists(context: BuildContext, given: Array, width: int) -> tuple[Lists, float]:
    """Full lists, and the typical distance, which is their unit.

    A row of `given` is the rows of an item's neighbours, or −1, and then their distances.
    """
    scale = typical(np.hsplit(given.read(range(context.block)), 2)[1])
    lists = context.lists("imported", width)
    missing = sum(context.each_block("neighbours", _take_block, given, scale, lists))
    for number in range(_MOST_ROUNDS if missing else 0):
        longer, before = context.lists(f"imported-{number}", width), missing
        task = (_extend_block, lists, context.halo_bytes, longer)
        lists, missing = longer, sum(context.each_block("neighbours", *task, part=number))
        if missing in (0, before):
            break
    if missing:
        padded = context.lists(schema.NEIGHBOURS, width)
        context.each_block(
            "neighbours", _pad_block, lists, context.settings.seed, padded, part="pad"
        )
        return padded, scale
    return lists, scale
