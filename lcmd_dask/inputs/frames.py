"""Tables that a program holds: pandas' DataFrames, and all that can become an Arrow table."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from lcmd_dask.errors import LcmdError
from lcmd_dask.inputs.arrow_types import as_rows, as_text, as_values
from lcmd_dask.inputs.columns import HEAD_ROWS, Table, matrix_order
from lcmd_dask.inputs.reading import UNRECORDED, Wanted
from lcmd_dask.inputs.sources import ArraySource


@dataclass(frozen=True)
class _FrameSource(ArraySource):
    """Its `array` is the columns that hold the vectors."""

    array: list[pa.ChunkedArray] = field(repr=False)

    @property
    def in_memory(self) -> bool:
        return True

    def read(self, rows: range) -> np.ndarray:
        own = [column[rows.start : rows.stop] for column in self.array]
        return as_rows(own, self.shape[1], self.origin, rows.start)


def _of_pandas(frame: Any, wanted: Wanted) -> pa.Table:
    """An unnamed index of numbers is only what a sort or a filter has left behind."""
    frame = frame.to_frame() if frame.ndim == 1 else frame
    index = frame.index
    meant = any(name is not None for name in index.names) or index.dtype.kind not in "iu"
    if wanted.like is UNRECORDED and all(kind.kind in "biuf" for kind in frame.dtypes):
        meant = False
    return pa.Table.from_pandas(frame.rename(columns=str), preserve_index=meant)


def _as_table(value: Any, origin: str, wanted: Wanted) -> pa.Table:
    try:
        if hasattr(value, "iloc"):
            return _of_pandas(value, wanted)
        if hasattr(value, "column_names") or hasattr(value, "columns"):
            return pa.table(value)
        return pa.table({"vector": value})
    except (pa.ArrowException, ValueError, TypeError) as error:
        raise LcmdError(f"{origin}: not a table of one type a column: {error}") from error


def open_frame(value: Any, origin: str, wanted: Wanted) -> ArraySource:
    table = _as_table(value, origin, wanted)
    layout = Table(origin, table.schema, lambda n: table[n][:HEAD_ROWS], wanted).layout()
    kept = {name: as_values(table[n], f"{origin}: {name}") for name, n in layout.apart.items()}
    shape, columns = (len(table), layout.width), [table[place] for place in layout.vector]
    source = _FrameSource(origin, shape, columns, None, kept, reading=layout.reading)
    if layout.ids is None:
        return source
    ids = as_text(table[layout.ids], origin, "id").to_numpy(zero_copy_only=False)
    order = matrix_order(layout.reading.vector, ids) or range(len(columns))
    return replace(source, names=ids, array=[columns[place] for place in order])


def as_queries(value: Any) -> Any:
    """A row of a DataFrame comes as a Series, and is one query."""
    is_row = (
        hasattr(value, "iloc") and value.ndim == 1 and len(value) and np.ndim(value.iloc[0]) == 0
    )
    return value.to_frame().T.infer_objects() if is_row else value
