"""What each column of a table is: its key, a part of its vector, or neither.

Text, Parquet, DataFrames and Arrow tables all come here, as a schema and their first rows.
docs/files.md states the rules.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lcmd_dask.errors import LcmdError
from lcmd_dask.inputs import headings
from lcmd_dask.inputs.arrow_types import Kind, is_printed_vector, kind_of, unwrapped, vectors_in
from lcmd_dask.inputs.headings import ITEM_HEADINGS, KEY_HEADINGS, places_of, plain
from lcmd_dask.inputs.reading import UNRECORDED, Reading, Wanted, quoted

HEAD_ROWS = 1024
# So many rows without a repeat suggest a key, and so many columns of numbers a vector.
_MANY = 8
_LEAST_SERIES = 4
# A key with a few repeats is still the key, and is refused for them.
_DISTINCT_SHARE = 0.9
_NUMBERS = Kind.FLOAT, Kind.WHOLE


class OtherColumnsError(LcmdError):
    """A table has only some of the columns that it should share with another."""


@dataclass(eq=False)
class Column:
    """`read` gives its first rows, which most columns are never asked for."""

    place: int
    heading: str
    kind: Kind
    in_series: bool
    is_index: bool
    read: Callable[[], pa.Array]

    @property
    def name(self) -> str:
        return self.heading or f"#{self.place + 1}"

    @cached_property
    def values(self) -> pa.Array:
        return unwrapped(self.read())

    @cached_property
    def is_distinct(self) -> bool:
        return pc.count_distinct(self.values).as_py() >= _DISTINCT_SHARE * len(self.values)

    @cached_property
    def counts_up(self) -> bool:
        numbers = self.values.to_pylist() if self.kind is Kind.WHOLE else []
        return len(numbers) > 1 and any(numbers == [*range(n, n + len(numbers))] for n in (0, 1))

    @cached_property
    def is_printed(self) -> bool:
        first = self.values.drop_null()[:1].to_pylist() if self.kind is Kind.TEXT else []
        return any(map(is_printed_vector, first))

    @property
    def has_vectors(self) -> bool:
        return self.kind in (Kind.VECTOR, Kind.RECORD) or self.is_printed

    def widths(self, origin: str) -> np.ndarray:
        return vectors_in(self.values, origin)[0]

    @property
    def is_bookkeeping(self) -> bool:
        """Whether its name says that it is about the items, and no dimension."""
        named = plain(self.heading) in ITEM_HEADINGS or headings.is_label(self.heading)
        return named or self.is_index or (self.kind is Kind.WHOLE and headings.is_key(self.heading))


@dataclass(frozen=True)
class Layout:
    """The places of the columns, and the `width` of the vectors. One column holds `packed` ones."""

    ids: int | None
    vector: list[int]
    width: int
    packed: bool
    apart: dict[str, int]
    reading: Reading


def _names(columns: Iterable[Column]) -> list[str]:
    return [column.name for column in columns]


class Table:
    """`first_rows(place)` gives the start of a column. In `text`, the first is the likely key."""

    def __init__(
        self,
        origin: str,
        schema: pa.Schema,
        first_rows: Callable[[int], pa.Array],
        wanted: Wanted,
        text: bool = False,
    ) -> None:
        self.origin, self.wanted, self.text, self.doubts = origin, wanted, text, list[str]()
        self.indexes = (schema.pandas_metadata or {}).get("index_columns", [])
        names = [name.strip() for name in schema.names]
        # pandas and R leave the headings above an index empty.
        margin = next((place for place, name in enumerate(names) if name), 0)
        self.columns = [
            Column(
                place,
                name,
                kind_of(field.type),
                series and not headings.is_index(name),
                headings.is_index(name) or (place < margin and field.type != pa.null()),
                partial(first_rows, place),
            )
            for place, (name, field, series) in enumerate(
                zip(names, schema, headings.in_series(names), strict=True)
            )
            if name or field.type != pa.null()
        ]
        self.apart = places_of(wanted.apart, names)
        self.free = [column for column in self.columns if column.place not in self.apart.values()]

    def _called(self, names: Iterable[str]) -> list[Column]:
        return [self.columns[n] for n in places_of(names, _names(self.columns)).values()]

    def _numbers(self, key: Column | None = None) -> list[Column]:
        """Those that could be dimensions. Truth values and decimals need a series."""
        free = [c for c in self.free if c is not key and c.heading not in self.indexes]
        free = [c for c in free if not c.is_bookkeeping]
        plain_numbers = any(column.kind in _NUMBERS for column in free)
        return [
            c
            for c in free
            if c.kind in _NUMBERS
            or (c.kind is Kind.QUANTITY and (c.in_series or not plain_numbers))
        ]

    # The vector

    def _picked(self, asked: str) -> list[Column]:
        """One name, or several between commas, in which * stands for anything."""
        found = self._called([asked])
        for part in () if found else map(str.strip, asked.split(",")):
            matches = [c for c in self._numbers() if fnmatchcase(c.name.lower(), part.lower())]
            if not (own := self._called([part]) or matches):
                raise LcmdError(
                    f"{self.origin}: has no column {part!r}; it has {quoted(_names(self.columns))}"
                )
            found += own
        for column in found if len(found) > 1 or not found[0].has_vectors else ():
            if column.kind not in (*_NUMBERS, Kind.QUANTITY):
                raise self._no_numbers(column)
        keys = self._called(filter(None, [self.wanted.id_column]))
        return [column for column in dict.fromkeys(found) if column not in keys]

    def _no_numbers(self, column: Column) -> LcmdError:
        what = "bytes, and not which type of number" if column.kind is Kind.BYTES else "no numbers"
        return LcmdError(
            f"{self.origin}: its column {column.name!r} holds {what}: save the vectors as lists "
            f"of numbers, or pick others as {self.origin}:COLUMN"
        )

    def _either(self, choices: Sequence[str]) -> LcmdError:
        return LcmdError(
            f"{self.origin}: any of several columns could hold the vectors ({quoted(choices)}): "
            f"pick with FILE:COLUMN, as {self.origin}:{choices[0]}"
        )

    def packed(self) -> Column | None:
        """The column that has a whole vector in each cell, if the vectors are such."""
        found = [c for c in self.free if c.has_vectors and not headings.is_label(c.heading)]
        if named := [column for column in found if headings.is_vector(column.heading)]:
            found = named
        widths = {c: (own := c.widths(self.origin))[own > 0] for c in found}
        found = [c for c in found if len(set(widths[c])) == 1] or found
        width, numbers = {c: widths[c].max(initial=0) for c in found}, self._numbers()
        if not named and (lists := [c for c in found if c.kind is Kind.VECTOR]):
            found = [c for c in found if c in lists or width[c] >= _MANY]
        elif not named and any(column.kind is Kind.FLOAT for column in numbers):
            found = [c for c in found if width[c] >= max(_MANY, len(numbers))]
        if len(found) > 1:
            raise self._either(_names(found))
        series = [column for column in numbers if column.in_series]
        if found and not named and len(series) > max(width[found[0]], _LEAST_SERIES - 1):
            raise self._either([found[0].name, headings.stem(series[0].name)])
        return found[0] if found else None

    def _refuse_unread_vectors(self) -> None:
        """A few numbers beside a column that looks like the vectors are not the vectors."""
        for column in self.free:
            if column.kind in (Kind.BYTES, Kind.NESTED) and headings.is_vector(column.heading):
                raise self._no_numbers(column)
            if column.kind is Kind.BYTES and not headings.is_key(column.heading):
                lengths = pc.unique(pc.binary_length(column.values.drop_null())).to_pylist()
                if len(lengths) == 1 and lengths[0] >= 4 * _MANY:
                    raise self._no_numbers(column)

    def _dimensions(self, key: Column | None) -> list[Column]:
        numbers = self._numbers(key)
        series = [column for column in numbers if column.in_series]
        if len(numbers) < _MANY and len(series) < _LEAST_SERIES:
            self._refuse_unread_vectors()
        if key and key.kind is Kind.TEXT and set(key.values[:1].to_pylist()) & {*_names(numbers)}:
            return numbers  # A matrix, whose columns are its items.
        fractions = any(column.kind is Kind.FLOAT for column in numbers)
        whole = [c for c in numbers if c.kind is Kind.WHOLE and not c.in_series]
        if len(series) >= max(_LEAST_SERIES, len(numbers) / 2):
            strays = [c for c in whole if fractions or c.is_distinct]
            if others := [c for c in numbers if not c.in_series and c not in strays]:
                self.doubts.append(
                    f"{quoted(_names(others))} count as dimensions too: to leave them out, give "
                    f"{self.origin}:{headings.stem(series[0].name)}"
                )
            return [column for column in numbers if column not in strays]
        for column in whole if fractions else ():
            rows = len(column.values)
            if rows >= _MANY * (1 if column is numbers[0] else 4) and column.is_distinct:
                doubt = (
                    f"its column {column.name!r} could hold ids or values: for ids, use "
                    f"--id-column {column.name!r}; for values, give {self.origin}:*"
                )
                if not (key or self.wanted.like) and len(pc.unique(column.values)) == rows:
                    raise LcmdError(f"{self.origin}: {doubt}")
                self.doubts.append(doubt)
        if len(numbers) == 3 and whole[:2] == numbers[:2] and not (key or whole[0].is_distinct):
            self.doubts.append("if its rows are pairs, head its columns query, item and distance")
        return numbers

    def _as_before(self, like: Reading, key: Column | None) -> list[Column]:
        """The columns that gave another table's vectors, if this one has them."""
        shared = self._called(like.vector)
        if not like.by_name:
            return shared if len(shared) == 1 and shared[0].has_vectors else []
        if shared and len(shared) < len(like.vector):
            lacking = [
                *(dict.fromkeys(like.vector).keys() - places_of(like.vector, _names(shared)))
            ]
            raise OtherColumnsError(
                f"{self.origin}: lacks the columns {quoted(sorted(lacking))}, which are dimensions "
                "of the vectors that it goes with"
            )
        for column in (c for c in shared if c.kind not in (*_NUMBERS, Kind.QUANTITY)):
            raise self._no_numbers(column)
        # A longer series is another measure, which its width will show.
        stems, known = (
            {headings.stem(c.name) for c in shared},
            {*shared, *self._called(like.left_out)},
        )
        more = [c for c in self._numbers(key) if c not in known and headings.stem(c.name) in stems]
        return shared + more

    # The key

    def _likely_keys(self, free: list[Column], packed: bool) -> Iterator[list[Column]]:
        """What each rule finds, the surest first."""
        new_rules = self.wanted.like is not UNRECORDED
        scalar = [c for c in self.columns if c.kind not in (Kind.VECTOR, Kind.RECORD, Kind.NESTED)]
        scalar = [c for c in scalar if not (c.kind is Kind.BYTES and plain(c.heading) == "image")]
        headed = [[c for c in scalar if plain(c.heading) == name][:1] for name in ITEM_HEADINGS]
        yield from headed[:2]
        yield from ([c for c in own if c.is_distinct] for own in headed)
        yield [c for c in scalar if headings.ends_in_id(c.heading) and c.is_distinct]

        def is_free_key(column: Column) -> bool:
            fits = column in scalar and column.kind is not Kind.FLOAT
            return new_rules and fits and headings.is_key(column.heading) and column.is_distinct

        def rank(column: Column) -> int:
            return (*KEY_HEADINGS, name := plain(column.heading)).index(name)

        keys = sorted(filter(is_free_key, free), key=rank)
        indexes = [c for c in scalar if c.is_index and c.is_distinct]
        yield [c for c in indexes if not (keys and c.counts_up)][:1]
        texts = [c for c in free if c.kind is Kind.TEXT and not (c.is_bookkeeping or c.is_printed)]
        texts = [column for column in texts if column.is_distinct]
        if not (indexes and keys):
            yield [c for c in texts if (c is free[0] if self.text else len(texts) == 1)]
        named = [c for c in scalar if c.heading in self.indexes and not c.is_index]
        yield [c for c in named if new_rules and c.is_distinct][:1]
        yield [c for c in keys if rank(c) == rank(keys[0])]
        if not packed and (self.text or new_rules) and self._is_counter(free):
            yield free[:1]
        yield from headed

    def _is_counter(self, free: list[Column]) -> bool:
        """Whether the first column numbers the rows. The first of a matrix may look like it."""
        first, *others = free
        if first.in_series or first.is_bookkeeping or not (others and first.counts_up):
            return False
        if any(column.kind is Kind.FLOAT for column in others):
            return True
        row = [column.values[0].as_py() for column in free[:_MANY]]
        return len(first.values) >= _MANY and row != [row[0] + n for n in range(len(row))]

    def key(self, vector: Sequence[Column] = ()) -> Column | None:
        like, taken = self.wanted.like, set(vector)
        if asked := self._called(filter(None, [self.wanted.id_column])):
            return asked[0]
        if like and like.ids and like.ids[0] != "#" and (same := self._called([like.ids])):
            return same[0]
        if like and not like.ids:
            taken |= {*self._called(name for name in like.left_out if name[0] != "#")}
        if not (free := [column for column in self.free if column not in taken]):
            return None
        for found in self._likely_keys(free, bool(vector) or self.wanted.ids_only):
            if len(found := [column for column in found if column not in taken]) > 1:
                raise LcmdError(
                    f"{self.origin}: any of {quoted(_names(found))} could hold the ids: "
                    "name one with --id-column"
                )
            if found:
                return found[0]
        return None

    # Both

    def _unheaded_as_before(self) -> tuple[Column | None, list[Column]] | None:
        """Without headings, as many columns as another table has are taken to be the same."""
        like = self.wanted.like
        if like and not like.left_out and not any(column.heading for column in self.columns):
            named = dict(zip(_names(self.columns), self.columns, strict=True))
            if named.keys() == {*like.vector, like.ids} - {None} and all(
                named[name].kind in _NUMBERS for name in like.vector
            ):
                return named.get(like.ids or ""), [named[name] for name in like.vector]
        return None

    def _chosen(self) -> tuple[Column | None, list[Column]]:
        wanted, like = self.wanted, self.wanted.like
        if wanted.ids_only:
            return self.key(), []
        if not (wanted.vector or wanted.id_column) and (same := self._unheaded_as_before()):
            return same
        vector = self._picked(wanted.vector) if wanted.vector else []
        if like and not vector and (vector := self._as_before(like, None)):
            return self.key(vector), vector
        if not vector and (packed := self.packed()):
            vector = [packed]
        key = self.key(vector)
        if not (vector := vector or self._dimensions(key)):
            self._refuse_unread_vectors()
            raise LcmdError(
                f"{self.origin}: has no columns of numbers, only {quoted(_names(self.columns))}"
            )
        if like and not vector[0].has_vectors:
            if wanted.vector and like.by_name and {*self._called(like.vector)} == {*vector}:
                return key, self._called(like.vector)
            if like.vector if like.by_name else vector[0].heading:
                self.doubts.append(
                    "its columns are matched by position, as the vectors that it goes with do not "
                    "have their names"
                )
        return key, vector

    def layout(self) -> Layout:
        key, vector = self._chosen()
        used, like = {key, *vector}, self.wanted.like
        left_out = [column for column in self.free if column not in used]
        new = [column for column in left_out if not like or column.name not in like.left_out]
        if not key or (key.is_index and key.kind is Kind.WHOLE):
            could = [c for c in new if c.kind in (Kind.TEXT, Kind.WHOLE) and not c.is_printed]
            if could := [c for c in could if len(c.values) >= _MANY and c.is_distinct]:
                self.doubts.append(f"if {quoted(_names(could))} holds the ids, use --id-column")
        packed = len(vector) == 1 and vector[0].has_vectors
        width = int(vector[0].widths(self.origin)[:1].sum()) if packed else len(vector)
        if packed and not width and len(vector[0].values):
            raise LcmdError(f"{self.origin}: row 0 has no values")
        names = _names(vector)
        by_name = not packed and all(c.heading for c in vector) and len({*names}) == len(names)
        remarkable = any(not c.is_index for c in new) and not self.wanted.vector
        reading = Reading(
            key.name if key else None, names, _names(left_out), by_name, self.doubts, remarkable
        )
        places = [column.place for column in vector]
        return Layout(
            key.place if key else None, places, max(width, 1), packed, self.apart, reading
        )

    def holds_vectors(self, columns: bool = True) -> bool:
        """Whether it has vectors, and not only a few numbers about each item.

        Without `columns`, a column for each dimension counts only in a numbered series.
        """
        packed = (c for c in self.free if c.kind is Kind.VECTOR or c.is_printed)
        wide = any(headings.is_vector(c.heading) or self._is_wide(c) for c in packed)
        numbers = [c for c in self.columns if c.kind in _NUMBERS and (columns or c.in_series)]
        return wide or len(numbers) >= _MANY

    def _is_wide(self, column: Column) -> bool:
        widths = column.widths(self.origin)
        return len(set(widths)) < 2 and (column.kind is Kind.VECTOR or widths.max() >= _MANY)


def matrix_order(names: Sequence[str], ids: Sequence[str] | np.ndarray) -> list[int] | None:
    """Where columns are named after the rows, in another order: their places in the rows' order."""
    places = {name: place for place, name in enumerate(names)}
    if len(places) != len(ids) or list(names) == list(ids) or places.keys() != set(ids):
        return None
    return [places[item] for item in ids]
