"""Check an input before anything is written, then copy it into the store as float32."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np

from lcmd_dask.compute.runner import Runner
from lcmd_dask.errors import LcmdError
from lcmd_dask.inputs.sources import Source
from lcmd_dask.inputs.stamps import ChangedError
from lcmd_dask.measures.measure import (
    LIST_METRIC,
    MATRIX_METRICS,
    Measure,
    check_values,
    normalised,
)
from lcmd_dask.stages.reading import map_blocks
from lcmd_dask.stages.work import Work
from lcmd_dask.store.arrays import Array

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


def input_digest(blocks: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(blocks)).hexdigest()


def _glance(metric: str, origin: str, rows: range, values: np.ndarray) -> _Glance:
    check_values(metric, values, origin, rows.start)
    digest = block_digest(values)
    step = -(-len(values) // _ROWS_FOR_CENTRE)
    sample = normalised(metric, values[::step])
    if metric in MATRIX_METRICS:
        own = values[np.arange(len(rows)), rows]
        far = 2 * (values < own[:, None]).sum(axis=1) >= values.shape[1] - 1
        size = float(np.median(np.ptp(sample, axis=1)))
        return _Glance(digest, float(values.max()), size, int(far.sum()))
    centre = np.zeros(1) if metric == "chi2" else np.median(sample, axis=0)
    offsets = np.abs(sample - centre).max(axis=1)
    return _Glance(digest, centre, float(np.median(offsets[offsets > 0])) if offsets.any() else 0)


def survey(runner: Runner, measure: Measure, source: Source, block: int) -> tuple[Measure, str]:
    """The measure with its centre and unit, and a digest of the input's values."""
    glance = partial(_glance, measure.metric, source.origin)
    glances: list[_Glance] = map_blocks(runner, "check", glance, source, block)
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
    elif measure.metric != LIST_METRIC:
        measure = replace(measure, centre=np.median(centres, axis=0).tolist(), unit=unit)
    return measure, input_digest(g.digest for g in glances)


def _copy(measure: Measure, out: Array, rows: range, values: np.ndarray) -> str:
    out.write(rows.start, measure.prepare(values))
    return block_digest(values).hex()


def copy_in(work: Work, number: int, measure: Measure, source: Source, digest: str) -> Array:
    """The input's prepared rows, in its own order, if they are the ones that gave the `digest`."""
    work, name = replace(work, count=source.shape[0]), f"input-{number}"
    # Lists hold row numbers, which float32 would round.
    dtype = "float64" if measure.metric == LIST_METRIC else "float32"
    out = work.square(name) if measure.is_matrix else work.array(name, measure.width, dtype)
    copy, journal = partial(_copy, measure, out), work.draft.journal(name)
    try:
        copied = map_blocks(work.runner, "read", copy, source, work.block, journal)
        if input_digest(map(bytes.fromhex, copied)) != digest:
            raise ChangedError.of(source.origin)
    except ChangedError:
        journal.clear()
        raise
    return out


class Takeable(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    def take(self, rows: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class Aligned:
    """The features of the items, in input order, gathered from one array for each measure.

    A lookup gives each item's row in its array, or −1; None where they are in order already.
    """

    arrays: Sequence[Takeable]
    lookups: Sequence[Array | None]

    @property
    def width(self) -> int:
        return sum(array.shape[1] for array in self.arrays)

    def take(self, items: np.ndarray) -> np.ndarray:
        parts = []
        for array, lookup in zip(self.arrays, self.lookups, strict=True):
            rows = lookup.take(items) if lookup else items
            parts.append(array.take(np.maximum(rows, 0)))
            parts[-1][rows < 0] = np.nan
        return np.hstack(parts)


def align(work: Work, arrays: Sequence[Takeable], rows: Sequence[np.ndarray | None]) -> Aligned:
    lookups: list[Array | None] = [None] * len(arrays)
    for number, item_rows in enumerate(rows):
        if item_rows is not None:
            lookups[number] = lookup = work.array(f"lookup-{number}", None, "int32")
            lookup.write(0, item_rows)
    return Aligned(arrays, lookups)


def _collect(aligned: Aligned, out: Array, rows: range) -> None:
    out.write(rows.start, aligned.take(np.asarray(rows)))


def collect_features(work: Work, aligned: Aligned) -> Array:
    """The `features` table, in input order."""
    features = work.array("features", aligned.width, "float32")
    work.each_block("arrange", partial(_collect, aligned, features))
    return features
