"""Diffused vectors, in memory or streamed to a file."""

from collections.abc import Iterator
from itertools import starmap
from typing import Any

import numpy as np

from lcmd_dask.folders import Folder, Location
from lcmd_dask.io.writers import check_output_name, vectors_schema, vectors_table, write_table
from lcmd_dask.lcmd.diffused_vectors import DiffusionEmbedder
from lcmd_dask.limits import check_memory
from lcmd_dask.query.reading import read_queries
from lcmd_dask.query.searcher import Searcher
from lcmd_dask.spans import split_range
from lcmd_dask.store import Snapshot, schema

_CACHE_BYTES = 256 << 20
_ROWS_AT_ONCE = 8192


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
