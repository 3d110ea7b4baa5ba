"""Fold the patches into the lists. A block that they leave as it is is shared, not copied."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile

import numpy as np

from lcmd_dask.build import publish
from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.compute.runner import Runner
from lcmd_dask.spans import spans
from lcmd_dask.store import Array, Lists, Snapshot, Table, schema
from lcmd_dask.store.draft import building_on, drafting
from lcmd_dask.tuning import TUNING

_LARGEST_SHARE = 0.2
_MOST_SMALL_PARTS = 8


def is_due(snapshot: Snapshot) -> bool:
    names = [own.entries for own in schema.PATCHES.values() if own.entries in snapshot]
    share = (
        max((len(snapshot[name]) for name in names), default=0)
        / snapshot.rows
        / snapshot.plan.width
    )
    return snapshot.patches > TUNING.max_patches or share > _LARGEST_SHARE


def _fold_block(
    snapshot: Snapshot, out: Mapping[schema.ListNames, Lists], rows: range
) -> list[str]:
    """Returns the tables that it has written."""
    own, written = np.arange(rows.start, rows.stop), list[str]()
    for names, lists in out.items():
        items, values = (patch := snapshot.patch(names)).stored.read(rows)
        before, in_pieces = items.copy(), len(snapshot.stored(names.rows).cut(rows).parts) > 1
        patch.apply(own, items, values)
        if in_pieces or (items != before).any():
            lists.write(rows.start, items, values)
            written += names
    return written


def _folded(context: BuildContext, snapshot: Snapshot) -> dict[str, Table]:
    # Nothing is rounded, so that the lists are exactly what readers saw before.
    width = snapshot.plan.width
    out = {
        names: Lists(
            *(context.array(f"compact_{n}", width, schema.meaning(n).dtype) for n in names)
        )
        for names in schema.PATCHES
    }
    written = context.each_block("compact", _fold_block, snapshot, out)
    blocks = list(zip(spans(context.count, context.block), written, strict=True))
    return {
        name: Table.of(
            *((new if name in own else snapshot.stored(name)).cut(rows) for rows, own in blocks)
        )
        for names, lists in out.items()
        for name, new in lists.tables(names).items()
    }


def _copy(task: tuple[Table, Array, int]) -> None:
    source, out, start = task
    out.write(start, source.read())


def _joined(context: BuildContext, snapshot: Snapshot) -> dict[str, Table]:
    """Each update appends a part to most tables. Many small ones at the end become one."""
    tables, tasks = {}, []
    for name, table in snapshot.tables.items():
        small = len(list(takewhile(lambda part: len(part) < context.block, table.parts[:0:-1])))
        if small > _MOST_SMALL_PARTS:
            tail = Table(table.parts[-small:])
            out = context.draft.array(f"joined_{name}", tail.shape, tail.dtype, context.block)
            tasks += [(tail.cut(rows), out, rows.start) for rows in spans(len(tail), context.block)]
            tables[name] = Table.of(*table.parts[:-small], out)
    if tasks:
        context.map("compact", _copy, tasks, "joined")
    return tables


def compacted(context: BuildContext, snapshot: Snapshot) -> Snapshot:
    context = replace(context, count=snapshot.rows)
    pending = {name for own in schema.PATCHES.values() for name in own[:2]}
    snapshot = snapshot.replacing(_folded(context, snapshot), patches=0).without(
        pending.__contains__
    )
    return snapshot.replacing(_joined(context, snapshot))


def compact(runner: Runner, base: Snapshot) -> int:
    """Publish the same index without patches, and return the number of its generation."""
    identity, plan = ["compact", base.record["tables"]], base.plan
    with building_on(base), drafting(base.folder, identity, base.number, sparing=True) as draft:
        context = BuildContext(runner, draft, base.settings, base.rows, plan.block, plan.halo_bytes)
        return publish(runner, draft, compacted(context, base).replacing(compacted=draft.number))
