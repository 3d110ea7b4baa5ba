"""Gather the attributes of a collection, and read those of a store."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa

from lcmd_dask.errors import LcmdError
from lcmd_dask.images.annotations import read_image_annotation
from lcmd_dask.io import formats
from lcmd_dask.io.arrow_types import ARROW_TEXT, clean_array
from lcmd_dask.io.attributes import (
    Attribute,
    AttributeType,
    attribute_from_untyped_texts,
    to_attribute,
)
from lcmd_dask.io.columns import NamedColumn, data_column_positions, load_argument, to_column
from lcmd_dask.io.files import ensure_unchanged
from lcmd_dask.io.headings import ID_ROLE, ColumnRole, find_headings, normalise_heading
from lcmd_dask.io.matching import (
    KeyTargets,
    align_column_to_ids,
    check_row_numbers,
    deduplicate_keys,
    find_ids,
    row_number_ids,
)
from lcmd_dask.io.objects import has_columns, is_location
from lcmd_dask.io.tables import Column, InputTable, is_records
from lcmd_dask.pipeline.collection import Collection, ImageInput
from lcmd_dask.store import Snapshot

log = logging.getLogger(__name__)

_MAX_ATTRIBUTES = 256
# By name, the values of each attribute in any form, or None if they are a column of the inputs.
AttributeRequests = dict[str, Any]


def _is_table(attributes: Any) -> bool:
    """Text is the name of a column, unless it has the suffix of a table."""
    if isinstance(attributes, str):
        return isinstance(formats.format_of(attributes), formats.TableFormat)
    return is_location(attributes) or has_columns(attributes) or is_records(attributes)


def _table_columns(table: Any, wanted: Sequence[str]) -> AttributeRequests:
    """Return those of the `wanted` columns that a table has, or all but its ids."""
    loaded = load_argument(table, "attributes", ColumnRole("attribute", wanted))
    data = loaded.data
    if not isinstance(data, InputTable):
        raise LcmdError(f"{loaded.origin}: is not a table of ids and attributes")
    key = data.find_ids()
    own = [data.names[n] for n in data_column_positions(data) if n != key and data.names[n]]
    names = [name for name in wanted if find_headings([name, name.partition(".")[0]], own)]
    if not (names if wanted else own):
        others = f"any of: {', '.join(wanted)}" if wanted else "the attributes' names"
        raise LcmdError(f"{loaded.origin}: needs a header with id and {others}")
    return {name: replace(loaded, name=name) for name in names or own}


def parse_build_attributes(attributes: Any) -> AttributeRequests:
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
        if not (isinstance(name, str) and normalise_heading(name) and name.isprintable()):
            raise LcmdError(f"`attributes={name!r}`: give the name of a column")
    if len({normalise_heading(name) for name in names}) < len(names):
        raise LcmdError(f"`attributes`: a column is named twice among {', '.join(names)}")
    if len(names) > _MAX_ATTRIBUTES:
        raise LcmdError(f"`attributes`: {len(names):,} were given; the limit is {_MAX_ATTRIBUTES}")
    return dict(attributes) if isinstance(attributes, Mapping) else dict.fromkeys(names)


def parse_update_attributes(snapshot: Snapshot, attributes: Any) -> AttributeRequests:
    """Interpret the `attributes` of an update: new values for some of the store's attributes."""
    stored = list(snapshot.attribute_tables)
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
        f"({', '.join(stored) or 'none'}): to keep others, index the collection again with `attributes` "
        "or a job file"
    )


def _fields(name: str, column: Column) -> Iterator[tuple[str, Column]]:
    """Yield a column under its name. A struct gives each of its fields, as `metadata.kind`."""
    if not pa.types.is_struct(column.values.type):
        yield name, column
        return
    for field, values in zip(column.values.type.names, column.values.flatten(), strict=True):
        yield from _fields(f"{name}.{field}", replace(column, values=clean_array(values)))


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
            column = read_image_annotation(each.source, name)
        else:
            with ensure_unchanged(each.source.stamps):
                column = None if each.source.table is None else each.source.table.column(name)
        if column is not None:
            return _for_items(column, each.item_rows, collection.count)
    table = load_argument(
        ids.table if isinstance(ids, NamedColumn) else ids, "ids", replace(ID_ROLE, headings=[name])
    ).data
    column = table.column(name) if isinstance(table, InputTable) else None
    if column is None:
        raise LcmdError(
            f"{collection.origin}: has no column for the attribute {name!r}, and neither has "
            "another input or the table of `ids`"
        )
    return _for_items(column, None, collection.count)


def attach_attributes(
    collection: Collection,
    requested: AttributeRequests,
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
            return row_number_ids(collection.count, first_id)
        return pa.array(collection.ids, ARROW_TEXT, size=collection.count)

    attributes = {}
    for name, values in requested.items():
        if values is None:
            column = _input_column(collection, ids, name)
        else:
            role = ColumnRole("value", [name])
            column = to_column(
                load_argument(values, name, role), role, KeyTargets.from_ids(items())
            )
            column = align_column_to_ids(column, items(), role, collection.frame_index)
        for field, own in _fields(name, column):
            dtype = (stored or {}).get(field)
            attributes[field] = to_attribute(field, own, dtype, lambda row: items()[row].as_py())
    return replace(collection, attributes=attributes)


def attach_update_attributes(
    collection: Collection, snapshot: Snapshot, given: AttributeRequests, ids: Any, whole: bool
) -> Collection:
    """Return an update's items with all the store's attributes, `given` or from their inputs."""
    # The fields of a struct may be given together, under the struct's name.
    from_inputs = [
        name for name in snapshot.attribute_tables if name.rpartition(".")[0] not in given
    ]
    requested, types = dict.fromkeys(from_inputs) | given, stored_attribute_types(snapshot, whole)
    first_id = 0 if whole else snapshot.record["next_id"] or 0
    found = attach_attributes(collection, requested, ids, types, first_id).attributes
    if not found.keys() >= snapshot.attribute_tables.keys():
        raise LcmdError(f"attributes: new items need all of {', '.join(snapshot.attribute_tables)}")
    return replace(collection, attributes={name: found[name] for name in snapshot.attribute_tables})


def read_stored_attribute(
    snapshot: Snapshot, name: str, offered: AttributeType | None = None
) -> Attribute:
    """Read the whole of an attribute. A row that has been removed has no value.

    If the store has recorded no type for it, it is read as the type that an update has `offered`.
    """
    texts = np.where(snapshot.live_mask(), snapshot[snapshot.attribute_tables[name]].read(), "")
    record = snapshot.record["attribute_types"][name]
    if record is None:
        return attribute_from_untyped_texts(texts, offered)
    return Attribute(AttributeType.from_record(record), texts)


def stored_attribute_types(
    snapshot: Snapshot, whole_collection: bool = False
) -> dict[str, AttributeType | None]:
    """Return the type that an update's values must fit, for each of a store's attributes.

    If the store has recorded none, a `whole` collection brings its own, which None stands for.
    """

    def type_of(name: str, record: dict[str, Any] | None) -> AttributeType | None:
        if record is not None:
            return AttributeType.from_record(record)
        return None if whole_collection else read_stored_attribute(snapshot, name).type

    return {name: type_of(name, own) for name, own in snapshot.record["attribute_types"].items()}


def _id_at(ids: np.ndarray, row: int) -> str:
    return ids[row]


def resolve_attribute_assignments(
    snapshot: Snapshot, requested: AttributeRequests
) -> dict[str, tuple[np.ndarray, Attribute]]:
    """Return new values for some of a store's items, by attribute, each with the items' rows."""
    types, assigned = stored_attribute_types(snapshot) if requested else {}, {}
    for name, values in requested.items():
        role = ColumnRole("value", [name])
        items = KeyTargets.from_lookup(snapshot.ids_to_rows, snapshot.n_items)
        column = to_column(load_argument(values, name, role), role, items)
        frame_index = snapshot.record["frame_index"]
        if column.keys is None or (column.index_keys and len(column) == snapshot.n_items):
            all_ids = _all_ids(snapshot)
            column = replace(align_column_to_ids(column, all_ids, role, frame_index), keys=all_ids)
        elif column.index_keys and frame_index:
            check_row_numbers(column, _all_ids(snapshot), frame_index)
        column = deduplicate_keys(column, role)
        assert column.keys is not None
        ids = column.keys.to_numpy(zero_copy_only=False)
        rows = find_ids(ids, snapshot.ids_to_rows)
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
    return pa.array(snapshot.rows_to_ids(snapshot.input_order()), ARROW_TEXT)
