"""Mix the affinities of several measures: step 3 of LCMD (Luo et al., 2012), as published.

Measure l has a weight cₗ and Gaussian affinities wₗ, whose width is proportional to `alpha`. The
matrix P is Σ cₗ wₗ. The transition matrix K is the same sum, but a measure contributes to Kᵢⱼ only
if j is in i's neighbourhood under that measure. The rows of both are scaled to sum to 1, and
diffusion.py then spreads P along K. Affinities are held as logarithms, because otherwise all of an
outlier's would underflow.

The `auto` preset does not use this module: it mixes distances instead, with the weights of
weights.py.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from lcmd_dask.lcmd.affinity import log_affinity, softmax_rows
from lcmd_dask.lcmd.san import NeighbourhoodSizes
from lcmd_dask.neighbours.exact import FusedMatrix
from lcmd_dask.ranges import split_slices
from lcmd_dask.runtime.blocks import BuildContext, gather_values
from lcmd_dask.store import ListTable, StoreArray, schema

# This many entries of P are mixed at once, to bound the size of the float64 temporaries.
_ENTRIES_PER_BATCH = 1 << 19


@dataclass(frozen=True)
class MixtureTerm:
    """One term of the mixture: a measure, or its rank-based distance (reverse_distance.py).

    Attributes
    ----------
    lists : ListTable
        Each item's nearest neighbours under this term, and their distances.
    sizes : NeighbourhoodSizes
        How many of those neighbours form each item's neighbourhood, and the mean size k̄ (san.py).
    radii : StoreArray
        Each item's mean distance to its k̄ nearest, which sets the width of its affinities.
    matrix : FusedMatrix, StoreArray or None
        All n × n distances, if they were computed. They always are in exact mode.
    """

    weight: float
    lists: ListTable
    sizes: NeighbourhoodSizes
    radii: StoreArray
    matrix: FusedMatrix | StoreArray | None


def build_transition_graph(
    context: BuildContext, terms: Sequence[MixtureTerm], alpha: float
) -> ListTable:
    """Build K as lists, in which each term has as many columns as its largest neighbourhood."""
    graph = context.create_lists(schema.GRAPH, sum(term.sizes.maximum for term in terms))
    write = partial(_write_mixed_lists, neighbourhoods_only=True)
    context.map_blocks("graph", write, terms, alpha, graph)
    return graph


def build_sparse_affinity(
    context: BuildContext, terms: Sequence[MixtureTerm], alpha: float
) -> ListTable:
    """Build P for candidates mode, with entries only for the items in the neighbour lists."""
    affinity = context.create_lists(schema.LISTED_AFFINITY, sum(term.lists.width for term in terms))
    write = partial(_write_mixed_lists, neighbourhoods_only=False)
    context.map_blocks("affinity", write, terms, alpha, affinity)
    return affinity


def build_dense_affinity(
    context: BuildContext, terms: Sequence[MixtureTerm], alpha: float
) -> StoreArray:
    """Build P for exact mode, as an n × n matrix with a zero diagonal."""
    affinity = context.create_square_matrix(schema.AFFINITY)
    context.map_blocks("affinity", _write_mixed_rows, terms, alpha, affinity)
    return affinity


def _write_mixed_lists(
    terms: Sequence[MixtureTerm],
    alpha: float,
    out: ListTable,
    rows: range,
    *,
    neighbourhoods_only: bool,
) -> None:
    """Write the terms' lists side by side, with weighted affinities that sum to 1 in each row.

    An item that several terms list appears several times. Sparse products add up its entries.
    """
    term_neighbours = []
    term_log_values = []
    for term in terms:
        width = term.sizes.maximum if neighbourhoods_only else term.lists.width
        neighbours, distances = (values[:, :width] for values in term.lists.read(rows))
        neighbour_radii = gather_values(term.radii, neighbours)
        log_values = log_affinity(distances, term.radii.read(rows), neighbour_radii, alpha)
        log_values += np.log(term.weight)
        if neighbourhoods_only:
            sizes = term.sizes.take(np.asarray(rows))
            log_values[np.arange(width) >= sizes[:, None]] = -np.inf
        term_neighbours.append(neighbours)
        term_log_values.append(log_values)
    out.write(rows.start, np.hstack(term_neighbours), softmax_rows(np.hstack(term_log_values)))


def _write_mixed_rows(
    terms: Sequence[MixtureTerm], alpha: float, out: StoreArray, rows: range
) -> None:
    """Write a block of whole rows of P."""
    term_radii = [term.radii.read() for term in terms]
    term_distances = [term.matrix.read(rows) for term in terms if term.matrix]
    affinity = np.empty_like(term_distances[0])
    for part in split_slices(len(rows), max(_ENTRIES_PER_BATCH // len(out), 1)):
        log_values = _log_sum_exp(
            log_affinity(distances[part], radii[rows[part]], radii, alpha) + np.log(term.weight)
            for term, distances, radii in zip(terms, term_distances, term_radii, strict=True)
        )
        log_values[np.arange(len(log_values)), rows[part]] = -np.inf
        affinity[part] = softmax_rows(log_values)
    out.write(rows.start, affinity)


def _log_sum_exp(arrays: Iterable[np.ndarray]) -> np.ndarray:
    """Return log Σ exp over the arrays, with only two in memory. The first is overwritten."""
    remaining = iter(arrays)
    total = next(remaining)
    for array in remaining:
        np.logaddexp(total, array, out=total)
    return total
