"""Arithmetic on sparse vectors that are stored as fixed-width lists of (item, value) entries.

The store keeps neighbours, diffusion vectors and rankings in this form: an int32 array `items` and
a float32 array `values`, both of shape (lists, width). Queries are scored by blending and
multiplying such lists, and updates edit them in place. An argument called `sources` holds row
numbers of those two arrays. A stored list is padded with its *owner*, the item that it belongs to.
"""

import numpy as np

from lcmd_dask.kernels.hashtable import claim_slot, find_slot, new_hash_keys
from lcmd_dask.kernels.jit import kernel
from lcmd_dask.kernels.simd import (
    LANES,
    VALUES_PER_CACHE_LINE,
    prefetch,
    simd_add_scaled,
    simd_store_scaled,
    simd_zero,
)
from lcmd_dask.kernels.topk import descending_key, key_index, partition_smallest

# How many lists ahead a loop over scattered lists prefetches.
_PREFETCH_LISTS = 4
# The table of `sparse_dot_products` has many slots per query entry, so that few items collide.
_SLOTS_PER_ENTRY = 32


@kernel
def blend_lists(
    sources: np.ndarray,
    weights: np.ndarray,
    items: np.ndarray,
    values: np.ndarray,
    squared: bool,
    width: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return for each i the `width` largest entries of Σₑ weights[i, e] · (list sources[i, e]).

    The lists' values are squared first if `squared`. The resulting items and values have shape
    (len(sources), width), in no particular order, and are padded with item 0 at value 0.
    """
    out_items = np.zeros((len(sources), width), np.int32)
    out_values = np.zeros((len(sources), width), np.float32)
    capacity = sources.shape[1] * items.shape[1] + 1
    # A hash table of running totals, and a list of its occupied slots.
    table = new_hash_keys(2 * capacity)
    totals = np.zeros(len(table), np.float32)
    used_slots = np.empty(capacity, np.uint64)
    # The entries of one finished sum.
    sum_items = np.empty(capacity, np.int32)
    sum_values = np.empty(capacity, np.float32)
    sum_bits = sum_values.view(np.uint32)
    sort_keys = np.empty(capacity, np.uint64)
    for i in range(len(sources)):
        n_used = np.uint64(0)
        for e in range(sources.shape[1]):
            if weights[i, e] > 0:
                list_items, list_values = items[sources[i, e]], values[sources[i, e]]
                for p in range(len(list_items)):
                    value = list_values[p]
                    term = np.float32(weights[i, e] * (value * value if squared else value))
                    if term > 0:
                        slot = claim_slot(table, list_items[p])
                        used_slots[n_used] = slot
                        n_used += np.uint64(totals[slot] == 0)
                        totals[slot] += term
        count = int(np.int64(n_used))
        # Move the entries out, which leaves the table empty for the next sum.
        for p in range(count):
            slot = used_slots[p]
            sum_items[p] = table[slot] - 1  # A key is its item + 1.
            sum_values[p] = totals[slot]
            table[slot] = 0
            totals[slot] = 0
            sort_keys[p] = descending_key(sum_bits[p], p)
        if count > width:
            partition_smallest(sort_keys, count, width)
        for p in range(min(count, width)):
            entry = key_index(sort_keys[p])
            out_items[i, p] = sum_items[entry]
            out_values[i, p] = sum_values[entry]
    return out_items, out_values


@kernel
def sparse_dot_products(
    query_items: np.ndarray,
    query_values: np.ndarray,
    wanted: np.ndarray,
    sources: np.ndarray,
    items: np.ndarray,
    values: np.ndarray,
) -> np.ndarray:
    """Return the dot product of query list i and list sources[i, j] where wanted[i, j], else 0."""
    products = np.zeros(sources.shape, np.float32)
    width = items.shape[1]
    # The query goes into a direct-mapped table: an item has only one possible slot, so a lookup has
    # no branch and vectorises. The few entries that collide are searched for in every list.
    table_items = new_hash_keys(_SLOTS_PER_ENTRY * query_items.shape[1] - 1).view(np.int32)
    table_values = np.zeros(len(table_items), np.float32)
    mask = np.uint32(len(table_items) - 1)
    collided = np.empty(query_items.shape[1], np.int64)
    wanted_columns = np.empty(sources.shape[1], np.int64)
    for i in range(len(sources)):
        n_collided = 0
        for p in range(query_items.shape[1]):
            slot = np.uint32(query_items[i, p]) & mask
            if not table_values[slot] or table_items[slot] == query_items[i, p]:
                table_items[slot] = query_items[i, p]
                table_values[slot] += query_values[i, p]
            else:
                collided[n_collided] = p
                n_collided += query_values[i, p] != 0
        n_wanted = 0
        for j in range(sources.shape[1]):
            wanted_columns[n_wanted] = j
            n_wanted += wanted[i, j]
        for w in range(n_wanted):
            upcoming = sources[i, wanted_columns[min(w + _PREFETCH_LISTS, n_wanted - 1)]]
            for p in range(0, width, VALUES_PER_CACHE_LINE):
                prefetch(items, upcoming, p)
                prefetch(values, upcoming, p)
            row = np.uint64(sources[i, wanted_columns[w]])
            total = np.float32(0)
            for p in range(width):
                slot = np.uint32(np.uint32(items[row, p]) & mask)
                is_match = np.float32(table_items[slot] == items[row, p])
                total += is_match * table_values[slot] * values[row, p]
            for c in range(n_collided):
                item, value = query_items[i, collided[c]], query_values[i, collided[c]]
                for p in range(width):
                    total += np.float32(items[row, p] == item) * value * values[row, p]
            products[i, wanted_columns[w]] = total
        for p in range(query_items.shape[1]):
            table_values[np.uint32(query_items[i, p]) & mask] = 0
    return products


@kernel
def weighted_sums(sources: np.ndarray, weights: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return Σₑ weights[i, e] · points[sources[i, e]] for each i, where `points` is dense."""
    sums = np.zeros((len(sources), points.shape[1]), np.float32)
    if points.shape[1] % LANES == 0:
        _weighted_sums_simd(sources, weights, np.ascontiguousarray(points), sums)
        return sums
    for i in range(len(sources)):
        total = sums[i]
        for e in range(sources.shape[1]):
            point = points[sources[i, e]]
            weight = weights[i, e]
            for column in range(len(total)):
                total[column] += weight * point[column]
    return sums


@kernel
def _weighted_sums_simd(
    sources: np.ndarray, weights: np.ndarray, points: np.ndarray, sums: np.ndarray
) -> None:
    """Fill `sums` for `weighted_sums`, where each point is a whole number of SIMD vectors."""
    vectors, out = points.reshape(-1, LANES), sums.reshape(-1, LANES)
    n_vectors = sums.shape[1] // LANES
    for i in range(len(sources)):
        for v in range(n_vectors):
            total = simd_zero()
            for e in range(sources.shape[1]):
                total = simd_add_scaled(
                    total, weights[i, e], vectors, sources[i, e] * n_vectors + v
                )
            simd_store_scaled(out, i * n_vectors + v, np.float32(1), total)


@kernel
def _add_to_table(
    items: np.ndarray, values: np.ndarray, keys: np.ndarray, sums: np.ndarray
) -> np.ndarray:
    """Add one list to a hash table, and return its slots, so that they can be emptied again."""
    used_slots = np.empty(len(items), np.int64)
    for p in range(len(items)):
        used_slots[p] = claim_slot(keys, items[p])
        sums[used_slots[p]] += values[p]
    return used_slots


@kernel
def look_up_values(items: np.ndarray, values: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the value of item targets[i, j] in list i: 0 if it is absent, the sum if repeated."""
    target_values = np.empty(targets.shape, np.float32)
    keys = new_hash_keys(4 * items.shape[1])
    sums = np.zeros(len(keys), np.float32)
    for i in range(len(items)):
        used_slots = _add_to_table(items[i], values[i], keys, sums)
        for j in range(targets.shape[1]):
            target_values[i, j] = sums[find_slot(keys, targets[i, j])]
        keys[used_slots] = 0
        sums[used_slots] = 0
    return target_values


@kernel
def mark_first_occurrences(items: np.ndarray) -> np.ndarray:
    """Return a mask of the entries whose item does not occur earlier in the same list."""
    is_first = np.empty(items.shape, np.bool_)
    keys = new_hash_keys(4 * items.shape[1])
    for i in range(len(items)):
        keys[:] = 0
        for p in range(items.shape[1]):
            item = items[i, p]
            slot = find_slot(keys, item)
            is_first[i, p] = not keys[slot]
            keys[slot] = item + 1
    return is_first


@kernel
def drop_from_lists(
    owners: np.ndarray, items: np.ndarray, values: np.ndarray, dropped: np.ndarray, filler: float
) -> None:
    """Remove the entries marked in `dropped`, and pad each list with entries (owner, `filler`)."""
    for i in range(len(items)):
        if dropped[i].any():
            end = np.uint64(0)
            for p in range(items.shape[1]):
                items[i, end], values[i, end] = items[i, p], values[i, p]
                end += np.uint64(not dropped[i, p])
            items[i, end:] = owners[i]
            values[i, end:] = filler


@kernel
def insert_into_lists(
    owners: np.ndarray,
    items: np.ndarray,
    values: np.ndarray,
    targets: np.ndarray,
    new_items: np.ndarray,
    new_values: np.ndarray,
    sign: float,
) -> None:
    """Insert each entry (new_items[i], new_values[i]) into the sorted list targets[i].

    Lists ascend if `sign` is 1, and descend if it is −1. An entry goes after those with an equal
    value, and before the padding. Whatever no longer fits is dropped.
    """
    for i in range(len(targets)):
        list_items, list_values = items[targets[i]], values[targets[i]]
        owner = owners[targets[i]]
        value = new_values[i]
        rank = len(list_items)
        while rank and (
            list_items[rank - 1] == owner or sign * value < sign * list_values[rank - 1]
        ):
            if rank < len(list_items):
                list_items[rank], list_values[rank] = list_items[rank - 1], list_values[rank - 1]
            rank -= 1
        if rank < len(list_items):
            list_items[rank], list_values[rank] = new_items[i], value


@kernel
def weighted_majority_vote(labels: np.ndarray, weights: np.ndarray, n_voters: int) -> np.ndarray:
    """Return for each row the label with the most weight among its first `n_voters` known labels.

    An unknown label is −1, and so is the result for a row without a known one.
    """
    winners = np.full(len(labels), -1, np.int32)
    for i in range(len(labels)):
        voters = np.flatnonzero(labels[i] >= 0)[:n_voters]
        best_total = -1.0
        for candidate in voters:
            total = 0.0
            for voter in voters:
                total += weights[i, voter] * (labels[i, voter] == labels[i, candidate])
            if total > best_total:
                winners[i] = labels[i, candidate]
                best_total = total
    return winners
