"""The bytes of zarr chunks and shards, and the metadata that describes them to other readers.

A shard is an index and then its chunks, each compressed and ending in a CRC-32C. An array without
shards has a file for each chunk, which is not compressed.
"""

from collections.abc import Sequence
from typing import Any

import google_crc32c
import numpy as np
from numcodecs import VLenUTF8, blosc

TEXT_DTYPE = "string"
_ABSENT = np.uint64(2**64 - 1)
_LEVEL = 5
_WORTHWHILE = 0.8
_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_CRC = {"name": "crc32c"}

# As zarr does: Blosc's own threads share one context for the whole process.
blosc.use_threads = False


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
