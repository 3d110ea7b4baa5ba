"""What the names of columns say about them."""

import re
from collections.abc import Iterable, Sequence

from lcmd_dask.errors import LcmdError

# The likeliest first.
ITEM_HEADINGS = ("item", "id", "name", "file", "filename", "image", "path", "filepath")
LABEL_HEADINGS = ("label", "class", "category", "target", "labels", "classname")
# What pandas calls the index that it saves.
_INDEX_HEADINGS = ("index", "unnamed:0", "indexlevel0")


def plain(heading: str) -> str:
    """Without letter case, or the signs that join words."""
    return re.sub(r"[\s_#-]", "", heading.lower())


def places_of(names: Iterable[str], headings: Sequence[str]) -> dict[str, int]:
    """Where those of the names stand that are headings; as they are spelt, or else nearly."""
    places = {key(h): n for key in (plain, str) for n, h in reversed(list(enumerate(headings)))}
    found = {name: places.get(name, places.get(plain(name))) for name in names}
    return {name: place for name, place in found.items() if place is not None}


def id_column(headings: Sequence[str], origin: str) -> int | None:
    """The place of the column whose heading says that it names the items."""
    names = [plain(heading) for heading in headings]
    for wanted in ITEM_HEADINGS:
        if wanted in names:
            return names.index(wanted)
    places = [
        place
        for place, heading in enumerate(headings)
        if re.search(r"[\s_-]id$", heading.strip().lower())
        and names[place][:-2] not in LABEL_HEADINGS
    ]
    if len(places) > 1:
        likely = [headings[place] for place in places]
        raise LcmdError(f"{origin}: any of {likely} could hold the ids: call the right one 'id'")
    places += [place for place, name in enumerate(names) if name in _INDEX_HEADINGS]
    return places[0] if places else None


def is_bookkeeping(heading: str) -> bool:
    """Whether a column of numbers is about the items, and not a dimension of their vectors."""
    name = plain(heading)
    return name.removesuffix("id") in LABEL_HEADINGS or name in (*ITEM_HEADINGS, *_INDEX_HEADINGS)
