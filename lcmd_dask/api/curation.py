"""Near-duplicates, leakage, outliers and labels as tables."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from lcmd_dask.compute.resources import ClientLike, Resources
from lcmd_dask.compute.runner import Runner
from lcmd_dask.curation.duplicates import find_duplicates
from lcmd_dask.curation.labelling import classes_by_row, spread_labels
from lcmd_dask.curation.outliers import FAR_OUT, score_outliers
from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Location
from lcmd_dask.io.labels import UNLABELLED
from lcmd_dask.io.writers import check_table_name, write_table
from lcmd_dask.limits import is_finite, whole_number
from lcmd_dask.query.leakage import find_leaks
from lcmd_dask.spans import power_of_two, spans
from lcmd_dask.store import Snapshot, schema

_DUPLICATES = pa.schema({"item": pa.string(), "group": pa.int32(), "ratio": pa.float32()})
_OUTLIERS = pa.schema({"item": pa.string(), "score": pa.float32()})
_LEAKS = pa.schema({"item": pa.string(), "copy": pa.string()})
_PAIRS_A_TASK = 1 << 21


@contextmanager
def _passing_over(
    snapshot: Snapshot, file: Location | None, client: ClientLike, *others: Snapshot
) -> Iterator[tuple[Runner, list[range]]]:
    if file is not None:
        check_table_name(file)
    block = power_of_two(_PAIRS_A_TASK / snapshot[schema.NEIGHBOURS.rows].shape[1], 1, 1 << 14)
    with Resources(client).running([each.folder.url for each in (snapshot, *others)]) as runner:
        yield runner, spans(snapshot.rows, block)


def _saved(table: pa.Table, file: Location | None) -> pa.Table:
    if file is not None:
        write_table(file, table.schema, [table])
    return table


def _check_threshold(threshold: float | None) -> None:
    if threshold is not None and not (is_finite(threshold) and 0 <= threshold < 1):
        raise LcmdError(f"--threshold {threshold}: give a number from 0 to below 1")


def duplicates(
    snapshot: Snapshot,
    file: Location | None,
    threshold: float | None,
    details: bool,
    client: ClientLike,
) -> pa.Table:
    _check_threshold(threshold)
    with _passing_over(snapshot, file, client) as (runner, runs):
        found = find_duplicates(runner, snapshot, runs, threshold)
    table = pa.table([snapshot.ids_of(found.rows), found.groups, found.ratios], schema=_DUPLICATES)
    if details:
        sizes = zip(("width", "height", "bytes"), found.sizes.T, strict=True)
        more = {name: pa.array(values, mask=values == 0) for name, values in sizes}
        more = {
            "keep": pa.array(found.keep),
            **more,
            "reason": pa.array(found.reasons, pa.string()),
        }
        table = pa.table(dict(zip(table.column_names, table.columns, strict=True)) | more)
    return _saved(table, file)


def leaks(
    snapshot: Snapshot,
    other: Snapshot,
    file: Location | None,
    threshold: float | None,
    client: ClientLike,
) -> pa.Table:
    _check_threshold(threshold)
    with _passing_over(snapshot, file, client, other) as (runner, _):
        rows, copies = find_leaks(runner, snapshot, other, threshold)
    return _saved(pa.table([snapshot.ids_of(rows), other.ids_of(copies)], schema=_LEAKS), file)


def label(snapshot: Snapshot, labels: Any, file: Location | None, client: ClientLike) -> pa.Table:
    with _passing_over(snapshot, file, client) as (runner, _):
        classes, names = classes_by_row(snapshot, labels)
        found = spread_labels(runner, snapshot, classes)
    order, texts = snapshot.input_order(), pa.array(names, pa.string())
    unlabelled = classes[order] == UNLABELLED
    columns = {
        "item": pa.array(snapshot.ids_of(order), pa.string()),
        "given": texts.take(pa.array(classes[order], mask=unlabelled)),
        "suggested": texts.take(found.suggested[order]),
        "confidence": found.confidence[order],
        "doubt": pa.array(found.doubt[order], mask=unlabelled),
    }
    return _saved(pa.table(columns), file)


def outliers(
    snapshot: Snapshot, file: Location | None, top: int | None, client: ClientLike
) -> pa.Table:
    if top is not None:
        whole_number("--top", top, 1)
    with _passing_over(snapshot, file, client) as (runner, runs):
        rows, scores = score_outliers(runner, snapshot, runs)
    count = top or int((scores > FAR_OUT).sum())
    return _saved(pa.table([snapshot.ids_of(rows[:count]), scores[:count]], schema=_OUTLIERS), file)
