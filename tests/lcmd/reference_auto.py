"""The `auto` preset from the joint distance on, in plain dense float64: what the engine must match.

Every stage reads only the neighbour lists, so the same recipe runs on a million items.
"""

import numpy as np
from scipy.spatial.distance import cdist

LIST_LENGTH = 100
SCALE_NEIGHBOURS = 20
SAN_NEIGHBOURS = 24
SAN_STEPS = 16
MEMBER_SHARE = 1e-4
RANK_THRESHOLD = 5
SIZE_WITHOUT_CONFIDENCE = 10
SIZE_MARGIN = 14
MAX_EDGES = 20
COPY_RATIO = 1 / 3
BANDWIDTH = 0.52
MAX_EXPONENT = 60.0
ONE_WAY_SHARE = 0.3
WALK_STEPS = 24
DEGREE_FLOOR = 0.03
WALK_ENTRIES = 128
MIN_RATIO = 1e-3
LEAK = 0.02
SCATTER_EDGES = 5
RIDGE, RIDGE_FOR_FEW = 0.1, 0.2
MANY_DIMENSIONS = 20
FIRST_PAGE = (4, 6, 8, 9, 10)


def neighbour_lists(distance):
    """Each item's nearest others and their distances, nearest first."""
    others = np.array(distance, np.float64)
    np.fill_diagonal(others, np.inf)
    ids = np.argsort(others, axis=1, kind="stable")[:, : min(LIST_LENGTH, len(others) - 1)]
    return ids, np.take_along_axis(others, ids, axis=1)


def affinities(ratios):
    # A near copy would trap the walk, so it weighs as much as an ordinary neighbour.
    ratios = np.where(ratios < COPY_RATIO, 1, ratios)
    return np.exp(-np.minimum((ratios / BANDWIDTH) ** 3, MAX_EXPONENT))


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def whitened(vectors, joint_distance):
    """One measure's vectors, shrunk along the graph's edges, at a typical distance of 1."""
    ids, distances = neighbour_lists(joint_distance)
    scales = distances[:, :SCALE_NEIGHBOURS].mean(axis=1, keepdims=True)
    shares = affinities(distances[:, :SCATTER_EDGES] / scales)
    along = unit(vectors[ids[:, :SCATTER_EDGES]] - vectors[:, None])
    scatter = np.einsum("ie,iea,ieb->ab", shares / shares.sum(1, keepdims=True), along, along)
    values, axes = np.linalg.eigh(scatter)
    ridge = RIDGE + RIDGE_FOR_FEW * (vectors.shape[1] / len(vectors)) ** 2
    ridge *= (values**2).sum() / values.sum()
    rows = (vectors - np.median(vectors, axis=0)) @ axes / np.sqrt(values + ridge)
    left = values / (values + ridge)
    rows = unit(rows) if left.sum() ** 2 / (left**2).sum() >= MANY_DIMENSIONS else rows
    return rows / (2**0.5 * np.linalg.norm(rows, axis=1).mean())


def learnt_lists(joint_distance, learnt):
    """The same lists in the order of the weighted sum over `learnt`: pairs of weight and rows."""
    ids, _ = neighbour_lists(joint_distance)
    distances = np.take_along_axis(sum(w * cdist(rows, rows) for w, rows in learnt), ids, axis=1)
    order = np.argsort(distances, axis=1, kind="stable")
    return np.take_along_axis(ids, order, axis=1), np.take_along_axis(distances, order, axis=1)


def listed_distance(ids, distances):
    """What the lists know of each pair; for a pair in neither list, the best lower bound."""
    rows = np.arange(len(ids))[:, None]
    known = np.maximum.outer(distances[:, -1], distances[:, -1])
    known[rows, ids] = known[ids, rows] = distances
    np.fill_diagonal(known, 0)
    return known


def onto_simplex(point):
    """The nearest non-negative vector that sums to 1."""
    shifts = (np.cumsum(np.sort(point)[::-1]) - 1) / np.arange(1, len(point) + 1)
    return np.maximum(point - shifts.max(), 0)


def dominant_rank(local):
    """The rank of the farthest member of item 0's dominant set; 0 if the row is not confident."""
    affinity = 1 - local / (local.max() or 1)
    prior = affinity[0]
    payoff = affinity * np.sqrt(np.outer(prior, prior))
    np.fill_diagonal(payoff, 0)
    shares = prior / prior.sum()
    for _ in range(SAN_STEPS):
        shares = onto_simplex(shares + payoff @ shares)
    members = shares > MEMBER_SHARE
    confident = members[0] and members[1 : RANK_THRESHOLD + 1].any()
    return np.flatnonzero(members)[-1] if confident else 0


def neighbourhood_sizes(ids, distances):
    """Self-adaptive neighbourhoods: how many of its nearest each item links to."""
    known = listed_distance(ids, distances)
    members = np.column_stack([np.arange(len(ids)), ids[:, :SAN_NEIGHBOURS]])
    ranks = np.array([dominant_rank(known[np.ix_(row, row)]) for row in members])
    sizes, confident = np.minimum(ranks + SIZE_MARGIN, min(MAX_EDGES, ids.shape[1])), ranks > 0
    usual = int(sizes[confident].mean() + 0.5) if confident.any() else SIZE_WITHOUT_CONFIDENCE
    return np.where(confident, sizes, usual)


def distance_ratios(ids, distances):
    """Each listed distance over the usual neighbour distance at its two ends; 0 for a copy."""
    scales = distances[:, :SCALE_NEIGHBOURS].mean(axis=1)
    usual = (scales[:, None] + scales[ids]) / 2
    return distances / np.maximum(usual, np.maximum(distances * MIN_RATIO, 1e-300))


def edge_weights(ids, ratios, sizes):
    """The n × n graph, before its rows are scaled."""
    inside = np.arange(ids.shape[1]) < sizes[:, None]
    weights = np.zeros((len(ids), len(ids)))
    np.put_along_axis(weights, ids, affinities(ratios) * inside, axis=1)
    even = (weights > 0) * np.where(weights.T > 0, 1, ONE_WAY_SHARE)
    degrees = (weights := weights * even).sum(axis=1, keepdims=True)
    return (1 - LEAK) * weights + LEAK * degrees * even / even.sum(axis=1, keepdims=True)


def visits(transition):
    """Row i sums a walk from i over its steps. Momentum carries it further than plain steps."""
    previous = current = total = np.eye(transition.shape[0])
    for step in range(WALK_STEPS):
        momentum = step / (step + 3)
        previous, current = current, (1 + momentum) * (current @ transition) - momentum * previous
        total = total + current
    return np.maximum(total, 0)


def stored_walks(weights):
    """Each item's walk as a sparse vector of unit length."""
    degrees = weights.sum(axis=1)
    # Well-connected items collect visits from everywhere, which says little about the start.
    walks = visits(weights / degrees[:, None]) / np.sqrt(degrees + DEGREE_FLOOR)
    weakest = np.argsort(-walks, axis=1, kind="stable")[:, WALK_ENTRIES:]
    np.put_along_axis(walks, weakest, 0, axis=1)
    return np.sqrt(walks / walks.sum(axis=1, keepdims=True))


def walk_scores(walks, ids, ratios):
    """The walks' cosines, raised for listed pairs that are unusually close."""
    scores = walks @ walks.T
    scores[np.arange(len(ids))[:, None], ids] /= np.clip(ratios, MIN_RATIO, 1)
    return scores


def auto_walks(ids, distances):
    ratios = distance_ratios(ids, distances)
    return stored_walks(edge_weights(ids, ratios, neighbourhood_sizes(ids, distances)))


def auto_scores(ids, distances):
    """Row q scores every item for q, larger nearer. The joint distance breaks ties."""
    return walk_scores(auto_walks(ids, distances), ids, distance_ratios(ids, distances))


def with_first_page(ranking, nearest):
    """One query's ranking, with the input's `nearest` moved up to their places."""
    ranking = list(ranking)
    for item, place in zip(nearest, FIRST_PAGE, strict=False):
        if ranking.index(item) >= place:
            ranking.remove(item)
            ranking.insert(place - 1, item)
    return ranking
