"""An update in place of a rebuild: list and rank for the new rows, and patch the old lists."""

from dataclasses import replace

import numpy as np

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.lcmd.presets import get_preset
from lcmd_dask.lcmd.scoring import CandidateScores, Neighbours, scoring_batches
from lcmd_dask.neighbours.cell_index import IvfIndex
from lcmd_dask.neighbours.recall import UpdateCalibrator
from lcmd_dask.spans import floor_power_of_two
from lcmd_dask.store import ListTable, Snapshot, schema
from lcmd_dask.updates.patching import PatchRuns, PatchWriter, refill_short_lists

# Nearness is not mutual, so a new item may enter the lists of more items than its own holds.
_REACH = 2
_NEW_BLOCK, _FEWEST_TASKS = (32, 4096), 4


def _own_rows(snapshot: Snapshot, new: ListTable, rows: range) -> np.ndarray:
    return np.asarray(rows, np.int32) + (snapshot.n_rows - len(new.rows))


def _search_block(
    snapshot: Snapshot, budget: int, reach: ListTable, out: ListTable, rows: range
) -> None:
    own = _own_rows(snapshot, out, rows)
    listed, distances = IvfIndex(snapshot, budget).search_rows(own, reach.width)
    reach.write(rows.start, listed, distances)
    out.write(rows.start, listed[:, : out.width], distances[:, : out.width])


def _rank_block(
    snapshot: Snapshot,
    budget: int,
    reach: ListTable,
    effective: ListTable,
    out: ListTable,
    patch: PatchWriter,
    rows: range,
) -> PatchRuns:
    """Each new item also goes into the lists of the old ones that it found or scored."""
    scorer = get_preset(snapshot.settings).make_scorer(snapshot, budget // 4)
    own = _own_rows(snapshot, out, rows)
    listed, distances = reach.read(rows)
    found = Neighbours(listed, distances, own_rows=own, by_graph_distance=effective.read(rows))
    pieces = [scorer.score(found.select(batch)) for batch in scoring_batches(*listed.shape)]
    scored = CandidateScores(*(np.vstack(each) for each in zip(*pieces, strict=True)))
    out.write(rows.start, *scored.top_k(out.width))
    old = snapshot.n_rows - len(out.rows)
    found_old, scored_old = listed < old, (scored.rows < old) & (scored.values > 0)
    entries = {
        schema.NEIGHBOURS: (listed[found_old], own[found_old.nonzero()[0]], distances[found_old]),
        schema.RANKS: (
            scored.rows[scored_old],
            own[scored_old.nonzero()[0]],
            scored.values[scored_old],
        ),
    }
    return patch.write_entries(rows, entries)


def _insert(context: BuildContext, snapshot: Snapshot) -> Snapshot:
    count = snapshot.n_rows - context.n_rows
    block = floor_power_of_two(count / _FEWEST_TASKS, *_NEW_BLOCK)
    new, width = replace(context, n_rows=count, block_size=block), snapshot.plan.width
    reach = new.create_lists("reach", min(_REACH * width, snapshot.n_items - 1))
    neighbours, ranks = (
        new.create_lists(schema.NEIGHBOURS, width),
        new.create_lists(schema.RANKS, width),
    )
    new.map_blocks("neighbours", _search_block, snapshot, new.halo_bytes, reach, neighbours)
    insert = get_preset(snapshot.settings).insert
    assert insert
    snapshot = snapshot.with_appended(neighbours.as_tables(schema.NEIGHBOURS))
    snapshot, effective = insert(new, snapshot, reach)
    # An item is scored against its neighbours and all that its walk visits.
    patch = PatchWriter.create(new, "new", reach.width + snapshot.lists(schema.WALKS).width)
    lists = reach, effective, ranks
    posted = new.map_blocks("scores", _rank_block, snapshot, new.halo_bytes, *lists, patch)
    return patch.append_to_snapshot(
        new, snapshot.with_appended(ranks.as_tables(schema.RANKS)), posted
    )


def update_lists(
    context: BuildContext, snapshot: Snapshot, removals: bool, quick: bool
) -> Snapshot:
    """For a snapshot whose first `context.count` rows have lists, and the others only features.

    The old lists get a patch. A `quick` update spares the pass over all items that measures recall.
    """
    snapshot = snapshot.without_tables(lambda name: schema.table_spec(name).valid_until == "update")
    snapshot, added = (
        snapshot.with_changes(patches=snapshot.n_patches + 1),
        snapshot.n_rows - context.n_rows,
    )
    recall = None
    if added and schema.CELL_CENTROIDS in snapshot:
        snapshot = (recall := UpdateCalibrator(context, snapshot, added, quick)).tune()
    if added:
        snapshot = _insert(context, snapshot)
    if removals:
        snapshot = refill_short_lists(context, snapshot)
    return recall.measure_recall(snapshot) if recall else snapshot
