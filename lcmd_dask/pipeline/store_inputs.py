"""What a store keeps of how its inputs were read, so that later ones are read alike.

Open queries or new items as measures of an existing store.
"""

import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.filesystem import Location, absolute_url
from lcmd_dask.ids import IdList
from lcmd_dask.images.archives import KnownImages, containing_file
from lcmd_dask.images.catalogue import ImageFiles, has_manifest_format, is_image_input, open_images
from lcmd_dask.io.column_mapping import ColumnMapping, ReadOptions
from lcmd_dask.io.files import EmptyInputError
from lcmd_dask.io.objects import is_frame, is_location
from lcmd_dask.io.ranked_lists import ListMatrix, ListSource
from lcmd_dask.io.shards import ShardedSource
from lcmd_dask.io.sources import ArrayInput, to_array
from lcmd_dask.io.vectors import open_source, series_to_query_frame
from lcmd_dask.measures.measure import Measure
from lcmd_dask.pipeline.collection import (
    ALL_INPUTS,
    Collection,
    ReadHistory,
    add_image_input,
    input_id_column,
    name_inputs,
    open_array_inputs,
    read_explicit_ids,
    require_images,
)
from lcmd_dask.store import Snapshot, schema

log = logging.getLogger(__name__)


def shard_digests(collection: Collection) -> list[str]:
    """For a sole input of shards: a digest of each one's file, columns and ids."""
    given, *others = collection.inputs
    if others or not isinstance(source := given.source, ShardedSource):
        return []
    if given.item_rows is not None or not given.measures[0].has_features:
        return []
    states = {stamp.origin: stamp.state for stamp in source.stamps}
    ids = iter(range(collection.count) if collection.ids is None else collection.ids)
    described = (
        [states[file], shard.mapping.vector, list(islice(ids, shard.shape[0]))]
        for file, shard in zip(source.files, source.shards, strict=True)
    )
    return [hashlib.sha256(json.dumps(own).encode()).hexdigest()[:20] for own in described]


def collection_record(collection: Collection) -> schema.GenerationRecord:
    """For the whole of a collection. The names of a matrix's columns are its ids, and not kept."""
    readings: dict[str, Any] = {
        each.measure.name: each.source.mapping.record()
        | ({} if each.measure.has_features else {"vector": []})
        for each in collection.array_inputs
    }
    sources = {each.measure.name: each.source for each in collection.array_inputs}
    sources = {n: own.lists if isinstance(own, ListMatrix) else own for n, own in sources.items()}
    return {
        "read": list(collection.summary_lines),
        "readings": readings,
        "frame_index": collection.frame_index,
        "lists": {n: own.record() for n, own in sources.items() if isinstance(own, ListSource)},
        "shards": shard_digests(collection),
    }


def load_read_history(snapshot: Snapshot, adding: bool = False) -> ReadHistory:
    """Return what a store has recorded, for inputs that continue it or are `adding` to it."""
    recorded = snapshot.record["readings"]
    names = [measure.name for measure in snapshot.measures if not measure.of_images]
    mappings = {name: ColumnMapping(**recorded[name]) for name in names}
    first_rows = {own["first_row"] for own in snapshot.record["lists"].values()}
    first_row = first_rows.pop() if len(first_rows) == 1 else None
    return ReadHistory(mappings, first_row, KnownImages(snapshot.iter_image_files, adding))


def _one_each(inputs: Any, names: Sequence[str]) -> dict[str, Any]:
    """The inputs under the store's names: their own if they are those, and else in order."""
    values = name_inputs(inputs)
    if set(values) == set(names):
        return {name: values[name] for name in names}
    if not names:
        given = next(iter(values.values()))
        raise LcmdError(
            f"{given if is_location(given) else 'an array'}: is not an image, a folder or a "
            "manifest, and the store was made from images"
        )
    if isinstance(inputs, Mapping) or len(values) != len(names):
        raise LcmdError(
            f"the store needs an input for each of {', '.join(names)}, "
            f"and was given {', '.join(values) or 'none'}"
        )
    for place, name in enumerate(values):
        if name in names and names[place] != name:
            raise LcmdError(f"give the inputs in the store's order: {', '.join(names)}")
    return dict(zip(names, values.values(), strict=True))


def apply_stored_measures(
    collection: Collection, snapshot: Snapshot, columns: int | None = None
) -> Collection:
    """The collection with the store's fitted measures. A matrix must have `columns`, if given."""
    others = (measure for measure in snapshot.measures if not measure.of_images)
    inputs = [
        _fitted(each, next(others), snapshot, columns)
        if isinstance(each, ArrayInput)
        else replace(each, measures=tuple(m for m in snapshot.measures if m.of_images))
        for each in collection.inputs
    ]
    return replace(collection, inputs=inputs)


def _fitted(
    given: ArrayInput, measure: Measure, snapshot: Snapshot, columns: int | None
) -> ArrayInput:
    origin, width = given.source.origin, given.source.shape[1]
    if measure.has_features and not measure.accepts_width(width):
        whose = "the new items" if columns is None else "the queries"
        advice = ""
        recorded = load_read_history(snapshot).mappings[measure.name].recorded
        if given.source.mapping.vector and not recorded:
            advice = ", and may have taken other columns: if so, rebuild it with `lcmd index`"
        raise LcmdError(
            f"{origin}: {whose} have {width} dimensions{given.source.mapping.describe_vector()}, "
            f"but the store {snapshot.folder.url} has {measure.width} in {measure.name}{advice}"
        )
    if measure.is_matrix and columns not in (None, width):
        raise LcmdError(
            f"{origin}: has {width} columns, but a query needs one for each of the store's "
            f"{columns} items"
        )
    return replace(
        given, measure=measure if measure.has_features else replace(measure, width=width)
    )


def _split(snapshot: Snapshot, inputs: Any) -> tuple[list[Location], Any]:
    """The inputs that are images, and the others."""
    names = [measure.name for measure in snapshot.measures if not measure.of_images]
    values = name_inputs(inputs)
    images = [
        name
        for name, value in values.items()
        if is_image_input(value) and not (has_manifest_format(value) and name in names)
    ]
    if not images:
        return [], inputs
    if schema.IMAGE_PATHS not in snapshot:
        raise LcmdError(
            f"{values[images[0]]}: is images, but the store was made from {', '.join(names)}"
        )
    others = {name: value for name, value in values.items() if name not in images}
    as_given = others if isinstance(inputs, Mapping) else list(others.values())
    return [values[name] for name in images], as_given


def _joined(parts: Sequence[ImageFiles]) -> ImageFiles:
    if len(parts) == 1:
        return parts[0]
    rows = (row for part in parts for row in part.rows())
    return ImageFiles.from_rows(f"{parts[0].origin}, ...", rows)


def _beside_images(
    snapshot: Snapshot, others: Collection | None, files: ImageFiles, strict: bool = False
) -> Collection:
    of_images = [measure for measure in snapshot.measures if measure.of_images]
    place = snapshot.measures.index(of_images[0])
    if others:
        require_images(files)
    return add_image_input(others, files, of_images, strict, place)


def _added_files(location: Location, folder: str, ids: Any, known: KnownImages) -> ImageFiles:
    """Files in the store's own folder get the ids that an update of the whole would give them."""
    files = open_images(location, input_id_column(ids), known)
    known.reserve_ids(files.ids)
    loose = files.table is None and all(
        path == containing_file(path) for path in islice(files.paths, 1)
    )
    if folder and loose and absolute_url(location).startswith(f"{folder}/"):
        own = (path.removeprefix(f"{folder}/") for path in files.paths)
        return replace(files, ids=IdList(own, files.origin))
    return files


def open_update_items(
    snapshot: Snapshot, inputs: Any, ids: Any = None, *, whole: bool = True, strict: bool = False
) -> Collection:
    """Items for an update: the `whole` collection, or some to add to it."""
    images, inputs = _split(snapshot, inputs)
    measures = [measure for measure in snapshot.measures if not measure.of_images]
    if schema.IMAGE_PATHS in snapshot and not images:
        raise LcmdError(f"{snapshot.folder.url}: needs its images: give a folder or a manifest")
    # Images that come with vectors have the ids that the user has given those.
    collection, earlier = None, load_read_history(snapshot, adding=not (whole or measures))
    options = ReadOptions(attributes=snapshot.attribute_tables)
    if values := _one_each(inputs, [measure.name for measure in measures]):
        metrics = {measure.name: measure.metric for measure in measures}
        collection = open_array_inputs(values, metrics, ids, not images, options, earlier)
        if not (collection.count or images):
            raise EmptyInputError(f"{collection.origin}: has no rows")
        collection = apply_stored_measures(collection, snapshot)
    if not images:
        assert collection
        return collection
    if not collection and ids is not None and not input_id_column(ids):
        raise LcmdError(f"{images[0]}: `ids` is for vectors; images take their ids from a manifest")
    folder = "" if whole else snapshot.record["image_folder"]
    files = _joined(
        [
            _added_files(each, folder, None if collection else ids, earlier.known_images)
            for each in images
        ]
    )
    return _beside_images(snapshot, collection, files, strict)


def _is_empty(name: str, value: Any) -> bool:
    try:
        return not is_image_input(value) and not open_source(value, name).shape[0]
    except EmptyInputError:
        return True


def open_additions(snapshot: Snapshot, inputs: Any, ids: Any, strict: bool) -> Collection | None:
    """Items to add to a store; None on a night that has none."""
    try:
        return open_update_items(snapshot, inputs, ids, whole=False, strict=strict)
    except EmptyInputError as error:
        if not all(_is_empty(*each) for each in name_inputs(inputs).items()):
            raise
        log.warning(f"{error}, so nothing is added")
        return None


def _as_rows(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _as_rows(each) for name, each in value.items()}
    if isinstance(value, list | tuple) and value and np.isscalar(value[0]):
        return value if isinstance(value[0], str) else np.array([value])
    if is_frame(value):
        return series_to_query_frame(value)
    return to_array(value, "the query")[None] if getattr(value, "ndim", 2) == 1 else value


def _query_files(images: Sequence[Location], ids: Any) -> ImageFiles:
    files, names = _joined(list(map(open_images, images))), read_explicit_ids(ids)
    require_images(files)
    if names is None:
        distinct = len(set(files.ids)) == len(files)
        return files if distinct else replace(files, ids=IdList(files.paths, files.origin))
    if len(names) != len(files):
        raise LcmdError(f"{len(names)} ids were given, but {files.origin} has {len(files)} images")
    return replace(files, ids=IdList(names, files.origin))


def open_queries(snapshot: Snapshot, inputs: Any, ids: Any = None) -> Collection:
    """Items to rank for. A vector on its own is one query.

    Where a store has images and other measures, queries may come with either alone.
    """
    measures = [measure for measure in snapshot.measures if not measure.of_images]
    inputs = _as_rows(inputs)
    if len(snapshot.measures) > 1 and isinstance(inputs, list | tuple):
        inputs = [_as_rows(value) for value in inputs]
    images, inputs = _split(snapshot, inputs)
    if images and not len(inputs):
        return _beside_images(snapshot, None, _query_files(images, ids))
    values = _one_each(inputs, [measure.name for measure in measures])
    if not values:
        raise LcmdError("no queries were given")
    # Rows of distances are read as vectors are: they need not be square.
    earlier = load_read_history(snapshot)
    mappings = dict(earlier.mappings)
    for name in (m.name for m in measures if m.is_matrix and mappings[m.name].by_name):
        mappings[name] = ColumnMapping(
            None, [*snapshot.rows_to_ids(snapshot.input_order())], by_name=True
        )
    options, earlier = (
        ReadOptions(attributes=snapshot.attribute_tables),
        replace(earlier, mappings=mappings),
    )
    collection = open_array_inputs(values, {ALL_INPUTS: "euclidean"}, ids, True, options, earlier)
    collection = apply_stored_measures(collection, snapshot, snapshot.n_items)
    return (
        _beside_images(snapshot, collection, _query_files(images, None)) if images else collection
    )
