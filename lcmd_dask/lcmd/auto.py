"""The `auto` preset: summed walks on the fused neighbour lists, compared with each other."""

from dataclasses import asdict, dataclass, replace
from functools import partial

import numpy as np

from lcmd_dask.kernels.topk import take_along_rows
from lcmd_dask.lcmd.affinity import (
    compute_graph_block,
    local_scales,
    read_distance_ratios,
)
from lcmd_dask.lcmd.diffusion import ENTRIES_PER_WALK, compute_block_walks
from lcmd_dask.lcmd.knn_graph import build_knn_graph
from lcmd_dask.lcmd.parameters import WalkParams, walk_constants
from lcmd_dask.lcmd.ranking import RankWriter
from lcmd_dask.lcmd.reverse_distance import build_reverse_lists
from lcmd_dask.lcmd.san import (
    NeighbourhoodSizes,
    compute_block_san_sizes,
    compute_neighbourhood_sizes,
)
from lcmd_dask.lcmd.scores import (
    Neighbours,
    Scorer,
    WalkScorer,
    blend_new_walks,
    iter_cosine_panels,
)
from lcmd_dask.lcmd.whitening import learn_metric, sort_lists_by_learnt_metric
from lcmd_dask.neighbours.items import IngestedItems
from lcmd_dask.neighbours.order import reorder_if_needed
from lcmd_dask.runtime.blocks import BuildContext
from lcmd_dask.settings import Plan, Settings
from lcmd_dask.store import ListTable, Snapshot, StoreArray, TableLike, schema

_ROWS_A_WALK_TASK = 8192


@dataclass(frozen=True)
class _Stages:
    """What the tasks read and write. Each method is one stage's task, in a build or an update."""

    params: WalkParams
    halo_bytes: int
    lists: ListTable
    scales: StoreArray
    graph: ListTable
    degrees: StoreArray
    walks: ListTable

    @classmethod
    def create(cls, context: BuildContext, lists: ListTable, snapshot: Snapshot) -> "_Stages":
        params, plan = WalkParams.from_snapshot(snapshot), snapshot.plan
        scales, degrees = context.create_array(schema.SCALES), context.create_array(schema.DEGREES)
        graph = context.create_lists(schema.GRAPH, params.max_edges)
        walks = context.create_lists(schema.WALKS, min(ENTRIES_PER_WALK, plan.count))
        return cls(params, context.halo_bytes, lists, scales, graph, degrees, walks)

    @property
    def tables(self) -> dict[str, TableLike]:
        lists = self.graph.as_tables(schema.GRAPH) | self.walks.as_tables(schema.WALKS)
        return lists | {schema.DEGREES: self.degrees}

    def write_scales(self, rows: range) -> None:
        self.scales.write(rows.start, local_scales(self.lists.values.read(rows)))

    def write_graph(
        self, sizes: NeighbourhoodSizes, affinity: StoreArray | None, rows: range
    ) -> None:
        given = (self.lists, self.scales, sizes, self.params, self.halo_bytes)
        listed, weights, degrees = compute_graph_block(*given, rows)
        self.graph.write(rows.start, listed, weights)
        self.degrees.write(rows.start, degrees)
        if affinity:
            band = np.zeros((len(rows), len(affinity)), np.float32)
            np.put_along_axis(band, listed, weights, axis=1)
            affinity.write(rows.start, band)

    def write_walks(self, limit: int, rows: range) -> None:
        sizes = (self.params.steps, self.walks.width, limit, self.halo_bytes)
        self.walks.write(rows.start, *compute_block_walks(self.graph, self.degrees, *sizes, rows))

    def write_ranks(self, ranker: RankWriter, everything: bool, rows: range) -> None:
        near, ratios = read_distance_ratios(self.lists, self.scales, rows, self.lists.width)
        listed = np.hstack([near, ranker.neighbours.rows.read(rows)[:, near.shape[1] :]])
        ratios = ratios[:, : self.params.list_length]
        ranker.write(
            rows, iter_cosine_panels(self.walks, listed, ratios, everything, self.halo_bytes, rows)
        )

    def insert_scales(self, snapshot: Snapshot, effective: ListTable, rows: range) -> None:
        """`rows` are counted from the first new one."""
        own = np.asarray(rows) + (snapshot.n_rows - len(self.scales))
        found = Neighbours(*self.lists.read(rows), own_rows=own)
        order, distances = WalkScorer(snapshot, self.halo_bytes).sort_by_graph_distance(found)
        effective.write(rows.start, order, distances)
        self.scales.write(rows.start, local_scales(distances))

    def insert_walks(self, snapshot: Snapshot, effective: ListTable, rows: range) -> None:
        scorer, old = WalkScorer(snapshot, self.halo_bytes), snapshot.lists(schema.WALKS)
        order, distances = effective.read(rows)
        listed = take_along_rows(self.lists.rows.read(rows), order)
        shares, degrees = scorer.compute_edge_weights(scorer.compute_ratios(listed, distances))
        listed = np.ascontiguousarray(listed[:, : self.graph.width])
        self.graph.write(rows.start, listed, shares)
        self.degrees.write(rows.start, degrees)
        own = range(len(old.rows), snapshot.n_rows)[rows.start : rows.stop]
        walks = blend_new_walks(old, own, listed, shares, self.halo_bytes)
        self.walks.write(rows.start, *walks)


class AutoPreset:
    def count_mixture_terms(self, settings: Settings, measures: int) -> int:
        return 0

    def accepts_neighbour_lists(self, settings: Settings) -> bool:
        return True

    def build(self, context: BuildContext, items: IngestedItems, plan: Plan) -> Snapshot:
        """The paper's step 3 comes first: the measures' distances are fused, and make one graph.

        That is made from the neighbour lists under a metric that is learnt from them.
        """
        knn = build_knn_graph(context, items, plan, learn=True)
        snapshot = reorder_if_needed(context, knn.snapshot, plan)
        snapshot = snapshot.with_changes(settings=asdict(context.settings), plan=asdict(plan))
        snapshot = snapshot.with_changes(**walk_constants())
        snapshot = learn_metric(context, snapshot)
        ranker = RankWriter.create(
            context, snapshot, plan, (params := WalkParams.from_snapshot(snapshot)).adjust_scores
        )
        lists = ranker.neighbours
        if snapshot.record["whitened"]:
            lists = sort_lists_by_learnt_metric(context, snapshot, params.list_length)
        if context.settings.reverse:
            lists = build_reverse_lists(context, "reverse", lists, stretch=True)
        stages = _Stages.create(context, lists, snapshot)
        size_of = partial(compute_block_san_sizes, lists, stages.params, context.halo_bytes)
        sizes = compute_neighbourhood_sizes(context, schema.SAN_SIZES, "joint distance", size_of)
        affinity = context.create_square_matrix(schema.AFFINITY) if ranker.diffused else None
        context.map_blocks("graph", stages.write_scales, part="scales")
        context.map_blocks("graph", stages.write_graph, sizes, affinity)
        context.map_blocks("walks", stages.write_walks, plan.candidates)
        context.map_blocks("scores", stages.write_ranks, ranker, plan.candidates >= plan.count)
        more = {
            schema.SCALES: stages.scales,
            schema.SAN_SIZES: sizes.table,
            schema.AFFINITY: affinity,
        }
        snapshot = snapshot.with_changes(neighbourhoods={"joint": sizes.summary()})
        return snapshot.with_changes(stages.tables, ranker.tables, more)

    def make_scorer(self, snapshot: Snapshot, budget: int) -> Scorer:
        return WalkScorer(snapshot, budget)

    def insert(
        self, context: BuildContext, snapshot: Snapshot, neighbours: ListTable
    ) -> tuple[Snapshot, ListTable]:
        stages = _Stages.create(context, neighbours, snapshot)
        width = stages.params.list_length if snapshot.record["whitened"] else neighbours.width
        effective = context.create_lists("effective", min(width, neighbours.width))
        context.map_blocks("graph", stages.insert_scales, snapshot, effective)
        snapshot = snapshot.with_appended({schema.SCALES: stages.scales})
        wide = replace(context, block_size=_ROWS_A_WALK_TASK)
        wide.map_blocks("walks", stages.insert_walks, snapshot, effective)
        sizes = context.write_array(schema.SAN_SIZES, np.zeros(context.n_rows))
        return snapshot.with_appended(stages.tables | {schema.SAN_SIZES: sizes}), effective
