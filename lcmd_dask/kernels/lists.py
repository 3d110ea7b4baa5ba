"""Arithmetic on sparse rows that are kept as lists of (item, value) of one width.

`scratch` has a zero for every item of the collection, before and after a call.
"""

import numpy as np

from lcmd_dask.kernels.jit import kernel
from lcmd_dask.kernels.lanes import prefetch
from lcmd_dask.kernels.selection import falling_key, keep_smallest, key_number

_LISTS_AHEAD = 4
_A_CACHE_LINE = 16


@kernel
def blend_lists(
    slots: np.ndarray,
    shares: np.ndarray,
    items: np.ndarray,
    values: np.ndarray,
    squared: bool,
    width: int,
    scratch: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The `width` largest entries of Σ_e shares[i, e] · list slots[i, e], for each i.

    The values are `squared` first if that is asked for. A short result is filled up with
    item 0 at value 0.
    """
    out_items = np.zeros((len(slots), width), np.int32)
    out_values = np.zeros((len(slots), width), np.float32)
    reached = np.empty(slots.shape[1] * items.shape[1] + 1, np.int32)
    sums, keys = np.empty(len(reached), np.float32), np.empty(len(reached), np.uint64)
    bits = sums.view(np.uint32)
    for i in range(len(slots)):
        end = np.uint64(0)
        for e in range(slots.shape[1]):
            if shares[i, e] > 0:
                own_items, own_values = items[slots[i, e]], values[slots[i, e]]
                for p in range(len(own_items)):
                    item, value = np.uint32(own_items[p]), own_values[p]
                    added = shares[i, e] * (value * value if squared else value)
                    before = scratch[item]
                    scratch[item] = before + added
                    reached[end] = item
                    end += np.uint64((before == 0) & (scratch[item] > 0))
        count = int(np.int64(end))
        for p in range(count):
            sums[p], scratch[reached[p]] = scratch[reached[p]], 0
            keys[p] = falling_key(bits[p], p)
        if count > width:
            keep_smallest(keys, count, width)
        for p in range(min(count, width)):
            place = key_number(keys[p])
            out_items[i, p], out_values[i, p] = reached[place], sums[place]
    return out_items, out_values


@kernel
def list_products(
    own_items: np.ndarray,
    own_values: np.ndarray,
    wanted: np.ndarray,
    slots: np.ndarray,
    items: np.ndarray,
    values: np.ndarray,
    scratch: np.ndarray,
) -> np.ndarray:
    """The dot product of own list i with the list at slots[i, j], where wanted[i, j]; else 0."""
    products = np.zeros(slots.shape, np.float32)
    for i in range(len(slots)):
        for p in range(own_items.shape[1]):
            scratch[own_items[i, p]] += own_values[i, p]
        places = np.flatnonzero(wanted[i])
        for number, j in enumerate(places):
            ahead = slots[i, places[min(number + _LISTS_AHEAD, len(places) - 1)]]
            for p in range(0, items.shape[1], _A_CACHE_LINE):
                prefetch(items, ahead, p)
                prefetch(values, ahead, p)
            their_items = items[slots[i, j]]
            their_values = values[slots[i, j]]
            total = np.float32(0)
            for p in range(len(their_items)):
                total += scratch[np.uint32(their_items[p])] * their_values[p]
            products[i, j] = total
        scratch[own_items[i]] = 0
    return products


@kernel
def list_values(
    items: np.ndarray, values: np.ndarray, asked: np.ndarray, scratch: np.ndarray
) -> np.ndarray:
    """The value of asked[i, j] in list i; 0 where it is absent."""
    found = np.empty(asked.shape, np.float32)
    for i in range(len(items)):
        for p in range(items.shape[1]):
            scratch[items[i, p]] += values[i, p]
        found[i], scratch[items[i]] = scratch[asked[i]], 0
    return found


@kernel
def first_mentions(items: np.ndarray, scratch: np.ndarray) -> np.ndarray:
    """Marks the entries whose item has not come earlier in their row."""
    first = np.empty(items.shape, np.bool_)
    for i in range(len(items)):
        for p in range(items.shape[1]):
            first[i, p] = not scratch[items[i, p]]
            scratch[items[i, p]] = 1
        scratch[items[i]] = 0
    return first


@kernel
def drop_from_lists(
    first: int, items: np.ndarray, values: np.ndarray, live: np.ndarray, filler: float
) -> tuple[np.ndarray, int]:
    """Close up each list over the items that are not live. Returns lengths, and how many went.

    List i belongs to item `first` + i, which is what pads it, at the value `filler`.
    """
    lengths, dropped = np.empty(len(items), np.int32), 0
    for i in range(len(items)):
        own_items, own_values, length, dead = items[i], values[i], items.shape[1], 0
        while length and own_items[length - 1] == first + i:
            length -= 1
        for p in range(length):
            dead += not live[np.uint32(own_items[p])]
        lengths[i], dropped, end = length - dead, dropped + dead, np.uint64(0)
        if dead:
            for p in range(length):
                item = own_items[p]
                own_items[end], own_values[end] = item, own_values[p]
                end += np.uint64(live[np.uint32(item)])
            own_items[lengths[i] :], own_values[lengths[i] :] = first + i, filler
    return lengths, dropped


@kernel
def insert_into_lists(
    items: np.ndarray,
    values: np.ndarray,
    lengths: np.ndarray,
    lists: np.ndarray,
    new_items: np.ndarray,
    new_values: np.ndarray,
    sign: float,
) -> int:
    """Put new_items[i] in its place in list lists[i], along which `sign` · value rises.

    An item that would come last is left out: others, which were cut off, may belong before it.
    Returns how many went in.
    """
    inserted = 0
    for i in range(len(lists)):
        own_items, own_values, length = items[lists[i]], values[lists[i]], lengths[lists[i]]
        value = new_values[i]
        if not length or sign * value >= sign * own_values[length - 1]:
            continue
        place = min(length, len(own_items) - 1)
        lengths[lists[i]] = place + 1
        while place and sign * value < sign * own_values[place - 1]:
            own_items[place], own_values[place] = own_items[place - 1], own_values[place - 1]
            place -= 1
        own_items[place], own_values[place] = new_items[i], value
        inserted += 1
    return inserted


@kernel
def vote(labels: np.ndarray, weights: np.ndarray, voters: int) -> np.ndarray:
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
