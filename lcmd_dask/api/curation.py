"""Near-duplicates and outliers as tables."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import pyarrow as pa

from lcmd_dask.compute.resources import Resources
from lcmd_dask.compute.runner import Runner
from lcmd_dask.errors import LcmdError
from lcmd_dask.inputs.writing import check_table_name, write_table
from lcmd_dask.limits import is_finite, whole_number
from lcmd_dask.spans import power_of_two, spans
from lcmd_dask.stages.curation import FAR_OUT, find_duplicates, score_outliers
from lcmd_dask.storage import Location
from lcmd_dask.store.contents import Contents

if TYPE_CHECKING:
    from distributed import Client

_DUPLICATES = pa.schema({"item": pa.string(), "group": pa.int32(), "ratio": pa.float32()})
_OUTLIERS = pa.schema({"item": pa.string(), "score": pa.float32()})
_PAIRS_A_TASK = 1 << 21


@contextmanager
def _passing_over(
    contents: Contents, file: Location | None, client: "Client | str | None"
) -> Iterator[tuple[Runner, list[range]]]:
    if file is not None:
        check_table_name(file)
    block = power_of_two(_PAIRS_A_TASK / contents["neighbour_rows"].shape[1], 1, 1 << 14)
    with Resources(client).connect() as available:
        yield available.start(reads=[contents.folder.url]), spans(contents.rows, block)


def _saved(table: pa.Table, file: Location | None) -> pa.Table:
    if file is not None:
        write_table(file, table.schema, [table])
    return table


def duplicates(
    contents: Contents,
    file: Location | None = None,
    threshold: float | None = None,
    client: "Client | str | None" = None,
) -> pa.Table:
    """Groups of near-duplicates: item, group, ratio; also written to `file`, if one is given.

    `ratio` is the distance to the item's nearest copy over that to its 50th neighbour. By default
    images are compared pixel by pixel, and other items need a ratio that is unlikely by chance;
    a `threshold` on the ratio takes the place of both.
    """
    if threshold is not None and not (is_finite(threshold) and 0 <= threshold < 1):
        raise LcmdError(f"--threshold {threshold}: give a number from 0 to below 1")
    with _passing_over(contents, file, client) as (runner, runs):
        found = find_duplicates(runner, contents, runs, threshold)
    columns = [contents["ids"].take(found.rows), found.groups, found.ratios]
    return _saved(pa.table(columns, schema=_DUPLICATES), file)


def outliers(
    contents: Contents,
    file: Location | None = None,
    top: int | None = None,
    client: "Client | str | None" = None,
) -> pa.Table:
    """The items that belong nowhere: item, score; also written to `file`, if one is given.

    `score` is 0 for an ordinary item, and 1 for one whose 10th neighbour is about as far as any
    item. The table has the items above 1, or else the `top` highest, the farthest out first.
    """
    if top is not None:
        whole_number("--top", top, 1)
    with _passing_over(contents, file, client) as (runner, runs):
        rows, scores = score_outliers(runner, contents, runs)
    count = top or int((scores > FAR_OUT).sum())
    return _saved(
        pa.table([contents["ids"].take(rows[:count]), scores[:count]], schema=_OUTLIERS), file
    )
