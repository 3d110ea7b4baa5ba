"""Write a patch: the entries that an update has for the lists of items that were there before.

An update in place of a rebuild: list and rank for the new rows, and patch the old lists.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lcmd_dask.kernels.sparse_rows import look_up_values
from lcmd_dask.lcmd.presets import get_preset
from lcmd_dask.lcmd.scores import CandidateScores, Neighbours, scoring_batches
from lcmd_dask.neighbours.approximate import IvfIndex, UpdateCalibrator
from lcmd_dask.ranges import floor_power_of_two, split_batches
from lcmd_dask.runtime.blocks import BuildContext
from lcmd_dask.store import ListTable, Snapshot, StoreArray, StoreTable, schema
from lcmd_dask.store.array import round_mantissa

# For each kind of list, in the order of `schema.PATCHES`: the runs that a task has written.
PatchRuns = list[list[list[int]]]
# The lists' rows, the rows that go into them, and their values.
PatchEntries = tuple[np.ndarray, np.ndarray, np.ndarray]

# Nearness is not mutual, so a new item may enter the lists of more items than its own holds.
_REACH = 2
_NEW_BLOCK, _FEWEST_TASKS = (32, 4096), 4


@dataclass(frozen=True)
class PatchWriter:
    """Each `block` of a stage has a shard of each of the `arrays`, and fills what it needs."""

    name: str
    block: int
    arrays: Mapping[schema.ListTableNames, StoreArray]

    @classmethod
    def create(cls, context: BuildContext, name: str, entries_a_row: int) -> "PatchWriter":
        height = 1 << (min(context.block_size, context.n_rows) * entries_a_row - 1).bit_length()
        shards = replace(
            context, n_rows=-(-context.n_rows // context.block_size) * height, block_size=height
        )
        arrays = {
            names: shards.create_array(f"{name}_{own.entries}", 3, "int32")
            for names, own in schema.PATCH_SPECS.items()
        }
        return cls(name, context.block_size, arrays)

    def write_entries(
        self, rows: range, found: Mapping[schema.ListTableNames, PatchEntries]
    ) -> PatchRuns:
        posted = []
        for names, out in self.arrays.items():
            lists, items, values = found[names]
            bits = round_mantissa(values, schema.table_spec(names.values).mantissa_bits).view(
                np.int32
            )
            entries = np.stack([lists, items, bits], 1, dtype=np.int32)[
                np.argsort(lists, kind="stable")
            ]
            if len(entries) > out.file_shape[0]:
                raise AssertionError(f"{out.path}: {rows} would write into the next shard")
            if len(entries):
                out.write(rows.start // self.block * out.file_shape[0], entries)
            runs = split_batches(entries[:, 0], out.chunks[0])
            posted.append([[int(run[0]), int(run[-1]), len(run)] for run in runs])
        return posted

    def append_to_snapshot(
        self, context: BuildContext, snapshot: Snapshot, posted: Sequence[PatchRuns]
    ) -> Snapshot:
        for (names, array), tasks in zip(
            self.arrays.items(), zip(*posted, strict=True), strict=True
        ):
            height, own = array.file_shape[0], schema.PATCH_SPECS[names]
            filled = [
                array.slice_rows(
                    range(number * height, number * height + sum(run[2] for run in runs))
                )
                for number, runs in enumerate(tasks)
                if runs
            ]
            if filled:
                runs = context.write_tables(
                    self.name, {own.runs: np.vstack(list(filter(None, tasks)))}
                )
                snapshot = snapshot.with_appended({own.entries: StoreTable.stack(*filled)}, runs)
        return snapshot


def _searched_again(
    snapshot: Snapshot, budget: int, own: np.ndarray
) -> dict[schema.ListTableNames, PatchEntries]:
    """What a new search finds for some rows, and their lists lack."""
    width, scorer = (
        snapshot.plan.width,
        get_preset(snapshot.settings).make_scorer(snapshot, budget // 2),
    )
    listed, distances = IvfIndex(snapshot, budget // 2).search_rows(own, width)
    ranked = [
        scorer.score(Neighbours(listed[b], distances[b], own_rows=own[b])).top_k(width)
        for b in scoring_batches(*listed.shape)
    ]
    found = {
        schema.NEIGHBOURS: (listed, distances),
        schema.RANKS: map(np.vstack, zip(*ranked, strict=True)),
    }
    entries = {}
    for names, (items, values) in found.items():
        held, _ = snapshot.lists(names).take(own)
        lacking = look_up_values(held, np.ones(held.shape, np.float32), items) == 0
        # A full list may have more entries waiting behind it, which must not come twice.
        lacking &= held[:, -1:] == own[:, None]
        entries[names] = own[lacking.nonzero()[0]], items[lacking], values[lacking]
    return entries


def _refill_block(
    snapshot: Snapshot, budget: int, out: PatchWriter, rows: range
) -> tuple[PatchRuns, int]:
    """Also returns the length of the shortest list."""
    own = np.arange(rows.start, rows.stop, dtype=np.int32)
    lengths = np.minimum(
        *((snapshot[n.rows].read(rows) != own[:, None]).sum(axis=1) for n in out.arrays)
    )
    live, posted = snapshot.is_live(own), [list[list[int]]() for _ in out.arrays]
    if (short := live & (lengths < snapshot.plan.n_neighbours)).any() and snapshot.has_features:
        posted, live = (
            out.write_entries(rows, _searched_again(snapshot, budget, own[short])),
            live & ~short,
        )
    return posted, int(lengths[live].min(initial=snapshot.top))


def refill_short_lists(context: BuildContext, snapshot: Snapshot) -> Snapshot:
    """After removals, search again for the lists that have run out of spare entries.

    Where the store cannot be searched, such lists lower its `top`.
    """
    out = PatchWriter.create(context, "refill", snapshot.plan.width)
    found = context.map_blocks("refill", _refill_block, snapshot, context.halo_bytes, out)
    posted, shortest = zip(*found, strict=True)
    return out.append_to_snapshot(context, snapshot, posted).with_changes(top=min(shortest))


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
