"""The stages from prepared inputs to ranked lists, in order."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from lcmd_dask.plan import Plan
from lcmd_dask.settings import Settings
from lcmd_dask.spans import spans
from lcmd_dask.stages.auto.steps import rank_by_walks
from lcmd_dask.stages.geometry import (
    Geometry,
    Prepared,
    through_cells,
    through_lists,
    through_matrices,
)
from lcmd_dask.stages.paper import diffusion, mixing
from lcmd_dask.stages.paper.views import measure_views
from lcmd_dask.stages.ranking import Ranker
from lcmd_dask.stages.regroup import regroup
from lcmd_dask.stages.work import Lists, Work
from lcmd_dask.store.arrays import TEXT, Array

Tables = dict[str, Array]


def _ranker(work: Work, tables: Tables, plan: Plan) -> Ranker:
    ranks = work.lists("rank", "scores", plan.width)
    tables.update(ranks.tables("rank"))
    if plan.mode == "exact":
        tables["diffused"] = work.square("diffused")
    return Ranker(Lists.named(tables, "neighbour"), ranks, tables.get("diffused"))


def _in_nearby_order(work: Work, tables: Tables, plan: Plan, settings: Settings) -> Tables:
    """Queries can share candidates only if consecutive rows are near each other."""
    in_order = plan.mode == "exact" or "cell_centres" in tables
    return tables if in_order else regroup(work, tables, settings.seed)


def _paper(
    work: Work, geometry: Geometry, tables: Tables, plan: Plan, settings: Settings
) -> tuple[Tables, dict[str, Any]]:
    alpha = settings.alpha or mixing.ALPHA
    steps = diffusion.STEPS if settings.steps is None else settings.steps
    views, neighbourhoods = [], {}
    for number, source in enumerate(geometry.each):
        views += measure_views(work, f"view-{number}", source, settings)
        neighbourhoods[source.measure.name] = views[-1].sizes.summary()
    graph = mixing.graph(work, views, alpha)
    tables.update(graph.tables("graph"))
    if plan.mode == "exact":
        tables["affinity"] = mixing.whole_affinity(work, views, alpha)
        diffusion.diffuse_whole(work, graph, tables["affinity"], steps, _ranker(work, tables, plan))
        return tables, neighbourhoods
    tables.update(mixing.listed_affinity(work, views, alpha).tables("affinity"))
    tables = _in_nearby_order(work, tables, plan, settings)
    affinity = Lists(tables.pop("affinity_rows"), tables.pop("affinity_weights"))
    graph, ranker = Lists.named(tables, "graph"), _ranker(work, tables, plan)
    diffusion.diffuse_on_candidates(work, graph, affinity, steps, plan.candidates, ranker)
    return tables, neighbourhoods


def _auto(
    work: Work, geometry: Geometry, tables: Tables, plan: Plan, settings: Settings
) -> tuple[Tables, dict[str, Any]]:
    tables = _in_nearby_order(work, tables, plan, settings)
    made, sizes = rank_by_walks(work, _ranker(work, tables, plan), plan.candidates, settings)
    return tables | made, {"joint": sizes.summary()}


def _name_block(ids: np.ndarray | None, input_rows: Array, out: Array, rows: range) -> None:
    positions = input_rows.read(rows)
    out.write(rows.start, positions.astype(str) if ids is None else ids[positions])


def write_ids(work: Work, ids: np.ndarray | None, input_rows: Array) -> Array:
    out = work.draft.array("ids", (work.count,), TEXT, (min(work.block, 1024),))
    name_block = partial(_name_block, ids, input_rows, out)
    work.runner.map("ids", name_block, spans(work.count, 8 * work.block), here=ids is not None)
    return out


def rank_collection(
    work: Work, inputs: Sequence[Prepared], ids: np.ndarray | None, plan: Plan, settings: Settings
) -> tuple[dict[str, Any], Tables]:
    """The record and the tables of a generation."""
    searched = through_cells if inputs[0].measure.is_described else through_lists
    geometry = (through_matrices if plan.dense else searched)(work, inputs, plan, settings)
    tables = geometry.tables | geometry.neighbours.tables("neighbour")
    preset = _paper if settings.preset == "paper" else _auto
    tables, neighbourhoods = preset(work, geometry, tables, plan, settings)
    tables["ids"] = write_ids(work, ids, tables["input_rows"])
    record = {
        "items": work.count,
        "top": plan.top,
        "settings": asdict(settings),
        "plan": asdict(plan),
        "measures": [asdict(measure) for measure in geometry.measures],
        "neighbourhoods": neighbourhoods,
        "search": geometry.search,
        "drift": 0,
        "next_id": work.count if ids is None else None,
    }
    return record, tables
