"""Check an input before anything is written, then copy it into the store as float32."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.compute.reading import map_source_blocks
from lcmd_dask.compute.runner import Runner
from lcmd_dask.errors import LcmdError
from lcmd_dask.ingest.features import IngestedMeasure, PendingItems, take_item_rows
from lcmd_dask.io.files import InputChangedError, ensure_unchanged
from lcmd_dask.io.ranked_lists import ListSource
from lcmd_dask.io.sources import ArrayInput, Source
from lcmd_dask.limits import check_memory
from lcmd_dask.measures.measure import (
    LIST_METRIC,
    MATRIX_METRICS,
    Measure,
    check_metric_domain,
    normalise_for_metric,
)
from lcmd_dask.spans import split_batches
from lcmd_dask.store import Snapshot, StoreArray

_ROWS_FOR_CENTRE = 128


@dataclass(frozen=True)
class _Glance:
    """What one block shows. Medians, so that an outlier moves nothing."""

    digest: bytes
    centre: np.ndarray | float
    size: float
    rows_far_from_themselves: int = 0


def block_digest(values: np.ndarray) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(values).data).digest()


def combine_block_digests(blocks: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(blocks)).hexdigest()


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
                f"distances: use --metric {measure.name}=similarity"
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


def values_digest(values: np.ndarray | None) -> str:
    if values is None or not values.dtype.hasobject:
        return "" if values is None else block_digest(values).hex()
    return hashlib.sha256(repr(values.tolist()).encode()).hexdigest()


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
