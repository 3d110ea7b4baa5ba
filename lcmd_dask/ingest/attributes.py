"""Gather the attributes of a collection, and read those of a store."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa

from lcmd_dask.errors import LcmdError
from lcmd_dask.images.annotations import image_column
from lcmd_dask.ingest.collection import Collection, ImageInput
from lcmd_dask.io import formats
from lcmd_dask.io.arrow_types import TEXT, cleaned
from lcmd_dask.io.attributes import Attribute, AttributeType, from_untyped_texts, to_attribute
from lcmd_dask.io.columns import NamedColumn, data_positions, load, to_column
from lcmd_dask.io.files import unchanged
from lcmd_dask.io.headings import ID, Role, find_headings, normalise
from lcmd_dask.io.matching import (
    Items,
    check_row_numbers,
    find_ids,
    match,
    row_numbers,
    without_repeats,
)
from lcmd_dask.io.objects import has_columns, is_location
from lcmd_dask.io.tables import Column, Table, is_records
from lcmd_dask.store import Snapshot

log = logging.getLogger(__name__)

_MAX_ATTRIBUTES = 256
# By name, the values of each attribute in any form, or None if they are a column of the inputs.
Requested = dict[str, Any]


def _is_table(attributes: Any) -> bool:
    """Text is the name of a column, unless it has the suffix of a table."""
    if isinstance(attributes, str):
        return isinstance(formats.format_of(attributes), formats.TableFormat)
    return is_location(attributes) or has_columns(attributes) or is_records(attributes)


def _table_columns(table: Any, wanted: Sequence[str]) -> Requested:
    """Return those of the `wanted` columns that a table has, or all but its ids."""
    loaded = load(table, "attributes", Role("attribute", wanted))
    data = loaded.data
    if not isinstance(data, Table):
        raise LcmdError(f"{loaded.origin}: is not a table of ids and attributes")
    key = data.find_ids()
    own = [data.names[n] for n in data_positions(data) if n != key and data.names[n]]
    names = [name for name in wanted if find_headings([name, name.partition(".")[0]], own)]
    if not (names if wanted else own):
        others = f"any of: {', '.join(wanted)}" if wanted else "the attributes' names"
        raise LcmdError(f"{loaded.origin}: needs a header with id and {others}")
    return {name: replace(loaded, name=name) for name in names or own}


def requested_attributes(attributes: Any) -> Requested:
    """Interpret the `attributes` of a build: names of columns, values by name, or a table."""
    if attributes is None:
        return {}
    if _is_table(attributes):
        attributes = _table_columns(attributes, ())
    try:
        names = [attributes] if isinstance(attributes, str) else list(attributes)
    except TypeError:
        names = [attributes]
    for name in names:
        if not (isinstance(name, str) and normalise(name) and name.isprintable()):
            raise LcmdError(f"--attribute {name!r}: give the name of a column")
    if len({normalise(name) for name in names}) < len(names):
        raise LcmdError(f"--attribute: a column is named twice among {', '.join(names)}")
    if len(names) > _MAX_ATTRIBUTES:
        raise LcmdError(f"--attribute: {len(names):,} were given; the limit is {_MAX_ATTRIBUTES}")
    return dict(attributes) if isinstance(attributes, Mapping) else dict.fromkeys(names)


def updated_attributes(snapshot: Snapshot, attributes: Any) -> Requested:
    """Interpret the `attributes` of an update: new values for some of the store's attributes."""
    stored = list(snapshot.attributes)
    if attributes is None:
        return {}
    if stored and (is_location(attributes) or _is_table(attributes)):
        return _table_columns(attributes, stored)
    known = [*stored, *(name.rpartition(".")[0] for name in stored if "." in name)]
    if isinstance(attributes, Mapping):
        found = find_headings(map(str, attributes), known)
        if found.keys() == attributes.keys():
            return {known[position]: attributes[name] for name, position in found.items()}
    raise LcmdError(
        f"{snapshot.folder.url}: an update takes values for the store's attributes "
        f"({', '.join(stored) or 'none'}): to keep others, use `lcmd index --attribute` "
        "or a job file"
    )


def _fields(name: str, column: Column) -> Iterator[tuple[str, Column]]:
    """Yield a column under its name. A struct gives each of its fields, as `metadata.kind`."""
    if not pa.types.is_struct(column.values.type):
        yield name, column
        return
    for field, values in zip(column.values.type.names, column.values.flatten(), strict=True):
        yield from _fields(f"{name}.{field}", replace(column, values=cleaned(values)))


def _for_items(column: Column, item_rows: np.ndarray | None, count: int) -> Column:
    """Return each item's value, given its row. An item that has no row has no value."""
    if item_rows is None and len(column) == count:
        return column
    rows = np.arange(count) if item_rows is None else item_rows
    return column.take(pa.array(rows, mask=(rows < 0) | (rows >= len(column))))


def _input_column(collection: Collection, ids: Any, name: str) -> Column:
    """Read an attribute from the first input that has it, or else from the table of ids."""
    for each in collection.inputs:
        if isinstance(each, ImageInput):
            column = image_column(each.source, name)
        else:
            with unchanged(each.source.stamps):
                column = None if each.source.table is None else each.source.table.column(name)
        if column is not None:
            return _for_items(column, each.item_rows, collection.count)
    table = load(
        ids.table if isinstance(ids, NamedColumn) else ids, "ids", replace(ID, headings=[name])
    ).data
    column = table.column(name) if isinstance(table, Table) else None
    if column is None:
        raise LcmdError(
            f"{collection.origin}: has no column for the attribute {name!r}, and neither has "
            "another input or the table of --ids"
        )
    return _for_items(column, None, collection.count)


def with_attributes(
    collection: Collection,
    requested: Requested,
    ids: Any,
    stored: Mapping[str, AttributeType | None] | None = None,
    first_id: int = 0,
) -> Collection:
    """Return the collection with its attributes, which must fit any `stored` types.

    `ids` is the argument that named the items. Items without ids are numbered from `first_id`.
    """

    @cache
    def items() -> pa.Array:
        if collection.ids is None:
            return row_numbers(collection.count, first_id)
        return pa.array(collection.ids, TEXT, size=collection.count)

    attributes = {}
    for name, values in requested.items():
        if values is None:
            column = _input_column(collection, ids, name)
        else:
            role = Role("value", [name])
            column = to_column(load(values, name, role), role, Items.of(items()))
            column = match(column, items(), role, collection.frame_index)
        for field, own in _fields(name, column):
            dtype = (stored or {}).get(field)
            attributes[field] = to_attribute(field, own, dtype, lambda row: items()[row].as_py())
    return replace(collection, attributes=attributes)


def with_updated_attributes(
    collection: Collection, snapshot: Snapshot, given: Requested, ids: Any, whole: bool
) -> Collection:
    """Return an update's items with all the store's attributes, `given` or from their inputs."""
    # The fields of a struct may be given together, under the struct's name.
    from_inputs = [name for name in snapshot.attributes if name.rpartition(".")[0] not in given]
    requested, types = dict.fromkeys(from_inputs) | given, stored_types(snapshot, whole)
    first_id = 0 if whole else snapshot.record["next_id"] or 0
    found = with_attributes(collection, requested, ids, types, first_id).attributes
    if not found.keys() >= snapshot.attributes.keys():
        raise LcmdError(f"attributes: new items need all of {', '.join(snapshot.attributes)}")
    return replace(collection, attributes={name: found[name] for name in snapshot.attributes})


def stored_attribute(
    snapshot: Snapshot, name: str, offered: AttributeType | None = None
) -> Attribute:
    """Read the whole of an attribute. A row that has been removed has no value.

    If the store has recorded no type for it, it is read as the type that an update has `offered`.
    """
    texts = np.where(snapshot.live(), snapshot[snapshot.attributes[name]].read(), "")
    record = snapshot.record["attribute_types"][name]
    if record is None:
        return from_untyped_texts(texts, offered)
    return Attribute(AttributeType.from_record(record), texts)


def stored_types(snapshot: Snapshot, whole: bool = False) -> dict[str, AttributeType | None]:
    """Return the type that an update's values must fit, for each of a store's attributes.

    If the store has recorded none, a `whole` collection brings its own, which None stands for.
    """

    def type_of(name: str, record: dict[str, Any] | None) -> AttributeType | None:
        if record is not None:
            return AttributeType.from_record(record)
        return None if whole else stored_attribute(snapshot, name).type

    return {name: type_of(name, own) for name, own in snapshot.record["attribute_types"].items()}


def _id_at(ids: np.ndarray, row: int) -> str:
    return ids[row]


def assigned_attributes(
    snapshot: Snapshot, requested: Requested
) -> dict[str, tuple[np.ndarray, Attribute]]:
    """Return new values for some of a store's items, by attribute, each with the items' rows."""
    types, assigned = stored_types(snapshot) if requested else {}, {}
    for name, values in requested.items():
        role = Role("value", [name])
        items = Items.found_by(snapshot.rows_of, snapshot.items)
        column = to_column(load(values, name, role), role, items)
        frame_index = snapshot.record["frame_index"]
        if column.keys is None or (column.index_keys and len(column) == snapshot.items):
            all_ids = _all_ids(snapshot)
            column = replace(match(column, all_ids, role, frame_index), keys=all_ids)
        elif column.index_keys and frame_index:
            check_row_numbers(column, _all_ids(snapshot), frame_index)
        column = without_repeats(column, role)
        assert column.keys is not None
        ids = column.keys.to_numpy(zero_copy_only=False)
        rows = find_ids(ids, snapshot.rows_of)
        known = rows >= 0
        if not known.all():
            count, first = (~known).sum(), ids[~known][0]
            log.warning(f"{name}: {count:,} ids are not in the store, such as {first!r}")
        for field, own in _fields(name, column.take(pa.array(np.flatnonzero(known)))):
            if field not in types:
                raise LcmdError(f"attributes: the store has {', '.join(types)}, and not {field}")
            attribute = to_attribute(field, own, types[field], partial(_id_at, ids[known]))
            assigned[field] = rows[known], attribute
    return assigned


def _all_ids(snapshot: Snapshot) -> pa.Array:
    return pa.array(snapshot.ids_of(snapshot.input_order()), TEXT)
