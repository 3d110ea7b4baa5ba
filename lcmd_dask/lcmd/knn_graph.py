"""From the ingested inputs to neighbour lists: by n × n matrices, by cells, or as given."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace

from lcmd_dask.lcmd.weights import fit_measures
from lcmd_dask.measures.fusion import FusedMetric, isolate_measure
from lcmd_dask.neighbours import exact
from lcmd_dask.neighbours.approximate import IvfIndex, find_neighbours
from lcmd_dask.neighbours.exact import FusedMatrix
from lcmd_dask.neighbours.imported import import_neighbour_lists
from lcmd_dask.neighbours.items import (
    IngestedItems,
    IngestedMeasure,
    align_features,
    write_in_input_order,
)
from lcmd_dask.neighbours.ivf import search_effort
from lcmd_dask.neighbours.order import arrange_in_cells
from lcmd_dask.runtime.blocks import BuildContext
from lcmd_dask.settings import Plan
from lcmd_dask.store import ListTable, Snapshot, StoreArray, TableLike, schema

_NEAREST_SHOWN = 24


@dataclass(frozen=True)
class MeasureNeighbours:
    """One measure's neighbours and its `largest` distance, in units of its scale."""

    lists: ListTable
    distances: FusedMatrix | IvfIndex | None
    max_distance: float


@dataclass(frozen=True)
class KnnGraph:
    """`snapshot` has the fitted measures and the fused neighbours, of shape (n, width).

    `search_alone` finds those of one measure, by its number.
    """

    snapshot: Snapshot
    search_measure: Callable[[int], MeasureNeighbours]


def build_knn_graph(
    context: BuildContext, items: IngestedItems, plan: Plan, learn: bool
) -> KnnGraph:
    """Fit the measures, as `fit_measures` does, and list each item's nearest under their sum."""
    if plan.dense:
        return _from_matrices(context, items, plan, learn)
    if (first := items.inputs[0]).measure.has_features:
        return _from_cells(context, items, plan, learn)
    assert isinstance(first.array, StoreArray)
    snapshot, scale = import_neighbour_lists(context, first.array, items.columns, plan.width)
    snapshot = snapshot.with_changes(
        measures=[asdict(replace(first.measure, scale=scale))], search={}
    )
    lists = snapshot.lists(schema.NEIGHBOURS)
    return KnnGraph(snapshot, lambda _: MeasureNeighbours(lists, None, 0))


def _from_matrices(
    context: BuildContext, items: IngestedItems, plan: Plan, learn: bool
) -> KnnGraph:
    """Compare all pairs. The rows stay in input order."""
    inputs, fused = items.inputs, FusedMetric(tuple(each.measure for each in items.inputs))
    described = [each for each in inputs if not each.measure.is_matrix]
    aligned = align_features(context, described) if described else None
    tables: dict[str, TableLike] = {**write_in_input_order(context, items.columns, aligned)}

    def matrix(number: int, given: IngestedMeasure) -> tuple[StoreArray, float]:
        name = f"matrix-{number}"
        if given.measure.has_features:
            return exact.compute_distance_matrix(
                context, name, fused, given.measure, tables[schema.FEATURES]
            )
        assert isinstance(given.array, StoreArray)
        return exact.symmetrise_matrix(context, name, given.array)

    arrays, largest = zip(*map(matrix, range(len(inputs)), inputs), strict=True)
    measures, _ = fit_measures(context, fused.measures, arrays, learn)
    copy = context.create_square_matrix(schema.DISTANCE) if plan.mode == "exact" else None
    lists = exact.find_matrix_neighbours(
        context, "fused", FusedMatrix(measures, arrays), plan.width, copy
    )
    tables |= lists.as_tables(schema.NEIGHBOURS) | ({schema.DISTANCE: copy} if copy else {})
    singles = [FusedMatrix(isolate_measure(measures, measure), arrays) for measure in measures]
    # The report could not work these out without the matrices.
    for n, single in enumerate(singles if len(singles) > 1 else ()):
        shown = exact.find_matrix_neighbours(
            context, f"nearest-{n}", single, min(_NEAREST_SHOWN, context.n_rows - 1)
        )
        tables[schema.MEASURE_NEIGHBOURS.format(n)] = shown.rows
    snapshot = context.empty_snapshot.with_changes(
        tables, measures=list(map(asdict, measures)), search={}
    )

    def search_alone(n: int) -> MeasureNeighbours:
        own = lists
        if len(snapshot.fused_metric.active_measures) > 1:
            own = exact.find_matrix_neighbours(context, f"measure-{n}", singles[n], plan.width)
        return MeasureNeighbours(own, singles[n], largest[n] / measures[n].scale)

    return KnnGraph(snapshot, search_alone)


def _from_cells(context: BuildContext, items: IngestedItems, plan: Plan, learn: bool) -> KnnGraph:
    """Compare each item with the items of nearby cells. The rows end up in cell order."""
    aligned, given = align_features(context, items.inputs), [each.measure for each in items.inputs]
    measures, sampled = fit_measures(context, given, aligned, learn)
    tables = arrange_in_cells(context, FusedMetric(measures), aligned, items.columns)
    cells = len(tables[schema.CELL_SIZES])
    every_cell = search_effort(cells, cells)
    snapshot = context.empty_snapshot.with_changes(
        tables, measures=list(map(asdict, measures)), search=every_cell
    )
    index = IvfIndex(snapshot, context.halo_bytes)
    lists = context.create_lists(schema.NEIGHBOURS, plan.width)
    search, largest = find_neighbours(context, "fused", index, lists, plan.n_neighbours)

    def search_alone(n: int) -> MeasureNeighbours:
        single, own, farthest = replace(index, measure_index=n), lists, largest
        if len(snapshot.fused_metric.active_measures) > 1:
            own = context.create_lists(f"measure-{n}", plan.width)
            _, farthest = find_neighbours(context, f"measure-{n}", single, own, plan.n_neighbours)
        return MeasureNeighbours(own, single, max(farthest, sampled[n]))

    found = snapshot.with_changes(lists.as_tables(schema.NEIGHBOURS), search=search)
    return KnnGraph(found, search_alone)
