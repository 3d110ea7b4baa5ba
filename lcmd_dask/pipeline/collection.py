"""Several inputs as measures of the same items: their names, metrics and common ids."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.filesystem import Location
from lcmd_dask.ids import IdList
from lcmd_dask.images.archives import KnownImages, containing_file
from lcmd_dask.images.catalogue import ImageFiles, has_manifest_format, is_image_input, open_images
from lcmd_dask.io.attributes import Attribute
from lcmd_dask.io.column_mapping import ColumnMapping, ReadOptions
from lcmd_dask.io.columns import NamedColumn, read_row_ids
from lcmd_dask.io.files import ensure_unchanged
from lcmd_dask.io.formats import split_file_and_name
from lcmd_dask.io.headings import normalise_heading, quote_names
from lcmd_dask.io.matching import to_nfc
from lcmd_dask.io.objects import has_columns, is_location
from lcmd_dask.io.sources import ArrayInput, Source
from lcmd_dask.io.vectors import default_metric, input_name, join_list_inputs, open_source
from lcmd_dask.measures.measure import LIST_METRIC, MATRIX_METRICS, Measure, parse_metric_name
from lcmd_dask.settings import MAX_DIMENSIONS, MAX_MEASURES

log = logging.getLogger(__name__)

ALL_INPUTS = "*"
_ROWS_CHECKED = 256


def combine_id_arguments(ids: Any, name: str | None) -> Any:
    """Combine the arguments `ids` and `id_column`. Without `ids`, the column is the inputs'."""
    if name is None:
        return ids
    if not (isinstance(name, str) and normalise_heading(name)):
        raise LcmdError(f"`id_column={name!r}`: give the name of a column")
    if is_location(ids):
        return f"{ids}:{name}"
    return NamedColumn(name, ids)


def input_id_column(ids: Any) -> str | None:
    """Return the name of the inputs' column of ids, if that is what `ids` gives."""
    return ids.name if isinstance(ids, NamedColumn) and ids.table is None else None


@dataclass(frozen=True)
class ImageInput:
    """`item_rows` gives each item's place among the files, or −1."""

    source: ImageFiles
    measures: tuple[Measure, ...]
    item_rows: np.ndarray
    strict: bool = False


@dataclass(frozen=True)
class Collection:
    """Without `ids`, an item's id is its row number. Items may yet turn out to be unusable.

    `reads` are files and folders that the workers must be able to see. `attributes` have a
    value for each item. `account` has a line on what was read from each input.
    """

    inputs: Sequence[ArrayInput | ImageInput]
    count: int
    ids: IdList | None
    read_locations: tuple[Location, ...] = ()
    attributes: Mapping[str, Attribute] = field(default_factory=dict)
    summary_lines: Sequence[str] = ()

    @property
    def measures(self) -> list[Measure]:
        return [measure for each in self.inputs for measure in each.measures]

    def read_ids(self) -> np.ndarray | None:
        return None if self.ids is None else self.ids.read()

    @property
    def array_inputs(self) -> list[ArrayInput]:
        return [each for each in self.inputs if isinstance(each, ArrayInput)]

    @property
    def frame_index(self) -> str | None:
        """If the items came from a sorted or filtered DataFrame, a digest of its index."""
        in_order = (each.source.mapping for each in self.array_inputs if each.item_rows is None)
        return next(filter(None, (mapping.frame_index for mapping in in_order)), None)

    @property
    def origin(self) -> str:
        """Images come first, as all of them are items."""
        return min(self.inputs, key=lambda each: isinstance(each, ArrayInput)).source.origin


def _is_whole_input(value: Any) -> bool:
    """Whether an element of a list is an input, and not one row of an input."""
    if isinstance(value, list | tuple):
        return bool(value) and (
            isinstance(value[0], list | tuple) or getattr(value[0], "ndim", 0) == 1
        )
    return is_location(value) or has_columns(value) or getattr(value, "ndim", 0) == 2


def name_inputs(inputs: Any) -> dict[str, Any]:
    """Inputs by name: a mapping's keys, or else the files' stems, numbered where they repeat."""
    if isinstance(inputs, Mapping):
        return {str(name): value for name, value in inputs.items()}
    several = isinstance(inputs, list | tuple) and all(map(_is_whole_input, inputs))
    values = list(inputs) if several else [inputs]
    stems = [input_name(value) if is_location(value) else "array" for value in values]
    repeats, seen, names = Counter(stems), Counter[str](), []
    for stem in stems:
        name = stem
        while repeats[stem] > 1 and name in stems:
            seen[stem] += 1
            name = f"{stem}-{seen[stem]}"
        names.append(name)
    return dict(zip(names, values, strict=True))


def check_measure_names(argument: str, given: Mapping[str, Any], names: Sequence[str]) -> None:
    for name in given:
        if name not in names:
            raise LcmdError(
                f"`{argument}`: no measure is called {name!r}; there are {', '.join(names)}"
            )


def _measure(name: str, source: Source, metric: str | None) -> Measure:
    metric = source.metric or metric or default_metric(source)
    count, width = source.shape
    if metric in MATRIX_METRICS and count != width:
        raise LcmdError(f"{source.origin}: is {count} × {width}, and a {metric} matrix is square")
    if metric == "hamming" and count and np.abs(source.head(_ROWS_CHECKED)).max() > 1:
        width *= 8  # Bytes of packed bits.
    if metric not in (*MATRIX_METRICS, LIST_METRIC) and width > MAX_DIMENSIONS:
        raise LcmdError(
            f"{source.origin}: has {width:,} dimensions; the limit is {MAX_DIMENSIONS:,}"
        )
    return Measure(name, metric, width)


def _item_rows(ids: IdList, own_ids: IdList) -> np.ndarray:
    rows = ids.positions_in(own_ids.require_unique().build_index())
    for item in np.flatnonzero(rows < 0)[:1]:
        raise LcmdError(f"{own_ids.origin}: lacks the id {ids[item]!r}, which {ids.origin} has")
    return rows


def read_explicit_ids(ids: Any, inputs: Iterable[Any] = ()) -> IdList | None:
    """Read the ids that are given apart from the `inputs`, if any are."""
    if ids is None or input_id_column(ids):
        return None
    return IdList(read_row_ids(ids, inputs), str(ids) if is_location(ids) else "ids")


def _say(source: Source, measure: Measure, has_ids: bool, common: IdList | None) -> str:
    """The line that says what was read. It is a warning if the user may not expect it."""
    count, mapping = source.shape[0], source.mapping
    ids = "ids are row numbers" if common is None else f"ids from {common.origin}"
    if has_ids:
        ids = f"ids from {mapping.ids!r}" if mapping.ids else "its own ids"
    what = f"{measure.width:,} dimensions{mapping.describe_vector()}"
    if not measure.has_features:
        kinds = {"precomputed": "distances", "similarity": "similarities"}
        what = f"read as {kinds.get(measure.metric, 'neighbour lists')}"
    left_out = [f"left out {quote_names(mapping.left_out)}"] if mapping.left_out else []
    line = "; ".join([f"{source.origin}: {count:,} items", ids, what, *left_out])
    log.log(logging.WARNING if mapping.surprising else logging.INFO, line)
    for doubt in mapping.doubts:
        log.warning(f"{source.origin}: {doubt}")
    return line


def _check_id_column(name: str | None, sources: Iterable[Source]) -> None:
    if name:
        for source in sources:
            if normalise_heading(source.mapping.ids or "") == normalise_heading(name):
                return
        raise LcmdError(f"`id_column={name!r}`: {source.origin} has no such column")


@dataclass(frozen=True)
class ReadHistory:
    """How a store has read its inputs, by their names, so that later ones are read alike."""

    mappings: Mapping[str, ColumnMapping] = field(default_factory=dict)
    first_row: int | None = None
    known_images: KnownImages = field(default_factory=KnownImages)


def open_array_inputs(
    values: dict[str, Any],
    metrics: dict[str, str],
    ids: Any,
    alone: bool,
    options: ReadOptions,
    earlier: ReadHistory,
) -> Collection:
    """The inputs other than images. They are `alone` if there are no images.

    They are read like the `earlier` ones of their names, or else of their places.
    """
    for_all, opening, mappings = metrics.pop(ALL_INPUTS, None), values, earlier.mappings
    if mappings.keys().isdisjoint(values) and len(mappings) == len(values):
        mappings = dict(zip(values, mappings.values(), strict=True))
    options = replace(options, id_column=input_id_column(ids), default_first_row=earlier.first_row)
    check_measure_names("metric", metrics, list(values))
    if for_all == LIST_METRIC:
        opening = join_list_inputs(values, options)
    sources = {
        name: open_source(
            value,
            name,
            metrics.get(name, for_all),
            alone and len(opening) == 1,
            replace(options, reference_mapping=mappings.get(name)),
        )
        for name, value in opening.items()
    }
    _check_id_column(options.id_column, sources.values())
    first = next(iter(sources.values()))
    count = first.shape[0]
    if (common := read_explicit_ids(ids, values.values())) is not None and len(
        common.require_unique()
    ) != count:
        raise LcmdError(f"{len(common)} ids were given, but {first.origin} has {count} rows")

    opened, account = [], []
    for name, source in sources.items():
        if source.shape[0] != count:
            raise LcmdError(
                f"{source.origin}: has {source.shape[0]} rows, but {first.origin} has {count}"
            )
        measure, item_rows = _measure(name, source, metrics.get(name, for_all)), None
        with ensure_unchanged(source.stamps):
            own_ids = None if (own := source.ids()) is None else IdList(own, source.origin)
        if own_ids is not None:
            if common is None:
                common = own_ids.require_unique()
            elif common.digest != own_ids.digest:
                if measure.is_matrix or measure.metric == LIST_METRIC:
                    raise LcmdError(
                        f"{source.origin}: a matrix needs the row order of {common.origin}"
                    )
                item_rows = _item_rows(common, own_ids)
        opened.append(ArrayInput(measure, source, item_rows))
        account.append(_say(source, measure, own_ids is not None, common))
    reads = tuple(split_file_and_name(value)[0] for value in values.values() if is_location(value))
    return Collection(opened, count, common, read_locations=reads, summary_lines=account)


def require_images(files: ImageFiles) -> None:
    if not len(files):
        raise LcmdError(f"{files.origin}: has no images")


def _matched(own: IdList, ids: IdList) -> tuple[np.ndarray, np.ndarray]:
    """Each of `own` ids' place among `ids`, in any Unicode form, or −1; and the places left."""
    matched = own.positions_in(ids.build_index())
    lacking, left = np.flatnonzero(matched < 0), np.ones(len(ids), bool)
    left[matched[matched >= 0]] = False
    respelt = IdList(map(to_nfc, ids[unmatched := np.flatnonzero(left)])).build_index()
    found, firsts = np.unique(IdList(map(to_nfc, own[lacking])).positions_in(respelt), True)
    matched[lacking[firsts[found >= 0]]] = unmatched[found[found >= 0]]
    return matched, np.delete(unmatched, found[found >= 0])


def _beside(others: Collection, files: ImageFiles, ids: IdList) -> tuple[Collection, np.ndarray]:
    """The other inputs' items and then those that have only an image; and each one's file."""
    origin = others.origin
    if others.ids is None:
        if others.count != len(files):
            raise LcmdError(
                f"{origin}: has {others.count} rows and no ids, but {files.origin} has "
                f"{len(files)} images: give it an id column, or name its rows with `ids`"
            )
        log.warning(
            f"{origin}: has no ids, so its rows are taken to be in the images' order: "
            f"{', '.join(islice(ids, 3))}, ..."
        )
        return replace(others, ids=ids), np.arange(len(files), dtype=np.int32)
    matched, unmatched = _matched(own := others.ids, ids)
    if len(unmatched) == len(files):
        raise LcmdError(
            f"{origin}: none of its ids, such as {own[0]!r}, is that of an image in "
            f"{files.origin}, such as {files.ids[0]!r}"
        )
    file_rows = np.concatenate([matched, unmatched], dtype=np.int32)
    if not len(unmatched):
        return others, file_rows
    inputs = []
    for each in others.array_inputs:
        if each.measure.is_matrix:
            raise LcmdError(
                f"{each.source.origin}: a matrix needs a row for every image, and has none for "
                f"{ids[unmatched[0]]!r}"
            )
        rows = np.full(len(file_rows), -1, np.int32)
        rows[: others.count] = np.arange(others.count) if each.item_rows is None else each.item_rows
        inputs.append(replace(each, item_rows=rows))
    ids = IdList(chain(own, ids[unmatched]))
    return replace(others, inputs=inputs, count=len(ids), ids=ids), file_rows


def add_image_input(
    others: Collection | None,
    files: ImageFiles,
    measures: Sequence[Measure],
    strict: bool,
    place: int,
) -> Collection:
    """The items of both. The images come after `place` of the other inputs."""
    ids = files.ids.require_unique()
    if others:
        collection, file_rows = _beside(others, files, ids)
    else:
        collection = Collection([], len(files), ids)
        file_rows = np.arange(len(files), dtype=np.int32)
    inputs = list(collection.inputs)
    inputs.insert(place, ImageInput(files, tuple(measures), file_rows, strict))
    log.info(line := f"{files.origin}: {len(files):,} images; {files.summary}")
    reads = (*collection.read_locations, *map(containing_file, islice(files.readable_paths(), 1)))
    return replace(
        collection,
        inputs=inputs,
        read_locations=reads,
        summary_lines=[*collection.summary_lines, line],
    )


def _image_measures(files: ImageFiles, asked: Sequence[str]) -> tuple[Measure, ...]:
    # Imported here, so that a collection of vectors never loads OpenCV.
    from lcmd_dask.images.descriptors import choose_image_measures, parse_image_measures

    return parse_image_measures(asked) or choose_image_measures(files)


def open_collection(
    inputs: Any,
    metric: str | Mapping[str, str] | None = None,
    ids: Any = None,
    measures: str | Sequence[str] | None = None,
    strict: bool = False,
    options: ReadOptions | None = None,
    history: ReadHistory | None = None,
) -> Collection:
    """Open the inputs and match up their rows. An input without ids is taken to be in order.

    `measures` and `strict` are for the images, if one of the inputs is a folder or a manifest.
    `earlier` is what a store has read, for inputs that continue it.
    """
    values, options, history = (
        name_inputs(inputs),
        options or ReadOptions(),
        history or ReadHistory(),
    )
    if not 1 <= len(values) <= MAX_MEASURES:
        raise LcmdError(f"{len(values)} inputs were given: give from 1 to {MAX_MEASURES}")
    given = metric if isinstance(metric, Mapping) else {ALL_INPUTS: metric}
    metrics = {name: parse_metric_name(text) for name, text in given.items() if text}
    # A table with a path column holds vectors after all, if a metric is meant for it.
    meant = set(values) if ALL_INPUTS in metrics and len(values) == 1 else set(metrics)
    of_images = [
        name
        for name, value in values.items()
        if is_image_input(value) and not (name in meant and has_manifest_format(value))
    ]
    if not of_images:
        if measures:
            raise LcmdError("`measures` is for images, and no input is a folder or a manifest")
        return open_array_inputs(values, metrics, ids, True, options, history)
    if len(of_images) > 1:
        raise LcmdError(
            f"{values[of_images[1]]}: only one input can be images: "
            "give the folder that holds them all, or list them in a manifest"
        )
    place = list(values).index(of_images[0])
    column = input_id_column(ids)
    files = open_images(values.pop(of_images[0]), None if values else column, history.known_images)
    require_images(files)
    if not values and (metrics or (ids is not None and not column)):
        raise LcmdError(
            f"{files.origin}: `metric` and `ids` are for vectors and matrices; "
            "images take `measures`, and their ids from a manifest"
        )
    others = open_array_inputs(values, metrics, ids, False, options, history) if values else None
    chosen = _image_measures(files, [measures] if isinstance(measures, str) else measures or ())
    for each in others.array_inputs if others else ():
        if each.measure.name in (measure.name for measure in chosen):
            raise LcmdError(
                f"{each.source.origin}: a measure of the images is called {each.measure.name} "
                "too: rename the file"
            )
    return add_image_input(others, files, chosen, strict, place)
