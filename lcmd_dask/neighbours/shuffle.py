"""Shuffle the features into an order that keeps neighbours together, and cut it into cells.

Coarse centres from a sample decide which block an item goes to. Each block then finds its own
small cells, so no step sees more than a block or a sample. A large collection is first shuffled
roughly, in the same way, and cut into segments, each of which has its own coarse centres.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.compute.sorting import Columns, Layout, most_runs, sort_rows, write_columns
from lcmd_dask.ingest.features import Aligned, Column
from lcmd_dask.kernels.kmeans import group_sums, nearest_centres
from lcmd_dask.kernels.ordering import chain_positions, ordered_centres
from lcmd_dask.measures.fused import FusedMetric
from lcmd_dask.neighbours.cells import CELL
from lcmd_dask.neighbours.centres import levels_above
from lcmd_dask.neighbours.fusion import SAMPLE_BYTES, sample_rows
from lcmd_dask.spans import parts, spans
from lcmd_dask.store import Array, schema

_COARSE_CELLS_A_BLOCK = 8
_SAMPLES_A_COARSE_CELL = 16
_SAMPLE_BYTES_AT_ONCE = 16 << 20


@dataclass(frozen=True)
class Source:
    """Rows to shuffle by where `embed` puts their features, in `width` dimensions."""

    embed: Callable[[np.ndarray], np.ndarray]
    width: int
    features: Aligned
    columns: Mapping[str, Column]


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


def _fit_coarse(source: Source, seed: int, segment: int, out: Array, rows: range) -> None:
    """A chunk of `out` has the centres of a segment."""
    count = min(out.file_shape[0], len(rows))
    sample = rows.start + sample_rows(len(rows), count * _SAMPLES_A_COARSE_CELL, seed)
    step = max(_SAMPLE_BYTES_AT_ONCE // (4 * source.features.shape[1]), 1)
    points = np.vstack([source.embed(source.features.take(some)) for some in parts(sample, step)])
    centres = ordered_centres(points, count, np.random.default_rng(seed))
    # A last segment may have fewer rows than centres. Of equal centres, the first is taken.
    out.write(rows.start // segment * out.file_shape[0], np.resize(centres, out.file_shape))


def _positioned(
    source: Source, coarse: Array, segment: int, rows: range
) -> tuple[np.ndarray, Columns]:
    columns = {name: column.read(rows) for name, column in source.columns.items()}
    columns[schema.FEATURES] = source.features.read(rows)
    centres = coarse.read(spans(len(coarse), coarse.file_shape[0])[rows.start // segment])
    points = source.embed(columns[schema.FEATURES])
    return chain_positions(points, nearest_centres(points, centres), centres), columns


def _arrange(
    fused: FusedMetric, seed: int, out: Mapping[str, Array], rows: range, columns: Columns
) -> None:
    order, centres, sizes = cut_into_cells(fused.embed(columns[schema.FEATURES]), seed)
    write_columns(out, rows, {name: values[order] for name, values in columns.items()})
    out[schema.CELL_CENTRES].write(rows.start // CELL, centres)
    out[schema.CELL_SIZES].write(rows.start // CELL, sizes)


def _layout(source: Source) -> Layout:
    layout: Layout = {name: (None, schema.meaning(name).dtype) for name in source.columns}
    return {**layout, schema.FEATURES: (source.features.shape[1], "float32")}


def shuffle(
    context: BuildContext, source: Source, consume: Callable[[range, Columns], None]
) -> None:
    """`consume` blocks of the features and the columns, each of which has rows that are near."""
    seed, count, block, layout = (
        context.settings.seed,
        context.count,
        context.block,
        _layout(source),
    )

    def sort(name: str, segment: int, consume: Callable[[range, Columns], None]) -> None:
        segments, width = spans(count, segment), source.width
        blocks = min(-(-segment // block), most_runs(block))
        most = min(
            blocks * _COARSE_CELLS_A_BLOCK, SAMPLE_BYTES // (4 * width * _SAMPLES_A_COARSE_CELL) + 1
        )
        coarse = context.draft.plain(
            f"{name}_centres", (len(segments) * most, width), (most, width)
        )
        context.map("sample", partial(_fit_coarse, source, seed, segment, coarse), segments, name)
        produce = partial(_positioned, source, coarse, segment)
        sort_rows(context, name, layout, produce, consume, segment)

    blocks, rough = -(-count // block), {}
    # A segment is sorted in one pass.
    segment = -(-blocks // -(-blocks // most_runs(block))) * block
    if segment < count:
        rough = {name: context.array(f"rough_{name}", *kind) for name, kind in layout.items()}
        sort("rough", blocks * block, partial(write_columns, rough))
        columns = {name: rough[name] for name in source.columns}
        source = replace(source, features=Aligned([rough[schema.FEATURES]]), columns=columns)
    sort("fine", segment, consume)
    context.draft.discard(*rough.values())


def arrange_in_cells(
    context: BuildContext, fused: FusedMetric, aligned: Aligned, columns: Mapping[str, Column]
) -> dict[str, Array]:
    """The features and the other `columns` in store order, and the cells."""
    width = fused.embed(aligned.take(np.arange(1))).shape[1]
    source = Source(fused.embed, width, aligned, columns)
    cells = replace(context, count=-(-context.count // CELL), block=context.block // CELL)
    out = {name: context.array(name, kind[0]) for name, kind in _layout(source).items()}
    out[schema.CELL_CENTRES] = cells.array(schema.CELL_CENTRES, width)
    out[schema.CELL_SIZES] = cells.array(schema.CELL_SIZES)
    shuffle(context, source, partial(_arrange, fused, context.settings.seed, out))
    return out | levels_above(context, out[schema.CELL_CENTRES])
