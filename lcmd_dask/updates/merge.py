"""Bring the old items' lists up to date. A block that nothing touches is shared, not copied."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.kernels.lists import drop_from_lists, insert_into_lists
from lcmd_dask.lcmd.presets import preset_of
from lcmd_dask.lcmd.scoring import batches
from lcmd_dask.neighbours.cell_index import CellIndex
from lcmd_dask.spans import power_of_two, spans
from lcmd_dask.store import Array, Draft, Snapshot, Table, schema
from lcmd_dask.store.schema import ListNames

# Larger than a build's, since making files is most of the cost of a merge.
_CHUNK_BYTES = 1 << 20
# For each kind of list, the sign under which its values rise, and the value that pads it.
_KINDS = {schema.NEIGHBOURS: (1.0, schema.NO_NEIGHBOUR), schema.RANKS: (-1.0, 0.0)}


@dataclass
class _Block:
    items: np.ndarray
    values: np.ndarray
    lengths: np.ndarray
    changed: bool


def _merged(
    snapshot: Snapshot, live: np.ndarray, kind: ListNames, rows: range, edges: Table | None
) -> _Block:
    sign, filler = _KINDS[kind]
    items, values = snapshot.lists(kind).read(rows)
    lengths, changes = drop_from_lists(rows.start, items, values, live, filler)
    if edges:
        targets, sources, bits = np.ascontiguousarray(edges.read().T)
        changes += insert_into_lists(
            items, values, lengths, targets - rows.start, sources, bits.view(np.float32), sign
        )
    return _Block(items, values, lengths, changes > 0)


def _refill(
    snapshot: Snapshot,
    budget: int,
    rows: range,
    short: np.ndarray,
    blocks: Mapping[ListNames, _Block],
) -> None:
    """Search again for the rows whose lists have run out of spare entries."""
    own, width = rows.start + short, snapshot.plan.width
    listed, distances = CellIndex(snapshot, budget // 2).of_rows(own, width)
    scorer = preset_of(snapshot.settings).scorer(snapshot, budget // 2)
    for batch in batches(len(own), width):
        found = listed[batch], distances[batch]
        lists = {
            schema.NEIGHBOURS: found,
            schema.RANKS: scorer.scores(*found, own[batch]).best(width),
        }
        for kind, block in blocks.items():
            block.items[short[batch]], block.values[short[batch]] = lists[kind]
            block.lengths[short[batch]], block.changed = width, True


def _part(draft: Draft, snapshot: Snapshot, name: str, rows: range) -> Array:
    like = snapshot[name].parts[0]
    path, shape = f"{draft.path}/{name}-{rows.start}", (len(rows), *like.shape[1:])
    height = power_of_two(_CHUNK_BYTES / like.row_bytes, 1, len(rows))
    return Array(draft.folder, path, shape, like.dtype, (height, shape[1]))


def _merge_block(
    draft: Draft, snapshot: Snapshot, budget: int, task: tuple[range, dict[ListNames, Table | None]]
) -> tuple[list[str], int]:
    """Returns the tables that changed, and the length of the shortest list."""
    (rows, edges), live = task, snapshot.live()
    blocks = {kind: _merged(snapshot, live, kind, rows, edges.get(kind)) for kind in _KINDS}
    own = live[rows.start : rows.stop]

    def lengths() -> np.ndarray:
        return np.minimum(*(block.lengths for block in blocks.values()))

    short = np.flatnonzero(own & (lengths() < snapshot.plan.n_neighbours))
    if len(short) and snapshot.searchable:
        _refill(snapshot, budget, rows, short, blocks)
    changed = []
    for kind, block in blocks.items():
        for name, values in (
            zip(kind, (block.items, block.values), strict=True) if block.changed else ()
        ):
            (part := _part(draft, snapshot, name, rows)).create()
            part.write(0, values)
            changed.append(name)
    return changed, int(lengths()[own].min(initial=snapshot.top))


def merge_lists(
    context: BuildContext, snapshot: Snapshot, edges: Mapping[ListNames, list[Table | None]]
) -> Snapshot:
    """Drop the removed items from the first `context.count` lists, and take the new ones in.

    Where the store cannot be searched, lists that run short lower its `top`.
    """
    blocks = spans(context.count, context.block)
    tasks = [
        (rows, {kind: each[number] for kind, each in edges.items()})
        for number, rows in enumerate(blocks)
    ]
    results = context.map(
        "merge", partial(_merge_block, context.draft, snapshot, context.halo_bytes), tasks
    )
    tables = {}
    for name in (*schema.NEIGHBOURS, *schema.RANKS):
        table = snapshot[name]
        old = [
            _part(context.draft, snapshot, name, rows) if name in changed else table.cut(rows)
            for rows, (changed, _) in zip(blocks, results, strict=True)
        ]
        tables[name] = Table.of(*old, *filter(len, [table.cut(range(context.count, len(table)))]))
    return snapshot.replacing(tables, top=min(shortest for _, shortest in results))
