"""Self-adaptive neighbourhoods: each row's dominant set (Luo, Shen, Zhang, van den Hengel 2012).

Neighbourhood sizes: what both presets do with SAN's answers.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from lcmd_dask.kernels.hashtable import claim_slot, find_slot, new_hash_keys
from lcmd_dask.kernels.jit import kernel
from lcmd_dask.kernels.simd import LANES, array_sum, simd_add_scaled, simd_store_scaled, simd_zero
from lcmd_dask.lcmd.parameters import WalkParams
from lcmd_dask.ranges import split_range
from lcmd_dask.runtime.blocks import BuildContext, iter_halo_batches
from lcmd_dask.store import ListTable, StoreArray, TableLike

_CONVERGED = 1e-5
_MOST_STEPS = 10_000
_MEMBER = 1e-4
# A share this small no longer moves the others, so its row and column are dropped.
_EXTINCT = 1e-10
_STEPS_BETWEEN_DROPS = 16
_DROPS_AT_ONCE = 4
_GRADIENT_STEPS = 16
_SLOTS_A_MEMBER = 128

log = logging.getLogger(__name__)

_UNSURE_SIZE = 10
# A dominant set is only the core of a neighbourhood.
_SIZE_MARGIN = 14


@kernel
def _lay_out(local: np.ndarray, alive: np.ndarray, unit: float, panels: np.ndarray) -> float:
    """Write the distances among the living, less their mean, as panels; return the mean.

    With the mean set aside, float32 products are as good as float64 ones of the whole payoff.
    """
    count, usual = len(alive), 0.0
    for a in alive:
        usual += min(local[alive[0], a] / unit, 1.0) / count
    for a in range(count):
        distances = local[alive[a]]
        for b in range(count):
            panels[b // LANES * count + a, b % LANES] = min(distances[alive[b]] / unit, 1.0) - usual
        panels[a // LANES * count + a, a % LANES] = 0
    return usual


@kernel
def _replicate(local: np.ndarray, largest: float, panels: np.ndarray) -> np.ndarray:
    """Run the replicator dynamics to rest, on the payoff √u_a (largest − local_ab) √u_b."""
    count = len(local)
    final = np.zeros(count)
    shares = np.maximum(largest - local[0].astype(np.float64), 0)
    if not shares.sum() > 0:
        return final
    shares /= shares.sum()
    alive, roots, gains = np.arange(count), np.sqrt(shares), np.empty(count)
    products = np.empty((-(-count // LANES), LANES), np.float32)
    flat, scaled = products.reshape(-1), np.empty(count, np.float32)
    level = 1 - _lay_out(local, alive, largest, panels)
    for step in range(1, _MOST_STEPS + 1):
        total = 0.0
        for a in range(count):
            gains[a] = roots[a] * shares[a]
            scaled[a] = gains[a]
            total += gains[a]
        for part in range(-(-count // LANES)):
            product = simd_zero()
            for a in range(count):
                product = simd_add_scaled(product, scaled[a], panels, part * count + a)
            simd_store_scaled(products, part, 1, product)
        mean = 0.0
        for a in range(count):
            gains[a] *= max(level * (total - gains[a]) - flat[a], 0.0)
            mean += gains[a]
        if not mean > 0:
            return final
        change = 0.0
        for a in range(count):
            share = gains[a] / mean
            change += abs(share - shares[a])
            shares[a] = share
        if change < _CONVERGED:
            break
        if step % _STEPS_BETWEEN_DROPS == 0:
            living = 0
            for a in range(count):
                living += shares[a] >= _EXTINCT
            if living <= count - _DROPS_AT_ONCE:
                kept = shares >= _EXTINCT
                alive, shares, roots, count = alive[kept], shares[kept], roots[kept], living
                level = 1 - _lay_out(local, alive, largest, panels)
    final[alive] = shares
    return final


@kernel
def dominant_set_size(shares: np.ndarray, rank_threshold: int) -> int:
    """The rank of the dominant set's farthest member, or 0 where the row is not confident."""
    nearest = farthest = 0
    for rank in range(1, len(shares)):
        if shares[rank] > _MEMBER:
            nearest, farthest = nearest or rank, rank
    return farthest if shares[0] > _MEMBER and nearest <= rank_threshold else 0


@kernel
def san_sizes_from_matrices(local: np.ndarray, largest: float, rank_threshold: int) -> np.ndarray:
    """Each row's neighbourhood size, or 0.

    local[i] holds the distances among item i and its nearest items, in order of rank.
    `largest` is the largest distance of the whole measure.
    """
    sizes = np.zeros(len(local), np.int32)
    count = local.shape[1]
    panels = np.zeros((-(-count // LANES) * count, LANES), np.float32)
    for i in range(len(local)):
        sizes[i] = dominant_set_size(_replicate(local[i], largest, panels), rank_threshold)
    return sizes


@kernel
def _onto_simplex(point: np.ndarray) -> None:
    """Replace the point by the nearest one that is not negative and sums to 1 (Michelot 1986)."""
    shift, count = -np.inf, 0
    for _ in range(len(point)):
        total, above = 0.0, 0
        for a in range(len(point)):
            inside = point[a] > shift
            total += point[a] if inside else 0.0
            above += inside
        if above == count:
            break
        shift, count = (total - 1) / above, above
    for a in range(len(point)):
        point[a] = max(point[a] - shift, 0.0)


@kernel
def san_sizes_from_lists(
    members: np.ndarray,
    slots: np.ndarray,
    list_rows: np.ndarray,
    list_distances: np.ndarray,
    length: int,
    rank_threshold: int,
) -> np.ndarray:
    """As `san_sizes_from_matrices`, from neighbour lists alone and by a few steps of projected gradient.

    members[i] is an item and its nearest, and slots[i] says where their
    lists are, of which the first `length` entries are used. A pair that is in neither list is
    put at the end of the longer one. The largest distance is that within the members, so an
    outlier elsewhere changes nothing.
    """
    side = members.shape[1]
    sizes = np.zeros(len(members), np.int32)
    keys, used = new_hash_keys(_SLOTS_A_MEMBER * side), np.empty(side, np.uint64)
    columns = np.zeros(len(keys), np.uint16)
    # Column 0 takes the entries of items that are not members, which saves a branch.
    listed = np.empty((side, side + 1), np.float32)
    payoff, ends = np.empty((side, side)), np.empty(side, np.float32)
    shares, moved, roots = np.empty(side), np.empty(side), np.empty(side)
    for i in range(len(members)):
        for a in range(side):
            used[a] = claim_slot(keys, members[i, a])
            columns[used[a]] = a + 1
            ends[a] = list_distances[slots[i, a], length - 1]
        for a in range(side):
            row, rows, distances = listed[a], list_rows[slots[i, a]], list_distances[slots[i, a]]
            for b in range(side):
                row[b + 1] = max(ends[a], ends[b])
            for e in range(length):
                row[columns[find_slot(keys, rows[e])]] = distances[e]
            row[a + 1] = 0
        largest = 1e-300
        for a in range(side):
            keys[used[a]] = columns[used[a]] = 0
            for b in range(side):
                payoff[a, b] = min(listed[a, b + 1], listed[b, a + 1])
                largest = max(largest, payoff[a, b])
        for a in range(side):
            shares[a] = max(1 - payoff[0, a] / largest, 0.0)
            roots[a] = np.sqrt(shares[a])
        for a in range(side):
            for b in range(side):
                payoff[a, b] = (1 - payoff[a, b] / largest) * roots[a] * roots[b]
            payoff[a, a] = 0
        shares /= array_sum(shares)
        for _ in range(_GRADIENT_STEPS):
            for a in range(side):
                gains, total = payoff[a], shares[a]
                for b in range(side):
                    total += gains[b] * shares[b]
                moved[a] = total
            _onto_simplex(moved)
            shares, moved = moved, shares
        sizes[i] = dominant_set_size(shares, rank_threshold)
    return sizes


@dataclass(frozen=True)
class NeighbourhoodSizes:
    """Each row's size as SAN found it, with 0 for a row that falls back on the `mean`, k̄."""

    table: TableLike
    mean: int
    maximum: int
    fallback_share: float

    def take(self, rows: np.ndarray) -> np.ndarray:
        found = self.table.take(rows)
        return np.where(found > 0, found, self.mean)

    def summary(self) -> dict[str, float]:
        return {"mean_size": self.mean, "fallback_share": self.fallback_share}


def _size_block(size_of: Callable[[range], np.ndarray], out: StoreArray, rows: range) -> list[int]:
    sizes = size_of(rows)
    out.write(rows.start, sizes)
    return [int(np.count_nonzero(sizes)), int(sizes.sum()), int(sizes.max())]


def _fixed(size: int, rows: range) -> np.ndarray:
    return np.full(len(rows), size)


def compute_neighbourhood_sizes(
    context: BuildContext,
    name: str,
    label: str,
    size_of: Callable[[range], np.ndarray],
    blocks_a_task: int = 1,
) -> NeighbourhoodSizes:
    """Step 1: a size for each item, shape (n,), by `size_of` each block, unless it is fixed."""
    if fixed := context.settings.neighbours:
        size_of = partial(_fixed, min(fixed, context.n_rows - 1))
    out = context.create_array(name, None, "int32")
    tasks = split_range(context.n_rows, context.block_size * blocks_a_task)
    counts = np.array(context.map("san", partial(_size_block, size_of, out), tasks, name))
    confident, total, _ = counts.sum(axis=0)
    mean = int(total / confident + 0.5) if confident else min(_UNSURE_SIZE, context.n_rows - 1)
    longest = max(int(counts[:, 2].max()), mean)
    sizes = NeighbourhoodSizes(out, mean, longest, float(1 - confident / context.n_rows))
    if confident:
        log.debug(
            f"{label}: k̄ = {mean}, and {sizes.fallback_share:.1%} of the rows fell back on it"
        )
    else:
        log.warning(f"{label}: no row has a confident neighbourhood, so all take {mean} neighbours")
    return sizes


def compute_block_san_sizes(
    lists: ListTable, params: WalkParams, halo_bytes: int, rows: range
) -> np.ndarray:
    """The paper's step 1 on the lists alone: shape (rows,), with 0 where SAN is not confident."""
    members = np.column_stack([rows, lists.rows.read(rows)[:, : params.initial_neighbours]])
    ranks = np.empty(len(rows), np.int32)
    for part, halo, slots in iter_halo_batches(members, halo_bytes // lists.row_bytes):
        ranks[part] = san_sizes_from_lists(
            members[part], slots, *lists.take(halo), params.list_length, params.rank_threshold
        )
    return np.where(ranks > 0, np.minimum(ranks + _SIZE_MARGIN, params.max_edges), 0)
