"""Diffused vectors, in memory or streamed to a file.

A store as the text files that the UDLF framework reads.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import starmap
from typing import Any

import numpy as np

from lcmd_dask.analysis.label_propagation import read_item_labels
from lcmd_dask.errors import LcmdError
from lcmd_dask.filesystem import Folder, Location
from lcmd_dask.io.labels import UNLABELLED, encode_classes
from lcmd_dask.io.writers import (
    atomic_output_path,
    check_output_name,
    vectors_schema,
    vectors_table,
    write_table,
)
from lcmd_dask.lcmd.embedding import DiffusionEmbedder
from lcmd_dask.limits import check_memory
from lcmd_dask.pipeline.query import Searcher
from lcmd_dask.pipeline.query_input import read_queries
from lcmd_dask.ranges import split_range
from lcmd_dask.store import Snapshot, schema

_CACHE_BYTES = 256 << 20
_ROWS_AT_ONCE = 8192

_CELLS_AT_ONCE = 1 << 22
# UDLF splits its files at white space, and its classes at the colon.
_SEPARATORS = re.compile(r"[\s:]")


def _blocks(
    snapshot: Snapshot, diffused: DiffusionEmbedder
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Rows and their vectors in store order, in which nearby walks visit the same items."""
    for span in split_range(snapshot.n_rows, _ROWS_AT_ONCE):
        live = snapshot.is_live(rows := np.arange(span.start, span.stop))
        yield rows[live], diffused.embed_rows(rows)[live]


def embed_all_items(snapshot: Snapshot) -> np.ndarray:
    diffused = DiffusionEmbedder(snapshot, _CACHE_BYTES)
    remedy = "write them to a file with `lcmd embed`"
    check_memory(snapshot.folder.url, snapshot.n_items, 4 * diffused.width + 16, remedy)
    positions = snapshot.input_positions()
    vectors = np.empty((snapshot.n_items, diffused.width), np.float32)
    for rows, block in _blocks(snapshot, diffused):
        vectors[positions[rows]] = block
    return vectors


def export_embeddings(store: Location, inputs: Any, ids: Any, file: Location) -> int:
    """Those of the `inputs`, or else of the items. Returns how many."""
    check_output_name(file, ".parquet")
    snapshot = Snapshot.open(Folder.at(store), None)
    if inputs is not None:
        searcher, counts = Searcher(snapshot), []

        def counted(names: np.ndarray, vectors: np.ndarray) -> Any:
            counts.append(len(names))
            return vectors_table(names, vectors)

        layout = vectors_schema(searcher.embedder.width)
        blocks = searcher.embed(read_queries(snapshot, inputs, ids))
        write_table(file, layout, starmap(counted, blocks))
        return sum(counts)
    diffused = DiffusionEmbedder(snapshot, _CACHE_BYTES)
    tables = (
        vectors_table(snapshot[schema.IDS].take(rows), vectors)
        for rows, vectors in _blocks(snapshot, diffused)
        if len(rows)
    )
    write_table(file, vectors_schema(diffused.width), tables)
    return snapshot.n_items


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
