"""The terms of the `paper` preset, each a measure or its reverse distance, and their mixture."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from lcmd_dask.lcmd.affinity import log_affinity, softmax_rows
from lcmd_dask.lcmd.knn_graph import MeasureNeighbours
from lcmd_dask.lcmd.reverse_distance import build_reverse_lists, build_reverse_matrix
from lcmd_dask.lcmd.san import (
    NeighbourhoodSizes,
    compute_neighbourhood_sizes,
    san_sizes_from_matrices,
)
from lcmd_dask.measures.measure import Measure
from lcmd_dask.neighbours.exact import FusedMatrix
from lcmd_dask.ranges import split_slices
from lcmd_dask.runtime.blocks import BuildContext, gather_values
from lcmd_dask.store import ListTable, StoreArray, schema

_INITIAL_NEIGHBOURS = 100
# Every SAN task passes over a whole matrix, so large matrices get fewer and larger tasks.
_LOCAL_MATRIX_BYTES = 48 << 20
_ROWS_A_SAN_BLOCK = 5000
_FLOAT64_CELLS = 1 << 19


def log_sum_exp(logarithms: Iterable[np.ndarray]) -> np.ndarray:
    """log Σ exp, with two of the terms in memory at a time."""
    terms = iter(logarithms)
    total = next(terms)
    for term in terms:
        np.logaddexp(total, term, out=total)
    return total


@dataclass(frozen=True)
class MixtureTerm:
    """One term of the mixture. A radius is the mean distance to the k̄ nearest."""

    weight: float
    lists: ListTable
    sizes: NeighbourhoodSizes
    radii: StoreArray
    matrix: FusedMatrix | StoreArray | None


def _san(source: MeasureNeighbours, initial: int, rank_threshold: int, rows: range) -> np.ndarray:
    assert source.distances
    members = np.column_stack([rows, source.lists.rows.read(rows)[:, :initial]])
    sizes = np.empty(len(rows), np.int32)
    for part, local in source.distances.iter_local_distances(members):
        sizes[part] = san_sizes_from_matrices(local, source.max_distance, rank_threshold)
    return sizes


def _radius_block(lists: ListTable, mean_size: int, out: StoreArray, rows: range) -> None:
    out.write(rows.start, lists.values.read(rows)[:, :mean_size].mean(axis=1, dtype=np.float64))


def _radii(
    context: BuildContext, name: str, lists: ListTable, sizes: NeighbourhoodSizes
) -> StoreArray:
    out = context.create_array(f"{name}_radii", None, "float32")
    context.map_blocks("graph", _radius_block, lists, sizes.mean, out, part=name)
    return out


def build_mixture_terms(
    context: BuildContext, name: str, measure: Measure, source: MeasureNeighbours
) -> list[MixtureTerm]:
    """Step 1 and the radii of step 2, for the measure and then for any reverse distance.

    SAN takes the distances among each item's nearest, of shape (initial + 1, initial + 1).
    """
    settings = context.settings
    initial = settings.initial_neighbours or _INITIAL_NEIGHBOURS
    matrix = source.distances if isinstance(source.distances, FusedMatrix) else None
    fitting = _LOCAL_MATRIX_BYTES // (4 * context.block_size * (initial + 1) ** 2)
    blocks = max(min(context.n_rows // _ROWS_A_SAN_BLOCK, fitting), 1) if matrix else 1
    san = partial(_san, source, initial, settings.rank_threshold)
    sizes = compute_neighbourhood_sizes(context, f"{name}_sizes", measure.name, san, blocks)
    lists = source.lists
    term = MixtureTerm(measure.weight, lists, sizes, _radii(context, name, lists, sizes), matrix)
    if not settings.reverse:
        return [term]
    name, reverse = f"{name}_reverse", None
    if matrix:
        reverse, lists = build_reverse_matrix(context, name, matrix, lists.width)
    else:
        lists = build_reverse_lists(context, name, lists, stretch=False)
    return [
        term,
        MixtureTerm(measure.weight, lists, sizes, _radii(context, name, lists, sizes), reverse),
    ]


def _mix_lists(
    terms: Sequence[MixtureTerm],
    alpha: float,
    widths: Sequence[int] | None,
    out: ListTable,
    rows: range,
) -> None:
    """The terms' lists side by side; an item in several lists has the sum of its entries.

    With `widths`, the longest neighbourhood of each term, only the neighbourhoods count.
    """
    columns, logarithms = [], []
    for number, term in enumerate(terms):
        width = widths[number] if widths else term.lists.width
        listed, distances = (values[:, :width] for values in term.lists.read(rows))
        theirs = gather_values(term.radii, listed)
        logs = log_affinity(distances, term.radii.read(rows), theirs, alpha) + np.log(term.weight)
        if widths:
            logs[np.arange(width) >= term.sizes.take(np.asarray(rows))[:, None]] = -np.inf
        columns.append(listed)
        logarithms.append(logs)
    out.write(rows.start, np.hstack(columns), softmax_rows(np.hstack(logarithms)))


def build_transition_graph(
    context: BuildContext, terms: Sequence[MixtureTerm], alpha: float
) -> ListTable:
    """Steps 2 and 3 for K, of shape (n, Σ longest neighbourhood): affinities within those."""
    widths = [term.sizes.maximum for term in terms]
    out = context.create_lists(schema.GRAPH, sum(widths))
    context.map_blocks("graph", _mix_lists, terms, alpha, widths, out)
    return out


def build_sparse_affinity(
    context: BuildContext, terms: Sequence[MixtureTerm], alpha: float
) -> ListTable:
    """Steps 2 and 3 for P, cut to the neighbour lists: shape (n, Σ their widths)."""
    out = context.create_lists(schema.LISTED_AFFINITY, sum(term.lists.width for term in terms))
    context.map_blocks("affinity", _mix_lists, terms, alpha, None, out)
    return out


def _mix_rows(terms: Sequence[MixtureTerm], alpha: float, out: StoreArray, rows: range) -> None:
    radii = [term.radii.read() for term in terms]
    bands = [term.matrix.read(rows) for term in terms if term.matrix]
    affinity = np.empty_like(bands[0])
    for part in split_slices(len(rows), max(_FLOAT64_CELLS // len(out), 1)):
        logarithms = log_sum_exp(
            log_affinity(band[part], radius[rows[part]], radius, alpha) + np.log(term.weight)
            for term, band, radius in zip(terms, bands, radii, strict=True)
        )
        logarithms[np.arange(len(logarithms)), rows[part]] = -np.inf
        affinity[part] = softmax_rows(logarithms)
    out.write(rows.start, affinity)


def build_dense_affinity(
    context: BuildContext, terms: Sequence[MixtureTerm], alpha: float
) -> StoreArray:
    """Steps 2 and 3 for P, of shape (n, n)."""
    out = context.create_square_matrix(schema.AFFINITY)
    context.map_blocks("affinity", _mix_rows, terms, alpha, out)
    return out
