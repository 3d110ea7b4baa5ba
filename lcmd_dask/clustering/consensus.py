"""Strehl and Ghosh's three ways to merge partitions, and the choice among them.

`groups` has a row for each item and a column for each partition, with values below `count`.
"""

from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from lcmd_dask.clustering.partition import contingency_table
from lcmd_dask.errors import LcmdError

_IMBALANCE = 0.05
_JACCARD_STEPS = 10_000


def import_partitioner(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise LcmdError(
            f"the paper preset needs {name}: pip install 'lcmd-dask[partitioners]'"
        ) from error


def membership_matrix(groups: np.ndarray, count: int) -> csr_array:
    """The 0/1 matrix H, with a column for each group of each partition."""
    n, partitions = groups.shape
    columns = (groups + np.arange(partitions) * count).ravel()
    starts = np.arange(n + 1) * partitions
    return csr_array((np.ones(groups.size, np.float32), columns, starts), (n, partitions * count))


def _metis(weights: csr_array, count: int, seed: int) -> np.ndarray:
    """Cut a graph with whole weights into parts of equal size."""
    pymetis = import_partitioner("pymetis")
    if weights.shape[0] <= count:
        return np.arange(weights.shape[0])
    weights.setdiag(0)
    weights.eliminate_zeros()
    index = pymetis.zero_copy_dtype()
    adjacency = pymetis.CSRAdjacency(weights.indptr.astype(index), weights.indices.astype(index))
    parts = pymetis.part_graph(
        count,
        adjacency,
        eweights=weights.data.astype(index),
        recursive=True,
        options=pymetis.Options(seed=seed % 2**31),
    )
    return np.asarray(parts.vertex_part, np.int64)


def cspa(groups: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Cut the graph of how many groups two items share. Holds n × n numbers."""
    members = membership_matrix(groups, count)
    return _metis((members @ members.T).tocsr(), count, seed)


@cache
def _kahypar() -> Any:
    return import_partitioner("mtkahypar").initialize(1, False)


def hgpa(groups: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Cut as few groups as possible, as the edges of a hypergraph."""
    library, kahypar = import_partitioner("mtkahypar"), _kahypar()
    columns = membership_matrix(groups, count).tocsc()
    edges = [e.tolist() for e in np.split(columns.indices, columns.indptr[1:-1]) if len(e) > 1]
    context = kahypar.context_from_preset(library.PresetType.DETERMINISTIC)
    context.set_partitioning_parameters(count, _IMBALANCE, library.Objective.CUT)
    context.logging = False
    library.set_seed(seed % 2**31)
    hypergraph = kahypar.create_hypergraph(context, len(groups), len(edges), edges)
    return np.array(hypergraph.partition(context).get_partition())


def mcla_votes(groups: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Cut the groups into meta-clusters by Jaccard similarity; return each group's votes."""
    members = membership_matrix(groups, count)
    sizes = members.sum(axis=0)
    used = np.flatnonzero(sizes)
    shared = (members[:, used].T @ members[:, used]).tocoo()
    unions = sizes[used[shared.row]] + sizes[used[shared.col]] - shared.data
    shared.data = np.ceil(_JACCARD_STEPS * shared.data / unions)
    metas = _metis(shared.tocsr(), count, seed)
    votes = np.zeros((len(sizes), count), np.float32)
    votes[used, metas] = 1 / np.bincount(metas)[metas]
    return votes


def co_membership_votes(groups: np.ndarray, count: int, labels: np.ndarray) -> np.ndarray:
    """Votes that send an item to the cluster whose members share most groups with it."""
    clusters = membership_matrix(labels[:, None], int(labels.max()) + 1)
    return (membership_matrix(groups, count).T @ clusters).toarray() / clusters.sum(axis=0).clip(1)


def tally_votes(groups: np.ndarray, count: int, votes: np.ndarray) -> np.ndarray:
    """The votes that each item's groups give each cluster."""
    return membership_matrix(groups, count) @ votes


def assign_by_votes(groups: np.ndarray, count: int, votes: np.ndarray) -> np.ndarray:
    """For each item, the cluster that its groups give most votes."""
    return tally_votes(groups, count, votes).argmax(axis=1).astype(np.int32)


def _entropy(counts: np.ndarray) -> float:
    shares = counts[counts > 0] / counts.sum()
    return float(-(shares * np.log(shares)).sum())


def normalised_mutual_information(a: np.ndarray, b: np.ndarray) -> float:
    """scikit-learn's takes long to import, and its rounding would renumber the clusters of ties."""
    table = contingency_table(a, b)
    both = _entropy(table.sum(axis=0)) + _entropy(table.sum(axis=1))
    return max(2 * (both - _entropy(table.data)) / both, 0.0) if both else 1.0


def select_best_consensus(results: dict[str, np.ndarray]) -> str:
    """Step 5: the name of the labels, of shape (n,), whose summed NMI to the others is highest."""
    return max(
        results,
        key=lambda a: sum(normalised_mutual_information(results[a], b) for b in results.values()),
    )


def consensus_labels(groups: np.ndarray, count: int, name: str, seed: int) -> np.ndarray:
    if count == 1:
        return np.zeros(len(groups), np.int64)
    if name == "mcla":
        return assign_by_votes(groups, count, mcla_votes(groups, count, seed))
    return {"cspa": cspa, "hgpa": hgpa}[name](groups, count, seed)
