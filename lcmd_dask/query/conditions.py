"""An attribute's values, and which of them meet a condition.

The store keeps them as text. They are compared as what all of them are: truth values, numbers,
times, or else text.
"""

import operator
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lcmd_dask.errors import LcmdError
from lcmd_dask.spans import spans
from lcmd_dask.store import Table

NOT = "!="
COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_TRUE, _FALSE = ("true", "yes"), ("false", "no")
# A leading zero, or more digits than a float holds, marks a code.
_CODE = r"^(0\d+|\d{16,})$"
_THOUSANDS = r"^[^,]*$|^[+-]?[1-9]\d?\d?,\d\d\d$"
_ROWS_AT_ONCE = 1 << 17


def _everywhere(texts: pa.Array, pattern: str) -> bool:
    return pc.all(pc.match_substring_regex(texts, pattern), min_count=0).as_py()


def _somewhere(texts: pa.Array, pattern: str) -> bool:
    return pc.any(pc.match_substring_regex(texts, pattern), min_count=0).as_py()


def _truths(texts: pa.Array) -> np.ndarray:
    places = pc.index_in(pc.utf8_lower(texts), pa.array([*_TRUE, *_FALSE], texts.type))
    if places.null_count:
        raise pa.ArrowInvalid("not true or false")
    return (places.to_numpy() < len(_TRUE)).astype(float)


def _numbers(texts: pa.Array) -> np.ndarray:
    if not (_somewhere(texts, r"\.") or _everywhere(texts, _THOUSANDS)):
        texts = pc.replace_substring(texts, ",", ".")
    return texts.cast(pa.float64()).to_numpy()


def _times(texts: pa.Array) -> np.ndarray:
    """Without a zone, a time is taken to be in UTC."""
    zoned = _somewhere(texts, r":\d\d(\.\d+)?(Z|[+-]\d\d(:?\d\d)?)$")
    return texts.cast(pa.timestamp("ns", "UTC" if zoned else None)).cast(pa.int64()).to_numpy()


def _texts(texts: pa.Array) -> np.ndarray:
    return np.array([unicodedata.normalize("NFC", text) for text in texts.to_pylist()], object)


_Parse = Callable[[pa.Array], np.ndarray]
# How a column's values are parsed, and then what else a condition may give for them.
_KINDS: dict[str, tuple[_Parse, ...]] = {
    "true or false": (_truths, _numbers),
    "numbers": (_numbers, _truths),
    "times": (_times,),
    "text": (_texts,),
}


class Attribute:
    """Each row has a code for one of the distinct values, or for none."""

    def __init__(self, name: str, table: Table, live: np.ndarray) -> None:
        blocks = [
            pa.array(table.read(s), pa.large_string()) for s in spans(len(table), _ROWS_AT_ONCE)
        ]
        texts = pa.concat_arrays(blocks)
        coded = pc.if_else(pc.and_(pc.not_equal(texts, ""), live), texts, None).dictionary_encode()
        distinct, self._name = coded.dictionary, name
        self._codes = coded.indices.fill_null(len(distinct)).to_numpy()
        self._example = distinct[0].as_py() if len(distinct) else ""
        for self._kind, (parse, *_) in _KINDS.items():
            if self._kind == "text" or (len(distinct) and not _somewhere(distinct, _CODE)):
                with suppress(pa.ArrowInvalid):
                    self._values = parse(distinct)
                    break

    def _parsed(self, values: Iterable[Any]) -> np.ndarray:
        texts = [str(value).strip() for value in values]
        for parse in _KINDS[self._kind]:
            with suppress(pa.ArrowInvalid):
                return parse(pa.array(texts, pa.large_string()))
        raise LcmdError(
            f"--where {self._name}: it holds {self._kind}, such as {self._example!r}, and was "
            f"given {', '.join(map(repr, texts[:5]))}"
        )

    def _among(self, wanted: Any) -> np.ndarray:
        """Marks the codes. None and "" stand for no value."""
        several = isinstance(wanted, Iterable) and not isinstance(wanted, str)
        listed = list(wanted) if several else [wanted]
        values = [value for value in listed if value is not None and value != ""]
        parsed = set(self._parsed(values).tolist())
        found = (
            np.fromiter(map(parsed.__contains__, self._values), bool, len(self._values))
            if self._kind == "text"
            else np.isin(self._values, list(parsed))
        )
        return np.append(found, len(values) < len(listed))

    def _compared(self, sign: str, bound: Any) -> np.ndarray:
        if sign == "=":
            return self._among(bound)
        if sign == NOT:
            return ~self._among(bound)
        if sign not in COMPARISONS:
            signs = ", ".join(["=", NOT, *COMPARISONS])
            raise LcmdError(f"--where {self._name}: {sign!r} is not one of {signs}")
        if self._kind == "text" and len(self._values):
            raise LcmdError(
                f"--where {self._name}{sign}{bound}: a range needs plain numbers or times like "
                f"2024-12-31, and it holds text, such as {self._odd_one()!r}"
            )
        return np.append(COMPARISONS[sign](self._values, self._parsed([bound])[0]), False)

    def _odd_one(self) -> str:
        odd = (text for text in self._values if not text.replace(".", "", 1).isdecimal())
        return next(odd, self._example)

    def meeting(self, condition: Any) -> np.ndarray:
        """Marks the rows that have a value, one of several, or one within bounds by their signs."""
        if isinstance(condition, slice):
            raise LcmdError(f"--where {self._name}: give a range as {{'>=': low, '<': high}}")
        passing = np.ones(len(self._values) + 1, bool)
        for sign, bound in (
            condition if isinstance(condition, Mapping) else {"=": condition}
        ).items():
            passing &= self._compared(sign, bound)
        return passing.take(self._codes)
