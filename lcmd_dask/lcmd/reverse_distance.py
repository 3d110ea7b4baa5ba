"""The reverse distance of LCMD (Luo et al., 2012): the mean of two items' ranks for each other.

The `reverse` setting turns it on. It helps against hubs, which come early in the lists of many
items that come late in their own. The `paper` preset uses it as a second measure. The `auto` preset
instead stretches the original distance by up to a quarter where the reverse distance is large.
"""

import numpy as np

from lcmd_dask.kernels.jit import kernel
from lcmd_dask.kernels.topk import sort_by_distance
from lcmd_dask.neighbours.exact import FusedMatrix, symmetrise_matrix
from lcmd_dask.runtime.blocks import BuildContext, iter_halo_batches
from lcmd_dask.store import ListTable, StoreArray

# The stretch grows linearly with the reverse distance, up to this fraction at _FULL_STRETCH_RANK.
_MAX_STRETCH = 0.25
_FULL_STRETCH_RANK = 100


@kernel
def find_reverse_positions(items: np.ndarray, slots: np.ndarray, lists: np.ndarray) -> np.ndarray:
    """Return the position of each item in each neighbour's list, or the list's length if absent.

    `items` has shape (n,). `slots` and the result have shape (n, k), and lists[slots[i, j]] is the
    list of item i's neighbour j. Positions count from 0.
    """
    positions = np.empty(slots.shape, np.int32)
    width = np.int32(lists.shape[1])
    for i in range(len(items)):
        item = np.int32(items[i])
        for j in range(slots.shape[1]):
            neighbour_list = lists[slots[i, j]]
            position = width
            # A minimum over the whole list vectorises, where an early exit would not.
            for p in range(len(neighbour_list)):
                position = min(position, np.int32(p) if neighbour_list[p] == item else width)
            positions[i, j] = position
    return positions


def mean_mutual_ranks(reverse_positions: np.ndarray) -> np.ndarray:
    """Return the reverse distance from each item to its neighbours, with ranks counted from 1.

    `reverse_positions` has shape (n, k), and holds the item's position in each neighbour's list.
    """
    positions = np.arange(reverse_positions.shape[1], dtype=np.float32)
    return (reverse_positions.astype(np.float32, copy=False) + positions) / 2 + 1


def stretch_by_reverse_rank(distances: np.ndarray, mutual_ranks: np.ndarray) -> np.ndarray:
    """Lengthen each pair's distance according to its reverse distance, in `mutual_ranks`."""
    return distances * (1 + _MAX_STRETCH * np.minimum(mutual_ranks / _FULL_STRETCH_RANK, 1))


def build_reverse_lists(
    context: BuildContext, name: str, lists: ListTable, stretch: bool
) -> ListTable:
    """Sort the neighbour lists again, by the reverse distance.

    With `stretch`, sort them by the result of `stretch_by_reverse_rank` instead.
    An item that is absent from a neighbour's list counts as just beyond its end.
    """
    out = context.create_lists(name, lists.width)
    context.map_blocks(
        "reverse", _write_reverse_lists, lists, stretch, context.halo_bytes, out, part=name
    )
    return out


def _write_reverse_lists(
    lists: ListTable, stretch: bool, halo_bytes: int, out: ListTable, rows: range
) -> None:
    neighbours, distances = lists.read(rows)
    ranks = mean_mutual_ranks(_read_reverse_positions(lists, halo_bytes, rows, neighbours))
    values = stretch_by_reverse_rank(distances, ranks) if stretch else ranks
    out.write(rows.start, *sort_by_distance(neighbours, values))


def _read_reverse_positions(
    lists: ListTable, halo_bytes: int, rows: range, neighbours: np.ndarray
) -> np.ndarray:
    """Find each row in its neighbours' lists, which are read `halo_bytes` at a time."""
    positions = np.empty(neighbours.shape, np.float32)
    for part, halo, slots in iter_halo_batches(neighbours, halo_bytes // lists.rows.row_bytes):
        positions[part] = find_reverse_positions(
            np.asarray(rows[part]), slots, lists.rows.take(halo)
        )
    return positions


def build_reverse_matrix(
    context: BuildContext, name: str, distances: FusedMatrix, width: int
) -> tuple[StoreArray, ListTable]:
    """Build the reverse distance of all pairs, and list each item's `width` nearest neighbours."""
    ranks = context.create_square_matrix(f"{name}_ranks")
    context.map_blocks("reverse", _write_rank_rows, distances, ranks, part=f"{name}_ranks")
    reverse, _ = symmetrise_matrix(context, name, ranks)
    lists = context.create_lists(name, width)
    context.map_blocks("reverse", _write_nearest_by_rank, distances, reverse, lists, part=name)
    return reverse, lists


def _argsort_rows(distances: FusedMatrix, rows: range) -> np.ndarray:
    """Return all items in order of their distance from each row. The row itself comes first."""
    block = distances.read(rows)
    block[np.arange(len(rows)), rows] = -1
    return np.argsort(block, axis=1, kind="stable")


def _write_rank_rows(distances: FusedMatrix, out: StoreArray, rows: range) -> None:
    """Write the rank that each of the rows gives to every item."""
    order = _argsort_rows(distances, rows)
    ranks = np.empty(order.shape, np.float32)
    np.put_along_axis(ranks, order, np.arange(order.shape[1], dtype=np.float32), axis=1)
    out.write(rows.start, ranks)


def _write_nearest_by_rank(
    distances: FusedMatrix, reverse: StoreArray, out: ListTable, rows: range
) -> None:
    """Write each row's neighbours by reverse distance, breaking ties by the original distance."""
    others = _argsort_rows(distances, rows)[:, 1:]
    ranks = np.take_along_axis(reverse.read(rows), others, axis=1)
    out.write(rows.start, *sort_by_distance(others, ranks, out.width))
