"""Zarr arrays whose every chunk is checked as it is read.

Chunks are raw bytes and a CRC-32C, read and written here and not through zarr-python: that
is several times faster (see docs/architecture.md), and a missing chunk is an error where zarr
would return fill values.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, product
from math import prod
from typing import Any

import google_crc32c
import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Folder, MissingError
from lcmd_dask.threads import at_once

TEXT = "string"


class DamageError(LcmdError):
    """A chunk is missing or fails its checksum."""


def _checksum(data: Any) -> bytes:
    return google_crc32c.value(np.frombuffer(data, np.uint8)).to_bytes(4, "little")


def _text_codec() -> Any:
    from numcodecs import VLenUTF8

    return VLenUTF8()


def _overlaps(span: range, size: int) -> Iterator[tuple[int, slice, slice]]:
    for index in range(span.start // size, -(-span.stop // size)):
        low, high = max(span.start, at := index * size), min(span.stop, at + size)
        yield index, slice(low - at, high - at), slice(low - span.start, high - span.start)


@dataclass(frozen=True)
class Array:
    """One zarr array of one or two dimensions, or a `window` of its rows, for reading.

    Each chunk must have one writer.
    """

    folder: Folder
    path: str
    shape: tuple[int, ...]
    dtype: str
    chunks: tuple[int, ...]
    window: range | None = None

    @property
    def rows(self) -> range:
        return range(self.shape[0]) if self.window is None else self.window

    def __len__(self) -> int:
        return len(self.rows)

    def cut(self, rows: range) -> "Array":
        return replace(self, window=self.rows[rows.start : rows.stop])

    def layout(self) -> dict[str, Any]:
        """How a generation's record names the array."""
        described = {key: getattr(self, key) for key in ("path", "shape", "dtype", "chunks")}
        return described | {"rows": [self.rows.start, self.rows.stop]}

    @property
    def numpy_dtype(self) -> np.dtype:
        return np.dtype(object if self.dtype == TEXT else self.dtype)

    @property
    def row_bytes(self) -> int:
        return prod(self.shape[1:]) * self.numpy_dtype.itemsize

    def create(self) -> None:
        encoding = (
            {"name": "vlen-utf8", "configuration": {}}
            if self.dtype == TEXT
            else {"name": "bytes", "configuration": {"endian": "little"}}
        )
        metadata = {
            "zarr_format": 3,
            "node_type": "array",
            "shape": self.shape,
            "data_type": self.dtype,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": self.chunks}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": "" if self.dtype == TEXT else 0,
            "codecs": [encoding, {"name": "crc32c"}],
        }
        self.folder.put_json(f"{self.path}/zarr.json", metadata)

    def key(self, position: tuple[int, ...]) -> str:
        return f"{self.path}/c.{'.'.join(map(str, position))}"

    def chunk(self, *position: int) -> np.ndarray:
        """One whole chunk, read-only."""
        key = self.key(position)
        try:
            data = self.folder.get(key)
        except MissingError as error:
            cause = "the chunk is missing (damage, or its generation was pruned)"
            raise DamageError(f"{self.folder.url}/{key}: {cause}") from error
        body = data[:-4]
        if not body or _checksum(body) != data[-4:]:
            raise DamageError(f"{self.folder.url}/{key}: the chunk is damaged")
        if self.dtype == TEXT:
            return _text_codec().decode(body)
        return np.frombuffer(body, self.dtype).reshape(self.chunks)

    def overlaps(self, *box: range) -> Iterator[tuple[tuple[int, ...], tuple, tuple]]:
        """For each chunk that meets a box: its position, and the overlap in it and in the box."""
        axes = map(_overlaps, box, self.chunks)
        for parts in product(*axes):
            position, in_chunk, in_box = zip(*parts, strict=True)
            yield position, in_chunk, in_box

    def positions(self) -> Iterator[tuple[int, ...]]:
        """The chunks that hold the rows."""
        return (overlap[0] for overlap in self.overlaps(self.rows, *map(range, self.shape[1:])))

    def write(self, start: int, values: np.ndarray, column: int = 0) -> None:
        """Write whole chunks; only those at the array's edges may be partly filled."""
        box = [range(low, low + size) for low, size in zip((start, column), values.shape)]  # noqa: B905
        for span, size, length in zip(box, self.chunks, self.shape, strict=True):
            if span.start % size or (span.stop % size and span.stop != length):
                raise AssertionError(f"{self.path}: {span} would share a chunk with another writer")

        def write_chunk(position: tuple[int, ...], in_chunk: tuple, in_box: tuple) -> None:
            chunk = np.ascontiguousarray(values[in_box], self.numpy_dtype)
            if chunk.shape != self.chunks:
                chunk = np.full(self.chunks, "" if self.dtype == TEXT else 0, self.numpy_dtype)
                chunk[in_chunk] = values[in_box]
            body = _text_codec().encode(chunk) if self.dtype == TEXT else chunk.data
            self.folder.put(self.key(position), b"".join([body, _checksum(body)]))

        at_once(write_chunk, self.overlaps(*box), self.folder.remote)

    def read(self, rows: range | None = None, columns: range | None = None) -> np.ndarray:
        box = [self.rows if rows is None else self.rows[rows.start : rows.stop]]
        box += [range(width) if columns is None else columns for width in self.shape[1:]]
        values = np.empty([len(span) for span in box], self.numpy_dtype)

        def read_chunk(position: tuple[int, ...], in_chunk: tuple, in_box: tuple) -> None:
            values[in_box] = self.chunk(*position)[in_chunk]

        if values.size:
            at_once(read_chunk, self.overlaps(*box), self.folder.remote)
        return values

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Any rows, in any order. Each chunk is read once and dropped."""
        values = np.empty((len(rows), *self.shape[1:]), self.numpy_dtype)
        if not len(rows):
            return values
        height = self.chunks[0]
        order = np.argsort(rows, kind="stable") if (rows[1:] < rows[:-1]).any() else None
        rising = rows if order is None else rows[order]
        if rising[0] < 0 or rising[-1] >= len(self):
            raise IndexError(f"{self.path}: has no rows from {rising[0]} to {rising[-1]}")
        indices, within = np.divmod(rising + np.int64(self.rows.start), height)

        def take_band(low: int, high: int) -> None:
            index = int(indices[low])
            if self.chunks[1:] == self.shape[1:]:
                band = self.chunk(index, *[0] * (len(self.shape) - 1))
            else:
                band = replace(self, window=None).read(range(index * height, (index + 1) * height))
            if order is None:
                band.take(within[low:high], axis=0, out=values[low:high], mode="clip")
            else:
                values[order[low:high]] = band[within[low:high]]

        bands = pairwise([0, *(np.flatnonzero(np.diff(indices)) + 1), len(rows)])
        at_once(take_band, bands, self.folder.remote)
        return values


@dataclass(frozen=True)
class Table:
    """Arrays stacked by rows, so that generations can share the rows that they have in common."""

    parts: tuple[Array, ...]

    @classmethod
    def of(cls, *stacked: "Array | Table") -> "Table":
        """The rows of all in turn. Windows that meet become one."""
        parts: list[Array] = []
        for part in (p for each in stacked for p in getattr(each, "parts", [each])):
            if parts and parts[-1].path == part.path and parts[-1].rows.stop == part.rows.start:
                part = replace(part, window=range(parts.pop().rows.start, part.rows.stop))
            parts.append(part)
        return cls(tuple(parts))

    @classmethod
    def from_layout(cls, folder: Folder, layout: Sequence[dict[str, Any]]) -> "Table":
        def part(p: dict[str, Any]) -> Array:
            shape, chunks = tuple(p["shape"]), tuple(p["chunks"])
            return Array(folder, p["path"], shape, p["dtype"], chunks, range(*p["rows"]))

        return cls(tuple(map(part, layout)))

    def layout(self) -> list[dict[str, Any]]:
        return [part.layout() for part in self.parts]

    @cached_property
    def starts(self) -> np.ndarray:
        """Where each part begins, and the last ends."""
        return np.cumsum([0, *map(len, self.parts)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self.parts[0].shape[1:])

    @property
    def dtype(self) -> str:
        return self.parts[0].dtype

    @property
    def row_bytes(self) -> int:
        return self.parts[0].row_bytes

    def cut(self, rows: range) -> "Table":
        cuts = [
            part.cut(range(max(rows.start - at, 0), max(rows.stop - at, 0)))
            for at, part in zip(self.starts.tolist(), self.parts, strict=False)
        ]
        return Table(tuple(filter(len, cuts)) or (cuts[0],))

    def band(self, rows: range) -> np.ndarray:
        """As `read`, but read-only, and with no copy where the rows are one chunk."""
        first = self.parts[0]
        index, within = divmod(rows.start + first.rows.start, first.chunks[0])
        whole = (len(rows), *first.shape[1:]) == first.chunks and rows.stop <= len(first)
        if whole and not within:
            return first.chunk(index, *[0] * (len(first.shape) - 1))
        return self.read(rows)

    def read(self, rows: range | None = None, columns: range | None = None) -> np.ndarray:
        parts = [p.read(None, columns) for p in (self if rows is None else self.cut(rows)).parts]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def take(self, rows: np.ndarray) -> np.ndarray:
        if len(self.parts) == 1:
            return self.parts[0].take(rows)
        values = np.empty((len(rows), *self.shape[1:]), self.parts[0].numpy_dtype)
        owners = np.searchsorted(self.starts, rows, side="right") - 1
        for owner in np.unique(owners):
            inside = owners == owner
            values[inside] = self.parts[owner].take(rows[inside] - self.starts[owner])
        return values


Rows = Array | Table
