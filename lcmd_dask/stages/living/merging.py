"""Bring the old items' lists up to date. A block that nothing touches is shared, not copied."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from lcmd_dask.kernels.lists import drop_from_lists, insert_into_lists
from lcmd_dask.spans import power_of_two, spans
from lcmd_dask.stages.living.finder import Finder
from lcmd_dask.stages.living.offers import Offers
from lcmd_dask.stages.living.scorer import batches, scorer_for
from lcmd_dask.stages.work import Lists, Work
from lcmd_dask.store.arrays import Array, Table
from lcmd_dask.store.contents import LIST_VALUES, NO_NEIGHBOUR, Contents
from lcmd_dask.store.draft import Draft

# Larger than a build's, since making files is most of the cost of a merge.
_CHUNK_BYTES = 1 << 20
# For each kind of list, the sign under which its values rise, and the value that pads it.
_KINDS = {"neighbour": (1.0, NO_NEIGHBOUR), "rank": (-1.0, 0.0)}


@dataclass
class _Block:
    items: np.ndarray
    values: np.ndarray
    lengths: np.ndarray
    changed: bool


def _merged(
    contents: Contents, live: np.ndarray, kind: str, rows: range, offers: Table | None
) -> _Block:
    sign, filler = _KINDS[kind]
    items, values = Lists.named(contents, kind).read(rows)
    lengths, changes = drop_from_lists(rows.start, items, values, live, filler)
    if offers:
        targets, makers, bits = np.ascontiguousarray(offers.read().T)
        changes += insert_into_lists(
            items, values, lengths, targets - rows.start, makers, bits.view(np.float32), sign
        )
    return _Block(items, values, lengths, changes > 0)


def _refill(
    contents: Contents, budget: int, rows: range, short: np.ndarray, blocks: Mapping[str, _Block]
) -> None:
    """Search again for the rows whose lists have run out of spare entries."""
    finder = Finder(contents, budget // 2)
    scorer, width = scorer_for(contents, finder.live, budget // 2), blocks["rank"].items.shape[1]
    own = rows.start + short
    listed, distances = finder.nearest_of_rows(own, width)
    for batch in batches(len(own), width):
        found = listed[batch], distances[batch]
        lists = {"neighbour": found, "rank": scorer.scores(*found, own[batch]).best(width)}
        for kind, block in blocks.items():
            block.items[short[batch]], block.values[short[batch]] = lists[kind]
            block.lengths[short[batch]], block.changed = width, True


def _part(draft: Draft, contents: Contents, name: str, rows: range) -> Array:
    like = contents[name].parts[0]
    path, shape = f"{draft.path}/{name}-{rows.start}", (len(rows), *like.shape[1:])
    height = power_of_two(_CHUNK_BYTES / like.row_bytes, 1, len(rows))
    return Array(draft.folder, path, shape, like.dtype, (height, shape[1]))


def _names(kind: str) -> tuple[str, str]:
    return f"{kind}_rows", f"{kind}_{LIST_VALUES[kind]}"


def _merge_block(
    draft: Draft, contents: Contents, budget: int, task: tuple[range, dict[str, Table | None]]
) -> tuple[list[str], int]:
    """Returns the kinds of list that changed, and the length of the shortest list."""
    (rows, offers), live = task, contents.live()
    blocks = {kind: _merged(contents, live, kind, rows, offers.get(kind)) for kind in _KINDS}
    own = live[rows.start : rows.stop]

    def lengths() -> np.ndarray:
        return np.minimum(*(block.lengths for block in blocks.values()))

    short = np.flatnonzero(own & (lengths() < contents.record["plan"]["checked"]))
    if len(short) and contents.searchable:
        _refill(contents, budget, rows, short, blocks)
    changed = [kind for kind, block in blocks.items() if block.changed]
    for kind in changed:
        for name, values in zip(
            _names(kind), (blocks[kind].items, blocks[kind].values), strict=True
        ):
            part = _part(draft, contents, name, rows)
            part.create()
            part.write(0, values)
    return changed, int(lengths()[own].min(initial=contents.top))


def merge_lists(work: Work, contents: Contents, offers: Mapping[str, Offers]) -> Contents:
    """Drop the removed items from the first `work.count` lists, and take the offers in.

    Where the store cannot be searched, lists that run short lower its `top`.
    """
    blocks = spans(work.count, work.block)
    tasks = [
        (rows, {kind: each.for_block(number) for kind, each in offers.items()})
        for number, rows in enumerate(blocks)
    ]
    results = work.map("merge", partial(_merge_block, work.draft, contents, work.halo_bytes), tasks)
    tables = {}
    for kind in _KINDS:
        for name in _names(kind):
            parts = [
                _part(work.draft, contents, name, rows)
                if kind in changed
                else contents[name].cut(rows)
                for rows, (changed, _) in zip(blocks, results, strict=True)
            ]
            new_rows = [contents[name].cut(range(work.count, contents.rows))]
            tables[name] = Table.of(*parts, *filter(len, new_rows))
    return contents.replacing(tables, top=min(shortest for _, shortest in results))
