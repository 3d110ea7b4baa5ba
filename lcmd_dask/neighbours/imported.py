"""Neighbour lists from another search engine, brought to the length that the stages need."""

from collections.abc import Mapping

import numpy as np

from lcmd_dask.compute.blocks import BuildContext, halo_batches
from lcmd_dask.ingest.features import Column, in_input_order
from lcmd_dask.kernels.completion import extend_lists, pad_lists
from lcmd_dask.kernels.weights import typical
from lcmd_dask.neighbours.reorder import reordered
from lcmd_dask.store import Array, Lists, Snapshot, schema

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


def imported_lists(
    context: BuildContext, given: Array, columns: Mapping[str, Column], width: int
) -> tuple[Snapshot, float]:
    """Full lists and the `columns`, in store order; and the typical distance, the lists' unit.

    A row of `given` is the rows of an item's neighbours, or −1, and then their distances.
    """
    scale = typical(np.hsplit(given.read(range(context.block)), 2)[1])
    lists = context.lists("imported", width)
    missing = sum(context.each_block("neighbours", _take_block, given, scale, lists))
    tables = lists.tables(schema.NEIGHBOURS) | in_input_order(context, columns)
    # Before they are extended, or each block's halo would lie all over the collection.
    snapshot = reordered(context, context.empty.replacing(tables))
    lists = _completed(context, snapshot.lists(schema.NEIGHBOURS), missing)
    return snapshot.replacing(lists.tables(schema.NEIGHBOURS)), scale


def _completed(context: BuildContext, lists: Lists, missing: int) -> Lists:
    width = lists.width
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
        return padded
    return lists
