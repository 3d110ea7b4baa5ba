"""Compare image files with what a store knows of them, by their stamps and without reading them."""

from dataclasses import dataclass, replace

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.inputs.collection import Collection
from lcmd_dask.inputs.images import PASSING_REASONS, can_be_read, refuse_skipped
from lcmd_dask.store.contents import Contents
from lcmd_dask.store.draft import Draft
from lcmd_dask.store.images import PATHS, SKIPPED, STAMPS, write_skipped, write_texts

# The columns of a table of files.
ID, PATH, STAMP, REASON = range(4)


def _sorted(files: np.ndarray) -> np.ndarray:
    return files[np.argsort(files[:, ID])]


def _skipped_in(contents: Contents) -> np.ndarray:
    return np.stack([contents[name].read() for name in SKIPPED], axis=1)


def _same_files(files: np.ndarray, paths: np.ndarray, stamps: np.ndarray) -> np.ndarray:
    """A file that has moved with its folder is the same file; one of another name is not."""
    same = (files[:, STAMP] == stamps) & (stamps != "")
    for number in np.flatnonzero(same & (files[:, PATH] != paths)):
        same[number] = files[number, PATH].split("/")[-1] == paths[number].split("/")[-1]
    return same


@dataclass(frozen=True)
class ImageChanges:
    """`files` has the id, path, stamp and reason for skipping of each offered item's file.

    An item's image is `unread` if it has to be described, `kept` if the store has it as it is,
    and `lost` if the store has an earlier one. `others` are the skipped files that were not
    offered and stay listed. `paths` is the store's table of them, if any file has moved.
    """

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

    def outdate(self, contents: Contents) -> bool:
        """Whether the store's lists of files need writing, even if no item changes."""
        same = np.array_equal(self.skipped, _sorted(_skipped_in(contents)))
        return self.paths is not None or not same

    def as_in(self, built: Contents) -> "ImageChanges":
        """With the reasons for which a build has skipped the files."""
        reasons, files = dict(_skipped_in(built)[:, [ID, REASON]]), self.files.copy()
        files[:, REASON] = [reasons.get(item, "") for item in files[:, ID]]
        return replace(self, files=files)

    def check_loss(self, contents: Contents) -> None:
        """Items that keep their vectors are not removed when a disk of images is unmounted."""
        if lost := int((self.lost & ~self.usable).sum()):
            had = int((contents[STAMPS].read()[contents.live()] != "").sum())
            if 2 * lost > had:
                raise LcmdError(
                    f"{contents.folder.url}: the update would remove {lost:,} of its {had:,} "
                    "images: if that is meant, use --force"
                )

    def written(self, draft: Draft, contents: Contents) -> Contents:
        """The contents with these skipped files, and with the present paths of its rows."""
        record, tables = write_skipped(draft, *self.skipped.T)
        if self.paths is not None:
            tables[PATHS] = write_texts(draft, {"moved_paths": self.paths})["moved_paths"]
        return contents.replacing(tables, **record, image_folder=self.folder)


def compare_images(
    contents: Contents,
    collection: Collection | None,
    old_rows: np.ndarray,
    whole: bool,
    remove: np.ndarray,
) -> ImageChanges:
    files, folder = np.full((len(old_rows), 4), "", object), contents.record["image_folder"]
    if images := collection and collection.images:
        has = images.item_rows >= 0
        given = images.files[images.item_rows[has]]
        files[has, :REASON] = np.stack([given.ids, given.paths, given.stamps], axis=1)
        folder = given.folder if whole else folder

    paths, is_old = contents[PATHS].read(), old_rows >= 0
    stamps = np.where(is_old, contents[STAMPS].read()[old_rows], "")
    kept = _same_files(files, paths[old_rows], stamps)
    moved = kept & (files[:, PATH] != paths[old_rows])
    paths[old_rows[moved]] = files[moved, PATH]

    skipped = _skipped_in(contents)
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
    return ImageChanges(
        files,
        unread=(files[:, PATH] != "") & ~kept & (files[:, REASON] == ""),
        kept=kept,
        lost=(stamps != "") & ~kept,
        others=skipped[stays & (offered < 0)],
        paths=paths if moved.any() else None,
        folder=folder,
    )
