"""Use neighbour lists from another search engine in place of features.

A build needs lists of one fixed width. An imported list that is too short is extended with the
neighbours of its neighbours. If that is not enough, it is padded with random items, which are given
a large distance. Missing entries are marked −1 until they are filled. The distance over two hops is
estimated as √(d₁² + d₂²), because two steps are nearly at right angles in many dimensions.

A store made from such lists has no features to search. A query therefore arrives as its *hits*, the
neighbours that the other engine found for it, which `HitSearch` extends in the same way.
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

# A list is extended through this many of its first entries, in up to this many rounds.
_MAX_FIRST_HOPS = 16
_MAX_EXTENSION_ROUNDS = 6
# Padding lies at this multiple of a list's last distance, too far to get an edge or a score.
_PADDING_FACTOR = 1000
# Imported distances are clipped to this, so that their squares stay finite in float32.
_MAX_DISTANCE = 1e15
# Entries lost to removals are read at `schema.PADDING_DISTANCE`. A query clips that to this value,
# for the same reason.
_UNUSED_DISTANCE = np.float32(1e18)
# Queries are batched so that a batch has about this many candidates in all.
_CANDIDATES_PER_BATCH = 1 << 20


def import_neighbour_lists(
    context: BuildContext, imported: StoreArray, columns: Mapping[str, ItemColumn], width: int
) -> tuple[Snapshot, float]:
    """Turn imported lists into full lists of `width` neighbours, in store order.

    The left half of `imported` has the neighbours' row numbers, or −1, and the right half has their
    distances. Return a snapshot with the lists and the items' `columns`. Also return the typical
    distance, by which the lists' distances have been divided.
    """
    scale = typical_distance(np.hsplit(imported.read(range(context.block_size)), 2)[1])
    lists = context.create_lists("imported", width)
    n_missing = sum(context.map_blocks("neighbours", _copy_block, imported, scale, lists))
    tables = lists.as_tables(schema.NEIGHBOURS) | write_in_input_order(context, columns)
    # Reorder before extending, so that the lists of a block's neighbours lie close together.
    snapshot = reorder_by_graph(context, context.empty_snapshot.with_changes(tables))
    lists = _complete_lists(context, snapshot.lists(schema.NEIGHBOURS), n_missing)
    return snapshot.with_changes(lists.as_tables(schema.NEIGHBOURS)), scale


def _copy_block(imported: StoreArray, scale: float, out: ListTable, rows: range) -> int:
    """Copy a block of lists, cut or padded to the width of `out`, and count its missing entries."""
    neighbours, distances = (half[:, : out.width] for half in np.hsplit(imported.read(rows), 2))
    padding = ((0, 0), (0, out.width - neighbours.shape[1]))
    neighbours = np.pad(neighbours, padding, constant_values=-1)
    out.write(rows.start, neighbours, np.pad(np.minimum(distances / scale, _MAX_DISTANCE), padding))
    return int((neighbours < 0).sum())


def _complete_lists(context: BuildContext, lists: ListTable, n_missing: int) -> ListTable:
    """Extend the lists for as long as that fills missing entries, and then pad what is left."""
    if not n_missing:
        return lists
    for number in range(_MAX_EXTENSION_ROUNDS):
        extended = context.create_lists(f"imported-{number}", lists.width)
        counts = context.map_blocks(
            "neighbours", _extend_block, lists, context.halo_bytes, extended, part=number
        )
        lists = extended
        if sum(counts) == 0:
            return lists
        if sum(counts) == n_missing:
            break
        n_missing = sum(counts)
    padded = context.create_lists(schema.NEIGHBOURS, lists.width)
    context.map_blocks("neighbours", _pad_block, lists, context.settings.seed, padded, part="pad")
    return padded


def _extend_block(lists: ListTable, halo_bytes: int, out: ListTable, rows: range) -> int:
    """Extend a block's short lists by one hop, and count the entries that are still missing."""
    neighbours, distances = lists.read(rows)
    is_short = neighbours[:, -1:] < 0
    # Row 0 is a placeholder for missing entries, and for all entries of a list that is full.
    first_hops = np.where(is_short, neighbours[:, :_MAX_FIRST_HOPS].clip(0), 0)
    for part, halo, positions in iter_halo_batches(first_hops, halo_bytes // lists.row_bytes):
        first_row = rows[part].start
        _extend_lists(first_row, neighbours[part], distances[part], positions, *lists.take(halo))
    out.write(rows.start, neighbours, distances)
    return int((neighbours < 0).sum())


def _pad_block(lists: ListTable, seed: int, out: ListTable, rows: range) -> None:
    neighbours, distances = lists.read(rows)
    if neighbours.min() < 0:
        # Pad at random. Padding in row order would inflate the accuracy of data sorted by class.
        n_items = len(lists.rows)
        rng = np.random.default_rng([seed, rows.start])
        pool = rng.choice(n_items, min(len(rows) + out.width, n_items), replace=False)
        _pad_lists(rows.start, neighbours, distances, pool, _PADDING_FACTOR)
    out.write(rows.start, neighbours, distances)


@kernel
def _reset_table(keys: np.ndarray, owner: int, neighbours: np.ndarray) -> None:
    """Make a hash table hold exactly a list's owner and its neighbours."""
    keys[:] = 0
    claim_slot(keys, owner)
    for row in neighbours:
        claim_slot(keys, row)


@kernel
def _extend_lists(
    first_row: int,
    neighbours: np.ndarray,
    distances: np.ndarray,
    positions: np.ndarray,
    halo_neighbours: np.ndarray,
    halo_distances: np.ndarray,
) -> None:
    """Append the nearest items that are two hops away to each short list, in place.

    List i belongs to row `first_row` + i. The `halo_` arrays hold the neighbours' own lists, with
    the list of neighbours[i, e] at positions[i, e]. No appended distance is less than the last
    distance already in the list.
    """
    width = neighbours.shape[1]
    reached_slots = np.empty(positions.shape[1] * halo_neighbours.shape[1], np.int64)
    keys = new_hash_keys(2 * (len(reached_slots) + width))
    shortest = np.empty(len(keys), np.float32)
    for i in range(len(neighbours)):
        length = (neighbours[i] >= 0).sum()
        if length in (0, width):
            continue
        _reset_table(keys, first_row + i, neighbours[i, :length])
        n_reached = 0
        for e in range(min(length, positions.shape[1])):
            for p in range(halo_neighbours.shape[1]):
                row = halo_neighbours[positions[i, e], p]
                if row >= 0:
                    slot = find_slot(keys, row)
                    if not keys[slot]:
                        keys[slot] = row + 1  # A key of 0 marks a free slot.
                        shortest[slot] = np.inf
                        reached_slots[n_reached] = slot
                        n_reached += 1
                    two_hops = np.hypot(distances[i, e], halo_distances[positions[i, e], p])
                    shortest[slot] = min(shortest[slot], two_hops)
        reached = reached_slots[:n_reached]
        nearest = reached[np.argsort(shortest[reached], kind="mergesort")[: width - length]]
        stop = length + len(nearest)
        neighbours[i, length:stop] = keys[nearest] - 1
        distances[i, length:stop] = np.maximum(shortest[nearest], distances[i, length - 1])


@kernel
def _pad_lists(
    first_row: int, neighbours: np.ndarray, distances: np.ndarray, pool: np.ndarray, factor: float
) -> None:
    """Fill each short list from a `pool` of rows, at `factor` times its last distance or more."""
    width = neighbours.shape[1]
    keys = new_hash_keys(2 * width)
    for i in range(len(neighbours)):
        length = (neighbours[i] >= 0).sum()
        padding_distance = factor * max(distances[i, length - 1] if length else 1, 1)
        _reset_table(keys, first_row + i, neighbours[i, :length])
        # Each list starts at another place in the pool.
        cursor = first_row + i
        while length < width:
            cursor = (cursor + 1) % len(pool)
            if not keys[find_slot(keys, pool[cursor])]:
                neighbours[i, length] = pool[cursor]
                distances[i, length] = padding_distance
                length += 1


class HitSearch:
    """The counterpart of `FeatureSearch` for queries that are given as lists of hits.

    A query's nearest items are its hits, then their stored neighbours, and then items that are near
    in store order. If the query is a stored item and the store has a full distance matrix, that
    matrix is used instead. Up to `budget` bytes of the stored lists are cached.
    """

    def __init__(self, snapshot: Snapshot, budget: int) -> None:
        self._snapshot = snapshot
        self._live = RowFilter.from_mask(snapshot.live_mask())
        self._lists = CachedListTable(snapshot.lists(schema.NEIGHBOURS), budget)

    def queries_from_rows(self, rows: np.ndarray) -> QueryBatch:
        """Return some of the store's items as queries, whose hits are their stored neighbours."""
        return QueryBatch(np.empty((len(rows), 0), np.float32), {}, rows, self._stored_lists(rows))

    def nearest(
        self, batch: QueryBatch, width: int, row_filter: RowFilter | None = None
    ) -> RowsAndValues:
        """Return each query's `width` nearest rows that pass the filter, and their distances."""
        allowed = self._live if row_filter is None else row_filter
        n_queries = len(batch.features)
        nearest_rows = np.empty((n_queries, width), np.int32)
        nearest_distances = np.empty((n_queries, width), np.float32)
        n_candidates = _MAX_FIRST_HOPS * self._lists.width + width
        if schema.DISTANCE in self._snapshot:
            n_candidates += len(allowed.rows)
        for part in split_slices(n_queries, _CANDIDATES_PER_BATCH // n_candidates + 1):
            queries = batch.select(part)
            rows, distances = self._candidates(queries, width, allowed.rows)
            order, distances = sort_ascending(distances)
            rows = take_along_rows(rows, order)
            is_eligible = mark_first_occurrences(rows) & allowed.mask[rows]
            if queries.own_rows is not None:
                is_eligible &= rows != queries.own_rows[:, None]
            columns = first_true_columns(is_eligible, width)
            nearest_rows[part] = take_along_rows(rows, columns)
            nearest_distances[part] = take_along_rows(distances, columns)
        return nearest_rows, nearest_distances

    def distances(
        self, batch: QueryBatch, rows: np.ndarray, known: RowsAndValues | None = None
    ) -> np.ndarray:
        """Return the distance from query i to rows[i, j], or NaN if that row is not a hit.

        `known` is ignored. It is there to match `FeatureSearch.distances`.
        """
        matrix_rows = self._matrix_rows(batch)
        if matrix_rows is not None:
            return take_along_rows(matrix_rows, rows)
        assert batch.hits
        return look_up_distances(batch.hits, rows)

    def _stored_lists(self, rows: np.ndarray) -> RowsAndValues:
        positions, neighbours, distances = self._lists.locate(rows)
        return neighbours[positions], np.minimum(distances[positions], _UNUSED_DISTANCE)

    def _matrix_rows(self, batch: QueryBatch) -> np.ndarray | None:
        """Return the queries' rows of the store's distance matrix, or None if there are none."""
        if batch.own_rows is None or schema.DISTANCE not in self._snapshot:
            return None
        return self._snapshot[schema.DISTANCE].take(batch.own_rows)

    def _candidates(self, batch: QueryBatch, width: int, allowed_rows: np.ndarray) -> RowsAndValues:
        """Return unsorted rows and distances, with repeats, that include `width` allowed rows."""
        matrix_rows = self._matrix_rows(batch)
        if matrix_rows is not None:
            return np.tile(allowed_rows, (len(matrix_rows), 1)), matrix_rows[:, allowed_rows]
        assert batch.hits
        hits, hit_distances = batch.hits

        # The hits' neighbours, none of which is put before the farthest hit.
        hop_rows, hop_distances = self._stored_lists(hits[:, :_MAX_FIRST_HOPS])
        hop_rows = hop_rows.reshape(len(hits), -1)
        hop_distances = np.hypot(hit_distances[:, :_MAX_FIRST_HOPS, None], hop_distances)
        farthest_hit = np.where(hit_distances < _UNUSED_DISTANCE, hit_distances, 0).max(axis=1)
        hop_distances = np.maximum(hop_distances.reshape(len(hits), -1), farthest_hit[:, None])

        # Padding from around the first hit, since consecutive rows are near each other.
        window = np.searchsorted(allowed_rows, hits[:, :1]) - width // 2 + np.arange(width + 1)
        padding_rows = allowed_rows[window % len(allowed_rows)]
        is_used = hop_distances < _UNUSED_DISTANCE
        farthest_hop = hop_distances.max(axis=1, where=is_used, initial=1, keepdims=True)
        padding_distances = np.broadcast_to(_PADDING_FACTOR * farthest_hop, window.shape)
        return (
            np.hstack([hits, hop_rows, padding_rows]),
            np.hstack([hit_distances, hop_distances, padding_distances], dtype=np.float32),
        )
