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
from lcmd_dask.images.pictures import file_pictures
from lcmd_dask.ingest.collection import ImageInput
from lcmd_dask.ingest.describing import Describers, describe_files, warn_of_skipped
from lcmd_dask.ingest.dictionaries import learn_dictionaries
from lcmd_dask.ingest.features import Ingested, Prepared
from lcmd_dask.ingest.vectors import values_digest
from lcmd_dask.store import Snapshot, schema
from lcmd_dask.texts import Texts

log = logging.getLogger(__name__)

# The columns of a table of files.
ID, PATH, STAMP, REASON = range(4)
_SKIPPED_IN_RECORD = 100


def with_skipped(context: BuildContext, snapshot: Snapshot, files: np.ndarray) -> Snapshot:
    tables = {name: context.filled(name, files[:, n]) for n, name in enumerate(schema.SKIPPED)}
    first = files[:_SKIPPED_IN_RECORD, [ID, REASON]].tolist()
    return snapshot.replacing(tables, skipped={"count": len(files), "first": first})


def skipped_files(files: ImageFiles, reasons: np.ndarray) -> np.ndarray:
    """A table of those that have a reason."""
    places = np.flatnonzero(reasons != "")
    columns = (column.take(places) for column in (files.ids, files.paths, files.stamps))
    return np.stack([*columns, reasons[places]], axis=1)


def file_columns(files: ImageFiles, places: np.ndarray) -> dict[str, Texts]:
    """What the store keeps of each item's file, which has one of the `places`, or −1."""
    return {schema.PATHS: files.paths[places], schema.STAMPS: files.stamps[places]}


@dataclass(frozen=True)
class ImageReader:
    """The `Reader` of images. They are checked as they are described."""

    given: ImageInput

    def checked(self, runner: Runner, block: int) -> "ImageReader":
        return self

    @property
    def identity(self) -> Any:
        given, files = self.given, self.given.source
        digests = files.paths.digest, files.stamps.digest, values_digest(given.item_rows)
        return [*map(asdict, given.measures), *digests]

    def ingest(self, context: BuildContext, items: Ingested) -> Ingested:
        """Learn the dictionaries and describe the files. A measure that none has is left out."""
        given, files = self.given, self.given.source
        learnt = learn_dictionaries(context, files, given.measures)
        dictionaries = {name: words for name, words in learnt.items() if words is not None}
        measures = tuple(m for m in given.measures if learnt.get(m.name, m) is not None)
        if not measures:
            raise LcmdError(
                f"{files.origin}: no image that was tried can be read and has any detail"
            )
        described = describe_files(context, files, Describers(measures, dictionaries), given.strict)
        if (described.reasons != "").all():
            raise LcmdError(
                f"{files.origin}: none of its {len(files):,} images can be used "
                f"({files.ids[0]}: {described.reasons[0]})"
            )
        warn_of_skipped(files, described.reasons)
        prepared = [
            Prepared(measure, array, np.where(has[given.item_rows], given.item_rows, -1))
            for measure, array, has in zip(measures, described.arrays, described.has, strict=True)
            if has.any()
        ]
        kept = [each.measure.name for each in prepared]
        for name in (measure.name for measure in given.measures if measure.name not in kept):
            log.warning(f"{files.origin}: {name} finds nothing in these images, so it is left out")
        usable = (given.item_rows >= 0) & (described.reasons[given.item_rows] == "")
        tables = {schema.DICTIONARY.format(name): words for name, words in dictionaries.items()}
        snapshot = items.snapshot.replacing(tables, image_folder=files.folder, images_since_build=0)
        snapshot = with_skipped(context, snapshot, skipped_files(files, described.reasons))
        columns = file_columns(files, np.where(usable, given.item_rows, -1))
        return replace(items, snapshot=snapshot).adding(*prepared, **columns)

    def query_rows(self, snapshot: Snapshot, size: int) -> Iterator[dict[str, np.ndarray]]:
        files, item_rows = self.given.source, self.given.item_rows
        pictures = file_pictures(files.paths, files.stamps)
        describers = Describers.of(snapshot, self.given.measures)
        return describers.of_queries(files, pictures, item_rows, size)
