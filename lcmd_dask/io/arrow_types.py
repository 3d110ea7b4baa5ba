"""Arrow's types, grouped by what they can hold, and their values as text."""

import uuid
from enum import Enum, auto

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from lcmd_dask.errors import LcmdError

TEXT = pa.large_string()
# Above these, a float cannot tell one whole number from the next.
_MAX_EXACT_WHOLE = {pa.float32(): 2**24, pa.float64(): 2**53}


class Kind(Enum):
    FLOAT = auto()
    INTEGER = auto()
    # Truth values and decimals, which are more often about an item than part of its vector.
    QUANTITY = auto()
    TEXT = auto()
    BYTES = auto()
    VECTOR = auto()
    # A struct of numbers alone, such as a bounding box.
    RECORD = auto()
    NESTED = auto()
    OTHER = auto()


NUMERIC_KINDS = Kind.FLOAT, Kind.INTEGER, Kind.QUANTITY


def is_list(dtype: pa.DataType) -> bool:
    lists = pa.ListType | pa.LargeListType | pa.FixedSizeListType
    views = pa.ListViewType | pa.LargeListViewType
    return isinstance(dtype, lists | views) and not types.is_map(dtype)


def _is_uuid(dtype: pa.DataType) -> bool:
    return getattr(dtype, "extension_name", "") == "arrow.uuid"


def vector_field(dtype: pa.StructType) -> str | None:
    """Return the field that holds a struct's vector. Spark's also have a size and indices."""
    lists = {field.name for field in dtype if kind_of(field.type) is Kind.VECTOR}
    if "indices" in lists:
        return "values" if lists == {"indices", "values"} and "size" in dtype.names else None
    return lists.pop() if len(lists) == 1 else None


def kind_of(dtype: pa.DataType) -> Kind:
    if isinstance(dtype, pa.BaseExtensionType):
        return Kind.TEXT if _is_uuid(dtype) else kind_of(dtype.storage_type)
    if types.is_dictionary(dtype) or types.is_run_end_encoded(dtype):
        return kind_of(dtype.value_type)
    if is_list(dtype):
        of_numbers = kind_of(dtype.value_type) in (*NUMERIC_KINDS, Kind.VECTOR)
        return Kind.VECTOR if of_numbers else Kind.NESTED
    if types.is_struct(dtype):
        if vector_field(dtype):
            return Kind.VECTOR
        if len(dtype) > 1 and all(kind_of(field.type) in NUMERIC_KINDS for field in dtype):
            return Kind.RECORD
    tests = {
        Kind.NESTED: types.is_nested(dtype),
        Kind.FLOAT: types.is_floating(dtype),
        Kind.INTEGER: types.is_integer(dtype) or (types.is_decimal(dtype) and not dtype.scale),
        Kind.QUANTITY: types.is_boolean(dtype) or types.is_decimal(dtype),
        Kind.TEXT: "string" in str(dtype),
        Kind.BYTES: "binary" in str(dtype),
    }
    return next((kind for kind, holds in tests.items() if holds), Kind.OTHER)


def decoded(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return the values as one array, without any dictionary, run, view or extension type."""
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    dtype = values.type
    if _is_uuid(dtype):
        raw = values.storage.to_pylist()
        return pa.array([data and str(uuid.UUID(bytes=data)) for data in raw], TEXT)
    if isinstance(dtype, pa.BaseExtensionType):
        return decoded(values.storage)
    if types.is_dictionary(dtype):
        return decoded(values.dictionary).take(values.indices)
    if types.is_run_end_encoded(dtype):
        return decoded(pc.run_end_decode(values))
    plain = {pa.string_view(): TEXT, pa.binary_view(): pa.large_binary()}
    return values.cast(plain[dtype]) if dtype in plain else values


def cleaned(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return `decoded` values in which NaN is null and bytes are text."""
    values = decoded(values)
    kind = kind_of(values.type)
    if kind is Kind.FLOAT:
        if types.is_float16(values.type):
            values = values.cast(pa.float32())
        return pc.if_else(pc.is_nan(values), None, values)
    if kind is Kind.BYTES:
        raw = values.to_pylist()
        return pa.array([data and data.decode(errors="backslashreplace") for data in raw], TEXT)
    if types.is_interval(values.type):
        return pa.array([each and str(each) for each in values.to_pylist()], TEXT)
    return values.cast(TEXT) if kind is Kind.TEXT else values


def first_true(marks: pa.Array) -> int | None:
    """Return the position of the first true value, or None."""
    position = pc.index(marks, True).as_py()
    return None if position < 0 else position


def all_match(texts: pa.Array, pattern: str) -> bool:
    """Whether every text that is not null matches a regular expression."""
    return pc.all(pc.match_substring_regex(texts, pattern), min_count=0).as_py()


def to_names(values: pa.Array, origin: str) -> pa.Array:
    """Return `cleaned` values as the text of ids or labels. Nulls stay, and 3.0 becomes "3"."""
    if types.is_struct(values.type) and "path" in values.type.names:
        # Hugging Face keeps an image as a struct of its bytes and its path.
        values = cleaned(pc.struct_field(values, "path"))
    if types.is_nested(values.type):
        raise LcmdError(f"{origin}: holds values of the type {values.type}, not text or numbers")
    if types.is_boolean(values.type):
        return pc.if_else(values, "True", "False").cast(TEXT)
    if not types.is_floating(values.type):
        return values.cast(TEXT)
    rounded = first_true(pc.greater(pc.abs(values), float(_MAX_EXACT_WHOLE[values.type])))
    if rounded is not None:
        raise LcmdError(
            f"{origin}: {values[rounded]} is a float too large to be an exact id or label: "
            "give integers or text"
        )
    whole = values.cast(pa.int64(), safe=False).cast(TEXT)
    return pc.if_else(pc.equal(pc.floor(values), values), whole, values.cast(TEXT))
