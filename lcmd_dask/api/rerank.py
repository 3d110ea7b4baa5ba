"""`rerank`: arrays in and arrays out, through a store that lasts only for the call."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from lcmd_dask.api.arguments import validate_arguments
from lcmd_dask.api.exports import embed_all_items
from lcmd_dask.errors import LcmdError
from lcmd_dask.filesystem import Folder
from lcmd_dask.io.column_mapping import ColumnMapping, ReadOptions
from lcmd_dask.io.headings import quote_names
from lcmd_dask.io.objects import is_frame
from lcmd_dask.io.sources import to_array, wrap_array
from lcmd_dask.io.tables import to_input_table
from lcmd_dask.io.vectors import series_to_query_frame, table_source
from lcmd_dask.limits import MIB, check_memory, validate_integer
from lcmd_dask.measures.measure import check_metric_domain, parse_metric_name
from lcmd_dask.measures.metrics import VECTOR_METRICS
from lcmd_dask.neighbours.search import RowFilter
from lcmd_dask.pipeline.build import build_generation, publish_snapshot
from lcmd_dask.pipeline.collection import open_collection
from lcmd_dask.pipeline.query import Searcher
from lcmd_dask.ranges import split_slices
from lcmd_dask.runtime.workers import open_thread_runner
from lcmd_dask.settings import MAX_TOP, Settings
from lcmd_dask.store import Snapshot, schema

log = logging.getLogger(__name__)

# Longer lists are lengthened by a search, for the queries alone.
_LONGEST_STORED = 1000
_CACHE_BYTES = 128 * MIB
_PAIRS_AT_ONCE = 1 << 21


def _vectors(
    name: str, given: Any, metric: str, like: ColumnMapping | None = None
) -> tuple[np.ndarray, ColumnMapping]:
    if isinstance(given, str):
        raise LcmdError(f"{name}: give an array of vectors; files are for `index`")
    if is_frame(given):
        source = table_source(
            to_input_table(series_to_query_frame(given), name), ReadOptions(reference_mapping=like)
        )
        if source.mapping.left_out:
            log.warning(f"{name}: left out {quote_names(source.mapping.left_out)}")
    else:
        source = wrap_array(
            to_array(given, name)[None] if getattr(given, "ndim", 2) == 1 else given, name
        )
    if not source.shape[0]:
        raise LcmdError(f"{name}: has no rows")
    check_metric_domain(metric, values := source.read(range(source.shape[0])), name)
    return values, source.mapping


def _stacked(queries: Any, gallery: Any, metric: str) -> tuple[np.ndarray, int, int]:
    """The gallery's rows and then the queries', and how many there are of each."""
    if parse_metric_name(metric) not in VECTOR_METRICS:
        raise LcmdError(f"metric {metric}: choose one of {', '.join(VECTOR_METRICS)}")
    asked, reading = _vectors("queries", queries, parse_metric_name(metric))
    if gallery is None:
        return asked, len(asked), len(asked)
    items = _vectors("gallery", gallery, parse_metric_name(metric), reading)[0]
    if asked.shape[1] != items.shape[1]:
        raise LcmdError(f"queries: has {asked.shape[1]} dimensions, and gallery {items.shape[1]}")
    return np.vstack([items, asked]), len(items), len(asked)


@contextmanager
def _indexed(vectors: np.ndarray, metric: str, top: int) -> Iterator[Snapshot]:
    """On threads, as no other machine could see the folder."""
    collection, settings = open_collection({"vectors": vectors}, metric), Settings(top=top)
    with tempfile.TemporaryDirectory(prefix="lcmd-") as path, open_thread_runner() as runner:
        with build_generation(runner, collection, folder := Folder.at(path), settings, 0) as built:
            publish_snapshot(runner, *built)
        yield Snapshot.open(folder)


def _lists(snapshot: Snapshot, items: int, queries: int, top: int) -> tuple[np.ndarray, np.ndarray]:
    order, positions = snapshot.input_order(), snapshot.input_positions()
    passing = RowFilter.from_mask(positions < items) if items < snapshot.n_items else None
    searcher = Searcher(snapshot, _CACHE_BYTES)
    rows, scores, _ = searcher.rank_items(order[-queries:], top, passing, with_distances=False)
    return scores.copy(), positions[rows].astype(np.int64)


@validate_arguments
def rerank(
    queries: Any, gallery: Any = None, metric: str = "cosine", top: int = 100
) -> tuple[np.ndarray, np.ndarray]:
    """Rank a gallery for each query, with the queries in the graph too.

    Parameters
    ----------
    queries, gallery
        NumPy arrays or torch tensors, of shape (q, d) and (g, d). Without a gallery, each of
        the queries ranks the others.
    metric
        cosine, euclidean, cityblock, correlation, chi2 or hamming.
    top
        The length of each list, if there are so many to rank.

    Returns
    -------
    The float32 scores and the int64 rows of the gallery, both of shape (q, top), best first.
    Memory grows with q + g, and never with their product. The temporary folder holds about
    3 kB and three copies of the vector for each item, until the call returns.
    """
    vectors, items, count = _stacked(queries, gallery, metric)
    top = validate_integer("top", min(validate_integer("top", top, 1), items), 1, MAX_TOP)
    check_memory("queries", count, 24 * top, "ask for a shorter top")
    with _indexed(vectors, metric, min(top, _LONGEST_STORED)) as snapshot:
        return _lists(snapshot, items, count, top)


def _walks(snapshot: Snapshot) -> csr_array:
    visited, weights = snapshot.lists(schema.WALKS).read(range(snapshot.n_rows))
    starts = np.arange(len(visited) + 1) * visited.shape[1]
    return csr_array((weights.ravel(), visited.ravel(), starts), shape=(len(visited),) * 2)


@validate_arguments
def rerank_distances(queries: Any, gallery: Any = None, metric: str = "cosine") -> np.ndarray:
    """The same as a float32 matrix of shape (q, g), in which smaller is nearer.

    It takes the place of k-reciprocal re-ranking's matrix. A row begins with the list that
    `rerank` gives. The others follow by the cosine between their walks and the query's, and
    where that is 0, between their diffused vectors.
    """
    vectors, items, count = _stacked(queries, gallery, metric)
    check_memory("queries", count, 4 * items, "use `rerank`, which keeps only the best")
    with _indexed(vectors, metric, Settings.top) as snapshot:
        del vectors
        best, listed = _lists(snapshot, items, count, Settings.top)
        points, walks = embed_all_items(snapshot), _walks(snapshot)[snapshot.input_order()]
    own, theirs = walks[-count:], walks[:items].T.tocsr()
    distances = np.empty((count, items), np.float32)
    for batch in split_slices(count, _PAIRS_AT_ONCE // items + 1):
        out = distances[batch]
        # From 3 to 5 by the vectors, from 1 to 2 by the walks, and below 1 for the list.
        np.subtract(4, np.matmul(points[-count:][batch], points[:items].T, out=out), out=out)
        met = (own[batch] @ theirs).tocoo()
        out[met.row, met.col] = 2 - met.data.clip(0, 1)
        np.put_along_axis(out, listed[batch], _in_strict_order(1 / (2 + best[batch])), axis=1)
    if gallery is None:
        np.fill_diagonal(distances, 0)
    return distances


def _in_strict_order(rising: np.ndarray) -> np.ndarray:
    """Equal neighbours are set one float apart, so that any sort keeps their order."""
    return (rising.view(np.int32) + np.arange(rising.shape[1], dtype=np.int32)).view(np.float32)
