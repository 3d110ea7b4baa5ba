"""Regions: sets of groups that are few enough to compare in pairs, and hold their likely merges.

Clusters too many for a sample to show: Ward's merges, a region of the store at a time.
"""

from dataclasses import dataclass
from functools import partial
from math import log

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lcmd_dask.clustering.elsc_auto import MIN_SAMPLES_PER_CLUSTER
from lcmd_dask.clustering.merging import centred_unit_vectors
from lcmd_dask.clustering.partition import ClusterCountSuggestion, select_representatives
from lcmd_dask.clustering.points import ResumableRunner, VectorReader
from lcmd_dask.clustering.validity import hubert_gammas
from lcmd_dask.clustering.ward import apply_merges, ward_linkage
from lcmd_dask.kernels.jit import kernel
from lcmd_dask.kernels.kmeans import group_means
from lcmd_dask.ranges import expand_ranges, split_batches, split_slices
from lcmd_dask.store import Snapshot, schema
from lcmd_dask.tuning import TUNING

# A round keeps over a quarter of the groups, so a region's last merges would not be used.
_UNMERGED = 8
_HEADS = 8
_LEAST_ROUNDS = 2
# A group's mean is taken of so many members at most.
_MEMBERS = 8
_PROBED_REGIONS, _PROBED_HEADS = 4, 4


@kernel
def most_linked_groups(heads: np.ndarray, groups: np.ndarray, members: np.ndarray) -> np.ndarray:
    """For each group, the other that its members list most, by rank and for its size; or itself.

    heads[i] are the first nodes of node i's list, or −1. `members` are the nodes, group by group.
    """
    sizes = np.bincount(groups)
    best, links, start = np.arange(len(sizes)), np.zeros(len(sizes)), 0
    for group in range(len(sizes)):
        own, most = members[start : start + sizes[group]], 0.0
        start += sizes[group]
        for node in own:
            for rank in range(heads.shape[1]):
                if heads[node, rank] >= 0 and groups[heads[node, rank]] != group:
                    other = groups[heads[node, rank]]
                    links[other] += 1 / ((rank + 1) * np.sqrt(sizes[other]))
                    if links[other] > most:
                        best[group], most = other, links[other]
        for node in own:
            for head in heads[node]:
                links[groups[head]] = 0
    return best


def order_groups_by_region(best: np.ndarray, shift: float) -> np.ndarray:
    """The groups, each close to its `best` and otherwise about as they are numbered.

    The order begins at the share `shift`, so that another round's regions have other borders.
    """
    own = np.arange(len(best))
    trees = connected_components(coo_array((np.ones(len(own)), (own, best)), (len(own),) * 2))[1]
    # A tree goes where the member lies that most others point to.
    hubs = np.zeros(trees.max() + 1, np.int64)
    np.maximum.at(hubs, trees, np.bincount(best, minlength=len(own)) * len(own) + own)
    return np.roll(np.argsort(hubs[trees] % len(own), kind="stable"), int(shift * len(own)))


def _heads(snapshot: Snapshot, width: int, rows: np.ndarray) -> np.ndarray:
    return snapshot[schema.RANKS.rows].take(rows)[:, :width].copy()


def _merges(
    embed: VectorReader, task: tuple[np.ndarray, np.ndarray, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The dendrograms of a few regions. A task has the groups' names, sizes and members' rows."""
    names, sizes, rows = task
    means = group_means(embed(rows), np.arange(len(names)).repeat(sizes.clip(max=_MEMBERS)))
    trees = [
        (own := names[part], *ward_linkage(means[part], sizes[part], max(len(own) // _UNMERGED, 1)))
        for part in split_slices(len(names), TUNING.groups_per_region)
    ]
    merges = np.vstack([own[merges] for own, merges, _ in trees])
    return merges, np.concatenate([costs for *_, costs in trees])


def _probe(
    snapshot: Snapshot, embed: VectorReader, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Γ of a region's levels, and for each level 1 over the harmonic mean of the rows' clusters."""
    listed = np.setdiff1d(_heads(snapshot, _PROBED_HEADS, rows), rows)
    units = centred_unit_vectors(embed(np.concatenate([rows, listed[snapshot.is_live(listed)]])))
    merges = ward_linkage(units)[0]
    counts = np.unique(np.geomspace(2, len(units) - 1, 64).astype(int))
    levels = (apply_merges(len(units), merges[: len(units) - count])[1] for count in counts)
    shares = [np.mean(1 / np.bincount(labels)[labels[: len(rows)]]) for labels in levels]
    return hubert_gammas(units, merges)[0][counts - 1].max(axis=1), np.array(shares)


@dataclass(frozen=True)
class RegionalWard:
    """`nodes` has each row's node, and `rows` each node's row. `embed` is ELSC's embedding."""

    stages: ResumableRunner
    snapshot: Snapshot
    nodes: np.ndarray
    rows: np.ndarray
    embed: VectorReader

    def revise_suggestion(
        self, sampled: ClusterCountSuggestion, scores: np.ndarray, seed: int
    ) -> ClusterCountSuggestion:
        """The count that a few whole regions suggest, if it is one that a sample cannot show."""
        total, size = len(self.rows), min(4 * TUNING.groups_per_region, len(self.rows))
        starts = np.linspace(0, total - size, _PROBED_REGIONS).astype(int)
        runs = [np.random.default_rng(seed).permutation(self.rows[at : at + size]) for at in starts]
        probed = self.stages.map("probe", partial(_probe, self.snapshot, self.embed), runs)
        shown = (len(scores) + 2) // MIN_SAMPLES_PER_CLUSTER
        counts = np.unique(np.geomspace(shown + 1, total - 1, 256).astype(int))
        local = np.mean([np.interp(counts / total, s, g, 0) for g, s in probed], axis=0)
        count = int(counts[local.argmax()])
        if sampled.count <= shown and local.max() <= scores.max():
            return sampled
        # Each level counts once, so that `ClusterCountSuggestion` weighs all alike.
        every = np.arange(2, total)
        curve = np.interp(every, counts, local)
        curve[: counts[0] - 2] = scores[: counts[0] - 2] * min(local.max() / scores.max(), 1)
        return ClusterCountSuggestion.from_scores(count, every, curve, sampled.choices)

    def _round(self, heads: np.ndarray, groups: np.ndarray, count: int, shift: float) -> np.ndarray:
        """The groups after the cheapest merges of all regions, which leave `count`."""
        members, sizes = np.argsort(groups, kind="stable"), np.bincount(groups).astype(np.int32)
        order = order_groups_by_region(most_linked_groups(heads, groups, members), shift).astype(
            np.int32
        )
        starts = sizes.cumsum() - sizes

        def task(names: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            own, taken = sizes[names], sizes[names].clip(max=_MEMBERS)
            spread = expand_ranges(0 * taken, taken) * own.repeat(taken) // taken.repeat(taken)
            return names, own, self.rows[members[starts[names].repeat(taken) + spread]]

        tasks = list(
            map(task, split_batches(order, TUNING.groups_per_region * TUNING.regions_per_task))
        )
        found = self.stages.map("merge", partial(_merges, self.embed), tasks)
        merges, costs = map(np.concatenate, zip(*found, strict=True))
        cheapest = np.argsort(costs, kind="stable")[: len(sizes) - count]
        return apply_merges(len(sizes), merges[cheapest])[1].astype(np.int32)[groups]

    def cluster(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Each node's cluster, and for each cluster the member that the others list most."""
        read = partial(_heads, self.snapshot, _HEADS)
        blocks = split_batches(self.rows, TUNING.clustering_block_rows)
        heads = np.vstack([self.nodes[h] for h in self.stages.map("link", read, blocks)])
        groups = np.arange(total := len(self.rows), dtype=np.int32)
        rounds = _LEAST_ROUNDS + int(log(total / count, 4))
        levels = np.unique(np.geomspace(total, count, rounds + 1).round().astype(int))[-2::-1]
        for number, level in enumerate(levels):
            groups = self._round(heads, groups, level, number * 0.618 % 1)
        listings = np.zeros(total, np.float32)
        for column in heads.T:
            listings += np.bincount(column[(column >= 0) & (groups[column] == groups)], None, total)
        return groups, select_representatives(groups, -listings, count)
