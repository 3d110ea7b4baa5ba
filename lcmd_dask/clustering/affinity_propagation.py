"""Cluster a store by affinity propagation (Frey and Dueck, 2007) on its re-ranked scores.

Affinity propagation chooses some items as *exemplars*, and assigns every item to one of them. The
similarity s(i, k) says how well k would represent i. It is minus the pair's *cost*, and i cannot
choose k if that cost is unknown. The *preference* is each item's similarity to itself: the lower it
is, the fewer exemplars emerge.

Neighbour lists are too short to give few clusters, so the method runs in rounds. The first round
runs on the store's nodes (distinct items), and each later one on the previous round's exemplars.
"""

import logging
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components, shortest_path

from lcmd_dask.clustering.nodes import StoreNodes
from lcmd_dask.clustering.paris import ParisHierarchy, contract_graph
from lcmd_dask.errors import LcmdError
from lcmd_dask.kernels.jit import kernel
from lcmd_dask.ranges import split_batches
from lcmd_dask.store import Snapshot, schema
from lcmd_dask.tuning import TUNING

log = logging.getLogger(__name__)

MAX_PROPAGATION_ITERATIONS = 1000
# The messages have converged once the exemplars stay the same for this many iterations.
_STEADY_ITERATIONS = 25
# The weight of a message's old value in each update.
_DAMPING = 0.8
# A finite stand-in for −∞, for an item that has no exemplar to choose.
_NO_SIMILARITY = -1e30
# The search for a preference ends after this many trials, or after this many in a row that fail to
# reduce the number of exemplars.
_MAX_TRIALS = 12
_MAX_STALLS = 2

# Entries of each re-ranked list that are used.
_MAX_LIST_LENGTH = 100
# The preference of a round that is not the last, as a multiple of the median similarity. That
# median is negative, so this is a low preference, which gives few exemplars.
_EARLY_PREFERENCE = 20
# The first round leaves at least this many exemplars for each requested cluster.
_EXEMPLARS_PER_CLUSTER = 2
# The weight of the links that are added to connect a disconnected graph, relative to its edges.
_BRIDGE_WEIGHT = 1e-6


@dataclass(frozen=True)
class ExemplarAssignment:
    """Each item's exemplar, and whether the messages converged. An exemplar is its own exemplar."""

    exemplars: np.ndarray
    converged: bool

    @property
    def is_exemplar(self) -> np.ndarray:
        """A mask of the items that are exemplars."""
        return self.exemplars == np.arange(len(self.exemplars))

    @property
    def count(self) -> int:
        """The number of exemplars."""
        return int(self.is_exemplar.sum())


def find_exemplars(
    nodes: StoreNodes, hierarchy: ParisHierarchy, count: int, seed: int
) -> ExemplarAssignment:
    """Assign each node to one of `count` exemplars. Later rounds use the graph of `hierarchy`."""
    assignment = _run_first_round(nodes, count, seed)
    while assignment.count > count:
        previous_count = assignment.count
        log.info("affinity propagation again, on %s exemplars", f"{previous_count:,}")
        assignment = _run_later_round(hierarchy, assignment, count, seed)
        if assignment.count == previous_count:
            raise LcmdError(
                f"the lists fall into {previous_count:,} unconnected groups, which affinity "
                f"propagation cannot join into {count:,} clusters: use `method='elsc'`"
            )
    if not assignment.converged:
        log.warning(
            "affinity propagation did not converge in %d iterations: every item has an exemplar, "
            "but they may be poor ones; `method='elsc'` always finishes",
            MAX_PROPAGATION_ITERATIONS,
        )
    return assignment


# --- The rounds


def _run_first_round(nodes: StoreNodes, count: int, seed: int) -> ExemplarAssignment:
    """Propagate block by block, or over all pairs if the store is small and scores every pair."""
    snapshot = nodes.snapshot
    rows = nodes.rows
    if schema.DIFFUSED in snapshot and len(rows) <= TUNING.max_dense_propagation_nodes:
        similarities = SparseSimilarities.from_costs(_read_dense_costs(snapshot, rows), seed)
        return similarities.search_preference(count)
    blocks = split_batches(np.argsort(rows), TUNING.propagation_block_rows)
    min_share = _EXEMPLARS_PER_CLUSTER * count / len(rows)
    propagate = partial(_propagate_in_block, snapshot, min_share, seed)
    results = nodes.stages.runner.map("propagate", propagate, [rows[block] for block in blocks])
    exemplars = np.empty(len(rows), np.int64)
    for block, result in zip(blocks, results, strict=True):
        exemplars[block] = block[result.exemplars]
    return ExemplarAssignment(exemplars, all(result.converged for result in results))


def _propagate_in_block(
    snapshot: Snapshot, min_share: float, seed: int, rows: np.ndarray
) -> ExemplarAssignment:
    """Propagate among `rows`, keeping at least `min_share` of them as exemplars."""
    similarities = SparseSimilarities.from_costs(_read_listed_costs(snapshot, rows), seed)
    return similarities.reduce_exemplars(int(np.ceil(min_share * len(rows))))


def _read_dense_costs(snapshot: Snapshot, rows: np.ndarray) -> coo_array:
    """Return the costs among `rows`, from the diffused matrix of a store in exact mode."""
    scores = snapshot[schema.DIFFUSED].take(rows)[:, rows]
    np.fill_diagonal(scores, 0)
    sources, targets = np.nonzero(scores > 0)
    return _costs_from_scores(sources, targets, scores[sources, targets], len(rows))


def _read_listed_costs(snapshot: Snapshot, rows: np.ndarray) -> coo_array:
    """Return the costs among ascending `rows`, from their re-ranked lists.

    A store keeps similar items together, so most entries lie within `rows`. The rest are dropped.
    """
    span = range(rows[0], rows[-1] + 1)
    columns = range(min(snapshot[schema.RANKS.rows].shape[1], _MAX_LIST_LENGTH))
    lists = snapshot[schema.RANKS.rows].read(span, columns)[rows - span.start]
    scores = snapshot[schema.RANKS.values].read(span, columns)[rows - span.start]
    targets = np.searchsorted(rows, lists).clip(max=len(rows) - 1)
    usable = (rows[targets] == lists) & (scores > 0)
    return _costs_from_scores(np.nonzero(usable)[0], targets[usable], scores[usable], len(rows))


def _costs_from_scores(
    sources: np.ndarray, targets: np.ndarray, scores: np.ndarray, n_items: int
) -> coo_array:
    """Give each pair the cost log(the source's best score / the pair's score)."""
    best = np.zeros(n_items, scores.dtype)
    np.maximum.at(best, sources, scores)
    costs = np.log(best[sources]) - np.log(scores)
    return coo_array((costs, (sources, targets)), (n_items, n_items))


def _run_later_round(
    hierarchy: ParisHierarchy, previous: ExemplarAssignment, count: int, seed: int
) -> ExemplarAssignment:
    """Propagate among the previous round's exemplars, each of which stands for its group."""
    exemplars, groups = np.unique(previous.exemplars, return_inverse=True)
    is_dense = previous.count <= TUNING.max_dense_propagation_nodes
    similarities = SparseSimilarities.from_costs(_group_costs(hierarchy, groups, is_dense), seed)
    if is_dense or _EXEMPLARS_PER_CLUSTER * count >= previous.count:
        assignment = similarities.search_preference(count)
    else:
        assignment = similarities.reduce_exemplars(count)
    if is_dense and assignment.count > count:
        # No preference gave few enough, so choose all the exemplars greedily.
        assignment = similarities.add_exemplars(start=None, count=count)
    converged = previous.converged and assignment.converged
    return ExemplarAssignment(exemplars[assignment.exemplars][groups], converged)


def _group_costs(hierarchy: ParisHierarchy, groups: np.ndarray, is_dense: bool) -> coo_array:
    """Return the costs between groups of nodes: for linked pairs, or if `is_dense` for all pairs.

    A link of weight w has the length 0.001 − log(w / √(v v')), where v and v' are the total edge
    weights of its two groups. Dense costs are the lengths of shortest paths, and a pair with no
    path costs more than twice the longest.
    """
    links = contract_graph(hierarchy.graph, groups)
    if connected_components(links)[0] > 1:
        links = links + _BRIDGE_WEIGHT * hierarchy.bridge(groups)
    costs = links.tocoo()
    volumes = costs.sum(axis=1)
    costs.data = 1e-3 - np.log(costs.data / np.sqrt(volumes[costs.row] * volumes[costs.col]))
    if is_dense:
        paths = shortest_path(costs.tocsr(), method="D")
        costs = coo_array(np.minimum(paths, 2 * paths[np.isfinite(paths)].max() + 1))
    # An exemplar chooses for its whole group, so its row is weighted by the group's size.
    sizes = np.bincount(groups)
    weighted = costs.data * sizes[costs.row] / sizes.mean()
    return coo_array((weighted, costs.coords), costs.shape)


# --- One round


class _Trial(NamedTuple):
    """The result of propagating with the preference −exp(log_penalty)."""

    log_penalty: float
    assignment: ExemplarAssignment


@dataclass(frozen=True)
class SparseSimilarities:
    """Similarities between different items, all below zero, as the arrays of a CSR matrix."""

    starts: np.ndarray
    targets: np.ndarray
    values: np.ndarray

    @classmethod
    def from_costs(cls, costs: coo_array, seed: int) -> "SparseSimilarities":
        """Negate the costs, and add a little noise, because ties make the messages oscillate."""
        off_diagonal = costs.row != costs.col
        noise = np.random.default_rng(seed).random(int(off_diagonal.sum()), np.float32)
        values = -(costs.data[off_diagonal].astype(np.float32) + 1e-4 * noise) * (1 + 1e-4 * noise)
        matrix = csr_array(
            (values, (costs.row[off_diagonal], costs.col[off_diagonal])), costs.shape
        )
        return cls(matrix.indptr.astype(np.int64), matrix.indices.astype(np.uint32), matrix.data)

    def __len__(self) -> int:
        return len(self.starts) - 1

    @property
    def median(self) -> float:
        """The median similarity, or −1 if there is none."""
        return float(np.median(self.values)) if len(self.values) else -1.0

    @property
    def _arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.starts, self.targets, self.values

    def propagate(self, preference: float) -> ExemplarAssignment:
        """Run affinity propagation with one preference for all items."""
        is_exemplar, converged = _pass_messages(
            *self._arrays, preference, MAX_PROPAGATION_ITERATIONS
        )
        exemplars, _ = _assign_to_exemplars(*self._arrays, is_exemplar)
        return ExemplarAssignment(exemplars, converged)

    def reduce_exemplars(self, min_count: int) -> ExemplarAssignment:
        """Find few exemplars, but at least `min_count`, for a further round to work on."""
        assignment = self.propagate(_EARLY_PREFERENCE * self.median)
        return assignment if assignment.count >= min_count else self.search_preference(min_count)

    def search_preference(self, count: int) -> ExemplarAssignment:
        """Search for the preference that gives `count` exemplars.

        The number of exemplars moves in jumps. If it skips `count`, the missing exemplars are added
        greedily. More than `count` are returned if no preference gives so few.
        """
        if count >= len(self):
            return ExemplarAssignment(np.arange(len(self)), converged=True)
        # Search on logarithms, because log(count) falls about linearly with log(−preference).
        log_penalty = np.log(-self.median * max(len(self) / count / 8, 1))
        too_many: _Trial | None = None
        too_few: _Trial | None = None
        stalls = 0
        for _ in range(_MAX_TRIALS):
            assignment = self.propagate(-np.exp(log_penalty))
            if too_many and _began_to_oscillate(too_many.assignment, assignment):
                break
            if assignment.count == count:
                return assignment
            if assignment.count < count:
                too_few = _Trial(log_penalty, assignment)
            else:
                has_stalled = too_many and assignment.count >= too_many.assignment.count
                stalls = stalls + 1 if has_stalled else 0
                too_many = _Trial(log_penalty, assignment)
                if stalls == _MAX_STALLS and not too_few:
                    break
            if too_many and too_few:
                log_penalty = _interpolate_log_penalty(too_many, too_few, count)
            else:
                log_excess = np.log(assignment.count / count)
                log_penalty += 1.5 * log_excess + np.sign(log_excess) / 2 + stalls
        if too_few:
            return self.add_exemplars(too_few.assignment, count)
        assert too_many
        return too_many.assignment

    def add_exemplars(self, start: ExemplarAssignment | None, count: int) -> ExemplarAssignment:
        """Greedily add exemplars to those of `start`, if any, until there are `count`."""
        is_exemplar = start.is_exemplar if start else np.zeros(len(self), bool)
        while is_exemplar.sum() < count:
            _, fits = _assign_to_exemplars(*self._arrays, is_exemplar)
            # Replace −∞ by a value below every similarity, so that the gains stay comparable.
            fits = fits.clip(2 * self.values.min(initial=-1))
            gains = np.where(is_exemplar, -np.inf, _exemplar_gains(*self._arrays, fits))
            is_exemplar[gains.argmax()] = True
        exemplars, _ = _assign_to_exemplars(*self._arrays, is_exemplar)
        return ExemplarAssignment(exemplars, start.converged if start else False)


def _began_to_oscillate(earlier: ExemplarAssignment, latest: ExemplarAssignment) -> bool:
    """Return whether lowering the preference has made converging messages oscillate.

    Oscillating messages can seem converged, but give random exemplars, and often far too many.
    """
    return earlier.converged and (not latest.converged or latest.count >= 2 * earlier.count)


def _interpolate_log_penalty(too_many: _Trial, too_few: _Trial, count: int) -> float:
    """Estimate the log penalty that gives `count` exemplars, not too close to either trial's."""
    high_count = too_many.assignment.count
    fraction = np.log(high_count / count) / np.log(high_count / too_few.assignment.count)
    gap = too_few.log_penalty - too_many.log_penalty
    return too_many.log_penalty + np.clip(fraction, 0.2, 0.8) * gap


@kernel
def _pass_messages(
    starts: np.ndarray,
    targets: np.ndarray,
    similarities: np.ndarray,
    preference: float,
    max_iterations: int,
) -> tuple[np.ndarray, bool]:
    """Return a mask of the exemplars, of shape (n,), and whether it has converged.

    The similarities s are a CSR matrix without a diagonal, and s(k, k) is the preference. The
    damped messages are the responsibilities r and the availabilities a:

        r(i, k) = s(i, k) − max over j ≠ k of (a(i, j) + s(i, j))
        a(i, k) = min(0, support(k) − max(0, r(i, k)))
        a(k, k) = support(k) − r(k, k)

    where support(k) = r(k, k) + Σ over i ≠ k of max(0, r(i, k)). Item k is an exemplar if
    a(k, k) + r(k, k) > 0.
    """
    n = len(starts) - 1
    zero = np.float32(0)
    damping = np.float32(_DAMPING)
    rate = np.float32(1 - _DAMPING)
    self_similarity = np.float32(preference)
    responsibility = np.zeros_like(similarities)
    availability = np.zeros_like(similarities)
    self_responsibility = np.zeros(n, np.float32)
    self_availability = np.zeros(n, np.float32)
    support = np.zeros(n, np.float32)
    next_support = np.zeros(n, np.float32)
    is_exemplar = np.zeros(n, np.bool_)
    steady_iterations = 0
    for _ in range(max_iterations):
        steady_iterations += 1
        for i in range(n):
            row = slice(starts[i], starts[i + 1])
            s = similarities[row]
            r = responsibility[row]
            a = availability[row]
            columns = targets[row]

            support_of_others = support[i] - self_responsibility[i]
            self_availability[i] = damping * self_availability[i] + rate * support_of_others
            if (self_availability[i] + self_responsibility[i] > 0) != is_exemplar[i]:
                is_exemplar[i] = not is_exemplar[i]
                steady_iterations = 0

            # Update the availabilities, and find the two largest a + s. Winner −1 is item i itself.
            best = self_availability[i] + self_similarity
            second = np.float32(_NO_SIMILARITY)
            winner = -1
            for e in range(len(s)):
                a[e] = damping * a[e] + rate * min(support[columns[e]] - max(r[e], zero), zero)
                if a[e] + s[e] > second:
                    second = a[e] + s[e]
                    if second > best:
                        best, second = second, best
                        winner = e

            for e in range(len(s)):
                r[e] = damping * r[e] + rate * (s[e] - (second if e == winner else best))
                if r[e] > 0:
                    next_support[columns[e]] += r[e]
            rival = second if winner < 0 else best
            # An item with no other choice is simply an exemplar. The cap keeps its message finite.
            lead = min(self_similarity - rival, abs(self_similarity) + np.float32(1))
            self_responsibility[i] = damping * self_responsibility[i] + rate * lead
            next_support[i] += self_responsibility[i]
        support, next_support = next_support, support
        next_support[:] = 0
        if steady_iterations >= _STEADY_ITERATIONS and is_exemplar.any():
            return is_exemplar, True
    return is_exemplar, False


@kernel
def _assign_to_exemplars(
    starts: np.ndarray, targets: np.ndarray, similarities: np.ndarray, is_exemplar: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each item's most similar exemplar and that similarity (its fit), both of shape (n,).

    An item that has no similarity to any exemplar is assigned to itself.
    """
    exemplars = np.arange(len(is_exemplar))
    fits = np.where(is_exemplar, 0, _NO_SIMILARITY)
    for i in np.flatnonzero(~is_exemplar):
        for e in range(starts[i], starts[i + 1]):
            if is_exemplar[targets[e]] and similarities[e] > fits[i]:
                exemplars[i] = targets[e]
                fits[i] = similarities[e]
    return exemplars, fits


@kernel
def _exemplar_gains(
    starts: np.ndarray, targets: np.ndarray, similarities: np.ndarray, fits: np.ndarray
) -> np.ndarray:
    """Compute how much the sum of `fits` (n,) would grow if item k became an exemplar.

    The gain of k is −fit(k) + Σᵢ max(0, s(i, k) − fit(i)).
    """
    gains = -fits
    for i in range(len(fits)):
        for e in range(starts[i], starts[i + 1]):
            gains[targets[e]] += max(similarities[e] - fits[i], 0)
    return gains
