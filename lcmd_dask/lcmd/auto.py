"""The `auto` preset: summed walks on the fused neighbour lists, compared with each other."""

from dataclasses import asdict, dataclass, replace
from functools import partial

import numpy as np

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.ingest.features import Items
from lcmd_dask.kernels.selection import picked
from lcmd_dask.kernels.walks import WALK_ENTRIES, local_scales
from lcmd_dask.lcmd.blending import WalkScorer, blended_walks
from lcmd_dask.lcmd.learning import learn_metric, learnt_lists
from lcmd_dask.lcmd.ranking import Ranker
from lcmd_dask.lcmd.san import Sizes, find_sizes
from lcmd_dask.lcmd.scoring import Found, Scorer
from lcmd_dask.lcmd.walk_graph import (
    WalkParams,
    graph_rows,
    listed_ratios,
    san_sizes,
    walk_constants,
)
from lcmd_dask.lcmd.walks import cosines, walk_rows
from lcmd_dask.neighbours.knn_graph import knn_graph
from lcmd_dask.neighbours.reorder import in_nearby_order
from lcmd_dask.neighbours.reverse import reverse_lists
from lcmd_dask.plan import Plan
from lcmd_dask.settings import Settings
from lcmd_dask.store import Array, Lists, Rows, Snapshot, schema

_ROWS_A_WALK_TASK = 8192


@dataclass(frozen=True)
class _Stages:
    """What the tasks read and write. Each method is one stage's task, in a build or an update."""

    params: WalkParams
    halo_bytes: int
    lists: Lists
    scales: Array
    graph: Lists
    degrees: Array
    walks: Lists

    @classmethod
    def of(cls, context: BuildContext, lists: Lists, snapshot: Snapshot) -> "_Stages":
        params, plan = WalkParams.of(snapshot), snapshot.plan
        scales, degrees = context.array(schema.SCALES), context.array(schema.DEGREES)
        graph = context.lists(schema.GRAPH, params.most_edges)
        walks = context.lists(schema.WALKS, min(WALK_ENTRIES, plan.count))
        return cls(params, context.halo_bytes, lists, scales, graph, degrees, walks)

    @property
    def tables(self) -> dict[str, Rows]:
        lists = self.graph.tables(schema.GRAPH) | self.walks.tables(schema.WALKS)
        return lists | {schema.DEGREES: self.degrees}

    def write_scales(self, rows: range) -> None:
        self.scales.write(rows.start, local_scales(self.lists.values.read(rows)))

    def write_graph(self, sizes: Sizes, affinity: Array | None, rows: range) -> None:
        given = (self.lists, self.scales, sizes, self.params, self.halo_bytes)
        listed, weights, degrees = graph_rows(*given, rows)
        self.graph.write(rows.start, listed, weights)
        self.degrees.write(rows.start, degrees)
        if affinity:
            band = np.zeros((len(rows), len(affinity)), np.float32)
            np.put_along_axis(band, listed, weights, axis=1)
            affinity.write(rows.start, band)

    def write_walks(self, limit: int, rows: range) -> None:
        sizes = (self.params.steps, self.walks.width, limit, self.halo_bytes)
        self.walks.write(rows.start, *walk_rows(self.graph, self.degrees, *sizes, rows))

    def write_ranks(self, ranker: Ranker, everything: bool, rows: range) -> None:
        near, ratios = listed_ratios(self.lists, self.scales, rows, self.lists.width)
        listed = np.hstack([near, ranker.neighbours.rows.read(rows)[:, near.shape[1] :]])
        ratios = ratios[:, : self.params.length]
        ranker.write(rows, cosines(self.walks, listed, ratios, everything, self.halo_bytes, rows))

    def insert_scales(self, snapshot: Snapshot, effective: Lists, rows: range) -> None:
        """`rows` are counted from the first new one."""
        own = np.asarray(rows) + (snapshot.rows - len(self.scales))
        found = Found(*self.lists.read(rows), own_rows=own)
        order, distances = WalkScorer(snapshot, self.halo_bytes).effective(found)
        effective.write(rows.start, order, distances)
        self.scales.write(rows.start, local_scales(distances))

    def insert_walks(self, snapshot: Snapshot, effective: Lists, rows: range) -> None:
        scorer, old = WalkScorer(snapshot, self.halo_bytes), snapshot.lists(schema.WALKS)
        order, distances = effective.read(rows)
        listed = picked(self.lists.rows.read(rows), order)
        shares, degrees = scorer.edges(scorer.ratios(listed, distances))
        listed = np.ascontiguousarray(listed[:, : self.graph.width])
        self.graph.write(rows.start, listed, shares)
        self.degrees.write(rows.start, degrees)
        own = range(len(old.rows), snapshot.rows)[rows.start : rows.stop]
        walks = blended_walks(old, own, listed, shares, self.halo_bytes)
        self.walks.write(rows.start, *walks)


class Auto:
    def mixed_terms(self, settings: Settings, measures: int) -> int:
        return 0

    def takes_lists(self, settings: Settings) -> bool:
        return True

    def build(self, context: BuildContext, items: Items, plan: Plan) -> Snapshot:
        """The paper's step 3 comes first: the measures' distances are fused, and make one graph.

        That is made from the neighbour lists under a metric that is learnt from them.
        """
        knn = knn_graph(context, items, plan, learn=True)
        snapshot = in_nearby_order(context, knn.snapshot, plan)
        snapshot = snapshot.replacing(settings=asdict(context.settings), plan=asdict(plan))
        snapshot = snapshot.replacing(**walk_constants())
        snapshot = learn_metric(context, snapshot)
        ranker = Ranker.of(context, snapshot, plan, (params := WalkParams.of(snapshot)).anchor)
        lists = ranker.neighbours
        if snapshot.record["whitened"]:
            lists = learnt_lists(context, snapshot, params.length)
        if context.settings.reverse:
            lists = reverse_lists(context, "reverse", lists, stretch=True)
        stages = _Stages.of(context, lists, snapshot)
        size_of = partial(san_sizes, lists, stages.params, context.halo_bytes)
        sizes = find_sizes(context, schema.SIZES, "joint distance", size_of)
        affinity = context.square(schema.AFFINITY) if ranker.diffused else None
        context.each_block("graph", stages.write_scales, part="scales")
        context.each_block("graph", stages.write_graph, sizes, affinity)
        context.each_block("walks", stages.write_walks, plan.candidates)
        context.each_block("scores", stages.write_ranks, ranker, plan.candidates >= plan.count)
        more = {schema.SCALES: stages.scales, schema.SIZES: sizes.found, schema.AFFINITY: affinity}
        snapshot = snapshot.replacing(neighbourhoods={"joint": sizes.summary()})
        return snapshot.replacing(stages.tables, ranker.tables, more)

    def scorer(self, snapshot: Snapshot, budget: int) -> Scorer:
        return WalkScorer(snapshot, budget)

    def insert(
        self, context: BuildContext, snapshot: Snapshot, neighbours: Lists
    ) -> tuple[Snapshot, Lists]:
        stages = _Stages.of(context, neighbours, snapshot)
        width = stages.params.length if snapshot.record["whitened"] else neighbours.width
        effective = context.lists("effective", min(width, neighbours.width))
        context.each_block("graph", stages.insert_scales, snapshot, effective)
        snapshot = snapshot.appending({schema.SCALES: stages.scales})
        wide = replace(context, block=_ROWS_A_WALK_TASK)
        wide.each_block("walks", stages.insert_walks, snapshot, effective)
        sizes = context.filled(schema.SIZES, np.zeros(context.count))
        return snapshot.appending(stages.tables | {schema.SIZES: sizes}), effective
