"""The `paper` preset: LCMD as it was published."""

import numpy as np

from lcmd_dask.kernels.sparse_rows import look_up_values
from lcmd_dask.lcmd import diffusion, mixing
from lcmd_dask.lcmd.affinity import log_affinity, softmax_rows
from lcmd_dask.lcmd.knn_graph import build_knn_graph
from lcmd_dask.lcmd.ranking import RankWriter
from lcmd_dask.lcmd.scores import CandidateScores, Neighbours, Scorer
from lcmd_dask.neighbours.items import IngestedItems
from lcmd_dask.neighbours.order import reorder_if_needed
from lcmd_dask.runtime.blocks import BuildContext
from lcmd_dask.settings import Plan, Settings
from lcmd_dask.store import Snapshot, schema

_ALPHA = 1 / 3
_STEPS = 15


class PaperPreset:
    insert = None

    def count_mixture_terms(self, settings: Settings, measures: int) -> int:
        return measures * (1 + settings.reverse)

    def accepts_neighbour_lists(self, settings: Settings) -> bool:
        return bool(settings.neighbours)

    def build(self, context: BuildContext, items: IngestedItems, plan: Plan) -> Snapshot:
        knn, settings = build_knn_graph(context, items, plan, learn=False), context.settings
        alpha = settings.alpha or _ALPHA
        steps = _STEPS if settings.steps is None else settings.steps
        terms, sizes = [], {}
        for number, measure in enumerate(knn.snapshot.measures):
            if measure.weight:
                terms += mixing.build_mixture_terms(
                    context, f"term-{number}", measure, knn.search_measure(number)
                )
                sizes[measure.name] = terms[-1].sizes.summary()
        graph = mixing.build_transition_graph(context, terms, alpha)
        snapshot = knn.snapshot.with_changes(graph.as_tables(schema.GRAPH), neighbourhoods=sizes)
        # The paper learns no metric.
        snapshot = snapshot.with_changes(whitened={}, quantised=False)
        if plan.mode == "exact":
            whole = mixing.build_dense_affinity(context, terms, alpha)
            ranker = RankWriter.create(context, snapshot, plan)
            diffusion.diffuse_exact(context, graph, whole, steps, ranker)
            return snapshot.with_changes(ranker.tables, {schema.AFFINITY: whole})
        listed = mixing.build_sparse_affinity(context, terms, alpha).as_tables(
            schema.LISTED_AFFINITY
        )
        snapshot = reorder_if_needed(context, snapshot.with_changes(listed), plan)
        graph, affinity = (snapshot.lists(n) for n in (schema.GRAPH, schema.LISTED_AFFINITY))
        ranker = RankWriter.create(context, snapshot, plan)
        diffusion.diffuse_on_candidates(context, graph, affinity, steps, plan.candidates, ranker)
        return snapshot.without_tables(lambda name: name in listed).with_changes(ranker.tables)

    def make_scorer(self, snapshot: Snapshot, budget: int) -> Scorer:
        return RankedListScorer(snapshot, budget)


class RankedListScorer(Scorer):
    """One more step of the diffusion, from the item's neighbours."""

    def __init__(self, snapshot: Snapshot, budget: int) -> None:
        super().__init__(snapshot, budget, schema.RANKS)
        self._size, self._alpha = snapshot.mean_san_size, snapshot.settings.alpha or _ALPHA

    def score(self, found: Neighbours) -> CandidateScores:
        near, near_distances = found.rows[:, : self._size], found.distances[:, : self._size]
        radii = near_distances.mean(axis=1)
        theirs = np.broadcast_to(radii[:, None], near.shape)
        shares = softmax_rows(log_affinity(near_distances, radii, theirs, self._alpha))
        reached, sums = self._blend(near, shares, False, 2 * found.rows.shape[1])
        rows, counted = self._candidates(found, reached)
        # A list leaves out its own item, whose score is about that of the list's first.
        slots, _, values = self._lists.locate(near)
        sums = np.hstack([sums, shares * values[slots, 0]], dtype=np.float32)
        scores = look_up_values(np.hstack([reached, near]), sums, rows) * counted
        return CandidateScores(rows, scores, found.eligible[1] == 0)
