"""Parse truth values, numbers, times and lists from the cells of a CSV file or a spreadsheet.

Each parser takes an Arrow array of text, and gives null for a cell that it cannot parse.
`infer_type` tells which parser suits a whole column. `origin` names the column's source in errors.
"""

import re

import pyarrow as pa
import pyarrow.compute as pc

from lcmd_dask.errors import LcmdError
from lcmd_dask.io.arrow_types import ARROW_TEXT, all_match, first_true

# What R, pandas, spreadsheets and databases write in a cell that has no value.
MISSING_WORDS = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NaT", "<NA>", "NULL", "null", r"\N")
_SPREADSHEET_ERRORS = ("#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!")
# These all mean a missing value among numbers or times. In text, only `MISSING_WORDS` do.
_PLACEHOLDERS = (*MISSING_WORDS, *_SPREADSHEET_ERRORS, "None", "-", "?", "")

_TRUE, _FALSE = ("true", "yes"), ("false", "no")

# A leading zero, or more digits than a float holds, marks a code such as a postcode.
_CODE = r"^(0\d+|\d{16,})$"
# `_normalise_numbers` fills in the thousands separator and the decimal mark.
_NUMBER = (
    r"(?i)^[+-]?(inf|infinity|([1-9]\d?\d?({thousands}\d\d\d)+|\d+)([{decimal}]\d*)?(e[+-]?\d+)?"
    r"|[{decimal}]\d+(e[+-]?\d+)?)$"
)
ISO_TIME_PATTERN = (
    r"^\d{4}-(0[1-9]|1[012])-(0[1-9]|[12]\d|3[01])"
    r"([T ]([01]\d|2[0-3])(:[0-5]\d(:[0-5]\d(\.\d{1,9})?)?)?(Z|[+-]\d\d(:?\d\d)?)?)?$"
)
# The ending of a time that names its zone.
_ZONE = r"[T ]\d\d.*(Z|[+-]\d\d(:?\d\d)?)$"
_SLASHED_DATE = r"^(\d\d?)[/-](\d\d?)[/-](\d{4})"
_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec"
# Substitutions that turn other spellings of a time into ISO 8601.
_TO_ISO = (
    (r"^(\d\d?)\.(\d\d?)\.(\d{4})", r"\3-\2-\1"),
    (r"^(\d{4})/(\d\d?)/(\d\d?)", r"\1-\2-\3"),
    (r"^([[:alpha:]]{3,9})\.? (\d\d?),? (\d{4})", r"\2 \1 \3"),
    *(
        (rf"(?i)^(\d\d?)[ -]{month}[a-z]*\.?[ -](\d{{4}})", rf"\2-{number}-\1")
        for number, month in enumerate(_MONTHS.split(), 1)
    ),
    (r"^(\d{4})-(\d)-", r"\1-0\2-"),
    (r"^(\d{4}-\d\d)-(\d)($|[T ])", r"\1-0\2\3"),
    (r" (\d):", r" 0\1:"),
    (r" UTC$", "Z"),
)
# A string in single or double quotes.
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_LIST_ELEMENT = re.compile(rf"""{_QUOTED}|[^,\s'"][^,'"]*""")
# NumPy 2 prints its values with their types.
_NUMPY_VALUE = re.compile(rf"np\.\w+\(({_QUOTED}|[^()]*)\)")


def nullify_words(texts: pa.Array, words: tuple[str, ...] = _PLACEHOLDERS) -> pa.Array:
    """Replace the cells that are one of the `words` with null."""
    return pc.if_else(pc.is_in(texts, pa.array(words, texts.type)), None, texts)


def parse_booleans(texts: pa.Array, digits: bool = False) -> pa.Array:
    """Parse true and false, or yes and no. With `digits`, 1 and 0 count too."""
    true, false = ((*_TRUE, "1", "1.0"), (*_FALSE, "0", "0.0")) if digits else (_TRUE, _FALSE)
    positions = pc.index_in(pc.utf8_lower(texts), pa.array([*true, *false], texts.type))
    return pc.less(positions, len(true))


def _normalise_numbers(texts: pa.Array, decimal: str) -> pa.Array:
    """Rewrite numbers that use this decimal mark in the form `1234.5`. Other cells become null."""
    thousands = "," if decimal == "." else "."
    pattern = _NUMBER.format(thousands=f"[{thousands}]", decimal=decimal)
    digits = pc.replace_substring(pc.replace_substring(texts, thousands, ""), ",", ".")
    return pc.if_else(pc.match_substring_regex(texts, pattern), pc.utf8_ltrim(digits, "+"), None)


def parse_numbers(texts: pa.Array, origin: str, decimal_mark: str = ".") -> pa.Array:
    """Return the numbers as plain text, with a decimal point and no thousands separators.

    The decimal mark is the one under which most cells are numbers. A cell such as `1,200` fits
    both marks. If no cell settles the choice, it is read as a decimal where its mark is
    `decimal_mark`, which the file suggests, and is otherwise refused as ambiguous.
    """
    if not pc.all(pc.string_is_ascii(texts), min_count=0).as_py():
        # Spreadsheets write full-width digits, a true minus, and no-break spaces for thousands.
        texts = pc.replace_substring_regex(texts, r"[\x{a0}\x{202f}’](\d\d\d)", r"\1")
        texts = pc.replace_substring(pc.utf8_normalize(texts, "NFKD"), "−", "-")
    usual = _normalise_numbers(texts, decimal_mark)
    other_mark = "," if decimal_mark == "." else "."
    if not pc.any(pc.match_substring(texts, other_mark)).as_py():
        return usual
    other = _normalise_numbers(texts, other_mark)
    if usual.null_count != other.null_count:
        return min(usual, other, key=lambda numbers: numbers.null_count)
    ambiguous_row = first_true(pc.not_equal(usual, other))
    if ambiguous_row is not None and usual.null_count == texts.null_count:
        raise LcmdError(
            f"{origin}: {texts[ambiguous_row].as_py()!r} could have decimals or thousands: "
            "save it without thousands separators, or with more decimals"
        )
    return usual


def _slashed_dates_as_iso(texts: pa.Array) -> pa.Array:
    """Rewrite dates like 31/12/2024, if some cell shows whether the day or the month is first."""
    day_first = pc.any(pc.match_substring_regex(texts, r"^(1[3-9]|[23]\d)[/-]\d\d?[/-]")).as_py()
    month_first = pc.any(pc.match_substring_regex(texts, r"^\d\d?[/-](1[3-9]|[23]\d)[/-]")).as_py()
    if day_first == month_first:
        return texts
    order = r"\3-\2-\1" if day_first else r"\3-\1-\2"
    return pc.replace_substring_regex(texts, _SLASHED_DATE, order)


def parse_times(texts: pa.Array) -> pa.Array:
    """Return timestamps in UTC. A time that names no zone is taken to be in UTC."""
    if not all_match(texts, ISO_TIME_PATTERN):
        texts = _slashed_dates_as_iso(texts)
        for pattern, replacement in _TO_ISO:
            texts = pc.replace_substring_regex(texts, pattern, replacement)
        texts = pc.if_else(pc.match_substring_regex(texts, ISO_TIME_PATTERN), texts, None)
    unit = "ns" if pc.any(pc.match_substring_regex(texts, r"\.\d{7}")).as_py() else "us"
    zoned = pc.match_substring_regex(texts, _ZONE)
    try:
        with_zone = pc.if_else(zoned, texts, None).cast(pa.timestamp(unit, "UTC"))
        without_zone = pc.if_else(zoned, None, texts).cast(pa.timestamp(unit))
    except pa.ArrowInvalid:
        # Some date does not exist, such as 30 February. Bisect, so that only its cell becomes null.
        if len(texts) == 1:
            return pa.nulls(1, pa.timestamp("us"))
        halves = parse_times(texts[: len(texts) // 2]), parse_times(texts[len(texts) // 2 :])
        return pa.concat_arrays([half.cast(pa.timestamp("us"), safe=False) for half in halves])
    return pc.coalesce(with_zone.cast(pa.timestamp(unit)), without_zone)


def is_printed_lists(texts: pa.Array) -> bool:
    """Return whether the cells are lists as JSON, Python or NumPy prints them."""
    pattern = rf"(?s)^\[({_QUOTED}|[^\[\]{{}}])*\]$"
    return texts.null_count < len(texts) and all_match(texts, pattern)


def _unquoted(element: str) -> str:
    """Return an element of a printed list without its quotes and escapes."""
    if element[0] not in "'\"":
        return element.strip()
    text = element[1:-1]
    if "\\" in text:
        text = text.encode("latin-1", "backslashreplace").decode("unicode_escape", "replace")
        # Join the surrogate pairs that JSON writes for characters such as emoji.
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text.strip()


def parse_lists(texts: pa.Array) -> pa.Array:
    """Return lists of text. A cell without brackets is a list of one value."""

    def elements(cell: str) -> list[str]:
        if not (cell.startswith("[") and cell.endswith("]")):
            return [cell]
        if re.fullmatch(r"\[[-+.\d\s]*\]", cell):
            return cell[1:-1].split()
        return list(map(_unquoted, _LIST_ELEMENT.findall(_NUMPY_VALUE.sub(r"\1", cell[1:-1]))))

    cells = texts.to_pylist()
    return pa.array([cell and elements(cell) for cell in cells], pa.list_(ARROW_TEXT))


def infer_type(texts: pa.Array, origin: str, decimal_mark: str = ".") -> pa.DataType:
    """Return the type that every cell with a value can be parsed as.

    All numbers are floats, because a spreadsheet writes the price 10.0 as 10.
    """
    filled = pc.unique(nullify_words(texts).drop_null())
    if not len(filled):
        return pa.null()
    # Words in brackets, such as `[deleted]`, are text.
    starts_with_value = r"""^\[\s*([-+\d'"\]]|np\.|(?i:true|false))"""
    if is_printed_lists(filled) and all_match(filled, starts_with_value):
        return pa.list_(infer_type(parse_lists(filled).flatten(), origin))
    if not parse_booleans(filled).null_count:
        return pa.bool_()
    has_codes = pc.any(pc.match_substring_regex(filled, _CODE)).as_py()
    if not has_codes and not parse_numbers(filled, origin, decimal_mark).null_count:
        return pa.float64()
    # Every time has a year, so the first value alone rules out most columns of text.
    if not re.search(r"\d{4}", filled[0].as_py()):
        return pa.string()
    times = parse_times(filled)
    return pa.string() if times.null_count else times.type
