"""Vectors in a Parquet file, streamed a row group at a time."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Folder, Location, absolute
from lcmd_dask.inputs.arrow_types import as_rows, as_text, as_values
from lcmd_dask.inputs.columns import HEAD_ROWS, Table, matrix_order
from lcmd_dask.inputs.headings import places_of
from lcmd_dask.inputs.reading import ANY, UNRECORDED, Wanted
from lcmd_dask.inputs.sources import Source
from lcmd_dask.limits import check_rows
from lcmd_dask.spans import spans

PARQUET_SUFFIXES = (".parquet", ".pq")


@contextmanager
def parquet_errors(location: Location) -> Iterator[None]:
    """Arrow's complaints become one line that names the file."""
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise LcmdError(f"{location}: not readable as Parquet: {error}".splitlines()[0]) from error


def streamed(location: Location) -> pq.ParquetFile:
    folder, key = Folder.holding(location)
    folder.size(key)
    file = folder.local / key if folder.local else folder.open(key)
    return pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)


@contextmanager
def parquet_file(location: Location) -> Iterator[pq.ParquetFile]:
    with parquet_errors(location), streamed(location) as file:
        yield file


def group_starts(file: pq.ParquetFile) -> tuple[int, ...]:
    sizes = [file.metadata.row_group(n).num_rows for n in range(file.num_row_groups)]
    return tuple(np.cumsum([0, *sizes]).tolist())


def table_of(file: pq.ParquetFile, origin: str, wanted: Wanted = ANY) -> Table:
    schema = file.schema_arrow

    def first_rows(place: int) -> pa.Array:
        field = schema.field(place)
        # Vectors are large, and a few show their width.
        rows = HEAD_ROWS // 32 if pa.types.is_nested(field.type) else HEAD_ROWS
        for batch in file.iter_batches(rows, columns=[field.name], use_threads=False):
            return batch.column(0)
        return pa.nulls(0, field.type)

    return Table(origin, schema, first_rows, wanted)


@dataclass(frozen=True)
class ParquetSource(Source):
    url: str
    columns: tuple[str, ...]
    id_column: str | range | None
    group_starts: tuple[int, ...]

    @property
    def stride(self) -> int:
        # A row group can only be decoded from its start.
        return int(np.diff(self.group_starts).max(initial=1))

    def read(self, rows: range) -> np.ndarray:
        return next(self.blocks(rows, len(rows)))

    def blocks(self, rows: range, size: int) -> Iterator[np.ndarray]:
        first = int(np.searchsorted(self.group_starts, rows.start, side="right")) - 1
        groups = range(first, len(self.group_starts) - 1)
        with parquet_file(self.url) as file:
            batches = file.iter_batches(size, groups, self.columns, use_threads=False)
            held: list[pa.RecordBatch] = []
            start = stop = self.group_starts[first]
            for span in spans(rows, size):
                while stop < span.stop:
                    if stop <= span.start:
                        held, start = [], stop
                    held.append(next(batches))
                    stop += len(held[-1])
                table = pa.concat_batches(held)[span.start - start :]
                yield self._matrix(table[: len(span)], span.start)
                held, start = [table[len(span) :]], span.stop

    def _matrix(self, table: pa.RecordBatch, start: int) -> np.ndarray:
        return as_rows(table.select(self.columns).columns, self.shape[1], self.origin, start)

    def ids(self) -> Iterable[str] | None:
        if isinstance(self.id_column, range):
            return map(str, self.id_column)
        return None if self.id_column is None else chain.from_iterable(self._id_batches())

    def column(self, name: str) -> np.ndarray | None:
        with parquet_file(self.url) as file:
            names = file.schema_arrow.names
            if (place := places_of([name], names).get(name)) is None:
                return None
            values = file.read([names[place]], use_threads=False).column(0)
        return as_values(values, f"{self.origin}: {name}")

    def _id_batches(self) -> Iterator[np.ndarray]:
        with parquet_file(self.url) as file:
            first = 0
            for batch in file.iter_batches(columns=[self.id_column], use_threads=False):
                yield as_text(batch[0], self.origin, "id", first).to_numpy(zero_copy_only=False)
                first += len(batch)


def _range_index(schema: pa.Schema, count: int) -> tuple[str, range] | None:
    """pandas saves an index of evenly spaced numbers as metadata, and not as a column."""
    for index in (schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and index.get("name") is not None:
            numbers = range(index["start"], index["stop"], index["step"])
            return (str(index["name"]), numbers) if len(numbers) == count else None
    return None


def open_parquet(location: Location, wanted: Wanted = ANY) -> ParquetSource:
    origin = str(location)
    with parquet_file(location) as file:
        check_rows(origin, count := file.metadata.num_rows)
        layout, schema = table_of(file, origin, wanted).layout(), file.schema_arrow
        starts, names, reading = group_starts(file), schema.names, layout.reading
    ids: str | range | None = None if layout.ids is None else names[layout.ids]
    index = wanted.like is not UNRECORDED and _range_index(schema, count)
    if index and (ids is None or index[0] == wanted.id_column):
        ids, reading = index[1], replace(reading, ids=index[0])
    columns = tuple(names[place] for place in layout.vector)
    source = ParquetSource(
        origin, (count, layout.width), absolute(location), columns, ids, starts, reading=reading
    )
    if count == len(columns) and (order := matrix_order(columns, list(source.ids() or ()))):
        return replace(source, columns=tuple(columns[place] for place in order))
    return source
