"""An update in place of a rebuild: list and rank for the new rows, and mend the old lists."""

from dataclasses import replace

import numpy as np

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.lcmd.presets import preset_of
from lcmd_dask.lcmd.scoring import Scores, batches
from lcmd_dask.neighbours.cell_index import CellIndex
from lcmd_dask.neighbours.recall import UpdateRecall
from lcmd_dask.spans import power_of_two, spans
from lcmd_dask.store import Lists, Snapshot, schema
from lcmd_dask.updates.append import NEW_BLOCK
from lcmd_dask.updates.merge import merge_lists
from lcmd_dask.updates.reverse_edges import ReverseEdges

# Nearness is not mutual, so a new item may enter the lists of more items than its own holds.
_REACH = 2


def _own_rows(snapshot: Snapshot, new: Lists, rows: range) -> np.ndarray:
    return np.asarray(rows, np.int32) + (snapshot.rows - len(new.rows))


def _search_block(snapshot: Snapshot, budget: int, reach: Lists, out: Lists, rows: range) -> None:
    own = _own_rows(snapshot, out, rows)
    listed, distances = CellIndex(snapshot, budget).of_rows(own, reach.width)
    reach.write(rows.start, listed, distances)
    out.write(rows.start, listed[:, : out.width], distances[:, : out.width])


def _rank_block(
    snapshot: Snapshot, budget: int, reach: Lists, out: Lists, edges: ReverseEdges, rows: range
) -> list[list[int]]:
    """Also posts an edge back from each old item that a new one found or scored."""
    scorer = preset_of(snapshot.settings).scorer(snapshot, budget)
    own = _own_rows(snapshot, out, rows)
    listed, distances = reach.read(rows)
    found = [scorer.scores(listed[b], distances[b], own[b]) for b in batches(*listed.shape)]
    scored = Scores(*(np.vstack(each) for each in zip(*found, strict=True)))
    out.write(rows.start, *scored.best(out.width))
    reached = np.where(scored.values > 0, scored.rows, own[:, None])
    return [
        edges.post(schema.NEIGHBOURS, rows, own, listed, distances),
        edges.post(schema.RANKS, rows, own, reached, scored.values),
    ]


def _insert(context: BuildContext, snapshot: Snapshot) -> Snapshot:
    edges = ReverseEdges(context.draft, context.count, context.block)
    count = snapshot.rows - context.count
    block = min(NEW_BLOCK, count) * power_of_two(count / NEW_BLOCK / 8, 1, 8)
    new, width = replace(context, count=count, block=block), snapshot.plan.width
    reach = new.lists("reach", min(_REACH * width, snapshot.items - 1))
    neighbours, ranks = new.lists(schema.NEIGHBOURS, width), new.lists(schema.RANKS, width)
    new.each_block("neighbours", _search_block, snapshot, new.halo_bytes, reach, neighbours)
    insert = preset_of(snapshot.settings).insert
    assert insert
    snapshot = insert(new, snapshot.appending(neighbours.tables(schema.NEIGHBOURS)), reach)
    posted = new.each_block("scores", _rank_block, snapshot, new.halo_bytes, reach, ranks, edges)
    incoming = {
        names: edges.by_block(names, spans(count, block), [each[number] for each in posted])
        for number, names in enumerate((schema.NEIGHBOURS, schema.RANKS))
    }
    return merge_lists(context, snapshot.appending(ranks.tables(schema.RANKS)), incoming)


def update_lists(context: BuildContext, snapshot: Snapshot) -> Snapshot:
    """For a snapshot whose first `context.count` rows have lists, and the others only features."""
    snapshot = snapshot.without(lambda name: schema.meaning(name).lasts == "update")
    if not (added := snapshot.rows - context.count):
        return merge_lists(context, snapshot, {})
    if schema.CELL_CENTRES not in snapshot:
        return _insert(context, snapshot)
    recall = UpdateRecall(context, snapshot, added)
    return recall.measured(_insert(context, recall.tuned()))
