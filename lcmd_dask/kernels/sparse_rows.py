"""Arithmetic on sparse rows that are kept as lists of (item, value) of one width."""

import numpy as np

from lcmd_dask.kernels.hashtable import claim_slot, find_slot, new_hash_keys
from lcmd_dask.kernels.jit import kernel
from lcmd_dask.kernels.simd import LANES, prefetch, simd_add_scaled, simd_store_scaled, simd_zero
from lcmd_dask.kernels.topk import descending_key, key_index, partition_smallest

_LISTS_AHEAD = 4
_A_CACHE_LINE = 16
_SLOTS_AN_ENTRY = 32


@kernel
def blend_lists(
    slots: np.ndarray,
    shares: np.ndarray,
    items: np.ndarray,
    values: np.ndarray,
    squared: bool,
    width: int,
) -> tuple[np.ndarray, np.ndarray]:
    """The `width` largest entries of Σ_e shares[i, e] · list slots[i, e], for each i.

    The values are `squared` first if that is asked for. A short result is filled up with
    item 0 at value 0.
    """
    out_items = np.zeros((len(slots), width), np.int32)
    out_values = np.zeros((len(slots), width), np.float32)
    used = np.empty(slots.shape[1] * items.shape[1] + 1, np.uint64)
    table = new_hash_keys(2 * len(used))
    totals, reached = np.zeros(len(table), np.float32), np.empty(len(used), np.int32)
    sums, keys = np.empty(len(used), np.float32), np.empty(len(used), np.uint64)
    bits = sums.view(np.uint32)
    for i in range(len(slots)):
        end = np.uint64(0)
        for e in range(slots.shape[1]):
            if shares[i, e] > 0:
                own_items, own_values = items[slots[i, e]], values[slots[i, e]]
                for p in range(len(own_items)):
                    value = own_values[p]
                    added = np.float32(shares[i, e] * (value * value if squared else value))
                    if added > 0:
                        used[end] = slot = claim_slot(table, own_items[p])
                        end += np.uint64(totals[slot] == 0)
                        totals[slot] += added
        count = int(np.int64(end))
        for p in range(count):
            slot = used[p]
            reached[p], sums[p], table[slot], totals[slot] = table[slot] - 1, totals[slot], 0, 0
            keys[p] = descending_key(bits[p], p)
        if count > width:
            partition_smallest(keys, count, width)
        for p in range(min(count, width)):
            place = key_index(keys[p])
            out_items[i, p], out_values[i, p] = reached[place], sums[place]
    return out_items, out_values


@kernel
def _enter(items: np.ndarray, values: np.ndarray, keys: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """Put a list into an empty hash table. Returns the slots, to empty it again."""
    used = np.empty(len(items), np.int64)
    for p in range(len(items)):
        used[p] = claim_slot(keys, items[p])
        sums[used[p]] += values[p]
    return used


@kernel
def sparse_dot_products(
    own_items: np.ndarray,
    own_values: np.ndarray,
    wanted: np.ndarray,
    slots: np.ndarray,
    items: np.ndarray,
    values: np.ndarray,
) -> np.ndarray:
    """The dot product of own list i with the list at slots[i, j], where wanted[i, j]; else 0."""
    products, width = np.zeros(slots.shape, np.float32), items.shape[1]
    # Each item has one slot, so that looking it up has no branch and vectorises. The few own
    # items that find theirs taken are `displaced`, and are looked for in every list.
    keys = new_hash_keys(_SLOTS_AN_ENTRY * own_items.shape[1] - 1).view(np.int32)
    sums, mask = np.zeros(len(keys), np.float32), np.uint32(len(keys) - 1)
    displaced, places = np.empty(own_items.shape[1], np.int64), np.empty(slots.shape[1], np.int64)
    for i in range(len(slots)):
        clashes, count = 0, 0
        for p in range(own_items.shape[1]):
            slot = np.uint32(own_items[i, p]) & mask
            if not sums[slot] or keys[slot] == own_items[i, p]:
                keys[slot], sums[slot] = own_items[i, p], sums[slot] + own_values[i, p]
            else:
                displaced[clashes], clashes = p, clashes + (own_values[i, p] != 0)
        for j in range(slots.shape[1]):
            places[count], count = j, count + wanted[i, j]
        for number in range(count):
            ahead = slots[i, places[min(number + _LISTS_AHEAD, count - 1)]]
            for p in range(0, width, _A_CACHE_LINE):
                prefetch(items, ahead, p)
                prefetch(values, ahead, p)
            row, total = np.uint64(slots[i, places[number]]), np.float32(0)
            for p in range(width):
                slot = np.uint32(np.uint32(items[row, p]) & mask)
                total += np.float32(keys[slot] == items[row, p]) * sums[slot] * values[row, p]
            for clash in range(clashes):
                item, value = own_items[i, displaced[clash]], own_values[i, displaced[clash]]
                for p in range(width):
                    total += np.float32(items[row, p] == item) * value * values[row, p]
            products[i, places[number]] = total
        for p in range(own_items.shape[1]):
            sums[np.uint32(own_items[i, p]) & mask] = 0
    return products


@kernel
def _sum_in_lanes(
    slots: np.ndarray, shares: np.ndarray, points: np.ndarray, sums: np.ndarray
) -> None:
    panel, out, pieces = points.reshape(-1, LANES), sums.reshape(-1, LANES), sums.shape[1] // LANES
    for i in range(len(slots)):
        for piece in range(pieces):
            total = simd_zero()
            for e in range(slots.shape[1]):
                total = simd_add_scaled(total, shares[i, e], panel, slots[i, e] * pieces + piece)
            simd_store_scaled(out, i * pieces + piece, np.float32(1), total)


@kernel
def weighted_sums(slots: np.ndarray, shares: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Σ_e shares[i, e] · points[slots[i, e]], for each i."""
    sums = np.zeros((len(slots), points.shape[1]), np.float32)
    if points.shape[1] % LANES == 0:
        _sum_in_lanes(slots, shares, np.ascontiguousarray(points), sums)
        return sums
    for i in range(len(slots)):
        total = sums[i]
        for e in range(slots.shape[1]):
            point, share = points[slots[i, e]], shares[i, e]
            for column in range(len(total)):
                total[column] += share * point[column]
    return sums


@kernel
def look_up_values(items: np.ndarray, values: np.ndarray, asked: np.ndarray) -> np.ndarray:
    """The value of asked[i, j] in list i; 0 where it is absent."""
    found, keys = np.empty(asked.shape, np.float32), new_hash_keys(4 * items.shape[1])
    sums = np.zeros(len(keys), np.float32)
    for i in range(len(items)):
        used = _enter(items[i], values[i], keys, sums)
        for j in range(asked.shape[1]):
            found[i, j] = sums[find_slot(keys, asked[i, j])]
        keys[used], sums[used] = 0, 0
    return found


@kernel
def mark_first_occurrences(items: np.ndarray) -> np.ndarray:
    """Marks the entries whose item has not come earlier in their row."""
    first, keys = np.empty(items.shape, np.bool_), new_hash_keys(4 * items.shape[1])
    for i in range(len(items)):
        keys[:] = 0
        for p in range(items.shape[1]):
            slot = find_slot(keys, items[i, p])
            first[i, p], keys[slot] = not keys[slot], items[i, p] + 1
    return first


@kernel
def drop_from_lists(
    owners: np.ndarray, items: np.ndarray, values: np.ndarray, dropped: np.ndarray, filler: float
) -> None:
    """Close up each list over its `dropped` entries, and pad it with its owner at `filler`."""
    for i in range(len(items)):
        if dropped[i].any():
            end = np.uint64(0)
            for p in range(items.shape[1]):
                items[i, end], values[i, end] = items[i, p], values[i, p]
                end += np.uint64(not dropped[i, p])
            items[i, end:], values[i, end:] = owners[i], filler


@kernel
def insert_into_lists(
    owners: np.ndarray,
    items: np.ndarray,
    values: np.ndarray,
    lists: np.ndarray,
    new_items: np.ndarray,
    new_values: np.ndarray,
    sign: float,
) -> None:
    """Put new_items[i] in its place in list lists[i], along which `sign` · value rises.

    It comes after its equals, and before the padding. What no longer fits is cut off.
    """
    for i in range(len(lists)):
        own_items, own_values, value = items[lists[i]], values[lists[i]], new_values[i]
        place = len(own_items)
        while place and (
            own_items[place - 1] == owners[lists[i]] or sign * value < sign * own_values[place - 1]
        ):
            if place < len(own_items):
                own_items[place], own_values[place] = own_items[place - 1], own_values[place - 1]
            place -= 1
        if place < len(own_items):
            own_items[place], own_values[place] = new_items[i], value


@kernel
def weighted_majority_vote(labels: np.ndarray, weights: np.ndarray, voters: int) -> np.ndarray:
    """The heaviest label among each row's first `voters` that are not −1; −1 where none is."""
    winners = np.full(len(labels), -1, np.int32)
    for i in range(len(labels)):
        places, best = np.flatnonzero(labels[i] >= 0)[:voters], -1.0
        for a in places:
            total = 0.0
            for b in places:
                total += weights[i, b] * (labels[i, b] == labels[i, a])
            if total > best:
                winners[i], best = labels[i, a], total
    return winners
