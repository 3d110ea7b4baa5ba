"""Tell vectors that were decoded from short product-quantiser codes.

Learn a metric from the neighbour lists, and sort the lists by it.
"""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from lcmd_dask.kernels.distances import typical_distance
from lcmd_dask.kernels.projection import l2_normalise, principal_subspace
from lcmd_dask.kernels.topk import sort_ascending, take_along_rows
from lcmd_dask.lcmd.affinity import compute_edge_weights, distance_ratios, local_scales
from lcmd_dask.lcmd.parameters import WalkParams
from lcmd_dask.measures.fusion import (
    MAX_UNSKETCHED_WIDTH,
    Whitening,
    select_whitenable_measures,
    whitening_input,
)
from lcmd_dask.measures.measure import Measure
from lcmd_dask.neighbours.items import sample_rows
from lcmd_dask.ranges import split_batches
from lcmd_dask.runtime.blocks import BuildContext, iter_halo_batches
from lcmd_dask.store import ListTable, Snapshot, StoreArray, schema

_CODE_BYTES, _CODEWORDS = 8, 256
_NARROWEST_PART = 4
_ROUNDING = 1e-5

# Directions with less than this share of the leading ones' scatter are hardly shrunk.
_RIDGE = 0.1
# With fewer items than columns, the scatter is mostly chance.
_RIDGE_FOR_FEW = 0.2
_MANY_DIMENSIONS = 20

log = logging.getLogger(__name__)

_WIDEST = 512
_SAMPLE, _RUN = 8192, 64
_EDGES = 5
_READ_BYTES, _SAMPLE_BYTES = 16 << 20, 32 << 20


def _directions(rows: np.ndarray) -> int:
    """About how many the rows have. Lengths are left out, as the cosine changes them."""
    along = (
        l2_normalise(rows) @ l2_normalise(np.sin(np.arange(1.0, rows.shape[1] + 1) ** 2)[None])[0]
    )
    return int((np.diff(np.sort(along)) > _ROUNDING).sum()) + 1


def is_product_quantised(rows: np.ndarray) -> bool:
    """Whether many different rows are each made of eight parts, out of 256 for each part."""
    if rows.shape[1] < _CODE_BYTES * _NARROWEST_PART or rows.shape[1] % _CODE_BYTES:
        return False
    most = max(map(_directions, np.hsplit(rows, _CODE_BYTES)))
    return _CODEWORDS // 2 < most <= _CODEWORDS and _directions(rows) > 2 * _CODEWORDS


def scatter_matrix(differences: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Σ share · u uᵀ, over the differences' directions u: an outlier's length must not count."""
    weighted = l2_normalise(differences) * np.sqrt(shares)[:, None]
    return weighted.T @ weighted


def effective_dimension(scattered: np.ndarray) -> float:
    """How many dimensions the scatter would fill, if it were spread evenly."""
    return float(np.trace(scattered) ** 2 / max(np.sum(scattered**2), 1e-30))


def fit_whitening_matrix(scattered: np.ndarray, items: int) -> tuple[np.ndarray, bool]:
    """(C + ridge)^−½ for the scatter C, turned onto its axes and scaled to lengthen nothing.

    Also whether whitened rows should be of unit length. In many dimensions the short ones would
    be everyone's neighbours; in few, length is too much of what there is to know.
    """
    values, axes = np.linalg.eigh(scattered.astype(np.float64))
    if values[-1] <= 0:
        return np.eye(len(values), dtype=np.float32), False
    ridge = _RIDGE + _RIDGE_FOR_FEW * (len(values) / items) ** 2
    damped = values.clip(0) + ridge * (values @ values) / values.sum()
    left = values / damped
    dimensions = left.sum() ** 2 / (left @ left)
    matrix = axes * np.sqrt(damped[0] / damped)
    return matrix.astype(np.float32), bool(dimensions >= _MANY_DIMENSIONS)


def _runs_of_rows(count: int, size: int, seed: int) -> np.ndarray:
    """Consecutive rows share most of their neighbours, so runs take far less reading."""
    firsts = sample_rows(-(-count // _RUN), size // _RUN, seed) * _RUN
    rows = (firsts[:, None] + np.arange(_RUN)).ravel()
    return rows[rows < count]


def _vectors(snapshot: Snapshot, measure: Measure, rows: np.ndarray) -> np.ndarray:
    """NaN where an item lacks the measure."""
    features = snapshot[schema.FEATURES]
    batches = split_batches(rows, max(_READ_BYTES // features.row_bytes, 1))
    return np.vstack(
        [whitening_input(snapshot.fused_metric, measure, features.take(b)) for b in batches]
    )


def _differences(
    snapshot: Snapshot, measure: Measure, axes: np.ndarray | None, rows: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Along the rows' first edges, with each edge's share of its row."""
    listed, distances = snapshot.lists(schema.NEIGHBOURS).take(rows)
    params, scales = WalkParams.from_snapshot(snapshot), local_scales(distances)
    ratios = distance_ratios(
        distances, scales, scales[:, None].repeat(min(_EDGES, listed.shape[1]), 1)
    )
    shares, _ = compute_edge_weights(
        ratios, np.full(len(rows), _EDGES), np.ones(ratios.shape, bool), params.alpha
    )
    wanted = np.column_stack([rows, listed[:, :_EDGES]])
    for part, halo, slots in iter_halo_batches(wanted, _SAMPLE_BYTES // (4 * measure.width)):
        vectors = _vectors(snapshot, measure, halo)
        vectors = vectors if axes is None else vectors @ axes
        for theirs, share in zip(slots[:, 1:].T, shares[part].T, strict=True):
            gaps = vectors[theirs] - vectors[slots[:, 0]]
            yield gaps[known := ~np.isnan(gaps[:, 0])], share[known]
        del vectors


def _learn(snapshot: Snapshot, outs: Mapping[str, StoreArray], measure: Measure) -> dict[str, Any]:
    """Writes the matrix of the measure's `Whitening`, and returns the rest, if it has one."""
    out, seed = outs[measure.name], snapshot.settings.seed
    rows, (height, width) = _runs_of_rows(snapshot.n_rows, _SAMPLE, seed), out.shape
    sample = _vectors(snapshot, measure, rows[:: -(-4 * height * len(rows) // _SAMPLE_BYTES)])
    sample = sample[~np.isnan(sample[:, 0])]
    if not len(sample):
        return {}
    axes = principal_subspace(sample, width, seed) if height - 1 > width else None
    total = sum(scatter_matrix(*each) for each in _differences(snapshot, measure, axes, rows))
    matrix, unit = fit_whitening_matrix(np.asarray(total), len(rows))
    matrix = matrix if axes is None else axes @ matrix
    out.write(0, affine := np.vstack([matrix, -np.median(sample, axis=0) @ matrix]))
    lengths = np.linalg.norm(Whitening(affine, unit)(sample), axis=1)
    return {"unit": unit, "scale": 2**0.5 * typical_distance(lengths)}


def _is_quantised(snapshot: Snapshot, measure: Measure) -> bool:
    rows = _runs_of_rows(snapshot.n_rows, min(_SAMPLE, _READ_BYTES // (4 * measure.width)), 0)
    stored = snapshot.fused_metric.measure_features(measure, snapshot[schema.FEATURES].take(rows))
    return is_product_quantised(stored * np.float64(measure.unit) + measure.centre)


def learn_metric(context: BuildContext, snapshot: Snapshot) -> Snapshot:
    """With a `whitening` for each measure that can have one."""
    measures, names, outs = select_whitenable_measures(snapshot.fused_metric), {}, {}
    lone = (
        len(measures) == len(snapshot.measures) == 1 and measures[0].width <= MAX_UNSKETCHED_WIDTH
    )
    if lone and context.run_once("learn", _is_quantised, snapshot, measures[0]):
        log.warning("the vectors are quantised to 8 bytes, so their order is changed only a little")
        return snapshot.with_changes(whitened={}, quantised=True, anchor="nudge")
    for measure in measures:
        blank = np.zeros((1, snapshot[schema.FEATURES].shape[1]), np.float32)
        width = whitening_input(snapshot.fused_metric, measure, blank).shape[1]
        names[measure.name] = name = schema.WHITENING.format(snapshot.measures.index(measure))
        whole = replace(context, n_rows=width + 1, block_size=width + 1)
        outs[measure.name] = whole.create_array(name, min(width, _WIDEST))
    found = (
        context.map("learn", partial(_learn, snapshot, outs), measures, "whitening")
        if measures
        else []
    )
    learnt = {m.name: rest for m, rest in zip(measures, found, strict=True) if rest}
    return snapshot.with_changes(
        {names[name]: outs[name] for name in learnt}, whitened=learnt, quantised=False
    )


def compute_whitened_distances(
    snapshot: Snapshot, rows: np.ndarray, listed: np.ndarray, budget: int
) -> np.ndarray:
    """From each of the rows to those that it lists."""
    metric, features = snapshot.whitened_metric, snapshot[schema.FEATURES]
    own, distances = metric.whiten(features.take(rows)), np.empty(listed.shape, np.float32)
    # A half is left for the measures' columns, which are copied out to be compared.
    for part, halo, slots in iter_halo_batches(listed, budget // (2 * own[0].nbytes), 1):
        theirs, start = np.empty((len(halo), own.shape[1]), np.float32), 0
        for some in split_batches(halo, max(_READ_BYTES // 4 // features.row_bytes, 1)):
            theirs[start : (start := start + len(some))] = metric.whiten(features.take(some))
        distances[part] = metric.neighbour_distances(own[part], theirs, slots)
        del theirs
    return distances


def _sort_block(snapshot: Snapshot, halo_bytes: int, out: ListTable, rows: range) -> None:
    listed = snapshot[schema.NEIGHBOURS.rows].read(rows)[:, : out.width]
    distances = compute_whitened_distances(
        snapshot, np.arange(rows.start, rows.stop), listed, halo_bytes
    )
    order, distances = sort_ascending(distances)
    out.write(rows.start, take_along_rows(listed, order), distances)


def sort_lists_by_learnt_metric(
    context: BuildContext, snapshot: Snapshot, length: int
) -> ListTable:
    """The first `length` neighbours, in the order of the learnt metric."""
    out = context.create_lists("learnt", length)
    context.map_blocks("learn", _sort_block, snapshot, context.halo_bytes, out, part="lists")
    return out
