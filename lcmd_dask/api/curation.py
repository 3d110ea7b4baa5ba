"""Build the tables that `Index.duplicates`, `Index.outliers` and `Index.label` return.

Each function checks its arguments, runs an analysis of `lcmd_dask.analysis` on threads or on a Dask
`client`, and turns the store's row numbers into ids. It returns an Arrow table, and also writes
that table to `file` if one is given. docs/curation.md explains the columns.
"""

from contextlib import AbstractContextManager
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

# Explicit schemas give a table its types even when it is empty.
_DUPLICATES_SCHEMA = pa.schema({"item": pa.string(), "group": pa.int32(), "ratio": pa.float32()})
_LEAKS_SCHEMA = pa.schema({"item": pa.string(), "copy": pa.string()})
_OUTLIERS_SCHEMA = pa.schema({"item": pa.string(), "score": pa.float32()})
# The most entries of neighbour lists, and the most rows, that one task reads.
_MAX_ENTRIES_PER_TASK = 1 << 21
_MAX_ROWS_PER_TASK = 1 << 14


def _check_threshold(threshold: float | None) -> None:
    if threshold is not None and not (is_finite_number(threshold) and 0 <= threshold < 1):
        raise LcmdError(f"`threshold={threshold}`: give a number from 0 to below 1")


def _check_file_name(file: Location | None) -> None:
    if file is not None:
        check_output_table_name(file)


def _open_runner(client: ClientLike, *snapshots: Snapshot) -> AbstractContextManager[Runner]:
    """Open a runner whose workers can read the stores of these snapshots."""
    return Resources(client).open_runner([snapshot.folder.url for snapshot in snapshots])


def _split_into_blocks(snapshot: Snapshot) -> list[range]:
    """Split a store's rows into blocks, one for each task that reads neighbour lists."""
    list_length = snapshot[schema.NEIGHBOURS.rows].shape[1]
    block_size = floor_power_of_two(
        _MAX_ENTRIES_PER_TASK / list_length, low=1, high=_MAX_ROWS_PER_TASK
    )
    return split_range(snapshot.n_rows, block_size)


def _write_if_asked(table: pa.Table, file: Location | None) -> pa.Table:
    """Write a table to `file` unless that is None, and return the table."""
    if file is not None:
        write_table(file, table.schema, [table])
    return table


def build_duplicates_table(
    snapshot: Snapshot,
    file: Location | None,
    threshold: float | None,
    details: bool,
    client: ClientLike,
) -> pa.Table:
    """List the groups of near-duplicates. With `details`, also say which item to keep, and why."""
    _check_threshold(threshold)
    _check_file_name(file)
    with _open_runner(client, snapshot) as runner:
        duplicates = find_duplicates(runner, snapshot, _split_into_blocks(snapshot), threshold)
    ids = snapshot.rows_to_ids(duplicates.rows)
    table = pa.table([ids, duplicates.groups, duplicates.ratios], schema=_DUPLICATES_SCHEMA)
    if details:
        table = table.append_column("keep", pa.array(duplicates.keep))
        # An item without an image file has sizes of 0, which become nulls.
        for name, values in zip(("width", "height", "bytes"), duplicates.sizes.T, strict=True):
            table = table.append_column(name, pa.array(values, mask=values == 0))
        table = table.append_column("reason", pa.array(duplicates.reasons, pa.string()))
    return _write_if_asked(table, file)


def build_leaks_table(
    snapshot: Snapshot,
    other: Snapshot,
    file: Location | None,
    threshold: float | None,
    client: ClientLike,
) -> pa.Table:
    """List each item that has a copy in `other`, and that copy, for `duplicates(against=...)`."""
    _check_threshold(threshold)
    _check_file_name(file)
    with _open_runner(client, snapshot, other) as runner:
        rows, copies = find_leaks(runner, snapshot, other, threshold)
    table = pa.table([snapshot.rows_to_ids(rows), other.rows_to_ids(copies)], schema=_LEAKS_SCHEMA)
    return _write_if_asked(table, file)


def build_labels_table(
    snapshot: Snapshot, labels: Any, file: Location | None, client: ClientLike
) -> pa.Table:
    """List every item in input order, with its given label and the one its neighbours suggest."""
    _check_file_name(file)
    with _open_runner(client, snapshot) as runner:
        classes, class_names = read_row_classes(snapshot, labels)
        propagated = propagate_labels(runner, snapshot, classes)
    order = snapshot.input_order()
    names = pa.array(class_names, pa.string())
    is_unlabelled = classes[order] == UNLABELLED
    columns = {
        "item": pa.array(snapshot.rows_to_ids(order), pa.string()),
        "given": names.take(pa.array(classes[order], mask=is_unlabelled)),
        "suggested": names.take(propagated.suggested[order]),
        "confidence": propagated.confidence[order],
        "doubt": pa.array(propagated.doubt[order], mask=is_unlabelled),
    }
    return _write_if_asked(pa.table(columns), file)


def build_outliers_table(
    snapshot: Snapshot, file: Location | None, top: int | None, client: ClientLike
) -> pa.Table:
    """List the outliers, highest score first. With `top`, list that many whatever their scores."""
    if top is not None:
        validate_integer("top", top, low=1)
    _check_file_name(file)
    with _open_runner(client, snapshot) as runner:
        rows, scores = score_outliers(runner, snapshot, _split_into_blocks(snapshot))
    count = top or int((scores > OUTLIER_THRESHOLD).sum())
    table = pa.table([snapshot.rows_to_ids(rows[:count]), scores[:count]], schema=_OUTLIERS_SCHEMA)
    return _write_if_asked(table, file)
