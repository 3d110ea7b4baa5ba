"""The `paper` preset: LCMD as it was published."""

import numpy as np

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.ingest.features import Items
from lcmd_dask.kernels.affinity import log_affinity, transitions
from lcmd_dask.kernels.lists import list_values
from lcmd_dask.lcmd import diffusion, mixing
from lcmd_dask.lcmd.ranking import Ranker
from lcmd_dask.lcmd.scoring import Found, Scorer, Scores
from lcmd_dask.neighbours.knn_graph import knn_graph
from lcmd_dask.neighbours.reorder import in_nearby_order
from lcmd_dask.plan import Plan
from lcmd_dask.settings import Settings
from lcmd_dask.store import Snapshot, schema

_ALPHA = 1 / 3
_STEPS = 15


class Paper:
    insert = None

    def mixed_terms(self, settings: Settings, measures: int) -> int:
        return measures * (1 + settings.reverse)

    def takes_lists(self, settings: Settings) -> bool:
        return bool(settings.neighbours)

    def build(self, context: BuildContext, items: Items, plan: Plan) -> Snapshot:
        knn, settings = knn_graph(context, items, plan, learn=False), context.settings
        alpha = settings.alpha or _ALPHA
        steps = _STEPS if settings.steps is None else settings.steps
        terms, sizes = [], {}
        for number, measure in enumerate(knn.snapshot.measures):
            if measure.weight:
                terms += mixing.terms_of(
                    context, f"term-{number}", measure, knn.search_alone(number)
                )
                sizes[measure.name] = terms[-1].sizes.summary()
        graph = mixing.graph(context, terms, alpha)
        snapshot = knn.snapshot.replacing(graph.tables(schema.GRAPH), neighbourhoods=sizes)
        # The paper learns no metric.
        snapshot = snapshot.replacing(whitened={}, quantised=False)
        if plan.mode == "exact":
            whole = mixing.whole_affinity(context, terms, alpha)
            ranker = Ranker.of(context, snapshot, plan)
            diffusion.diffuse_whole(context, graph, whole, steps, ranker)
            return snapshot.replacing(ranker.tables, {schema.AFFINITY: whole})
        listed = mixing.listed_affinity(context, terms, alpha).tables(schema.LISTED_AFFINITY)
        snapshot = in_nearby_order(context, snapshot.replacing(listed), plan)
        graph, affinity = (snapshot.lists(n) for n in (schema.GRAPH, schema.LISTED_AFFINITY))
        ranker = Ranker.of(context, snapshot, plan)
        diffusion.diffuse_on_candidates(context, graph, affinity, steps, plan.candidates, ranker)
        return snapshot.without(lambda name: name in listed).replacing(ranker.tables)

    def scorer(self, snapshot: Snapshot, budget: int) -> Scorer:
        return RankScorer(snapshot, budget)


class RankScorer(Scorer):
    """One more step of the diffusion, from the item's neighbours."""

    def __init__(self, snapshot: Snapshot, budget: int) -> None:
        super().__init__(snapshot, budget, schema.RANKS)
        self._size, self._alpha = snapshot.mean_size, snapshot.settings.alpha or _ALPHA

    def scores(self, found: Found) -> Scores:
        near, near_distances = found.listed[:, : self._size], found.distances[:, : self._size]
        radii = near_distances.mean(axis=1)
        theirs = np.broadcast_to(radii[:, None], near.shape)
        shares = transitions(log_affinity(near_distances, radii, theirs, self._alpha))
        reached, sums = self._blend(near, shares, False, 2 * found.listed.shape[1])
        rows, counted = self._candidates(found, reached)
        # A list leaves out its own item, whose score is about that of the list's first.
        slots, _, values = self._lists.locate(near)
        sums = np.hstack([sums, shares * values[slots, 0]], dtype=np.float32)
        scores = list_values(np.hstack([reached, near]), sums, rows) * counted
        return Scores(rows, scores, found.leading[1] == 0)
