"""Hash tables of row numbers, so that no task needs a slot for every item of the collection.

`keys` holds row + 1, and 0 in a free slot. Values lie in an array beside it, and are 0 in a free
slot, so a row that is absent needs no test. A row starts at its own low bits: rows that are
neighbours lie together in the store, and so they do in the processor's cache.
"""

import numpy as np

from lcmd_dask.kernels.jit import kernel

_SPREAD = np.uint64(2654435761)
_ROOM = 4

# The bands of a table that are in memory: each band's slot from 1, or 0; the rows in a band; and
# a clock, followed by its time at each slot's last use.
CacheDirectory = tuple[np.ndarray, int, np.ndarray]
# Those, and the slots' rows.
CacheView = tuple[CacheDirectory, np.ndarray]


@kernel
def new_hash_keys(rows: int) -> np.ndarray:
    """For up to so many distinct rows."""
    size = 16
    while size <= rows:
        size *= 2
    return np.zeros(size, np.uint32)


@kernel
def find_slot(keys: np.ndarray, row: int) -> np.uint64:
    """The row's slot, or the free one that it would take."""
    mask, key = np.uint64(len(keys) - 1), np.uint32(row + 1)
    slot = np.uint64(key) & mask
    # One test, which seldom holds, for "neither this row nor free".
    while min(keys[slot] ^ key, keys[slot]):
        slot = (slot + (np.uint64(key) * _SPREAD >> np.uint64(16) | np.uint64(1))) & mask
    return slot


@kernel
def claim_slot(keys: np.ndarray, row: int) -> np.uint64:
    slot = find_slot(keys, row)
    keys[slot] = row + 1
    return slot


@kernel
def _collect(
    items: np.ndarray,
    most: int,
    keys: np.ndarray,
    places: np.ndarray,
    slots: np.ndarray,
    count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Replace the `count` members by up to `most` new ones. Returns those, and the items' places.

    It stops at the first item that has no room.
    """
    for slot in slots[:count]:
        keys[slot] = places[slot] = 0
    found, members, count = np.empty(len(items), np.int32), np.empty(most, np.int32), 0
    for i in range(len(items)):
        slot = find_slot(keys, items[i])
        if not places[slot]:
            if count == most:
                return members, found[:i]
            keys[slot], places[slot], slots[count] = items[i] + 1, count + 1, slot
            members[count] = items[i]
            count += 1
        found[i] = places[slot] - 1
    return members[:count].copy(), found


@kernel
def _look_up(items: np.ndarray, keys: np.ndarray, places: np.ndarray) -> np.ndarray:
    found = np.empty(len(items), np.int32)
    for i in range(len(items)):
        found[i] = places[find_slot(keys, items[i])] - 1
    return found


@kernel
def locate_cached_rows(rows: np.ndarray, bands: CacheDirectory) -> tuple[np.ndarray, bool]:
    """Each row's place among the slots' rows, and whether all have one."""
    (slots, height, used), places, whole = bands, np.empty(len(rows), np.int64), True
    now = used[0]
    for i in range(len(rows)):
        band, within = divmod(np.uint32(rows[i]), np.uint32(height))
        slot = slots[band] if band < len(slots) else 0
        places[i], whole, used[slot] = (slot - 1) * height + within, whole and slot > 0, now
    return places, whole


class RowHashMap:
    """Where each of some items, the `members`, stands among them."""

    def __init__(self, members: np.ndarray | None = None) -> None:
        self._make_room(1 << 14)
        if members is not None:
            self.assign(members)

    def _make_room(self, rows: int) -> None:
        self.keys = new_hash_keys(_ROOM * rows - 1)
        self.positions = np.zeros(len(self.keys), np.int32)
        self._slots = np.empty(len(self.keys) // _ROOM, np.int64)
        self.members = np.empty(0, np.int32)

    def assign(self, items: np.ndarray) -> np.ndarray:
        """Make the distinct items the members, in the order of their first mentions.

        Returns each item's place.
        """
        return self.assign_up_to(items, items.size).reshape(items.shape)

    def assign_up_to(self, items: np.ndarray, most: int) -> np.ndarray:
        """The same for as many of the flattened items as have `most` distinct ones."""
        flat = np.ascontiguousarray(items, np.int32).ravel()
        while True:
            table = self.keys, self.positions, self._slots, len(self.members)
            self.members, found = _collect(flat, min(most, len(self._slots)), *table)
            if len(found) == len(flat) or most <= len(self._slots):
                return found
            self._make_room(4 * len(self._slots))

    def lookup(self, items: np.ndarray) -> np.ndarray:
        """Each item's place, or −1."""
        flat = np.ascontiguousarray(items, np.int32).ravel()
        return _look_up(flat, self.keys, self.positions).reshape(items.shape)


def unique_with_inverse(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `np.unique` with its inverse; faster than sorting, where most rows repeat."""
    firsts = (places := RowHashMap()).assign(rows)
    return sort_members(places.members, firsts)


def sort_members(members: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The members in order, and the `places` as they then are."""
    order = np.argsort(members)
    ranks = np.empty(len(order), np.int32)
    ranks[order] = np.arange(len(order))
    return members[order], ranks.take(places)
