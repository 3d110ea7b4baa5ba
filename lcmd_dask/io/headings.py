"""What the heading of a column says about its contents."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

# Each list is in the form that `normalise` gives, with the likeliest heading first.
ID_HEADINGS = ("item", "id", "name", "file", "filename", "image", "path", "filepath")
KEY_HEADINGS = (
    *("imageid", "itemid", "imagepath", "imagename", "key", "uid", "uuid", "guid"),
    *("sku", "asin", "ean", "isbn", "url", "uri"),
)
PATH_HEADINGS = ("path", "url", "filepath", "imagepath", "file", "filename", "image")
LABEL_HEADINGS = ("label", "class", "category", "target", "labels", "classname")
CAMERA_HEADINGS = ("camera", "cam", "cameraid", "camid")
QUERY_HEADINGS = ("query", "queryid", "qid", "source")

# What pandas calls an index that it saves, or has read back.
_INDEX = re.compile(r"index|unnamed:0(\.\d+)?|indexlevel\d+|level0")
_ID_ENDING = re.compile(r"[\s_-]id$", re.I)
_KEY_ENDING = re.compile(
    r"(?i:[\s_-](key|name|path|file|url|uuid|code|no))$|[a-z](Id|ID|Key|Name|Path)$"
    r"|^(?i:(img|photo|file|product|doc|row|sample|object)(id|name|path))$"
)
_VECTOR = re.compile(r"embed|vector|feature|descriptor|(^|[^a-z])(embs?|vecs?|feats?)($|[^a-z])")
_NAMES_SHOWN = 6


@dataclass(frozen=True)
class ColumnRole:
    """What some values are for: a `noun` for messages, and the `headings` that they may have."""

    noun: str
    headings: Sequence[str]


ID_ROLE = ColumnRole("id", ID_HEADINGS)


def normalise_heading(heading: str) -> str:
    """Drop letter case and the characters that join words, so that `In Stock` is `in_stock`."""
    return re.sub(r"[\s_#-]", "", heading.lower())


def find_headings(names: Iterable[str], headings: Sequence[str]) -> dict[str, int]:
    """Return the position of each name that is a heading. An exact spelling is preferred."""
    numbered = list(enumerate(headings))[::-1]
    exact = {heading: position for position, heading in numbered}
    loose = {normalise_heading(heading): position for position, heading in numbered}
    found = {name: exact.get(name, loose.get(normalise_heading(name))) for name in names}
    return {name: position for name, position in found.items() if position is not None}


def is_label_heading(heading: str) -> bool:
    return normalise_heading(heading).removesuffix("id") in LABEL_HEADINGS


def is_index_heading(heading: str) -> bool:
    return bool(_INDEX.fullmatch(normalise_heading(heading)))


def ends_in_id(heading: str) -> bool:
    return bool(_ID_ENDING.search(heading.strip())) and not is_label_heading(heading)


def is_key_heading(heading: str) -> bool:
    """Whether the column names something, though perhaps not the items."""
    listed = normalise_heading(heading) in (*ID_HEADINGS, *KEY_HEADINGS)
    by_ending = bool(_KEY_ENDING.search(heading.strip())) or ends_in_id(heading)
    return (listed or by_ending) and not is_label_heading(heading)


def is_vector_heading(heading: str) -> bool:
    return bool(_VECTOR.search(heading.lower()))


def series_pattern(heading: str) -> str:
    """Return what the headings of a numbered series share, such as `f*` for `f0` and `f1`."""
    return re.sub(r"\d+", "*", heading.strip())


def mark_numbered_series(headings: Sequence[str]) -> list[bool]:
    """Mark the headings that belong to a numbered series."""
    patterns = [series_pattern(heading) for heading in headings]
    counts = Counter(patterns)
    return ["*" in pattern and counts[pattern] > 1 for pattern in patterns]


def quote_names(names: Sequence[str]) -> str:
    """List the first few names, for a message."""
    shown = ", ".join(map(repr, names[:_NAMES_SHOWN]))
    hidden = len(names) - _NAMES_SHOWN
    return f"{shown} and {hidden:,} more" if hidden > 0 else shown
