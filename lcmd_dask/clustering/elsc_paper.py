"""The `paper` preset: k projections of k groups each, merged by CSPA, HGPA and MCLA."""

import logging
from dataclasses import replace
from functools import partial
from math import isqrt

import numpy as np

from lcmd_dask.clustering import consensus
from lcmd_dask.clustering.lsh import HashBuckets, RandomProjector, gaussian_directions
from lcmd_dask.clustering.medoids import PartitionEnsemble, fit_ensemble
from lcmd_dask.clustering.model import ElscFit, ElscModel, GroupVoteRule, ViewLayout
from lcmd_dask.clustering.partition import Partition, select_representatives
from lcmd_dask.clustering.points import MinHashSample, MultiViewVectors
from lcmd_dask.clustering.validity import ValidityVote, vote_on_cluster_count
from lcmd_dask.errors import LcmdError
from lcmd_dask.runtime.executor import Runner
from lcmd_dask.settings import ClusterParams

log = logging.getLogger(__name__)

MAX_PAPER_CLUSTERS = 128
MAX_CONSENSUS_ROWS = {"cspa": 5_000, "hgpa": 50_000}
_LIBRARIES = {"cspa": "pymetis", "hgpa": "mtkahypar", "mcla": "pymetis"}
_BUCKETS = 256
_SAMPLE = 8192
_VOTE_SAMPLE = 400
_MOST_VOTED = 40


def check_paper_elsc_limits(vectors: MultiViewVectors, params: ClusterParams) -> None:
    """Refuse what the chosen consensus functions cannot do, before any work."""
    if (clusters := params.clusters) and clusters > MAX_PAPER_CLUSTERS:
        raise LcmdError(
            f"`clusters={clusters}`: the paper preset makes at most {MAX_PAPER_CLUSTERS}"
        )
    for name in params.consensus_functions:
        if len(vectors) > MAX_CONSENSUS_ROWS.get(name, len(vectors)):
            held = "an n × n graph" if name == "cspa" else "every item in one hypergraph"
            raise LcmdError(
                f"{vectors.origin}: has {len(vectors):,} rows, but {name.upper()} holds {held} and "
                f"takes at most {MAX_CONSENSUS_ROWS[name]:,}: use `consensus='mcla'` or `preset='auto'`"
            )
        consensus.import_partitioner(_LIBRARIES[name])


def _hashing(
    rows: np.ndarray, widths: tuple[int, ...], count: int, seed: int
) -> tuple[RandomProjector, HashBuckets]:
    rng = np.random.default_rng(seed)
    projector = RandomProjector.fit(rows, widths, gaussian_directions(sum(widths), count, rng))
    return projector, HashBuckets.fit(projector.project(rows), _BUCKETS, rng)


def _merge(
    groups: np.ndarray, count: int, names: tuple[str, ...], seed: int
) -> tuple[str, np.ndarray]:
    results = {name: consensus.consensus_labels(groups, count, name, seed) for name in names}
    return (name := consensus.select_best_consensus(results)), results[name]


def _vote(
    rows: np.ndarray, widths: tuple[int, ...], most: int, names: tuple[str, ...], seed: int
) -> ValidityVote:
    """Step 1: run the whole method on a few rows for each count, and let the indices choose."""
    partitions = []
    for count in range(2, most + 1):
        projector, buckets = _hashing(rows, widths, count, seed)
        projected = projector.project(rows)
        groups = PartitionEnsemble.fit(buckets, projected, count).assign_groups(projected)
        partitions.append((count, _merge(groups, count, names, seed)[1]))
    return vote_on_cluster_count(projector.standardise(rows), partitions)


def _groups(
    projector: RandomProjector, ensemble: PartitionEnsemble, values: np.ndarray
) -> np.ndarray:
    return ensemble.assign_groups(projector.project(values))


def fit_paper_elsc(runner: Runner, vectors: MultiViewVectors, params: ClusterParams) -> ElscFit:
    """Steps 1 to 5, for vectors of shape (n, d).

    Holds each item's groups, of shape (n, k), unless MCLA is asked for alone, which streams.
    """
    clusters, seed, names = params.clusters, params.seed, params.consensus_functions
    rows = vectors.sample_for_clusters(runner, _SAMPLE, seed, clusters or 1).rows
    suggestion = None
    if clusters is None:
        most = max(min(isqrt(len(vectors) // 2), _MOST_VOTED, len(rows) // 2), 2)
        suggestion = _vote(rows[:_VOTE_SAMPLE], vectors.widths, most, names, seed).suggestion
        clusters = suggestion.count
    projector, buckets = _hashing(rows, vectors.widths, clusters, seed)
    ensemble = fit_ensemble(runner, vectors, projector, buckets, clusters)
    labels = None
    if names == ("mcla",) and len(vectors) > _SAMPLE:
        name, groups = "mcla", _groups(projector, ensemble, rows)
    else:
        groups = np.concatenate(vectors.map(runner, "group", partial(_groups, projector, ensemble)))
        name, labels = _merge(groups, clusters, names, seed)
        labels = np.unique(labels, return_inverse=True)[1].astype(np.int32)
        log.info("consensus by %s", name.upper())
    if labels is not None and name != "mcla":
        votes = consensus.co_membership_votes(groups, clusters, labels)
    else:
        votes = consensus.mcla_votes(groups, clusters, seed)
        # A meta-cluster that wins no item is dropped, so that the numbers have no gaps.
        votes = votes[:, np.unique(consensus.assign_by_votes(groups, clusters, votes))]
    if (found := votes.shape[1]) < clusters:
        log.warning("%s filled only %d of the %d clusters", name.upper(), found, clusters)
    unused = MinHashSample(np.empty(0, np.uint64), np.empty((0, clusters), np.float32))
    rule = GroupVoteRule(votes)
    model = ElscModel(
        ViewLayout.from_vectors(vectors),
        seed,
        len(vectors),
        found,
        projector,
        ensemble,
        rule,
        unused,
    )
    if labels is None:
        return ElscFit(model, replace(model.assign(runner, vectors), suggestion=suggestion))
    support = consensus.tally_votes(groups, clusters, votes)[np.arange(len(labels)), labels]
    return ElscFit(
        model, Partition(labels, select_representatives(labels, -support, found), suggestion)
    )
