"""Cluster a store into more clusters than a sample can show, by Ward's method within regions.

ELSC (elsc.py) clusters a sample of the items, which can resolve at most about 1,000 clusters. For
more, every *node* (distinct item) starts as a group of its own, and the groups merge in rounds.

A node's *heads* are the first few entries of its re-ranked list. They link its group to others. A
round orders the groups so that linked groups lie together, and splits that order into *regions* of
512 groups: few enough to compare in pairs. Tasks run Ward's method within each region, and the
cheapest merges of all regions are applied.
"""

from dataclasses import dataclass
from functools import partial
from math import log

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lcmd_dask.clustering.elsc import MIN_SAMPLES_PER_CLUSTER
from lcmd_dask.clustering.merging import centred_unit_vectors
from lcmd_dask.clustering.nodes import StoreNodes, VectorReader
from lcmd_dask.clustering.partition import select_representatives
from lcmd_dask.clustering.validity import ClusterCountSuggestion, hubert_gammas
from lcmd_dask.clustering.ward import apply_merges, cut_dendrogram, ward_linkage
from lcmd_dask.kernels.jit import kernel
from lcmd_dask.kernels.kmeans import group_means
from lcmd_dask.ranges import expand_ranges, split_batches, split_slices
from lcmd_dask.store import Snapshot, schema
from lcmd_dask.tuning import TUNING

# The number of heads of each node.
_HEADS = 8
# The fewest rounds. One more is added for every factor of 4 by which the groups must shrink.
_MIN_ROUNDS = 2
# Ward's method stops once a region has shrunk by this factor. A round shrinks the number of groups
# by less than a factor of 4, so later merges would not be used.
_MAX_REGION_SHRINKAGE = 8
# Each round moves the regions' borders by this fraction of all groups. Multiples of the golden
# ratio spread evenly.
_SHIFT_PER_ROUND = 0.618
# A group's mean is estimated from at most this many members.
_MAX_MEMBERS_READ = 8
# To suggest a count, this many runs of consecutive nodes are clustered.
_PROBED_RUNS = 4
# Each node of such a run brings this many of its heads with it.
_PROBED_HEADS = 4

# The indices of a task's groups, their sizes, and the store's rows of the members that are read.
_MergeTask = tuple[np.ndarray, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class RegionalWard:
    """Ward's method on all nodes of a store. `embed` gives the vectors to cluster, by row."""

    nodes: StoreNodes
    embed: VectorReader

    def cluster(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each node's cluster, and for each cluster the node that its members list most."""
        n_nodes = len(self.nodes)
        heads = self._read_head_nodes()
        groups = np.arange(n_nodes, dtype=np.int32)
        n_rounds = _MIN_ROUNDS + int(log(n_nodes / count, 4))
        group_counts = np.unique(np.geomspace(n_nodes, count, n_rounds + 1).round().astype(int))
        # The counts ascend to `n_nodes`, so skip the last and go backwards.
        for round_number, n_groups in enumerate(group_counts[-2::-1]):
            groups = self._merge_round(heads, groups, n_groups, round_number * _SHIFT_PER_ROUND % 1)
        in_degrees = np.zeros(n_nodes, np.float32)
        for column in heads.T:
            is_inside = (column >= 0) & (groups[column] == groups)
            in_degrees += np.bincount(column[is_inside], minlength=n_nodes)
        return groups, select_representatives(groups, -in_degrees, count)

    def _read_head_nodes(self) -> np.ndarray:
        """Return each node's heads as nodes, with −1 for removed items."""
        read = partial(_read_heads, self.nodes.snapshot, _HEADS)
        blocks = split_batches(self.nodes.rows, TUNING.clustering_block_rows)
        node_of_row = self.nodes.node_of_row
        return np.vstack(
            [node_of_row[rows] for rows in self.nodes.stages.map("link", read, blocks)]
        )

    def _merge_round(
        self, heads: np.ndarray, groups: np.ndarray, count: int, shift: float
    ) -> np.ndarray:
        """Apply the cheapest merges of all regions until `count` groups are left."""
        members = np.argsort(groups, kind="stable")
        sizes = np.bincount(groups).astype(np.int32)
        order = order_groups_by_region(most_linked_groups(heads, groups, members), shift)
        order = order.astype(np.int32)
        starts = sizes.cumsum() - sizes

        def make_task(numbers: np.ndarray) -> _MergeTask:
            task_sizes = sizes[numbers]
            n_read = task_sizes.clip(max=_MAX_MEMBERS_READ)
            # Read members that are evenly spaced within each group.
            ranks = expand_ranges(np.zeros_like(n_read), n_read)
            offsets = ranks * task_sizes.repeat(n_read) // n_read.repeat(n_read)
            rows = self.nodes.rows[members[starts[numbers].repeat(n_read) + offsets]]
            return numbers, task_sizes, rows

        groups_per_task = TUNING.groups_per_region * TUNING.regions_per_task
        tasks = [make_task(numbers) for numbers in split_batches(order, groups_per_task)]
        results = self.nodes.stages.map("merge", partial(_merge_regions, self.embed), tasks)
        merges, costs = map(np.concatenate, zip(*results, strict=True))
        cheapest = np.argsort(costs, kind="stable")[: len(sizes) - count]
        return apply_merges(len(sizes), merges[cheapest])[1].astype(np.int32)[groups]

    def revise_suggestion(
        self, suggestion: ClusterCountSuggestion, sample_scores: np.ndarray, seed: int
    ) -> ClusterCountSuggestion:
        """Replace a sample's suggestion if the store has more clusters than a sample can resolve.

        `sample_scores` holds the sample's Hubert's Γ for 2, 3, … clusters. Γ for larger counts is
        estimated from a few runs of consecutive nodes. A store keeps similar items in adjacent
        rows, so such a run holds whole small clusters.
        """
        n_nodes = len(self.nodes)
        max_resolved = (len(sample_scores) + 2) // MIN_SAMPLES_PER_CLUSTER
        counts = np.unique(np.geomspace(max_resolved + 1, n_nodes - 1, 256).astype(int))
        scores = self._estimate_gammas(counts, seed)
        if suggestion.count <= max_resolved and scores.max() <= sample_scores.max():
            return suggestion
        # The confidence needs a score for every count. The counts that the sample resolves take
        # its scores, scaled down if they would exceed the best estimate.
        all_counts = np.arange(2, n_nodes)
        curve = np.interp(all_counts, counts, scores)
        n_resolved = counts[0] - 2
        curve[:n_resolved] = sample_scores[:n_resolved] * min(scores.max() / sample_scores.max(), 1)
        best_count = int(counts[scores.argmax()])
        return ClusterCountSuggestion.from_scores(best_count, all_counts, curve, suggestion.choices)

    def _estimate_gammas(self, counts: np.ndarray, seed: int) -> np.ndarray:
        """Estimate Γ for each count of clusters in the whole store, as the mean of a few runs."""
        n_nodes = len(self.nodes)
        size = min(4 * TUNING.groups_per_region, n_nodes)
        runs = [
            np.random.default_rng(seed).permutation(self.nodes.rows[start : start + size])
            for start in np.linspace(0, n_nodes - size, _PROBED_RUNS).astype(int)
        ]
        probe = partial(_probe_run, self.nodes.snapshot, self.embed)
        curves = [
            np.interp(counts / n_nodes, clusters_per_node, gammas, left=0)
            for gammas, clusters_per_node in self.nodes.stages.map("probe", probe, runs)
        ]
        return np.mean(curves, axis=0)


@kernel
def most_linked_groups(heads: np.ndarray, groups: np.ndarray, members: np.ndarray) -> np.ndarray:
    """Return for each group the other group that its members list most, or itself if none.

    `heads` has shape (nodes, width), with −1 for no node. `groups` has each node's group, and
    `members` the nodes sorted by group. A link to group g at rank r = 1, 2, … counts
    1 / (r √(size of g)).
    """
    sizes = np.bincount(groups)
    partners = np.arange(len(sizes))
    links = np.zeros(len(sizes))
    start = 0
    for group in range(len(sizes)):
        nodes = members[start : start + sizes[group]]
        start += sizes[group]
        strongest = 0.0
        for node in nodes:
            for rank in range(heads.shape[1]):
                if heads[node, rank] >= 0 and groups[heads[node, rank]] != group:
                    other = groups[heads[node, rank]]
                    links[other] += 1 / ((rank + 1) * np.sqrt(sizes[other]))
                    if links[other] > strongest:
                        partners[group] = other
                        strongest = links[other]
        for node in nodes:
            for head in heads[node]:
                links[groups[head]] = 0
    return partners


def order_groups_by_region(partners: np.ndarray, shift: float) -> np.ndarray:
    """Order the groups so that each lies close to its partner, and otherwise about by number.

    The order is rotated by `shift` times its length, which moves the borders of the regions.
    """
    n = len(partners)
    numbers = np.arange(n)
    _, trees = connected_components(coo_array((np.ones(n), (numbers, partners)), (n, n)))
    # Each tree of partners goes to the position of its hub, the member that most others point to.
    # The hub has its tree's highest key, in-degree · n + number, so its number is that key mod n.
    hub_keys = np.zeros(trees.max() + 1, np.int64)
    np.maximum.at(hub_keys, trees, np.bincount(partners, minlength=n) * n + numbers)
    return np.roll(np.argsort(hub_keys[trees] % n, kind="stable"), int(shift * n))


def _read_heads(snapshot: Snapshot, width: int, rows: np.ndarray) -> np.ndarray:
    return snapshot[schema.RANKS.rows].take(rows)[:, :width].copy()


def _merge_regions(embed: VectorReader, task: _MergeTask) -> tuple[np.ndarray, np.ndarray]:
    """Run Ward's method in each region of a task. Return the merges of groups, and their costs."""
    numbers, sizes, rows = task
    group_of_row = np.arange(len(numbers)).repeat(sizes.clip(max=_MAX_MEMBERS_READ))
    means = group_means(embed(rows), group_of_row)
    all_merges = []
    all_costs = []
    for region in split_slices(len(numbers), TUNING.groups_per_region):
        region_numbers = numbers[region]
        n_left = max(len(region_numbers) // _MAX_REGION_SHRINKAGE, 1)
        merges, costs = ward_linkage(means[region], sizes[region], n_left)
        all_merges.append(region_numbers[merges])
        all_costs.append(costs)
    return np.vstack(all_merges), np.concatenate(all_costs)


def _probe_run(
    snapshot: Snapshot, embed: VectorReader, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Cluster `rows` and their heads, and return Γ and the clusters per row at several levels.

    Clusters per row is the mean of 1 / (the size of a row's cluster). The heads only complete the
    clusters that reach beyond the run.
    """
    heads = np.setdiff1d(_read_heads(snapshot, _PROBED_HEADS, rows), rows)
    points = centred_unit_vectors(embed(np.concatenate([rows, heads[snapshot.is_live(heads)]])))
    merges, _ = ward_linkage(points)
    counts = np.unique(np.geomspace(2, len(points) - 1, 64).astype(int))
    clusters_per_row = []
    for count in counts:
        labels = cut_dendrogram(len(points), merges, count)
        clusters_per_row.append(np.mean(1 / np.bincount(labels)[labels[: len(rows)]]))
    # Γ has a column for each of several similarities. Take the best at each level.
    gammas = hubert_gammas(points, merges).gammas[counts - 1].max(axis=1)
    return gammas, np.array(clusters_per_row)
