"""Decode and describe images on the workers, one at a time, into the store."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import chain
from typing import Any

import numpy as np

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.errors import LcmdError
from lcmd_dask.images.catalogue import ImageFiles, strict_skip_error
from lcmd_dask.images.decoder import decode_rgba
from lcmd_dask.images.pictures import ImageLoader, file_image_loaders
from lcmd_dask.measures.describer import UnusableImageError
from lcmd_dask.measures.images import (
    DescribeFunction,
    make_describe_function,
    make_dictionary_describe_function,
    max_image_side,
)
from lcmd_dask.measures.measure import Measure
from lcmd_dask.spans import floor_power_of_two, split_batches, split_range
from lcmd_dask.store import Snapshot, StoreArray, TableLike, schema

log = logging.getLogger(__name__)

_FEWEST_A_TASK, _MOST_A_TASK = 16, 256
_TASKS = 256
_TASKS_A_RUN = 16
_SKIPS_SHOWN = 5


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
