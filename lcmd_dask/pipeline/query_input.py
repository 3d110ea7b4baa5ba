"""Another engine's results, as queries of a store that was made from its neighbour lists.

Queries in any form, as rows of the store's measures, a block at a time.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.images.catalogue import ImageFiles, is_image_input
from lcmd_dask.images.in_memory import is_in_memory_image, to_image_loaders
from lcmd_dask.io.columns import load_argument
from lcmd_dask.io.headings import QUERY_HEADINGS, ColumnRole
from lcmd_dask.io.list_tables import read_pairs
from lcmd_dask.io.matching import find_ids
from lcmd_dask.io.objects import has_columns, is_frame, is_location
from lcmd_dask.io.ranked_lists import MAX_LIST_VALUE, distances_from_ranks, is_integer_valued
from lcmd_dask.io.sources import matrix_shape, to_array
from lcmd_dask.io.tables import Column, InputTable
from lcmd_dask.io.vectors import open_source
from lcmd_dask.kernels.topk import sort_by_distance
from lcmd_dask.measures.measure import Measure
from lcmd_dask.neighbours.list_distances import has_imported_lists
from lcmd_dask.neighbours.search import QueryBatch, RowsAndValues
from lcmd_dask.pipeline.build import make_input_reader
from lcmd_dask.pipeline.collection import read_explicit_ids
from lcmd_dask.pipeline.store_inputs import open_queries
from lcmd_dask.pipeline.vector_input import prepare_query_blocks
from lcmd_dask.ranges import split_batches, split_slices
from lcmd_dask.store import Snapshot, schema
from lcmd_dask.tuning import TUNING

_FORMS = "give (ids, distances), a mapping from ids to distances, or a table of query and item"
# How surely some numbers are distances and not ids.
_SORTED_INTEGERS, _WHOLE_FLOATS, _FRACTIONS = 1, 2, 3

# The rows of some measures, by name, for so many queries at a time.
_Blocks = Callable[[int], Iterator[dict[str, np.ndarray]]]


class _Hits(NamedTuple):
    """An entry for each hit, in order of the queries, which are numbered from 0."""

    origin: str
    query_ids: np.ndarray | None
    queries: np.ndarray
    items: np.ndarray
    values: np.ndarray | None


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or (hasattr(value, "__array__") and np.ndim(value) > 0)


def _entries(lists: Any) -> tuple[np.ndarray, np.ndarray]:
    """Of one list or of several, which may differ in length: each entry's list, and the entry."""
    if not _is_list(lists) or not len(lists):
        raise LcmdError(f"the store was made from neighbour lists, so a query is hits: {_FORMS}")
    lists = lists if all(map(_is_list, lists)) else [lists]
    lengths = list(map(len, lists))
    for number in np.flatnonzero(np.equal(lengths, 0))[:1]:
        raise LcmdError(f"query {number} has no hits")
    return np.arange(len(lists)).repeat(lengths), to_array(
        list(chain.from_iterable(lists)), "the hits"
    )


def _likeness_to_values(queries: np.ndarray, entries: np.ndarray) -> int:
    """Tell distances from ids. Hamming distances are integers too, but are sorted in each list."""
    if entries.dtype.kind == "f":
        return _FRACTIONS if not is_integer_valued(entries) else _WHOLE_FLOATS
    if entries.dtype.kind not in "iu":
        return 0
    steps = np.diff(entries.astype(np.int64))[np.diff(queries) == 0]
    return _SORTED_INTEGERS if (steps >= 0).all() or (steps <= 0).all() else 0


def _ids(entries: np.ndarray) -> np.ndarray:
    return (
        Column.from_values(entries, "the hits").names().fill_null("").to_numpy(zero_copy_only=False)
    )


def _opened(inputs: Any, ranks_only: bool) -> _Hits:
    if isinstance(inputs, list) and len(inputs) == 1 and is_location(inputs[0]):
        inputs = inputs[0]
    if is_location(inputs) or has_columns(inputs):
        table = load_argument(inputs, "the hits", ColumnRole("hit", QUERY_HEADINGS)).data
        if not isinstance(table, InputTable):
            raise LcmdError(f"{inputs}: is not a table of hits: {_FORMS}")
        pairs = read_pairs(table)
        names, items = (ids.to_numpy(False) for ids in (pairs.query_ids, pairs.item_ids))
        return _Hits(table.origin, names, pairs.queries, items[pairs.items], pairs.values)
    if isinstance(inputs, Mapping):
        inputs = list(inputs), list(inputs.values())
    if _is_list(inputs) and len(inputs) == 2 and all(map(_is_list, inputs)):
        first, second = map(_entries, inputs)
        likeness = [_likeness_to_values(*each) for each in (first, second)]
        # Without distances in the store, two lists of integers are two queries.
        if max(likeness) > ranks_only * _SORTED_INTEGERS and min(likeness) < _FRACTIONS:
            if likeness[0] > likeness[1]:
                first, second = second, first
            if not np.array_equal(first[0], second[0]):
                raise LcmdError("the hits' ids and their distances differ in shape")
            return _Hits("the hits", None, first[0], _ids(first[1]), second[1])
    queries, items = _entries(inputs)
    if items.dtype.kind == "f":
        raise LcmdError(f"the store was made from neighbour lists, and has no vectors: {_FORMS}")
    return _Hits("the hits", None, queries, _ids(items), None)


def _distances(snapshot: Snapshot, hits: _Hits, places: np.ndarray, ranks_only: bool) -> np.ndarray:
    """In the store's unit, from values of the kind that its lists had."""
    (measure,) = snapshot.measures
    if ranks_only:
        return distances_from_ranks(places + 1) / measure.scale
    if hits.values is None:
        raise LcmdError(f"{hits.origin}: the store's lists had distances, so hits need them too")
    distances = measure.centre + measure.unit * hits.values.astype(np.float64)
    steps = np.diff(distances)[places[1:] > 0]
    if (steps < 0).sum() > 9 * (steps > 0).sum() or np.median(distances) < -1e-3 * measure.scale:
        kind = "distances, the smallest first" if measure.unit > 0 else "similarities, best first"
        raise LcmdError(
            f"{hits.origin}: the store expects {kind}; if its lists had values like these, "
            "index them again"
        )
    return distances.clip(0) / measure.scale


def read_hits(
    snapshot: Snapshot, inputs: Any, ranks_only: bool
) -> tuple[np.ndarray | None, RowsAndValues]:
    """The queries' own ids, if any, and their lists. A short one repeats its last hit."""
    hits = _opened(inputs, ranks_only)
    rows, count = find_ids(hits.items, snapshot.ids_to_rows), hits.queries[-1] + 1
    known = rows >= 0
    if hits.values is not None:
        known &= np.abs(hits.values) < MAX_LIST_VALUE
    lengths = np.bincount(hits.queries[known], minlength=count)
    for number in np.flatnonzero(lengths == 0)[:1]:
        first = hits.items[hits.queries == number].tolist()[0]
        raise LcmdError(
            f"{hits.origin}: no hit of query {number}, such as {first!r}, is an item of the store, "
            f"whose ids are like {snapshot.rows_to_ids(np.zeros(1, int))[0]!r}"
        )
    starts, values = lengths.cumsum() - lengths, hits.values
    hits = hits._replace(values=None if values is None else values[known])
    places = np.arange(known.sum()) - starts.repeat(lengths)
    distances = _distances(snapshot, hits, places, ranks_only)
    entries = starts[:, None] + np.minimum(np.arange(lengths.max()), lengths[:, None] - 1)
    return hits.query_ids, sort_by_distance(
        rows[known][entries], distances.astype(np.float32)[entries]
    )


@dataclass(frozen=True)
class QueryStream:
    """`blocks(size)` gives the ids and points of up to `size` at a time, but no unusable ones."""

    origin: str
    count: int
    blocks: Callable[[int], Iterator[tuple[np.ndarray, QueryBatch]]]


class _Part(NamedTuple):
    """What one input says of the queries."""

    origin: str
    rows: int
    blocks: _Blocks
    ids: np.ndarray | None = None


def _embeddings(networks: list[Measure], value: Any) -> _Part:
    """For the network that gives so many dimensions."""
    source = open_source(
        value if is_location(value) or is_frame(value) else np.atleast_2d(value), "array", "cosine"
    )
    (count, width), origin = source.shape, source.origin
    if len(fitting := [measure for measure in networks if measure.width == width]) != 1:
        widths = ", ".join(f"{measure.name} has {measure.width}" for measure in networks)
        hint = ": give it under its network's name" * bool(fitting)
        raise LcmdError(f"{origin}: has {width} dimensions, and {widths}{hint}")
    ids = None if (own := source.ids()) is None else np.fromiter(own, object)

    def blocks(size: int) -> Iterator[dict[str, np.ndarray]]:
        return prepare_query_blocks(fitting[0], origin, source.blocks(range(count), size))

    return _Part(origin, count, blocks, ids)


def _pictures(snapshot: Snapshot, values: list[Any]) -> _Part:
    if schema.IMAGE_PATHS not in snapshot:
        names = ", ".join(measure.name for measure in snapshot.measures)
        raise LcmdError(f"the query is an image, but the store was made from {names}")
    # Imported here, so that a collection of vectors never loads OpenCV.
    from lcmd_dask.images.descriptors import DescriberSet

    pictures = [picture for value in values for picture in to_image_loaders(value)]
    files = ImageFiles.from_rows("the images", [(f"image {n}",) * 3 for n in range(len(pictures))])
    describers = DescriberSet.from_snapshot(
        snapshot, tuple(m for m in snapshot.measures if m.of_images)
    )
    blocks = partial(describers.describe_queries, files, pictures, np.arange(len(pictures)))
    return _Part(files.origin, len(pictures), blocks)


def _texts(snapshot: Snapshot, text: Any) -> _Part:
    from lcmd_dask.images.network import load_network

    texts = list(text) if np.iterable(text) and not isinstance(text, str) else [text]
    for each in texts:
        if not (isinstance(each, str) and each.strip()):
            raise LcmdError(f"`text={each!r}`: give some words")
    networks = {m.name: load_network(m.model, m.probe) for m in snapshot.measures if m.model}
    if not (readers := {name: own for name, own in networks.items() if own.has_text_encoder}):
        raise LcmdError(
            f"{snapshot.folder.url}: no measure of it reads text: index the images with one "
            "that does, such as `measures='siglip=google/siglip-base-patch16-224'`"
        )

    def blocks(size: int) -> Iterator[dict[str, np.ndarray]]:
        for some in split_batches(texts, size):
            yield {
                name: np.stack(list(map(own.describe_text, some))) for name, own in readers.items()
            }

    return _Part("`text`", len(texts), blocks, np.array(texts, object))


def _is_greys(snapshot: Snapshot, value: Any) -> bool:
    """Floats in two dimensions could be embeddings, so they are never taken for pixels."""
    greys = isinstance(value, np.ndarray) and value.ndim == 2 and value.dtype in (np.uint8, bool)
    return greys and all(measure.of_images for measure in snapshot.measures)


def _held(snapshot: Snapshot, inputs: Any) -> tuple[list[_Part], Any]:
    """The images in memory and the networks' embeddings; and the other inputs, or None."""

    def holds_image(value: Any) -> bool:
        values = value if isinstance(value, list) else [value]
        if schema.IMAGE_PATHS not in snapshot:
            # A network leaves axes of length 1 around its vectors.
            values = [each for each in values if len(matrix_shape(getattr(each, "shape", ()))) != 2]
        return any(is_in_memory_image(each) or _is_greys(snapshot, each) for each in values)

    networks = {measure.name: measure for measure in snapshot.measures if measure.model}
    if isinstance(inputs, Mapping):
        found, others = [], {}
        for name, value in inputs.items():
            if holds_image(value):
                found.append(_pictures(snapshot, value if isinstance(value, list) else [value]))
            elif name in networks and not is_image_input(value):
                found.append(_embeddings([networks[name]], value))
            else:
                others[name] = value
        return found, others or (None if found else inputs)
    values = inputs if isinstance(inputs, list) else [inputs]
    if any(map(holds_image, values)):
        shown = [holds_image(value) or is_image_input(value) for value in values]
        images = [value for value, is_shown in zip(values, shown, strict=True) if is_shown]
        images = [each for v in images for each in (v if isinstance(v, list) else [v])]
        rest = [value for value, is_shown in zip(values, shown, strict=True) if not is_shown]
        return [_pictures(snapshot, images)], rest or None
    only_images = all(measure.of_images for measure in snapshot.measures)
    if networks and only_images and values and not any(map(is_image_input, values)):
        value = values[0] if len(values) == 1 else inputs
        return [_embeddings(list(networks.values()), value)], None
    return [], inputs


def _parts(snapshot: Snapshot, inputs: Any, ids: Any, text: Any) -> tuple[list[_Part], Any]:
    """Also the ids, unless the parts have taken them."""
    if text is not None:
        return [_texts(snapshot, text)], ids
    found, inputs = _held(snapshot, inputs)
    if inputs is not None:
        collection = open_queries(snapshot, inputs, ids)
        names, ids = collection.read_ids(), None
        for each in collection.inputs:
            blocks = partial(make_input_reader(each).iter_query_blocks, snapshot)
            found.insert(0, _Part(collection.origin, collection.count, blocks, names))
    return found, ids


def _names(count: int, own: np.ndarray | None, ids: Any) -> np.ndarray:
    if (listed := read_explicit_ids(ids)) is None:
        return np.array(list(map(str, range(count))), object) if own is None else own
    if len(listed.require_unique()) != count:
        raise LcmdError(f"{len(listed)} ids were given, but there are {count} queries")
    return listed.read()


def _points(
    snapshot: Snapshot, found: list[_Part], ids: Any, of_text: bool, size: int
) -> Iterator[tuple[np.ndarray, QueryBatch]]:
    measures, names = snapshot.measures, _names(found[0].rows, found[0].ids, ids)
    widths = {m.name: snapshot.n_items if m.is_matrix else m.width for m in measures}
    size = min(size, TUNING.query_block_bytes // (4 * sum(widths.values())) + 1)
    for own, *blocks in zip(
        split_batches(names, size), *(p.blocks(size) for p in found), strict=True
    ):
        rows = {name: values for block in blocks for name, values in block.items()}
        if schema.IMAGE_PATHS in snapshot:
            usable = ~np.isnan([values[:, 0] for values in rows.values()]).all(axis=0)
            own, rows = own[usable], {name: values[usable] for name, values in rows.items()}
        for name in widths.keys() - rows.keys():
            rows[name] = np.full((len(own), widths[name]), np.nan, np.float32)
        described = [rows.pop(m.name) for m in measures if m.has_features]
        if len(own):
            features = np.concatenate([np.empty((len(own), 0), np.float32), *described], axis=1)
            yield own, QueryBatch(features, rows, is_text=of_text)


def _vectors(
    measure: Measure, rows: np.ndarray, ids: Any, size: int
) -> Iterator[tuple[np.ndarray, QueryBatch]]:
    names = _names(len(rows), None, ids)
    size = min(size, TUNING.query_block_bytes // (4 * measure.width) + 1)
    for number, block in enumerate(
        prepare_query_blocks(measure, "array", split_batches(rows, size))
    ):
        yield names[number * size : (number + 1) * size], QueryBatch(block[measure.name])


def _of_hits(snapshot: Snapshot, inputs: Any, ids: Any, ranks_only: bool) -> QueryStream:
    names, hits = read_hits(snapshot, inputs, ranks_only)
    count = len(hits[0])
    names = _names(count, names, ids)
    points = QueryBatch(np.empty((count, 0), np.float32), hits=hits)
    return QueryStream(
        "the hits",
        count,
        lambda size: ((names[b], points.select(b)) for b in split_slices(count, size)),
    )


def read_queries(
    snapshot: Snapshot, inputs: Any, ids: Any = None, text: Any = None, ranks_only: bool = False
) -> QueryStream:
    """`inputs` are as `settled` leaves them. `ranks_only` is what `lacks_distances` says."""
    if (inputs is None) == (text is None):
        raise LcmdError("give either the queries, or text")
    # What a service sends for each request, so it is spared the guessing.
    if isinstance(inputs, np.ndarray) and inputs.ndim < 3 and inputs.dtype.kind == "f":
        own, *others = snapshot.measures
        if not (others or own.of_images) and own.has_features and inputs.shape[-1:] == (own.width,):
            rows = inputs.reshape(-1, own.width)
            return QueryStream("array", len(rows), partial(_vectors, own, rows, ids))
    if has_imported_lists(snapshot) and text is None:
        return _of_hits(snapshot, inputs, ids, ranks_only)
    found, ids = _parts(snapshot, inputs, ids, text)
    first = found[0]
    for other in found[1:]:
        if other.rows != first.rows:
            raise LcmdError(
                f"{other.origin}: has {other.rows} queries, and {first.origin} {first.rows}"
            )
    return QueryStream(
        first.origin, first.rows, partial(_points, snapshot, found, ids, text is not None)
    )
