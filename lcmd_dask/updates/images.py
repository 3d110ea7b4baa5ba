"""Compare image files with what a store knows of them, by their stamps and without reading them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Self

import numpy as np

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.errors import LcmdError
from lcmd_dask.images.catalogue import (
    TRANSIENT_SKIP_REASONS,
    ImageFiles,
    probe_readable,
    strict_skip_error,
)
from lcmd_dask.ingest.collection import Collection, ImageInput
from lcmd_dask.ingest.describing import DescriberSet, describe_image_files, warn_skipped_images
from lcmd_dask.ingest.features import IngestedMeasure, PendingItems
from lcmd_dask.ingest.images import (
    SKIPPED_ID_COLUMN,
    SKIPPED_PATH_COLUMN,
    SKIPPED_REASON_COLUMN,
    SKIPPED_STAMP_COLUMN,
    image_file_columns,
    skipped_files_table,
    write_skipped_files,
)
from lcmd_dask.ingest.vectors import values_digest
from lcmd_dask.measures.measure import Measure
from lcmd_dask.spans import split_batches
from lcmd_dask.store import Snapshot, StoreArray, schema
from lcmd_dask.texts import TextSpool
from lcmd_dask.updates.changes import InputChanges

_COMPARED_AT_ONCE = 1 << 16


def _sorted(files: np.ndarray) -> np.ndarray:
    return files[np.argsort(files[:, SKIPPED_ID_COLUMN])]


def _skipped_in(snapshot: Snapshot) -> np.ndarray:
    return np.stack([snapshot[name].read() for name in schema.SKIPPED_TABLES], axis=1)


def _hashes(paths: Iterable[str], stamps: Iterable[str]) -> np.ndarray:
    """Two for each file: of its name and stamp, or 0 for no file; and of its path.

    A file that has moved with its folder is the same file; one of another name is not.
    """
    files = zip(paths, stamps, strict=True)
    both = ((hash((p.rpartition("/")[2], stamp)) * bool(stamp), hash(p)) for p, stamp in files)
    return np.fromiter(both, np.dtype((np.int64, 2)))


def _stored_hashes(snapshot: Snapshot, rows: np.ndarray) -> np.ndarray:
    """The same for some rows of the store, or −1."""
    found, known = np.zeros((len(rows), 2), np.int64), np.flatnonzero(rows >= 0)
    for some in split_batches(known[np.argsort(rows[known])], _COMPARED_AT_ONCE):
        found[some] = _hashes(
            *(snapshot[n].take(rows[some]) for n in (schema.IMAGE_PATHS, schema.IMAGE_STAMPS))
        )
    return found


def _moved_paths(
    snapshot: Snapshot, paths: TextSpool, rows: np.ndarray, moved: np.ndarray
) -> TextSpool:
    """The store's table of paths, with new ones in the `rows` that have `moved`."""
    places = np.full(snapshot.n_rows, -1, np.int32)
    places[rows[moved]] = np.flatnonzero(moved)
    both = zip(paths[places], snapshot[schema.IMAGE_PATHS].iter_rows(), strict=True)
    return TextSpool(new or old for new, old in both)


def _places(files: ImageFiles, skipped: np.ndarray) -> np.ndarray:
    """Of each skipped file among the `files`, or −1."""
    return files.ids.build_index().find(skipped[:, SKIPPED_ID_COLUMN])


@dataclass(frozen=True)
class _StoredThenNew:
    """One measure's columns of the store's features, and below them its new rows."""

    base: Snapshot
    measure: Measure
    new: StoreArray | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.n_rows + len(self.new or ()), self.measure.width

    def take(self, rows: np.ndarray) -> np.ndarray:
        values, old = np.empty((len(rows), self.measure.width), np.float32), rows < self.base.n_rows
        values[old] = self.base.fused_metric.measure_features(
            self.measure, self.base[schema.FEATURES].take(rows[old])
        )
        if self.new:
            values[~old] = self.new.take(rows[~old] - self.base.n_rows)
        return values


@dataclass(frozen=True)
class ImageChanges(InputChanges):
    """Each offered item has an entry in `files`, which it `has` or not, and in `reasons` to skip.

    An item's image is `unread` if it has to be described, and `lost` if the store has an earlier
    one; `kept` is the row that has it as it is, or −1. `others` are the skipped files that were
    not offered and stay listed. `paths` is the store's table of them, if any file has moved.
    """

    image_input: ImageInput | None
    files: ImageFiles
    has_image: np.ndarray
    skip_reasons: np.ndarray
    needs_describing: np.ndarray
    kept_rows: np.ndarray
    loses_stored_image: np.ndarray
    other_skipped_files: np.ndarray
    updated_paths: TextSpool | None
    folder: str

    @property
    def usable_mask(self) -> np.ndarray:
        return self.has_image & (self.skip_reasons == "")

    @property
    def skipped_table(self) -> np.ndarray:
        return _sorted(
            np.vstack(
                [self.other_skipped_files, skipped_files_table(self.files, self.skip_reasons)]
            )
        )

    def _since_build(self, base: Snapshot) -> int:
        return base.record["images_since_build"] + int(
            (self.needs_describing & self.usable_mask).sum()
        )

    @property
    def identity(self) -> Any:
        columns = self.files.ids, self.files.paths, self.files.stamps
        return [*(column.digest for column in columns), values_digest(self.skip_reasons)]

    def ingest(
        self, context: BuildContext, items: PendingItems, wanted: np.ndarray
    ) -> tuple[Self, PendingItems]:
        """An item whose vectors have changed, but not its image, keeps the stored description."""
        assert self.image_input
        given, base = self.image_input, items.snapshot
        rows, reasons = self.kept_rows.copy(), self.skip_reasons.copy()
        arrays: Sequence[StoreArray | None] = [None] * len(given.measures)
        if len(unread := np.flatnonzero(self.needs_describing)):
            new = given.source[given.item_rows[unread]]
            found = describe_image_files(
                context, new, DescriberSet.from_snapshot(base, given.measures), given.strict
            )
            warn_skipped_images(new, found.skip_reasons)
            arrays, reasons[unread] = found.arrays, found.skip_reasons
            rows[unread] = np.where(
                found.skip_reasons == "", base.n_rows + np.arange(len(unread)), -1
            )
        prepared = [
            IngestedMeasure(measure, _StoredThenNew(base, measure, array), rows)
            for measure, array in zip(given.measures, arrays, strict=True)
        ]
        changes = replace(self, skip_reasons=reasons)
        places = np.where(changes.usable_mask, np.arange(len(rows)), -1)
        return changes, items.with_inputs(*prepared, **image_file_columns(self.files, places))

    def should_reread(self, base: Snapshot, items: int) -> bool:
        """Only to learn the dictionaries again, once most images are later than they are."""
        learnt = any(schema.DICTIONARY.format(measure.name) in base for measure in base.measures)
        return learnt and 2 * self._since_build(base) > items

    def has_metadata_changes(self, snapshot: Snapshot) -> bool:
        same = np.array_equal(self.skipped_table, _sorted(_skipped_in(snapshot)))
        return self.updated_paths is not None or not same

    def with_build_skips(self, built: Snapshot) -> Self:
        skipped, reasons = _skipped_in(built), np.full(len(self.files), "", object)
        places = _places(self.files, skipped)
        reasons[places[places >= 0]] = skipped[places >= 0, SKIPPED_REASON_COLUMN]
        return replace(self, skip_reasons=reasons)

    def check_mass_removal(self, snapshot: Snapshot) -> None:
        """Items that keep their vectors are not removed when a disk of images is unmounted."""
        if lost := int((self.loses_stored_image & ~self.usable_mask).sum()):
            had = sum(
                map(bool, compress(snapshot[schema.IMAGE_STAMPS].iter_rows(), snapshot.live_mask()))
            )
            if 2 * lost > had:
                raise LcmdError(
                    f"{snapshot.folder.url}: the update would remove {lost:,} of its {had:,} "
                    "images: if that is meant, use --force"
                )

    def write_metadata(self, context: BuildContext, base: Snapshot) -> Snapshot:
        """With these skipped files, and with the present paths of its rows."""
        snapshot, since = (
            write_skipped_files(context, base, self.skipped_table),
            self._since_build(base),
        )
        moved = context.write_tables(
            "moved", {} if self.updated_paths is None else {schema.IMAGE_PATHS: self.updated_paths}
        )
        return snapshot.with_changes(moved, image_folder=self.folder, images_since_build=since)


def compare_images(
    snapshot: Snapshot,
    collection: Collection | None,
    old_rows: np.ndarray,
    whole: bool,
    remove: np.ndarray,
) -> ImageChanges:
    files, folder = ImageFiles.from_rows("", ()), snapshot.record["image_folder"]
    inputs = collection.inputs if collection else ()
    if images := next((each for each in inputs if isinstance(each, ImageInput)), None):
        files, folder = images.source[images.item_rows], images.source.folder if whole else folder

    now, before = _hashes(files.paths, files.stamps), _stored_hashes(snapshot, old_rows)
    has, had, same = now[:, 0] != 0, before[:, 0] != 0, now == before
    kept = had & same[:, 0]
    moved = kept & ~same[:, 1]
    paths = _moved_paths(snapshot, files.paths, old_rows, moved) if moved.any() else None

    skipped, reasons = _skipped_in(snapshot), np.full(len(files), "", object)
    offered = _places(files, skipped)
    again, items = skipped[offered >= 0], offered[offered >= 0]
    broken = (
        now[items, 0]
        == _hashes(again[:, SKIPPED_PATH_COLUMN], again[:, SKIPPED_STAMP_COLUMN])[:, 0]
    )
    passing = (
        broken
        & np.isin(again[:, SKIPPED_REASON_COLUMN], TRANSIENT_SKIP_REASONS)
        & (again[:, SKIPPED_STAMP_COLUMN] != again[:, SKIPPED_REASON_COLUMN])
    )
    broken[passing] = ~probe_readable(again[passing, SKIPPED_PATH_COLUMN])
    reasons[items[broken]] = again[broken, SKIPPED_REASON_COLUMN]
    for item in items[broken][:1] if images and images.strict else ():
        raise strict_skip_error(files.paths[item], reasons[item])
    unwanted = set(remove)
    stays = np.array(
        [not whole and item not in unwanted for item in skipped[:, SKIPPED_ID_COLUMN]], bool
    )
    unread, lost = has & ~kept & (reasons == ""), had & ~kept
    others, rows = skipped[stays & (offered < 0)], np.where(kept, old_rows, -1)
    found = images, files, has, reasons, unread, rows, lost, others, paths, folder
    return ImageChanges(unread | lost, *found)
