"""Re-rank vectors or distance matrices for a retrieval experiment, without keeping a store.

The gallery (the items to be ranked) and the queries are indexed together, gallery first, in a
temporary store. Each query's list is then looked up, with a filter that passes only the gallery.
"""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from lcmd_dask.api.arguments import validate_arguments, weights_by_name
from lcmd_dask.api.exports import embed_all_items
from lcmd_dask.api.indexing import check_weights, make_checked_plan
from lcmd_dask.api.rerank_inputs import DEFAULT_METRIC, RerankInputs, read_rerank_inputs
from lcmd_dask.errors import LcmdError
from lcmd_dask.filesystem import Folder
from lcmd_dask.lcmd.embedding import no_embeddings_reason
from lcmd_dask.limits import MIB, check_memory, validate_integer
from lcmd_dask.measures.fusion import fuse_distances
from lcmd_dask.measures.measure import Measure
from lcmd_dask.neighbours.search import RowFilter
from lcmd_dask.pipeline.build import build_generation, publish_snapshot
from lcmd_dask.pipeline.collection import open_collection
from lcmd_dask.pipeline.query import Searcher
from lcmd_dask.ranges import split_slices
from lcmd_dask.runtime.blocks import BuildContext
from lcmd_dask.runtime.workers import open_thread_runner
from lcmd_dask.settings import MAX_TOP, SETTING_FIELDS, Settings
from lcmd_dask.store import Snapshot, StoreArray, schema

# The longest list that the temporary store keeps for every item. For a larger `top`, a search
# extends the queries' lists only.
_MAX_STORED_TOP = 1000
# The searcher's cache of what it has read from the temporary store.
_CACHE_BYTES = 128 * MIB
# How many entries of the distance matrix are computed at a time.
_PAIRS_PER_BATCH = 1 << 21


@validate_arguments
def rerank(
    queries: Any,
    gallery: Any = None,
    metric: str | Mapping[str, str] = DEFAULT_METRIC,
    top: int = Settings.top,
    *,
    within: tuple[Any, Any] | None = None,
    weights: Mapping[str, float] | Sequence[float] | None = None,
    **settings: Any,
) -> tuple[np.ndarray, np.ndarray]:
    """Rank a gallery for each query, and re-rank the lists by diffusion.

    The queries are in the neighbour graph too, so they help each other, as they do in k-reciprocal
    re-ranking. If your protocol forbids that, `index` the gallery alone and use `Index.query`.

    Parameters
    ----------
    queries : array or tensor of shape (n_queries, n_dimensions)
        The vectors of the queries. For several views of the items, give a list of arrays, or a
        dict from names to arrays. Under a metric for matrices, give the matrix of shape
        (n_queries, n_gallery) instead.
    gallery : array or tensor of shape (n_gallery, n_dimensions), optional
        The vectors of the items to rank, with the same views as `queries`. By default each query
        ranks the other queries.
    metric : str or dict, default="cosine"
        For all views or by name, a metric for vectors, such as "cosine", "euclidean" or "chi2".
        A matrix takes "precomputed" for distances, or "similarity".
    top : int, default=100
        The length of each list. Lists are shorter if there are fewer items to rank.
    within : pair of arrays, optional
        If `queries` is a matrix, the matrices of shapes (n_queries, n_queries) and
        (n_gallery, n_gallery), each with the same views as `queries`. Without them, `queries`
        must compare one set of items with itself.
    weights : list of float or dict, optional
        The views' weights, as for `index`.
    **settings
        Any other settings of `index`, such as `preset`, `alpha` or `neighbours`.

    Returns
    -------
    scores : ndarray of float32, shape (n_queries, top)
        The scores of each query's matches, best (highest) first.
    rows : ndarray of int64, shape (n_queries, top)
        The gallery rows of those matches.

    Notes
    -----
    With vectors, memory grows with n_queries + n_gallery, and not with their product. Until the
    call returns, a temporary folder holds three copies of the vectors, plus about 3 kB for each
    item. Matrices are joined into one of all the items, which the folder holds a few times.

    Examples
    --------
    >>> queries = np.array([[1.0, 0.1], [0.1, 1.0]])
    >>> gallery = np.array([[0.0, 1.0], [1.0, 0.0], [-1.0, -1.0]])
    >>> scores, rows = lcmd_dask.rerank(queries, gallery, top=1)
    >>> rows.tolist()
    [[1], [0]]

    Fuse two views by the published method:

    >>> views = [queries, queries**3], [gallery, gallery**3]
    >>> lcmd_dask.rerank(*views, preset="paper", alpha=0.4)[1].shape
    (2, 3)
    """
    inputs = read_rerank_inputs(queries, gallery, metric, within)
    top = _list_length(top, inputs)
    with _temporary_store(inputs, _parse_settings(inputs, top, weights, settings)) as snapshot:
        return _rank_gallery(snapshot, inputs.n_gallery, inputs.n_queries, top)


@validate_arguments
def rerank_distances(
    queries: Any,
    gallery: Any = None,
    metric: str | Mapping[str, str] = DEFAULT_METRIC,
    *,
    top: int = Settings.top,
    within: tuple[Any, Any] | None = None,
    weights: Mapping[str, float] | Sequence[float] | None = None,
    **settings: Any,
) -> np.ndarray:
    """Return the re-ranked distance from each query to every item of a gallery.

    The matrix can take the place of the one from k-reciprocal re-ranking. Only the order within
    each row is meaningful.

    Parameters
    ----------
    queries, gallery, metric, within
        The vectors or the matrices, as for `rerank`. If the queries are ranked against each other,
        the diagonal of the result is 0.
    top, weights, **settings
        The settings, as for `rerank`.

    Returns
    -------
    ndarray of float32, shape (n_queries, n_gallery)
        The distances, in which smaller is nearer.

    Notes
    -----
    A row has three tiers. Below 1 are the `top` items that `rerank` lists. From 1 to 2 are
    the other items whose walk (their diffusion over the neighbour graph) overlaps the query's,
    ordered by the cosine of the walks. From 3 to 5 are the rest, ordered by the cosine of their
    diffused vectors (the weighted means of the vectors that the walks visit), or by the input's
    distances if that is a matrix.

    Under `preset="paper"`, exact mode orders the whole row by the diffused similarity. Candidates
    mode has that only for the first tier, and the rest keep the input's order.

    Examples
    --------
    >>> queries = np.array([[1.0, 0.1], [0.1, 1.0]])
    >>> gallery = np.array([[0.0, 1.0], [1.0, 0.0], [-1.0, -1.0]])
    >>> lcmd_dask.rerank_distances(queries, gallery).argmin(axis=1).tolist()
    [1, 0]

    Start from the three matrices that k-reciprocal re-ranking takes:

    >>> from scipy.spatial.distance import cdist
    >>> within = cdist(queries, queries), cdist(gallery, gallery)
    >>> between = cdist(queries, gallery)
    >>> lcmd_dask.rerank_distances(between, metric="precomputed", within=within).shape
    (2, 3)
    """
    inputs = read_rerank_inputs(queries, gallery, metric, within)
    n_queries, n_gallery = inputs.n_queries, inputs.n_gallery
    check_memory("queries", n_queries, 4 * n_gallery, "use `rerank`, which keeps only the best")
    top = _list_length(top, inputs)
    # The tiers are written from the farthest to the nearest, each over the one before.
    with _temporary_store(inputs, _parse_settings(inputs, top, weights, settings)) as snapshot:
        del inputs  # So that they are freed before the matrix is allocated.
        if _has_published_scores(snapshot):
            top = n_gallery
        top_scores, top_rows = _rank_gallery(snapshot, n_gallery, n_queries, top)
        compute_last_tier = _input_tier if no_embeddings_reason(snapshot) else _embedding_tier
        distances = compute_last_tier(snapshot, n_gallery, n_queries)
        if schema.WALKS.rows in snapshot:
            _write_walk_tier(snapshot, distances)
        has_gallery = n_gallery < snapshot.n_items
    for batch in _query_batches(n_queries, n_gallery):
        first_tier = _break_ties(1 / (2 + top_scores[batch]))
        np.put_along_axis(distances[batch], top_rows[batch], first_tier, axis=1)
    if not has_gallery:
        np.fill_diagonal(distances, 0)
    return distances


def _list_length(top: int, inputs: RerankInputs) -> int:
    """Check `top`, and return it or the size of the gallery, whichever is smaller."""
    top = min(validate_integer("top", top, low=1), inputs.n_gallery)
    validate_integer("top", top, low=1, high=MAX_TOP)
    check_memory("queries", inputs.n_queries, row_bytes=24 * top, remedy="give a smaller `top`")
    return top


def _parse_settings(
    inputs: RerankInputs, top: int, weights: Any, settings: Mapping[str, Any]
) -> Settings:
    for name in settings:
        if name not in SETTING_FIELDS:
            raise LcmdError(
                f"`{name}` is not a setting: choose among weights, {', '.join(SETTING_FIELDS)}"
            )
    weights = weights_by_name(weights, list(inputs.arrays))
    return Settings(top=min(top, _MAX_STORED_TOP), weights=weights, **settings)


def _query_batches(n_queries: int, n_columns: int) -> list[slice]:
    return split_slices(n_queries, _PAIRS_PER_BATCH // n_columns + 1)


# --- The temporary store


@contextmanager
def _temporary_store(inputs: RerankInputs, settings: Settings) -> Iterator[Snapshot]:
    """Index the inputs in a temporary folder, which is deleted on exit."""
    with tempfile.TemporaryDirectory(prefix="lcmd-") as path:
        folder = Folder.at(path)
        _build_store(inputs, settings, folder)
        del inputs  # So that the caller can free them.
        yield Snapshot.open(folder)


def _build_store(inputs: RerankInputs, settings: Settings, folder: Folder) -> None:
    """Index the inputs on threads, because the workers of a cluster could not see the folder."""
    collection = open_collection(inputs.arrays, inputs.metrics)
    check_weights(collection, settings.weights)
    with open_thread_runner() as runner:
        plan = make_checked_plan(collection, folder, settings, runner.capacity)
        with build_generation(runner, collection, folder, settings, after=0) as (draft, snapshot):
            if not snapshot.has_features and schema.DISTANCE not in snapshot:
                # Candidates mode drops the matrix, without which a search cannot find the nearest
                # gallery items of a query whose neighbours are mostly other queries.
                context = BuildContext(
                    runner, draft, settings, plan.count, plan.block, plan.halo_bytes
                )
                matrix = context.create_square_matrix("joint_distance")
                write = partial(_write_joint_distances, inputs.arrays, snapshot, matrix)
                context.map_blocks("distances", write, part="joint")
                snapshot = snapshot.with_changes({schema.DISTANCE: matrix})
            publish_snapshot(runner, draft, snapshot)


def _write_joint_distances(
    arrays: Mapping[str, np.ndarray], snapshot: Snapshot, out: StoreArray, rows: range
) -> None:
    """Fuse the views' distances from some rows to all items, and write them in store order."""
    fused = snapshot.fused_metric
    positions = snapshot.input_positions()
    items = positions[rows.start : rows.stop]

    def read_distances(measure: Measure) -> np.ndarray:
        array = arrays[measure.name]
        if measure.is_matrix:
            return (measure.to_features(array[items]) + measure.to_features(array[:, items].T)) / 2
        features = measure.to_features(array)
        return measure.implementation.pairwise_distances(features[items], features)

    distances = fuse_distances(fused.active_measures, map(read_distances, fused.active_measures))
    distances[np.arange(len(items)), items] = 0
    out.write(rows.start, distances[:, positions])


# --- The lists


def _rank_gallery(
    snapshot: Snapshot, n_gallery: int, n_queries: int, top: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores and the gallery rows of each query's `top` matches."""
    if _has_published_scores(snapshot):
        return _rank_by_published_scores(snapshot, n_gallery, n_queries, top)
    query_rows = snapshot.input_order()[-n_queries:]
    positions = snapshot.input_positions()
    has_gallery = n_gallery < snapshot.n_items
    gallery_only = RowFilter.from_mask(positions < n_gallery) if has_gallery else None
    searcher = Searcher(snapshot, _CACHE_BYTES)
    rows, scores, _ = searcher.rank_items(query_rows, top, gallery_only, with_distances=False)
    # The scores are a view of an array that also holds the distances, so copy them to free it.
    return scores.copy(), positions[rows].astype(np.int64)


def _has_published_scores(snapshot: Snapshot) -> bool:
    """Return whether the store has the published method's similarity for all pairs of items."""
    return snapshot.settings.preset == "paper" and schema.DIFFUSED in snapshot


def _rank_by_published_scores(
    snapshot: Snapshot, n_gallery: int, n_queries: int, top: int
) -> tuple[np.ndarray, np.ndarray]:
    """Rank by the diffused matrix, which a search beyond the stored lists would only approximate.

    As in the stored lists, copies of the query come first, and ties are broken by distance.
    """
    order = snapshot.input_order()
    query_rows, gallery_rows = order[-n_queries:], order[:n_gallery]
    top = min(top, snapshot.n_items - 1)
    top_scores = np.empty((n_queries, top), np.float32)
    top_rows = np.empty((n_queries, top), np.int64)
    for batch in _query_batches(n_queries, snapshot.n_items):
        rows = query_rows[batch]
        scores = snapshot[schema.DIFFUSED].take(rows)[:, gallery_rows]
        distances = snapshot[schema.DISTANCE].take(rows)[:, gallery_rows]
        is_own = rows[:, None] == gallery_rows
        scores[is_own] = -1
        scores = np.where((distances == 0) & ~is_own, scores.max(axis=1, keepdims=True), scores)
        top_rows[batch] = np.lexsort((distances, -scores))[:, :top]
        top_scores[batch] = np.take_along_axis(scores, top_rows[batch], axis=1)
    return top_scores, top_rows


# --- The distances beyond the lists


def _input_tier(snapshot: Snapshot, n_gallery: int, n_queries: int) -> np.ndarray:
    """Return the input's distances from the queries to the gallery, mapped to between 3 and 4."""
    order = snapshot.input_order()
    query_rows, gallery_rows = order[-n_queries:], order[:n_gallery]
    has_matrix = schema.DISTANCE in snapshot
    table = snapshot[schema.DISTANCE if has_matrix else schema.FEATURES]
    gallery_features = None if has_matrix else table.take(gallery_rows)
    distances = np.empty((n_queries, n_gallery), np.float32)
    for batch in _query_batches(n_queries, snapshot.n_items):
        values = table.take(query_rows[batch])
        if gallery_features is None:
            block = values[:, gallery_rows]
        else:
            block = snapshot.fused_metric.pairwise_distances(values, gallery_features)
        distances[batch] = 4 - 1 / (1 + block)
    return distances


def _embedding_tier(snapshot: Snapshot, n_gallery: int, n_queries: int) -> np.ndarray:
    """Return 4 minus the cosines between the diffused vectors of the queries and the gallery."""
    embeddings = embed_all_items(snapshot)
    distances = np.empty((n_queries, n_gallery), np.float32)
    for batch in _query_batches(n_queries, n_gallery):
        block = distances[batch]
        np.matmul(embeddings[-n_queries:][batch], embeddings[:n_gallery].T, out=block)
        np.subtract(4, block, out=block)
    return distances


def _write_walk_tier(snapshot: Snapshot, distances: np.ndarray) -> None:
    """Where two items' walks overlap, set their distance to 2 minus the cosine of the walks."""
    n_queries, n_gallery = distances.shape
    walks = _read_walks(snapshot)[snapshot.input_order()]
    query_walks = walks[-n_queries:]
    gallery_walks_transposed = walks[:n_gallery].T.tocsr()
    for batch in _query_batches(n_queries, n_gallery):
        overlaps = (query_walks[batch] @ gallery_walks_transposed).tocoo()
        distances[batch][overlaps.row, overlaps.col] = 2 - overlaps.data.clip(0, 1)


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
