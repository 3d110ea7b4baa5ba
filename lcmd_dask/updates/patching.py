"""Write a patch: the entries that an update has for the lists of items that were there before."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.kernels.lists import look_up_values
from lcmd_dask.lcmd.presets import get_preset
from lcmd_dask.lcmd.scoring import Neighbours, scoring_batches
from lcmd_dask.neighbours.cell_index import IvfIndex
from lcmd_dask.spans import split_batches
from lcmd_dask.store import Snapshot, StoreArray, StoreTable, codecs, schema

# For each kind of list, in the order of `schema.PATCHES`: the runs that a task has written.
PatchRuns = list[list[list[int]]]
# The lists' rows, the rows that go into them, and their values.
PatchEntries = tuple[np.ndarray, np.ndarray, np.ndarray]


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
            bits = codecs.round_mantissa(
                values, schema.table_spec(names.values).mantissa_bits
            ).view(np.int32)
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
