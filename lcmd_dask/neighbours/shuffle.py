"""Shuffle the features into an order that keeps neighbours together, and cut it into cells.

Coarse centres from a sample decide which block an item goes to. Each block then finds its own
small cells, so no step sees more than a block or the sample.
"""

from dataclasses import dataclass, replace

import numpy as np

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.ingest.features import Aligned
from lcmd_dask.kernels.kmeans import group_sums, nearest_centres
from lcmd_dask.kernels.ordering import chain_positions, ordered_centres
from lcmd_dask.measures.fused import FusedMetric
from lcmd_dask.neighbours.cells import CELL
from lcmd_dask.neighbours.fusion import SAMPLE_BYTES, sample_rows
from lcmd_dask.spans import parts
from lcmd_dask.store import Array, schema

_COARSE_CELLS_A_BLOCK = 8
_SAMPLES_A_COARSE_CELL = 16


def _split_largest(sizes: np.ndarray) -> np.ndarray:
    """The same run of rows in as many cells, with the empty ones spent on splitting large ones.

    Copies all fall in one cell, which each of them would then search whole.
    """
    pieces = (sizes > 0).astype(int)
    for _ in range(len(sizes) - pieces.sum()):
        pieces[np.argmax(sizes / np.maximum(pieces, 1))] += 1
    ends = np.concatenate([[0], np.repeat(sizes / np.maximum(pieces, 1), pieces).cumsum()])
    return np.diff(ends.round()).astype(int)


def cut_into_cells(points: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """An order of the points, and the centres and sizes of the cells that it runs through."""
    centres = ordered_centres(points, -(-len(points) // CELL), np.random.default_rng(seed))
    groups = nearest_centres(points, centres)
    order = np.argsort(chain_positions(points, groups, centres), kind="stable")
    sizes = _split_largest(np.bincount(groups, minlength=len(centres)))
    groups[order] = np.repeat(np.arange(len(sizes)), sizes)
    return order, group_sums(points, groups, len(sizes)) / np.maximum(sizes, 1)[:, None], sizes


def _fit_coarse(
    fused: FusedMetric, aligned: Aligned, count: int, block: int, seed: int, out: Array
) -> None:
    rows = sample_rows(count, len(out) * _SAMPLES_A_COARSE_CELL, seed)
    points = np.vstack([fused.embed(aligned.take(some)) for some in parts(rows, block)])
    out.write(0, ordered_centres(points, len(out), np.random.default_rng(seed)))


@dataclass(frozen=True)
class _Staged:
    """Each block sorted by position, so that a run of positions is a few runs of rows."""

    features: Array
    input_rows: Array
    positions: Array


def _stage(
    fused: FusedMetric, aligned: Aligned, coarse: Array, staged: _Staged, rows: range
) -> None:
    features = aligned.take(np.asarray(rows))
    points, centres = fused.embed(features), coarse.read()
    positions = chain_positions(points, nearest_centres(points, centres), centres)
    order = np.argsort(positions, kind="stable")
    staged.features.write(rows.start, features[order])
    staged.input_rows.write(rows.start, rows.start + order)
    staged.positions.write(rows.start, positions[order])


def _sort(staged: _Staged, picks: Array) -> None:
    picks.write(0, np.argsort(staged.positions.read(), kind="stable"))


def _arrange(
    fused: FusedMetric, staged: _Staged, picks: Array, seed: int, out: dict[str, Array], rows: range
) -> None:
    picked = picks.read(rows)
    features = staged.features.take(picked)
    order, centres, sizes = cut_into_cells(fused.embed(features), seed)
    out[schema.FEATURES].write(rows.start, features[order])
    out[schema.INPUT_ROWS].write(rows.start, staged.input_rows.take(picked)[order])
    out[schema.CELL_CENTRES].write(rows.start // CELL, centres)
    out[schema.CELL_SIZES].write(rows.start // CELL, sizes)


def arrange_in_cells(
    context: BuildContext, fused: FusedMetric, aligned: Aligned
) -> dict[str, Array]:
    """The features in store order, each one's row in the input, and the cells."""
    seed = context.settings.seed
    width = fused.embed(aligned.take(np.arange(1))).shape[1]
    most = max(SAMPLE_BYTES // (4 * width * _SAMPLES_A_COARSE_CELL), 1)
    shape = (min(-(-context.count * _COARSE_CELLS_A_BLOCK // context.block), most), width)
    coarse = context.draft.array("coarse_centres", shape, "float32", shape)
    context.once("sample", _fit_coarse, fused, aligned, context.count, context.block, seed, coarse)

    staged = _Staged(
        context.array("staged_features", aligned.width, "float32"),
        context.array("staged_rows", None, "int32"),
        context.array("staged_positions", None, "float64"),
    )
    context.each_block("assign", _stage, fused, aligned, coarse, staged)
    picks = context.array("picks", None, "int32")
    context.once("sort", _sort, staged, picks)

    cells = replace(context, count=-(-context.count // CELL), block=context.block // CELL)
    out = {
        schema.FEATURES: context.array(schema.FEATURES, aligned.width),
        schema.INPUT_ROWS: context.array(schema.INPUT_ROWS),
        schema.CELL_CENTRES: cells.array(schema.CELL_CENTRES, width),
        schema.CELL_SIZES: cells.array(schema.CELL_SIZES),
    }
    context.each_block("arrange", _arrange, fused, staged, picks, seed, out)
    context.draft.discard(staged.features)
    return out
