"""Check an input before anything is written, then copy it into the store as float32.

Compare offered vectors with the store's, by a hash of each row.
"""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import compress
from typing import Any, Self

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.io.files import InputChangedError, ensure_unchanged
from lcmd_dask.io.ranked_lists import ListSource
from lcmd_dask.io.shards import ShardedSource
from lcmd_dask.io.sources import ArrayInput, Source
from lcmd_dask.limits import check_memory
from lcmd_dask.measures.fusion import FusedMetric
from lcmd_dask.measures.measure import (
    LIST_METRIC,
    MATRIX_METRICS,
    Measure,
    check_metric_domain,
    normalise_for_metric,
)
from lcmd_dask.neighbours.items import IngestedMeasure, PendingItems, take_item_rows
from lcmd_dask.pipeline.changes import (
    InputChanges,
    block_digest,
    combine_block_digests,
    values_digest,
)
from lcmd_dask.ranges import split_batches, split_range
from lcmd_dask.runtime.blocks import BuildContext, map_source_blocks
from lcmd_dask.runtime.executor import Runner
from lcmd_dask.store import Snapshot, StoreArray, StoreTable, schema

_ROWS_FOR_CENTRE = 128


@dataclass(frozen=True)
class _Glance:
    """What one block shows. Medians, so that an outlier moves nothing."""

    digest: bytes
    centre: np.ndarray | float
    size: float
    rows_far_from_themselves: int = 0


def _glance(metric: str, origin: str, rows: range, values: np.ndarray) -> _Glance:
    check_metric_domain(metric, values, origin, rows.start)
    digest = block_digest(values)
    step = -(-len(values) // _ROWS_FOR_CENTRE)
    sample = normalise_for_metric(metric, values[::step])
    if metric in MATRIX_METRICS:
        own = values[np.arange(len(rows)), rows]
        far = 2 * (values < own[:, None]).sum(axis=1) >= values.shape[1] - 1
        size = float(np.median(np.ptp(sample, axis=1)))
        return _Glance(digest, float(values.max()), size, int(far.sum()))
    centre = np.zeros(1) if metric == "chi2" else np.median(sample, axis=0)
    offsets = np.abs(sample - centre).max(axis=1)
    return _Glance(digest, centre, float(np.median(offsets[offsets > 0])) if offsets.any() else 0)


def _survey(runner: Runner, measure: Measure, source: Source, block: int) -> tuple[Measure, str]:
    """The measure with its centre and unit, and a digest of the input's values."""
    glance = partial(_glance, measure.metric, source.origin)
    glances: list[_Glance] = map_source_blocks(runner, "check", glance, source, block)
    # A power of two, so that dividing by it rounds nothing.
    unit = float(2.0 ** np.frexp(np.median([g.size for g in glances if g.size] or 1.0))[1])
    centres = np.array([g.centre for g in glances])
    if measure.metric == "similarity":
        measure = replace(measure, centre=float(np.max(centres)), unit=-unit)
    elif measure.metric == "precomputed":
        if 2 * sum(g.rows_far_from_themselves for g in glances) > source.shape[0]:
            raise LcmdError(
                f"{source.origin}: its diagonal is large, so it holds similarities and not "
                f"distances: use `metric={{{measure.name!r}: 'similarity'}}`"
            )
        measure = replace(measure, unit=unit)
    elif isinstance(source, ListSource):
        measure = replace(measure, centre=float(source.zero), unit=source.sign)
    elif measure.metric != "hamming":
        measure = replace(measure, centre=np.median(centres, axis=0).tolist(), unit=unit)
    return measure, combine_block_digests(g.digest for g in glances)


def _copy(
    measure: Measure, wanted: StoreArray | None, out: StoreArray, rows: range, values: np.ndarray
) -> str:
    if len(own := values if wanted is None else values[wanted.read(rows) > 0]):
        out.write(rows.start, measure.to_features(own))
    return block_digest(values).hex()


def _packed(
    only: np.ndarray, item_rows: np.ndarray | None, count: int, block: int
) -> tuple[np.ndarray, np.ndarray]:
    """Marks for some items' rows, and where each lies once every block has kept only those."""
    items = np.flatnonzero(only if item_rows is None else only & (item_rows >= 0))
    rows = items if item_rows is None else item_rows[items]
    marks, packed, kept = np.zeros(count, bool), np.full(len(only), -1, np.int32), np.sort(rows)
    marks[rows], firsts = True, rows - rows % block
    packed[items] = firsts + np.searchsorted(kept, rows) - np.searchsorted(kept, firsts)
    return marks, packed


@dataclass(frozen=True)
class ArrayReader:
    """The `Reader` of vectors, matrices and lists. `digest` is that of the checked values."""

    array_input: ArrayInput
    digest: str = ""

    def validate(self, runner: Runner, block: int) -> "ArrayReader":
        measure, digest = _survey(runner, self.array_input.measure, self.array_input.source, block)
        return ArrayReader(replace(self.array_input, measure=measure), digest)

    @property
    def identity(self) -> Any:
        given = self.array_input
        return [
            asdict(given.measure),
            self.digest,
            values_digest(given.item_rows),
            given.source.stride,
        ]

    def ingest(
        self, context: BuildContext, items: PendingItems, only: np.ndarray | None = None
    ) -> PendingItems:
        """If `only` marks some of the items, the others' rows are not written."""
        measure, source, name = (
            self.array_input.measure,
            self.array_input.source,
            f"input-{len(items.inputs)}",
        )
        context, item_rows, wanted = (
            replace(context, n_rows=source.shape[0]),
            self.array_input.item_rows,
            None,
        )
        if only is not None and not only.all():
            marks, item_rows = _packed(only, item_rows, context.n_rows, context.block_size)
            wanted = context.write_array(f"{name}_wanted", marks, "int32")
        # Lists hold row numbers, which float32 would round.
        dtype = "float64" if measure.metric == LIST_METRIC else "float32"
        out = (
            context.create_square_matrix(name)
            if measure.is_matrix
            else context.create_array(name, measure.width, dtype)
        )
        copy, journal = partial(_copy, measure, wanted, out), context.draft.open_journal(name)
        try:
            copied = map_source_blocks(
                context.runner, "read", copy, source, context.block_size, journal
            )
            if combine_block_digests(map(bytes.fromhex, copied)) != self.digest:
                raise InputChangedError.for_origin(source.origin)
        except InputChangedError:
            journal.clear()
            raise
        digests = [*items.snapshot.record["digests"], self.digest]
        items = replace(items, snapshot=items.snapshot.with_changes(digests=digests))
        return items.with_inputs(IngestedMeasure(measure, out, item_rows))

    def iter_query_blocks(self, snapshot: Snapshot, size: int) -> Iterator[dict[str, np.ndarray]]:
        measure, source, item_rows = (
            self.array_input.measure,
            self.array_input.source,
            self.array_input.item_rows,
        )
        with ensure_unchanged(source.stamps):
            blocks = source.blocks(range(count := source.shape[0]), size)
            if item_rows is None:
                yield from prepare_query_blocks(measure, source.origin, blocks)
                return
            check_memory(source.origin, count, 8 * measure.width, "give the inputs in one order")
            whole = [
                own[measure.name] for own in prepare_query_blocks(measure, source.origin, blocks)
            ]
        rows = np.vstack(whole)
        yield from (
            {measure.name: take_item_rows(rows, some)} for some in split_batches(item_rows, size)
        )


def prepare_query_blocks(
    measure: Measure, origin: str, blocks: Iterable[np.ndarray]
) -> Iterator[dict[str, np.ndarray]]:
    """Queries' rows as the store would hold them."""
    first = 0
    for values in blocks:
        check_metric_domain(measure.metric, values, origin, first)
        first += len(values)
        yield {measure.name: measure.to_features(values)}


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
