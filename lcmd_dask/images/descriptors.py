"""The interface between images and a metric.

The measures of images, by name.

Which measures suit a set of images.

Decode and describe images on the workers, one at a time, into the store.
"""

import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import cv2
import numpy as np

from lcmd_dask.errors import LcmdError, UnusableImageError
from lcmd_dask.images import decoder, visual_words
from lcmd_dask.images.catalogue import ImageFiles, read_image_bytes, strict_skip_error
from lcmd_dask.images.decoder import composite_on_white, decode_rgba
from lcmd_dask.images.in_memory import ImageLoader, file_image_loaders
from lcmd_dask.images.network import (
    DEFAULT_NETWORK_MODEL,
    NETWORK_INSTALL_COMMAND,
    is_network_installed,
    load_network,
)
from lcmd_dask.images.shapes import DEFAULT_SHAPE_MEASURES, SHAPE_MEASURES
from lcmd_dask.images.silhouette import is_silhouette
from lcmd_dask.images.visual_words import VocabularyTree
from lcmd_dask.measures import metrics
from lcmd_dask.measures.measure import CONTOUR_METRIC, OVERLAP_METRIC, Measure
from lcmd_dask.measures.metrics import Metric
from lcmd_dask.ranges import floor_power_of_two, split_batches, split_range
from lcmd_dask.runtime.blocks import BuildContext
from lcmd_dask.store import Snapshot, StoreArray, TableLike, schema

_HSV_BINS = [16, 4, 4]
COLOUR_WIDTH = int(np.prod(_HSV_BINS))

# From an RGBA image to a measure's row, or `UnusableImageError`.
DescribeFunction = Callable[[np.ndarray], np.ndarray]

COLOUR_MEASURE, BOW_MEASURE, VOCABULARY_TREE_MEASURE, NETWORK_MEASURE = (
    "colour",
    "bow",
    "vocabulary-tree",
    "dinov2",
)
PHOTO_MEASURES_WITHOUT_NETWORK = (COLOUR_MEASURE, BOW_MEASURE)

_BUILT_IN = {
    **{name: Measure(name, CONTOUR_METRIC, shape.width) for name, shape in SHAPE_MEASURES.items()},
    COLOUR_MEASURE: Measure(COLOUR_MEASURE, "euclidean", COLOUR_WIDTH),
    BOW_MEASURE: Measure(BOW_MEASURE, "chi2", visual_words.BOW_WIDTH),
    VOCABULARY_TREE_MEASURE: Measure(
        VOCABULARY_TREE_MEASURE, OVERLAP_METRIC, metrics.SPARSE_HISTOGRAM_WIDTH
    ),
}
_OTHER_NAMES = {"color": COLOUR_MEASURE}

log = logging.getLogger(__name__)

_JUDGED = 24
_SIDE = 1024
_MOST_TRIED = 200
_SILHOUETTE_SHARE = 0.75

_FEWEST_A_TASK, _MOST_A_TASK = 16, 256
_TASKS = 256
_TASKS_A_RUN = 16
_SKIPS_SHOWN = 5


class Describer(Protocol):
    """Turns an image into the row that its metric compares."""

    @property
    def width(self) -> int:
        """The length of every row."""

    @property
    def metric(self) -> Metric:
        """How rows are compared."""

    def describe(self, rgba: np.ndarray) -> np.ndarray:
        """A finite float32 row for a uint8 H × W × 4 image, or `UnusableImageError`."""


def colour_histogram(rgba: np.ndarray) -> np.ndarray:
    """Roots of the shares of hue × saturation × value bins, for the Hellinger distance."""
    hsv = cv2.cvtColor(composite_on_white(rgba), cv2.COLOR_RGB2HSV_FULL)
    counts = cv2.calcHist([hsv], [0, 1, 2], None, _HSV_BINS, [0, 256] * 3).ravel()
    return np.sqrt(counts / counts.sum())


def _name_and_model(text: str) -> tuple[str, str]:
    name, given, model = (part.strip() for part in text.partition("="))
    plain = re.sub(r"[_ ]", "-", name.lower())
    plain = _OTHER_NAMES.get(plain, plain)
    if plain in _BUILT_IN and not given:
        return plain, ""
    if plain == NETWORK_MEASURE:
        return plain, model or DEFAULT_NETWORK_MODEL
    if plain in _BUILT_IN or not (name and model):
        known = ", ".join([*_BUILT_IN, NETWORK_MEASURE])
        raise LcmdError(f"`measures={text!r}`: choose one of {known}, or a new NAME=MODEL")
    return name, model


def _network_measure(name: str, model: str) -> Measure:
    if model.startswith(("/", ".", "~")) or Path(model).is_dir():
        model = str(Path(model).expanduser().absolute())
    network = load_network(model)
    return Measure(name, "cosine", network.width, model=model, probe=network.probe)


def parse_image_measures(texts: Sequence[str]) -> tuple[Measure, ...]:
    """The measures for values of `measures`: NAME, or NAME=MODEL for a network."""
    asked = dict.fromkeys(map(_name_and_model, texts))
    if len(dict(list(asked))) < len(asked):
        raise LcmdError("`measures`: two networks have the same name")
    return tuple(
        replace(_network_measure(name, model) if model else _BUILT_IN[name], of_images=True)
        for name, model in asked
    )


def max_image_side(measure: Measure) -> int | None:
    """The size to which an image is shrunk for this measure; None keeps every pixel."""
    return None if measure.metric == CONTOUR_METRIC else decoder.MAX_PHOTO_SIDE


def make_describe_function(measure: Measure) -> DescribeFunction:
    if measure.model:
        return load_network(measure.model, measure.probe).describe
    return (
        colour_histogram
        if measure.name == COLOUR_MEASURE
        else SHAPE_MEASURES[measure.name].describe
    )


def make_dictionary_describe_function(name: str, dictionary: np.ndarray) -> DescribeFunction:
    return (
        partial(visual_words.bag_of_words_histogram, dictionary)
        if name == BOW_MEASURE
        else VocabularyTree(dictionary).describe
    )


def _verdicts(files: ImageFiles) -> list[bool]:
    """Whether each image of a sample is a silhouette. Broken and blank ones have no say."""
    verdicts: list[bool] = []
    waiting = np.random.default_rng(0).permutation(len(files))[:_MOST_TRIED]
    while len(waiting) and (wanted := _JUDGED - len(verdicts)):
        # In order, which files that hold many images are quickest to read in.
        numbers, waiting = np.sort(waiting[:wanted]), waiting[wanted:]
        for _, path, stamp in files[numbers].rows():
            with suppress(UnusableImageError):
                rgba = decode_rgba(read_image_bytes(path, stamp), _SIDE)
                if rgba[..., 3].any() and (rgba != rgba[0, 0]).any():
                    verdicts.append(is_silhouette(rgba))
    return verdicts


def _for_photographs() -> tuple[Measure, ...]:
    if not is_network_installed():
        log.info(f"{NETWORK_MEASURE} ranks photographs much better: {NETWORK_INSTALL_COMMAND}")
    else:
        try:
            return parse_image_measures([NETWORK_MEASURE])
        except LcmdError as error:
            log.warning(error)
    return parse_image_measures(PHOTO_MEASURES_WITHOUT_NETWORK)


def choose_image_measures(files: ImageFiles) -> tuple[Measure, ...]:
    """The best measures that are installed, for silhouettes or for photographs."""
    verdicts = _verdicts(files)
    if verdicts and np.mean(verdicts) >= _SILHOUETTE_SHARE:
        kind, measures = "silhouettes", parse_image_measures(DEFAULT_SHAPE_MEASURES)
    else:
        kind, measures = "photographs", _for_photographs()
    names = [measure.name for measure in measures]
    log.info(
        f"{files.origin}: the images look like {kind}, so they are compared by `measures={names}`"
    )
    return measures


@lru_cache(maxsize=4)
def _with_dictionary(name: str, dictionary: TableLike) -> DescribeFunction:
    return make_dictionary_describe_function(name, dictionary.read())


@dataclass(frozen=True)
class DescriberSet:
    """Measures of images, and by name the stored dictionaries of those that have one."""

    measures: tuple[Measure, ...]
    dictionaries: Mapping[str, TableLike]

    @classmethod
    def from_snapshot(cls, snapshot: Snapshot, measures: tuple[Measure, ...]) -> "DescriberSet":
        tables = {measure.name: schema.DICTIONARY.format(measure.name) for measure in measures}
        return cls(measures, {name: snapshot[t] for name, t in tables.items() if t in snapshot})

    def _function(self, measure: Measure) -> DescribeFunction:
        if measure.name in self.dictionaries:
            return _with_dictionary(measure.name, self.dictionaries[measure.name])
        return make_describe_function(measure)

    def describe(self, pictures: Sequence[ImageLoader]) -> tuple[list[np.ndarray], dict[int, str]]:
        """Each measure's rows, NaN where an image lacks it; and why some images lack them all."""
        functions = [self._function(measure) for measure in self.measures]
        rows = [np.full((len(pictures), m.width), np.nan, np.float32) for m in self.measures]
        sides, skipped = [max_image_side(measure) for measure in self.measures], {}
        for number, picture in enumerate(pictures):
            try:
                data = picture()
                pixels = {side: decode_rgba(data, side) for side in set(sides)}
            except UnusableImageError as error:
                skipped[number] = str(error)
                continue
            reasons = []
            for function, side, out in zip(functions, sides, rows, strict=True):
                try:
                    out[number] = function(pixels[side])
                except UnusableImageError as error:
                    reasons.append(str(error))
            if len(reasons) == len(functions):
                skipped[number] = reasons[0]
        return rows, skipped

    def describe_queries(
        self, files: ImageFiles, pictures: Sequence[ImageLoader], item_rows: np.ndarray, size: int
    ) -> Iterator[dict[str, np.ndarray]]:
        """As `Reader.query_rows`. Each item has one of the `pictures`, or −1."""
        reasons, blocks = np.full(len(files), "", object), split_batches(item_rows, size)
        for block in blocks:
            own = block[block >= 0]
            rows, skipped = self.describe([pictures[number] for number in own])
            reasons[own[list(skipped)]] = list(skipped.values())
            if block is blocks[-1]:
                if (reasons != "").all():
                    raise LcmdError(f"{files.paths[0]}: {reasons[0]}")
                warn_skipped_images(files, reasons)
            found = {m.name: np.full((len(block), m.width), np.nan, "f4") for m in self.measures}
            for out, values in zip(found.values(), rows, strict=True):
                out[block >= 0] = values
            yield found


@dataclass(frozen=True)
class ImageDescriptors:
    """For each measure, an array with a row for each file, and which files have the measure.

    `reasons` says why a file was skipped, and is empty for the others.
    """

    arrays: list[StoreArray]
    has_measure: np.ndarray
    skip_reasons: np.ndarray


def warn_skipped_images(files: ImageFiles, reasons: np.ndarray) -> None:
    skipped = np.flatnonzero(reasons != "")
    for number in skipped[:_SKIPS_SHOWN]:
        log.warning(f"skipped {files.ids[number]}: {reasons[number]}")
    if len(skipped):
        log.warning(f"{files.origin}: skipped {len(skipped):,} of {len(files):,} files")


def _describe_block(
    describers: DescriberSet,
    listed: Sequence[StoreArray],
    out: Sequence[StoreArray],
    strict: bool,
    span: range,
) -> dict[str, list]:
    paths, stamps = (column.read(span) for column in listed)
    rows, skipped = describers.describe(file_image_loaders(paths, stamps))
    for number, reason in skipped.items() if strict else ():
        raise strict_skip_error(paths[number], reason)
    for array, values in zip(out, rows, strict=True):
        array.write(span.start, values)
    return {
        "skipped": [[span[number], reason] for number, reason in skipped.items()],
        "lacking": [(span.start + np.flatnonzero(np.isnan(r[:, 0]))).tolist() for r in rows],
    }


def _each_block(task: Callable[[range], Any], block: int, rows: range) -> list[Any]:
    return list(map(task, split_range(rows, block)))


def describe_image_files(
    context: BuildContext, files: ImageFiles, describers: DescriberSet, strict: bool = False
) -> ImageDescriptors:
    """Describe every file. A rerun skips the finished tasks."""
    block = floor_power_of_two(len(files) / _TASKS, _FEWEST_A_TASK, _MOST_A_TASK)
    context = replace(context, n_rows=len(files), block_size=block)
    # Tasks read their paths from the store, which keeps a million of them out of the graph.
    listed = [context.write_array(name, getattr(files, name)) for name in ("paths", "stamps")]
    arrays = [
        context.create_array(f"described-{number}", measure.width, "float32")
        for number, measure in enumerate(describers.measures)
    ]
    has, reasons = np.ones((len(arrays), len(files)), bool), np.full(len(files), "", object)
    task = partial(_describe_block, describers, listed, arrays, strict)
    # A task that begins within a row group has to decode all before it.
    size = max(min(files.stride, len(files)) // (_TASKS_A_RUN * block), 1) * block
    found = context.map(
        "describe", partial(_each_block, task, block), split_range(len(files), size)
    )
    for result in chain.from_iterable(found):
        for number, reason in result["skipped"]:
            # A task that a lenient run had finished.
            if strict:
                raise strict_skip_error(files.paths[number], reason)
            reasons[number] = reason
        for present, lacking in zip(has, result["lacking"], strict=True):
            present[lacking] = False
    return ImageDescriptors(arrays, has, reasons)
