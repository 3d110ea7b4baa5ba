"""Compare offered vectors with the store's, by a hash of each row."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any, Self

import numpy as np

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.compute.reading import map_source_blocks
from lcmd_dask.compute.runner import Runner
from lcmd_dask.ingest.features import PendingItems
from lcmd_dask.ingest.vectors import ArrayReader, block_digest, combine_block_digests
from lcmd_dask.io.shards import ShardedSource
from lcmd_dask.io.sources import ArrayInput
from lcmd_dask.measures.fused import FusedMetric
from lcmd_dask.measures.measure import Measure, check_metric_domain
from lcmd_dask.spans import split_range
from lcmd_dask.store import Snapshot, StoreTable, schema
from lcmd_dask.updates.changes import InputChanges


@dataclass(frozen=True)
class ArrayChanges(InputChanges):
    reader: ArrayReader

    @property
    def identity(self) -> Any:
        return self.reader.identity

    def ingest(
        self, context: BuildContext, items: PendingItems, wanted: np.ndarray
    ) -> tuple[Self, PendingItems]:
        return self, self.reader.ingest(context, items, wanted)


def _row_hashes(rows: np.ndarray) -> np.ndarray:
    """Two rows that differ get the same hash with a chance of at most 2⁻³²."""
    factors = np.random.default_rng(0).integers(0, 2**64, rows.shape[1], np.uint64)
    return np.einsum("ij,j->i", rows.view(np.uint32), factors)


def _offered_hashes(
    measure: Measure, origin: str, rows: range, values: np.ndarray
) -> tuple[np.ndarray, bytes]:
    check_metric_domain(measure.metric, values, origin, rows.start)
    return _row_hashes(measure.to_features(values)), block_digest(values)


def _stored_hashes(
    fused: FusedMetric, measure: Measure, features: StoreTable, rows: range
) -> np.ndarray:
    return _row_hashes(fused.measure_features(measure, features.read(rows)))


def compare_array_input(
    runner: Runner, base: Snapshot, given: ArrayInput, old_rows: np.ndarray
) -> ArrayChanges:
    """Where the store keeps no features to compare, all items are fresh or none."""
    measure, block = given.measure, base.plan.block
    if not base.has_features:
        reader = ArrayReader(given).validate(runner, block)
        names = [each.name for each in base.measures if not each.of_images]
        same = (measure.name, reader.digest) in zip(names, base.record["digests"], strict=False)
        same = same and np.array_equal(old_rows, base.input_order())
        return ArrayChanges(np.full(len(old_rows), not same), reader)
    hash_block = partial(_offered_hashes, measure, given.source.origin)
    found = map_source_blocks(runner, "check", hash_block, given.source, block)
    hashes = np.concatenate([np.empty(0, np.uint64), *(own for own, _ in found)])
    fresh = old_rows < 0
    if given.item_rows is not None:
        fresh &= given.item_rows >= 0
        lacking = _row_hashes(np.full((1, measure.width), np.nan, np.float32))
        hashes = np.concatenate([hashes, lacking])[given.item_rows]
    if len(known := np.flatnonzero(old_rows >= 0)):
        blocks, within = np.divmod(old_rows[known], block)
        wanted, places = np.unique(blocks, return_inverse=True)
        hash_stored = partial(_stored_hashes, base.fused_metric, measure, base[schema.FEATURES])
        every = split_range(base.n_rows, block)
        stored = np.concatenate(runner.map("compare", hash_stored, [every[n] for n in wanted]))
        fresh[known] |= hashes[known] != stored[places * block + within]
    return ArrayChanges(
        fresh, ArrayReader(given, combine_block_digests(digest for _, digest in found))
    )


def compare_shards(
    tokens: list[str], runner: Runner, base: Snapshot, given: ArrayInput, old_rows: np.ndarray
) -> ArrayChanges:
    """The same, without reading the shards whose `tokens` the store has."""
    source, stored = given.source, set(base.record["shards"])
    assert isinstance(source, ShardedSource)
    changed = np.array([token not in stored for token in tokens])
    if changed.all():
        return compare_array_input(runner, base, given, old_rows)
    rows = np.flatnonzero(changed.repeat([shard.shape[0] for shard in source.shards]))
    shards, shape = tuple(compress(source.shards, changed)), (len(rows), source.shape[1])
    some = ShardedSource(
        f"the changed shards of {source.origin}", shape, shards, stamps=source.stamps
    )
    found = compare_array_input(runner, base, replace(given, source=some), old_rows[rows])
    fresh, item_rows = np.zeros(len(old_rows), bool), np.full(len(old_rows), -1, np.int32)
    fresh[rows], item_rows[rows] = found.fresh_mask, np.arange(len(rows))
    reader = replace(
        found.reader, array_input=replace(found.reader.array_input, item_rows=item_rows)
    )
    return ArrayChanges(fresh, reader)
