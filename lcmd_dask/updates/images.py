"""Compare image files with what a store knows of them, by their stamps and without reading them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Self

import numpy as np

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.errors import LcmdError
from lcmd_dask.images.catalogue import PASSING_REASONS, ImageFiles, can_be_read, refuse_skipped
from lcmd_dask.ingest.collection import Collection, ImageInput
from lcmd_dask.ingest.describing import Describers, describe_files, warn_of_skipped
from lcmd_dask.ingest.features import Ingested, Prepared
from lcmd_dask.ingest.images import (
    ID,
    PATH,
    REASON,
    STAMP,
    file_columns,
    skipped_files,
    with_skipped,
)
from lcmd_dask.ingest.vectors import values_digest
from lcmd_dask.measures.measure import Measure
from lcmd_dask.spans import parts
from lcmd_dask.store import Array, Snapshot, schema
from lcmd_dask.texts import Texts
from lcmd_dask.updates.changes import InputChanges

_COMPARED_AT_ONCE = 1 << 16


def _sorted(files: np.ndarray) -> np.ndarray:
    return files[np.argsort(files[:, ID])]


def _skipped_in(snapshot: Snapshot) -> np.ndarray:
    return np.stack([snapshot[name].read() for name in schema.SKIPPED], axis=1)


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
    for some in parts(known[np.argsort(rows[known])], _COMPARED_AT_ONCE):
        found[some] = _hashes(
            *(snapshot[n].take(rows[some]) for n in (schema.PATHS, schema.STAMPS))
        )
    return found


def _moved_paths(snapshot: Snapshot, paths: Texts, rows: np.ndarray, moved: np.ndarray) -> Texts:
    """The store's table of paths, with new ones in the `rows` that have `moved`."""
    places = np.full(snapshot.rows, -1, np.int32)
    places[rows[moved]] = np.flatnonzero(moved)
    both = zip(paths[places], snapshot[schema.PATHS].values(), strict=True)
    return Texts(new or old for new, old in both)


def _places(files: ImageFiles, skipped: np.ndarray) -> np.ndarray:
    """Of each skipped file among the `files`, or −1."""
    return files.ids.index().find(skipped[:, ID])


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
    """Each offered item has an entry in `files`, which it `has` or not, and in `reasons` to skip.

    An item's image is `unread` if it has to be described, and `lost` if the store has an earlier
    one; `kept` is the row that has it as it is, or −1. `others` are the skipped files that were
    not offered and stay listed. `paths` is the store's table of them, if any file has moved.
    """

    given: ImageInput | None
    files: ImageFiles
    has: np.ndarray
    reasons: np.ndarray
    unread: np.ndarray
    kept: np.ndarray
    lost: np.ndarray
    others: np.ndarray
    paths: Texts | None
    folder: str

    @property
    def usable(self) -> np.ndarray:
        return self.has & (self.reasons == "")

    @property
    def skipped(self) -> np.ndarray:
        return _sorted(np.vstack([self.others, skipped_files(self.files, self.reasons)]))

    def _since_build(self, base: Snapshot) -> int:
        return base.record["images_since_build"] + int((self.unread & self.usable).sum())

    @property
    def identity(self) -> Any:
        columns = self.files.ids, self.files.paths, self.files.stamps
        return [*(column.digest for column in columns), values_digest(self.reasons)]

    def ingest(
        self, context: BuildContext, items: Ingested, wanted: np.ndarray
    ) -> tuple[Self, Ingested]:
        """An item whose vectors have changed, but not its image, keeps the stored description."""
        assert self.given
        given, base = self.given, items.snapshot
        rows, reasons = self.kept.copy(), self.reasons.copy()
        arrays: Sequence[Array | None] = [None] * len(given.measures)
        if len(unread := np.flatnonzero(self.unread)):
            new = given.source[given.item_rows[unread]]
            found = describe_files(context, new, Describers.of(base, given.measures), given.strict)
            warn_of_skipped(new, found.reasons)
            arrays, reasons[unread] = found.arrays, found.reasons
            rows[unread] = np.where(found.reasons == "", base.rows + np.arange(len(unread)), -1)
        prepared = [
            Prepared(measure, _StoredThenNew(base, measure, array), rows)
            for measure, array in zip(given.measures, arrays, strict=True)
        ]
        changes = replace(self, reasons=reasons)
        places = np.where(changes.usable, np.arange(len(rows)), -1)
        return changes, items.adding(*prepared, **file_columns(self.files, places))

    def is_worth_reading(self, base: Snapshot, items: int) -> bool:
        """Only to learn the dictionaries again, once most images are later than they are."""
        learnt = any(schema.DICTIONARY.format(measure.name) in base for measure in base.measures)
        return learnt and 2 * self._since_build(base) > items

    def outdates(self, snapshot: Snapshot) -> bool:
        same = np.array_equal(self.skipped, _sorted(_skipped_in(snapshot)))
        return self.paths is not None or not same

    def as_in(self, built: Snapshot) -> Self:
        skipped, reasons = _skipped_in(built), np.full(len(self.files), "", object)
        places = _places(self.files, skipped)
        reasons[places[places >= 0]] = skipped[places >= 0, REASON]
        return replace(self, reasons=reasons)

    def check_loss(self, snapshot: Snapshot) -> None:
        """Items that keep their vectors are not removed when a disk of images is unmounted."""
        if lost := int((self.lost & ~self.usable).sum()):
            had = sum(map(bool, compress(snapshot[schema.STAMPS].values(), snapshot.live())))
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
    files, folder = ImageFiles.of("", ()), snapshot.record["image_folder"]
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
    broken = now[items, 0] == _hashes(again[:, PATH], again[:, STAMP])[:, 0]
    passing = (
        broken & np.isin(again[:, REASON], PASSING_REASONS) & (again[:, STAMP] != again[:, REASON])
    )
    broken[passing] = ~can_be_read(again[passing, PATH])
    reasons[items[broken]] = again[broken, REASON]
    for item in items[broken][:1] if images and images.strict else ():
        raise refuse_skipped(files.paths[item], reasons[item])
    unwanted = set(remove)
    stays = np.array([not whole and item not in unwanted for item in skipped[:, ID]], bool)
    unread, lost = has & ~kept & (reasons == ""), had & ~kept
    others, rows = skipped[stays & (offered < 0)], np.where(kept, old_rows, -1)
    found = images, files, has, reasons, unread, rows, lost, others, paths, folder
    return ImageChanges(unread | lost, *found)
