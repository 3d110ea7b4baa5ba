"""The reverse distance: the mean of the ranks that two items have in each other's lists."""

import numpy as np

from lcmd_dask.compute.blocks import BuildContext, halo_batches
from lcmd_dask.kernels.affinity import places_in_their_lists
from lcmd_dask.kernels.selection import sorted_by
from lcmd_dask.kernels.walks import reversed_distances
from lcmd_dask.neighbours.matrices import Blended, symmetrised
from lcmd_dask.store import Array, Lists


def _mutual_ranks(lists: Lists, halo_bytes: int, rows: range, listed: np.ndarray) -> np.ndarray:
    """The reverse distance to each listed item. Absence from a list counts as just beyond it."""
    places = np.empty(listed.shape, np.float32)
    for part, halo, slots in halo_batches(listed, halo_bytes // lists.rows.row_bytes):
        places[part] = places_in_their_lists(np.asarray(rows[part]), slots, lists.rows.take(halo))
    return (places + np.arange(listed.shape[1], dtype=np.float32)) / 2 + 1


def _reverse_block(lists: Lists, stretch: bool, halo_bytes: int, out: Lists, rows: range) -> None:
    listed, distances = lists.read(rows)
    ranks = _mutual_ranks(lists, halo_bytes, rows, listed)
    values = reversed_distances(distances, ranks) if stretch else ranks
    out.write(rows.start, *sorted_by(listed, values))


def reverse_lists(context: BuildContext, name: str, lists: Lists, stretch: bool) -> Lists:
    """The same lists by the reverse distance, or by their own as it would `stretch` them."""
    out, halo_bytes = context.lists(name, lists.width), context.halo_bytes
    context.each_block("reverse", _reverse_block, lists, stretch, halo_bytes, out, part=name)
    return out


def _nearest_first(distances: Blended, rows: range) -> np.ndarray:
    """Every item, for each of the rows, which itself leads."""
    band = distances.read(rows)
    band[np.arange(len(rows)), rows] = -1
    return np.argsort(band, axis=1, kind="stable")


def _rank_block(distances: Blended, out: Array, rows: range) -> None:
    order = _nearest_first(distances, rows)
    ranks = np.empty(order.shape, np.float32)
    np.put_along_axis(ranks, order, np.arange(order.shape[1], dtype=np.float32), axis=1)
    out.write(rows.start, ranks)


def _list_block(distances: Blended, reverse: Array, out: Lists, rows: range) -> None:
    # Mean ranks often tie, and the distance itself then decides.
    others = _nearest_first(distances, rows)[:, 1:]
    ranks = np.take_along_axis(reverse.read(rows), others, axis=1)
    out.write(rows.start, *sorted_by(others, ranks, out.width))


def reverse_matrix(
    context: BuildContext, name: str, distances: Blended, width: int
) -> tuple[Array, Lists]:
    """The whole reverse distance, of shape (n, n), and its lists, of shape (n, width)."""
    ranks = context.square(f"{name}_ranks")
    context.each_block("reverse", _rank_block, distances, ranks, part=f"{name}_ranks")
    reverse, _ = symmetrised(context, name, ranks)
    lists = context.lists(name, width)
    context.each_block("reverse", _list_block, distances, reverse, lists, part=name)
    return reverse, lists
