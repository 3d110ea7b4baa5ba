"""Tell from the heading of a column what it holds: ids, labels, vectors and so on.

A *heading* is the name of one column. The functions here look at that name alone, and
`column_mapping` combines their answers with the column's type and values. A *key* is any
identifier, whether or not it is the items' id. A *numbered series* is a set of headings that differ
only in their digits, such as f0, f1 and f2.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

# Each list is in the form that `normalise_heading` gives, with the likeliest heading first.
ID_HEADINGS = ("item", "id", "name", "file", "filename", "image", "path", "filepath")
KEY_HEADINGS = (
    *("imageid", "itemid", "imagepath", "imagename", "key", "uid", "uuid", "guid"),
    *("sku", "asin", "ean", "isbn", "url", "uri"),
)
PATH_HEADINGS = ("path", "url", "filepath", "imagepath", "file", "filename", "image")
LABEL_HEADINGS = ("label", "class", "category", "target", "labels", "classname")
CAMERA_HEADINGS = ("camera", "cam", "cameraid", "camid")
QUERY_HEADINGS = ("query", "queryid", "qid", "source")

# The names that pandas gives to an unnamed index when it writes or reads a table.
_INDEX = re.compile(r"index|unnamed:0(\.\d+)?|indexlevel\d+|level0")
# Headings such as `photo_id`.
_ID_ENDING = re.compile(r"[\s_-]id$", re.I)
# Headings such as `order_no`, `fileName` and `imgpath`.
_KEY_ENDING = re.compile(
    r"(?i:[\s_-](key|name|path|file|url|uuid|code|no))$|[a-z](Id|ID|Key|Name|Path)$"
    r"|^(?i:(img|photo|file|product|doc|row|sample|object)(id|name|path))$"
)
# Headings such as `embedding` and `img_vec`.
_VECTOR = re.compile(r"embed|vector|feature|descriptor|(^|[^a-z])(embs?|vecs?|feats?)($|[^a-z])")
# The most names that a message lists.
_MAX_NAMES_SHOWN = 6


@dataclass(frozen=True)
class ColumnRole:
    """The purpose of a column: a `noun` for messages, and the `headings` that it may have."""

    noun: str
    headings: Sequence[str]


ID_ROLE = ColumnRole("id", ID_HEADINGS)


def normalise_heading(heading: str) -> str:
    """Convert to lower case and drop separators, so that `In Stock` and `in_stock` are equal."""
    return re.sub(r"[\s_#-]", "", heading.lower())


def find_headings(names: Iterable[str], headings: Sequence[str]) -> dict[str, int]:
    """Return the position of each name that is a heading. An exact spelling is preferred."""
    # Reversed, so that the first of equal headings wins.
    backwards = list(enumerate(headings))[::-1]
    exact = {heading: position for position, heading in backwards}
    loose = {normalise_heading(heading): position for position, heading in backwards}
    positions = {name: exact.get(name, loose.get(normalise_heading(name))) for name in names}
    return {name: position for name, position in positions.items() if position is not None}


def is_label_heading(heading: str) -> bool:
    """Return whether a heading stands for class labels, as `label` and `class_id` do."""
    return normalise_heading(heading).removesuffix("id") in LABEL_HEADINGS


def is_index_heading(heading: str) -> bool:
    """Return whether a heading is one that pandas gives to an unnamed index."""
    return bool(_INDEX.fullmatch(normalise_heading(heading)))


def ends_in_id(heading: str) -> bool:
    """Return whether a heading ends in the word `id`, and does not stand for labels."""
    return bool(_ID_ENDING.search(heading.strip())) and not is_label_heading(heading)


def is_key_heading(heading: str) -> bool:
    """Return whether a heading suggests identifiers, though perhaps not those of the items."""
    listed = normalise_heading(heading) in (*ID_HEADINGS, *KEY_HEADINGS)
    by_ending = bool(_KEY_ENDING.search(heading.strip())) or ends_in_id(heading)
    return (listed or by_ending) and not is_label_heading(heading)


def is_vector_heading(heading: str) -> bool:
    """Return whether a heading suggests vectors, as `embedding` does."""
    return bool(_VECTOR.search(heading.lower()))


def series_pattern(heading: str) -> str:
    """Return what the headings of a numbered series share, such as `f*` for `f0` and `f1`."""
    return re.sub(r"\d+", "*", heading.strip())


def mark_numbered_series(headings: Sequence[str]) -> list[bool]:
    """Return, for each heading, whether another heading differs from it only in its digits."""
    patterns = [series_pattern(heading) for heading in headings]
    counts = Counter(patterns)
    return ["*" in pattern and counts[pattern] > 1 for pattern in patterns]


def quote_names(names: Sequence[str]) -> str:
    """List the first few names, for a message."""
    shown = ", ".join(map(repr, names[:_MAX_NAMES_SHOWN]))
    hidden = len(names) - _MAX_NAMES_SHOWN
    return f"{shown} and {hidden:,} more" if hidden > 0 else shown
