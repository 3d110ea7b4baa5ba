"""The reverse distance: the mean of the ranks that two items have in each other's lists."""

import numpy as np

from lcmd_dask.kernels.jit import kernel
from lcmd_dask.kernels.topk import sort_by_distance
from lcmd_dask.neighbours.exact import FusedMatrix, symmetrise_matrix
from lcmd_dask.runtime.blocks import BuildContext, iter_halo_batches
from lcmd_dask.store import ListTable, StoreArray

_FARTHEST_RANK = 100
_REVERSE_STRETCH = 0.25


@kernel
def find_reverse_ranks(own: np.ndarray, slots: np.ndarray, lists: np.ndarray) -> np.ndarray:
    """Where item own[i] stands in lists[slots[i, j]]; the lists' width where it is absent."""
    places = np.empty(slots.shape, np.int32)
    width = np.int32(lists.shape[1])
    for i in range(len(own)):
        item = np.int32(own[i])
        for j in range(slots.shape[1]):
            theirs, place = lists[slots[i, j]], width
            for p in range(len(theirs)):
                place = min(place, np.int32(p) if theirs[p] == item else width)
            places[i, j] = place
    return places


def stretch_by_reverse_rank(distances: np.ndarray, mutual_ranks: np.ndarray) -> np.ndarray:
    """Stretch the distances to hubs, whose own lists put the query far down."""
    return distances * (1 + _REVERSE_STRETCH * np.minimum(mutual_ranks / _FARTHEST_RANK, 1))


def _mutual_ranks(lists: ListTable, halo_bytes: int, rows: range, listed: np.ndarray) -> np.ndarray:
    """The reverse distance to each listed item. Absence from a list counts as just beyond it."""
    places = np.empty(listed.shape, np.float32)
    for part, halo, slots in iter_halo_batches(listed, halo_bytes // lists.rows.row_bytes):
        places[part] = find_reverse_ranks(np.asarray(rows[part]), slots, lists.rows.take(halo))
    return (places + np.arange(listed.shape[1], dtype=np.float32)) / 2 + 1


def _reverse_block(
    lists: ListTable, stretch: bool, halo_bytes: int, out: ListTable, rows: range
) -> None:
    listed, distances = lists.read(rows)
    ranks = _mutual_ranks(lists, halo_bytes, rows, listed)
    values = stretch_by_reverse_rank(distances, ranks) if stretch else ranks
    out.write(rows.start, *sort_by_distance(listed, values))


def build_reverse_lists(
    context: BuildContext, name: str, lists: ListTable, stretch: bool
) -> ListTable:
    """The same lists by the reverse distance, or by their own as it would `stretch` them."""
    out, halo_bytes = context.create_lists(name, lists.width), context.halo_bytes
    context.map_blocks("reverse", _reverse_block, lists, stretch, halo_bytes, out, part=name)
    return out


def _nearest_first(distances: FusedMatrix, rows: range) -> np.ndarray:
    """Every item, for each of the rows, which itself leads."""
    band = distances.read(rows)
    band[np.arange(len(rows)), rows] = -1
    return np.argsort(band, axis=1, kind="stable")


def _rank_block(distances: FusedMatrix, out: StoreArray, rows: range) -> None:
    order = _nearest_first(distances, rows)
    ranks = np.empty(order.shape, np.float32)
    np.put_along_axis(ranks, order, np.arange(order.shape[1], dtype=np.float32), axis=1)
    out.write(rows.start, ranks)


def _list_block(distances: FusedMatrix, reverse: StoreArray, out: ListTable, rows: range) -> None:
    # Mean ranks often tie, and the distance itself then decides.
    others = _nearest_first(distances, rows)[:, 1:]
    ranks = np.take_along_axis(reverse.read(rows), others, axis=1)
    out.write(rows.start, *sort_by_distance(others, ranks, out.width))


def build_reverse_matrix(
    context: BuildContext, name: str, distances: FusedMatrix, width: int
) -> tuple[StoreArray, ListTable]:
    """The whole reverse distance, of shape (n, n), and its lists, of shape (n, width)."""
    ranks = context.create_square_matrix(f"{name}_ranks")
    context.map_blocks("reverse", _rank_block, distances, ranks, part=f"{name}_ranks")
    reverse, _ = symmetrise_matrix(context, name, ranks)
    lists = context.create_lists(name, width)
    context.map_blocks("reverse", _list_block, distances, reverse, lists, part=name)
    return reverse, lists
