"""Labels and attributes that come with packed images.

They may be class folders inside an archive, WebDataset's `.cls` members, or columns of the Parquet
file that img2dataset writes beside each archive.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from lcmd_dask.errors import LcmdError
from lcmd_dask.filesystem import Folder, absolute_url, thread_map
from lcmd_dask.images import archives
from lcmd_dask.images.archives import KnownImages
from lcmd_dask.images.catalogue import (
    ImageFiles,
    has_loose_images,
    list_image_containers,
    open_images,
)
from lcmd_dask.io import formats
from lcmd_dask.io.arrow_types import ARROW_TEXT
from lcmd_dask.io.labels import LABEL_ROLE, folder_classes
from lcmd_dask.io.objects import is_location
from lcmd_dask.io.parquet import ParquetTable
from lcmd_dask.io.tables import Column, concatenate_columns


def _members_by_archive(files: ImageFiles) -> Iterator[tuple[str, list[str]]]:
    """Yield each archive with the names of its images. Loose images give nothing."""
    paths = filter(None, map(archives.parse_packed_path, files.paths))
    for archive, members in groupby(paths, lambda path: path.file):
        yield archive, [member.name for member in members]


def _sample_key(name: str) -> str:
    """In WebDataset, the members of one sample share their name up to its first dot."""
    folder, slash, file = name.rpartition("/")
    return f"{folder}{slash}{file.partition('.')[0]}"


def _side_column(archive: str, members: list[str], headings: Sequence[str]) -> Column | None:
    names = formats.candidate_file_names(formats.PARQUET_FORMAT, formats.without_suffix(archive))
    table = next((ParquetTable(name) for name in names if Folder.at(name).is_file()), None)
    if table is None:
        return None
    column = table.column(*headings)
    key = table.find_ids() if table.find("key") is None else table.find("key")
    if column is None or key is None:
        return None
    # The table also has rows for the images that could not be downloaded.
    keys = table.ids(key)
    spellings = members, [_sample_key(name) for name in members]
    return column.take(
        pc.coalesce(*(pc.index_in(pa.array(s, ARROW_TEXT), keys) for s in spellings))
    )


def _class_members(archive: str, members: list[str]) -> Column | None:
    file_format = archives.archive_format(archive)
    found = file_format.list(archive, lambda name: name.lower().endswith(formats.CLASS_SUFFIX))
    found = [member for member in found if member.address]
    if not found:
        return None
    calls = [(archive, member.address) for member in found]
    contents = thread_map(file_format.read, calls, "://" in archive and not file_format.sequential)
    # Archives that were joined end to end may repeat a key, and then its members pair up in order.
    classes: dict[str, list[bytes]] = {}
    for member, data in zip(found, contents, strict=True):
        classes.setdefault(_sample_key(member.name), []).append(data.strip())
    images = Counter(map(_sample_key, members))
    seen: Counter[str] = Counter()
    labels = []
    for name in members:
        key = _sample_key(name)
        own = classes.get(key, [])
        # A sample may also have several images, such as `1.left.jpg` and `1.right.jpg`.
        turn = key if len(own) == images[key] else name
        labels.append(own[seen[turn]] if seen[turn] < len(own) else None)
        seen[turn] += 1
    return replace(Column.from_values(labels, archive), untyped=True)


def _joined(files: ImageFiles, pieces: list[tuple[int, Column | None]]) -> Column | None:
    """Stack the archives' columns, each of which comes with its length. One may be absent."""
    if all(column is None for _, column in pieces):
        return None
    columns = [column or Column(files.origin, pa.nulls(length)) for length, column in pieces]
    return concatenate_columns(columns, files.origin)


def read_image_annotation(files: ImageFiles, *headings: str) -> Column | None:
    """Return a value for each image, from the first of these columns that comes with them."""
    if files.table is not None:
        return files.table.column(*headings)
    archives = _members_by_archive(files)
    return _joined(files, [(len(own), _side_column(file, own, headings)) for file, own in archives])


def _labels_of(files: ImageFiles, name: str | None) -> Column:
    column = read_image_annotation(files, *([name] if name else LABEL_ROLE.headings))
    if column is None and (name or files.table is not None):
        raise LcmdError(f"{files.origin}: has no column {name or 'label'!r}")
    if column is None:
        archives = list(_members_by_archive(files))
        column = _joined(files, [(len(own), _class_members(file, own)) for file, own in archives])
    if column is None:
        names = [name for _, own in archives for name in own]
        column = Column(files.origin, folder_classes(names, files.origin))
    return column


def resolve_packed_labels(labels: Any, known: KnownImages | None = None) -> Any:
    """If the labels are archives of images, return them as a `ItemColumn`, and else as they are.

    The images get their ids as an update would give them, which `known` says for a store.
    """
    if not is_location(labels):
        return labels
    file, name = formats.split_file_and_name(labels)
    found = [] if has_loose_images(file) else list_image_containers(file)
    if not found:
        return labels
    # A table can be read by its own ids, unless it is one that the store's images came from.
    is_table = formats.format_of(found[0]) is formats.PARQUET_FORMAT
    if is_table and not (known and known.files_in_archive(absolute_url(found[0]))):
        return labels
    files = open_images(file, known=known)
    if not len(files):
        raise LcmdError(f"{file}: has no images to take labels from")
    return replace(_labels_of(files, name), keys=pa.array(files.ids, ARROW_TEXT, size=len(files)))
