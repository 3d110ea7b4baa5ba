"""Read class labels and cameras, in the forms that data sets ship them in.

Evaluation and classification need one class for each item. Besides the forms in `io.columns`,
labels may be one-hot rows, a COCO file, or the subfolders that the images lie in. Cameras, which
re-identification benchmarks record, are read in the same way under `CAMERA_ROLE`. A "split" is a
folder such as `train` or `test`, which is not a class.
"""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lcmd_dask.errors import LcmdError
from lcmd_dask.filesystem import Folder, list_folder
from lcmd_dask.io import formats
from lcmd_dask.io.arrow_types import ARROW_TEXT, clean_array, first_true, is_list_type
from lcmd_dask.io.columns import load_argument, to_column
from lcmd_dask.io.headings import CAMERA_HEADINGS, LABEL_HEADINGS, ColumnRole, quote_names
from lcmd_dask.io.matching import KeyTargets, align_column_to_ids, row_number_ids
from lcmd_dask.io.objects import is_location
from lcmd_dask.io.shards import list_files_under
from lcmd_dask.io.tables import Column
from lcmd_dask.io.text_values import (
    MISSING_WORDS,
    is_printed_lists,
    nullify_words,
    parse_booleans,
    parse_lists,
)
from lcmd_dask.io.zarr import is_zarr

log = logging.getLogger(__name__)

LABEL_ROLE = ColumnRole(
    "label", (*LABEL_HEADINGS, "labelid", "classid", "categoryid", "pid", "personid")
)
CAMERA_ROLE = ColumnRole("camera", CAMERA_HEADINGS)
# The class number of an item that has no label.
UNLABELLED = -1
# The label that clusterings give to noise, and re-identification benchmarks to junk images.
JUNK_LABEL = "-1"
_JUNK_SPELLING = re.compile(r"-0*1(\.0+)?")

# What is left of a missing value after a program has converted a typed column to text.
_MISSING_AS_TEXT = ("", "nan", "<NA>")
# Names of splits, such as `train`, `val2017` and `test_set`.
_SPLIT = re.compile(
    r"(bounding_box_)?(train(ing|val)?|test(ing)?|val(id(ation)?)?|dev|eval|query|gallery)"
    r"([ _-]?(\d+|set|data|images))?",
    re.I,
)
# Folders that hold images, and say nothing about their class.
_CONTAINER = re.compile(r"images?|imgs?|jpegimages", re.I)
# Names such as `unlabelled` and `unsorted`.
_NO_CLASS = re.compile(r"_?un(labell?ed|sorted|classified|categori[sz]ed|annotated)\w*", re.I)


def folder_classes(paths: Sequence[str], origin: str) -> pa.Array:
    """Return the class of each path, which is its folder without the names of any splits.

    A path directly in a split, or in a folder such as `unlabelled`, has none.
    """
    folders = [path.rpartition("/")[0] for path in paths]
    children = defaultdict(set)
    for folder in set(folders):
        names = folder.split("/")
        for depth, name in enumerate(names):
            children[tuple(names[:depth])].add(name)

    def is_class_named_like_split(names: list[str]) -> bool:
        """Return whether the last folder is a class that only looks like a split, as `train` may.

        Such a class lies inside a split, or beside other classes.
        """
        is_in_split = any(map(_SPLIT.fullmatch, names[:-1]))
        if is_in_split and names[-1].lower() == "train":
            return True
        others = children[tuple(names[:-1])] - {names[-1]}
        others = {n for n in others if not (_CONTAINER.fullmatch(n) or _NO_CLASS.fullmatch(n))}
        splits = sum(bool(_SPLIT.fullmatch(name)) for name in others)
        return len(others) > splits and (not splits or is_in_split)

    def class_of(folder: str) -> str | None:
        names = folder.split("/")
        # A folder that holds all the others is the data set itself.
        is_root = len(children[tuple(names)]) > 1 and all(
            len(children[tuple(names[:depth])]) == 1 for depth in range(len(names))
        )
        if is_root or any(map(_NO_CLASS.fullmatch, names)):
            return None
        class_parts = [n for n in names if not (_SPLIT.fullmatch(n) or _CONTAINER.fullmatch(n))]
        if _SPLIT.fullmatch(names[-1]):
            return "/".join([*class_parts, names[-1]]) if is_class_named_like_split(names) else None
        is_bare_split = _CONTAINER.fullmatch(names[-1]) and _SPLIT.fullmatch(["", *names][-2])
        if is_bare_split:
            return None
        return "/".join(class_parts) or None

    classes = {folder: class_of(folder) for folder in dict.fromkeys(folders)}
    names = [name for name in dict.fromkeys(classes.values()) if name]
    if not names:
        raise LcmdError(
            f"{origin}: labels come from subfolders that are classes, and its images lie in splits "
            f"or in no subfolder, as {paths[0]!r} does: give a table of item and label"
        )
    _warn_of_lookalikes(origin, names, [name.rpartition("/")[2] for name in names])
    return pa.array([classes[folder] for folder in folders], ARROW_TEXT)


def _warn_of_lookalikes(origin: str, names: Sequence[str], simplified: Sequence[str]) -> None:
    """Warn of the first two classes whose `simplified` names are the same."""
    seen: dict[str, str] = {}
    for name, simple in zip(names, simplified, strict=True):
        if seen.setdefault(simple, name) != name:
            log.warning(f"{origin}: {seen[simple]!r} and {name!r} count as two classes")
            return


def _is_image_folder(location: Any, ids: pa.Array | None) -> bool:
    """Return whether the labels are a folder of images, and not a zarr array or Parquet shards."""
    if not (is_location(location) and list_folder(location)) or is_zarr(location):
        return False
    first = ids[0].as_py() if ids else ""
    has_first_item = "/" in first and Folder.at(f"{location}/{first}").is_file()
    return has_first_item or not list_files_under(location, [formats.PARQUET_FORMAT])


def _coco_column(document: Mapping[str, Any], origin: str) -> Column:
    """Return a row for each annotation: its image's file name, and its category's name."""
    try:
        files = {image["id"]: image["file_name"] for image in document["images"]}
        names = {category["id"]: category["name"] for category in document["categories"]}
        keys = [files[annotation["image_id"]] for annotation in document["annotations"]]
        labels = [names[annotation["category_id"]] for annotation in document["annotations"]]
    except (KeyError, TypeError) as error:
        raise LcmdError(f"{origin}: not a whole COCO file, as it lacks {error}") from error
    return replace(
        Column.from_values(labels, origin), keys=Column.from_values(keys, origin).names()
    )


def _several_labels_error(column: Column, row: int, role: ColumnRole) -> LcmdError:
    item = f"row {row}" if column.keys is None else f"item {column.keys[row].as_py()!r}"
    return LcmdError(f"{column.origin}: {item} has several {role.noun}s, and may have only one")


def _as_flags(values: pa.Array) -> np.ndarray | None:
    """Convert 0, 1, false and true to booleans, and null to false. Return None for other values."""
    if pa.types.is_nested(values.type):
        return None
    flags = parse_booleans(values.cast(ARROW_TEXT).fill_null("0"), digits=True)
    return None if flags.null_count else flags.to_numpy(zero_copy_only=False)


def _from_one_hot(
    column: Column, flags: np.ndarray, names: Sequence[str], role: ColumnRole
) -> Column:
    """Return the name of each row's true flag, or null. `flags` has the shape (rows, classes)."""
    counts = flags.sum(axis=1)
    if (counts > 1).any():
        raise _several_labels_error(column, int((counts > 1).argmax()), role)
    classes = pa.array([None if _NO_CLASS.fullmatch(name) else name for name in names], ARROW_TEXT)
    values = classes.take(pa.array(flags.argmax(axis=1), mask=counts == 0))
    return replace(column, values=values, untyped=False)


def _single_labels(column: Column, role: ColumnRole) -> Column:
    """Turn one-hot rows and one-element lists into plain labels. Refuse multi-label items."""
    values = column.values
    if pa.types.is_struct(values.type):
        fields = [_as_flags(field) for field in values.flatten()]
        flags = [field for field in fields if field is not None]
        if len(flags) < len(fields):
            raise LcmdError(
                f"{column.origin}: needs a header with the columns item and {role.noun}; "
                f"or pick one of {quote_names(values.type.names)}, as FILE:COLUMN"
            )
        return _from_one_hot(column, np.column_stack(flags), values.type.names, role)
    if values.type == ARROW_TEXT and is_printed_lists(values):
        values = parse_lists(values)
    elif values.type == ARROW_TEXT and column.untyped:
        joined_row = first_true(pc.match_substring_regex(values, r"^\d+([\s;|]+\d+)+$"))
        if joined_row is not None:
            raise _several_labels_error(column, joined_row, role)
    if not is_list_type(values.type):
        return column
    lengths = pc.list_value_length(values).fill_null(0).to_numpy()
    elements = clean_array(values.flatten())
    width = int(lengths.max(initial=0))
    if width <= 1:
        return replace(
            column, values=elements.take(pa.array(lengths.cumsum() - 1, mask=lengths == 0))
        )
    one_hot = _as_flags(elements) if (lengths == width).all() else None
    if one_hot is None:
        raise _several_labels_error(column, int((lengths > 1).argmax()), role)
    return _from_one_hot(
        column, one_hot.reshape(-1, width), row_number_ids(width).to_pylist(), role
    )


def _refuse_joined_labels(column: Column, names: Sequence[str], role: ColumnRole) -> None:
    """Refuse a label such as `cat|dog`, whose parts are labels too."""
    known = set(names)
    for name in names:
        pieces = re.split(r"\s*[|;,]\s*", name)
        if len(pieces) > 1 and known.issuperset(pieces):
            raise _several_labels_error(column, pc.index(column.names(), name).as_py(), role)


def read_label_column(
    labels: Any, ids: pa.Array | None, role: ColumnRole = LABEL_ROLE, all_ids: bool = True
) -> Column:
    """Read labels or cameras as text, with null for none. They are not yet matched to the ids.

    `ids` help to find a table's column of ids. Labels from folders need the id of every item, so
    they are refused without `all_ids`, as when only the items in some search results are known.
    """
    if role is LABEL_ROLE and _is_image_folder(labels, ids):
        if not (ids and all_ids):
            raise LcmdError(f"{labels}: a gallery's labels need a table of item and label")
        return Column(str(labels), folder_classes(ids.to_pylist(), str(labels)), ids)
    loaded = load_argument(labels, f"{role.noun}s", role)
    if isinstance(loaded.data, Mapping) and {"images", "annotations"} <= loaded.data.keys():
        column = _coco_column(loaded.data, loaded.origin)
    else:
        items = KeyTargets.from_ids(ids) if ids else None
        column = to_column(loaded, role, items, one_hot=role is LABEL_ROLE)
    if column.values.type == ARROW_TEXT:
        words = (*MISSING_WORDS, "") if column.untyped else _MISSING_AS_TEXT
        column = replace(column, values=nullify_words(column.values, words))
    column = _single_labels(column, role)
    coded = column.names().dictionary_encode()
    names = [unicodedata.normalize("NFC", name) for name in coded.dictionary.to_pylist()]
    if not names:
        raise LcmdError(f"{column.origin}: has no {role.noun}s")
    _refuse_joined_labels(column, coded.dictionary.to_pylist(), role)
    values = pa.array(
        [JUNK_LABEL if _JUNK_SPELLING.fullmatch(name) else name for name in names], ARROW_TEXT
    )
    return replace(column, values=values.take(coded.indices), untyped=False)


def read_label_names(
    labels: Any,
    ids: Sequence[str] | np.ndarray,
    role: ColumnRole = LABEL_ROLE,
    frame_index: str | None = None,
) -> Column:
    """Return each item's label or camera as text, or null, in the order of the `ids`.

    `frame_index` is a digest of the index of the items' DataFrame (see `align_column_to_ids`).
    """
    items = pa.array(ids, ARROW_TEXT)
    return align_column_to_ids(read_label_column(labels, items, role), items, role, frame_index)


def encode_classes(column: Column, role: ColumnRole = LABEL_ROLE) -> tuple[np.ndarray, list[str]]:
    """Convert the result of `read_label_names` to class numbers, and the names of the classes.

    An item with no label, or with the junk label, gets `UNLABELLED`.
    """
    values = nullify_words(column.values, (JUNK_LABEL,)) if role is LABEL_ROLE else column.values
    coded = values.dictionary_encode()
    names = coded.dictionary.to_pylist()
    if not names:
        raise LcmdError(f"{column.origin}: has no {role.noun}s for the items of the collection")
    _warn_of_lookalikes(column.origin, names, [name.casefold() for name in names])
    return coded.indices.fill_null(UNLABELLED).to_numpy(), names


def read_labels(
    labels: Any, ids: Sequence[str] | np.ndarray, frame_index: str | None = None
) -> tuple[np.ndarray, list[str]]:
    """Return a class number for each id, or `UNLABELLED`; and the names of the classes."""
    return encode_classes(read_label_names(labels, ids, LABEL_ROLE, frame_index))
