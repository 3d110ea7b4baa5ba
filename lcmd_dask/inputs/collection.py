"""Several inputs as measures of the same items: their names, metrics and common ids."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from os import PathLike
from typing import Any

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Location
from lcmd_dask.ids import IdList
from lcmd_dask.inputs.files import picked
from lcmd_dask.inputs.headings import plain
from lcmd_dask.inputs.held import is_frame
from lcmd_dask.inputs.images import ImageFiles, is_images, is_table, open_images
from lcmd_dask.inputs.matrices import default_metric
from lcmd_dask.inputs.opening import Names, input_name, open_source, pair_lists
from lcmd_dask.inputs.packed_images import Known, KnownMembers, file_of
from lcmd_dask.inputs.reading import Reading, Wanted, quoted
from lcmd_dask.inputs.sources import Source, is_location
from lcmd_dask.inputs.stamps import unchanged
from lcmd_dask.inputs.tables import composed, read_ids
from lcmd_dask.measures.measure import LIST_METRIC, MATRIX_METRICS, Measure, metric_name
from lcmd_dask.settings import MOST_DIMENSIONS, MOST_MEASURES

log = logging.getLogger(__name__)

ALL = "*"


@dataclass(frozen=True)
class IdColumn:
    """The ids are in this column of the inputs."""

    name: str


Ids = Sequence[Any] | np.ndarray | Location | IdColumn | None


def with_id_column(ids: Ids, name: str | None) -> Ids:
    """`--id-column` is for the table of `--ids`, if there is one, and else for the inputs."""
    if name is None:
        return ids
    if not (isinstance(name, str) and plain(name)):
        raise LcmdError(f"--id-column {name!r}: give the name of a column")
    if ids is not None and not is_location(ids):
        raise LcmdError("give either the ids, or the id_column that has them")
    return IdColumn(name) if ids is None else f"{ids}:{name}"


@dataclass(frozen=True)
class ArrayInput:
    """`item_rows` gives each item's row in the source, or −1; None where they are in order."""

    measure: Measure
    source: Source
    item_rows: np.ndarray | None = None

    @property
    def measures(self) -> tuple[Measure, ...]:
        return (self.measure,)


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
    value for each item, as text. `account` has a line on what was read from each input.
    """

    inputs: Sequence[ArrayInput | ImageInput]
    count: int
    ids: IdList | None
    reads: tuple[Location, ...] = ()
    attributes: Mapping[str, np.ndarray] = field(default_factory=dict)
    account: Sequence[str] = ()

    @property
    def measures(self) -> list[Measure]:
        return [measure for each in self.inputs for measure in each.measures]

    def all_ids(self) -> np.ndarray | None:
        return None if self.ids is None else self.ids.read()

    @property
    def arrays(self) -> list[ArrayInput]:
        return [each for each in self.inputs if isinstance(each, ArrayInput)]

    @property
    def origin(self) -> str:
        """Images come first, as all of them are items."""
        return min(self.inputs, key=lambda each: isinstance(each, ArrayInput)).source.origin


def named(inputs: Any) -> dict[str, Any]:
    """Inputs by name: a mapping's keys, or else the files' stems, numbered where they repeat."""
    if isinstance(inputs, Mapping):
        return {str(name): value for name, value in inputs.items()}
    several = isinstance(inputs, list | tuple) and all(
        is_location(value) or (is_frame(value) and hasattr(value, "columns")) or np.ndim(value) == 2
        for value in inputs
    )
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


def check_names(flag: str, given: Mapping[str, Any], names: Sequence[str]) -> None:
    for name in given:
        if name not in names:
            raise LcmdError(f"{flag}: no measure is called {name!r}; there are {', '.join(names)}")


def _measure(name: str, source: Source, metric: str | None) -> Measure:
    metric = source.metric or metric or default_metric(source)
    count, width = source.shape
    if metric in MATRIX_METRICS and count != width:
        raise LcmdError(f"{source.origin}: is {count} × {width}, and a {metric} matrix is square")
    if metric not in (*MATRIX_METRICS, LIST_METRIC) and width > MOST_DIMENSIONS:
        raise LcmdError(
            f"{source.origin}: has {width:,} dimensions; the limit is {MOST_DIMENSIONS:,}"
        )
    return Measure(name, metric, width)


def _item_rows(ids: IdList, own_ids: IdList) -> np.ndarray:
    rows = ids.places_in(own_ids.distinct().index())
    for item in np.flatnonzero(rows < 0)[:1]:
        raise LcmdError(f"{own_ids.origin}: lacks the id {ids[item]!r}, which {ids.origin} has")
    return rows


def given_ids(ids: Ids) -> IdList | None:
    if isinstance(ids, str | PathLike):
        return IdList(read_ids(ids), str(ids))
    if ids is None or isinstance(ids, IdColumn):
        return None
    return IdList(ids.to_pylist() if hasattr(ids, "to_pylist") else ids)


def _say(source: Source, measure: Measure, has_ids: bool, common: IdList | None) -> str:
    """The line that says what was read. It is a warning if the user may not expect it."""
    (count, width), reading = source.shape, source.reading
    ids = "ids are row numbers" if common is None else f"ids from {common.origin}"
    if has_ids:
        ids = f"ids from {reading.ids!r}" if reading.ids else "its own ids"
    what = f"{width:,} dimensions{reading.of_vector()}"
    if not measure.has_features:
        kinds = {"precomputed": "distances", "similarity": "similarities"}
        what = f"read as {kinds.get(measure.metric, 'neighbour lists')}"
    left_out = [f"left out {quoted(reading.left_out)}"] if reading.left_out else []
    line = "; ".join([f"{source.origin}: {count:,} items", ids, what, *left_out])
    log.log(logging.WARNING if reading.remarkable else logging.INFO, line)
    for doubt in reading.doubts:
        log.warning(f"{source.origin}: {doubt}")
    return line


def _check_id_column(ids: Ids, sources: Iterable[Source]) -> None:
    if isinstance(ids, IdColumn):
        for source in sources:
            if plain(source.reading.ids or "") == plain(ids.name):
                return
        raise LcmdError(f"--id-column {ids.name}: {source.origin} has no such column")


def open_arrays(
    values: dict[str, Any],
    metrics: dict[str, str],
    ids: Ids,
    alone: bool,
    apart: Names = (),
    earlier: Mapping[str, Reading] | None = None,
) -> Collection:
    """The inputs other than images. They are `alone` if there are no images.

    They are read like the `earlier` ones of their names, or else of their places.
    """
    for_all, opening, earlier = metrics.pop(ALL, None), values, earlier or {}
    if earlier.keys().isdisjoint(values) and len(earlier) == len(values):
        earlier = dict(zip(values, earlier.values(), strict=True))
    wanted = Wanted(ids.name if isinstance(ids, IdColumn) else None, apart=apart)
    check_names("--metric", metrics, list(values))
    if for_all == LIST_METRIC:
        opening = pair_lists(values)
    sources = {
        name: open_source(
            value,
            name,
            metrics.get(name, for_all),
            alone and len(opening) == 1,
            replace(wanted, like=earlier.get(name)),
        )
        for name, value in opening.items()
    }
    _check_id_column(ids, sources.values())
    first = next(iter(sources.values()))
    count = first.shape[0]
    if (common := given_ids(ids)) is not None and len(common.distinct()) != count:
        raise LcmdError(f"{len(common)} ids were given, but {first.origin} has {count} rows")

    opened, account = [], []
    for name, source in sources.items():
        if source.shape[0] != count:
            raise LcmdError(
                f"{source.origin}: has {source.shape[0]} rows, but {first.origin} has {count}"
            )
        measure, item_rows = _measure(name, source, metrics.get(name, for_all)), None
        with unchanged(source.stamps):
            own_ids = None if (own := source.ids()) is None else IdList(own, source.origin)
        if own_ids is not None:
            if common is None:
                common = own_ids.distinct()
            elif common.digest != own_ids.digest:
                if measure.is_matrix or measure.metric == LIST_METRIC:
                    raise LcmdError(
                        f"{source.origin}: a matrix needs the row order of {common.origin}"
                    )
                item_rows = _item_rows(common, own_ids)
        opened.append(ArrayInput(measure, source, item_rows))
        account.append(_say(source, measure, own_ids is not None, common))
    reads = tuple(picked(value)[0] for value in values.values() if is_location(value))
    return Collection(opened, count, common, reads=reads, account=account)


def require_images(files: ImageFiles) -> None:
    if not len(files):
        raise LcmdError(f"{files.origin}: has no images")


def _matched(own: IdList, ids: IdList) -> tuple[np.ndarray, np.ndarray]:
    """Each of `own` ids' place among `ids`, in any Unicode form, or −1; and the places left."""
    matched = own.places_in(ids.index())
    lacking, left = np.flatnonzero(matched < 0), np.ones(len(ids), bool)
    left[matched[matched >= 0]] = False
    respelt = IdList(map(composed, ids[unmatched := np.flatnonzero(left)])).index()
    found, firsts = np.unique(IdList(map(composed, own[lacking])).places_in(respelt), True)
    matched[lacking[firsts[found >= 0]]] = unmatched[found[found >= 0]]
    return matched, np.delete(unmatched, found[found >= 0])


def _beside(others: Collection, files: ImageFiles, ids: IdList) -> tuple[Collection, np.ndarray]:
    """The other inputs' items and then those that have only an image; and each one's file."""
    origin = others.origin
    if others.ids is None:
        if others.count != len(files):
            raise LcmdError(
                f"{origin}: has {others.count} rows and no ids, but {files.origin} has "
                f"{len(files)} images: give it an id column, or name its rows with --ids"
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
    for each in others.arrays:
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


def with_images(
    others: Collection | None,
    files: ImageFiles,
    measures: Sequence[Measure],
    strict: bool,
    place: int,
) -> Collection:
    """The items of both. The images come after `place` of the other inputs."""
    ids = files.ids.distinct()
    if others:
        collection, file_rows = _beside(others, files, ids)
    else:
        collection = Collection([], len(files), ids)
        file_rows = np.arange(len(files), dtype=np.int32)
    inputs = list(collection.inputs)
    inputs.insert(place, ImageInput(files, tuple(measures), file_rows, strict))
    log.info(line := f"{files.origin}: {len(files):,} images; {files.account}")
    reads = (*collection.reads, *map(file_of, islice(files.readable(), 1)))
    return replace(collection, inputs=inputs, reads=reads, account=[*collection.account, line])


def _image_measures(files: ImageFiles, asked: Sequence[str]) -> tuple[Measure, ...]:
    # Imported here, so that a collection of vectors never loads OpenCV.
    from lcmd_dask.inputs.choosing import choose_measures
    from lcmd_dask.measures.images import image_measures

    return image_measures(asked) or choose_measures(files)


def open_collection(
    inputs: Any,
    metric: str | Mapping[str, str] | None = None,
    ids: Ids = None,
    measures: str | Sequence[str] | None = None,
    strict: bool = False,
    apart: Names = (),
    earlier: Mapping[str, Reading] | None = None,
    known: Known = KnownMembers,
) -> Collection:
    """Open the inputs and match up their rows. An input without ids is taken to be in order.

    `measures` and `strict` are for the images, if one of the inputs is a folder or a manifest.
    `earlier` and `known` are what a store has read, for inputs that continue it.
    """
    values = named(inputs)
    if not 1 <= len(values) <= MOST_MEASURES:
        raise LcmdError(f"{len(values)} inputs were given: give from 1 to {MOST_MEASURES}")
    given = metric if isinstance(metric, Mapping) else {ALL: metric}
    metrics = {name: metric_name(text) for name, text in given.items() if text}
    # A table with a path column holds vectors after all, if a metric is meant for it.
    meant = set(values) if ALL in metrics and len(values) == 1 else set(metrics)
    of_images = [
        name
        for name, value in values.items()
        if is_images(value) and not (name in meant and is_table(value))
    ]
    if not of_images:
        if measures:
            raise LcmdError("--measure is for images, and no input is a folder or a manifest")
        return open_arrays(values, metrics, ids, True, apart, earlier)
    if len(of_images) > 1:
        raise LcmdError(
            f"{values[of_images[1]]}: only one input can be images: "
            "give the folder that holds them all, or list them in a manifest"
        )
    place = list(values).index(of_images[0])
    column = ids.name if isinstance(ids, IdColumn) else None
    files = open_images(values.pop(of_images[0]), None if values else column, known)
    require_images(files)
    if not values and (metrics or (ids is not None and not column)):
        raise LcmdError(
            f"{files.origin}: --metric and --ids are for vectors and matrices; "
            "images take --measure, and their ids from a manifest"
        )
    others = open_arrays(values, metrics, ids, False, apart, earlier) if values else None
    chosen = _image_measures(files, [measures] if isinstance(measures, str) else measures or ())
    for each in others.arrays if others else ():
        if each.measure.name in (measure.name for measure in chosen):
            raise LcmdError(
                f"{each.source.origin}: a measure of the images is called {each.measure.name} "
                "too: rename the file"
            )
    return with_images(others, files, chosen, strict, place)
