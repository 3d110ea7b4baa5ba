"""An update in place of a rebuild: list and rank for the new rows, and patch the old lists."""

from dataclasses import replace

import numpy as np

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.lcmd.presets import preset_of
from lcmd_dask.lcmd.scoring import Found, Scores, batches
from lcmd_dask.neighbours.cell_index import CellIndex
from lcmd_dask.neighbours.recall import UpdateRecall
from lcmd_dask.spans import power_of_two
from lcmd_dask.store import Lists, Snapshot, schema
from lcmd_dask.updates.patching import PatchWriter, Posted, refill

# Nearness is not mutual, so a new item may enter the lists of more items than its own holds.
_REACH = 2
_NEW_BLOCK, _FEWEST_TASKS = (32, 4096), 4


def _own_rows(snapshot: Snapshot, new: Lists, rows: range) -> np.ndarray:
    return np.asarray(rows, np.int32) + (snapshot.rows - len(new.rows))


def _search_block(snapshot: Snapshot, budget: int, reach: Lists, out: Lists, rows: range) -> None:
    own = _own_rows(snapshot, out, rows)
    listed, distances = CellIndex(snapshot, budget).of_rows(own, reach.width)
    reach.write(rows.start, listed, distances)
    out.write(rows.start, listed[:, : out.width], distances[:, : out.width])


def _rank_block(
    snapshot: Snapshot,
    budget: int,
    reach: Lists,
    effective: Lists,
    out: Lists,
    patch: PatchWriter,
    rows: range,
) -> Posted:
    """Each new item also goes into the lists of the old ones that it found or scored."""
    scorer = preset_of(snapshot.settings).scorer(snapshot, budget // 4)
    own = _own_rows(snapshot, out, rows)
    listed, distances = reach.read(rows)
    found = Found(listed, distances, own_rows=own, effective=effective.read(rows))
    pieces = [scorer.scores(found.only(batch)) for batch in batches(*listed.shape)]
    scored = Scores(*(np.vstack(each) for each in zip(*pieces, strict=True)))
    out.write(rows.start, *scored.best(out.width))
    old = snapshot.rows - len(out.rows)
    found_old, scored_old = listed < old, (scored.rows < old) & (scored.values > 0)
    entries = {
        schema.NEIGHBOURS: (listed[found_old], own[found_old.nonzero()[0]], distances[found_old]),
        schema.RANKS: (
            scored.rows[scored_old],
            own[scored_old.nonzero()[0]],
            scored.values[scored_old],
        ),
    }
    return patch.post(rows, entries)


def _insert(context: BuildContext, snapshot: Snapshot) -> Snapshot:
    count = snapshot.rows - context.count
    block = power_of_two(count / _FEWEST_TASKS, *_NEW_BLOCK)
    new, width = replace(context, count=count, block=block), snapshot.plan.width
    reach = new.lists("reach", min(_REACH * width, snapshot.items - 1))
    neighbours, ranks = new.lists(schema.NEIGHBOURS, width), new.lists(schema.RANKS, width)
    new.each_block("neighbours", _search_block, snapshot, new.halo_bytes, reach, neighbours)
    insert = preset_of(snapshot.settings).insert
    assert insert
    snapshot = snapshot.appending(neighbours.tables(schema.NEIGHBOURS))
    snapshot, effective = insert(new, snapshot, reach)
    # An item is scored against its neighbours and all that its walk visits.
    patch = PatchWriter.of(new, "new", reach.width + snapshot.lists(schema.WALKS).width)
    lists = reach, effective, ranks
    posted = new.each_block("scores", _rank_block, snapshot, new.halo_bytes, *lists, patch)
    return patch.added_to(new, snapshot.appending(ranks.tables(schema.RANKS)), posted)


def update_lists(
    context: BuildContext, snapshot: Snapshot, removals: bool, quick: bool
) -> Snapshot:
    """For a snapshot whose first `context.count` rows have lists, and the others only features.

    The old lists get a patch. A `quick` update spares the pass over all items that measures recall.
    """
    snapshot = snapshot.without(lambda name: schema.meaning(name).lasts == "update")
    snapshot, added = (
        snapshot.replacing(patches=snapshot.patches + 1),
        snapshot.rows - context.count,
    )
    recall = None
    if added and schema.CELL_CENTRES in snapshot:
        snapshot = (recall := UpdateRecall(context, snapshot, added, quick)).tuned()
    if added:
        snapshot = _insert(context, snapshot)
    if removals:
        snapshot = refill(context, snapshot)
    return recall.measured(snapshot) if recall else snapshot
