"""Compare image files with what a store knows of them, by their stamps and without reading them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.errors import LcmdError
from lcmd_dask.ingest.describing import Describers, describe_files, warn_of_skipped
from lcmd_dask.ingest.features import Ingested, Prepared
from lcmd_dask.ingest.images import ID, PATH, REASON, STAMP, file_columns, with_skipped
from lcmd_dask.ingest.vectors import values_digest
from lcmd_dask.inputs.collection import Collection, ImageInput
from lcmd_dask.inputs.images import PASSING_REASONS, can_be_read, refuse_skipped
from lcmd_dask.measures.measure import Measure
from lcmd_dask.store import Array, Snapshot, schema
from lcmd_dask.updates.changes import InputChanges


def _sorted(files: np.ndarray) -> np.ndarray:
    return files[np.argsort(files[:, ID])]


def _skipped_in(snapshot: Snapshot) -> np.ndarray:
    return np.stack([snapshot[name].read() for name in schema.SKIPPED], axis=1)


def _same_files(files: np.ndarray, paths: np.ndarray, stamps: np.ndarray) -> np.ndarray:
    """A file that has moved with its folder is the same file; one of another name is not."""
    same = (files[:, STAMP] == stamps) & (stamps != "")
    for number in np.flatnonzero(same & (files[:, PATH] != paths)):
        same[number] = files[number, PATH].split("/")[-1] == paths[number].split("/")[-1]
    return same


@dataclass(frozen=True)
class _StoredThenNew:
    """One measure's columns of the store's features, and below them its new rows."""

    base: Snapshot
    measure: Measure
    new: Array | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.rows + len(self.new or ()), self.measure.width

    def take(self, rows: np.ndarray) -> np.ndarray:
        values, old = np.empty((len(rows), self.measure.width), np.float32), rows < self.base.rows
        values[old] = self.base.fused.part(self.measure, self.base[schema.FEATURES].take(rows[old]))
        if self.new:
            values[~old] = self.new.take(rows[~old] - self.base.rows)
        return values


@dataclass(frozen=True)
class ImageChanges(InputChanges):
    """`files` has the id, path, stamp and reason for skipping of each offered item's file.

    An item's image is `unread` if it has to be described, and `lost` if the store has an earlier
    one; `kept` is the row that has it as it is, or −1. `others` are the skipped files that were
    not offered and stay listed. `paths` is the store's table of them, if any file has moved.
    """

    given: ImageInput | None
    files: np.ndarray
    unread: np.ndarray
    kept: np.ndarray
    lost: np.ndarray
    others: np.ndarray
    paths: np.ndarray | None
    folder: str

    @property
    def usable(self) -> np.ndarray:
        return (self.files[:, PATH] != "") & (self.files[:, REASON] == "")

    @property
    def skipped(self) -> np.ndarray:
        return _sorted(np.vstack([self.others, self.files[self.files[:, REASON] != ""]]))

    def _since_build(self, base: Snapshot) -> int:
        return base.record["images_since_build"] + int((self.unread & self.usable).sum())

    @property
    def identity(self) -> Any:
        return values_digest(self.files)

    def ingest(
        self, context: BuildContext, items: Ingested, wanted: np.ndarray
    ) -> tuple[Self, Ingested]:
        """An item whose vectors have changed, but not its image, keeps the stored description."""
        assert self.given
        given, base, rows, files = self.given, items.snapshot, self.kept.copy(), self.files.copy()
        arrays: Sequence[Array | None] = [None] * len(given.measures)
        if len(unread := np.flatnonzero(self.unread)):
            new = given.source[given.item_rows[unread]]
            found = describe_files(context, new, Describers.of(base, given.measures), given.strict)
            warn_of_skipped(new, found.reasons)
            arrays, files[unread, REASON] = found.arrays, found.reasons
            rows[unread] = np.where(found.reasons == "", base.rows + np.arange(len(unread)), -1)
        prepared = [
            Prepared(measure, _StoredThenNew(base, measure, array), rows)
            for measure, array in zip(given.measures, arrays, strict=True)
        ]
        changes = replace(self, files=files)
        return changes, items.adding(*prepared, **file_columns(files, changes.usable))

    def is_worth_reading(self, base: Snapshot, items: int) -> bool:
        """Only to learn the dictionaries again, once most images are later than they are."""
        learnt = any(schema.DICTIONARY.format(measure.name) in base for measure in base.measures)
        return learnt and 2 * self._since_build(base) > items

    def outdates(self, snapshot: Snapshot) -> bool:
        same = np.array_equal(self.skipped, _sorted(_skipped_in(snapshot)))
        return self.paths is not None or not same

    def as_in(self, built: Snapshot) -> Self:
        reasons, files = dict(_skipped_in(built)[:, [ID, REASON]]), self.files.copy()
        files[:, REASON] = [reasons.get(item, "") for item in files[:, ID]]
        return replace(self, files=files)

    def check_loss(self, snapshot: Snapshot) -> None:
        """Items that keep their vectors are not removed when a disk of images is unmounted."""
        if lost := int((self.lost & ~self.usable).sum()):
            had = int((snapshot[schema.STAMPS].read()[snapshot.live()] != "").sum())
            if 2 * lost > had:
                raise LcmdError(
                    f"{snapshot.folder.url}: the update would remove {lost:,} of its {had:,} "
                    "images: if that is meant, use --force"
                )

    def written(self, context: BuildContext, base: Snapshot) -> Snapshot:
        """With these skipped files, and with the present paths of its rows."""
        snapshot, since = with_skipped(context, base, self.skipped), self._since_build(base)
        moved = context.columns("moved", {} if self.paths is None else {schema.PATHS: self.paths})
        return snapshot.replacing(moved, image_folder=self.folder, images_since_build=since)


def compare_images(
    snapshot: Snapshot,
    collection: Collection | None,
    old_rows: np.ndarray,
    whole: bool,
    remove: np.ndarray,
) -> ImageChanges:
    files, folder = np.full((len(old_rows), 4), "", object), snapshot.record["image_folder"]
    inputs = collection.inputs if collection else ()
    if images := next((each for each in inputs if isinstance(each, ImageInput)), None):
        has = images.item_rows >= 0
        given = images.source[images.item_rows[has]]
        files[has, :REASON] = np.stack([given.ids, given.paths, given.stamps], axis=1)
        folder = given.folder if whole else folder

    paths, is_old = snapshot[schema.PATHS].read(), old_rows >= 0
    stamps = np.where(is_old, snapshot[schema.STAMPS].read()[old_rows], "")
    kept = _same_files(files, paths[old_rows], stamps)
    moved = kept & (files[:, PATH] != paths[old_rows])
    paths[old_rows[moved]] = files[moved, PATH]

    skipped = _skipped_in(snapshot)
    places = dict(zip(files[:, ID], range(len(files)), strict=True))
    offered = np.array([places.get(item, -1) for item in skipped[:, ID]], np.int64)
    again, items = skipped[offered >= 0], offered[offered >= 0]
    broken = _same_files(files[items], again[:, PATH], again[:, STAMP])
    passing = (
        broken & np.isin(again[:, REASON], PASSING_REASONS) & (again[:, STAMP] != again[:, REASON])
    )
    broken[passing] = ~can_be_read(again[passing, PATH])
    files[items[broken], REASON] = again[broken, REASON]
    if images and images.strict and broken.any():
        raise refuse_skipped(*files[items[broken][0], [PATH, REASON]])
    unwanted = set(remove)
    stays = np.array([not whole and item not in unwanted for item in skipped[:, ID]], bool)
    unread = (files[:, PATH] != "") & ~kept & (files[:, REASON] == "")
    lost, others = (stamps != "") & ~kept, skipped[stays & (offered < 0)]
    rows, new_paths = np.where(kept, old_rows, -1), paths if moved.any() else None
    return ImageChanges(unread | lost, images, files, unread, rows, lost, others, new_paths, folder)
