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
from lcmd_dask.compute.sorting import (
    SortColumns,
    SortLayout,
    max_merge_fan_in,
    sort_rows,
    write_columns,
)
from lcmd_dask.ingest.features import AlignedFeatures, ItemColumn
from lcmd_dask.kernels.kmeans import group_sums, nearest_centroids
from lcmd_dask.kernels.ordering import fit_ordered_centroids, locality_sort_keys
from lcmd_dask.measures.fused import FusedMetric
from lcmd_dask.neighbours.cells import ROWS_PER_CELL
from lcmd_dask.neighbours.centres import build_centroid_tree
from lcmd_dask.neighbours.fusion import MAX_FIT_SAMPLE_BYTES, sample_rows
from lcmd_dask.spans import split_batches, split_range
from lcmd_dask.store import StoreArray, schema

_COARSE_CELLS_A_BLOCK = 8
_SAMPLES_A_COARSE_CELL = 16
_SAMPLE_BYTES_AT_ONCE = 16 << 20


@dataclass(frozen=True)
class ShuffleInput:
    """Rows to shuffle by where `embed` puts their features, in `width` dimensions."""

    embed: Callable[[np.ndarray], np.ndarray]
    width: int
    features: AlignedFeatures
    columns: Mapping[str, ItemColumn]


def _split_largest(sizes: np.ndarray) -> np.ndarray:
    """The same run of rows in as many cells, with the empty ones spent on splitting large ones.

    Copies all fall in one cell, which each of them would then search whole.
    """
    pieces = (sizes > 0).astype(int)
    for _ in range(len(sizes) - pieces.sum()):
        pieces[np.argmax(sizes / np.maximum(pieces, 1))] += 1
    ends = np.concatenate([[0], np.repeat(sizes / np.maximum(pieces, 1), pieces).cumsum()])
    return np.diff(ends.round()).astype(int)


def partition_into_cells(
    points: np.ndarray, seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """An order of the points, and the centres and sizes of the cells that it runs through."""
    centres = fit_ordered_centroids(
        points, -(-len(points) // ROWS_PER_CELL), np.random.default_rng(seed)
    )
    groups = nearest_centroids(points, centres)
    order = np.argsort(locality_sort_keys(points, groups, centres), kind="stable")
    sizes = _split_largest(np.bincount(groups, minlength=len(centres)))
    groups[order] = np.repeat(np.arange(len(sizes)), sizes)
    return order, group_sums(points, groups, len(sizes)) / np.maximum(sizes, 1)[:, None], sizes


def _fit_coarse(
    source: ShuffleInput, seed: int, segment: int, out: StoreArray, rows: range
) -> None:
    """A chunk of `out` has the centres of a segment."""
    count = min(out.file_shape[0], len(rows))
    sample = rows.start + sample_rows(len(rows), count * _SAMPLES_A_COARSE_CELL, seed)
    step = max(_SAMPLE_BYTES_AT_ONCE // (4 * source.features.shape[1]), 1)
    points = np.vstack(
        [source.embed(source.features.take(some)) for some in split_batches(sample, step)]
    )
    centres = fit_ordered_centroids(points, count, np.random.default_rng(seed))
    # A last segment may have fewer rows than centres. Of equal centres, the first is taken.
    out.write(rows.start // segment * out.file_shape[0], np.resize(centres, out.file_shape))


def _positioned(
    source: ShuffleInput, coarse: StoreArray, segment: int, rows: range
) -> tuple[np.ndarray, SortColumns]:
    columns = {name: column.read(rows) for name, column in source.columns.items()}
    columns[schema.FEATURES] = source.features.read(rows)
    centres = coarse.read(split_range(len(coarse), coarse.file_shape[0])[rows.start // segment])
    points = source.embed(columns[schema.FEATURES])
    return locality_sort_keys(points, nearest_centroids(points, centres), centres), columns


def _arrange(
    fused: FusedMetric, seed: int, out: Mapping[str, StoreArray], rows: range, columns: SortColumns
) -> None:
    order, centres, sizes = partition_into_cells(fused.embed(columns[schema.FEATURES]), seed)
    write_columns(out, rows, {name: values[order] for name, values in columns.items()})
    out[schema.CELL_CENTROIDS].write(rows.start // ROWS_PER_CELL, centres)
    out[schema.CELL_SIZES].write(rows.start // ROWS_PER_CELL, sizes)


def _layout(source: ShuffleInput) -> SortLayout:
    layout: SortLayout = {name: (None, schema.table_spec(name).dtype) for name in source.columns}
    return {**layout, schema.FEATURES: (source.features.shape[1], "float32")}


def shuffle_by_locality(
    context: BuildContext, source: ShuffleInput, consume: Callable[[range, SortColumns], None]
) -> None:
    """`consume` blocks of the features and the columns, each of which has rows that are near."""
    seed, count, block, layout = (
        context.settings.seed,
        context.n_rows,
        context.block_size,
        _layout(source),
    )

    def sort(name: str, segment: int, consume: Callable[[range, SortColumns], None]) -> None:
        segments, width = split_range(count, segment), source.width
        blocks = min(-(-segment // block), max_merge_fan_in(block))
        most = min(
            blocks * _COARSE_CELLS_A_BLOCK,
            MAX_FIT_SAMPLE_BYTES // (4 * width * _SAMPLES_A_COARSE_CELL) + 1,
        )
        coarse = context.draft.create_tiled_array(
            f"{name}_centres", (len(segments) * most, width), (most, width)
        )
        context.map("sample", partial(_fit_coarse, source, seed, segment, coarse), segments, name)
        produce = partial(_positioned, source, coarse, segment)
        sort_rows(context, name, layout, produce, consume, segment)

    blocks, rough = -(-count // block), {}
    # A segment is sorted in one pass.
    segment = -(-blocks // -(-blocks // max_merge_fan_in(block))) * block
    if segment < count:
        rough = {
            name: context.create_array(f"rough_{name}", *kind) for name, kind in layout.items()
        }
        sort("rough", blocks * block, partial(write_columns, rough))
        columns = {name: rough[name] for name in source.columns}
        source = replace(
            source, features=AlignedFeatures([rough[schema.FEATURES]]), columns=columns
        )
    sort("fine", segment, consume)
    context.draft.discard(*rough.values())


def arrange_in_cells(
    context: BuildContext,
    fused: FusedMetric,
    aligned: AlignedFeatures,
    columns: Mapping[str, ItemColumn],
) -> dict[str, StoreArray]:
    """The features and the other `columns` in store order, and the cells."""
    width = fused.embed(aligned.take(np.arange(1))).shape[1]
    source = ShuffleInput(fused.embed, width, aligned, columns)
    cells = replace(
        context,
        n_rows=-(-context.n_rows // ROWS_PER_CELL),
        block_size=context.block_size // ROWS_PER_CELL,
    )
    out = {name: context.create_array(name, kind[0]) for name, kind in _layout(source).items()}
    out[schema.CELL_CENTROIDS] = cells.create_array(schema.CELL_CENTROIDS, width)
    out[schema.CELL_SIZES] = cells.create_array(schema.CELL_SIZES)
    shuffle_by_locality(context, source, partial(_arrange, fused, context.settings.seed, out))
    return out | build_centroid_tree(context, out[schema.CELL_CENTROIDS])
