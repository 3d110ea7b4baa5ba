"""Frey and Dueck's affinity propagation on a sparse matrix of similarities.

Entry (i, k) says how well k would stand for i. A pair with no entry is never matched; the
diagonal holds each item's similarity to itself, to which the preference is added.

Affinity propagation on a store, in rounds: each later one runs on the last one's exemplars.
"""

import logging
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components, shortest_path

from lcmd_dask.clustering.paris import ParisHierarchy, contract_graph
from lcmd_dask.errors import LcmdError
from lcmd_dask.kernels.jit import kernel
from lcmd_dask.ranges import split_batches
from lcmd_dask.runtime.executor import Runner
from lcmd_dask.store import Snapshot, schema
from lcmd_dask.tuning import TUNING

MAX_PROPAGATION_ITERATIONS = 1000
_STEADY_ITERATIONS = 25
_DAMPING = 0.8
_MOST_TRIALS = 12
_MOST_STALLS = 2
_UNCOVERED = -1e30

log = logging.getLogger(__name__)

_LONGEST_LIST = 100
# An early round's preference, in median similarities: low, for few exemplars.
_EARLY_PREFERENCE = 20
# An early round leaves the next at least this many exemplars for each wanted cluster.
_SPARE = 2
_BRIDGE_WEIGHT = 1e-6


@kernel
def _pass_messages(
    starts: np.ndarray,
    targets: np.ndarray,
    similarities: np.ndarray,
    preference: float,
    iterations: int,
) -> tuple[np.ndarray, bool]:
    """Which items are exemplars, and whether that has settled. The matrix has no diagonal."""
    n = len(starts) - 1
    zero, keep, move = np.float32(0), np.float32(_DAMPING), np.float32(1 - _DAMPING)
    responsibility, availability = np.zeros_like(similarities), np.zeros_like(similarities)
    own_responsibility, own_availability = np.zeros(n, np.float32), np.zeros(n, np.float32)
    # Each column's own responsibility plus its other positive ones.
    support, next_support = np.zeros(n, np.float32), np.zeros(n, np.float32)
    chosen, steady, own_similarity = np.zeros(n, np.bool_), 0, np.float32(preference)
    for _ in range(iterations):
        steady += 1
        for i in range(n):
            row = slice(starts[i], starts[i + 1])
            s, r, a, to = similarities[row], responsibility[row], availability[row], targets[row]
            others = support[i] - own_responsibility[i]
            own_availability[i] = keep * own_availability[i] + move * others
            if (own_availability[i] + own_responsibility[i] > 0) != chosen[i]:
                chosen[i], steady = not chosen[i], 0
            best, second, winner = own_availability[i] + own_similarity, np.float32(_UNCOVERED), -1
            for e in range(len(s)):
                a[e] = keep * a[e] + move * min(support[to[e]] - max(r[e], zero), zero)
                if a[e] + s[e] > second:
                    second = a[e] + s[e]
                    if second > best:
                        best, second, winner = second, best, e
            for e in range(len(s)):
                r[e] = keep * r[e] + move * (s[e] - (second if e == winner else best))
                if r[e] > 0:
                    next_support[to[e]] += r[e]
            rival = second if winner < 0 else best
            # An item with no other choice is simply an exemplar, with a finite message.
            lead = min(own_similarity - rival, abs(own_similarity) + np.float32(1))
            own_responsibility[i] = keep * own_responsibility[i] + move * lead
            next_support[i] += own_responsibility[i]
        support, next_support = next_support, support
        next_support[:] = 0
        if steady >= _STEADY_ITERATIONS and chosen.any():
            return chosen, True
    return chosen, False


@kernel
def _assign(
    starts: np.ndarray, targets: np.ndarray, similarities: np.ndarray, chosen: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each item's best exemplar and its similarity to it; itself where it has none."""
    exemplars, fits = np.arange(len(chosen)), np.where(chosen, 0, _UNCOVERED)
    for i in np.flatnonzero(~chosen):
        for e in range(starts[i], starts[i + 1]):
            if chosen[targets[e]] and similarities[e] > fits[i]:
                exemplars[i], fits[i] = targets[e], similarities[e]
    return exemplars, fits


@kernel
def _gains(
    starts: np.ndarray, targets: np.ndarray, similarities: np.ndarray, fits: np.ndarray
) -> np.ndarray:
    """How much the summed similarity would grow if each item became an exemplar."""
    gains = -fits
    for i in range(len(fits)):
        for e in range(starts[i], starts[i + 1]):
            gains[targets[e]] += max(similarities[e] - fits[i], 0)
    return gains


@dataclass(frozen=True)
class ExemplarAssignment:
    """Each item's exemplar, which is its own."""

    exemplars: np.ndarray
    converged: bool

    @property
    def is_exemplar(self) -> np.ndarray:
        return self.exemplars == np.arange(len(self.exemplars))

    @property
    def count(self) -> int:
        return int(self.is_exemplar.sum())


@dataclass(frozen=True)
class SparseSimilarities:
    """Negative similarities between different items; an item's to itself is 0."""

    starts: np.ndarray
    targets: np.ndarray
    values: np.ndarray

    @classmethod
    def from_costs(cls, costs: coo_array, seed: int) -> "SparseSimilarities":
        """Ties make the messages oscillate, so each cost is moved by a little noise."""
        other = costs.row != costs.col
        noise = np.random.default_rng(seed).random(int(other.sum()), np.float32)
        values = -(costs.data[other].astype(np.float32) + 1e-4 * noise) * (1 + 1e-4 * noise)
        matrix = csr_array((values, (costs.row[other], costs.col[other])), costs.shape)
        return cls(matrix.indptr.astype(np.int64), matrix.indices.astype(np.uint32), matrix.data)

    def __len__(self) -> int:
        return len(self.starts) - 1

    @property
    def median(self) -> float:
        return float(np.median(self.values)) if len(self.values) else -1.0

    @property
    def _arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.starts, self.targets, self.values

    def propagate(self, preference: float) -> ExemplarAssignment:
        chosen, converged = _pass_messages(*self._arrays, preference, MAX_PROPAGATION_ITERATIONS)
        return ExemplarAssignment(_assign(*self._arrays, chosen)[0], converged)

    def add_exemplars(self, outcome: ExemplarAssignment | None, count: int) -> ExemplarAssignment:
        """The outcome with the exemplars that help most added, until there are `count`."""
        chosen = outcome.is_exemplar if outcome else np.zeros(len(self), bool)
        while chosen.sum() < count:
            fits = _assign(*self._arrays, chosen)[1].clip(2 * self.values.min(initial=-1))
            gains = np.where(chosen, -np.inf, _gains(*self._arrays, fits))
            chosen[gains.argmax()] = True
        return ExemplarAssignment(
            _assign(*self._arrays, chosen)[0], outcome.converged if outcome else False
        )

    def search_preference(self, count: int) -> ExemplarAssignment:
        """Search the preference for `count` exemplars. More come back if fewer cannot cover all.

        The count moves in jumps, so where it skips `count`, the rest are added greedily.
        """
        if count >= len(self):
            return ExemplarAssignment(np.arange(len(self)), True)
        # The logarithm of the count falls about linearly with that of the preference's size.
        size = np.log(-self.median * max(len(self) / count / 8, 1))
        above: tuple[float, ExemplarAssignment] | None = None
        below: tuple[float, ExemplarAssignment] | None = None
        stalls = 0
        for _ in range(_MOST_TRIALS):
            outcome = self.propagate(-np.exp(size))
            # Oscillating messages give random exemplars, often far more, and may seem settled.
            settled = outcome.converged and (not above or outcome.count < 2 * above[1].count)
            if not settled and above and above[1].converged:
                break
            if outcome.count == count:
                return outcome
            if outcome.count < count:
                below = size, outcome
            else:
                stalls = stalls + 1 if above and outcome.count >= above[1].count else 0
                above = size, outcome
                if stalls == _MOST_STALLS and not below:
                    break
            if above and below:
                share = np.log(above[1].count / count) / np.log(above[1].count / below[1].count)
                size = above[0] + np.clip(share, 0.2, 0.8) * (below[0] - above[0])
            else:
                miss = np.log(outcome.count / count)
                size += 1.5 * miss + np.sign(miss) / 2 + stalls
        if below:
            return self.add_exemplars(below[1], count)
        assert above
        return above[1]


def _costs(sources: np.ndarray, targets: np.ndarray, scores: np.ndarray, size: int) -> coo_array:
    """The logarithm of how far each score falls short of its item's best."""
    best = np.zeros(size, scores.dtype)
    np.maximum.at(best, sources, scores)
    return coo_array((np.log(best[sources]) - np.log(scores), (sources, targets)), (size, size))


def _dense_costs(snapshot: Snapshot, rows: np.ndarray) -> coo_array:
    scores = snapshot[schema.DIFFUSED].take(rows)[:, rows]
    np.fill_diagonal(scores, 0)
    sources, targets = np.nonzero(scores > 0)
    return _costs(sources, targets, scores[sources, targets], len(rows))


def _listed_costs(snapshot: Snapshot, rows: np.ndarray) -> coo_array:
    """Among `rows`, which ascend. Store order keeps most of a list within such a block."""
    span = range(rows[0], rows[-1] + 1)
    head = range(min(snapshot[schema.RANKS.rows].shape[1], _LONGEST_LIST))
    lists = snapshot[schema.RANKS.rows].read(span, head)[rows - span.start]
    scores = snapshot[schema.RANKS.values].read(span, head)[rows - span.start]
    targets = np.searchsorted(rows, lists).clip(max=len(rows) - 1)
    kept = (rows[targets] == lists) & (scores > 0)
    return _costs(np.nonzero(kept)[0], targets[kept], scores[kept], len(rows))


def _early_round(similarities: SparseSimilarities, least: int) -> ExemplarAssignment:
    outcome = similarities.propagate(_EARLY_PREFERENCE * similarities.median)
    return outcome if outcome.count >= least else similarities.search_preference(least)


def _block_round(
    snapshot: Snapshot, share: float, seed: int, rows: np.ndarray
) -> ExemplarAssignment:
    similarities = SparseSimilarities.from_costs(_listed_costs(snapshot, rows), seed)
    return _early_round(similarities, int(np.ceil(share * len(rows))))


@dataclass(frozen=True)
class _Groups:
    """The nodes grouped by exemplar, and the length of each edge between two groups."""

    exemplars: np.ndarray
    of_node: np.ndarray
    lengths: coo_array

    @classmethod
    def of(cls, hierarchy: ParisHierarchy, outcome: ExemplarAssignment) -> "_Groups":
        exemplars, groups = np.unique(outcome.exemplars, return_inverse=True)
        links = contract_graph(hierarchy.graph, groups)
        if connected_components(links)[0] > 1:
            links = links + _BRIDGE_WEIGHT * hierarchy.bridge(groups)
        links = links.tocoo()
        volumes = links.sum(axis=1)
        links.data = 1e-3 - np.log(links.data / np.sqrt(volumes[links.row] * volumes[links.col]))
        return cls(exemplars, groups, links)

    def similarities(self, dense: bool, seed: int) -> SparseSimilarities:
        """Each exemplar speaks for its group, so its row is weighted by the group's size."""
        costs = self.lengths
        if dense:
            paths = shortest_path(costs.tocsr(), "D")
            costs = coo_array(np.minimum(paths, 2 * paths[np.isfinite(paths)].max() + 1))
        sizes = np.bincount(self.of_node)
        weighted = costs.data * sizes[costs.row] / sizes.mean()
        return SparseSimilarities.from_costs(coo_array((weighted, costs.coords), costs.shape), seed)


def _later_round(
    hierarchy: ParisHierarchy, earlier: ExemplarAssignment, clusters: int, seed: int
) -> ExemplarAssignment:
    groups = _Groups.of(hierarchy, earlier)
    dense = earlier.count <= TUNING.max_dense_propagation_nodes
    similarities = groups.similarities(dense, seed)
    if dense or _SPARE * clusters >= earlier.count:
        outcome = similarities.search_preference(clusters)
    else:
        outcome = _early_round(similarities, clusters)
    if dense and outcome.count > clusters:
        outcome = similarities.add_exemplars(None, clusters)
    exemplars = groups.exemplars[outcome.exemplars][groups.of_node]
    return ExemplarAssignment(exemplars, earlier.converged and outcome.converged)


def _first_round(
    runner: Runner, snapshot: Snapshot, rows: np.ndarray, clusters: int, seed: int
) -> ExemplarAssignment:
    if schema.DIFFUSED in snapshot and len(rows) <= TUNING.max_dense_propagation_nodes:
        return SparseSimilarities.from_costs(_dense_costs(snapshot, rows), seed).search_preference(
            clusters
        )
    blocks = split_batches(np.argsort(rows), TUNING.propagation_block_rows)
    block_round = partial(_block_round, snapshot, _SPARE * clusters / len(rows), seed)
    found = runner.map("propagate", block_round, [rows[block] for block in blocks])
    exemplars = np.empty(len(rows), np.int64)
    for block, part in zip(blocks, found, strict=True):
        exemplars[block] = block[part.exemplars]
    return ExemplarAssignment(exemplars, all(part.converged for part in found))


def find_exemplars(
    runner: Runner,
    snapshot: Snapshot,
    rows: np.ndarray,
    hierarchy: ParisHierarchy,
    clusters: int,
    seed: int,
) -> ExemplarAssignment:
    """Each node's exemplar. `rows` has each node's row in the store."""
    outcome = _first_round(runner, snapshot, rows, clusters, seed)
    while (count := outcome.count) > clusters:
        log.info("affinity propagation again, on %s exemplars", f"{count:,}")
        outcome = _later_round(hierarchy, outcome, clusters, seed)
        if outcome.count == count:
            raise LcmdError(
                f"the lists fall into {count:,} unconnected groups, which affinity propagation "
                f"cannot join into {clusters:,} clusters: use `method='elsc'`"
            )
    if not outcome.converged:
        log.warning(
            "affinity propagation did not converge in %d iterations: every item has an exemplar, "
            "but they may be poor ones; `method='elsc'` always finishes",
            MAX_PROPAGATION_ITERATIONS,
        )
    return outcome
