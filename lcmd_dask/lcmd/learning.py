"""Learn a metric from the neighbour lists, and sort the lists by it."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from lcmd_dask.compute.blocks import BuildContext, halo_batches
from lcmd_dask.kernels.quantised import is_quantised
from lcmd_dask.kernels.selection import ascending, picked
from lcmd_dask.kernels.walks import distance_ratios, edges, local_scales
from lcmd_dask.kernels.weights import typical
from lcmd_dask.kernels.whitening import principal_span, scatter, whitening
from lcmd_dask.lcmd.walk_graph import WalkParams
from lcmd_dask.measures.measure import Measure
from lcmd_dask.measures.whitened import WIDEST_UNFOLDED, Whitening, vectors_of, whitened_measures
from lcmd_dask.neighbours.fusion import sample_rows
from lcmd_dask.spans import parts
from lcmd_dask.store import Array, Lists, Snapshot, schema

log = logging.getLogger(__name__)

_WIDEST = 512
_SAMPLE, _RUN = 8192, 64
_EDGES = 5
_READ_BYTES, _SAMPLE_BYTES = 16 << 20, 32 << 20


def _runs_of_rows(count: int, size: int, seed: int) -> np.ndarray:
    """Consecutive rows share most of their neighbours, so runs take far less reading."""
    firsts = sample_rows(-(-count // _RUN), size // _RUN, seed) * _RUN
    rows = (firsts[:, None] + np.arange(_RUN)).ravel()
    return rows[rows < count]


def _vectors(snapshot: Snapshot, measure: Measure, rows: np.ndarray) -> np.ndarray:
    """NaN where an item lacks the measure."""
    features = snapshot[schema.FEATURES]
    batches = parts(rows, max(_READ_BYTES // features.row_bytes, 1))
    return np.vstack([vectors_of(snapshot.fused, measure, features.take(b)) for b in batches])


def _differences(
    snapshot: Snapshot, measure: Measure, axes: np.ndarray | None, rows: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Along the rows' first edges, with each edge's share of its row."""
    listed, distances = snapshot.lists(schema.NEIGHBOURS).take(rows)
    params, scales = WalkParams.of(snapshot), local_scales(distances)
    ratios = distance_ratios(
        distances, scales, scales[:, None].repeat(min(_EDGES, listed.shape[1]), 1)
    )
    shares, _ = edges(ratios, np.full(len(rows), _EDGES), np.ones(ratios.shape, bool), params.alpha)
    wanted = np.column_stack([rows, listed[:, :_EDGES]])
    for part, halo, slots in halo_batches(wanted, _SAMPLE_BYTES // (4 * measure.width)):
        vectors = _vectors(snapshot, measure, halo)
        vectors = vectors if axes is None else vectors @ axes
        for theirs, share in zip(slots[:, 1:].T, shares[part].T, strict=True):
            gaps = vectors[theirs] - vectors[slots[:, 0]]
            yield gaps[known := ~np.isnan(gaps[:, 0])], share[known]
        del vectors


def _learn(snapshot: Snapshot, outs: Mapping[str, Array], measure: Measure) -> dict[str, Any]:
    """Writes the matrix of the measure's `Whitening`, and returns the rest, if it has one."""
    out, seed = outs[measure.name], snapshot.settings.seed
    rows, (height, width) = _runs_of_rows(snapshot.rows, _SAMPLE, seed), out.shape
    sample = _vectors(snapshot, measure, rows[:: -(-4 * height * len(rows) // _SAMPLE_BYTES)])
    sample = sample[~np.isnan(sample[:, 0])]
    if not len(sample):
        return {}
    axes = principal_span(sample, width, seed) if height - 1 > width else None
    total = sum(scatter(*each) for each in _differences(snapshot, measure, axes, rows))
    matrix, unit = whitening(np.asarray(total), len(rows))
    matrix = matrix if axes is None else axes @ matrix
    out.write(0, affine := np.vstack([matrix, -np.median(sample, axis=0) @ matrix]))
    lengths = np.linalg.norm(Whitening(affine, unit)(sample), axis=1)
    return {"unit": unit, "scale": 2**0.5 * typical(lengths)}


def _is_quantised(snapshot: Snapshot, measure: Measure) -> bool:
    rows = _runs_of_rows(snapshot.rows, min(_SAMPLE, _READ_BYTES // (4 * measure.width)), 0)
    stored = snapshot.fused.part(measure, snapshot[schema.FEATURES].take(rows))
    return is_quantised(stored * np.float64(measure.unit) + measure.centre)


def learn_metric(context: BuildContext, snapshot: Snapshot) -> Snapshot:
    """With a `whitening` for each measure that can have one."""
    measures, names, outs = whitened_measures(snapshot.fused), {}, {}
    lone = len(measures) == len(snapshot.measures) == 1 and measures[0].width <= WIDEST_UNFOLDED
    if lone and context.once("learn", _is_quantised, snapshot, measures[0]):
        log.warning("the vectors are quantised to 8 bytes, so their order is changed only a little")
        return snapshot.replacing(whitened={}, quantised=True, anchor="nudge")
    for measure in measures:
        blank = np.zeros((1, snapshot[schema.FEATURES].shape[1]), np.float32)
        width = vectors_of(snapshot.fused, measure, blank).shape[1]
        names[measure.name] = name = schema.WHITENING.format(snapshot.measures.index(measure))
        whole = replace(context, count=width + 1, block=width + 1)
        outs[measure.name] = whole.array(name, min(width, _WIDEST))
    found = (
        context.map("learn", partial(_learn, snapshot, outs), measures, "whitening")
        if measures
        else []
    )
    learnt = {m.name: rest for m, rest in zip(measures, found, strict=True) if rest}
    return snapshot.replacing(
        {names[name]: outs[name] for name in learnt}, whitened=learnt, quantised=False
    )


def learnt_distances(
    snapshot: Snapshot, rows: np.ndarray, listed: np.ndarray, budget: int
) -> np.ndarray:
    """From each of the rows to those that it lists."""
    metric, features = snapshot.whitened, snapshot[schema.FEATURES]
    own, distances = metric.whitened(features.take(rows)), np.empty(listed.shape, np.float32)
    # A half is left for the measures' columns, which are copied out to be compared.
    for part, halo, slots in halo_batches(listed, budget // (2 * own[0].nbytes), 1):
        theirs, start = np.empty((len(halo), own.shape[1]), np.float32), 0
        for some in parts(halo, max(_READ_BYTES // 4 // features.row_bytes, 1)):
            theirs[start : (start := start + len(some))] = metric.whitened(features.take(some))
        distances[part] = metric.to_listed(own[part], theirs, slots)
        del theirs
    return distances


def _sort_block(snapshot: Snapshot, halo_bytes: int, out: Lists, rows: range) -> None:
    listed = snapshot[schema.NEIGHBOURS.rows].read(rows)[:, : out.width]
    distances = learnt_distances(snapshot, np.arange(rows.start, rows.stop), listed, halo_bytes)
    order, distances = ascending(distances)
    out.write(rows.start, picked(listed, order), distances)


def learnt_lists(context: BuildContext, snapshot: Snapshot, length: int) -> Lists:
    """The first `length` neighbours, in the order of the learnt metric."""
    out = context.lists("learnt", length)
    context.each_block("learn", _sort_block, snapshot, context.halo_bytes, out, part="lists")
    return out
