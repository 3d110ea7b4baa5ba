"""What each of Arrow's types can hold, and its values as text or as rows of numbers."""

import re
import uuid
from enum import Enum, auto
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from lcmd_dask.errors import LcmdError

# All that is not a number where Python, NumPy, PyTorch or PostgreSQL prints a vector.
_PUNCTUATION = r"np\.\w+\(|tensor\(|array\(|dtype=[\w.]+|[\]\[(){},;]"
_PRINTED_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan|inf)|\.\.\.", re.I)
_FEWEST_UNBRACKETED = 4


class Kind(Enum):
    FLOAT = auto()
    WHOLE = auto()
    # Truth values and decimals, which are more often about an item than part of its vector.
    QUANTITY = auto()
    TEXT = auto()
    BYTES = auto()
    VECTOR = auto()
    # A struct of numbers alone, such as a box.
    RECORD = auto()
    NESTED = auto()
    OTHER = auto()


def is_list(kind: pa.DataType) -> bool:
    lists = pa.ListType | pa.LargeListType | pa.FixedSizeListType
    views = pa.ListViewType | pa.LargeListViewType
    return isinstance(kind, lists | views) and not types.is_map(kind)


def _is_uuid(kind: pa.DataType) -> bool:
    return getattr(kind, "extension_name", "") == "arrow.uuid"


def _vector_field(kind: pa.StructType) -> str | None:
    """Spark's vectors have a type, a size and indices beside their values."""
    lists = {field.name for field in kind if kind_of(field.type) is Kind.VECTOR}
    if "indices" in lists:
        return "values" if lists == {"indices", "values"} and "size" in kind.names else None
    return lists.pop() if len(lists) == 1 else None


def kind_of(kind: pa.DataType) -> Kind:
    numbers = Kind.FLOAT, Kind.WHOLE, Kind.QUANTITY
    if isinstance(kind, pa.BaseExtensionType):
        return Kind.TEXT if _is_uuid(kind) else kind_of(kind.storage_type)
    if types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        return kind_of(kind.value_type)
    if is_list(kind):
        return Kind.VECTOR if kind_of(kind.value_type) in (*numbers, Kind.VECTOR) else Kind.NESTED
    if types.is_struct(kind) and _vector_field(kind):
        return Kind.VECTOR
    if types.is_struct(kind) and len(kind) > 1 and all(kind_of(f.type) in numbers for f in kind):
        return Kind.RECORD
    tests = {
        Kind.NESTED: types.is_nested(kind),
        Kind.FLOAT: types.is_floating(kind),
        Kind.WHOLE: types.is_integer(kind) or (types.is_decimal(kind) and not kind.scale),
        Kind.QUANTITY: types.is_boolean(kind) or types.is_decimal(kind),
        Kind.TEXT: "string" in str(kind),
        Kind.BYTES: "binary" in str(kind),
    }
    return next((found for found, holds in tests.items() if holds), Kind.OTHER)


def unwrapped(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """The values themselves, without an encoding or an extension."""
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if _is_uuid(kind := column.type):
        return pa.array([b and str(uuid.UUID(bytes=b)) for b in column.storage.to_pylist()], "utf8")
    if isinstance(kind, pa.BaseExtensionType):
        return unwrapped(column.storage)
    if types.is_dictionary(kind):
        return unwrapped(column.dictionary).take(column.indices)
    if types.is_run_end_encoded(kind):
        return unwrapped(pc.run_end_decode(column))
    plain = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    return column.cast(plain[kind]) if kind in plain else column


def as_text(column: pa.Array | pa.ChunkedArray, origin: str, what: str, first: int = 0) -> Any:
    """A column of ids as strings. It starts at row `first` of its file."""
    column = unwrapped(column)
    if types.is_struct(column.type) and "path" in column.type.names:
        column = pc.struct_field(column, "path")
    if (absent := column.is_null(nan_is_null=True)).true_count:
        raise LcmdError(f"{origin}: row {first + pc.index(absent, True).as_py()} has no {what}")
    if types.is_nested(column.type):
        raise LcmdError(f"{origin}: its {what}s are of the type {column.type}, not text or numbers")
    if kind_of(column.type) is Kind.BYTES:
        column = pa.array([each.decode(errors="backslashreplace") for each in column.to_pylist()])
    return column.cast(pa.large_string())


def as_values(column: Any, origin: str) -> np.ndarray:
    """An attribute as text, with "" for no value. Equal values share one string."""
    try:
        if not isinstance(column, pa.Array | pa.ChunkedArray):
            column = pa.array(column, from_pandas=True)
        if types.is_floating((column := unwrapped(column)).type):
            column = pc.if_else(pc.is_nan(column), None, column)
        texts = pc.utf8_trim_whitespace(column.cast(pa.large_string())).fill_null("")
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise LcmdError(
            f"{origin}: an attribute needs one number, text, truth value or time for each item, "
            "all of one kind"
        ) from error
    coded = texts.dictionary_encode()
    return coded.dictionary.to_numpy(zero_copy_only=False)[coded.indices.to_numpy()]


def is_printed_vector(text: str) -> bool:
    """Whether a cell is a list of numbers, such as [0.1, 0.2] or 0.1 0.2 0.3 0.4."""
    words = re.sub(_PUNCTUATION, " ", text[:400]).split()[: -1 if len(text) > 400 else None]
    if re.match(r"\s*(tensor\(|array\()?[\[{]", text):
        enough = len(words) > 0
    else:
        enough = len(words) >= _FEWEST_UNBRACKETED and "." in text
    return enough and all(map(_PRINTED_NUMBER.fullmatch, words))


def as_numbers(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """NaN stands for no value."""
    column = unwrapped(column)
    if types.is_decimal(column.type) or (column.null_count and types.is_boolean(column.type)):
        column = column.cast(pa.float64())
    return column.to_numpy(zero_copy_only=False)


def _parsed(texts: pa.Array, origin: str) -> pa.Array:
    spaced = pc.utf8_trim_whitespace(pc.replace_substring_regex(texts, _PUNCTUATION, " "))
    if pc.any(pc.match_substring(spaced, "...")).as_py():
        raise LcmdError(
            f"{origin}: its vectors were shortened with '...' as they were printed: "
            "save them as lists, or in Parquet"
        )
    words = pc.utf8_split_whitespace(pc.if_else(pc.equal(spaced, ""), None, spaced))
    try:
        return words.cast(pa.large_list(pa.float64()))
    except pa.ArrowInvalid as error:
        raise LcmdError(f"{origin}: a vector has something other than numbers: {error}") from error


def _flattened(lists: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """How many numbers each row has, at any depth, and all of them."""
    ends = np.arange(len(lists) + 1)
    while is_list(lists.type):
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
        ends, lists = np.r_[0, lengths.cumsum()][ends], unwrapped(lists.flatten())
    return np.diff(ends), as_numbers(lists)


def _of_sparse(vectors: pa.Array, origin: str) -> tuple[np.ndarray, np.ndarray]:
    counts, values = _flattened(pc.struct_field(vectors, "values"))
    listed, indices = _flattened(pc.struct_field(vectors, "indices"))
    sizes = pc.struct_field(vectors, "size")
    sparse = sizes.is_valid().to_numpy(zero_copy_only=False)
    lengths = np.where(sparse, sizes.fill_null(0).to_numpy(), counts)
    fits = np.array_equal(listed, counts * sparse) and 0 <= lengths.min() <= lengths.max() < 2**24
    if not fits or ((indices < 0) | (indices >= lengths.repeat(listed))).any():
        raise LcmdError(f"{origin}: a sparse vector's indices do not fit its values or its size")
    places = np.arange(len(values)) - (counts.cumsum() - counts).repeat(counts)
    places[sparse.repeat(counts)] = indices
    dense = np.zeros(lengths.sum(), values.dtype)
    dense[places + (lengths.cumsum() - lengths).repeat(counts)] = values
    return lengths, dense


def vectors_in(column: pa.Array | pa.ChunkedArray, origin: str) -> tuple[np.ndarray, np.ndarray]:
    """For a column with a vector in each cell: their lengths, and all their numbers."""
    column = unwrapped(column)
    if (kind := kind_of(column.type)) is Kind.TEXT:
        return _flattened(_parsed(column, origin))
    if kind is Kind.RECORD:
        values = np.column_stack(list(map(as_numbers, column.flatten())))
        return np.full(len(values), values.shape[1]), values.ravel()
    if types.is_struct(column.type):
        if "indices" in column.type.names and len(column):
            return _of_sparse(column, origin)
        return vectors_in(pc.struct_field(column, _vector_field(column.type)), origin)
    return _flattened(column)


def as_rows(columns: list[Any], width: int, origin: str, first: int) -> np.ndarray:
    """From a column for each dimension, or one of vectors. They start at row `first`."""
    if kind_of(columns[0].type) in (Kind.FLOAT, Kind.WHOLE, Kind.QUANTITY):
        return np.column_stack(list(map(as_numbers, columns)))
    lengths, values = vectors_in(columns[0], origin)
    for row in np.flatnonzero(lengths != width)[:1]:
        raise LcmdError(
            f"{origin}: row {first + row} has {lengths[row]} values, but row 0 has {width}"
        )
    return values.reshape(len(lengths), width)
