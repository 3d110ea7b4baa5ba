"""Fold the patches into the lists. A block that they leave as it is is shared, not copied."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile

import numpy as np

from lcmd_dask.pipeline.build import publish_snapshot
from lcmd_dask.ranges import split_range
from lcmd_dask.runtime.blocks import BuildContext
from lcmd_dask.runtime.executor import Runner
from lcmd_dask.store import ListTable, Snapshot, StoreArray, StoreTable, schema
from lcmd_dask.store.transaction import detect_concurrent_prune, open_draft
from lcmd_dask.tuning import TUNING

_LARGEST_SHARE = 0.2
_MOST_SMALL_PARTS = 8


def is_compaction_due(snapshot: Snapshot) -> bool:
    names = [own.entries for own in schema.PATCH_SPECS.values() if own.entries in snapshot]
    share = (
        max((len(snapshot[name]) for name in names), default=0)
        / snapshot.n_rows
        / snapshot.plan.width
    )
    return snapshot.n_patches > TUNING.max_patches or share > _LARGEST_SHARE


def _fold_block(
    snapshot: Snapshot, out: Mapping[schema.ListTableNames, ListTable], rows: range
) -> list[str]:
    """Returns the tables that it has written."""
    own, written = np.arange(rows.start, rows.stop), list[str]()
    for names, lists in out.items():
        items, values = (patch := snapshot.patch(names)).unpatched.read(rows)
        before, in_pieces = (
            items.copy(),
            len(snapshot.unpatched_table(names.rows).slice_rows(rows).parts) > 1,
        )
        patch.apply(own, items, values)
        if in_pieces or (items != before).any():
            lists.write(rows.start, items, values)
            written += names
    return written


def _folded(context: BuildContext, snapshot: Snapshot) -> dict[str, StoreTable]:
    # Nothing is rounded, so that the lists are exactly what readers saw before.
    width = snapshot.plan.width
    out = {
        names: ListTable(
            *(
                context.create_array(f"compact_{n}", width, schema.table_spec(n).dtype)
                for n in names
            )
        )
        for names in schema.PATCH_SPECS
    }
    written = context.map_blocks("compact", _fold_block, snapshot, out)
    blocks = list(zip(split_range(context.n_rows, context.block_size), written, strict=True))
    return {
        name: StoreTable.stack(
            *(
                (new if name in own else snapshot.unpatched_table(name)).slice_rows(rows)
                for rows, own in blocks
            )
        )
        for names, lists in out.items()
        for name, new in lists.as_tables(names).items()
    }


def _copy(task: tuple[StoreTable, StoreArray, int]) -> None:
    source, out, start = task
    out.write(start, source.read())


def _joined(context: BuildContext, snapshot: Snapshot) -> dict[str, StoreTable]:
    """Each update appends a part to most tables. Many small ones at the end become one."""
    tables, tasks = {}, []
    for name, table in snapshot.tables.items():
        small = len(
            list(takewhile(lambda part: len(part) < context.block_size, table.parts[:0:-1]))
        )
        if small > _MOST_SMALL_PARTS:
            tail = StoreTable(table.parts[-small:])
            out = context.draft.create_array(
                f"joined_{name}", tail.shape, tail.dtype, context.block_size
            )
            tasks += [
                (tail.slice_rows(rows), out, rows.start)
                for rows in split_range(len(tail), context.block_size)
            ]
            tables[name] = StoreTable.stack(*table.parts[:-small], out)
    if tasks:
        context.map("compact", _copy, tasks, "joined")
    return tables


def compact_snapshot(context: BuildContext, snapshot: Snapshot) -> Snapshot:
    context = replace(context, n_rows=snapshot.n_rows)
    pending = {name for own in schema.PATCH_SPECS.values() for name in own[:2]}
    snapshot = snapshot.with_changes(_folded(context, snapshot), patches=0).without_tables(
        pending.__contains__
    )
    return snapshot.with_changes(_joined(context, snapshot))


def compact_store(runner: Runner, base: Snapshot) -> int:
    """Publish the same index without patches, and return the number of its generation."""
    identity, plan = ["compact", base.record["tables"]], base.plan
    with (
        detect_concurrent_prune(base),
        open_draft(base.folder, identity, base.number, keep_unfinished=True) as draft,
    ):
        context = BuildContext(
            runner, draft, base.settings, base.n_rows, plan.block, plan.halo_bytes
        )
        return publish_snapshot(
            runner, draft, compact_snapshot(context, base).with_changes(compacted=draft.number)
        )
