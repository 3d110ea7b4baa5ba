"""Tell what kind of input a file or an array is, and open it."""

import logging
from collections.abc import Collection
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Folder, Location, absolute
from lcmd_dask.inputs import list_files, lists
from lcmd_dask.inputs.archives import archive_parts, open_archive
from lcmd_dask.inputs.files import suffix
from lcmd_dask.inputs.lists import ListMatrix, ListSource
from lcmd_dask.inputs.number_tables import open_number_table
from lcmd_dask.inputs.parquet import PARQUET_SUFFIXES, open_parquet
from lcmd_dask.inputs.shards import open_shards, shard_files
from lcmd_dask.inputs.sources import (
    Source,
    SparseSource,
    is_location,
    is_zarr,
    open_npy,
    open_zarr,
    wrap_array,
)
from lcmd_dask.inputs.stamps import Stamp, stamps_of, unchanged
from lcmd_dask.measures.measure import LIST_METRIC

log = logging.getLogger(__name__)

Names = Collection[str]

_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".tab", ".dat", ".rk")
_PICKLES = "pickles are never loaded, as they can run code: save the array with numpy.save"
_SHEETS = "save the sheet as CSV UTF-8"
_ADVICE = {
    **dict.fromkeys((".pkl", ".pickle", ".joblib", ".pt", ".pth"), _PICKLES),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), _SHEETS),
}
_KINDS = "give .npy, .npz, .mat, .parquet, .csv, .tsv, .txt, zarr, or a folder of images or shards"


def input_name(location: Location) -> str:
    """What a file's measure is called: its stem, or the name of the array that is picked in it."""
    file, picked = archive_parts(location) or (location, None)
    return picked or PurePath(absolute(file)).stem


def _open_table(files: list[str], origin: str, metric: str | None, apart: Names) -> Source:
    """One text file, one Parquet file, or a folder's shards."""
    first = files[0]
    if suffix(first) != ".npy" and metric in (None, LIST_METRIC):
        if list_files.pair_layout(first):
            return list_files.open_pair_table(files, origin)
        if suffix(first) in _TEXT_SUFFIXES and (metric or list_files.has_ranked_lines(first)):
            return list_files.open_ranked_lines(first)
    if first != origin:
        return open_shards(origin, files, apart)
    return (open_number_table if suffix(first) in _TEXT_SUFFIXES else open_parquet)(first, apart)


def _open_file(location: Location, metric: str | None, apart: Names) -> list[Source]:
    origin, kind = str(location), suffix(absolute(location))
    if archive_parts(location):
        return [*open_archive(location, 2 if metric == LIST_METRIC else 1)]
    if is_zarr(location):
        return [open_zarr(location)]
    if files := shard_files(location):
        return [_open_table(files, origin, metric, apart)]
    if kind == ".npy":
        return [open_npy(location)]
    if kind in (*PARQUET_SUFFIXES, *_TEXT_SUFFIXES):
        return [_open_table([origin], origin, metric, apart)]
    folder, key = Folder.holding(location)
    if not Folder.at(location).is_file() and key not in folder.names():
        raise LcmdError(f"{location}: no such file")
    raise LcmdError(f"{location}: not a kind of input that is read: {_ADVICE.get(kind, _KINDS)}")


def _open(value: Any, name: str, metric: str | None, apart: Names = ()) -> list[Source]:
    if isinstance(value, Source):
        return [value]
    return _open_file(value, metric, apart) if is_location(value) else [wrap_array(value, name)]


def _stamps(value: Any) -> tuple[Stamp, ...]:
    if is_location(value):
        file = (archive_parts(value) or (value,))[0]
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
    value: Any, name: str, metric: str | None = None, alone: bool = True, apart: Names = ()
) -> Source:
    """Open a file by its path or URL, or wrap an array, which messages will call `name`.

    `metric` is what the user asked for, and the source's own `metric` overrules it. Neighbour
    lists that are not `alone` become a matrix, which can be fused with the other measures.
    A table's columns that are set `apart` hold no part of its vectors.
    """
    with unchanged(stamps := _stamps(value)):
        source = replace(_interpreted(_open(value, name, metric, apart), metric), stamps=stamps)
    if not isinstance(source, ListSource):
        return source
    if metric != LIST_METRIC:
        log.info(f"{source.origin}: read as neighbour lists")
    return (
        source
        if alone
        else ListMatrix(source.origin, (source.shape[0],) * 2, source, stamps=stamps)
    )


def pair_lists(values: dict[str, Any]) -> dict[str, Any]:
    """Two inputs as one, where they are an array of ids and an array of their distances."""
    arrays = all(not is_location(v) or suffix(v) in (".npy", ".zarr") for v in values.values())
    if len(values) != 2 or not arrays:
        return values
    stamps = tuple(stamp for value in values.values() for stamp in _stamps(value))
    (first, a), (second, b) = ((name, _open(v, name, None)[0]) for name, v in values.items())
    if (pair := lists.items_and_values(a, b)) is None:
        return values
    return {first if pair[0] is a else second: replace(lists.open_lists(*pair), stamps=stamps)}
