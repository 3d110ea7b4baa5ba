"""Attributes: values of the items that filters can test, from the inputs' columns or as given."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np
import pyarrow as pa

from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Location
from lcmd_dask.ids import IdList
from lcmd_dask.inputs.arrow_types import as_values
from lcmd_dask.inputs.collection import Collection, Ids, ImageInput
from lcmd_dask.inputs.files import picked
from lcmd_dask.inputs.headings import ITEM_HEADINGS, plain
from lcmd_dask.inputs.held import without_torch
from lcmd_dask.inputs.images import is_table
from lcmd_dask.inputs.stamps import unchanged
from lcmd_dask.inputs.tables import (
    PATH_HEADINGS,
    column_batches,
    has_columns,
    parquet_files,
    read_ids,
)

# The names of columns; or by name, a value for each item or a mapping from ids to values.
Attributes = str | Sequence[str] | Mapping[str, Any] | None
_MOST = 256


def names_of(attributes: Attributes) -> list[str]:
    names = [attributes] if isinstance(attributes, str) else list(attributes or ())
    for name in names:
        if not (isinstance(name, str) and plain(name)):
            raise LcmdError(f"--attribute {name!r}: give the name of a column")
    if len({plain(name) for name in names}) < len(names):
        raise LcmdError(f"--attribute: a column is named twice among {', '.join(names)}")
    if len(names) > _MOST:
        raise LcmdError(f"--attribute: {len(names):,} were given; the limit is {_MOST}")
    return names


def _table_column(location: Location, key: Sequence[str], name: str) -> np.ndarray | None:
    """Of a Parquet table, or of one in text whose header also has one of the `key` headings."""
    (file, chosen), wanted = picked(location), {"value": (plain(name),)}
    keyed = {} if (parquet := parquet_files(file)) else {"key": [plain(chosen)] if chosen else key}
    if not (parquet or is_table(file)) or not all(has_columns(file, h) for h in (keyed, wanted)):
        return None
    pieces = [batch["value"] for batch in column_batches(file, keyed, wanted)]
    chunks = [chunk for piece in pieces for chunk in piece.chunks]
    return as_values(pa.chunked_array(chunks) if chunks else [], f"{location}: {name}")


def _of_items(values: np.ndarray, item_rows: np.ndarray | None, count: int) -> np.ndarray:
    """An item that has no row has no value."""
    rows = np.arange(count) if item_rows is None else item_rows
    return np.append(values, "")[np.where(rows < len(values), rows, -1)]


def _column(collection: Collection, ids: Ids, name: str) -> np.ndarray | None:
    """From the first input that has it, or else from the table of ids."""
    for each in collection.inputs:
        if isinstance(each, ImageInput):
            table = each.source.table
            values = _table_column(table, PATH_HEADINGS, name) if table else None
        else:
            with unchanged(each.source.stamps):
                values = each.source.column(name)
        if values is not None:
            return _of_items(values, each.item_rows, collection.count)
    if isinstance(ids, str | PathLike):
        values = _table_column(ids, ITEM_HEADINGS, name)
        return None if values is None else _of_items(values, None, collection.count)
    return None


def by_id(name: str, values: Mapping[Any, Any]) -> tuple[np.ndarray, np.ndarray]:
    """The ids and their values, as text."""
    return np.array(list(map(str, values)), object), as_values(list(values.values()), name)


def _given(collection: Collection, name: str, values: Any, first_id: int) -> np.ndarray:
    if isinstance(values, Mapping):
        known, ids = dict(zip(*by_id(name, values), strict=True)), collection.ids
        listed = list(
            map(str, range(first_id, first_id + collection.count)) if ids is None else ids
        )
        if known and known.keys().isdisjoint(listed):
            raise LcmdError(
                f"attributes: {name} is for ids like {next(iter(known))!r}, and the items' are "
                f"like {listed[0]!r}"
            )
        return np.array([known.get(item, "") for item in listed], object)
    texts = as_values([values] if isinstance(values, str) else without_torch(values), name)
    if len(texts) != collection.count:
        raise LcmdError(f"attributes: {name} has {len(texts)} values for {collection.count} items")
    return texts


def with_attributes(
    collection: Collection, names: Iterable[str], given: Attributes, ids: Ids, first_id: int = 0
) -> Collection:
    """Those that are not `given` as values are read from the tables.

    Items without ids are numbered from `first_id`.
    """
    found = {}
    for name in names:
        if isinstance(given, Mapping) and name in given:
            found[name] = _given(collection, name, given[name], first_id)
        elif (values := _column(collection, ids, name)) is not None:
            found[name] = values
        else:
            raise LcmdError(
                f"{collection.origin}: has no column for the attribute {name!r}, and neither has "
                "another input or the table of --ids"
            )
    return replace(collection, attributes=found)


def read_attributes(location: Location, names: Sequence[str]) -> dict[str, dict[str, str]]:
    """Those of the attributes that a table of ids has, each as a mapping from the ids."""
    columns = {name: _table_column(location, ITEM_HEADINGS, name) for name in names}
    if all(values is None for values in columns.values()):
        raise LcmdError(f"{location}: needs a header with id and any of: {', '.join(names)}")
    ids = list(IdList(read_ids(location), str(location)).distinct())
    return {
        name: dict(zip(ids, values, strict=True))
        for name, values in columns.items()
        if values is not None
    }
