"""What the names of columns say about them."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

# The likeliest first.
ITEM_HEADINGS = ("item", "id", "name", "file", "filename", "image", "path", "filepath")
KEY_HEADINGS = (
    *("imageid", "itemid", "imagepath", "imagename", "key", "uid", "uuid", "guid"),
    *("sku", "asin", "ean", "isbn", "url", "uri"),
)
LABEL_HEADINGS = ("label", "class", "category", "target", "labels", "classname")
# What pandas calls an index that it saves, or has read back.
_INDEX = re.compile(r"index|unnamed:0(\.\d+)?|indexlevel\d+|level0")
_ID_ENDING = re.compile(r"[\s_-]id$", re.I)
_KEY_ENDING = re.compile(
    r"(?i:[\s_-](key|name|path|file|url|uuid|code|no))$|[a-z](Id|ID|Key|Name|Path)$"
    r"|^(?i:(img|photo|file|product|doc|row|sample|object)(id|name|path))$"
)
_VECTOR = re.compile(r"embed|vector|feature|descriptor|(^|[^a-z])(embs?|vecs?|feats?)($|[^a-z])")


def plain(heading: str) -> str:
    """Without letter case, or the signs that join words."""
    return re.sub(r"[\s_#-]", "", heading.lower())


def places_of(names: Iterable[str], headings: Sequence[str]) -> dict[str, int]:
    """Where those of the names stand that are headings; as they are spelt, or else nearly."""
    places = {key(h): n for key in (plain, str) for n, h in reversed(list(enumerate(headings)))}
    found = {name: places.get(name, places.get(plain(name))) for name in names}
    return {name: place for name, place in found.items() if place is not None}


def is_label(heading: str) -> bool:
    return plain(heading).removesuffix("id") in LABEL_HEADINGS


def is_index(heading: str) -> bool:
    return bool(_INDEX.fullmatch(plain(heading)))


def ends_in_id(heading: str) -> bool:
    return bool(_ID_ENDING.search(heading.strip())) and not is_label(heading)


def is_key(heading: str) -> bool:
    """Whether it says that the column names something, if not surely the items."""
    named = plain(heading) in (*ITEM_HEADINGS, *KEY_HEADINGS) or _KEY_ENDING.search(heading.strip())
    return bool(named or ends_in_id(heading)) and not is_label(heading)


def is_vector(heading: str) -> bool:
    return bool(_VECTOR.search(heading.lower()))


def stem(heading: str) -> str:
    """What the headings of a numbered series share."""
    return re.sub(r"\d+", "*", heading.strip())


def in_series(headings: Sequence[str]) -> list[bool]:
    """Marks those that are numbered alike, such as f0 and f1."""
    counts = Counter(stems := list(map(stem, headings)))
    return ["*" in each and counts[each] > 1 for each in stems]
