"""Read vectors, matrices and neighbour lists: the `InputReader` of every input except images.

An input is read twice, a block of rows at a time. The first pass checks the values and takes their
digest. In a build it also fits the measure's *centre* and *unit*, because the store holds
(value − centre) / unit in float32, and it settles the default metric. In an update it compares a
hash of each row with a hash of the stored row, to find the *fresh* items: those that are new or
have changed. The second pass copies the rows into the store, and fails if the digest shows that the
input has changed in between.

Two arrays have an entry for each item that is given. `old_rows` has its row in the store, and
`item_rows` its row in the input, with −1 for no row. If `item_rows` is None, item i is in row i.
"""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.io.files import InputChangedError, ensure_unchanged
from lcmd_dask.io.ranked_lists import ListSource
from lcmd_dask.io.shards import ShardedSource
from lcmd_dask.io.sources import ArrayInput, Source
from lcmd_dask.limits import check_memory
from lcmd_dask.measures.fusion import FusedMetric
from lcmd_dask.measures.lengths import (
    MIN_EMBEDDING_WIDTH,
    MIN_ROWS_TO_JUDGE,
    are_embeddings,
    keep_usual_normalisation,
    length_range,
)
from lcmd_dask.measures.measure import (
    LIST_METRIC,
    MATRIX_METRICS,
    Measure,
    allows_centring,
    allows_rescaling,
    normalise_for_metric,
)
from lcmd_dask.neighbours.items import IngestedMeasure, PendingItems, take_item_rows
from lcmd_dask.pipeline.ingest import (
    FeatureBlock,
    InputReader,
    OfferedItems,
    block_digest,
    combine_block_digests,
    values_digest,
)
from lcmd_dask.ranges import split_batches, split_range
from lcmd_dask.runtime.blocks import BuildContext, map_source_blocks
from lcmd_dask.runtime.executor import Runner
from lcmd_dask.store import Snapshot, StoreArray, StoreTable, schema

log = logging.getLogger(__name__)

# The centre and the spread of a block are estimated from at most this many of its rows.
_SAMPLE_ROWS_PER_BLOCK = 128
# The lengths of an input's vectors are judged on at most this many rows, and this many values.
_LENGTH_SAMPLE_ROWS = 512
_LENGTH_SAMPLE_VALUES = 1 << 21
# This many rows of an update are enough to show that they are on another scale.
_MAX_ROWS_TO_JUDGE = 32


@dataclass(frozen=True)
class VectorReader(InputReader):
    """The reader of an array input. `digest` identifies the values that the first pass saw."""

    array_input: ArrayInput
    digest: str = ""

    def validate(self, runner: Runner, block_size: int) -> "VectorReader":
        measure, source = self.array_input.measure, self.array_input.source
        summarise = partial(_summarise_block, measure, source.origin, source.shape[0])
        summaries = map_source_blocks(runner, "check", summarise, source, block_size)
        measure = _fit_metric_and_lengths(measure, source.origin, summaries)
        if measure.metric == "cosine":
            summaries = [summary.under_cosine or summary for summary in summaries]
        fitted = _fit_centre_and_unit(measure, source, summaries)
        digest = combine_block_digests(summary.digest for summary in summaries)
        return VectorReader(replace(self.array_input, measure=fitted), digest)

    def compare(
        self, runner: Runner, base: Snapshot, offered: OfferedItems
    ) -> tuple["VectorReader", np.ndarray]:
        if not base.has_features:
            return self._compare_digests(runner, base, offered.old_rows)
        stored_shards = set(base.record["shards"])
        is_changed_shard = [digest not in stored_shards for digest in offered.shard_digests]
        if all(is_changed_shard):  # Also if the input has no shards.
            return self._compare_rows(runner, base, offered.old_rows, offered.is_whole_collection)
        return self._compare_shards(runner, base, offered.old_rows, is_changed_shard)

    @property
    def identity(self) -> Any:
        return [
            asdict(self.array_input.measure),
            self.digest,
            values_digest(self.array_input.item_rows),
            self.array_input.source.stride,
        ]

    def ingest(
        self, context: BuildContext, items: PendingItems, fresh_mask: np.ndarray | None
    ) -> tuple["VectorReader", PendingItems]:
        measure, item_rows = self.array_input.measure, self.array_input.item_rows
        name = f"input-{len(items.inputs)}"
        context = replace(context, n_rows=self.array_input.source.shape[0])
        wanted = None
        if fresh_mask is not None and not fresh_mask.all():
            row_mask, item_rows = _pack_fresh_rows(
                fresh_mask, item_rows, context.n_rows, context.block_size
            )
            wanted = context.write_array(f"{name}_wanted", row_mask, "int32")
        array = self._copy_into_draft(context, name, wanted)
        digests = [*items.snapshot.record["digests"], self.digest]
        items = replace(items, snapshot=items.snapshot.with_changes(digests=digests))
        return self, items.with_inputs(IngestedMeasure(measure, array, item_rows))

    def iter_query_blocks(self, snapshot: Snapshot, size: int) -> Iterator[FeatureBlock]:
        measure, source = self.array_input.measure, self.array_input.source
        item_rows = self.array_input.item_rows
        n_rows = source.shape[0]
        with ensure_unchanged(source.stamps):
            blocks = to_feature_blocks(measure, source.origin, source.blocks(range(n_rows), size))
            if item_rows is None:
                yield from blocks
                return
            # The rows are in another order than the queries, so all of them must be in memory.
            check_memory(source.origin, n_rows, 8 * measure.width, "give the inputs in one order")
            features = np.vstack([block[measure.name] for block in blocks])
        for batch in split_batches(item_rows, size):
            yield {measure.name: take_item_rows(features, batch)}

    def _copy_into_draft(
        self, context: BuildContext, name: str, wanted: StoreArray | None
    ) -> StoreArray:
        """Copy the input's rows, or only those that `wanted` marks, into a new array `name`."""
        measure, source = self.array_input.measure, self.array_input.source
        if measure.is_matrix:
            out = context.create_square_matrix(name)
        else:
            # Neighbour lists need float64, because float32 would round large row numbers.
            dtype = "float64" if measure.metric == LIST_METRIC else "float32"
            out = context.create_array(name, measure.width, dtype)
        copy = partial(_copy_block, measure, wanted, out)
        journal = context.draft.open_journal(name)
        try:
            digests = map_source_blocks(
                context.runner, "read", copy, source, context.block_size, journal
            )
            if combine_block_digests(map(bytes.fromhex, digests)) != self.digest:
                raise InputChangedError.for_origin(source.origin)
        except InputChangedError:
            # A rerun must not keep the blocks that were copied from the changed input.
            journal.clear()
            raise
        return out

    def _compare_digests(
        self, runner: Runner, base: Snapshot, old_rows: np.ndarray
    ) -> tuple["VectorReader", np.ndarray]:
        """Compare the input as a whole, for a store that keeps no features to compare rows with.

        All items are fresh, unless both the values and the order of the ids are unchanged.
        """
        reader = self.validate(runner, base.plan.block)
        names = [measure.name for measure in base.measures if not measure.of_images]
        stored_digests = zip(names, base.record["digests"], strict=False)
        has_same_values = (self.array_input.measure.name, reader.digest) in stored_digests
        is_unchanged = has_same_values and np.array_equal(old_rows, base.input_order())
        return reader, np.full(len(old_rows), not is_unchanged)

    def _compare_rows(
        self, runner: Runner, base: Snapshot, old_rows: np.ndarray, is_whole: bool = False
    ) -> tuple["VectorReader", np.ndarray]:
        """Find the fresh items, by hashing their rows in the input and in the store.

        `is_whole` says that the input is the whole collection.
        """
        measure, source = self.array_input.measure, self.array_input.source
        item_rows = self.array_input.item_rows
        hash_block = partial(_hash_input_block, measure, source.origin)
        results = map_source_blocks(runner, "check", hash_block, source, base.plan.block)
        hashes = np.concatenate([np.empty(0, np.uint64), *(part for part, _, _ in results)])
        is_suspect = np.concatenate([np.empty(0, bool), *(part for _, part, _ in results)])
        digest = combine_block_digests(part for _, _, part in results)
        fresh_mask = old_rows < 0
        if item_rows is not None:
            fresh_mask &= item_rows >= 0
            # A missing measure is stored as NaN. Append the hash of NaN, which index −1 selects.
            missing_hash = _hash_rows(np.full((1, measure.width), np.nan, np.float32))
            hashes = np.concatenate([hashes, missing_hash])[item_rows]
        known = np.flatnonzero(old_rows >= 0)
        if len(known):
            stored_hashes = _hash_stored_rows(runner, base, measure, old_rows[known])
            fresh_mask[known] |= hashes[known] != stored_hashes
        # Vectors that replace all the stored ones may be on any scale.
        if not (is_whole and fresh_mask.all()):
            rows = np.flatnonzero(fresh_mask) if item_rows is None else item_rows[fresh_mask]
            self._check_fresh_scale(np.sort(rows[rows >= 0]), is_suspect, base)
        return VectorReader(self.array_input, digest), fresh_mask

    def _check_fresh_scale(self, rows: np.ndarray, is_suspect: np.ndarray, base: Snapshot) -> None:
        """Refuse the input's fresh `rows` if most are on another scale than the stored vectors.

        Rows are read again only if `is_suspect` marks most of them.
        """
        source, size = self.array_input.source, base.plan.block
        suspects = rows[is_suspect[rows]]
        if 2 * len(suspects) <= len(rows):
            return
        suspects = suspects[:_MAX_ROWS_TO_JUDGE]
        parts = []
        for start in np.unique(suspects - suspects % size).tolist():
            stop = min(start + size, source.shape[0])
            in_block = suspects[(start <= suspects) & (suspects < stop)]
            parts.append(source.read(range(start, stop))[in_block - start])
        # A few rows that are under 1% of the store may be outliers.
        min_rows = min(max(base.n_items // 100, MIN_ROWS_TO_JUDGE), _MAX_ROWS_TO_JUDGE)
        self.array_input.measure.check_scale(np.vstack(parts), source.origin, min_rows)

    def _compare_shards(
        self, runner: Runner, base: Snapshot, old_rows: np.ndarray, is_changed: Sequence[bool]
    ) -> tuple["VectorReader", np.ndarray]:
        """Compare the rows of the changed files of a sharded input. The others are never read."""
        source = self.array_input.source
        assert isinstance(source, ShardedSource)
        rows = np.flatnonzero(np.repeat(is_changed, [shard.shape[0] for shard in source.shards]))
        changed_source = ShardedSource(
            f"the changed shards of {source.origin}",
            (len(rows), source.shape[1]),
            tuple(compress(source.shards, is_changed)),
            stamps=source.stamps,
        )
        changed_input = replace(self.array_input, source=changed_source)
        reader, is_fresh = VectorReader(changed_input)._compare_rows(runner, base, old_rows[rows])
        fresh_mask = np.zeros(len(old_rows), bool)
        fresh_mask[rows] = is_fresh
        item_rows = np.full(len(old_rows), -1, np.int32)
        item_rows[rows] = np.arange(len(rows))
        return VectorReader(replace(changed_input, item_rows=item_rows), reader.digest), fresh_mask


def to_feature_blocks(
    measure: Measure, origin: str, blocks: Iterable[np.ndarray]
) -> Iterator[FeatureBlock]:
    """Check consecutive blocks of query rows, and yield them as the store would hold them."""
    first_row = 0
    for values in blocks:
        measure.check_domain(values, origin, first_row)
        measure.check_scale(values, origin)
        first_row += len(values)
        yield {measure.name: measure.to_features(values)}


@dataclass(frozen=True)
class _BlockSummary:
    """What the first pass of a build learns from one block of rows.

    For vectors, `centre` and `spread` are medians, so that an outlier does not move them. For a
    matrix, `centre` is the largest entry, `spread` is the median range of a row, and
    `n_large_diagonals` counts the rows whose diagonal entry exceeds at least half of the others.
    `length_sample` has the block's share of the rows whose lengths are judged. If the metric is
    undecided, `under_cosine` is the summary that applies if the cosine is chosen.
    """

    digest: bytes
    centre: np.ndarray | float
    spread: float
    n_large_diagonals: int = 0
    length_sample: np.ndarray | None = None
    under_cosine: "_BlockSummary | None" = None


def _summarise_block(
    measure: Measure, origin: str, n_rows: int, rows: range, values: np.ndarray
) -> _BlockSummary:
    """Check that the metric is defined on a block of an input's `n_rows`, and summarise it."""
    measure.check_domain(values, origin, rows.start)
    summary = _summarise_values(measure, rows, values, block_digest(values))
    if measure.metric != "euclidean" or measure.width < MIN_EMBEDDING_WIDTH:
        return summary
    size = min(_LENGTH_SAMPLE_ROWS, _LENGTH_SAMPLE_VALUES // measure.width)
    # The sampled rows are evenly spaced over the whole input.
    is_sampled = np.arange(rows.start, rows.stop) * size % n_rows < size
    summary = replace(summary, length_sample=values[is_sampled].astype(np.float64))
    if not measure.is_undecided:
        return summary
    cosine = replace(measure, metric="cosine")
    return replace(summary, under_cosine=_summarise_values(cosine, rows, values, summary.digest))


def _summarise_values(
    measure: Measure, rows: range, values: np.ndarray, digest: bytes
) -> _BlockSummary:
    metric = measure.metric
    step = math.ceil(len(values) / _SAMPLE_ROWS_PER_BLOCK)
    sample = normalise_for_metric(metric, measure.adapt_rows(values[::step]))
    if metric in MATRIX_METRICS:
        diagonal = values[np.arange(len(rows)), rows]
        is_large = 2 * (values < diagonal[:, None]).sum(axis=1) >= values.shape[1] - 1
        spread = float(np.median(np.ptp(sample, axis=1)))
        return _BlockSummary(digest, float(values.max()), spread, int(is_large.sum()))
    centre = np.median(sample, axis=0) if allows_centring(metric) else np.zeros(1)
    offsets = np.abs(sample - centre).max(axis=1)
    spread = float(np.median(offsets[offsets > 0])) if offsets.any() else 0
    return _BlockSummary(digest, centre, spread)


def _fit_metric_and_lengths(
    measure: Measure, origin: str, summaries: Sequence[_BlockSummary]
) -> Measure:
    """Settle an undecided metric, and record the lengths of the rows if the metric needs them."""
    parts = [summary.length_sample for summary in summaries if summary.length_sample is not None]
    sample = np.vstack(parts) if parts else np.empty((0, measure.width))
    if measure.is_undecided:
        if are_embeddings(sample):
            log.info(f"{origin}: chose `metric='cosine'`, as these look like embeddings")
            return replace(measure, metric="cosine", lengths=[])
        log.info(f"{origin}: chose `metric='euclidean'`")
    if measure.is_default:
        # If only some rows are normalised, the minority are adapted to the others.
        sample = keep_usual_normalisation(sample)
    return replace(measure, lengths=length_range(sample))


def _fit_centre_and_unit(
    measure: Measure, source: Source, summaries: Sequence[_BlockSummary]
) -> Measure:
    """Return the measure with the centre and the unit that suit the summarised blocks."""
    spreads = [summary.spread for summary in summaries if summary.spread]
    _, exponent = np.frexp(np.median(spreads or 1.0))
    # The unit is a power of two, so that dividing by it is exact.
    unit = float(2.0**exponent)
    centres = np.array([summary.centre for summary in summaries])
    if measure.metric == "similarity":
        # A negative unit turns similarities into distances.
        return replace(measure, centre=float(np.max(centres)), unit=-unit)
    if measure.metric == "precomputed":
        if 2 * sum(summary.n_large_diagonals for summary in summaries) > source.shape[0]:
            raise LcmdError(
                f"{source.origin}: its diagonal is large, so it holds similarities and not "
                f"distances: use `metric={{{measure.name!r}: 'similarity'}}`"
            )
        return replace(measure, unit=unit)
    if isinstance(source, ListSource):
        return replace(measure, centre=float(source.zero), unit=source.sign)
    if allows_rescaling(measure.metric):
        return replace(measure, centre=np.median(centres, axis=0).tolist(), unit=unit)
    return measure


def _copy_block(
    measure: Measure, wanted: StoreArray | None, out: StoreArray, rows: range, values: np.ndarray
) -> str:
    """Write a block's wanted rows at the start of that block of `out`. Return its digest."""
    selected = values if wanted is None else values[wanted.read(rows) > 0]
    if len(selected):
        out.write(rows.start, measure.to_features(selected))
    return block_digest(values).hex()


def _pack_fresh_rows(
    fresh_mask: np.ndarray, item_rows: np.ndarray | None, n_rows: int, block_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Work out where `_copy_block` puts the rows of the fresh items.

    Return a mask of the input's rows to copy, and each item's row in the copy, or −1.
    """
    if item_rows is None:
        items = rows = np.flatnonzero(fresh_mask)
    else:
        items = np.flatnonzero(fresh_mask & (item_rows >= 0))
        rows = item_rows[items]
    row_mask = np.zeros(n_rows, bool)
    row_mask[rows] = True
    ascending = np.sort(rows)
    block_starts = rows - rows % block_size
    offsets = np.searchsorted(ascending, rows) - np.searchsorted(ascending, block_starts)
    packed_rows = np.full(len(fresh_mask), -1, np.int32)
    packed_rows[items] = block_starts + offsets
    return row_mask, packed_rows


def _hash_rows(features: np.ndarray) -> np.ndarray:
    """Hash each float32 row to 64 bits. Different rows collide with a chance of at most 2⁻³²."""
    factors = np.random.default_rng(0).integers(0, 2**64, features.shape[1], np.uint64)
    return np.einsum("ij,j->i", features.view(np.uint32), factors)


def _hash_input_block(
    measure: Measure, origin: str, rows: range, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray, bytes]:
    """Check a block, and return its rows' hashes as stored, its suspect rows, and its digest."""
    measure.check_domain(values, origin, rows.start)
    hashes = _hash_rows(measure.to_features(values))
    return hashes, measure.suspect_rows(values), block_digest(values)


def _hash_stored_block(
    metric: FusedMetric, measure: Measure, features: StoreTable, rows: range
) -> np.ndarray:
    return _hash_rows(metric.measure_features(measure, features.read(rows)))


def _hash_stored_rows(
    runner: Runner, base: Snapshot, measure: Measure, rows: np.ndarray
) -> np.ndarray:
    """Hash one measure's stored features at `rows`. Only the blocks that hold `rows` are read."""
    block_size = base.plan.block
    block_numbers, offsets = np.divmod(rows, block_size)
    needed, positions = np.unique(block_numbers, return_inverse=True)
    blocks = split_range(base.n_rows, block_size)
    hash_block = partial(_hash_stored_block, base.fused_metric, measure, base[schema.FEATURES])
    hashes = np.concatenate(runner.map("compare", hash_block, [blocks[n] for n in needed]))
    return hashes[positions * block_size + offsets]
