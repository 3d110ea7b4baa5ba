"""How an input was read, which is said to the user and kept for its queries and updates."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

_NAMES_SHOWN = 6


def quoted(names: Sequence[str]) -> str:
    """A few of the names. A column without a heading is called #1, #2 and so on."""
    shown = ", ".join(map(repr, names[:_NAMES_SHOWN]))
    return shown + (f" and {more:,} more" if (more := len(names) - _NAMES_SHOWN) > 0 else "")


@dataclass(frozen=True)
class Reading:
    """The columns that gave the `ids` and the `vector`, and those that were `left_out`.

    `by_name` says that each dimension is a column with a heading. `doubts` are for the user, and
    `remarkable` says that no option and no earlier reading accounts for what was left out.
    """

    ids: str | None = None
    vector: Sequence[str] = ()
    left_out: Sequence[str] = ()
    by_name: bool = False
    doubts: Sequence[str] = field(default=(), compare=False)
    remarkable: bool = field(default=False, compare=False)

    def record(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("ids", "vector", "left_out", "by_name")}

    def of_vector(self) -> str:
        if len(names := self.vector) <= _NAMES_SHOWN:
            return f" from {quoted(names)}" if names else ""
        return f" from the columns {names[0]!r} to {names[-1]!r}"


# That of a store which records none. Its ids are found by the rules that it was built under.
UNRECORDED = Reading()


def readings_in(record: Mapping[str, Any]) -> dict[str, Reading]:
    """By the names of a generation's measures, other than those of images."""
    kept = record.get("readings", {})
    names = (measure["name"] for measure in record["measures"] if not measure.get("of_images"))
    return {name: Reading(**kept[name]) if name in kept else UNRECORDED for name in names}


@dataclass(frozen=True)
class Wanted:
    """What is known of a table before it is looked at.

    `vector` is what follows the colon in FILE:COLUMN. Columns that are set `apart` are no
    dimensions. The table should be read `like` another, and may be there for its `ids_only`.
    """

    id_column: str | None = None
    vector: str | None = None
    apart: Collection[str] = ()
    like: Reading | None = None
    ids_only: bool = False


ANY = Wanted()
