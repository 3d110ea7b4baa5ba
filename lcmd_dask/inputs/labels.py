"""Class labels, matched to items by id."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Location, names_in
from lcmd_dask.inputs.archives import holds_vector, read_vector
from lcmd_dask.inputs.files import open_text, suffix
from lcmd_dask.inputs.headings import ITEM_HEADINGS, LABEL_HEADINGS
from lcmd_dask.inputs.parquet import PARQUET_SUFFIXES
from lcmd_dask.inputs.sources import is_location
from lcmd_dask.inputs.tables import composed, has_columns, read_columns

log = logging.getLogger(__name__)

UNLABELLED = -1
_ITEM, _LABEL = {"item": ITEM_HEADINGS}, {"label": LABEL_HEADINGS}


def _in_order(labels: Any, ids: np.ndarray, origin: str) -> Iterable[tuple[Any, Any]]:
    if len(labels) != len(ids):
        raise LcmdError(f"{origin}: {len(labels)} labels for {len(ids)} items")
    return zip(ids, labels, strict=True)


def _from_folders(location: Location, ids: np.ndarray) -> Iterable[tuple[Any, Any]]:
    """Ids are paths within the folder, so they hold the names of its subfolders."""
    folders = [item.rpartition("/")[0] for item in ids]
    if not any(folders):
        raise LcmdError(
            f"{location}: labels come from the names of subfolders, and no item is in one: "
            f"the ids are like {ids[0]!r}"
        )
    return zip(ids, folders, strict=True)


def _from_lines(location: Location, ids: np.ndarray) -> Iterable[tuple[Any, Any]]:
    """UDLF's name:class, or else one label a line."""
    with open_text(location) as text:
        lines = {n: line.strip() for n, line in enumerate(text.lines(), 1) if line.strip()}
    if not any(":" in line for line in lines.values()):
        return _in_order(list(lines.values()), ids, str(location))
    for number in (number for number, line in lines.items() if ":" not in line):
        raise LcmdError(f"{location}: line {number} is not of the form name:class")
    parts = (line.rpartition(":") for line in lines.values())
    return [(name.strip(), label.strip()) for name, _, label in parts]


def _from_file(location: Location, ids: np.ndarray) -> Iterable[tuple[Any, Any]]:
    if holds_vector(location):
        return _in_order(read_vector(location), ids, str(location))
    if names_in(location):
        return _from_folders(location, ids)
    if has_columns(location, _ITEM | _LABEL):
        return zip(*read_columns(location, _ITEM, _LABEL), strict=True)
    if suffix(location) not in (".csv", ".tsv", *PARQUET_SUFFIXES):
        return _from_lines(location, ids)
    raise LcmdError(f"{location}: needs a header with the columns item and label")


def read_labels(labels: Any, ids: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """A class number for each id, or `UNLABELLED`; and the classes' names.

    `labels` is a file, a folder whose subfolders are the classes, a mapping from id to label,
    or one label for each id, in order. Empty labels, and those of other items, are ignored.
    """
    origin = str(labels) if is_location(labels) else "labels"
    if is_location(labels):
        pairs = _from_file(labels, ids)
    else:
        pairs = labels.items() if isinstance(labels, Mapping) else _in_order(labels, ids, origin)
    numbers: dict[str, int] = {}
    by_id: dict[str, int] = {}
    for item, label in pairs:
        if label is None or str(label) in ("", "nan"):
            continue
        number = numbers.setdefault(composed(label), len(numbers))
        if by_id.setdefault(composed(item), number) != number:
            raise LcmdError(f"{origin}: item {str(item)!r} has two different labels")
    if not by_id:
        raise LcmdError(f"{origin}: has no labels")
    classes = np.array([by_id.get(composed(item), UNLABELLED) for item in ids], np.int32)
    if (classes == UNLABELLED).all():
        raise LcmdError(
            f"{origin}: none of its items is in the collection: it has {next(iter(by_id))!r}, "
            f"and the ids are like {ids[0]!r}"
        )
    folded = {name.casefold(): name for name in numbers}
    for name in [name for name in numbers if folded[name.casefold()] != name][:1]:
        log.warning(f"{origin}: {name!r} and {folded[name.casefold()]!r} count as two classes")
    return classes, list(numbers)


def class_numbers(labels: Any, ids: np.ndarray) -> np.ndarray:
    return read_labels(labels, ids)[0]
