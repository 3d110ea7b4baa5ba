"""Image files in a folder or a manifest, with stamps that show when they change."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from lcmd_dask import s3
from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import (
    FileInfo,
    Folder,
    Location,
    MissingError,
    RefusedError,
    absolute,
    names_in,
)
from lcmd_dask.ids import IdList
from lcmd_dask.inputs import packed_images as packed
from lcmd_dask.inputs.files import picked, suffix
from lcmd_dask.inputs.headings import plain
from lcmd_dask.inputs.held import MOST_BYTES
from lcmd_dask.inputs.parquet import PARQUET_SUFFIXES
from lcmd_dask.inputs.reading import Wanted, quoted
from lcmd_dask.inputs.shard_files import files_under, shard_files
from lcmd_dask.inputs.sources import is_location, is_zarr
from lcmd_dask.inputs.tables import PATH_HEADINGS, is_manifest, looking_at, text_columns
from lcmd_dask.measures.describer import UnusableImage
from lcmd_dask.spans import parts
from lcmd_dask.texts import Texts, sorted_rows
from lcmd_dask.threads import at_once

_RAW = "dng cr2 cr3 crw nef nrw arw sr2 srf orf rw2 raf srw pef x3f 3fr iiq rwl erf kdc mrw raw"
# These are not decoded, but their owner should hear that they were left out.
_UNREAD = {
    **{f".{kind}": "camera raw files are not read: export it as JPEG" for kind in _RAW.split()},
    **dict.fromkeys(
        (".jxl", ".jp2", ".j2k", ".jxr", ".psd", ".exr", ".tga", ".dcm"),
        "its format is not read: convert it to JPEG or PNG",
    ),
}
SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".gif", ".bmp", ".tif", ".tiff", ".webp"}
    | {".pbm", ".pgm", ".ppm", ".pnm", ".avif", ".mpo", ".apng", ".dib", ".heic", ".heif", ".hif"}
    | _UNREAD.keys()
)
# Systems keep deleted files and previews in these.
_BINS = re.compile(
    r"#recycle|#snapshot|@eadir|@recycle|@recently-snapshot|\.?@__thumb|\$recycle\.bin|recycler"
    r"|__macosx|system volume information|.*\.lrdata|\.trash.*|\.thumbnails",
    re.I,
)
_ID_HEADINGS = ("id", "item", "imageid", "itemid", "name")
_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".pq")
_ARCHIVES_AT_ONCE = 32

# What stands in for the stamp of a file that cannot be read, and is the reason for skipping it.
_MISSING = "no such file"
_FORBIDDEN = "permission denied"
_BINNED = "in a bin"
_MISNAMED = "the name is not UTF-8"
_ODD_KEY = "the key has an empty part (//), a . or .. part, or a control character"
_UNREADABLE = (_MISSING, _FORBIDDEN, _MISNAMED, _ODD_KEY)
_ARCHIVED = "the object is archived"
# Reasons that a file's stamp does not show, and that can end while it stays the same.
PASSING_REASONS = (_MISSING, _FORBIDDEN, _ARCHIVED)


@dataclass(frozen=True)
class ImageFiles:
    """Each file's id, its absolute path or URL, and its stamp.

    A stamp is the size, a colon, and the modification time in nanoseconds or the ETag.
    `folder` is the one that the ids are paths in, if there is one, and `table` has a row
    for each. `account` says where the ids come from. Reading is quickest in runs of `stride`.
    """

    origin: str
    ids: IdList
    paths: Texts
    stamps: Texts
    folder: str = ""
    account: str = "ids are their paths"
    table: str = ""
    stride: int = 1

    @classmethod
    def of(cls, origin: str, rows: Iterable[Sequence[str]], folder: str = "") -> "ImageFiles":
        columns = IdList((), origin), Texts((), origin), Texts((), origin)
        Texts.fill(columns, rows)
        return cls(origin, *columns, folder)

    def __len__(self) -> int:
        return len(self.ids)

    def rows(self) -> Iterator[tuple[str, str, str]]:
        return zip(self.ids, self.paths, self.stamps, strict=True)

    def __getitem__(self, chosen: np.ndarray) -> "ImageFiles":
        """Those that are marked, or at the places. Place −1 gives empty texts."""
        return replace(
            self, ids=self.ids[chosen], paths=self.paths[chosen], stamps=self.stamps[chosen]
        )

    def readable(self) -> Iterator[str]:
        """The paths of the files that are there to be read."""
        return (path for _, path, stamp in self.rows() if stamp not in _UNREADABLE)


def _located(path: str) -> tuple[Folder, str]:
    scheme, found, rest = path.partition("://")
    if not found or "/" in scheme:
        return Folder.holding(path)
    # The key stays out of the URL, where `#` and `%` would mean something else.
    bucket, _, key = rest.partition("/")
    return Folder(f"{scheme}://{bucket}"), key


@contextmanager
def _own_faults() -> Iterator[None]:
    """What is wrong with one file skips it. Wrong credentials, which fail them all, do not."""
    try:
        yield
    except MissingError:
        raise UnusableImage(_MISSING) from None
    except RefusedError as error:
        if str(error).endswith("(InvalidObjectState)"):
            raise UnusableImage(_ARCHIVED) from None
        if isinstance(error.__cause__, PermissionError) or str(error).endswith("(AccessDenied)"):
            raise UnusableImage(_FORBIDDEN) from None
        raise


def _can_be_read(path: str) -> bool:
    folder, key = _located(packed.file_of(path))
    with suppress(UnusableImage), _own_faults():
        folder.get_ranges(key, [0], 1)
        return True
    return False


def can_be_read(paths: np.ndarray) -> np.ndarray:
    """Whether each file's first byte is to be had."""
    return np.array(at_once(_can_be_read, zip(paths)), bool)


def read_image(path: str, stamp: str | None = None) -> bytes:
    """A file's bytes. A fault of the disk or the service is an error, not a reason to skip."""
    if stamp in _UNREADABLE:
        raise UnusableImage(stamp)
    if reason := _UNREAD.get(suffix(path)):
        raise UnusableImage(reason)
    if stamp and int(stamp.partition(":")[0]) > MOST_BYTES:
        raise UnusableImage(f"the file is larger than {MOST_BYTES >> 30} GiB")
    folder, key = _located(path)
    with _own_faults():
        data = packed.read_packed(path, stamp)
        return bytes(folder.get(key)) if data is None else data


def refuse_skipped(path: str, reason: str) -> LcmdError:
    return LcmdError(f"{path}: {reason} (without --strict it would be skipped)")


def _stamp_of(info: FileInfo) -> str:
    return f"{info.size}:{info.stamp}"


def _stamp(path: str) -> str:
    folder, key = _located(path)
    if folder.local:
        with folder.explaining("read", key):
            try:
                if not Path(path).is_file():
                    return _MISSING
            except PermissionError:
                return _FORBIDDEN
        if not os.access(path, os.R_OK):
            return _FORBIDDEN
    elif not s3.is_addressable(key):
        return _ODD_KEY
    try:
        return _stamp_of(folder.info(key))
    except MissingError:
        return _MISSING
    except RefusedError:
        # The answer to a look has no words. That to a read tells this file from the credentials.
        if _can_be_read(path):
            raise
        return _FORBIDDEN


def _has_image_suffix(name: Location) -> bool:
    return suffix(name) in SUFFIXES


def _walk(root: str, within: str, ancestors: frozenset[Path]) -> Iterator[tuple[str, str]]:
    """Ids and stamps. Links are followed, unless they lead back to a folder on the way here."""
    here = Path(root, within)
    if (real := here.resolve()) in ancestors:
        return
    if within and not os.access(here, os.R_OK | os.X_OK):
        yield within, _FORBIDDEN
        return
    with Folder(root).explaining("list", within), os.scandir(here) as listing:
        names = [e.name for e in listing if _BINS.fullmatch(e.name) or not e.name.startswith(".")]
    for name in names:
        # Unlike `Path`'s, this is false for a link that leads nowhere, whatever the cause.
        if os.path.isdir(f"{here}/{name}"):  # noqa: PTH112
            if _BINS.fullmatch(name):
                yield f"{within}{name}/", _BINNED
            else:
                yield from _walk(root, f"{within}{name}/", ancestors | {real})
        elif _has_image_suffix(name):
            yield within + name, _stamp(f"{here}/{name}")


def _bin_of(item: str) -> str | None:
    folders = item.split("/")[:-1]
    ends = (n + 1 for n, name in enumerate(folders) if _BINS.fullmatch(name))
    return next(("/".join(folders[:end]) + "/" for end in ends), None)


def _objects(root: str) -> Iterator[tuple[str, str]]:
    bucket, prefix = _located(root)
    for info in bucket.files(prefix):
        item = info.key.removeprefix(f"{prefix}/")
        if binned := _bin_of(item):
            yield binned, _BINNED
        elif _has_image_suffix(item) and not re.search(r"/\.(?!\.?/)", f"/{item}"):
            yield item, _stamp_of(info) if s3.is_addressable(item) else _ODD_KEY


def _found(root: Folder) -> Iterator[tuple[str, str]]:
    return _walk(root.url, "", frozenset()) if root.local else _objects(root.url)


def _in_folder(location: Location) -> ImageFiles:
    root, bins = Folder.at(location), set()

    def named() -> Iterator[tuple[str, str]]:
        for item, stamp in _found(root):
            if stamp == _BINNED:
                bins.add(item)
                continue
            text = item.encode(errors="surrogateescape").decode(errors="backslashreplace")
            yield text, stamp if text == item else _MISNAMED

    rows = ((item, f"{root.url}/{item}", stamp) for item, stamp in sorted_rows(named(), 2))
    files = ImageFiles.of(str(location), rows, root.url)
    passed = f"; passed over {len(bins):,} bins and thumbnail folders: {quoted(sorted(bins))}"
    return replace(files, account=files.account + passed * bool(bins))


def _listed_path(location: Location, beside: str, path: str) -> str:
    relative = "://" not in path and not path.startswith(("/", "~/"))
    if relative and "\\" in path and _stamp(f"{beside}/{path}") == _MISSING:
        path = path.replace("\\", "/")  # As Windows writes it.
    try:
        return absolute(f"{beside}/{path.removeprefix('./')}" if relative else path)
    except LcmdError as error:
        raise LcmdError(f"{location}: {error}") from None


def _in_manifest(location: Location, id_column: str | None) -> ImageFiles:
    own, beside = [plain(id_column)] if id_column else _ID_HEADINGS, Folder.holding(location)[0].url
    batches = text_columns(location, {"path": PATH_HEADINGS}, {"id": own})
    has_ids = "id" in (first := next(batches))
    if id_column and not has_ids:
        raise LcmdError(f"--id-column {id_column}: {location} has no such column")

    def rows(batch: dict[str, np.ndarray]) -> Iterable[tuple[str, str, str]]:
        ids = batch["id" if has_ids else "path"]
        for path in batch["path"][ids == ""][:1]:
            raise LcmdError(f"{location}: the row of {path} has no id")
        paths = [_listed_path(location, beside, path) for path in batch["path"]]
        stamps = at_once(_stamp, zip(paths), any("://" in path for path in paths))
        return zip(ids, paths, stamps, strict=True)

    files = ImageFiles.of(str(location), chain.from_iterable(map(rows, chain([first], batches))))
    account = "ids from its id column" if has_ids else "ids are their paths"
    return replace(files, account=account, table=str(location))


def _is_folder(location: Location) -> bool:
    folder = Folder.at(location)
    return folder.local.is_dir() if folder.local else bool(names_in(location))


def is_table(location: Location) -> bool:
    return suffix(location) in _TABLE_SUFFIXES


def _is_member(name: str) -> bool:
    return _has_image_suffix(name) and not (re.search(r"(^|/)\.(?!\.?/)", name) or _bin_of(name))


def _containers(location: Location) -> list[str]:
    """The archives or Parquet files that hold an input's images, if they lie in such."""
    file, name = picked(location)
    if _is_folder(file):
        archives, shards = files_under(file, packed.ARCHIVES), shard_files(file)
    else:
        archives, shards = ([file], []) if suffix(file) in packed.ARCHIVES else ([], [file])
    # img2dataset puts a table beside each archive.
    stems = {each.rpartition(".")[0] for each in archives}
    if all(each.rpartition(".")[0] in stems and suffix(each) != ".npy" for each in shards):
        return archives
    if any(suffix(each) not in PARQUET_SUFFIXES for each in shards):
        return []
    with looking_at(shards[0]) as table:
        if table and not name and table.holds_vectors(columns=False):
            return []
    return shards if packed.image_column(shards[0], name) else []


def _in_archives(origin: str, files: list[str], known: packed.Known) -> ImageFiles:
    tars = known() if any(suffix(file) == ".tar" for file in files) else packed.KnownMembers()

    def listed(file: str) -> list[packed.Member]:
        if suffix(file) == ".zip":
            return packed.zip_members(file, _is_member)
        return packed.tar_members(file, _is_member, tars.of(absolute(file)))

    batches = parts(files, _ARCHIVES_AT_ONCE)
    found = (each for some in batches for each in at_once(listed, zip(some), "://" in origin))
    return replace(_of_members(origin, files, found), account="ids are their names in the archives")


def _of_members(origin: str, files: list[str], found: Iterable[list[packed.Member]]) -> ImageFiles:
    """A name that an earlier file has taken comes after its own file's."""
    counts: list[int] = []

    def members() -> Iterator[packed.Member]:
        for own in found:
            counts.append(len(own))
            yield from own

    listed = ImageFiles.of(origin, members())
    shared, names = set(listed.ids[listed.ids.index().repeated()]), iter(listed.ids)

    def distinct() -> Iterator[str]:
        taken = set[str]()
        for file, count in zip(files, counts, strict=True):
            prefix, own = file.removeprefix(origin).lstrip("/"), list(islice(names, count))
            yield from (f"{prefix}/{name}" if name in taken else name for name in own)
            taken |= shared.intersection(own)

    return replace(listed, ids=IdList(distinct(), origin)) if shared else listed


def _in_parquet(location: Location, files: list[str], id_column: str | None) -> ImageFiles:
    (origin, name), readings = picked(location), []

    def members(file: str) -> list[packed.Member]:
        if (column := packed.image_column(file, name)) is None:
            raise LcmdError(f"{file}: has no images, and other files in its folder have")
        own, *reading = packed.parquet_members(file, column, Wanted(id_column, ids_only=True))
        readings.append((column, *reading))
        return own

    listed = _of_members(origin, files, map(members, files))
    (*_, column), (key, *_), (left_out, *_), heights = zip(*readings, strict=True)
    if id_column and plain(key or "") != plain(id_column):
        raise LcmdError(f"--id-column {id_column}: {origin} has no such column")
    said = [f"ids from {key!r}" if key else "ids are file/row", f"pixels from {column!r}"]
    account = "; ".join(said + [f"left out {quoted(left_out)}"] * bool(left_out))
    return replace(listed, account=account, table=origin, stride=max(heights))


def _has_loose_images(location: Location) -> bool:
    return any(_has_image_suffix(item) for item, _ in _found(Folder.at(location)))


def is_images(value: Any) -> bool:
    """Whether an input is a folder of images, a manifest, files that hold some, or one image."""
    if not is_location(value) or is_zarr(file := picked(value)[0]):
        return False
    is_picked = file != os.fspath(value)
    if not _is_folder(file):
        listed = not is_picked and is_table(file) and is_manifest(file)
        return _has_image_suffix(value) or listed or bool(_containers(value))
    if not is_picked and (_has_loose_images(file) or not shard_files(file)):
        return True
    return bool(_containers(value))


def open_images(
    location: Location, id_column: str | None = None, known: packed.Known = packed.KnownMembers
) -> ImageFiles:
    """List an input for which `is_images` holds. A folder's files come in order of their ids."""
    loose = _is_folder(location) and _in_folder(location)
    files = [] if loose else _containers(location)
    if files and suffix(files[0]) in PARQUET_SUFFIXES:
        return _in_parquet(location, files, id_column)
    if not (files or _is_folder(location) or _has_image_suffix(location)):
        return _in_manifest(location, id_column)
    if id_column:
        raise LcmdError(f"--id-column {id_column}: {location} has no columns")
    if files:
        return _in_archives(str(location), files, known)
    if loose is not False:
        return loose
    path = absolute(location)
    if (stamp := _stamp(path)) == _MISSING:
        raise LcmdError(f"{location}: {_MISSING}")
    return ImageFiles.of(str(location), [(PurePath(path).name, path, stamp)])
