"""Decide which column of a table holds the ids, and which columns hold the vectors.

The same rules apply to every format. docs/files.md states them.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lcmd_dask.errors import LcmdError
from lcmd_dask.io import headings
from lcmd_dask.io.arrow_types import NUMERIC_KINDS, ColumnKind, column_kind, to_plain_array
from lcmd_dask.io.headings import (
    ID_HEADINGS,
    KEY_HEADINGS,
    find_headings,
    normalise_heading,
    quote_names,
)
from lcmd_dask.io.tables import InputTable, MemoryTable
from lcmd_dask.io.vector_cells import is_printed_vector, unpack_vectors

# This many rows without a repeat suggest a key, and this many columns of numbers a vector.
_MANY = 8
_MIN_SERIES = 4
# A key with a few repeats is still the key, and is later refused for them.
_DISTINCT_SHARE = 0.9
_PLAIN_NUMBERS = ColumnKind.FLOAT, ColumnKind.INTEGER
_NAMES_SHOWN = 6


class ColumnMismatchError(LcmdError):
    """A table has only some of the columns that it should share with another."""


@dataclass(frozen=True)
class ColumnMapping:
    """How an input was read. A store keeps this, and reads queries and updates in the same way.

    Attributes
    ----------
    ids, vector, left_out
        The names of the columns. One without a heading is called #1, #2 and so on.
    by_name
        Whether each dimension is a column with its own heading.
    recorded
        False for a store that was built before mappings were kept.
    frame_index
        For a DataFrame that had been sorted or filtered, a digest of its index.
    doubts
        Warnings about other ways to read the table.
    surprising
        Whether a column was left out that no option and no earlier mapping accounts for.
    """

    ids: str | None = None
    vector: Sequence[str] = ()
    left_out: Sequence[str] = ()
    by_name: bool = False
    recorded: bool = True
    frame_index: str | None = field(default=None, compare=False)
    doubts: Sequence[str] = field(default=(), compare=False)
    surprising: bool = field(default=False, compare=False)

    def record(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("ids", "vector", "left_out", "by_name")}

    def describe_vector(self) -> str:
        if len(self.vector) > _NAMES_SHOWN:
            return f" from the columns {self.vector[0]!r} to {self.vector[-1]!r}"
        return f" from {quote_names(self.vector)}" if self.vector else ""


@dataclass(frozen=True)
class ReadOptions:
    """What is known about an input before it is opened.

    Attributes
    ----------
    id_column, vector
        The columns that the user has named. `vector` follows the colon in FILE:COLUMN.
    attributes
        Columns that are attributes, and so are not dimensions.
    like
        The mapping of another table, which this one continues.
    first_row
        For neighbour lists, the number of the first row, if the user has given it.
    usual_first_row
        The same as a store has recorded it. It is used only where the lists do not show it.
    """

    id_column: str | None = None
    vector: str | None = None
    attributes: Collection[str] = ()
    reference_mapping: ColumnMapping | None = None
    first_row: int | None = None
    default_first_row: int | None = None


@dataclass(frozen=True)
class ColumnLayout:
    """The positions of the chosen columns. If `packed`, one column holds whole vectors."""

    ids: int | None
    vector: list[int]
    width: int
    packed: bool
    attributes: list[int]
    mapping: ColumnMapping


class ColumnProfile:
    """What the heading, the type and the first rows of one column show."""

    def __init__(self, table: InputTable, position: int, in_series: bool) -> None:
        self._table, self.position = table, position
        self.heading = table.names[position]
        self.name = self.heading or f"#{position + 1}"
        self.kind = column_kind(table.types[position])
        self.in_series = in_series and not headings.is_index_heading(self.heading)

    @cached_property
    def is_index(self) -> bool:
        return self._table.is_index(self.position)

    @cached_property
    def values(self) -> pa.Array:
        return to_plain_array(self._table.head(self.position))

    @cached_property
    def is_distinct(self) -> bool:
        distinct = 0 if self.values.type == pa.null() else pc.count_distinct(self.values).as_py()
        return distinct >= _DISTINCT_SHARE * len(self.values)

    @cached_property
    def counts_up(self) -> bool:
        numbers = self.values.to_pylist() if self.kind is ColumnKind.INTEGER else []
        return len(numbers) > 1 and any(numbers == [*range(n, n + len(numbers))] for n in (0, 1))

    @cached_property
    def is_printed(self) -> bool:
        first = self.values.drop_null()[:1].to_pylist() if self.kind is ColumnKind.TEXT else []
        return any(map(is_printed_vector, first))

    @property
    def has_vectors(self) -> bool:
        return self.kind in (ColumnKind.VECTOR, ColumnKind.RECORD) or self.is_printed

    @cached_property
    def widths(self) -> np.ndarray:
        return unpack_vectors(self.values, self._table.origin)[0]

    @cached_property
    def is_metadata(self) -> bool:
        """Whether its heading says that it describes the items, and so is not a dimension."""
        if normalise_heading(self.heading) in ID_HEADINGS or headings.is_label_heading(
            self.heading
        ):
            return True
        return self.is_index or (
            self.kind is ColumnKind.INTEGER and headings.is_key_heading(self.heading)
        )


def _names(columns: Iterable[ColumnProfile]) -> list[str]:
    return [column.name for column in columns]


class ColumnChooser:
    """Applies the rules to one table. `free` has the columns that are not attributes."""

    def __init__(self, table: InputTable, options: ReadOptions | None = None) -> None:
        self._table, self._origin = table, table.origin
        self._options = options or ReadOptions()
        self._doubts: list[str] = []
        self.columns = [
            ColumnProfile(table, position, in_series)
            for position, in_series in enumerate(headings.mark_numbered_series(table.names))
            if table.names[position] or table.types[position] != pa.null()
        ]
        found = find_headings(self._options.attributes, table.names)
        structs = [name.partition(".")[0] for name in self._options.attributes if name not in found]
        self._attributes = [*found.values(), *find_headings(structs, table.names).values()]
        self.non_attribute_columns = [
            column for column in self.columns if column.position not in self._attributes
        ]

    def _named(self, *names: str | None) -> list[ColumnProfile]:
        positions = find_headings(filter(None, names), _names(self.columns))
        return [self.columns[position] for position in positions.values()]

    def _numbers(self, key: ColumnProfile | None = None) -> list[ColumnProfile]:
        """Return the columns that could be dimensions."""
        free = [
            c
            for c in self.non_attribute_columns
            if c is not key and c.heading not in self._table.index_names
        ]
        free = [column for column in free if not column.is_metadata]
        if not any(column.kind in _PLAIN_NUMBERS for column in free):
            return [column for column in free if column.kind is ColumnKind.QUANTITY]
        # Beside ordinary numbers, truth values and decimals must be a numbered series.
        return [
            c
            for c in free
            if c.kind in _PLAIN_NUMBERS or (c.kind is ColumnKind.QUANTITY and c.in_series)
        ]

    def _require_numbers(self, columns: Iterable[ColumnProfile]) -> None:
        for column in columns:
            if column.kind not in NUMERIC_KINDS:
                what = (
                    "bytes of an unknown type" if column.kind is ColumnKind.BYTES else "no numbers"
                )
                raise LcmdError(
                    f"{self._origin}: its column {column.name!r} holds {what}: save the vectors "
                    f"as lists of numbers, or pick others as {self._origin}:COLUMN"
                )

    def _ambiguous_vector(self, choices: Sequence[str]) -> LcmdError:
        return LcmdError(
            f"{self._origin}: any of several columns could hold the vectors ({quote_names(choices)}): "
            f"pick with FILE:COLUMN, as {self._origin}:{choices[0]}"
        )

    def _requested_vector(self, request: str) -> list[ColumnProfile]:
        """The request is one name, or several between commas, in which * stands for anything."""
        found = self._named(request)
        patterns = [] if found else [part.strip() for part in request.split(",")]
        for pattern in patterns:
            matches = self._named(pattern) or [
                c for c in self._numbers() if fnmatchcase(c.name.lower(), pattern.lower())
            ]
            if not matches:
                known = quote_names(_names(self.columns))
                raise LcmdError(f"{self._origin}: has no column {pattern!r}; it has {known}")
            found += matches
        if len(found) > 1 or not found[0].has_vectors:
            self._require_numbers(found)
        keys = self._named(self._options.id_column)
        return [column for column in dict.fromkeys(found) if column not in keys]

    def _packed_vector(self) -> list[ColumnProfile]:
        """Return the one column that has a whole vector in each cell, or no column."""
        found = [
            c
            for c in self.non_attribute_columns
            if c.has_vectors and not headings.is_label_heading(c.heading)
        ]
        named = [column for column in found if headings.is_vector_heading(column.heading)]
        found = named or found
        found = [c for c in found if len(set(c.widths[c.widths > 0])) == 1] or found
        width = {column: column.widths.max(initial=0) for column in found}
        numbers = self._numbers()
        if not named and any(column.kind is ColumnKind.VECTOR for column in found):
            found = [c for c in found if c.kind is ColumnKind.VECTOR or width[c] >= _MANY]
        elif not named and any(column.kind is ColumnKind.FLOAT for column in numbers):
            found = [c for c in found if width[c] >= max(_MANY, len(numbers))]
        if len(found) > 1:
            raise self._ambiguous_vector(_names(found))
        series = [column for column in numbers if column.in_series]
        if found and not named and len(series) > max(width[found[0]], _MIN_SERIES - 1):
            raise self._ambiguous_vector([found[0].name, headings.series_pattern(series[0].name)])
        return found

    def _refuse_unreadable_vectors(self) -> None:
        """A few numbers beside a column that looks like the vectors are not the vectors."""
        for column in self.non_attribute_columns:
            if column.kind in (ColumnKind.BYTES, ColumnKind.NESTED) and headings.is_vector_heading(
                column.heading
            ):
                self._require_numbers([column])
            if column.kind is ColumnKind.BYTES and not headings.is_key_heading(column.heading):
                lengths = pc.unique(pc.binary_length(column.values.drop_null())).to_pylist()
                if len(lengths) == 1 and lengths[0] >= 4 * _MANY:
                    self._require_numbers([column])

    def _check_possible_ids(
        self, column: ColumnProfile, is_first: bool, key: ColumnProfile | None
    ) -> None:
        """Warn of distinct integers among fractions. Refuse them if the table has no other ids."""
        rows = len(column.values)
        if rows < (_MANY if is_first else 4 * _MANY) or not column.is_distinct:
            return
        doubt = (
            f"its column {column.name!r} could hold ids or values: for ids, use "
            f"`id_column={column.name!r}`; for values, give {self._origin}:*"
        )
        if not (key or self._options.reference_mapping) and len(pc.unique(column.values)) == rows:
            raise LcmdError(f"{self._origin}: {doubt}")
        self._doubts.append(doubt)

    def _dimensions(self, key: ColumnProfile | None) -> list[ColumnProfile]:
        """Return the columns that each hold one dimension."""
        numbers = self._numbers(key)
        series = [column for column in numbers if column.in_series]
        if len(numbers) < _MANY and len(series) < _MIN_SERIES:
            self._refuse_unreadable_vectors()
        if (
            key
            and key.kind is ColumnKind.TEXT
            and set(key.values[:1].to_pylist()) & {*_names(numbers)}
        ):
            return numbers  # A matrix, whose columns are named after its items.
        has_fractions = any(column.kind is ColumnKind.FLOAT for column in numbers)
        integers = [c for c in numbers if c.kind is ColumnKind.INTEGER and not c.in_series]
        if len(series) >= max(_MIN_SERIES, len(numbers) / 2):
            strays = [column for column in integers if has_fractions or column.is_distinct]
            others = [c for c in numbers if not c.in_series and c not in strays]
            if others:
                self._doubts.append(
                    f"{quote_names(_names(others))} count as dimensions too: to leave them out, give "
                    f"{self._origin}:{headings.series_pattern(series[0].name)}"
                )
            return [column for column in numbers if column not in strays]
        if has_fractions:
            for column in integers:
                self._check_possible_ids(column, column is numbers[0], key)
        like_pairs = len(numbers) == 3 and integers[:2] == numbers[:2]
        if like_pairs and not (key or integers[0].is_distinct):
            self._doubts.append("if its rows are pairs, head its columns query, item and distance")
        return numbers

    def _vector_like(self, like: ColumnMapping) -> list[ColumnProfile]:
        """Return the columns that gave another table's vectors, if this one has them."""
        shared = self._named(*like.vector)
        if not like.by_name:
            return shared if len(shared) == 1 and shared[0].has_vectors else []
        if shared and len(shared) < len(like.vector):
            lacking = set(like.vector) - find_headings(like.vector, _names(shared)).keys()
            raise ColumnMismatchError(
                f"{self._origin}: lacks the columns {quote_names(sorted(lacking))}, which are "
                "dimensions of the vectors that it goes with"
            )
        self._require_numbers(shared)
        # A longer series is another measure. Its columns are kept, so that its width shows that.
        patterns = {headings.series_pattern(column.name) for column in shared}
        known = {*shared, *self._named(*like.left_out)}
        new = [column for column in self._numbers() if column not in known]
        return shared + [c for c in new if headings.series_pattern(c.name) in patterns]

    def _key_candidates(
        self, free: list[ColumnProfile], has_vector: bool
    ) -> Iterator[list[ColumnProfile]]:
        """Yield what each rule for the ids finds, in the order and with the numbers of the manual.

        A store without a recorded mapping was built before rules 6 and 7, and before the index of
        a DataFrame was read. Its updates skip those, so that its ids do not change.
        """
        all_rules = (
            self._options.reference_mapping is None or self._options.reference_mapping.recorded
        )
        flat = [
            c
            for c in self.columns
            if c.kind not in (ColumnKind.VECTOR, ColumnKind.RECORD, ColumnKind.NESTED)
        ]
        flat = [
            c
            for c in flat
            if not (c.kind is ColumnKind.BYTES and normalise_heading(c.heading) == "image")
        ]
        if not all_rules and isinstance(self._table, MemoryTable):
            flat = [c for c in flat if c.heading not in self._table.index_names]
        headed = [
            [c for c in flat if normalise_heading(c.heading) == name][:1] for name in ID_HEADINGS
        ]
        keys = [c for c in free if all_rules and c in flat and c.kind is not ColumnKind.FLOAT]
        keys = [
            column
            for column in keys
            if headings.is_key_heading(column.heading) and column.is_distinct
        ]

        yield from headed[:2]  # Rule 2: item or id.
        for columns in headed:  # Rule 3: name, file and the like, and then an ending of _id.
            yield [column for column in columns if column.is_distinct]
        yield [c for c in flat if headings.ends_in_id(c.heading) and c.is_distinct]
        indexes = [column for column in flat if column.is_index and column.is_distinct]
        yield [c for c in indexes if not (keys and c.counts_up)][:1]  # Rule 4: an unnamed index.
        if not (indexes and keys):  # Rule 5: text, and then a named index.
            texts = [
                c for c in free if c.kind is ColumnKind.TEXT and c in flat and not c.is_metadata
            ]
            texts = [column for column in texts if not column.is_printed and column.is_distinct]
            yield [c for c in texts if (c is free[0] if self._table.untyped else len(texts) == 1)]
        named = [c for c in flat if c.heading in self._table.index_names and not c.is_index]
        yield [column for column in named if all_rules and column.is_distinct][:1]
        for heading in KEY_HEADINGS:  # Rule 6: a heading like a key's.
            yield [column for column in keys if normalise_heading(column.heading) == heading]
        yield keys
        if not has_vector and (self._table.untyped or all_rules) and _starts_with_counter(free):
            yield free[:1]  # Rule 7.
        yield from headed  # With repeats, which are then refused by name.

    def choose_id_column(
        self, vector: Sequence[ColumnProfile] = (), has_vector: bool = False
    ) -> ColumnProfile | None:
        """Return the column of ids, which is none of the columns of the `vector`."""
        like, taken = self._options.reference_mapping, set(vector)
        earlier = like.ids if like and like.ids and not like.ids.startswith("#") else None
        requested = self._named(self._options.id_column, earlier)
        if requested:
            return requested[0]
        if like and not like.ids:
            taken.update(self._named(*(name for name in like.left_out if name[0] != "#")))
        free = [column for column in self.non_attribute_columns if column not in taken]
        if not free:
            return None
        for found in self._key_candidates(free, has_vector or bool(vector)):
            found = [column for column in found if column not in taken]
            if len(found) > 1:
                raise LcmdError(
                    f"{self._origin}: any of {quote_names(_names(found))} could hold the ids: "
                    "name one with `id_column`"
                )
            if found:
                return found[0]
        return None

    def _has_unheaded_columns_of(self, like: ColumnMapping) -> bool:
        """Without headings, a table with as many columns as another is taken to have the same."""
        if like.left_out or any(column.heading for column in self.columns):
            return False
        same_count = set(_names(self.columns)) == {*like.vector, like.ids} - {None}
        dimensions = (column for column in self.columns if column.name != like.ids)
        return same_count and all(column.kind in _PLAIN_NUMBERS for column in dimensions)

    def _key_and_vector(self) -> tuple[ColumnProfile | None, list[ColumnProfile]]:
        request, like = self._options.vector, self._options.reference_mapping
        if like and not request:
            if not self._options.id_column and self._has_unheaded_columns_of(like):
                by_name = dict(zip(_names(self.columns), self.columns, strict=True))
                return by_name.get(like.ids or ""), [by_name[name] for name in like.vector]
            vector = self._vector_like(like)
            if vector:
                return self.choose_id_column(vector), vector
        vector = (self._requested_vector(request) if request else []) or self._packed_vector()
        key = self.choose_id_column(vector)
        vector = vector or self._dimensions(key)
        if not vector:
            self._refuse_unreadable_vectors()
            known = quote_names(_names(self.columns))
            raise LcmdError(f"{self._origin}: has no columns of numbers, only {known}")
        if like and not vector[0].has_vectors:
            if request and like.by_name and set(self._named(*like.vector)) == set(vector):
                return key, self._named(*like.vector)
            if like.vector if like.by_name else vector[0].heading:
                self._doubts.append(
                    "its columns are matched by position, as the vectors that it goes with do not "
                    "have their names"
                )
        return key, vector

    def choose_layout(self, ids_only: bool = False) -> ColumnLayout:
        """Choose the columns. With `ids_only`, the vectors are in another file."""
        key, vector = (
            (self.choose_id_column(has_vector=True), []) if ids_only else self._key_and_vector()
        )
        used, like = {key, *vector}, self._options.reference_mapping
        left_out = [column for column in self.non_attribute_columns if column not in used]
        new = [column for column in left_out if not like or column.name not in like.left_out]
        if not key or (key.is_index and key.kind is ColumnKind.INTEGER):
            possible = [
                c
                for c in new
                if c.kind in (ColumnKind.TEXT, ColumnKind.INTEGER) and not c.is_printed
            ]
            possible = [c for c in possible if len(c.values) >= _MANY and c.is_distinct]
            if possible:
                self._doubts.append(
                    f"if {quote_names(_names(possible))} holds the ids, use `id_column`"
                )
        packed = len(vector) == 1 and vector[0].has_vectors
        width = int(vector[0].widths[:1].sum()) if packed else len(vector)
        if packed and not width and len(vector[0].values):
            raise LcmdError(f"{self._origin}: row 0 has no values")
        names = _names(vector)
        mapping = ColumnMapping(
            ids=key.name if key else None,
            vector=names,
            left_out=_names(left_out),
            by_name=not packed and all(c.heading for c in vector) and len({*names}) == len(names),
            doubts=self._doubts,
            surprising=any(not column.is_index for column in new) and not self._options.vector,
        )
        positions = [column.position for column in vector]
        ids = key.position if key else None
        return ColumnLayout(ids, positions, max(width, 1), packed, self._attributes, mapping)

    def holds_vectors(self, series_only: bool = False) -> bool:
        """Whether the table has vectors, and not just a few numbers about each item.

        With `series_only`, a column for each dimension counts only in a numbered series.
        """
        for column in self.non_attribute_columns:
            if column.kind is ColumnKind.VECTOR or column.is_printed:
                if headings.is_vector_heading(column.heading):
                    return True
                wide = column.kind is ColumnKind.VECTOR or column.widths.max() >= _MANY
                if wide and len(set(column.widths)) < 2:
                    return True
        numbers = [column for column in self.columns if column.kind in _PLAIN_NUMBERS]
        return sum(column.in_series or not series_only for column in numbers) >= _MANY


def _starts_with_counter(columns: list[ColumnProfile]) -> bool:
    """Whether the first column numbers the rows. The first column of a matrix may look like it."""
    first, *others = columns
    if first.in_series or first.is_metadata or not (others and first.counts_up):
        return False
    if any(column.kind is ColumnKind.FLOAT for column in others):
        return True
    row = [column.values[0].as_py() for column in columns[:_MANY]]
    return len(first.values) >= _MANY and row != [row[0] + n for n in range(len(row))]


def matrix_column_order(names: Sequence[str], ids: Sequence[str]) -> list[int] | None:
    """If the columns are named after the rows but in another order, return the order to read."""
    positions = {name: position for position, name in enumerate(names)}
    if len(positions) != len(ids) or list(names) == list(ids) or positions.keys() != set(ids):
        return None
    return [positions[item] for item in ids]
