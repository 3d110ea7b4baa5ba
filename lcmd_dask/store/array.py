"""The bytes of zarr chunks and shards, and the metadata that describes them to other readers.

A shard is an index and then its chunks, each compressed and ending in a CRC-32C. An array without
shards has a file for each chunk, which is not compressed.

Zarr arrays whose every chunk is checked as it is read.

They are read and written here and not through zarr-python: that is several times faster (see
docs/architecture.md), and a missing chunk is an error where zarr would return fill values.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import groupby, product
from math import prod
from typing import Any

import google_crc32c
import numpy as np
from numcodecs import VLenUTF8, blosc

from lcmd_dask.errors import LcmdError
from lcmd_dask.filesystem import Folder, MissingFileError, thread_map
from lcmd_dask.ranges import floor_power_of_two, split_batches
from lcmd_dask.store import worker_cache
from lcmd_dask.store.worker_cache import PAGE_BYTES, is_worth_caching
from lcmd_dask.tuning import TUNING

TEXT_DTYPE = "string"
_ABSENT = np.uint64(2**64 - 1)
_LEVEL = 5
_WORTHWHILE = 0.8
_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_CRC = {"name": "crc32c"}

# As zarr does: Blosc's own threads share one context for the whole process.
blosc.use_threads = False

_FETCHED_AT_ONCE = 16 << 20

# Is given a band's place among those that are read, and its values, which it must copy.
_Use = Callable[[int, np.ndarray], None]


class ChecksumError(Exception):
    """The bytes are not those that were written."""


def _sealed(body: Any) -> bytes:
    checksum = google_crc32c.value(np.frombuffer(body, np.uint8))
    return b"".join([body, checksum.to_bytes(4, "little")])


def _opened(data: memoryview) -> memoryview:
    body, checksum = data[:-4], int.from_bytes(data[-4:], "little")
    if not body or google_crc32c.value(np.frombuffer(body, np.uint8)) != checksum:
        raise ChecksumError
    return body


def round_mantissa(values: np.ndarray, bits: int | None) -> np.ndarray:
    """Float32 values that are not negative, with so many bits of fraction and zeros after them."""
    if bits is None:
        return values
    exact, step = np.asarray(values, np.float32).view(np.uint32), 1 << (23 - bits)
    near = (exact + np.uint32(step // 2)) & np.uint32(2**32 - step)
    # The largest value, which pads lists, would become infinity.
    return np.minimum(near, np.finfo(np.float32).max.view(np.uint32), out=near).view(np.float32)


def encode_uncompressed_chunk(chunk: np.ndarray) -> bytes:
    return _sealed(VLenUTF8().encode(chunk) if chunk.dtype.hasobject else chunk.reshape(-1).data)


def _compressed(chunk: np.ndarray, level: int = _LEVEL) -> bytes:
    if chunk.dtype.hasobject:
        return _sealed(blosc.compress(VLenUTF8().encode(chunk), b"lz4", level, blosc.NOSHUFFLE))
    return _sealed(blosc.compress(chunk.reshape(-1), b"lz4", level, blosc.BITSHUFFLE))


def decode_chunk(data: memoryview, compressed: bool, out: np.ndarray) -> None:
    """Raises `ValueError` for a sound chunk of another size."""
    body = _opened(data)
    if compressed and int.from_bytes(body[12:16], "little") != len(body):
        raise ValueError("Blosc would read past the end")
    if out.dtype.hasobject:
        out[:] = VLenUTF8().decode(blosc.decompress(body) if compressed else body)
    elif not compressed:
        out[:] = np.frombuffer(body, out.dtype).reshape(out.shape)
    elif int.from_bytes(body[4:8], "little") == out.nbytes:
        blosc.decompress(body, out)
    else:
        raise ValueError("Blosc would fill a part of the chunk")


def shard_index_range(room: int) -> range:
    """Where the index of a shard with `room` for so many chunks lies."""
    return range(16 * room + 4)


def encode_shard(values: Sequence[np.ndarray], room: int) -> bytes:
    """Numbers that hardly compress are only wrapped, as they are then read four times as fast."""
    first = _compressed(values[0])
    worth = values[0].dtype.hasobject or len(first) < _WORTHWHILE * values[0].nbytes
    chunks = [first, *(_compressed(chunk, _LEVEL * worth) for chunk in values[1:])]
    index, lengths = np.full((room, 2), _ABSENT, "<u8"), [len(chunk) for chunk in chunks]
    index[: len(chunks), 0] = np.cumsum([len(shard_index_range(room)), *lengths[:-1]])
    index[: len(chunks), 1] = lengths
    return b"".join([_sealed(index.reshape(-1).data), *chunks])


def decode_shard_index(index: memoryview) -> np.ndarray:
    """The offset and the length of each chunk that a shard has room for."""
    return np.frombuffer(_opened(index), "<u8").reshape(-1, 2)


def chunk_byte_ranges(entries: np.ndarray, numbers: np.ndarray | None = None) -> list[range]:
    """Where some chunks of a shard lie, or all that it has."""
    listed = entries[entries[:, 0] != _ABSENT if numbers is None else numbers].tolist()
    if any(start + length >= 1 << 40 for start, length in listed):
        raise ChecksumError
    return [range(start, start + length) for start, length in listed]


def codec_metadata(dtype: str, chunks: Sequence[int], sharded: bool) -> list[dict[str, Any]]:
    """The `codecs` of an array's zarr.json."""
    text = dtype == TEXT_DTYPE
    encoding: dict[str, Any] = {"name": "vlen-utf8", "configuration": {}} if text else _BYTES
    if not sharded:
        return [encoding, _CRC]
    compression = {
        "cname": "lz4",
        "clevel": _LEVEL,
        "shuffle": "noshuffle" if text else "bitshuffle",
        "typesize": 1 if text else np.dtype(dtype).itemsize,
        "blocksize": 0,
    }
    sharding = {
        "chunk_shape": chunks,
        "codecs": [encoding, {"name": "blosc", "configuration": compression}, _CRC],
        "index_codecs": [_BYTES, _CRC],
        "index_location": "start",
    }
    return [{"name": "sharding_indexed", "configuration": sharding}]


class CorruptStoreError(LcmdError):
    """A chunk is missing or fails its checksum."""


def _overlaps(span: range, size: int) -> Iterator[tuple[int, slice, slice]]:
    for index in range(span.start // size, -(-span.stop // size)):
        low, high = max(span.start, at := index * size), min(span.stop, at + size)
        yield index, slice(low - at, high - at), slice(low - span.start, high - span.start)


def _changes(ascending: np.ndarray) -> np.ndarray:
    """Where each run of equal values begins, and the last ends."""
    marks = np.ones(len(ascending) + 1, bool)
    np.not_equal(ascending[1:], ascending[:-1], out=marks[1:-1])
    return marks.nonzero()[0]


def _unused(bands: list[np.ndarray | None], use: _Use) -> list[int]:
    """Uses the bands that are there, and returns the places of the others."""
    for place, band in enumerate(bands):
        if band is not None:
            use(place, band)
    return [place for place, band in enumerate(bands) if band is None]


@dataclass(frozen=True)
class StoreArray:
    """One zarr array of one or two dimensions, or a `window` of its rows, for reading.

    A file holds a shard of whole rows or, without `shards`, one chunk. Each must have one writer,
    who rounds the values to `bits`.
    """

    folder: Folder
    path: str
    shape: tuple[int, ...]
    dtype: str
    chunks: tuple[int, ...]
    shards: tuple[int, ...] | None = None
    window: range | None = None
    mantissa_bits: int | None = field(default=None, compare=False)

    @classmethod
    def from_layout(cls, folder: Folder, layout: Mapping[str, Any]) -> "StoreArray":
        shape, chunks, shards = (
            tuple(layout.get(key, ())) for key in ("shape", "chunks", "shards")
        )
        window = range(*layout["rows"])
        return cls(folder, layout["path"], shape, layout["dtype"], chunks, shards or None, window)

    def to_layout(self) -> dict[str, Any]:
        """How a generation's record names the array."""
        keys = ("path", "shape", "dtype", "chunks", *(["shards"] if self.shards else []))
        return {key: getattr(self, key) for key in keys} | {
            "rows": [self.rows.start, self.rows.stop]
        }

    def with_sharding(self) -> "StoreArray":
        """The same files, as shards of small chunks. The height of a sole file is rounded up."""
        height, *row = self.chunks
        # A lone number is as dear to pick as eight.
        small = floor_power_of_two(TUNING.chunk_bytes / (4 * max(prod(row), 8)), 1, height)
        return replace(self, chunks=(small, *row), shards=(-(-height // small) * small, *row))

    @property
    def rows(self) -> range:
        return range(self.shape[0]) if self.window is None else self.window

    def __len__(self) -> int:
        return len(self.rows)

    def slice_rows(self, rows: range) -> "StoreArray":
        return replace(self, window=self.rows[rows.start : rows.stop])

    @property
    def numpy_dtype(self) -> np.dtype:
        return np.dtype(object if self.dtype == TEXT_DTYPE else self.dtype)

    @property
    def row_bytes(self) -> int:
        return prod(self.shape[1:]) * self.numpy_dtype.itemsize

    @property
    def file_shape(self) -> tuple[int, ...]:
        return self.shards or self.chunks

    @property
    def _chunks_a_file(self) -> int:
        return self.file_shape[0] // self.chunks[0]

    def write_metadata(self) -> None:
        metadata = {
            "zarr_format": 3,
            "node_type": "array",
            "shape": self.shape,
            "data_type": self.dtype,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": self.file_shape}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": "" if self.dtype == TEXT_DTYPE else 0,
            "codecs": codec_metadata(self.dtype, self.chunks, bool(self.shards)),
        }
        self.folder.put_json(f"{self.path}/zarr.json", metadata)

    def file_key(self, position: tuple[int, ...]) -> str:
        return f"{self.path}/c.{'.'.join(map(str, position))}"

    def _files(self, *box: range) -> Iterator[tuple[tuple[int, ...], tuple, tuple]]:
        """For each file that meets a box: its position, and the overlap in it and in the box."""
        for axes in product(*map(_overlaps, box, self.file_shape)):
            position, in_file, in_box = zip(*axes, strict=True)
            yield position, in_file, in_box

    def file_positions(self) -> Iterator[tuple[int, ...]]:
        """The files that hold the rows."""
        return (overlap[0] for overlap in self._files(self.rows, *map(range, self.shape[1:])))

    def _padded(self, values: np.ndarray) -> np.ndarray:
        chunk = np.ascontiguousarray(values, self.numpy_dtype)
        if chunk.shape != self.chunks:
            chunk = np.full(self.chunks, "" if self.dtype == TEXT_DTYPE else 0, self.numpy_dtype)
            chunk[tuple(map(slice, values.shape))] = values
        return chunk

    def write(self, start: int, values: np.ndarray, column: int = 0) -> None:
        """Write whole files. A shard that is given too few rows lacks its last chunks."""
        box = [range(low, low + size) for low, size in zip((start, column), values.shape)]  # noqa: B905
        for span, size, length in zip(box, self.file_shape, self.shape, strict=True):
            if span.start % size or (not self.shards and span.stop % size and span.stop != length):
                raise AssertionError(f"{self.path}: {span} would share a file with another writer")

        def write_file(position: tuple[int, ...], _: tuple, in_box: tuple) -> None:
            own = round_mantissa(values[in_box], self.mantissa_bits)
            if self.shards:
                chunks = list(map(self._padded, split_batches(own, self.chunks[0])))
                shard = encode_shard(chunks, self._chunks_a_file)
                worker_cache.write_behind(self.folder, self.file_key(position), shard)
            else:
                self.folder.put(
                    self.file_key(position), encode_uncompressed_chunk(self._padded(own))
                )

        thread_map(write_file, self._files(*box), self.folder.is_remote)

    @contextmanager
    def _reading(self, position: tuple[int, ...]) -> Iterator[str]:
        key = self.file_key(position)
        try:
            yield key
        except MissingFileError as error:
            cause = "the chunk is missing (damage, or its generation was pruned)"
            raise CorruptStoreError(f"{self.folder.url}/{key}: {cause}") from error
        except ChecksumError as error:
            raise CorruptStoreError(f"{self.folder.url}/{key}: the chunk is damaged") from error

    def verify_file(self, position: tuple[int, ...]) -> None:
        """Read all of a file, and from no cache."""
        chunk = np.empty(self.chunks, self.numpy_dtype)
        with self._reading(position) as key:
            spans = [range(len(data := self.folder.get(key)))]
            if self.shards:
                index = data[: len(shard_index_range(self._chunks_a_file))]
                spans = chunk_byte_ranges(decode_shard_index(index))
            if not spans or spans[-1].stop != len(data):
                raise ChecksumError
            for span in spans:
                decode_chunk(data[span.start : span.stop], bool(self.shards), chunk)

    def _read_tiles(self, box: list[range], out: np.ndarray) -> None:
        def read_tile(position: tuple[int, ...], in_file: tuple, in_box: tuple) -> None:
            tile = np.empty(self.chunks, self.numpy_dtype)
            with self._reading(position) as key:
                decode_chunk(self.folder.get(key), False, tile)
            out[in_box] = tile[in_file]

        thread_map(read_tile, self._files(*box), self.folder.is_remote)

    def _fetch(self, key: str, shard: int, numbers: np.ndarray) -> list[memoryview]:
        """Some chunks of a shard, as they are stored."""
        # The chunks' own numbers leave the negative ones free.
        (entries,) = worker_cache.get_cached_chunks(self.folder, self.path, [~shard])
        if entries is None:
            room, size = self._chunks_a_file, self.file_shape[0] * self.row_bytes
            # One wait in place of two or more, where most of the shard will be wanted.
            whole = (
                2 * len(numbers) > room
                or self.shape[0] * self.row_bytes <= TUNING.small_array_bytes
            )
            ahead = min(size + PAGE_BYTES, _FETCHED_AT_ONCE) if whole else 0
            (index,) = worker_cache.read_byte_ranges(
                self.folder, key, [shard_index_range(room)], ahead
            )
            worker_cache.cache_chunk(
                self.folder, self.path, ~shard, entries := decode_shard_index(index)
            )
        return worker_cache.read_byte_ranges(self.folder, key, chunk_byte_ranges(entries, numbers))

    def _read_bands(self, ascending: np.ndarray, shares: np.ndarray, use: _Use) -> None:
        """`use` each numbered band: all the columns of a chunk's rows, `shares` of them wanted."""
        height, room, bands = self.chunks[0], self._chunks_a_file, ascending.tolist()
        shape, dtype = (height, *self.shape[1:]), self.numpy_dtype

        def read_tiles(place: int) -> None:
            rows = range(bands[place] * height, (bands[place] + 1) * height)
            self._read_tiles([rows, *map(range, shape[1:])], band := np.empty(shape, dtype))
            use(place, band)

        def read_shard(shard: int, places: list[int]) -> None:
            scratch = np.empty(shape, dtype)
            with self._reading((shard, *[0] * len(shape[1:]))) as key:
                found = self._fetch(key, shard, ascending[places] % room)
                for place, data in zip(places, found, strict=True):
                    band = np.empty(shape, dtype) if worth[place] else scratch
                    decode_chunk(data, True, band)
                    use(place, band)
                    if band is not scratch:
                        worker_cache.cache_chunk(self.folder, self.path, bands[place], band)

        if not self.shards:
            thread_map(read_tiles, zip(range(len(bands))), self.folder.is_remote)
            return
        # All that is at hand goes first, or what is read would push it out before its turn.
        if missing := _unused(worker_cache.get_cached_chunks(self.folder, self.path, bands), use):
            worth = is_worth_caching(shares, self.shape[0] * self.row_bytes).tolist()
            for batch in split_batches(missing, _FETCHED_AT_ONCE // (height * self.row_bytes) + 1):
                shards = groupby(batch, lambda place: bands[place] // room)
                worker_cache.read_shards(
                    self.folder, read_shard, ((n, [*own]) for n, own in shards)
                )

    def read(self, rows: range | None = None, columns: range | None = None) -> np.ndarray:
        span = self.rows if rows is None else self.rows[rows.start : rows.stop]
        box = [span, *(range(width) if columns is None else columns for width in self.shape[1:])]
        if not (self.shards and span):
            values = np.empty([len(each) for each in box], self.numpy_dtype)
            if values.size:
                self._read_tiles(box, values)
            return values
        first, skipped = divmod(span.start, self.chunks[0])
        bands = np.arange(first, -(-span.stop // self.chunks[0]))
        out = np.empty((len(bands), *self.chunks), self.numpy_dtype)
        self._read_bands(bands, np.ones(len(bands)), out.__setitem__)
        values = out.reshape(-1, *self.shape[1:])[skipped : skipped + len(span)]
        return values if columns is None else values[:, columns.start : columns.stop].copy()

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Any rows, in any order. Each chunk is read once."""
        values = np.empty((len(rows), *self.shape[1:]), self.numpy_dtype)
        if not len(rows):
            return values
        height = self.chunks[0]
        order = np.argsort(rows, kind="stable") if (rows[1:] < rows[:-1]).any() else None
        rising = rows if order is None else rows[order]
        if rising[0] < 0 or rising[-1] >= len(self):
            raise IndexError(f"{self.path}: has no rows from {rising[0]} to {rising[-1]}")
        numbers, within = np.divmod(rising + np.int64(self.rows.start), height)
        ends = (changes := _changes(numbers)).tolist()

        def pick(place: int, band: np.ndarray) -> None:
            part = slice(ends[place], ends[place + 1])
            if order is None:
                band.take(within[part], 0, values[part], "clip")
            else:
                values[order[part]] = band[within[part]]

        self._read_bands(numbers[changes[:-1]], (changes[1:] - changes[:-1]) / height, pick)
        return values
