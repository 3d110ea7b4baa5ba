"""Near-duplicates and outliers as tables."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from lcmd_dask.compute.resources import ClientLike, Resources
from lcmd_dask.compute.runner import Runner
from lcmd_dask.curation.duplicates import find_duplicates
from lcmd_dask.curation.outliers import FAR_OUT, score_outliers
from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Location
from lcmd_dask.limits import is_finite, whole_number
from lcmd_dask.outputs.tables import check_table_name, write_table
from lcmd_dask.spans import power_of_two, spans
from lcmd_dask.store import Snapshot, schema

_DUPLICATES = pa.schema({"item": pa.string(), "group": pa.int32(), "ratio": pa.float32()})
_OUTLIERS = pa.schema({"item": pa.string(), "score": pa.float32()})
_PAIRS_A_TASK = 1 << 21


@contextmanager
def _passing_over(
    snapshot: Snapshot, file: Location | None, client: ClientLike
) -> Iterator[tuple[Runner, list[range]]]:
    if file is not None:
        check_table_name(file)
    block = power_of_two(_PAIRS_A_TASK / snapshot[schema.NEIGHBOURS.rows].shape[1], 1, 1 << 14)
    with Resources(client).running([snapshot.folder.url]) as runner:
        yield runner, spans(snapshot.rows, block)


def _saved(table: pa.Table, file: Location | None) -> pa.Table:
    if file is not None:
        write_table(file, table.schema, [table])
    return table


def duplicates(
    snapshot: Snapshot, file: Location | None, threshold: float | None, client: ClientLike
) -> pa.Table:
    if threshold is not None and not (is_finite(threshold) and 0 <= threshold < 1):
        raise LcmdError(f"--threshold {threshold}: give a number from 0 to below 1")
    with _passing_over(snapshot, file, client) as (runner, runs):
        found = find_duplicates(runner, snapshot, runs, threshold)
    columns = [snapshot.ids_of(found.rows), found.groups, found.ratios]
    return _saved(pa.table(columns, schema=_DUPLICATES), file)


def outliers(
    snapshot: Snapshot, file: Location | None, top: int | None, client: ClientLike
) -> pa.Table:
    if top is not None:
        whole_number("--top", top, 1)
    with _passing_over(snapshot, file, client) as (runner, runs):
        rows, scores = score_outliers(runner, snapshot, runs)
    count = top or int((scores > FAR_OUT).sum())
    return _saved(pa.table([snapshot.ids_of(rows[:count]), scores[:count]], schema=_OUTLIERS), file)
