"""A store as the text files that the UDLF framework reads."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from lcmd_dask.curation.labelling import read_item_labels
from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Folder, Location
from lcmd_dask.io.labels import UNLABELLED, encode_classes
from lcmd_dask.io.writers import atomic_output_path
from lcmd_dask.spans import split_range
from lcmd_dask.store import Snapshot, schema

_CELLS_AT_ONCE = 1 << 22
# UDLF splits its files at white space, and its classes at the colon.
_SEPARATORS = re.compile(r"[\s:]")


def _plain(name: str) -> str:
    return _SEPARATORS.sub(lambda found: f"%{ord(found[0]):02X}", name)


def _write_lines(location: str, lines: Iterable[str]) -> None:
    with (
        atomic_output_path(location) as path,
        path.open("w", encoding="utf-8", newline="\n") as file,
    ):
        file.writelines(f"{line}\n" for line in lines)


def _write_numbers(location: str, blocks: Iterable[np.ndarray], form: str) -> None:
    with atomic_output_path(location) as path, path.open("wb") as file:
        for block in blocks:
            np.savetxt(file, block, form)


def _ranked_lists(snapshot: Snapshot, order: np.ndarray) -> Iterator[np.ndarray]:
    positions = np.empty(snapshot.n_rows, np.int32)
    positions[order] = np.arange(len(order))
    for part in split_range(len(order), _CELLS_AT_ONCE // snapshot.top + 1):
        lists = snapshot[schema.RANKS.rows].take(order[part.start : part.stop])[:, : snapshot.top]
        yield np.column_stack([part, positions[lists]])


def _similarities(snapshot: Snapshot, order: np.ndarray) -> Iterator[np.ndarray]:
    """UDLF ranks by the matrix alone, and expects each item to come first in its own row."""
    for part in split_range(len(order), _CELLS_AT_ONCE // snapshot.n_rows + 1):
        block = snapshot[schema.DIFFUSED].take(order[part.start : part.stop])[:, order]
        block[np.arange(len(part)), part] = 1.001 * block.max(axis=1)
        yield block


def export_udlf(snapshot: Snapshot, out: Location, labels: Any = None) -> list[str]:
    """Write lists.txt and ranks.txt; classes.txt with labels; matrix.txt after exact mode."""
    order, folder = snapshot.input_order(), Folder.at(out)
    ids = snapshot.rows_to_ids(order)
    names, classes = [_plain(item) for item in ids], None
    if labels is not None:
        numbers, class_names = encode_classes(read_item_labels(snapshot, labels))
        for item in ids[numbers == UNLABELLED][:1]:
            raise LcmdError(f"UDLF needs a class for every item, and {item!r} has none")
        classes = [
            f"{name}:{_plain(class_names[n])}" for name, n in zip(names, numbers, strict=True)
        ]
    if folder.local_path:
        with folder.translate_errors("create", ""):
            folder.local_path.mkdir(parents=True, exist_ok=True)
    written = ["lists.txt", "ranks.txt"]
    _write_lines(f"{folder.url}/lists.txt", names)
    _write_numbers(f"{folder.url}/ranks.txt", _ranked_lists(snapshot, order), "%d")
    if classes:
        written.append("classes.txt")
        _write_lines(f"{folder.url}/classes.txt", classes)
    if schema.DIFFUSED in snapshot:
        written.append("matrix.txt")
        _write_numbers(f"{folder.url}/matrix.txt", _similarities(snapshot, order), "%.7g")
    return written
