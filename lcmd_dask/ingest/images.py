"""Images as an input: from files to a row for each measure, and what the store keeps of them."""

import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.compute.runner import Runner
from lcmd_dask.errors import LcmdError
from lcmd_dask.images.catalogue import ImageFiles
from lcmd_dask.images.pictures import file_image_loaders
from lcmd_dask.ingest.collection import ImageInput
from lcmd_dask.ingest.describing import DescriberSet, describe_image_files, warn_skipped_images
from lcmd_dask.ingest.dictionaries import learn_dictionaries
from lcmd_dask.ingest.features import IngestedMeasure, PendingItems
from lcmd_dask.ingest.vectors import values_digest
from lcmd_dask.store import Snapshot, schema
from lcmd_dask.texts import TextSpool

log = logging.getLogger(__name__)

# The columns of a table of files.
SKIPPED_ID_COLUMN, SKIPPED_PATH_COLUMN, SKIPPED_STAMP_COLUMN, SKIPPED_REASON_COLUMN = range(4)
_SKIPPED_IN_RECORD = 100


def write_skipped_files(context: BuildContext, snapshot: Snapshot, files: np.ndarray) -> Snapshot:
    tables = {
        name: context.write_array(name, files[:, n]) for n, name in enumerate(schema.SKIPPED_TABLES)
    }
    first = files[:_SKIPPED_IN_RECORD, [SKIPPED_ID_COLUMN, SKIPPED_REASON_COLUMN]].tolist()
    return snapshot.with_changes(tables, skipped={"count": len(files), "first": first})


def skipped_files_table(files: ImageFiles, reasons: np.ndarray) -> np.ndarray:
    """A table of those that have a reason."""
    places = np.flatnonzero(reasons != "")
    columns = (column.take(places) for column in (files.ids, files.paths, files.stamps))
    return np.stack([*columns, reasons[places]], axis=1)


def image_file_columns(files: ImageFiles, places: np.ndarray) -> dict[str, TextSpool]:
    """What the store keeps of each item's file, which has one of the `places`, or −1."""
    return {schema.IMAGE_PATHS: files.paths[places], schema.IMAGE_STAMPS: files.stamps[places]}


@dataclass(frozen=True)
class ImageReader:
    """The `Reader` of images. They are checked as they are described."""

    image_input: ImageInput

    def validate(self, runner: Runner, block: int) -> "ImageReader":
        return self

    @property
    def identity(self) -> Any:
        given, files = self.image_input, self.image_input.source
        digests = files.paths.digest, files.stamps.digest, values_digest(given.item_rows)
        return [*map(asdict, given.measures), *digests]

    def ingest(self, context: BuildContext, items: PendingItems) -> PendingItems:
        """Learn the dictionaries and describe the files. A measure that none has is left out."""
        given, files = self.image_input, self.image_input.source
        learnt = learn_dictionaries(context, files, given.measures)
        dictionaries = {name: words for name, words in learnt.items() if words is not None}
        measures = tuple(m for m in given.measures if learnt.get(m.name, m) is not None)
        if not measures:
            raise LcmdError(
                f"{files.origin}: no image that was tried can be read and has any detail"
            )
        described = describe_image_files(
            context, files, DescriberSet(measures, dictionaries), given.strict
        )
        if (described.skip_reasons != "").all():
            raise LcmdError(
                f"{files.origin}: none of its {len(files):,} images can be used "
                f"({files.ids[0]}: {described.skip_reasons[0]})"
            )
        warn_skipped_images(files, described.skip_reasons)
        prepared = [
            IngestedMeasure(measure, array, np.where(has[given.item_rows], given.item_rows, -1))
            for measure, array, has in zip(
                measures, described.arrays, described.has_measure, strict=True
            )
            if has.any()
        ]
        kept = [each.measure.name for each in prepared]
        for name in (measure.name for measure in given.measures if measure.name not in kept):
            log.warning(f"{files.origin}: {name} finds nothing in these images, so it is left out")
        usable = (given.item_rows >= 0) & (described.skip_reasons[given.item_rows] == "")
        tables = {schema.DICTIONARY.format(name): words for name, words in dictionaries.items()}
        snapshot = items.snapshot.with_changes(
            tables, image_folder=files.folder, images_since_build=0
        )
        snapshot = write_skipped_files(
            context, snapshot, skipped_files_table(files, described.skip_reasons)
        )
        columns = image_file_columns(files, np.where(usable, given.item_rows, -1))
        return replace(items, snapshot=snapshot).with_inputs(*prepared, **columns)

    def iter_query_blocks(self, snapshot: Snapshot, size: int) -> Iterator[dict[str, np.ndarray]]:
        files, item_rows = self.image_input.source, self.image_input.item_rows
        pictures = file_image_loaders(files.paths, files.stamps)
        describers = DescriberSet.from_snapshot(snapshot, self.image_input.measures)
        return describers.describe_queries(files, pictures, item_rows, size)
