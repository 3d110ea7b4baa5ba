"""Fill up neighbour lists that came too short. Entries of −1 mark the end of a list.

Neighbour lists from another search engine, brought to the length that the stages need.

Nearest items where there is nothing to search by: a query's hits, and then their neighbours.
"""

from collections.abc import Mapping

import numpy as np

from lcmd_dask.kernels.distances import typical_distance
from lcmd_dask.kernels.hashtable import claim_slot, find_slot, new_hash_keys
from lcmd_dask.kernels.jit import kernel
from lcmd_dask.kernels.sparse_rows import mark_first_occurrences
from lcmd_dask.kernels.topk import first_true_columns, sort_ascending, take_along_rows
from lcmd_dask.neighbours.items import ItemColumn, write_in_input_order
from lcmd_dask.neighbours.order import reorder_by_graph
from lcmd_dask.neighbours.search import QueryBatch, RowFilter, RowsAndValues, look_up_distances
from lcmd_dask.ranges import split_slices
from lcmd_dask.runtime.blocks import BuildContext, iter_halo_batches
from lcmd_dask.store import CachedListTable, ListTable, Snapshot, StoreArray, schema

MAX_EXPANDED_NEIGHBOURS = 16
_MOST_ROUNDS = 6
# So far that the padding gets no edges and no score.
PADDING_DISTANCE_FACTOR = 1000
_FARTHEST = 1e15

_PAIRS_AT_ONCE = 1 << 20
_FARTHEST_HITS = np.float32(1e18)


@kernel
def _note_listed(own: int, listed: np.ndarray, keys: np.ndarray) -> None:
    keys[:] = 0
    claim_slot(keys, own)
    for item in listed:
        claim_slot(keys, item)


@kernel
def extend_lists(
    first: int,
    items: np.ndarray,
    distances: np.ndarray,
    slots: np.ndarray,
    their_items: np.ndarray,
    their_distances: np.ndarray,
) -> None:
    """Append the nearest items two steps away to the list of each item, `first` + i.

    slots[i, e] says where the list of items[i, e] is. Two steps are taken to be at right
    angles, as they nearly are in many dimensions.
    """
    reached = np.empty(slots.shape[1] * their_items.shape[1], np.int64)
    keys = new_hash_keys(2 * (len(reached) + items.shape[1]))
    steps = np.empty(len(keys), np.float32)
    for i in range(len(items)):
        length, count = (items[i] >= 0).sum(), 0
        if length in (0, items.shape[1]):
            continue
        _note_listed(first + i, items[i, :length], keys)
        for e in range(min(length, slots.shape[1])):
            for p in range(their_items.shape[1]):
                item = their_items[slots[i, e], p]
                if item >= 0:
                    slot = find_slot(keys, item)
                    if not keys[slot]:
                        keys[slot], steps[slot], reached[count] = item + 1, np.inf, slot
                        count += 1
                    step = np.hypot(distances[i, e], their_distances[slots[i, e], p])
                    steps[slot] = min(steps[slot], step)
        found = reached[:count]
        best = found[np.argsort(steps[found], kind="mergesort")[: items.shape[1] - length]]
        items[i, length : length + len(best)] = keys[best] - 1
        distances[i, length : length + len(best)] = np.maximum(
            steps[best], distances[i, length - 1]
        )


@kernel
def pad_lists(
    first: int, items: np.ndarray, distances: np.ndarray, pool: np.ndarray, far: float
) -> None:
    """Fill what is still missing from a `pool` of items, at `far` times the last distance."""
    keys = new_hash_keys(2 * items.shape[1])
    for i in range(len(items)):
        length, place = (items[i] >= 0).sum(), first + i
        beyond = far * max(distances[i, length - 1] if length else 1, 1)
        _note_listed(first + i, items[i, :length], keys)
        while length < items.shape[1]:
            place = (place + 1) % len(pool)
            if not keys[find_slot(keys, pool[place])]:
                items[i, length], distances[i, length] = pool[place], beyond
                length += 1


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


class HitSearch:
    """As `FeatureSearch`, for points that have `hits`."""

    def __init__(self, snapshot: Snapshot, budget: int) -> None:
        self._snapshot, self._all = snapshot, RowFilter.from_mask(snapshot.live_mask())
        self._lists = CachedListTable(snapshot.lists(schema.NEIGHBOURS), budget)

    def _neighbours(self, rows: np.ndarray) -> RowsAndValues:
        slots, listed, distances = self._lists.locate(rows)
        return listed[slots], np.minimum(distances[slots], _FARTHEST_HITS)

    def queries_from_rows(self, rows: np.ndarray) -> QueryBatch:
        return QueryBatch(np.empty((len(rows), 0), np.float32), {}, rows, self._neighbours(rows))

    def _exact(self, points: QueryBatch) -> np.ndarray | None:
        """The distances to all rows, which exact mode keeps for its items."""
        if points.own_rows is None or schema.DISTANCE not in self._snapshot:
            return None
        return self._snapshot[schema.DISTANCE].take(points.own_rows)

    def _reached(self, points: QueryBatch, width: int, members: np.ndarray) -> RowsAndValues:
        """With repeats, and with at least `width` of the `members`."""
        if (exact := self._exact(points)) is not None:
            return np.tile(members, (len(exact), 1)), exact[:, members]
        assert points.hits
        rows, distances = points.hits
        theirs, steps = self._neighbours(rows[:, :MAX_EXPANDED_NEIGHBOURS])
        # As for imported lists: two steps are at right angles, and what is not reached is far.
        steps = np.hypot(distances[:, :MAX_EXPANDED_NEIGHBOURS, None], steps).reshape(len(rows), -1)
        steps = np.maximum(
            steps, np.where(distances < _FARTHEST_HITS, distances, 0).max(1)[:, None]
        )
        # Consecutive rows are near each other.
        around = np.searchsorted(members, rows[:, :1]) - width // 2 + np.arange(width + 1)
        last = steps.max(axis=1, where=steps < _FARTHEST_HITS, initial=1, keepdims=True)
        far = np.broadcast_to(PADDING_DISTANCE_FACTOR * last, around.shape)
        reached = [rows, theirs.reshape(len(rows), -1), members[around % len(members)]]
        return np.hstack(reached), np.hstack([distances, steps, far], dtype=np.float32)

    def nearest(
        self, points: QueryBatch, width: int, passing: RowFilter | None = None
    ) -> RowsAndValues:
        (marks, members), count = passing or self._all, len(points.features)
        found = np.empty((count, width), np.int32), np.empty((count, width), np.float32)
        dense = len(members) * (schema.DISTANCE in self._snapshot)
        size = _PAIRS_AT_ONCE // (MAX_EXPANDED_NEIGHBOURS * self._lists.width + width + dense) + 1
        for batch in split_slices(count, size):
            rows, distances = self._reached(some := points.select(batch), width, members)
            order, distances = sort_ascending(distances)
            wanted = mark_first_occurrences(rows := take_along_rows(rows, order)) & marks[rows]
            if some.own_rows is not None:
                wanted &= rows != some.own_rows[:, None]
            places = first_true_columns(wanted, width)
            found[0][batch], found[1][batch] = (
                take_along_rows(rows, places),
                take_along_rows(distances, places),
            )
        return found

    def distances(
        self, points: QueryBatch, rows: np.ndarray, known: RowsAndValues | None = None
    ) -> np.ndarray:
        """NaN for a row that is not among the hits."""
        if (exact := self._exact(points)) is not None:
            return take_along_rows(exact, rows)
        assert points.hits
        return look_up_distances(points.hits, rows)
