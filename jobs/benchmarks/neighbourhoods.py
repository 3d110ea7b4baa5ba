"""Stand-ins that give each item's neighbourhood more say than `auto` does, for the ablation.

`stages` is the `_Stages` of lcmd/auto.py, whose methods two of them replace.
"""

from typing import Any

import numpy as np

from lcmd_dask.lcmd.affinity import compute_edge_weights, distance_ratios
from lcmd_dask.lcmd.diffusion import compute_block_walks
from lcmd_dask.lcmd.parameters import WalkParams
from lcmd_dask.lcmd.san import san_sizes_from_lists
from lcmd_dask.store import ListTable, TableLike

_DENSE_AMONG = 30


def _reaches(stages: Any, rows: range) -> np.ndarray:
    """The rank of the farthest member of each row's dominant set, or the median of those."""
    params, lists = stages.params, stages.lists
    members = np.column_stack([rows, lists.rows.read(rows)[:, : params.initial_neighbours]])
    everything = lists.read(range(len(lists.rows)))
    ranks = san_sizes_from_lists(
        members, members, *everything, params.list_length, params.rank_threshold
    )
    return np.where(ranks > 0, ranks, int(np.median(ranks[ranks > 0])))


def scales_by_san(stages: Any, rows: range) -> None:
    """An item's scale is its mean distance to three times as many as its dominant set reaches."""
    distances = stages.lists.values.read(rows)
    inside = np.arange(distances.shape[1]) < 3 * _reaches(stages, rows)[:, None]
    stages.scales.write(rows.start, distances.mean(axis=1, where=inside))


def walks_by_san(stages: Any, limit: int, rows: range) -> None:
    """Half, all or twice the steps, for a dominant set that reaches up to rank 4, 8 or beyond."""
    steps, sizes = stages.params.steps, (stages.walks.width, limit, stages.halo_bytes, rows)
    walks = [
        compute_block_walks(stages.graph, stages.degrees, n, *sizes)
        for n in (steps // 2, steps, steps * 2)
    ]
    chosen = np.digitize(_reaches(stages, rows), [5, 9]), np.arange(len(rows))
    stages.walks.write(rows.start, *(np.stack(half)[chosen] for half in zip(*walks, strict=True)))


def k_dense_rows(
    lists: ListTable, scales: TableLike, _: Any, params: WalkParams, __: int, rows: range
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Edges to the densest k of an item's 30 nearest (Liu, Yang, Latecki, Yan 2012), by peeling."""
    listed, distances = lists.read(range(len(lists.rows)))
    all_scales = scales.read()
    ratios = distance_ratios(distances, all_scales, all_scales[listed])
    affinity = np.zeros((len(listed),) * 2, np.float32)
    np.put_along_axis(affinity, listed, np.exp(-(ratios**2)), axis=1)
    block = np.arange(rows.start, rows.stop)
    members = np.column_stack([block, listed[block, :_DENSE_AMONG]])
    local = affinity[members[:, :, None], members[:, None, :]]
    local, inside = np.maximum(local, local.transpose(0, 2, 1)), np.ones(members.shape, bool)
    for _round in range(_DENSE_AMONG - params.max_edges):
        degrees = np.where(inside, np.einsum("iab,ib->ia", local, inside), np.inf)
        inside[np.arange(len(block)), degrees[:, 1:].argmin(axis=1) + 1] = False
    kept = block[:, None], inside[:, 1:].nonzero()[1].reshape(len(block), -1)
    returned = (listed[listed[kept], : params.max_edges] == block[:, None, None]).any(axis=2)
    sizes = np.full(len(block), params.max_edges)
    return listed[kept], *compute_edge_weights(
        ratios[kept], sizes, returned, params.alpha, params.leak
    )
