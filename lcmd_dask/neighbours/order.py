"""Put points in an order that keeps neighbours together.

Shuffle the features into an order that keeps neighbours together, and cut it into cells.

Coarse centres from a sample decide which block an item goes to. Each block then finds its own
small cells, so no step sees more than a block or a sample. A large collection is first shuffled
roughly, in the same way, and cut into segments, each of which has its own coarse centres.

Reorder the rows along the neighbour graph, for inputs that have no vectors to cut into cells.

Random vectors, averaged over the graph again and again, end up alike where items are near. They
are then shuffled as features are.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lcmd_dask.kernels.jit import kernel
from lcmd_dask.kernels.kmeans import group_sums, lloyd_kmeans, nearest_centroids
from lcmd_dask.kernels.projection import l2_normalise
from lcmd_dask.kernels.simd import LANES
from lcmd_dask.measures.fusion import FusedMetric
from lcmd_dask.neighbours.items import (
    MAX_FIT_SAMPLE_BYTES,
    AlignedFeatures,
    ItemColumn,
    RowNumberColumn,
    sample_rows,
)
from lcmd_dask.neighbours.ivf import ROWS_PER_CELL, build_centroid_tree
from lcmd_dask.ranges import floor_power_of_two, split_batches, split_range
from lcmd_dask.runtime.blocks import BuildContext, gather_values
from lcmd_dask.runtime.sort import (
    SortColumns,
    SortLayout,
    max_merge_fan_in,
    sort_rows,
    write_columns,
)
from lcmd_dask.settings import Plan
from lcmd_dask.store import Snapshot, StoreArray, StoreTable, schema

_POWER_STEPS = 4
_LLOYD_ROUNDS = 8

_COARSE_CELLS_A_BLOCK = 8
_SAMPLES_A_COARSE_CELL = 16
_SAMPLE_BYTES_AT_ONCE = 16 << 20

_DIMENSIONS = 16
_EDGES = 16
_ROUNDS = 24
_BYTES_A_TASK = 64 << 20


def bisection_order(points: np.ndarray, leaf: int = 1) -> np.ndarray:
    """Halve the points along their principal axis, again and again, at multiples of `leaf`."""
    order = np.arange(len(points))
    pending = [order]
    while pending:
        part = pending.pop()
        if len(part) <= max(leaf, 2):
            continue
        centred = points[part] - points[part].mean(axis=0)
        # Pointing from the first to the last keeps the direction of the enclosing split.
        axis = centred[-1] - centred[0]
        for _ in range(_POWER_STEPS):
            axis = _unit(_unit(centred @ _unit(axis)) @ centred)
        part[:] = part[np.argsort(centred @ axis, kind="stable")]
        half = -(-len(part) // (2 * leaf)) * leaf
        pending += [part[:half], part[half:]]
    return order


@kernel
def average_neighbours(points: np.ndarray, first: int, edges: np.ndarray) -> np.ndarray:
    """For each point from the `first`, the mean of it and those that its edges lead to."""
    means = points[first : first + len(edges)].copy()
    for i in range(len(edges)):
        mean = means[i]
        for e in range(edges.shape[1]):
            other = points[np.uint32(edges[i, e])]
            for j in range(len(mean)):
                mean[j] += other[j]
        for j in range(len(mean)):
            mean[j] /= edges.shape[1] + 1
    return means


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / max(np.abs(vector).max(), np.float32(1e-30))


def fit_ordered_centroids(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """K-means centres, in an order that keeps near ones together."""
    starts = points[rng.choice(len(points), count, replace=False)]
    centres, _ = lloyd_kmeans(points, starts, _LLOYD_ROUNDS)
    return centres[bisection_order(centres)]


def locality_sort_keys(points: np.ndarray, groups: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """A sort key: the group, plus a fraction that grows from the previous centre to the next.

    A run of sorted points is then compact even where it begins or ends inside a group.
    """
    ahead = np.vstack([centres[1:], centres[-1:]]) - np.vstack([centres[:1], centres[:-1]])
    along = np.einsum("ij,ij->i", points - centres[groups], ahead[groups]).astype(np.float64)
    return groups + 0.5 + np.arctan(along) / 4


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


def _dimensions_a_task(count: int) -> int:
    return floor_power_of_two(_BYTES_A_TASK / (4 * count), 1, _DIMENSIONS)


def reordering_task_bytes(count: int) -> int:
    """What a task holds. Dimensions are averaged apart, so one is enough."""
    return 4 * count * _dimensions_a_task(count)


def _write_edges(listed: StoreTable, out: StoreArray, rows: range) -> None:
    edges = listed.read(rows, range(out.shape[1]))
    out.write(rows.start, np.where(edges < 0, np.asarray(rows)[:, None], edges))


def _smooth(edges: StoreArray, seed: int, block: int, task: tuple[int, StoreArray]) -> None:
    number, out = task
    points = np.random.default_rng([seed, number]).standard_normal(out.shape, np.float32)
    for _ in range(_ROUNDS):
        for rows in split_range(len(edges), block):
            points[rows.start : rows.stop] = average_neighbours(
                points, rows.start, edges.read(rows)
            )
    points -= points.mean(axis=0, dtype=np.float64).astype(np.float32)
    out.write(0, points)


def _write_order(old_rows: StoreArray, rows: range, columns: SortColumns) -> None:
    order = bisection_order(l2_normalise(columns[schema.FEATURES]), LANES)
    old_rows.write(rows.start, columns[schema.INPUT_ROWS][order])


def _numbered(old_rows: StoreArray, rows: range) -> tuple[np.ndarray, SortColumns]:
    return old_rows.read(rows).astype(float), {"row": np.asarray(rows)}


def _new_rows(context: BuildContext, listed: StoreTable) -> StoreArray:
    """Where each row goes."""
    edges = context.create_array("edges", min(listed.shape[1], _EDGES), "int32")
    context.map_blocks("sort", _write_edges, listed, edges, part="edges")
    width = _dimensions_a_task(context.n_rows)
    points = [
        context.create_array(f"points-{n}", width, "float32") for n in range(_DIMENSIONS // width)
    ]
    smooth = partial(_smooth, edges, context.settings.seed, context.block_size)
    context.map("sort", smooth, list(enumerate(points)), "points")
    old_rows, new_rows = (
        context.create_array(name, None, "int32") for name in ("old_rows", "new_rows")
    )
    source = ShuffleInput(
        l2_normalise,
        _DIMENSIONS,
        AlignedFeatures(points),
        {schema.INPUT_ROWS: RowNumberColumn("int32")},
    )
    shuffle_by_locality(context, source, partial(_write_order, old_rows))
    invert = partial(_numbered, old_rows), partial(write_columns, {"row": new_rows})
    sort_rows(context, "inverse", {"row": (None, "int32")}, *invert)
    return new_rows


def _renumbered(
    tables: Mapping[str, StoreTable], new_rows: StoreArray, rows: range
) -> tuple[np.ndarray, SortColumns]:
    columns = {name: table.read(rows) for name, table in tables.items()}
    for name, values in columns.items():
        if schema.table_spec(name).holds_rows:
            values[values >= 0] = gather_values(new_rows, values[values >= 0])
    return new_rows.read(rows).astype(float), columns


def reorder_by_graph(context: BuildContext, snapshot: Snapshot) -> Snapshot:
    """Queries can share candidates only if consecutive rows are near each other.

    Lists may end in −1.
    """
    tables, new_rows = snapshot.tables, _new_rows(context, snapshot[schema.NEIGHBOURS.rows])
    layout = {name: ((*table.shape, None)[1], table.dtype) for name, table in tables.items()}
    moved = {name: context.create_array(f"ordered_{name}", *kind) for name, kind in layout.items()}
    produce = partial(_renumbered, tables, new_rows)
    sort_rows(context, "regroup", layout, produce, partial(write_columns, moved))
    return snapshot.with_changes(moved)


def reorder_if_needed(context: BuildContext, snapshot: Snapshot, plan: Plan) -> Snapshot:
    """For lists from matrices, which are of use only in input order."""
    return reorder_by_graph(context, snapshot) if plan.dense and plan.mode != "exact" else snapshot
