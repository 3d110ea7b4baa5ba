"""List each item's nearest neighbours, which both presets of LCMD start from.

A measure is one source of distances between the items. This module fits each measure's weight and
its scale, or typical distance (weights.py). It then finds the neighbours under the joint distance,
Σ weight · distance / scale, in one of three ways:

- from n × n matrices, for small collections and for inputs that are matrices;
- by an approximate search among nearby cells (groups of similar items), for large collections;
- by importing the neighbour lists that the user gave.

The `paper` preset also needs each measure's own neighbours, which `KnnGraph.search_measure` finds.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace

from lcmd_dask.lcmd.weights import fit_measures
from lcmd_dask.measures.fusion import FusedMetric, isolate_measure
from lcmd_dask.neighbours.approximate import IvfIndex, find_neighbours
from lcmd_dask.neighbours.exact import (
    FusedMatrix,
    compute_distance_matrix,
    find_matrix_neighbours,
    symmetrise_matrix,
)
from lcmd_dask.neighbours.imported import import_neighbour_lists
from lcmd_dask.neighbours.items import IngestedItems, align_features, write_in_input_order
from lcmd_dask.neighbours.ivf import search_effort
from lcmd_dask.neighbours.order import arrange_in_cells
from lcmd_dask.runtime.blocks import BuildContext
from lcmd_dask.settings import Plan
from lcmd_dask.store import ListTable, Snapshot, StoreArray, TableLike, schema

# How many of each measure's own nearest items are stored, for the HTML report to show.
_REPORTED_NEIGHBOURS = 24


@dataclass(frozen=True)
class MeasureNeighbours:
    """The neighbours under one measure. Distances are in units of the measure's scale.

    Attributes
    ----------
    distances : FusedMatrix, IvfIndex or None
        A source of the distance between any two items. Imported lists have none.
    max_distance : float
        The largest distance that was computed, or 0 for imported lists.
    """

    lists: ListTable
    distances: FusedMatrix | IvfIndex | None
    max_distance: float

    @property
    def matrix(self) -> FusedMatrix | None:
        """The n × n distances, if they were computed."""
        return self.distances if isinstance(self.distances, FusedMatrix) else None


@dataclass(frozen=True)
class KnnGraph:
    """The result of the neighbour search.

    Attributes
    ----------
    snapshot : Snapshot
        Holds the fitted measures, and the neighbour lists under the joint distance.
    search_measure : callable
        Finds the neighbours under one measure alone, given its index in `snapshot.measures`.
    """

    snapshot: Snapshot
    search_measure: Callable[[int], MeasureNeighbours]


def build_knn_graph(
    context: BuildContext, items: IngestedItems, plan: Plan, learn: bool
) -> KnnGraph:
    """Fit the measures, and list each item's `plan.width` nearest under the joint distance.

    With `learn`, the weights are learnt from the data, unless the user gave them.
    """
    if plan.dense:
        return _search_matrices(context, items, plan, learn)
    if items.inputs[0].measure.has_features:
        return _search_cells(context, items, plan, learn)
    return _import_lists(context, items, plan)


def _search_matrices(
    context: BuildContext, items: IngestedItems, plan: Plan, learn: bool
) -> KnnGraph:
    """Compare all pairs of items. The rows stay in input order."""
    with_features = [source for source in items.inputs if not source.measure.is_matrix]
    aligned = align_features(context, with_features) if with_features else None
    tables: dict[str, TableLike] = {**write_in_input_order(context, items.columns, aligned)}
    matrices, max_distances = _compute_matrices(context, items, tables)
    measures, _ = fit_measures(context, [s.measure for s in items.inputs], matrices, learn)

    joint_matrix = context.create_square_matrix(schema.DISTANCE) if plan.mode == "exact" else None
    joint_lists = find_matrix_neighbours(
        context, "fused", FusedMatrix(measures, matrices), plan.width, joint_matrix
    )
    tables |= joint_lists.as_tables(schema.NEIGHBOURS)
    if joint_matrix is not None:
        tables[schema.DISTANCE] = joint_matrix

    isolated = [FusedMatrix(isolate_measure(measures, measure), matrices) for measure in measures]
    if len(measures) > 1:
        # Store each measure's nearest items for the report now, because the matrices are not kept.
        width = min(_REPORTED_NEIGHBOURS, context.n_rows - 1)
        for number, matrix in enumerate(isolated):
            nearest = find_matrix_neighbours(context, f"nearest-{number}", matrix, width)
            tables[schema.MEASURE_NEIGHBOURS.format(number)] = nearest.rows
    snapshot = context.empty_snapshot.with_changes(
        tables, measures=list(map(asdict, measures)), search={}
    )

    def search_measure(number: int) -> MeasureNeighbours:
        matrix = isolated[number]
        lists = joint_lists
        if len(snapshot.fused_metric.active_measures) > 1:
            lists = find_matrix_neighbours(context, f"measure-{number}", matrix, plan.width)
        return MeasureNeighbours(lists, matrix, max_distances[number] / measures[number].scale)

    return KnnGraph(snapshot, search_measure)


def _compute_matrices(
    context: BuildContext, items: IngestedItems, tables: dict[str, TableLike]
) -> tuple[tuple[StoreArray, ...], tuple[float, ...]]:
    """Return each measure's symmetric n × n distance matrix, and the largest entry of each."""
    metric = FusedMetric(tuple(source.measure for source in items.inputs))
    results = []
    for number, source in enumerate(items.inputs):
        name = f"matrix-{number}"
        if source.measure.has_features:
            features = tables[schema.FEATURES]
            results.append(compute_distance_matrix(context, name, metric, source.measure, features))
        else:
            assert isinstance(source.array, StoreArray)
            results.append(symmetrise_matrix(context, name, source.array))
    matrices, max_distances = zip(*results, strict=True)
    return matrices, max_distances


def _search_cells(context: BuildContext, items: IngestedItems, plan: Plan, learn: bool) -> KnnGraph:
    """Compare each item with the items of nearby cells. The rows end up sorted by cell."""
    aligned = align_features(context, items.inputs)
    unfitted = [source.measure for source in items.inputs]
    measures, sample_max_distances = fit_measures(context, unfitted, aligned, learn)
    tables = arrange_in_cells(context, FusedMetric(measures), aligned, items.columns)

    # The index starts by scanning every cell. `find_neighbours` works out how few are enough.
    n_cells = len(tables[schema.CELL_SIZES])
    full_search = search_effort(probes=n_cells, n_cells=n_cells)
    snapshot = context.empty_snapshot.with_changes(
        tables, measures=list(map(asdict, measures)), search=full_search
    )
    index = IvfIndex(snapshot, context.halo_bytes)
    joint_lists = context.create_lists(schema.NEIGHBOURS, plan.width)
    search, joint_max_distance = find_neighbours(
        context, "fused", index, joint_lists, plan.n_neighbours
    )

    def search_measure(number: int) -> MeasureNeighbours:
        measure_index = replace(index, measure_index=number)
        lists = joint_lists
        max_distance = joint_max_distance
        if len(snapshot.fused_metric.active_measures) > 1:
            name = f"measure-{number}"
            lists = context.create_lists(name, plan.width)
            _, max_distance = find_neighbours(
                context, name, measure_index, lists, plan.n_neighbours
            )
        max_distance = max(max_distance, sample_max_distances[number])
        return MeasureNeighbours(lists, measure_index, max_distance)

    searched = snapshot.with_changes(joint_lists.as_tables(schema.NEIGHBOURS), search=search)
    return KnnGraph(searched, search_measure)


def _import_lists(context: BuildContext, items: IngestedItems, plan: Plan) -> KnnGraph:
    """Use the neighbour lists that are the only input."""
    source = items.inputs[0]
    assert isinstance(source.array, StoreArray)
    snapshot, scale = import_neighbour_lists(context, source.array, items.columns, plan.width)
    measure = replace(source.measure, scale=scale)
    snapshot = snapshot.with_changes(measures=[asdict(measure)], search={})
    neighbours = MeasureNeighbours(
        snapshot.lists(schema.NEIGHBOURS), distances=None, max_distance=0
    )
    return KnnGraph(snapshot, lambda _: neighbours)
