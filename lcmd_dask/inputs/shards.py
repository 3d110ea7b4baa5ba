"""A folder of shards as one array."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import PurePath

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import names_in
from lcmd_dask.inputs.files import suffix
from lcmd_dask.inputs.headings import places_of
from lcmd_dask.inputs.parquet import PARQUET_SUFFIXES, open_parquet
from lcmd_dask.inputs.reading import Reading, Wanted
from lcmd_dask.inputs.shard_files import files_under, partition_of
from lcmd_dask.inputs.sources import Source
from lcmd_dask.limits import check_rows
from lcmd_dask.spans import spans

log = logging.getLogger(__name__)

# Where clip-retrieval puts its vectors of images.
_CLIP_FOLDER = "img_emb"

Opener = Callable[[str, Wanted], Source]


@dataclass(frozen=True)
class ShardedSource(Source):
    """Each of the `shards` has its file, its Hive partition, and a table that has its ids."""

    shards: tuple[Source, ...]
    files: Sequence[str] = ()
    partitions: Sequence[Mapping[str, str]] = ()
    tables: Sequence[Source] = ()

    @property
    def stride(self) -> int:
        return max((shard.stride for shard in self.shards), default=1)

    def read(self, rows: range) -> np.ndarray:
        return next(self.blocks(rows, len(rows)))

    def _pieces(self, rows: range, size: int) -> Iterator[Iterator[np.ndarray]]:
        start = 0
        for shard in self.shards:
            if own := range(shard.shape[0])[max(rows.start - start, 0) : max(rows.stop - start, 0)]:
                yield shard.blocks(own, size)
            start += shard.shape[0]

    def blocks(self, rows: range, size: int) -> Iterator[np.ndarray]:
        pieces, held = chain.from_iterable(self._pieces(rows, size)), list[np.ndarray]()
        for span in spans(rows, size):
            while sum(map(len, held)) < len(span):
                held.append(next(pieces))
            joined = np.concatenate(held)
            yield joined[: len(span)]
            held = [joined[len(span) :]]

    def ids(self) -> Iterable[str] | None:
        ids = [table.ids() for table in self.tables]
        if all(own is None for own in ids):
            return None
        for shard, own in zip(self.shards, ids, strict=True):
            if own is None:
                raise LcmdError(f"{shard.origin}: has no ids, and other files in its folder have")
        return chain.from_iterable(own for own in ids if own is not None)

    def column(self, name: str) -> np.ndarray | None:
        columns = [table.column(name) for table in self.tables]
        for number, (shard, partition) in enumerate(zip(self.shards, self.partitions, strict=True)):
            for place in places_of([name], list(partition)).values():
                columns[number] = np.full(shard.shape[0], [*partition.values()][place], object)
        if all(own is None for own in columns):
            return None
        for shard, own in zip(self.shards, columns, strict=True):
            if own is None:
                raise LcmdError(
                    f"{shard.origin}: lacks {name}, which other files in its folder have"
                )
        return np.concatenate([own for own in columns if own is not None])


def _alike(files: Sequence[str], wanted: Wanted, opener: Opener) -> list[Source]:
    """Every file is read like the first that has rows, and so by its columns' names."""
    opened: list[Source] = []
    first = None
    for file in files:
        opened.append(opener(file, replace(wanted, like=first.reading) if first else wanted))
        first = first or (opened[-1] if opened[-1].shape[0] else None)
    return opened


def _with_metadata(origin: str, files: list[str], wanted: Wanted) -> tuple[list[str], list[str]]:
    """The files of vectors, and the Parquet files beside them that say what each row is."""
    tables = [file for file in files if suffix(file) in PARQUET_SUFFIXES]
    arrays = [file for file in files if suffix(file) not in PARQUET_SUFFIXES]
    if not (arrays and tables):
        return files, []
    folders = list(dict.fromkeys(PurePath(file).parent.name for file in arrays))
    if wanted.vector or (len(folders) > 1 and not partition_of(arrays[0], origin)):
        if (name := wanted.vector or _CLIP_FOLDER) not in folders:
            raise LcmdError(
                f"{origin}: has vectors in {', '.join(folders)}: pick one, as {origin}:{folders[0]}"
            )
        arrays = [file for file in arrays if PurePath(file).parent.name == name]
    if len(arrays) != len(tables):
        raise LcmdError(
            f"{origin}: has {len(arrays)} .npy and {len(tables)} Parquet files: give each shard "
            "of vectors one of metadata, or keep them apart"
        )
    return arrays, tables


def _check_folders(origin: str, files: list[str], paired: bool) -> None:
    """Refuse subfolders that may be other measures, and tell of any that were not entered."""
    inside = [PurePath(file.removeprefix(origin.rstrip("/"))).parts[1:-1] for file in files]
    plain = list(dict.fromkeys("/".join(n for n in own if "=" not in n) for own in inside))
    if len(plain) > 1 and not paired:
        raise LcmdError(f"{origin}: has shards in {', '.join(plain)}: give one of those folders")
    if "_delta_log" in names_in(origin):
        log.warning(f"{origin}: is a Delta table, and is read with the files that it has replaced")
    if not paired and (rest := {*files_under(origin, [suffix(files[0])], True)} - {*files}):
        log.warning(f"{origin}: {len(rest):,} files in subfolders are left out: {min(rest)}")


def open_shards(origin: str, files: list[str], wanted: Wanted, opener: Opener) -> ShardedSource:
    files, metadata = _with_metadata(origin, files, wanted)
    _check_folders(origin, files, bool(metadata))
    tables = shards = _alike(files, replace(wanted, vector=None) if metadata else wanted, opener)
    if metadata:
        tables = _alike(metadata, replace(wanted, vector=None, ids_only=True), open_parquet)
    kept = [number for number, shard in enumerate(shards) if shard.shape[0]] or [0]
    first = shards[kept[0]]
    for shard, table in zip(shards, tables, strict=True):
        if shard.shape[0] != table.shape[0]:
            raise LcmdError(
                f"{table.origin}: has {table.shape[0]:,} rows, but {shard.origin} has "
                f"{shard.shape[0]:,}"
            )
        if shard.shape[0] and shard.shape[1] != first.shape[1]:
            raise LcmdError(
                f"{shard.origin}: has {shard.shape[1]} dimensions, but {first.origin} has "
                f"{first.shape[1]}; give different measures as separate inputs"
            )
    check_rows(origin, count := sum(shard.shape[0] for shard in shards))
    partitions = [partition_of(files[number], origin) for number in kept]
    readings = [tables[number].reading for number in kept]
    hive = [name for own in partitions for name in own if not places_of(wanted.apart, [name])]
    reading = replace(
        readings[0],
        vector=[PurePath(files[0]).parent.name] if metadata else readings[0].vector,
        left_out=list(dict.fromkeys([*(n for own in readings for n in own.left_out), *hive])),
        doubts=_first_doubts(readings),
    )
    shards, tables = ([own[number] for number in kept] for own in (shards, tables))
    files, shape = [files[number] for number in kept], (count, first.shape[1])
    return ShardedSource(origin, shape, tuple(shards), files, partitions, tables, reading=reading)


def _first_doubts(readings: Sequence[Reading]) -> list[str]:
    return [*dict.fromkeys(doubt for reading in readings for doubt in reading.doubts)][:3]
