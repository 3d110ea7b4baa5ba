"""Tell what kind of input a file or an array is, and open it."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Folder, Location, absolute
from lcmd_dask.inputs import list_files, lists
from lcmd_dask.inputs.archives import ARCHIVE_SUFFIXES, open_archive
from lcmd_dask.inputs.files import picked, suffix
from lcmd_dask.inputs.frames import open_frame
from lcmd_dask.inputs.held import is_frame
from lcmd_dask.inputs.lists import ListMatrix, ListSource
from lcmd_dask.inputs.number_tables import open_number_table
from lcmd_dask.inputs.parquet import PARQUET_SUFFIXES, open_parquet
from lcmd_dask.inputs.raw_arrays import VECS_TYPES, open_npy, open_vecs
from lcmd_dask.inputs.reading import ANY, Wanted
from lcmd_dask.inputs.shard_files import shard_files
from lcmd_dask.inputs.shards import open_shards
from lcmd_dask.inputs.sources import (
    Source,
    SparseSource,
    is_location,
    is_zarr,
    open_zarr,
    wrap_array,
)
from lcmd_dask.inputs.stamps import Stamp, stamps_of, unchanged
from lcmd_dask.measures.measure import LIST_METRIC

Names = Collection[str]

_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".tab", ".dat", ".rk")
_PICKLES = "pickles are never loaded, as they can run code: save the array with numpy.save"
_PACKED = "it cannot be read in blocks, so decompress it first"
_SHEETS = "save the sheet as CSV UTF-8"
_ADVICE = {
    **dict.fromkeys((".pkl", ".pickle", ".joblib", ".pt", ".pth"), _PICKLES),
    **dict.fromkeys((".gz", ".tgz", ".bz2", ".xz", ".zst"), _PACKED),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), _SHEETS),
}
_KINDS = (
    "give .npy, .npz, .mat, .h5, .safetensors, .fvecs, .parquet, .csv, .tsv, .txt, zarr, "
    ".tar or .zip, or a folder of images or shards"
)
_TABLE_SUFFIXES = (*PARQUET_SUFFIXES, *_TEXT_SUFFIXES)


def input_name(location: Location) -> str:
    """What a file's measure is called: its stem, or the one column or array that is picked."""
    file, name = picked(location)
    return name if name and not {*name} & {*",*"} else PurePath(absolute(file)).stem


def _open_shard(file: str, wanted: Wanted) -> Source:
    if (kind := suffix(absolute(file))) in _TABLE_SUFFIXES:
        return (open_number_table if kind in _TEXT_SUFFIXES else open_parquet)(file, wanted)
    if kind in ARCHIVE_SUFFIXES:
        return open_archive(file, wanted)[0]
    if wanted.vector:
        raise LcmdError(f"{file}: holds one array, so there is no {wanted.vector!r} to pick")
    return open_npy(file) if kind == ".npy" else open_vecs(file)


def _open_lists(files: list[str], origin: str, metric: str | None) -> Source | None:
    """Tables as neighbour lists, if that is what they hold."""
    if all(suffix(file) in _TABLE_SUFFIXES for file in files) and metric in (None, LIST_METRIC):
        first = files[0]
        if list_files.pair_layout(first) and (metric or not list_files.has_vectors_too(first)):
            return list_files.open_pair_table(files, origin)
        if suffix(first) in _TEXT_SUFFIXES and (metric or list_files.has_ranked_lines(first)):
            return list_files.open_ranked_lines(first)
    return None


def _open_file(location: Location, metric: str | None, wanted: Wanted) -> list[Source]:
    origin, name = picked(location)
    wanted, kind = replace(wanted, vector=name), suffix(absolute(origin))
    if is_zarr(origin):
        return [open_zarr(f"{origin}/{name}" if name else origin)]
    shards = shard_files(origin)
    if kind in ARCHIVE_SUFFIXES and not shards:
        return open_archive(origin, wanted, 2 if metric == LIST_METRIC else 1)
    if shards or kind in (".npy", *VECS_TYPES, *_TABLE_SUFFIXES):
        if not name and (listed := _open_lists(shards or [origin], origin, metric)):
            return [listed]
        return [
            open_shards(origin, shards, wanted, _open_shard)
            if shards
            else _open_shard(origin, wanted)
        ]
    folder, key = Folder.holding(origin)
    if not Folder.at(origin).is_file() and key not in folder.names():
        raise LcmdError(f"{origin}: no such file")
    raise LcmdError(f"{origin}: not a kind of input that is read: {_ADVICE.get(kind, _KINDS)}")


def _open(value: Any, name: str, metric: str | None, wanted: Wanted = ANY) -> list[Source]:
    if isinstance(value, Source):
        return [value]
    if is_location(value):
        return _open_file(value, metric, wanted)
    return [open_frame(value, name, wanted) if is_frame(value) else wrap_array(value, name)]


def _stamps(value: Any) -> tuple[Stamp, ...]:
    if is_location(value):
        file = picked(value)[0]
        # Other files in a folder of shards may change, such as the store's.
        shards = [] if is_zarr(file) else shard_files(file)
        return stamps_of(shards or [file])
    return value.stamps if isinstance(value, Source) else ()


def _interpreted(sources: list[Source], metric: str | None) -> Source:
    """The source as it is, or as lists if that is what it holds."""
    source, *others = sources
    if others:
        if (pair := lists.items_and_values(source, others[0])) is None:
            raise LcmdError(f"{source.origin}: its two arrays are not ids and their distances")
        return lists.open_lists(*pair)
    if isinstance(source, ListSource):
        return source
    if isinstance(source, SparseSource):
        if metric in (LIST_METRIC, "precomputed", "similarity"):
            return lists.lists_of_sparse(source, similarities=metric == "similarity")
        if metric is None and source.shape[0] == source.shape[1]:
            raise LcmdError(
                f"{source.origin}: is sparse and square: say what it holds, with --metric "
                "precomputed, similarity, or a metric for vectors such as cosine"
            )
    elif metric == LIST_METRIC or (metric is None and lists.looks_like_lists(source)):
        return lists.open_lists(source)
    return source


def open_source(
    value: Any, name: str, metric: str | None = None, alone: bool = True, wanted: Wanted = ANY
) -> Source:
    """Open a file by its path or URL, or wrap an array, which messages will call `name`.

    `metric` is what the user asked for, and the source's own `metric` overrules it. Neighbour
    lists that are not `alone` become a matrix, which can be fused with the other measures.
    """
    with unchanged(stamps := _stamps(value)):
        source = replace(_interpreted(_open(value, name, metric, wanted), metric), stamps=stamps)
    if not isinstance(source, ListSource):
        return source
    return (
        source
        if alone
        else ListMatrix(source.origin, (source.shape[0],) * 2, source, stamps=stamps)
    )


def pair_lists(values: dict[str, Any]) -> dict[str, Any]:
    """Two inputs as one, where they are an array of ids and an array of their distances."""
    arrays = all(
        not is_location(v) or suffix(v) in (".npy", ".zarr", *VECS_TYPES) for v in values.values()
    )
    if len(values) != 2 or not arrays:
        return values
    stamps = tuple(stamp for value in values.values() for stamp in _stamps(value))
    (first, a), (second, b) = ((name, _open(v, name, None)[0]) for name, v in values.items())
    if (pair := lists.items_and_values(a, b)) is None:
        return values
    return {first if pair[0] is a else second: replace(lists.open_lists(*pair), stamps=stamps)}
