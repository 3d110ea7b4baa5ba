"""Line values up with the items: which column has the keys, and which item each key names."""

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
from lcmd_dask.io import formats, headings
from lcmd_dask.io.arrow_types import ARROW_TEXT, ColumnKind, all_match, clean_array
from lcmd_dask.io.column_mapping import ColumnChooser, ColumnProfile
from lcmd_dask.io.headings import ColumnRole
from lcmd_dask.io.tables import BATCH_ROWS, Column, InputTable
from lcmd_dask.ranges import split_batches

log = logging.getLogger(__name__)

_INTEGER = r"^(0|-?[1-9]\d*)$"


def row_number_ids(count: int, first: int = 0) -> pa.Array:
    """Return the ids of items that have none of their own."""
    return pa.array(np.arange(first, first + count)).cast(ARROW_TEXT)


def _decomposed(ids: pa.Array) -> pa.Array:
    """macOS names files with é as two characters, and people type one."""
    return pc.utf8_normalize(ids, "NFD")


def _id_batches(ids: pa.Array) -> Iterator[np.ndarray]:
    """Yield ids for an `IdIndex`, which takes much less memory than Arrow's hash tables."""
    return (
        _decomposed(part).to_numpy(zero_copy_only=False) for part in split_batches(ids, BATCH_ROWS)
    )


def _path_tails(name: str, with_stems: bool) -> Iterator[str]:
    folders = name.replace("\\", "/").split("/")
    for start in range(len(folders)):
        tail = "/".join(folders[start:])
        yield tail
        if tail.endswith(".0") or (with_stems and formats.is_image_name(tail)):
            yield tail.rpartition(".")[0]


def _match_tails(long: pa.Array, short: pa.Array, origin: str | None) -> dict[int, int]:
    """Map positions in `long` to those of the `short` names that they end in.

    A short name that fits two long ones is refused, unless there is no `origin` to blame.
    """
    # Plain integers may be row numbers, which need not be the numbers in the files' names.
    with_stems = not all_match(short, _INTEGER)
    positions = {name: position for position, name in enumerate(short.to_pylist())}
    found: dict[int, int] = {}
    owners: dict[str, str] = {}
    for position, name in enumerate(long.to_pylist()):
        tail = next((tail for tail in _path_tails(name, with_stems) if tail in positions), None)
        if tail is not None:
            if owners.setdefault(tail, name) != name and origin:
                raise LcmdError(f"{origin}: {tail!r} could be {owners[tail]!r} or {name!r}")
            found[position] = positions[tail]
    return found


def _match_paths(ids: pa.Array, keys: pa.Array, origin: str | None) -> dict[int, int]:
    """Map positions in `ids` to those in `keys`, where either are the ends of the others."""
    found = _match_tails(ids, keys, origin)
    return found or {item: key for key, item in _match_tails(keys, ids, origin).items()}


def match_ids(ids: pa.Array, keys: pa.Array, origin: str) -> pa.Array:
    """Return each id's position among the keys, or null.

    If no key is an id, they may be the same paths from another folder, or without their suffix.
    """
    index = IdIndex(_id_batches(keys), len(keys))

    def find(names: pa.Array) -> np.ndarray:
        return np.concatenate([np.empty(0, np.int32), *map(index.find, _id_batches(names))])

    positions = find(ids)
    if (positions >= 0).any() or not len(keys):
        # Among fractions, a store may spell the id 3 as `3.0`.
        lacking = np.flatnonzero((positions < 0) & pc.ends_with(ids, ".0").to_numpy(False))
        spare = find(pc.utf8_slice_codeunits(ids.take(lacking), 0, -2))
        positions[lacking] = np.where(np.isin(spare, positions), -1, spare)
        return pa.array(positions, mask=positions < 0)
    found = _match_paths(_decomposed(ids), _decomposed(keys), origin)
    if found:
        item, key = next(iter(found.items()))
        log.info(f"{origin}: {keys[key].as_py()!r} is taken for {ids[item].as_py()!r}, and so on")
    return pa.array([found.get(item) for item in range(len(ids))], pa.int32())


def deduplicate_keys(column: Column, role: ColumnRole) -> Column:
    """Keep one value for each key. A key with two different values is refused."""
    assert column.keys is not None
    keys, values = column.keys, column.values
    if not len(IdIndex(_id_batches(keys), len(keys)).possible_duplicates()):
        return column
    chosen: dict[str, int] = {}
    listed = values.to_pylist()
    for row, key in enumerate(_decomposed(keys).to_pylist()):
        earlier = listed[chosen.setdefault(key, row)]
        if earlier is None:
            chosen[key] = row
        elif listed[row] not in (None, earlier):
            raise LcmdError(
                f"{column.origin}: item {keys[row].as_py()!r} has two different {role.noun}s, "
                f"{earlier!r} and {listed[row]!r}, and may have only one"
            )
    return column.take(pa.array(list(chosen.values())))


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
    if (
        len(column) == len(ids)
        and not pc.is_in(row_number_ids(len(ids), 1), column.keys).false_count
    ):
        raise LcmdError(
            f"{column.origin}: numbers the items from 1, and their ids are row numbers from 0: "
            "give the values alone, in the items' order"
        )
    if column.index_keys and len(column) == len(ids):
        log.warning(f"{column.origin}: is matched by its index; for its order, use .to_numpy()")


def align_column_to_ids(
    column: Column, ids: pa.Array, role: ColumnRole, frame_index: str | None = None
) -> Column:
    """Return a value for each of the ids, in their order, with null for an item that has none.

    `frame_index_digest` is the `index_digest` of the DataFrame that the items came from, if it had been
    sorted or filtered. Values with the same index are in the items' order.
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
    """Return `find(ids)`, which is −1 for an unknown id. Other spellings are tried for those."""
    rows = find(ids)
    for respell in (to_nfc, _decomposed_name, to_float_spelling):
        missing = np.flatnonzero(rows < 0)
        if len(missing):
            rows[missing] = find(np.array([respell(item) for item in ids[missing]], object))
    return rows


def to_nfc(item: str) -> str:
    return unicodedata.normalize("NFC", item)


def _decomposed_name(item: str) -> str:
    return unicodedata.normalize("NFD", item)


def to_float_spelling(item: str) -> str:
    """Spell the id `3` as `3.0`. A store has that where its ids are such text, as versions are."""
    return f"{item}.0" if re.fullmatch(r"-?\d+", item) else item


# Finding the column of keys


def _count_named(ids: pa.Array, keys: pa.Array) -> int:
    exact = pc.is_in(ids, keys).true_count
    return exact or len(_match_paths(_decomposed(ids), _decomposed(keys), None))


def _count_found(find: Callable[[np.ndarray], np.ndarray], keys: pa.Array) -> int:
    return int((find_ids(keys.to_numpy(zero_copy_only=False), find) >= 0).sum())


@dataclass(frozen=True)
class KeyTargets:
    """The items that some values are for. `count_named(keys)` counts those that the keys name."""

    count: int
    count_matches: Callable[[pa.Array], int]

    @classmethod
    def from_ids(cls, ids: pa.Array) -> "KeyTargets":
        return cls(len(ids), partial(_count_named, ids))

    @classmethod
    def from_lookup(cls, find: Callable[[np.ndarray], np.ndarray], count: int) -> "KeyTargets":
        """For a store, which can `find` the rows of some ids without reading all of its own."""
        return cls(count, partial(_count_found, find))

    def match_fraction(self, keys: pa.Array) -> float:
        """Return the share of the keys that name different items, or of the items if fewer."""
        named = self.count_matches(pc.unique(keys.drop_null()))
        return named / max(min(len(keys), self.count), 1)


def _could_be_key(column: ColumnProfile) -> bool:
    if (
        column.kind not in (ColumnKind.TEXT, ColumnKind.INTEGER)
        or column.in_series
        or column.is_printed
    ):
        return False
    # A column that counts the rows adds nothing to their order.
    is_counter = column.counts_up and column.heading and not headings.is_key_heading(column.heading)
    return column.is_distinct and not (is_counter or headings.is_label_heading(column.heading))


def find_key_column(
    table: InputTable, items: KeyTargets | None, value: int | None, only_value: bool
) -> int | None:
    """Return the column that names most items, or else the one that is headed like ids.

    Distinct whole numbers under another heading could also be an attribute, such as a rank. They
    are refused, unless `only_value` says that no column but the one at `value` holds values.
    """
    headed = table.find_ids(value)
    if items is None:
        return headed
    columns = [c for c in ColumnChooser(table).columns if c.position != headed]
    # The ids may themselves be kept as an attribute.
    columns = [
        c for c in columns if c.position != value or (c.kind is ColumnKind.TEXT and not only_value)
    ]
    rivals = {column.position: column for column in columns if _could_be_key(column)}
    if not rivals:
        return headed
    if headed is not None:
        head = Column(table.origin, clean_array(table.head(headed))).names()
        if items.match_fraction(head) == 1:
            return headed
    candidates = [] if headed is None else [headed]
    candidates += sorted(rivals, key=lambda position: position == value)
    shares = {n: items.match_fraction(table.read(n).names()) for n in candidates}
    best = max(shares, key=shares.__getitem__)
    if best == headed or shares[best] <= 0.5:
        return headed
    heading = rivals[best].heading
    if (
        rivals[best].kind is ColumnKind.INTEGER
        and heading
        and not (only_value or headings.is_key_heading(heading))
    ):
        raise LcmdError(
            f"{table.origin}: its column {heading!r} could hold ids or values: head the ids `id`"
        )
    return best
