"""Line up a column of values, such as labels, with the items of a collection.

The items have "ids". A column may have "keys", which say which id each of its values is for;
without keys, it is matched by position. Keys are often spelt a little differently from the ids: in
another Unicode form, as `3.0` for `3`, or as a path from another folder. `align_column_to_ids`
allows for that, and `find_key_column` tells which column of a table has the keys.
"""

import hashlib
import logging
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lcmd_dask.errors import LcmdError
from lcmd_dask.ids import IdIndex
from lcmd_dask.io import formats
from lcmd_dask.io.arrow_types import ARROW_TEXT, ColumnKind, all_match, clean_array
from lcmd_dask.io.column_mapping import ColumnChooser, ColumnProfile
from lcmd_dask.io.headings import ColumnRole, is_key_heading, is_label_heading
from lcmd_dask.io.tables import BATCH_ROWS, Column, InputTable
from lcmd_dask.ranges import split_batches

log = logging.getLogger(__name__)

_INTEGER = r"^(0|-?[1-9]\d*)$"


def row_number_ids(count: int, first: int = 0) -> pa.Array:
    """Return row numbers as text, which are the ids of items that have no others."""
    return pa.array(np.arange(first, first + count)).cast(ARROW_TEXT)


def _to_nfd_array(ids: pa.Array) -> pa.Array:
    """Decompose accents. macOS names files with é as two characters, and people type one."""
    return pc.utf8_normalize(ids, "NFD")


def _id_batches(ids: pa.Array) -> Iterator[np.ndarray]:
    """Yield ids for an `IdIndex`, which takes much less memory than Arrow's hash tables."""
    return (
        _to_nfd_array(part).to_numpy(zero_copy_only=False)
        for part in split_batches(ids, BATCH_ROWS)
    )


def _path_tails(name: str, with_stems: bool) -> Iterator[str]:
    """Yield a path and its tails: a/b.jpg gives a/b.jpg and b.jpg.

    Each tail is also yielded without a final `.0`. `with_stems` does the same for image suffixes.
    """
    folders = name.replace("\\", "/").split("/")
    for start in range(len(folders)):
        tail = "/".join(folders[start:])
        yield tail
        if tail.endswith(".0") or (with_stems and formats.is_image_name(tail)):
            yield tail.rpartition(".")[0]


def _match_tails(long: pa.Array, short: pa.Array, origin: str | None) -> dict[int, int]:
    """Map the position of each `long` path to the position of its tail among the `short` names.

    A tail that fits two paths raises an error that names `origin`, unless `origin` is None.
    """
    # Plain integers may be row numbers, which need not be the numbers in the files' names.
    with_stems = not all_match(short, _INTEGER)
    positions = {name: position for position, name in enumerate(short.to_pylist())}
    matches: dict[int, int] = {}
    owners: dict[str, str] = {}
    for position, name in enumerate(long.to_pylist()):
        tail = next((tail for tail in _path_tails(name, with_stems) if tail in positions), None)
        if tail is not None:
            if owners.setdefault(tail, name) != name and origin:
                raise LcmdError(f"{origin}: {tail!r} could be {owners[tail]!r} or {name!r}")
            matches[position] = positions[tail]
    return matches


def _match_paths(ids: pa.Array, keys: pa.Array, origin: str | None) -> dict[int, int]:
    """Map positions in `ids` to positions in `keys`, if either array holds tails of the other."""
    matches = _match_tails(ids, keys, origin)
    return matches or {item: key for key, item in _match_tails(keys, ids, origin).items()}


def match_ids(ids: pa.Array, keys: pa.Array, origin: str) -> pa.Array:
    """Return each id's position among the keys, or null.

    If no key equals an id, both are compared as paths, which may lack leading folders or a suffix.
    """
    index = IdIndex(_id_batches(keys), len(keys))

    def find(names: pa.Array) -> np.ndarray:
        return np.concatenate([np.empty(0, np.int32), *map(index.find, _id_batches(names))])

    positions = find(ids)
    if (positions >= 0).any() or not len(keys):
        # Match the id `3.0` to the key `3`, unless another id has already matched that key.
        has_point_zero = pc.ends_with(ids, ".0").to_numpy(zero_copy_only=False)
        lacking = np.flatnonzero((positions < 0) & has_point_zero)
        retried = find(pc.utf8_slice_codeunits(ids.take(lacking), 0, -2))
        positions[lacking] = np.where(np.isin(retried, positions), -1, retried)
        return pa.array(positions, mask=positions < 0)
    matches = _match_paths(_to_nfd_array(ids), _to_nfd_array(keys), origin)
    if matches:
        item, key = next(iter(matches.items()))
        log.info(f"{origin}: {keys[key].as_py()!r} is taken for {ids[item].as_py()!r}, and so on")
    return pa.array([matches.get(item) for item in range(len(ids))], pa.int32())


def deduplicate_keys(column: Column, role: ColumnRole) -> Column:
    """Keep one value for each key. A key with two different values is refused."""
    assert column.keys is not None
    keys, values = column.keys, column.values
    if not len(IdIndex(_id_batches(keys), len(keys)).possible_duplicates()):
        return column
    row_of_key: dict[str, int] = {}
    python_values = values.to_pylist()
    for row, key in enumerate(_to_nfd_array(keys).to_pylist()):
        earlier = python_values[row_of_key.setdefault(key, row)]
        if earlier is None:
            row_of_key[key] = row
        elif python_values[row] not in (None, earlier):
            raise LcmdError(
                f"{column.origin}: item {keys[row].as_py()!r} has two different {role.noun}s, "
                f"{earlier!r} and {python_values[row]!r}, and may have only one"
            )
    return column.take(pa.array(list(row_of_key.values())))


def index_digest(keys: pa.Array) -> str:
    """Return a short digest of a pandas index of integers, given as text."""
    return hashlib.sha256(" ".join(keys.to_pylist()).encode()).hexdigest()[:20]


def check_row_numbers(column: Column, ids: pa.Array, frame_index: str | None) -> None:
    """Refuse keys that may count the rows in another way than the items' ids do."""
    assert column.keys is not None
    if ids[:1].to_pylist() != ["0"] or not ids.equals(row_number_ids(len(ids))):
        return
    if column.index_keys and frame_index:
        raise LcmdError(
            f"{column.origin}: its index is not that of the DataFrame that the items came from: "
            "put it in their order, or give a mapping from their row numbers"
        )
    if len(column) != len(ids):
        return
    if not pc.is_in(row_number_ids(len(ids), 1), column.keys).false_count:
        raise LcmdError(
            f"{column.origin}: numbers the items from 1, and their ids are row numbers from 0: "
            "give the values alone, in the items' order"
        )
    if column.index_keys:
        log.warning(f"{column.origin}: is matched by its index; for its order, use .to_numpy()")


def align_column_to_ids(
    column: Column, ids: pa.Array, role: ColumnRole, frame_index: str | None = None
) -> Column:
    """Return a value for each of the ids, in their order, with null for an item that has none.

    `frame_index` is the `index_digest` of the DataFrame that the items came from, if that had been
    sorted or filtered. A Series with the same index (`index_keys`) is matched by position.
    """
    origin = column.origin
    if frame_index and column.index_keys and frame_index == index_digest(column.keys):
        column = replace(column, keys=None, index_keys=False)
    if column.keys is None:
        if len(column) != len(ids):
            raise LcmdError(f"{origin}: has {len(column):,} values for {len(ids):,} items")
        return column
    column = deduplicate_keys(column, role)
    assert column.keys is not None
    positions = match_ids(ids, column.keys, origin)
    matched = len(ids) - positions.null_count
    if column.index_keys and matched < len(column) and (len(column) == len(ids) or not matched):
        raise LcmdError(
            f"{origin}: is matched by its index, which has numbers that are not items: "
            "to match by position, give .to_numpy()"
        )
    if len(column) and len(ids) and not matched:
        raise LcmdError(
            f"{origin}: none of its items is in the collection: it is for ids like "
            f"{column.keys[0].as_py()!r}, and the items' are like {ids[0].as_py()!r}"
        )
    check_row_numbers(column, ids, frame_index)
    return replace(column, keys=None).take(positions)


def find_ids(ids: np.ndarray, find: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Return the rows `find(ids)`, and retry each unknown id (−1) in its other spellings."""
    rows = find(ids)
    for respell in (to_nfc, _to_nfd, to_float_spelling):
        missing = np.flatnonzero(rows < 0)
        if len(missing):
            rows[missing] = find(np.array([respell(item) for item in ids[missing]], object))
    return rows


def to_nfc(item: str) -> str:
    """Return an id in Unicode's composed form, in which é is one character."""
    return unicodedata.normalize("NFC", item)


def _to_nfd(item: str) -> str:
    return unicodedata.normalize("NFD", item)


def to_float_spelling(item: str) -> str:
    """Spell the id `3` as `3.0`, which is how a store has it if its other ids are like `2.5`."""
    return f"{item}.0" if re.fullmatch(r"-?\d+", item) else item


# Finding the column of keys


def _count_in_ids(ids: pa.Array, keys: pa.Array) -> int:
    exact = pc.is_in(ids, keys).true_count
    return exact or len(_match_paths(_to_nfd_array(ids), _to_nfd_array(keys), None))


def _count_by_lookup(find: Callable[[np.ndarray], np.ndarray], keys: pa.Array) -> int:
    return int((find_ids(keys.to_numpy(zero_copy_only=False), find) >= 0).sum())


@dataclass(frozen=True)
class KeyTargets:
    """The items that a column's keys should name.

    `count` is their number, and `count_matches(keys)` returns how many of them the keys name.
    """

    count: int
    count_matches: Callable[[pa.Array], int]

    @classmethod
    def from_ids(cls, ids: pa.Array) -> "KeyTargets":
        """Describe items whose ids are all in memory."""
        return cls(len(ids), partial(_count_in_ids, ids))

    @classmethod
    def from_lookup(cls, find: Callable[[np.ndarray], np.ndarray], count: int) -> "KeyTargets":
        """Describe a store's items, given a function that finds the rows of ids, or else −1."""
        return cls(count, partial(_count_by_lookup, find))

    def match_fraction(self, keys: pa.Array) -> float:
        """Return how many items the keys name, as a fraction of the most that they could name."""
        named = self.count_matches(pc.unique(keys.drop_null()))
        return named / max(min(len(keys), self.count), 1)


def _could_be_key(column: ColumnProfile) -> bool:
    if column.kind not in (ColumnKind.TEXT, ColumnKind.INTEGER):
        return False
    if column.in_series or column.is_printed:
        return False
    # A column that counts the rows adds nothing to their order.
    is_counter = column.counts_up and column.heading and not is_key_heading(column.heading)
    return column.is_distinct and not (is_counter or is_label_heading(column.heading))


def find_key_column(
    table: InputTable, items: KeyTargets | None, value: int | None, only_value: bool
) -> int | None:
    """Return the position of the column that names most items, or else has a heading like `id`.

    `value` is the position of the column of values, if it is known. Integers that name the items
    but lack a heading such as `id` could also be an attribute, such as a rank. They raise an error,
    unless `only_value` says that `value` is the only column that holds values.
    """
    by_heading = table.find_ids(value)
    if items is None:
        return by_heading
    columns = [c for c in ColumnChooser(table).columns if c.position != by_heading]
    # The ids may also be wanted as an attribute, so a text column can be both keys and values.
    columns = [
        c for c in columns if c.position != value or (c.kind is ColumnKind.TEXT and not only_value)
    ]
    rivals = {column.position: column for column in columns if _could_be_key(column)}
    if not rivals:
        return by_heading
    if by_heading is not None:
        first_keys = Column(table.origin, clean_array(table.head(by_heading))).names()
        if items.match_fraction(first_keys) == 1:
            return by_heading
    candidates = [] if by_heading is None else [by_heading]
    candidates += sorted(rivals, key=lambda position: position == value)
    fractions = {n: items.match_fraction(table.read(n).names()) for n in candidates}
    best = max(fractions, key=fractions.__getitem__)
    if best == by_heading or fractions[best] <= 0.5:
        return by_heading
    heading = rivals[best].heading
    is_headed_integers = rivals[best].kind is ColumnKind.INTEGER and heading
    if is_headed_integers and not (only_value or is_key_heading(heading)):
        raise LcmdError(
            f"{table.origin}: its column {heading!r} could hold ids or values: head the ids `id`"
        )
    return best
