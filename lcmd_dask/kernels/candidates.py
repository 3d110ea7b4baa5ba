"""Grow the set of candidates that a group of nearby queries shares."""

import numpy as np

from lcmd_dask.kernels.jit import kernel
from lcmd_dask.kernels.lanes import prefetch
from lcmd_dask.kernels.places import claim_slot
from lcmd_dask.kernels.selection import descending_key, key_index, partition_smallest

_ROWS_AHEAD = 8


@kernel
def expand_candidates(
    members: np.ndarray,
    mass: np.ndarray,
    queries: int,
    slots: np.ndarray,
    edge_rows: np.ndarray,
    edge_weights: np.ndarray,
    limit: int,
    keys: np.ndarray,
    sums: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Add to each item the mass that flows to it in one step, and keep the `limit` heaviest.

    The first `queries` members stay first. `slots` says where each member's edges are.
    `keys` and `sums` are a hash table with room for all that is reached, and are left empty.
    """
    width = edge_rows.shape[1]
    used = np.empty(len(members) * (width + 1) + 1, np.uint32)
    for i in range(len(members)):
        used[i] = claim_slot(keys, members[i])
        sums[used[i]] = mass[i]
    count = np.uint64(len(members))
    for i in range(len(members)):
        ahead = slots[min(i + _ROWS_AHEAD, len(members) - 1)]
        for e in (0, width - 1):
            prefetch(edge_rows, ahead, e)
            prefetch(edge_weights, ahead, e)
        targets, weights, own = edge_rows[slots[i]], edge_weights[slots[i]], mass[i]
        for e in range(width):
            slot = claim_slot(keys, targets[e])
            before = sums[slot]
            # The floor keeps a reached item from looking unreached when its mass underflows.
            sums[slot] = before + max(own * weights[e], np.float32(1e-30))
            used[count] = slot
            count += np.uint64(before == 0)

    total = np.int64(count)
    reached, masses = np.empty(total, np.int32), np.empty(total, np.float32)
    for i in range(total):
        slot = used[i]
        reached[i], masses[i], keys[slot], sums[slot] = keys[slot] - 1, sums[slot], 0, 0
    if total <= limit:
        return reached, masses
    bits = masses.view(np.uint32)
    order = np.empty(total, np.uint64)
    for i in range(total):
        order[i] = np.uint64(i) if i < queries else descending_key(bits[i], i)
    partition_smallest(order, total, limit)
    kept = np.zeros(total, np.bool_)
    for key in order[:limit]:
        kept[key_index(key)] = True
    return reached[kept], masses[kept]
