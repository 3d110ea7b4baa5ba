"""Class labels, matched to items by id."""

import logging
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Location, names_in
from lcmd_dask.inputs.archives import holds_vector, read_vector
from lcmd_dask.inputs.files import open_text, suffix
from lcmd_dask.inputs.headings import ITEM_HEADINGS, LABEL_HEADINGS
from lcmd_dask.inputs.held import without_torch
from lcmd_dask.inputs.parquet import PARQUET_SUFFIXES
from lcmd_dask.inputs.sources import is_location
from lcmd_dask.inputs.tables import composed, has_columns, read_columns

log = logging.getLogger(__name__)

UNLABELLED = -1
_ITEM, _LABEL = {"item": ITEM_HEADINGS}, {"label": LABEL_HEADINGS}
_CAMERA = {"camera": ("camera", "cam", "cameraid", "camid")}


def _in_order(labels: Any, ids: np.ndarray | None, origin: str) -> Iterable[tuple[Any, Any]]:
    if ids is None:
        return enumerate(labels)
    if len(labels) != len(ids):
        raise LcmdError(f"{origin}: {len(labels)} labels for {len(ids)} items")
    return zip(ids, labels, strict=True)


def _from_folders(location: Location, ids: np.ndarray | None) -> Iterable[tuple[Any, Any]]:
    """Ids are paths within the folder, so they hold the names of its subfolders."""
    if ids is None:
        raise LcmdError(f"{location}: a gallery's labels need a table of item and label")
    folders = [item.rpartition("/")[0] for item in ids]
    if not any(folders):
        raise LcmdError(
            f"{location}: labels come from the names of subfolders, and no item is in one: "
            f"the ids are like {ids[0]!r}"
        )
    return zip(ids, folders, strict=True)


def _from_lines(location: Location, ids: np.ndarray | None) -> Iterable[tuple[Any, Any]]:
    """UDLF's name:class, or else one label a line."""
    with open_text(location) as text:
        lines = {n: line.strip() for n, line in enumerate(text.lines(), 1) if line.strip()}
    if not any(":" in line for line in lines.values()):
        return _in_order(list(lines.values()), ids, str(location))
    for number in (number for number, line in lines.items() if ":" not in line):
        raise LcmdError(f"{location}: line {number} is not of the form name:class")
    parts = (line.rpartition(":") for line in lines.values())
    return [(name.strip(), label.strip()) for name, _, label in parts]


def _from_file(location: Location, ids: np.ndarray | None) -> Iterable[tuple[Any, Any]]:
    if holds_vector(location):
        return _in_order(read_vector(location), ids, str(location))
    if names_in(location):
        return _from_folders(location, ids)
    if has_columns(location, _ITEM | _LABEL):
        return zip(*read_columns(location, _ITEM, _LABEL), strict=True)
    if suffix(location) not in (".csv", ".tsv", *PARQUET_SUFFIXES):
        return _from_lines(location, ids)
    raise LcmdError(f"{location}: needs a header with the columns item and label")


def labels_by_id(labels: Any, ids: np.ndarray | None, what: str = "label") -> dict[str, str]:
    """Those that are not empty. Labels in order are those of `ids`, or else of row numbers.

    `what` is label or camera, and names a table's column.
    """
    origin, labels = str(labels) if is_location(labels) else f"{what}s", without_torch(labels)
    pairs: Iterable[tuple[Any, Any]]
    if is_location(labels) and what == "camera" and not holds_vector(labels):
        items, cameras = read_columns(labels, _ITEM, _CAMERA)
        if cameras is None:
            raise LcmdError(f"{labels}: needs a header with the columns item and camera")
        pairs = zip(items, cameras, strict=True)
    elif is_location(labels):
        pairs = _from_file(labels, ids)
    else:
        pairs = labels.items() if isinstance(labels, Mapping) else _in_order(labels, ids, origin)
    by_id: dict[str, str] = {}
    for item, label in pairs:
        if label is None or str(label) in ("", "nan"):
            continue
        if by_id.setdefault(composed(item), text := sys.intern(composed(label))) != text:
            raise LcmdError(f"{origin}: item {str(item)!r} has two different {what}s")
    if not by_id:
        raise LcmdError(f"{origin}: has no {what}s")
    return by_id


def read_labels(labels: Any, ids: np.ndarray, what: str = "label") -> tuple[np.ndarray, list[str]]:
    """A class number for each id, or `UNLABELLED`; and the classes' names.

    `labels` is a file, a folder whose subfolders are the classes, a mapping from id to label,
    or one label for each id, in order. Empty labels, and those of other items, are ignored.
    """
    origin = str(labels) if is_location(labels) else f"{what}s"
    by_id = labels_by_id(labels, ids, what)
    numbers = {name: number for number, name in enumerate(dict.fromkeys(by_id.values()))}
    own = (numbers.get(by_id.get(composed(item), ""), UNLABELLED) for item in ids)
    classes = np.fromiter(own, np.int32, len(ids))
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
