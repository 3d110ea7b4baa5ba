"""Neighbour lists from another search engine, brought to the length that the stages need."""

from collections.abc import Mapping

import numpy as np

from lcmd_dask.compute.blocks import BuildContext, iter_halo_batches
from lcmd_dask.ingest.features import ItemColumn, write_in_input_order
from lcmd_dask.kernels.completion import extend_lists, pad_lists
from lcmd_dask.kernels.weights import typical_distance
from lcmd_dask.neighbours.reorder import reorder_by_graph
from lcmd_dask.store import ListTable, Snapshot, StoreArray, schema

MAX_EXPANDED_NEIGHBOURS = 16
_MOST_ROUNDS = 6
# So far that the padding gets no edges and no score.
PADDING_DISTANCE_FACTOR = 1000
_FARTHEST = 1e15


def _take_block(given: StoreArray, scale: float, out: ListTable, rows: range) -> int:
    listed, distances = (half[:, : out.width] for half in np.hsplit(given.read(rows), 2))
    padding = ((0, 0), (0, out.width - listed.shape[1]))
    listed = np.pad(listed, padding, constant_values=-1)
    out.write(rows.start, listed, np.pad(np.minimum(distances / scale, _FARTHEST), padding))
    return int((listed < 0).sum())


def _extend_block(lists: ListTable, halo_bytes: int, out: ListTable, rows: range) -> int:
    listed, distances = lists.read(rows)
    short = listed[:, -1:] < 0
    stones = np.where(short, listed[:, :MAX_EXPANDED_NEIGHBOURS].clip(0), 0)
    for part, halo, slots in iter_halo_batches(stones, halo_bytes // lists.row_bytes):
        extend_lists(rows[part].start, listed[part], distances[part], slots, *lists.take(halo))
    out.write(rows.start, listed, distances)
    return int((listed < 0).sum())


def _pad_block(lists: ListTable, seed: int, out: ListTable, rows: range) -> None:
    listed, distances = lists.read(rows)
    if listed.min() < 0:
        # Not in row order, which would flatter a collection that is sorted by class.
        count, rng = len(lists.rows), np.random.default_rng([seed, rows.start])
        pool = rng.choice(count, min(len(rows) + out.width, count), replace=False)
        pad_lists(rows.start, listed, distances, pool, PADDING_DISTANCE_FACTOR)
    out.write(rows.start, listed, distances)


def import_neighbour_lists(
    context: BuildContext, given: StoreArray, columns: Mapping[str, ItemColumn], width: int
) -> tuple[Snapshot, float]:
    """Full lists and the `columns`, in store order; and the typical distance, the lists' unit.

    A row of `given` is the rows of an item's neighbours, or −1, and then their distances.
    """
    scale = typical_distance(np.hsplit(given.read(range(context.block_size)), 2)[1])
    lists = context.create_lists("imported", width)
    missing = sum(context.map_blocks("neighbours", _take_block, given, scale, lists))
    tables = lists.as_tables(schema.NEIGHBOURS) | write_in_input_order(context, columns)
    # Before they are extended, or each block's halo would lie all over the collection.
    snapshot = reorder_by_graph(context, context.empty_snapshot.with_changes(tables))
    lists = _completed(context, snapshot.lists(schema.NEIGHBOURS), missing)
    return snapshot.with_changes(lists.as_tables(schema.NEIGHBOURS)), scale


def _completed(context: BuildContext, lists: ListTable, missing: int) -> ListTable:
    width = lists.width
    for number in range(_MOST_ROUNDS if missing else 0):
        longer, before = context.create_lists(f"imported-{number}", width), missing
        task = (_extend_block, lists, context.halo_bytes, longer)
        lists, missing = longer, sum(context.map_blocks("neighbours", *task, part=number))
        if missing in (0, before):
            break
    if missing:
        padded = context.create_lists(schema.NEIGHBOURS, width)
        context.map_blocks(
            "neighbours", _pad_block, lists, context.settings.seed, padded, part="pad"
        )
        return padded
    return lists
