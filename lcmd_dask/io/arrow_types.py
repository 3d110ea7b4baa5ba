"""Classify Arrow types, and normalise Arrow arrays.

Arrow has many encodings of the same values. The readers use `column_kind` to tell what a column
could hold, and `clean_array` to bring it to one plain encoding before they look at the values.
"""

import uuid
from enum import Enum, auto

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from lcmd_dask.errors import LcmdError

# The type of all text that the readers return. Its 64-bit offsets allow more than 2 GiB.
ARROW_TEXT = pa.large_string()
# Above these, a float cannot tell one whole number from the next.
_MAX_EXACT_WHOLE = {pa.float32(): 2**24, pa.float64(): 2**53}


class ColumnKind(Enum):
    """What a column holds, as far as it matters for choosing the ids and the vectors."""

    FLOAT = auto()
    INTEGER = auto()
    # Booleans and decimals, which are more often metadata than components of a vector.
    QUANTITY = auto()
    TEXT = auto()
    BYTES = auto()
    VECTOR = auto()
    # A struct of numbers alone, such as a bounding box.
    RECORD = auto()
    NESTED = auto()
    OTHER = auto()


NUMERIC_KINDS = ColumnKind.FLOAT, ColumnKind.INTEGER, ColumnKind.QUANTITY


def is_list_type(dtype: pa.DataType) -> bool:
    """Return whether a type is any of Arrow's lists. A map does not count."""
    lists = pa.ListType | pa.LargeListType | pa.FixedSizeListType
    views = pa.ListViewType | pa.LargeListViewType
    return isinstance(dtype, lists | views) and not types.is_map(dtype)


def _is_uuid(dtype: pa.DataType) -> bool:
    return getattr(dtype, "extension_name", "") == "arrow.uuid"


def vector_field(dtype: pa.StructType) -> str | None:
    """Return the name of the field that holds a struct's vector, or None."""
    lists = {field.name for field in dtype if column_kind(field.type) is ColumnKind.VECTOR}
    if "indices" in lists:  # Spark's vectors are structs with a size, indices and values.
        return "values" if lists == {"indices", "values"} and "size" in dtype.names else None
    return lists.pop() if len(lists) == 1 else None


def column_kind(dtype: pa.DataType) -> ColumnKind:
    """Classify an Arrow type, looking through dictionary, run-end and extension types."""
    if isinstance(dtype, pa.BaseExtensionType):
        return ColumnKind.TEXT if _is_uuid(dtype) else column_kind(dtype.storage_type)
    if types.is_dictionary(dtype) or types.is_run_end_encoded(dtype):
        return column_kind(dtype.value_type)
    if is_list_type(dtype):
        of_numbers = column_kind(dtype.value_type) in (*NUMERIC_KINDS, ColumnKind.VECTOR)
        return ColumnKind.VECTOR if of_numbers else ColumnKind.NESTED
    if types.is_struct(dtype):
        if vector_field(dtype):
            return ColumnKind.VECTOR
        if len(dtype) > 1 and all(column_kind(field.type) in NUMERIC_KINDS for field in dtype):
            return ColumnKind.RECORD
    is_whole_decimal = types.is_decimal(dtype) and not dtype.scale
    tests = {
        ColumnKind.NESTED: types.is_nested(dtype),
        ColumnKind.FLOAT: types.is_floating(dtype),
        ColumnKind.INTEGER: types.is_integer(dtype) or is_whole_decimal,
        ColumnKind.QUANTITY: types.is_boolean(dtype) or types.is_decimal(dtype),
        ColumnKind.TEXT: "string" in str(dtype),
        ColumnKind.BYTES: "binary" in str(dtype),
    }
    return next((kind for kind, holds in tests.items() if holds), ColumnKind.OTHER)


def to_plain_array(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return the values as one array, decoding dictionary, run-end, view and extension types."""
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    dtype = values.type
    if _is_uuid(dtype):
        raw = values.storage.to_pylist()
        return pa.array([data and str(uuid.UUID(bytes=data)) for data in raw], ARROW_TEXT)
    if isinstance(dtype, pa.BaseExtensionType):
        return to_plain_array(values.storage)
    if types.is_dictionary(dtype):
        return to_plain_array(values.dictionary).take(values.indices)
    if types.is_run_end_encoded(dtype):
        return to_plain_array(pc.run_end_decode(values))
    plain = {pa.string_view(): ARROW_TEXT, pa.binary_view(): pa.large_binary()}
    return values.cast(plain[dtype]) if dtype in plain else values


def clean_array(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return the values as a plain array in which NaN is null, and bytes are decoded to text."""
    values = to_plain_array(values)
    kind = column_kind(values.type)
    if kind is ColumnKind.FLOAT:
        if types.is_float16(values.type):
            values = values.cast(pa.float32())
        return pc.if_else(pc.is_nan(values), None, values)
    if kind is ColumnKind.BYTES:
        raw = values.to_pylist()
        return pa.array(
            [data and data.decode(errors="backslashreplace") for data in raw], ARROW_TEXT
        )
    if types.is_interval(values.type):
        return pa.array([interval and str(interval) for interval in values.to_pylist()], ARROW_TEXT)
    return values.cast(ARROW_TEXT) if kind is ColumnKind.TEXT else values


def first_true(mask: pa.Array) -> int | None:
    """Return the position of the first true value, or None."""
    position = pc.index(mask, True).as_py()
    return None if position < 0 else position


def all_match(texts: pa.Array, pattern: str) -> bool:
    """Return whether every text that is not null matches a regular expression."""
    return pc.all(pc.match_substring_regex(texts, pattern), min_count=0).as_py()


def to_name_texts(values: pa.Array, origin: str) -> pa.Array:
    """Convert an array from `clean_array` to ids or labels. Nulls stay, and 3.0 becomes "3"."""
    if types.is_struct(values.type) and "path" in values.type.names:
        # Hugging Face keeps an image as a struct of its bytes and its path.
        values = clean_array(pc.struct_field(values, "path"))
    if types.is_nested(values.type):
        raise LcmdError(f"{origin}: holds values of the type {values.type}, not text or numbers")
    if types.is_boolean(values.type):
        return pc.if_else(values, "True", "False").cast(ARROW_TEXT)
    if not types.is_floating(values.type):
        return values.cast(ARROW_TEXT)
    inexact_row = first_true(pc.greater(pc.abs(values), float(_MAX_EXACT_WHOLE[values.type])))
    if inexact_row is not None:
        raise LcmdError(
            f"{origin}: {values[inexact_row]} is a float too large to be an exact id or label: "
            "give integers or text"
        )
    as_integers = values.cast(pa.int64(), safe=False).cast(ARROW_TEXT)
    return pc.if_else(pc.equal(pc.floor(values), values), as_integers, values.cast(ARROW_TEXT))
