"""Read the labels and attributes that come with a collection of images.

They may be columns of the table that lists or holds the images, or of the *sidecar* Parquet file
that img2dataset writes beside each archive. Labels may also be WebDataset's `.cls` files, or the
names of the folders inside an archive. Each reader returns one value per image, in the order of
the `ImageFiles` that catalogue.py listed.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from lcmd_dask.errors import LcmdError
from lcmd_dask.filesystem import Folder, absolute_url, thread_map
from lcmd_dask.images.archives import KnownImages, archive_format, parse_packed_path
from lcmd_dask.images.catalogue import (
    ImageFiles,
    has_loose_images,
    list_image_containers,
    open_images,
)
from lcmd_dask.io.arrow_types import ARROW_TEXT
from lcmd_dask.io.formats import (
    CLASS_SUFFIX,
    PARQUET_FORMAT,
    candidate_file_names,
    format_of,
    split_file_and_name,
    without_suffix,
)
from lcmd_dask.io.labels import LABEL_ROLE, folder_classes
from lcmd_dask.io.objects import is_location
from lcmd_dask.io.parquet import ParquetTable
from lcmd_dask.io.tables import Column, concatenate_columns


def resolve_packed_labels(labels: Any, known: KnownImages | None = None) -> Any:
    """Read `labels` as a `Column` if it names archives of images, or else return it unchanged.

    The column's keys are the images' ids. An image that is among the store's `known` images has its
    stored id, and any other has the id that an update would give it.
    """
    if not is_location(labels):
        return labels
    location, column_name = split_file_and_name(labels)
    containers = [] if has_loose_images(location) else list_image_containers(location)
    if not containers:
        return labels
    # Parquet is read as an ordinary table of labels, unless the store's images came from it.
    is_table = format_of(containers[0]) is PARQUET_FORMAT
    if is_table and not (known and known.files_in_archive(absolute_url(containers[0]))):
        return labels
    files = open_images(location, known=known)
    if not len(files):
        raise LcmdError(f"{location}: has no images to take labels from")
    column = _read_labels(files, column_name)
    return replace(column, keys=pa.array(files.ids, ARROW_TEXT, size=len(files)))


def read_image_annotation(files: ImageFiles, *headings: str) -> Column | None:
    """Read the first of the named columns that the images' table or sidecar files have, if any."""
    if files.table is not None:
        return files.table.column(*headings)
    return _read_from_archives(files, partial(_read_sidecar_column, headings))


def _read_labels(files: ImageFiles, column_name: str | None) -> Column:
    """Read the labels from a column, or else from `.cls` files, or else from folder names."""
    headings = [column_name] if column_name else LABEL_ROLE.headings
    column = read_image_annotation(files, *headings)
    if column is not None:
        return column
    if column_name or files.table is not None:
        raise LcmdError(f"{files.origin}: has no column {column_name or 'label'!r}")
    column = _read_from_archives(files, _read_class_files)
    if column is not None:
        return column
    image_names = [name for _, names in _image_names_by_archive(files) for name in names]
    return Column(files.origin, folder_classes(image_names, files.origin))


def _image_names_by_archive(files: ImageFiles) -> Iterator[tuple[str, list[str]]]:
    """Yield each archive with the names of its images. Images outside archives are ignored."""
    packed_paths = filter(None, map(parse_packed_path, files.paths))
    for archive, paths in groupby(packed_paths, lambda path: path.file):
        yield archive, [path.name for path in paths]


def _read_from_archives(
    files: ImageFiles, read_column: Callable[[str, list[str]], Column | None]
) -> Column | None:
    """Concatenate `read_column(archive, image_names)` over all archives.

    The images of an archive that lacks the column get nulls. Return None if every archive lacks it.
    """
    parts = [
        (read_column(archive, names), len(names))
        for archive, names in _image_names_by_archive(files)
    ]
    if all(column is None for column, _ in parts):
        return None
    columns = [column or Column(files.origin, pa.nulls(length)) for column, length in parts]
    return concatenate_columns(columns, files.origin)


def _sample_key(name: str) -> str:
    """Return a path inside an archive, cut at the first dot of its file name.

    In WebDataset, the files that share this key form one sample, such as `7.jpg` and `7.cls`.
    """
    folder, slash, file = name.rpartition("/")
    return f"{folder}{slash}{file.partition('.')[0]}"


def _read_sidecar_column(
    headings: Sequence[str], archive: str, image_names: list[str]
) -> Column | None:
    """Read a value for each image from the Parquet file that is named like the archive."""
    candidates = candidate_file_names(PARQUET_FORMAT, without_suffix(archive))
    table = next((ParquetTable(file) for file in candidates if Folder.at(file).is_file()), None)
    if table is None:
        return None
    column = table.column(*headings)
    key_position = table.find("key")
    if key_position is None:
        key_position = table.find_ids()
    if column is None or key_position is None:
        return None
    # Join by key, because the table also has rows for images that could not be downloaded.
    keys = table.ids(key_position)
    sample_keys = [_sample_key(name) for name in image_names]
    rows_by_name = pc.index_in(pa.array(image_names, ARROW_TEXT), keys)
    rows_by_sample_key = pc.index_in(pa.array(sample_keys, ARROW_TEXT), keys)
    return column.take(pc.coalesce(rows_by_name, rows_by_sample_key))


def _read_class_files(archive: str, image_names: list[str]) -> Column | None:
    """Read each image's label from the `.cls` file of its WebDataset sample."""
    file_format = archive_format(archive)
    listing = file_format.list(archive, lambda name: name.lower().endswith(CLASS_SUFFIX))
    class_files = [member for member in listing if member.address]
    if not class_files:
        return None
    calls = [(archive, member.address) for member in class_files]
    use_threads = "://" in archive and not file_format.sequential
    contents = thread_map(file_format.read, calls, use_threads)
    labels_by_key: dict[str, list[bytes]] = {}
    for member, data in zip(class_files, contents, strict=True):
        labels_by_key.setdefault(_sample_key(member.name), []).append(data.strip())
    return replace(
        Column.from_values(_pair_labels(image_names, labels_by_key), archive), untyped=True
    )


def _pair_labels(
    image_names: list[str], labels_by_key: dict[str, list[bytes]]
) -> list[bytes | None]:
    """Return the label of each image, or None, given the labels under each sample key.

    Concatenated archives may repeat a key, and then its images and labels pair up in order. A
    sample may also have several images, such as `1.left.jpg` and `1.right.jpg`, with one label.
    """
    images_per_key = Counter(map(_sample_key, image_names))
    occurrences: Counter[str] = Counter()
    paired = []
    for name in image_names:
        key = _sample_key(name)
        labels = labels_by_key.get(key, [])
        # With a label for each image, count the key's images. Otherwise count repeats of this name.
        counted_as = key if len(labels) == images_per_key[key] else name
        occurrence = occurrences[counted_as]
        paired.append(labels[occurrence] if occurrence < len(labels) else None)
        occurrences[counted_as] += 1
    return paired
