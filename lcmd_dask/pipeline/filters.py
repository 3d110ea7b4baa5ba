"""The items that pass `where` and `allowed`."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping
from decimal import Context, Decimal
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from lcmd_dask.errors import LcmdError
from lcmd_dask.io import formats, text_values
from lcmd_dask.io.arrow_types import ARROW_TEXT, first_true, is_list_type
from lcmd_dask.io.attributes import EXACT_NUMBER_TYPE, Attribute, decode_attribute_texts
from lcmd_dask.io.columns import id_array, read_id_set
from lcmd_dask.io.headings import find_headings
from lcmd_dask.io.matching import KeyTargets, find_ids
from lcmd_dask.io.tables import Column
from lcmd_dask.neighbours.search import RowFilter
from lcmd_dask.pipeline.item_attributes import read_stored_attribute
from lcmd_dask.store import Snapshot

_COMPARISONS = {"<": pc.less, "<=": pc.less_equal, ">": pc.greater, ">=": pc.greater_equal}
_COMBINATIONS = {"$or": np.logical_or, "$and": np.logical_and}
_MAX_DEPTH = 16
# A service sends the same few filters again and again.
_FILTERS_CACHED = 16

_BOOLEANS, _NUMBERS, _TIMES, _TEXT = "true or false", "numbers", "times", "text"
_TICKS_PER_SECOND = {"s": 0, "ms": 3, "us": 6, "ns": 9}  # As powers of ten.
_DECIMALS = Context(prec=EXACT_NUMBER_TYPE.precision)
_LARGEST, _SMALLEST = Decimal("1e45"), Decimal(f"1e-{EXACT_NUMBER_TYPE.scale}")


def _family(dtype: pa.DataType) -> str:
    if types.is_boolean(dtype):
        return _BOOLEANS
    if types.is_integer(dtype) or types.is_floating(dtype) or types.is_decimal(dtype):
        return _NUMBERS
    return _TIMES if types.is_timestamp(dtype) or types.is_date(dtype) else _TEXT


def _exact(numbers: Iterable[Any], exponent: int = 0) -> pa.Array:
    """Return numbers, times a power of ten, as decimals in which no integer is rounded."""

    def fitted(number: Any) -> Decimal:
        clipped = max(min(Decimal(number), _LARGEST), _LARGEST.copy_negate())
        return clipped.scaleb(exponent, _DECIMALS).quantize(_SMALLEST, context=_DECIMALS)

    return pa.array([None if each is None else fitted(each) for each in numbers], EXACT_NUMBER_TYPE)


def _comparable(values: pa.Array) -> pa.Array:
    """Return values in the form in which they are compared. Times become counts of their unit."""
    if types.is_date(values.type):
        values = values.cast(pa.timestamp("s"))
    if types.is_timestamp(values.type):
        values = values.cast(pa.int64())
    if types.is_integer(values.type) or types.is_decimal(values.type):
        return values.cast(EXACT_NUMBER_TYPE)
    if types.is_floating(values.type):
        return pc.add(values, pa.scalar(0, values.type))  # So that −0 is 0.
    return (
        values
        if types.is_boolean(values.type)
        else pc.utf8_normalize(values.cast(ARROW_TEXT), "NFD")
    )


def _parse_like(texts: pa.Array, dtype: pa.DataType, origin: str) -> pa.Array:
    """Parse text so that it compares with `_comparable` values of a type. Other text is null."""
    family = _family(dtype)
    if family == _TEXT:
        return _comparable(texts)
    if family == _BOOLEANS:
        return text_values.parse_booleans(texts, digits=True)
    if family == _TIMES:
        times = text_values.parse_times(texts)
        exponent = (
            _TICKS_PER_SECOND[getattr(dtype, "unit", "s")] - _TICKS_PER_SECOND[times.type.unit]
        )
        return _exact(times.cast(pa.int64()).to_pylist(), exponent)
    flags = text_values.parse_booleans(texts).cast(pa.int8()).cast(ARROW_TEXT)
    numbers = pc.coalesce(text_values.parse_numbers(texts, origin), flags)
    return (
        _comparable(numbers.cast(dtype))
        if types.is_floating(dtype)
        else _exact(numbers.to_pylist())
    )


# The types that text is read as, when it is compared with something other than text.
_READ_AS = {_BOOLEANS: pa.bool_(), _NUMBERS: pa.int64(), _TIMES: pa.timestamp("ns")}


class AttributeFilter:
    """Tests conditions on the distinct values of an attribute, or on the tags in its lists."""

    def __init__(self, name: str, attribute: Attribute) -> None:
        self._origin, self._from_text = f"`where` {name}", attribute.type.from_text
        coded = text_values.nullify_words(
            pa.array(attribute.texts, ARROW_TEXT), ("",)
        ).dictionary_encode()
        # Each row has the code of a distinct value. The last code stands for no value.
        self._count = len(coded.dictionary)
        self._codes = coded.indices.fill_null(self._count).to_numpy()
        self._values = decode_attribute_texts(coded.dictionary, attribute.type.dtype)
        self._owners = np.arange(self._count)
        if is_list_type(self._values.type):
            self._owners = pc.list_parent_indices(self._values).to_numpy()
            self._values = self._values.flatten()
        self._dtype = self._values.type
        self._is_text = _family(self._dtype) == _TEXT
        self._parsed_text: dict[str, pa.Array] = {}

    @cached_property
    def _comparable(self) -> pa.Array:
        return _comparable(self._values)

    @cached_property
    def _is_missing_word(self) -> pa.Array:
        words = text_values.MISSING_WORDS if self._from_text and self._is_text else ()
        return pc.is_in(self._values.cast(ARROW_TEXT), pa.array(words, ARROW_TEXT))

    def _text_as(self, family: str) -> pa.Array:
        if family not in self._parsed_text:
            texts = self._values.cast(ARROW_TEXT)
            self._parsed_text[family] = _parse_like(texts, _READ_AS[family], self._origin)
        return self._parsed_text[family]

    def _operands(self, given: Any) -> tuple[pa.Array, str]:
        """Return one value or several as text, with null for no value; and their family."""
        several = isinstance(given, Iterable) and not isinstance(given, str | bytes)
        values = Column.from_values(given if several else [given], self._origin).values
        if types.is_nested(values.type):
            raise LcmdError(f"{self._origin}: give a value or a list of values, not {given!r}")
        family = _family(values.type)
        if types.is_timestamp(values.type):
            values = values.cast(pa.timestamp(values.type.unit))
        texts = pc.utf8_trim_whitespace(values.cast(ARROW_TEXT))
        return text_values.nullify_words(texts, ("",)), family

    def _parse_operands(self, texts: pa.Array) -> pa.Array:
        parsed = _parse_like(texts, self._dtype, self._origin)
        if parsed.null_count and len(self._values):
            raise LcmdError(
                f"{self._origin}: it holds {_family(self._dtype)}, such as "
                f"{self._values.cast(ARROW_TEXT)[0].as_py()!r}, and was given "
                f"{texts[first_true(parsed.is_null())].as_py()!r}"
            )
        return parsed

    def _require_text_is(self, family: str, condition: str) -> None:
        odd = first_true(pc.and_not(self._text_as(family).is_null(), self._is_missing_word))
        if odd is not None:
            raise LcmdError(
                f"{self._origin}: {condition} needs plain numbers or times like 2024-12-31, "
                f"and it holds text, such as {self._values[odd].as_py()!r}"
            )

    def _codes_with(self, marks: pa.Array, no_value: bool = False) -> np.ndarray:
        """Mark the codes of which any value or tag is marked."""
        codes = np.zeros(self._count + 1, bool)
        codes[self._owners[marks.fill_null(False).to_numpy(zero_copy_only=False)]] = True
        codes[-1] = no_value
        return codes

    def _text_equal_to(self, operands: pa.Array, family: str) -> pa.Array:
        """Mark the texts that spell one of these truth values, numbers or times."""
        if family == _TIMES:
            self._require_text_is(family, "a time")
        elif self._text_as(family).null_count == len(self._values) > 0:
            raise LcmdError(
                f"{self._origin}: it holds text, such as {self._values[0].as_py()!r}, and was "
                f"given {family}"
            )
        parsed = _parse_like(operands, _READ_AS[family], self._origin).drop_null()
        marks = pc.is_in(self._text_as(family), parsed)
        padded = first_true(pc.and_(marks, pc.match_substring_regex(self._comparable, r"^0\d+$")))
        if padded is not None:
            code = self._values[padded].as_py()
            raise LcmdError(f"{self._origin}: it holds codes such as {code!r}: give that as text")
        return marks

    def _equal(self, given: Any) -> np.ndarray:
        operands, family = self._operands(given)
        if self._from_text and self._dtype != pa.string():
            operands = text_values.nullify_words(operands)  # The file's `NA` became no value.
        texts, wants_none = operands.drop_null(), bool(operands.null_count)
        marks = pc.is_in(self._comparable, self._parse_operands(texts).drop_null())
        if self._is_text and family != _TEXT:
            marks = pc.or_(marks, self._text_equal_to(texts, family))
        return self._codes_with(
            pc.or_(marks, self._is_missing_word) if wants_none else marks, wants_none
        )

    def _compare(self, sign: str, bound: Any) -> pa.Array:
        texts, _ = self._operands(bound)
        if len(texts) != 1 or texts.null_count:
            raise LcmdError(f"{self._origin}: {sign} needs one bound, and was given {bound!r}")
        if not self._is_text:
            return _COMPARISONS[sign](self._comparable, self._parse_operands(texts)[0])
        for family in (_NUMBERS, _TIMES):
            parsed = _parse_like(texts, _READ_AS[family], self._origin)
            if not parsed.null_count:
                self._require_text_is(family, "a range")
                return _COMPARISONS[sign](self._text_as(family), parsed[0])
        raise LcmdError(f"{self._origin}: a range needs plain numbers or times like 2024-12-31")

    def evaluate(self, condition: Any) -> np.ndarray:
        """Mark the rows that meet a condition: a value, a list of them, or operands by sign."""
        if isinstance(condition, slice):
            raise LcmdError(f"{self._origin}: give a range as {{'>=': low, '<': high}}")
        codes, in_range = np.ones(self._count + 1, bool), None
        by_sign = condition if isinstance(condition, Mapping) else {"=": condition}
        for sign, operand in by_sign.items():
            if sign in ("=", "!="):
                codes &= self._equal(operand) == (sign == "=")
            elif sign in _COMPARISONS:
                # In a list, one element must lie within all the bounds.
                marks = self._compare(sign, operand)
                in_range = marks if in_range is None else pc.and_(in_range, marks)
            else:
                signs = ", ".join(["=", "!=", *_COMPARISONS])
                raise LcmdError(f"{self._origin}: {sign!r} is not one of {signs}")
        if in_range is not None:
            codes &= self._codes_with(in_range)
        return codes.take(self._codes)


def _cache_key(value: Any) -> tuple | None:
    """Return a key that only equal values of equal types share, or None if none is cheap."""
    if value is None or type(value) in (str, int, float, bool):
        return type(value), value
    if isinstance(value, np.ndarray) and not value.dtype.hasobject and type(value) is np.ndarray:
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, Mapping):
        keys = tuple(map(_cache_key, [*value.keys(), *value.values()]))
        return None if None in keys else (dict, keys)
    if isinstance(value, list | tuple | set | frozenset) or getattr(value, "ndim", 0) == 1:
        listed = value.tolist() if hasattr(value, "tolist") else list(value)
        element_types = frozenset(map(type, listed))
        if element_types in ({str}, {int}):
            return element_types, tuple(listed)
        keys = tuple(map(_cache_key, listed))
        return None if None in keys else (list, keys)
    is_scalar = isinstance(value, np.generic | Decimal | range) or hasattr(value, "isoformat")
    return (type(value), repr(value)) if is_scalar else None


class FilterEvaluator:
    """Finds the rows that pass a filter. An attribute is read when first needed. Thread-safe."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._lock = snapshot, threading.Lock()
        self._attributes: dict[str, AttributeFilter] = {}
        self._cache: OrderedDict[Hashable, RowFilter] = OrderedDict()

    def _attribute(self, asked: str) -> AttributeFilter:
        names = list(self._snapshot.attribute_tables)
        found = find_headings([asked], names)
        if not found:
            kept = ", ".join(names) or "none (index with `attributes` to keep some)"
            raise LcmdError(f"`where` {asked}: the store has no such attribute; it has {kept}")
        name = names[found[asked]]
        if name not in self._attributes:
            self._attributes[name] = AttributeFilter(
                name, read_stored_attribute(self._snapshot, name)
            )
        return self._attributes[name]

    def _rows_where(self, where: Any, depth: int = 0) -> np.ndarray:
        if not isinstance(where, Mapping) or depth > _MAX_DEPTH:
            raise LcmdError("where: give a mapping from attributes to values, lists or ranges")
        marks = self._snapshot.live_mask()
        for name, condition in where.items():
            if name not in _COMBINATIONS:
                marks &= self._attribute(str(name)).evaluate(condition)
            elif isinstance(condition, list | tuple) and condition:
                parts = [self._rows_where(each, depth + 1) for each in condition]
                marks &= _COMBINATIONS[name].reduce(parts)
            else:
                raise LcmdError(f"where: {name} needs a list of one or more conditions")
        return marks

    def _is_file(self, allowed: Any) -> bool:
        """Text is one id, unless no item has it and it has the suffix of a format."""
        return bool(formats.format_of(allowed)) and self._snapshot.ids_to_rows([allowed])[0] < 0

    def _rows_allowed(self, allowed: Any) -> np.ndarray:
        find = self._snapshot.ids_to_rows
        ids = read_id_set(allowed, "allowed", KeyTargets.from_lookup(find, self._snapshot.n_items))
        rows = find_ids(id_array(ids), find)
        marks = np.zeros(self._snapshot.n_rows, bool)
        marks[rows[rows >= 0]] = True
        return marks

    def evaluate(self, where: Any, allowed: Any) -> RowFilter | None:
        """Return the rows that pass, or None without a filter. Unknown ids are passed over."""
        if allowed is None and (where is None or (isinstance(where, Mapping) and not where)):
            return None
        is_file = isinstance(allowed, str) and self._is_file(allowed)
        if isinstance(allowed, str) and not is_file:
            allowed = [allowed]
        key = None if is_file else _cache_key([where, allowed])
        with self._lock:
            found = self._cache.pop(key, None)
            if found is None:
                marks = self._rows_where({} if where is None else where)
                found = RowFilter.from_mask(
                    marks if allowed is None else marks & self._rows_allowed(allowed)
                )
            if key is not None:
                self._cache[key] = found
            if len(self._cache) > _FILTERS_CACHED:
                self._cache.popitem(last=False)
        return found
