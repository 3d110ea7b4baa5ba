"""Near-duplicates, leakage, outliers and labels as tables."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from lcmd_dask.analysis.duplicates import find_duplicates, find_leaks
from lcmd_dask.analysis.label_propagation import propagate_labels, read_row_classes
from lcmd_dask.analysis.outliers import OUTLIER_THRESHOLD, score_outliers
from lcmd_dask.errors import LcmdError
from lcmd_dask.filesystem import Location
from lcmd_dask.io.labels import UNLABELLED
from lcmd_dask.io.writers import check_output_table_name, write_table
from lcmd_dask.limits import is_finite_number, validate_integer
from lcmd_dask.ranges import floor_power_of_two, split_range
from lcmd_dask.runtime.executor import Runner
from lcmd_dask.runtime.workers import ClientLike, Resources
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
        check_output_table_name(file)
    block = floor_power_of_two(
        _PAIRS_A_TASK / snapshot[schema.NEIGHBOURS.rows].shape[1], 1, 1 << 14
    )
    with Resources(client).open_runner([each.folder.url for each in (snapshot, *others)]) as runner:
        yield runner, split_range(snapshot.n_rows, block)


def _saved(table: pa.Table, file: Location | None) -> pa.Table:
    if file is not None:
        write_table(file, table.schema, [table])
    return table


def _check_threshold(threshold: float | None) -> None:
    if threshold is not None and not (is_finite_number(threshold) and 0 <= threshold < 1):
        raise LcmdError(f"`threshold={threshold}`: give a number from 0 to below 1")


def build_duplicates_table(
    snapshot: Snapshot,
    file: Location | None,
    threshold: float | None,
    details: bool,
    client: ClientLike,
) -> pa.Table:
    _check_threshold(threshold)
    with _passing_over(snapshot, file, client) as (runner, runs):
        found = find_duplicates(runner, snapshot, runs, threshold)
    table = pa.table(
        [snapshot.rows_to_ids(found.rows), found.groups, found.ratios], schema=_DUPLICATES
    )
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


def build_leaks_table(
    snapshot: Snapshot,
    other: Snapshot,
    file: Location | None,
    threshold: float | None,
    client: ClientLike,
) -> pa.Table:
    _check_threshold(threshold)
    with _passing_over(snapshot, file, client, other) as (runner, _):
        rows, copies = find_leaks(runner, snapshot, other, threshold)
    return _saved(
        pa.table([snapshot.rows_to_ids(rows), other.rows_to_ids(copies)], schema=_LEAKS), file
    )


def build_labels_table(
    snapshot: Snapshot, labels: Any, file: Location | None, client: ClientLike
) -> pa.Table:
    with _passing_over(snapshot, file, client) as (runner, _):
        classes, names = read_row_classes(snapshot, labels)
        found = propagate_labels(runner, snapshot, classes)
    order, texts = snapshot.input_order(), pa.array(names, pa.string())
    unlabelled = classes[order] == UNLABELLED
    columns = {
        "item": pa.array(snapshot.rows_to_ids(order), pa.string()),
        "given": texts.take(pa.array(classes[order], mask=unlabelled)),
        "suggested": texts.take(found.suggested[order]),
        "confidence": found.confidence[order],
        "doubt": pa.array(found.doubt[order], mask=unlabelled),
    }
    return _saved(pa.table(columns), file)


def build_outliers_table(
    snapshot: Snapshot, file: Location | None, top: int | None, client: ClientLike
) -> pa.Table:
    if top is not None:
        validate_integer("top", top, 1)
    with _passing_over(snapshot, file, client) as (runner, runs):
        rows, scores = score_outliers(runner, snapshot, runs)
    count = top or int((scores > OUTLIER_THRESHOLD).sum())
    return _saved(
        pa.table([snapshot.rows_to_ids(rows[:count]), scores[:count]], schema=_OUTLIERS), file
    )
