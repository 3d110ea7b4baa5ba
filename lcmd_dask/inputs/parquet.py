"""Vectors in a Parquet file: one list column or a column a dimension, and perhaps ids."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Folder, Location, absolute
from lcmd_dask.inputs.headings import id_column, is_bookkeeping, places_of
from lcmd_dask.inputs.sources import Source
from lcmd_dask.limits import check_rows
from lcmd_dask.spans import spans

PARQUET_SUFFIXES = (".parquet", ".pq")


@contextmanager
def parquet_file(location: Location) -> Iterator[pq.ParquetFile]:
    """Open a file for streaming. Arrow's complaints become one line that names it."""
    folder, key = Folder.holding(location)
    folder.size(key)
    try:
        file = folder.local / key if folder.local else folder.open(key)
        with pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as parquet:
            yield parquet
    except (pa.ArrowException, OSError) as error:
        raise LcmdError(f"{location}: not readable as Parquet: {error}".splitlines()[0]) from error


def as_text(column: pa.Array | pa.ChunkedArray, origin: str, what: str, first: int = 0) -> Any:
    """A column of ids as strings. It starts at row `first` of its file."""
    if column.null_count:
        row = pc.index(column.is_null(), True).as_py()
        raise LcmdError(f"{origin}: row {first + row} has no {what}")
    return column.cast(pa.large_string())


def as_values(column: Any, origin: str) -> np.ndarray:
    """An attribute as text, with "" for no value. Equal values share one string."""
    try:
        if not isinstance(column, pa.Array | pa.ChunkedArray):
            column = pa.array(column, from_pandas=True)
        if pa.types.is_floating(column.type):
            column = pc.if_else(pc.is_nan(column), None, column)
        texts = pc.utf8_trim_whitespace(column.cast(pa.large_string())).fill_null("")
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise LcmdError(
            f"{origin}: an attribute needs one number, text, truth value or time for each item, "
            "all of one kind"
        ) from error
    coded = pa.chunked_array(texts if hasattr(texts, "chunks") else [texts]).combine_chunks()
    coded = coded.dictionary_encode()
    return coded.dictionary.to_numpy(zero_copy_only=False)[coded.indices.to_numpy()]


@dataclass(frozen=True)
class ParquetSource(Source):
    url: str
    columns: tuple[str, ...]
    id_column: str | None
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
        lists = table.column(0)
        if not is_list(lists.type):
            return np.column_stack([c.to_numpy(zero_copy_only=False) for c in table.columns])
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
        for row in np.flatnonzero(lengths != self.shape[1])[:1]:
            raise LcmdError(
                f"{self.origin}: row {start + row} has {lengths[row]} values, "
                f"but row 0 has {self.shape[1]}"
            )
        return lists.flatten().to_numpy(zero_copy_only=False).reshape(len(lists), -1)

    def ids(self) -> Iterable[str] | None:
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


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_floating(kind) or pa.types.is_integer(kind)


def _id_column(schema: pa.Schema, others: pa.Schema, origin: str) -> str | None:
    """The column whose name says so, or else the only text column of the `others`."""
    names = [field.name for field in schema if not is_list(field.type)]
    if (place := id_column(names, origin)) is not None:
        return names[place]
    texts = [
        field.name
        for field in others
        if field.type in (pa.string(), pa.large_string()) and not is_bookkeeping(field.name)
    ]
    if len(texts) > 1:
        raise LcmdError(f"{origin}: any of {texts} could hold the ids: call the right one 'id'")
    return texts[0] if texts else None


def _vector_columns(schema: pa.Schema, ids: str | None, origin: str) -> list[str]:
    lists = [f.name for f in schema if is_list(f.type) and is_number(f.type.value_type)]
    if len(lists) > 1:
        raise LcmdError(f"{origin}: needs one column of lists of numbers, and has several: {lists}")
    columns = lists or [
        field.name
        for field in schema
        if is_number(field.type) and field.name != ids and not is_bookkeeping(field.name)
    ]
    if not columns:
        raise LcmdError(f"{origin}: none of its columns holds numbers: {schema.names}")
    return columns


def open_parquet(location: Location, apart: Iterable[str] = ()) -> Source:
    """Columns that are set `apart` are not taken for dimensions, nor guessed to be ids."""
    origin = str(location)
    with parquet_file(location) as file:
        schema, metadata = file.schema_arrow, file.metadata
        aside = places_of(apart, schema.names).values()
        others = pa.schema(field for place, field in enumerate(schema) if place not in aside)
        ids = _id_column(schema, others, origin)
        columns = _vector_columns(others, ids, origin)
        width = len(columns)
        if metadata.num_rows and is_list(schema.field(columns[0]).type):
            width = len(next(file.iter_batches(1, columns=columns)).column(0)[0].as_py() or [])
    if not width:
        raise LcmdError(f"{origin}: row 0 has no values")
    check_rows(origin, metadata.num_rows)
    sizes = [metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)]
    starts = tuple(np.cumsum([0, *sizes]).tolist())
    shape = (metadata.num_rows, width)
    return ParquetSource(origin, shape, absolute(location), tuple(columns), ids, starts)
