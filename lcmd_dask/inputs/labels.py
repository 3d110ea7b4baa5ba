"""Class labels, matched to items by id."""

import logging
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Folder, Location, names_in
from lcmd_dask.inputs.archives import holds_vector, read_vector
from lcmd_dask.inputs.files import open_text, picked, suffix
from lcmd_dask.inputs.headings import ITEM_HEADINGS, LABEL_HEADINGS, plain
from lcmd_dask.inputs.held import without_torch
from lcmd_dask.inputs.sources import is_location
from lcmd_dask.inputs.tables import (
    Headings,
    composed,
    has_columns,
    parquet_files,
    read_columns,
    restored,
)

log = logging.getLogger(__name__)

UNLABELLED = -1
_ITEM, _LABEL = (
    {"item": ITEM_HEADINGS},
    {"label": (*LABEL_HEADINGS, "labelid", "classid", "categoryid")},
)
_SPLITS = ("train", "training", "test", "testing", "val", "valid", "validation", "dev")
# What programs write for no label; −1 marks junk or noise.
_NONE = ("", "nan", "<NA>")
_NO_CLASS = ("-1", "-1.0")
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
    classes = {}
    for folder in dict.fromkeys(folders):
        *above, last = folder.split("/")
        classes[folder] = "/".join([*(n for n in above if n.lower() not in _SPLITS), last])
    lasts = {name.rpartition("/")[2]: name for name in classes.values()}
    for name in [n for n in classes.values() if lasts[n.rpartition("/")[2]] != n][:1]:
        other = lasts[name.rpartition("/")[2]]
        log.warning(f"{location}: {name!r} and {other!r} count as two classes")
    return zip(ids, map(classes.get, folders), strict=True)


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
    file, name = picked(location)
    label = {name: [plain(name)]} if name else _LABEL
    folder_of_images = ids is not None and "/" in ids[0] and Folder.at(f"{file}/{ids[0]}").is_file()
    if names_in(file) and (folder_of_images or not parquet_files(file)):
        return _from_folders(file, ids)
    if has_columns(file, _ITEM | label):
        return zip(*read_columns(file, _ITEM, label), strict=True)
    if suffix(file) not in (".csv", ".tsv") and not (name or parquet_files(file)):
        return _from_lines(file, ids)
    if parquet_files(file) and has_columns(file, label):
        return _in_order(read_columns(file, {}, label)[0], ids, file)
    return _without_ids(file, label, ids)


def _without_ids(file: str, label: Headings, ids: np.ndarray | None) -> Iterable[tuple[Any, Any]]:
    """One column, or a column beside one that has no usual heading, such as pandas' index."""
    ((what, headings),) = label.items()
    if not parquet_files(file):
        with open_text(file) as text:
            splits = [[cells for _, cells in text.rows(each)] for each in "\t;,"]
        rows = max(splits, key=lambda rows: max(map(len, rows), default=0))
        headed = [n for row in rows[:1] for n, cell in enumerate(row) if plain(cell) in headings]
        if rows and all(len(row) == 1 for row in rows):
            return _in_order(restored([r[0] for r in rows[len(headed) :]]).to_pylist(), ids, file)
        if len(headed) == 1 and len(rows[0]) == 2:
            item = {"item": [plain(rows[0][1 - headed[0]])]}
            return zip(*read_columns(file, item, label), strict=True)
    raise LcmdError(f"{file}: needs a header with the columns item and {what}")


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
        labels = labels.to_pylist() if hasattr(labels, "to_pylist") else labels
        pairs = labels.items() if isinstance(labels, Mapping) else _in_order(labels, ids, origin)
    by_id: dict[str, str] = {}
    absent = _NONE + _NO_CLASS * (what == "label")
    for item, label in pairs:
        if label is None or str(label) in absent:
            continue
        if by_id.setdefault(composed(item), text := sys.intern(composed(label))) != text:
            raise LcmdError(f"{origin}: item {str(item)!r} has two different {what}s")
    if not by_id:
        raise LcmdError(f"{origin}: has no {what}s")
    return by_id


def read_labels(labels: Any, ids: np.ndarray, what: str = "label") -> tuple[np.ndarray, list[str]]:
    """A class number for each id, or `UNLABELLED`; and the classes' names.

    `labels` is a file, a folder whose subfolders are the classes, a mapping from id to label,
    or one label for each id, in order. Empty labels, −1, and those of other items, are ignored.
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
