"""Read and write the store's zarr arrays, and verify the checksum of every chunk that is read.

Most arrays are *sharded*. Each file, or shard, holds an index followed by small chunks of whole
rows, each compressed with Blosc and ending in a CRC-32C. The n × n matrices are *tiled* instead:
each file is one uncompressed chunk. In both kinds, a *band* is the rows of one chunk, with all
their columns.

The first half of this module encodes and decodes those bytes, and `StoreArray` maps rows to files.
We do not use zarr-python, because it is several times slower (see docs/architecture.md), and it
returns fill values for a missing chunk where we need an error.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import groupby, product
from math import ceil, prod
from typing import Any

import google_crc32c
import numpy as np
from numcodecs import VLenUTF8, blosc

from lcmd_dask.errors import LcmdError
from lcmd_dask.filesystem import Folder, MissingFileError, thread_map
from lcmd_dask.ranges import floor_power_of_two, split_batches
from lcmd_dask.store.worker_cache import (
    PAGE_BYTES,
    cache_chunk,
    get_cached_chunks,
    is_worth_caching,
    read_byte_ranges,
    read_shards,
    write_behind,
)
from lcmd_dask.tuning import TUNING

# zarr's data type for text of any length.
TEXT_DTYPE = "string"
# The offset and length that a shard's index gives for a chunk that the shard lacks.
_ABSENT_CHUNK = np.uint64(2**64 - 1)
# An index that points this far into a shard is corrupt.
_MAX_SHARD_BYTES = 1 << 40
# Blosc's level, from 0 (no compression) to 9.
_COMPRESSION_LEVEL = 5
# Numbers are compressed only if that brings them below this share of their size.
_MAX_COMPRESSED_SHARE = 0.8
# Bytes of chunks that are requested from storage at a time.
_MAX_FETCH_BYTES = 16 << 20
# Entries of an array's list of codecs.
_BYTES_CODEC = {"name": "bytes", "configuration": {"endian": "little"}}
_CRC_CODEC = {"name": "crc32c"}

# Receives a band's position among those requested, and its values, which it must copy.
_BandConsumer = Callable[[int, np.ndarray], None]

# Turn off Blosc's own threads, as zarr does, because they share one context for the whole process.
blosc.use_threads = False


class ChecksumError(Exception):
    """The bytes of a chunk or of a shard's index differ from those that were written."""


class CorruptStoreError(LcmdError):
    """A chunk or a record is missing or damaged. `key` is its file's key in the store, if known."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


def round_mantissa(values: np.ndarray, bits: int | None) -> np.ndarray:
    """Round non-negative float32 values to `bits` bits of fraction, or not at all for None.

    The bits that are dropped become zeros, which compress well.
    """
    if bits is None:
        return values
    exact = np.asarray(values, np.float32).view(np.uint32)
    step = 1 << (23 - bits)
    rounded = (exact + np.uint32(step // 2)) & np.uint32(2**32 - step)
    # The largest float32, which pads lists, must not round up to infinity.
    largest = np.finfo(np.float32).max.view(np.uint32)
    return np.minimum(rounded, largest, out=rounded).view(np.float32)


def _append_checksum(body: Any) -> bytes:
    checksum = google_crc32c.value(np.frombuffer(body, np.uint8))
    return b"".join([body, checksum.to_bytes(4, "little")])


def _strip_checksum(data: memoryview) -> memoryview:
    """Verify the CRC-32C at the end of `data`, and return the bytes before it."""
    body = data[:-4]
    checksum = int.from_bytes(data[-4:], "little")
    if not body or google_crc32c.value(np.frombuffer(body, np.uint8)) != checksum:
        raise ChecksumError
    return body


def _encode_uncompressed_chunk(chunk: np.ndarray) -> bytes:
    body = VLenUTF8().encode(chunk) if chunk.dtype.hasobject else chunk.reshape(-1).data
    return _append_checksum(body)


def _encode_compressed_chunk(chunk: np.ndarray, level: int) -> bytes:
    if chunk.dtype.hasobject:
        body = blosc.compress(VLenUTF8().encode(chunk), b"lz4", level, blosc.NOSHUFFLE)
    else:
        body = blosc.compress(chunk.reshape(-1), b"lz4", level, blosc.BITSHUFFLE)
    return _append_checksum(body)


def decode_chunk(data: memoryview, compressed: bool, out: np.ndarray) -> None:
    """Verify a stored chunk and decode it into `out`.

    Raises `ChecksumError` if the chunk is damaged, and `ValueError` if it has the wrong size.
    """
    body = _strip_checksum(data)
    # Blosc trusts its header, so check the decoded size (at byte 4) and the encoded size (at 12).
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


def _shard_index_bytes(chunks_per_shard: int) -> int:
    """Return the size of a shard's index: an offset and a length per chunk, and a checksum."""
    return 16 * chunks_per_shard + 4


def _encode_shard(chunks: Sequence[np.ndarray], chunks_per_shard: int) -> bytes:
    """Return the bytes of a shard that holds `chunks`, which need not fill it.

    If the first chunk's numbers hardly compress, the other chunks are stored uncompressed behind
    Blosc's header. They can then be read four times as fast.
    """
    first = _encode_compressed_chunk(chunks[0], _COMPRESSION_LEVEL)
    is_text = chunks[0].dtype.hasobject
    compresses = is_text or len(first) < _MAX_COMPRESSED_SHARE * chunks[0].nbytes
    level = _COMPRESSION_LEVEL if compresses else 0
    encoded = [first, *(_encode_compressed_chunk(chunk, level) for chunk in chunks[1:])]

    lengths = [len(data) for data in encoded]
    index = np.full((chunks_per_shard, 2), _ABSENT_CHUNK, "<u8")
    index[: len(encoded), 0] = np.cumsum([_shard_index_bytes(chunks_per_shard), *lengths[:-1]])
    index[: len(encoded), 1] = lengths
    return b"".join([_append_checksum(index.reshape(-1).data), *encoded])


def _decode_shard_index(data: memoryview) -> np.ndarray:
    """Return the offset and length of each chunk of a shard, with shape (chunks_per_shard, 2)."""
    return np.frombuffer(_strip_checksum(data), "<u8").reshape(-1, 2)


def _chunk_byte_ranges(index: np.ndarray, numbers: np.ndarray | None = None) -> list[range]:
    """Return the byte ranges of the numbered chunks of a shard, or of all that it holds."""
    selection = index[:, 0] != _ABSENT_CHUNK if numbers is None else numbers
    entries = index[selection].tolist()
    if any(offset + length >= _MAX_SHARD_BYTES for offset, length in entries):
        raise ChecksumError
    return [range(offset, offset + length) for offset, length in entries]


def _codec_metadata(dtype: str, chunks: Sequence[int], sharded: bool) -> list[dict[str, Any]]:
    """Return the `codecs` of an array's zarr.json, which tell other readers how to decode it."""
    is_text = dtype == TEXT_DTYPE
    encoding: dict[str, Any] = _BYTES_CODEC
    if is_text:
        encoding = {"name": "vlen-utf8", "configuration": {}}
    if not sharded:
        return [encoding, _CRC_CODEC]
    compression = {
        "cname": "lz4",
        "clevel": _COMPRESSION_LEVEL,
        "shuffle": "noshuffle" if is_text else "bitshuffle",
        "typesize": 1 if is_text else np.dtype(dtype).itemsize,
        "blocksize": 0,
    }
    sharding = {
        "chunk_shape": chunks,
        "codecs": [encoding, {"name": "blosc", "configuration": compression}, _CRC_CODEC],
        "index_codecs": [_BYTES_CODEC, _CRC_CODEC],
        "index_location": "start",
    }
    return [{"name": "sharding_indexed", "configuration": sharding}]


def _axis_overlaps(span: range, file_size: int) -> Iterator[tuple[int, slice, slice]]:
    """Split a span of one axis among files that each cover `file_size` indices.

    Yields each file's number, and the overlap as a slice of the file and as a slice of the span.
    """
    for number in range(span.start // file_size, ceil(span.stop / file_size)):
        file_start = number * file_size
        start = max(span.start, file_start)
        stop = min(span.stop, file_start + file_size)
        in_file = slice(start - file_start, stop - file_start)
        in_span = slice(start - span.start, stop - span.start)
        yield number, in_file, in_span


def _run_boundaries(ascending: np.ndarray) -> np.ndarray:
    """Return the start of each run of equal values, followed by the array's length."""
    is_boundary = np.ones(len(ascending) + 1, bool)
    np.not_equal(ascending[1:], ascending[:-1], out=is_boundary[1:-1])
    return is_boundary.nonzero()[0]


@dataclass(frozen=True)
class StoreArray:
    """A zarr array of one or two dimensions, or a read-only window of its rows.

    Parameters
    ----------
    folder, path
        The store, and the array's path in it.
    shape, dtype, chunks
        As in zarr. They describe the whole array, whatever the window.
    shards
        The shape of a file, or None if each chunk is a file. A file must have only one writer.
    window
        The rows that `read` and `take` see, or None for all.
    mantissa_bits
        The bits of fraction that `write` keeps, or None for all.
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
        """Open the array that an entry of a generation's record describes."""
        return cls(
            folder,
            layout["path"],
            shape=tuple(layout.get("shape", ())),
            dtype=layout["dtype"],
            chunks=tuple(layout.get("chunks", ())),
            shards=tuple(layout.get("shards", ())) or None,
            window=range(*layout["rows"]),
        )

    def to_layout(self) -> dict[str, Any]:
        """Return the entry that describes this array in a generation's record."""
        layout = {
            "path": self.path,
            "shape": self.shape,
            "dtype": self.dtype,
            "chunks": self.chunks,
        }
        if self.shards:
            layout["shards"] = self.shards
        return layout | {"rows": [self.rows.start, self.rows.stop]}

    def with_sharding(self) -> "StoreArray":
        """Return an array in which each of this one's chunks is a shard of smaller chunks.

        A shard's height is rounded up to a whole number of chunks. Only an array that fits in one
        file should need this, because other shards' heights are powers of two.
        """
        height, *row_shape = self.chunks
        # Size chunks as if rows had at least 8 values, because the overhead per row dominates.
        row_bytes = 4 * max(prod(row_shape), 8)
        chunk_height = floor_power_of_two(TUNING.chunk_bytes / row_bytes, 1, height)
        shard_height = ceil(height / chunk_height) * chunk_height
        return replace(self, chunks=(chunk_height, *row_shape), shards=(shard_height, *row_shape))

    @property
    def rows(self) -> range:
        """The rows of the whole array that lie in the window."""
        return range(self.shape[0]) if self.window is None else self.window

    def __len__(self) -> int:
        return len(self.rows)

    def slice_rows(self, rows: range) -> "StoreArray":
        """Return a window of the given rows, without reading them."""
        return replace(self, window=self.rows[rows.start : rows.stop])

    @property
    def numpy_dtype(self) -> np.dtype:
        """The type of the values in memory, which is `object` for text."""
        return np.dtype(object if self.dtype == TEXT_DTYPE else self.dtype)

    @property
    def row_bytes(self) -> int:
        """The size of a row in memory. For text, only the pointers count."""
        return prod(self.shape[1:]) * self.numpy_dtype.itemsize

    @property
    def file_shape(self) -> tuple[int, ...]:
        """The shape of the part of the array that one file holds."""
        return self.shards or self.chunks

    @property
    def _chunks_per_file(self) -> int:
        return self.file_shape[0] // self.chunks[0]

    @property
    def _fill_value(self) -> str | int:
        return "" if self.dtype == TEXT_DTYPE else 0

    def file_key(self, position: tuple[int, ...]) -> str:
        """Return the key of the file at a position in the array's grid of files."""
        return f"{self.path}/c.{'.'.join(map(str, position))}"

    def file_positions(self) -> Iterator[tuple[int, ...]]:
        """Yield the grid positions of the files that hold the window's rows."""
        overlaps = self._file_overlaps(self.rows, *map(range, self.shape[1:]))
        return (position for position, _, _ in overlaps)

    def _file_overlaps(self, *box: range) -> Iterator[tuple[tuple[int, ...], tuple, tuple]]:
        """Split a box, which is a range for each axis, among the files that it touches.

        Yields each file's position, and the overlap as slices of the file and of the box.
        """
        for axes in product(*map(_axis_overlaps, box, self.file_shape)):
            position, in_file, in_box = zip(*axes, strict=True)
            yield position, in_file, in_box

    def write_metadata(self) -> None:
        """Write the array's zarr.json, which other programs need in order to read it."""
        metadata = {
            "zarr_format": 3,
            "node_type": "array",
            "shape": self.shape,
            "data_type": self.dtype,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": self.file_shape}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": self._fill_value,
            "codecs": _codec_metadata(self.dtype, self.chunks, bool(self.shards)),
        }
        self.folder.put_json(f"{self.path}/zarr.json", metadata)

    def write(self, start: int, values: np.ndarray, column: int = 0) -> None:
        """Write `values` with their first entry at row `start` and at `column`.

        Files are written whole, so the values must begin at a file's boundary. A shard that is
        given too few rows lacks its last chunks.
        """
        corner = (start, column)[: values.ndim]
        box = [range(first, first + size) for first, size in zip(corner, values.shape, strict=True)]
        for span, file_size, length in zip(box, self.file_shape, self.shape, strict=True):
            ends_inside_tile = not self.shards and span.stop % file_size and span.stop != length
            if span.start % file_size or ends_inside_tile:
                raise AssertionError(f"{self.path}: {span} would share a file with another writer")

        def write_file(position: tuple[int, ...], _in_file: tuple, in_box: tuple) -> None:
            key = self.file_key(position)
            rounded = round_mantissa(values[in_box], self.mantissa_bits)
            if self.shards:
                chunks = list(map(self._pad_chunk, split_batches(rounded, self.chunks[0])))
                write_behind(self.folder, key, _encode_shard(chunks, self._chunks_per_file))
            else:
                self.folder.put(key, _encode_uncompressed_chunk(self._pad_chunk(rounded)))

        thread_map(write_file, self._file_overlaps(*box), self.folder.is_remote)

    def _pad_chunk(self, values: np.ndarray) -> np.ndarray:
        """Return `values` as a contiguous chunk of full size, as zarr requires even at an edge."""
        chunk = np.ascontiguousarray(values, self.numpy_dtype)
        if chunk.shape != self.chunks:
            chunk = np.full(self.chunks, self._fill_value, self.numpy_dtype)
            chunk[tuple(map(slice, values.shape))] = values
        return chunk

    def read(self, rows: range | None = None, columns: range | None = None) -> np.ndarray:
        """Read a range of rows and columns, by default all of them."""
        span = self.rows if rows is None else self.rows[rows.start : rows.stop]
        if not self.shards or not span:
            box = [span]
            if len(self.shape) == 2:
                box.append(range(self.shape[1]) if columns is None else columns)
            values = np.empty([len(axis) for axis in box], self.numpy_dtype)
            if values.size:
                self._read_tiles(box, values)
            return values
        first_band, n_skipped = divmod(span.start, self.chunks[0])
        bands = np.arange(first_band, ceil(span.stop / self.chunks[0]))
        out = np.empty((len(bands), *self.chunks), self.numpy_dtype)
        self._read_bands(bands, np.ones(len(bands)), out.__setitem__)
        values = out.reshape(-1, *self.shape[1:])[n_skipped : n_skipped + len(span)]
        return values if columns is None else values[:, columns.start : columns.stop].copy()

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Read the given rows, which may be in any order and may repeat. No chunk is read twice."""
        values = np.empty((len(rows), *self.shape[1:]), self.numpy_dtype)
        if not len(rows):
            return values
        order = np.argsort(rows, kind="stable") if (rows[1:] < rows[:-1]).any() else None
        ascending = rows if order is None else rows[order]
        if ascending[0] < 0 or ascending[-1] >= len(self):
            raise IndexError(f"{self.path}: has no rows from {ascending[0]} to {ascending[-1]}")
        height = self.chunks[0]
        bands, rows_in_band = np.divmod(ascending + np.int64(self.rows.start), height)
        boundaries = _run_boundaries(bands)
        starts = boundaries.tolist()

        def copy_rows(position: int, band: np.ndarray) -> None:
            part = slice(starts[position], starts[position + 1])
            if order is None:
                # The default mode, "raise", would copy the result through a buffer.
                band.take(rows_in_band[part], axis=0, out=values[part], mode="clip")
            else:
                values[order[part]] = band[rows_in_band[part]]

        shares = (boundaries[1:] - boundaries[:-1]) / height
        self._read_bands(bands[boundaries[:-1]], shares, copy_rows)
        return values

    def _read_bands(self, bands: np.ndarray, shares: np.ndarray, consume: _BandConsumer) -> None:
        """Pass the values of each band to `consume`, in any order and possibly on several threads.

        `bands` holds ascending band numbers. `shares` gives the share of each band's rows that the
        caller needs, which decides whether the worker caches the band.
        """
        numbers = bands.tolist()
        if not self.shards:
            self._read_tiled_bands(numbers, consume)
            return
        # Cached bands go first, or those that are fetched would evict them before their turn.
        missing = self._consume_cached_bands(numbers, consume)
        if not missing:
            return
        should_cache = is_worth_caching(shares, self.shape[0] * self.row_bytes).tolist()
        chunks_per_shard = self._chunks_per_file
        dtype = self.numpy_dtype

        def read_shard(shard: int, positions: list[int]) -> None:
            scratch = np.empty(self.chunks, dtype)
            with self._reading_file((shard, 0)[: len(self.shape)]) as key:
                encoded = self._fetch_chunks(key, shard, bands[positions] % chunks_per_shard)
                for position, data in zip(positions, encoded, strict=True):
                    band = np.empty(self.chunks, dtype) if should_cache[position] else scratch
                    decode_chunk(data, True, band)
                    consume(position, band)
                    if band is not scratch:
                        cache_chunk(self.folder, self.path, numbers[position], band)

        batch_size = _MAX_FETCH_BYTES // (self.chunks[0] * self.row_bytes) + 1
        for batch in split_batches(missing, batch_size):
            by_shard = groupby(batch, lambda position: numbers[position] // chunks_per_shard)
            calls = ((shard, list(positions)) for shard, positions in by_shard)
            read_shards(self.folder, read_shard, calls)

    def _consume_cached_bands(self, numbers: list[int], consume: _BandConsumer) -> list[int]:
        """Pass the bands in the worker's cache to `consume`, and return the others' positions."""
        missing = []
        for position, band in enumerate(get_cached_chunks(self.folder, self.path, numbers)):
            if band is None:
                missing.append(position)
            else:
                consume(position, band)
        return missing

    def _fetch_chunks(self, key: str, shard: int, numbers: np.ndarray) -> list[memoryview]:
        """Return the encoded bytes of the numbered chunks of one shard."""
        # Shard indices are cached under negative numbers, which no chunk has.
        index_number = -1 - shard
        (index,) = get_cached_chunks(self.folder, self.path, [index_number])
        if index is None:
            index = self._fetch_shard_index(key, len(numbers))
            cache_chunk(self.folder, self.path, index_number, index)
        return read_byte_ranges(self.folder, key, _chunk_byte_ranges(index, numbers))

    def _fetch_shard_index(self, key: str, n_chunks_needed: int) -> np.ndarray:
        """Read a shard's index, and prefetch its chunks if most of them will be needed.

        One request to object storage then takes the place of two or more.
        """
        mostly_needed = 2 * n_chunks_needed > self._chunks_per_file
        is_small = self.shape[0] * self.row_bytes <= TUNING.small_array_bytes
        prefetch_bytes = 0
        if mostly_needed or is_small:
            prefetch_bytes = min(self.file_shape[0] * self.row_bytes + PAGE_BYTES, _MAX_FETCH_BYTES)
        index_range = range(_shard_index_bytes(self._chunks_per_file))
        (data,) = read_byte_ranges(self.folder, key, [index_range], prefetch_bytes)
        return _decode_shard_index(data)

    def _read_tiled_bands(self, numbers: list[int], consume: _BandConsumer) -> None:
        """Pass each numbered band of an array without shards to `consume`."""
        height = self.chunks[0]

        def read_band(position: int, number: int) -> None:
            rows = range(number * height, (number + 1) * height)
            band = np.empty((height, *self.shape[1:]), self.numpy_dtype)
            self._read_tiles([rows, *map(range, self.shape[1:])], band)
            consume(position, band)

        thread_map(read_band, enumerate(numbers), self.folder.is_remote)

    def _read_tiles(self, box: list[range], out: np.ndarray) -> None:
        """Read a box of an array without shards into `out`."""

        def read_tile(position: tuple[int, ...], in_file: tuple, in_box: tuple) -> None:
            tile = np.empty(self.chunks, self.numpy_dtype)
            with self._reading_file(position) as key:
                decode_chunk(self.folder.get(key), False, tile)
            out[in_box] = tile[in_file]

        thread_map(read_tile, self._file_overlaps(*box), self.folder.is_remote)

    def verify_file(self, position: tuple[int, ...]) -> None:
        """Decode every chunk of a file, bypassing the caches.

        Raises `CorruptStoreError` if the file is missing or damaged, and `ValueError` if a chunk
        has the wrong size.
        """
        chunk = np.empty(self.chunks, self.numpy_dtype)
        with self._reading_file(position) as key:
            data = self.folder.get(key)
            if self.shards:
                index = _decode_shard_index(data[: _shard_index_bytes(self._chunks_per_file)])
                spans = _chunk_byte_ranges(index)
            else:
                spans = [range(len(data))]
            if not spans or spans[-1].stop != len(data):
                raise ChecksumError
            for span in spans:
                decode_chunk(data[span.start : span.stop], bool(self.shards), chunk)

    @contextmanager
    def _reading_file(self, position: tuple[int, ...]) -> Iterator[str]:
        """Yield a file's key, and report a missing or damaged file as `CorruptStoreError`."""
        key = self.file_key(position)
        try:
            yield key
        except MissingFileError as error:
            cause = "the chunk is missing (damage, or its generation was pruned)"
            raise CorruptStoreError(f"{self.folder.url}/{key}: {cause}", key) from error
        except ChecksumError as error:
            cause = "the chunk is damaged"
            raise CorruptStoreError(f"{self.folder.url}/{key}: {cause}", key) from error
