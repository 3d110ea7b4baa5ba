"""Re-rank arrays of vectors for a retrieval experiment, without keeping a store.

The gallery (the items to be ranked) and the queries are indexed together, gallery first, in a
temporary store. Each query's list is then looked up, with a filter that passes only the gallery.
"""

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
from lcmd_dask.kernels.vector_metrics import VECTOR_METRICS
from lcmd_dask.limits import MIB, check_memory, validate_integer
from lcmd_dask.measures.measure import check_metric_domain, parse_metric_name
from lcmd_dask.neighbours.search import RowFilter
from lcmd_dask.pipeline.build import build_generation, publish_snapshot
from lcmd_dask.pipeline.collection import open_collection
from lcmd_dask.pipeline.query import Searcher
from lcmd_dask.ranges import split_slices
from lcmd_dask.runtime.workers import open_thread_runner
from lcmd_dask.settings import MAX_TOP, Settings
from lcmd_dask.store import Snapshot, schema

log = logging.getLogger(__name__)

# The longest list that the temporary store keeps for every item. For a larger `top`, a search
# extends the queries' lists only.
_MAX_STORED_TOP = 1000
# The searcher's cache of what it has read from the temporary store.
_CACHE_BYTES = 128 * MIB
# How many entries of the distance matrix are computed at a time.
_PAIRS_PER_BATCH = 1 << 21


@validate_arguments
def rerank(
    queries: Any, gallery: Any = None, metric: str = "cosine", top: int = 100
) -> tuple[np.ndarray, np.ndarray]:
    """Rank a gallery for each query, and re-rank the lists by diffusion.

    The queries are in the neighbour graph too, so they help each other, as they do in k-reciprocal
    re-ranking. If your protocol forbids that, `index` the gallery alone and use `Index.query`.

    Parameters
    ----------
    queries : array or tensor of shape (n_queries, n_dimensions)
        The vectors of the queries.
    gallery : array or tensor of shape (n_gallery, n_dimensions), optional
        The vectors of the items to rank. By default each query ranks the other queries.
    metric : str, default="cosine"
        A metric for vectors, such as "cosine", "euclidean" or "chi2".
    top : int, default=100
        The length of each list. Lists are shorter if there are fewer items to rank.

    Returns
    -------
    scores : ndarray of float32, shape (n_queries, top)
        The scores of each query's matches, best (highest) first.
    rows : ndarray of int64, shape (n_queries, top)
        The gallery rows of those matches.

    Notes
    -----
    Memory grows with n_queries + n_gallery, and not with their product. Until the call returns, a
    temporary folder holds three copies of the vectors, plus about 3 kB for each item.

    Examples
    --------
    >>> queries = np.array([[1.0, 0.1], [0.1, 1.0]])
    >>> gallery = np.array([[0.0, 1.0], [1.0, 0.0], [-1.0, -1.0]])
    >>> scores, rows = lcmd_dask.rerank(queries, gallery, top=1)
    >>> rows.tolist()
    [[1], [0]]
    """
    vectors, n_gallery, n_queries = _stack_vectors(queries, gallery, metric)
    top = min(validate_integer("top", top, low=1), n_gallery)
    validate_integer("top", top, low=1, high=MAX_TOP)
    check_memory("queries", n_queries, row_bytes=24 * top, remedy="give a smaller `top`")
    with _temporary_store(vectors, metric, min(top, _MAX_STORED_TOP)) as snapshot:
        return _rank_gallery(snapshot, n_gallery, n_queries, top)


@validate_arguments
def rerank_distances(queries: Any, gallery: Any = None, metric: str = "cosine") -> np.ndarray:
    """Return the re-ranked distance from each query to every item of a gallery.

    The matrix can take the place of the one from k-reciprocal re-ranking. Only the order within
    each row is meaningful.

    Parameters
    ----------
    queries : array or tensor of shape (n_queries, n_dimensions)
        The vectors of the queries.
    gallery : array or tensor of shape (n_gallery, n_dimensions), optional
        The vectors of the items to rank. By default the queries are ranked against each other,
        and the diagonal is 0.
    metric : str, default="cosine"
        A metric for vectors, such as "cosine" or "euclidean".

    Returns
    -------
    ndarray of float32, shape (n_queries, n_gallery)
        The distances, in which smaller is nearer.

    Notes
    -----
    A row has three tiers. Below 1 are the 100 items that `rerank` lists by default. From 1 to 2 are
    the other items whose walk (their diffusion over the neighbour graph) overlaps the query's,
    ordered by the cosine of the walks. From 3 to 5 are the rest, ordered by the cosine of their
    diffused vectors (the weighted means of the vectors that the walks visit).

    Examples
    --------
    >>> queries = np.array([[1.0, 0.1], [0.1, 1.0]])
    >>> gallery = np.array([[0.0, 1.0], [1.0, 0.0], [-1.0, -1.0]])
    >>> lcmd_dask.rerank_distances(queries, gallery).argmin(axis=1).tolist()
    [1, 0]
    """
    vectors, n_gallery, n_queries = _stack_vectors(queries, gallery, metric)
    check_memory("queries", n_queries, 4 * n_gallery, "use `rerank`, which keeps only the best")
    with _temporary_store(vectors, metric, Settings.top) as snapshot:
        del vectors  # So that they are freed before the matrix is allocated.
        top_scores, top_rows = _rank_gallery(snapshot, n_gallery, n_queries, Settings.top)
        embeddings = embed_all_items(snapshot)
        walks = _read_walks(snapshot)[snapshot.input_order()]
    query_embeddings, gallery_embeddings = embeddings[-n_queries:], embeddings[:n_gallery]
    query_walks = walks[-n_queries:]
    gallery_walks_transposed = walks[:n_gallery].T.tocsr()

    distances = np.empty((n_queries, n_gallery), np.float32)
    for batch in split_slices(n_queries, _PAIRS_PER_BATCH // n_gallery + 1):
        # The tiers are written from the farthest to the nearest, each over the one before.
        block = distances[batch]
        np.matmul(query_embeddings[batch], gallery_embeddings.T, out=block)
        np.subtract(4, block, out=block)
        overlaps = (query_walks[batch] @ gallery_walks_transposed).tocoo()
        block[overlaps.row, overlaps.col] = 2 - overlaps.data.clip(0, 1)
        np.put_along_axis(block, top_rows[batch], _break_ties(1 / (2 + top_scores[batch])), axis=1)
    if gallery is None:
        np.fill_diagonal(distances, 0)
    return distances


def _stack_vectors(queries: Any, gallery: Any, metric: str) -> tuple[np.ndarray, int, int]:
    """Return the gallery's vectors followed by the queries', and the number of each.

    Without a gallery, the queries are their own gallery, and appear only once.
    """
    metric_name = parse_metric_name(metric)
    if metric_name not in VECTOR_METRICS:
        raise LcmdError(f"`metric={metric!r}`: choose one of {', '.join(VECTOR_METRICS)}")
    query_vectors, columns = _read_vectors("queries", queries, metric_name)
    n_queries, width = query_vectors.shape
    if gallery is None:
        return query_vectors, n_queries, n_queries
    gallery_vectors, _ = _read_vectors("gallery", gallery, metric_name, columns)
    if gallery_vectors.shape[1] != width:
        raise LcmdError(f"queries: has {width} dimensions, and gallery {gallery_vectors.shape[1]}")
    return np.vstack([gallery_vectors, query_vectors]), len(gallery_vectors), n_queries


def _read_vectors(
    name: str, argument: Any, metric: str, columns: ColumnMapping | None = None
) -> tuple[np.ndarray, ColumnMapping]:
    """Read an array or a DataFrame as vectors, and return them with the columns that were used.

    `name` is the argument's name, for messages. A DataFrame must have the same `columns`, if given.
    """
    if isinstance(argument, str):
        raise LcmdError(f"{name}: give an array of vectors; files are for `index`")
    if is_frame(argument):
        table = to_input_table(series_to_query_frame(argument), name)
        source = table_source(table, ReadOptions(reference_mapping=columns))
        if source.mapping.left_out:
            log.warning(f"{name}: left out {quote_names(source.mapping.left_out)}")
    elif getattr(argument, "ndim", 2) == 1:
        source = wrap_array(to_array(argument, name)[np.newaxis], name)
    else:
        source = wrap_array(argument, name)
    if not source.shape[0]:
        raise LcmdError(f"{name}: has no rows")
    vectors = source.read(range(source.shape[0]))
    check_metric_domain(metric, vectors, name)
    return vectors, source.mapping


@contextmanager
def _temporary_store(vectors: np.ndarray, metric: str, top: int) -> Iterator[Snapshot]:
    """Index the vectors in a temporary folder, which is deleted on exit.

    The work runs on threads, because the workers of a cluster could not see the folder.
    """
    collection = open_collection({"vectors": vectors}, metric)
    settings = Settings(top=top)
    with tempfile.TemporaryDirectory(prefix="lcmd-") as path, open_thread_runner() as runner:
        folder = Folder.at(path)
        with build_generation(runner, collection, folder, settings, after=0) as (draft, snapshot):
            publish_snapshot(runner, draft, snapshot)
        yield Snapshot.open(folder)


def _rank_gallery(
    snapshot: Snapshot, n_gallery: int, n_queries: int, top: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores and the gallery rows of each query's `top` matches."""
    query_rows = snapshot.input_order()[-n_queries:]
    positions = snapshot.input_positions()
    has_gallery = n_gallery < snapshot.n_items
    gallery_only = RowFilter.from_mask(positions < n_gallery) if has_gallery else None
    searcher = Searcher(snapshot, _CACHE_BYTES)
    rows, scores, _ = searcher.rank_items(query_rows, top, gallery_only, with_distances=False)
    # The scores are a view of an array that also holds the distances, so copy them to free it.
    return scores.copy(), positions[rows].astype(np.int64)


def _read_walks(snapshot: Snapshot) -> csr_array:
    """Return the items' walks as a sparse n × n matrix of unit rows, in store order."""
    visited_rows, weights = snapshot.lists(schema.WALKS).read(range(snapshot.n_rows))
    n_rows, width = visited_rows.shape
    row_starts = np.arange(n_rows + 1) * width
    return csr_array((weights.ravel(), visited_rows.ravel(), row_starts), shape=(n_rows, n_rows))


def _break_ties(distances: np.ndarray) -> np.ndarray:
    """Make sorted rows of positive float32 strictly ascending, so no sort can reorder ties.

    Column j is raised by j units in the last place, which is integer addition on a float's bits.
    """
    offsets = np.arange(distances.shape[1], dtype=np.int32)
    return (distances.view(np.int32) + offsets).view(np.float32)
