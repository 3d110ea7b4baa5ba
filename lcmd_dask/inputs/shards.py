"""A folder of .npy or Parquet files as one array."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Location, names_in
from lcmd_dask.inputs.files import suffix
from lcmd_dask.inputs.parquet import PARQUET_SUFFIXES, open_parquet
from lcmd_dask.inputs.sources import Source, open_npy
from lcmd_dask.limits import check_rows
from lcmd_dask.spans import spans


@dataclass(frozen=True)
class ShardedSource(Source):
    shards: tuple[Source, ...]

    @property
    def stride(self) -> int:
        return max(shard.stride for shard in self.shards)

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
        ids = [shard.ids() for shard in self.shards]
        if all(own is None for own in ids):
            return None
        for shard, own in zip(self.shards, ids, strict=True):
            if own is None:
                raise LcmdError(f"{shard.origin}: has no ids, and other files in its folder have")
        return chain.from_iterable(own for own in ids if own is not None)

    def column(self, name: str) -> np.ndarray | None:
        columns = [shard.column(name) for shard in self.shards]
        if all(own is None for own in columns):
            return None
        for shard, own in zip(self.shards, columns, strict=True):
            if own is None:
                raise LcmdError(
                    f"{shard.origin}: lacks {name}, which other files in its folder have"
                )
        return np.concatenate([own for own in columns if own is not None])


def _natural(name: str) -> list[int | str]:
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d+)", name))]


def shard_files(location: Location) -> list[str]:
    """A folder's shards, part-2 before part-10. Spark's and macOS's own files are passed over."""
    names = [
        name
        for name in sorted(names_in(location), key=_natural)
        if suffix(name) in (".npy", *PARQUET_SUFFIXES) and not name.startswith((".", "_"))
    ]
    if len({suffix(name) == ".npy" for name in names}) > 1:
        raise LcmdError(f"{location}: has both .npy and Parquet files: keep the shards apart")
    return [f"{str(location).rstrip('/')}/{name}" for name in names]


def open_shards(origin: str, files: list[str], apart: Iterable[str]) -> Source:
    opened = [open_npy(f) if suffix(f) == ".npy" else open_parquet(f, apart) for f in files]
    first, *others = shards = [shard for shard in opened if shard.shape[0]] or opened[:1]
    for shard in others:
        if shard.shape[1] != first.shape[1]:
            raise LcmdError(
                f"{shard.origin}: has {shard.shape[1]} dimensions, but {first.origin} has "
                f"{first.shape[1]}; give different measures as separate inputs"
            )
    check_rows(origin, count := sum(shard.shape[0] for shard in shards))
    return ShardedSource(origin, (count, first.shape[1]), tuple(shards))
