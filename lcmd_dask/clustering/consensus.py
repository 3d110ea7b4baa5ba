"""Merge partitions by consensus, and select the best result: steps 4 and 5 of ELSC as published.

ELSC (elsc.py) partitions the items several times, each time into `count` groups. A *consensus
function* merges these partitions into `count` clusters. There are three, from Strehl and Ghosh,
"Cluster ensembles", 2002: cluster-based similarity partitioning (CSPA), hypergraph partitioning
(HGPA) and meta-clustering (MCLA).

Throughout, `groups` has shape (items, partitions) and holds each item's group in each partition. A
table of *votes* has a row for each group of each partition and a column for each cluster, and lets
a model assign new items.
"""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from lcmd_dask.clustering.partition import contingency_table
from lcmd_dask.errors import LcmdError

# The most items that a consensus function takes.
MAX_CONSENSUS_ROWS = {"cspa": 5_000, "hgpa": 50_000}
# The reason for each of those limits, for the error message.
_HELD_IN_MEMORY = {"cspa": "an n × n graph", "hgpa": "every item in one hypergraph"}
# The optional library that each function needs.
_PARTITIONERS = {"cspa": "pymetis", "hgpa": "mtkahypar", "mcla": "pymetis"}
# The fraction by which one of HGPA's clusters may exceed the mean size.
_MAX_IMBALANCE = 0.05
# METIS takes integer weights, so Jaccard similarities are multiplied by this and rounded up.
_JACCARD_SCALE = 10_000


def check_consensus_limits(functions: Sequence[str], n_rows: int, origin: str) -> None:
    """Raise `LcmdError` if a consensus function cannot take `n_rows` items or lacks its library."""
    for function in functions:
        max_rows = MAX_CONSENSUS_ROWS.get(function, n_rows)
        if n_rows > max_rows:
            raise LcmdError(
                f"{origin}: has {n_rows:,} rows, but {function.upper()} holds "
                f"{_HELD_IN_MEMORY[function]} and takes at most {max_rows:,}: "
                "use `consensus='mcla'` or `preset='auto'`"
            )
        _import_partitioner(_PARTITIONERS[function])


# --- Step 4: merge


def consensus_labels(groups: np.ndarray, count: int, function: str, seed: int) -> np.ndarray:
    """Merge the partitions by "cspa", "hgpa" or "mcla", and return each item's cluster."""
    if count == 1:
        return np.zeros(len(groups), np.int64)
    return {"cspa": cspa, "hgpa": hgpa, "mcla": mcla}[function](groups, count, seed)


def cspa(groups: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Cut the n × n graph in which two items are linked by the number of groups they share."""
    members = _membership_matrix(groups, count)
    return _partition_graph((members @ members.T).tocsr(), count, seed)


def hgpa(groups: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Partition the hypergraph whose edges are the groups, cutting as few as possible."""
    library = _import_partitioner("mtkahypar")
    kahypar = _initialise_kahypar()
    columns = _membership_matrix(groups, count).tocsc()
    group_members = np.split(columns.indices, columns.indptr[1:-1])
    edges = [members.tolist() for members in group_members if len(members) > 1]
    context = kahypar.context_from_preset(library.PresetType.DETERMINISTIC)
    context.set_partitioning_parameters(count, _MAX_IMBALANCE, library.Objective.CUT)
    context.logging = False
    library.set_seed(seed % 2**31)
    hypergraph = kahypar.create_hypergraph(context, len(groups), len(edges), edges)
    return np.array(hypergraph.partition(context).get_partition())


def mcla(groups: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Cluster the groups into meta-clusters, and assign each item by its groups' votes."""
    return _assign_by_votes(groups, count, _mcla_votes(groups, count, seed))


def _mcla_votes(groups: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Cut the groups into meta-clusters by Jaccard similarity, and return the table of votes.

    A group votes only for its meta-cluster, with the weight 1 / (the number of groups in it).
    """
    members = _membership_matrix(groups, count)
    sizes = members.sum(axis=0)
    used = np.flatnonzero(sizes)
    overlaps = (members[:, used].T @ members[:, used]).tocoo()
    unions = sizes[used[overlaps.row]] + sizes[used[overlaps.col]] - overlaps.data
    overlaps.data = np.ceil(_JACCARD_SCALE * overlaps.data / unions)
    meta_clusters = _partition_graph(overlaps.tocsr(), count, seed)
    votes = np.zeros((len(sizes), count), np.float32)
    votes[used, meta_clusters] = 1 / np.bincount(meta_clusters)[meta_clusters]
    return votes


def _membership_matrix(groups: np.ndarray, count: int) -> csr_array:
    """Return a 0/1 matrix with a row per item and a column per group of each partition."""
    n_items, n_partitions = groups.shape
    columns = (groups + np.arange(n_partitions) * count).ravel()
    starts = np.arange(n_items + 1) * n_partitions
    ones = np.ones(groups.size, np.float32)
    return csr_array((ones, columns, starts), (n_items, n_partitions * count))


def _partition_graph(weights: csr_array, count: int, seed: int) -> np.ndarray:
    """Cut a graph with integer weights into `count` parts of equal size, using METIS."""
    pymetis = _import_partitioner("pymetis")
    if weights.shape[0] <= count:
        return np.arange(weights.shape[0])
    weights.setdiag(0)
    weights.eliminate_zeros()
    dtype = pymetis.zero_copy_dtype()
    adjacency = pymetis.CSRAdjacency(weights.indptr.astype(dtype), weights.indices.astype(dtype))
    parts = pymetis.part_graph(
        count,
        adjacency,
        eweights=weights.data.astype(dtype),
        recursive=True,
        options=pymetis.Options(seed=seed % 2**31),
    )
    return np.asarray(parts.vertex_part, np.int64)


def _import_partitioner(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise LcmdError(
            f"the paper preset needs {name}: pip install 'lcmd-dask[partitioners]'"
        ) from error


@cache
def _initialise_kahypar() -> Any:
    """Initialise Mt-KaHyPar with one thread, once per process."""
    return _import_partitioner("mtkahypar").initialize(1, print_warnings=False)


# --- Step 5: select


def select_best_consensus(results: dict[str, np.ndarray]) -> str:
    """Return the name of the labelling whose summed NMI with the others is highest."""

    def agreement(name: str) -> float:
        labels = results[name]
        return sum(normalised_mutual_information(labels, other) for other in results.values())

    return max(results, key=agreement)


def normalised_mutual_information(a: np.ndarray, b: np.ndarray) -> float:
    """Compute the NMI of two labellings, 2 I(a; b) / (H(a) + H(b)).

    scikit-learn's version is slow to import, and its rounding would break ties differently, which
    would renumber the clusters.
    """
    table = contingency_table(a, b)
    entropy_sum = _entropy(table.sum(axis=0)) + _entropy(table.sum(axis=1))
    if not entropy_sum:
        return 1.0
    return max(2 * (entropy_sum - _entropy(table.data)) / entropy_sum, 0.0)


def _entropy(counts: np.ndarray) -> float:
    shares = counts[counts > 0] / counts.sum()
    return float(-(shares * np.log(shares)).sum())


# --- Votes, by which a model assigns items


def winning_mcla_votes(groups: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return MCLA's votes without the meta-clusters that win no item, so no cluster is empty."""
    votes = _mcla_votes(groups, count, seed)
    return votes[:, np.unique(_assign_by_votes(groups, count, votes))]


def co_membership_votes(groups: np.ndarray, count: int, labels: np.ndarray) -> np.ndarray:
    """Return as each group's vote for a cluster the fraction of that cluster in the group."""
    clusters = _membership_matrix(labels[:, None], int(labels.max()) + 1)
    overlaps = (_membership_matrix(groups, count).T @ clusters).toarray()
    return overlaps / clusters.sum(axis=0).clip(1)


def tally_votes(groups: np.ndarray, count: int, votes: np.ndarray) -> np.ndarray:
    """Sum the votes of each item's groups, giving an array of shape (items, clusters)."""
    return _membership_matrix(groups, count) @ votes


def _assign_by_votes(groups: np.ndarray, count: int, votes: np.ndarray) -> np.ndarray:
    return tally_votes(groups, count, votes).argmax(axis=1).astype(np.int32)
