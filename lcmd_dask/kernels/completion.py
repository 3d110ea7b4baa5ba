"""Fill up neighbour lists that came too short. Entries of −1 mark the end of a list."""

import numpy as np

from lcmd_dask.kernels.jit import kernel
from lcmd_dask.kernels.places import claim_slot, find_slot, new_hash_keys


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
