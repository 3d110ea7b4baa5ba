"""The `paper` preset in plain dense float64: what the engine must match."""

import numpy as np


def nearest_first(distance):
    """Each item's others, nearest first."""
    return np.argsort(distance - np.eye(len(distance)), axis=1, kind="stable")[:, 1:]


def dominant_size(local, largest, rank_threshold=5):
    """The neighbourhood size of item 0 of the `local` distances, or 0 if it is not confident."""
    affinity = largest - local
    z = affinity[0] / affinity[0].sum()
    payoff = affinity * np.sqrt(np.outer(z, z))
    np.fill_diagonal(payoff, 0)
    for _ in range(10_000):
        before, z = z, z * (payoff @ z) / (z @ payoff @ z)
        if np.abs(z - before).sum() < 1e-5:
            break
    members = np.flatnonzero(z > 1e-4)
    confident = len(members) > 1 and members[0] == 0 and members[1] <= rank_threshold
    return members[-1] if confident else 0


def san(distance, initial, rank_threshold):
    members = np.column_stack([np.arange(len(distance)), nearest_first(distance)[:, :initial]])
    sizes = np.array(
        [dominant_size(distance[np.ix_(m, m)], distance.max(), rank_threshold) for m in members]
    )
    mean = int(sizes[sizes > 0].mean() + 0.5)
    return np.where(sizes > 0, sizes, mean), mean


def affinity_and_edges(distance, order, sizes, mean, alpha):
    radii = np.take_along_axis(distance, order[:, :mean], axis=1).mean(axis=1)
    affinity = np.exp(-((distance / (alpha * np.add.outer(radii, radii) / 2)) ** 2))
    np.fill_diagonal(affinity, 0)
    inside = np.zeros(distance.shape, bool)
    np.put_along_axis(inside, order, np.arange(order.shape[1]) < sizes[:, None], axis=1)
    return affinity, affinity * inside


def reverse_distance(order):
    """The mean of two items' ranks in each other's lists; its ties keep the given order."""
    ranks = np.zeros((len(order), len(order)))
    np.put_along_axis(ranks, order, np.arange(1.0, len(order)), axis=1)
    reverse = (ranks + ranks.T) / 2
    moves = np.argsort(np.take_along_axis(reverse, order, axis=1), axis=1, kind="stable")
    return reverse, np.take_along_axis(order, moves, axis=1)


def paper_scores(
    distances,
    weights=None,
    reverse=False,
    neighbours=None,
    steps=15,
    alpha=1 / 3,
    initial_neighbours=100,
    rank_threshold=5,
):
    p = k = 0
    for distance, weight in zip(distances, weights or [1] * len(distances), strict=True):
        distance = (distance + distance.T) / 2
        order = nearest_first(distance)
        if neighbours:
            sizes, mean = np.full(len(distance), neighbours), neighbours
        else:
            sizes, mean = san(distance, initial_neighbours, rank_threshold)
        for view in [(distance, order), reverse_distance(order)][: 1 + reverse]:
            affinity, edges = affinity_and_edges(*view, sizes, mean, alpha)
            p, k = p + weight * affinity, k + weight * edges
    scores, k = p / p.sum(axis=1, keepdims=True), k / k.sum(axis=1, keepdims=True)
    for _ in range(steps):
        scores = k @ scores @ k.T
    return scores
