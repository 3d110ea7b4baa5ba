"""Values that a program holds, such as tensors and open files, as plain ones."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lcmd_dask.errors import LcmdError

# Of one image's file.
MOST_BYTES = 1 << 30


def without_torch(value: Any) -> Any:
    """A tensor as an array, wherever it lies and whether or not it has a gradient."""
    if not (hasattr(value, "detach") and hasattr(value, "cpu")):
        return value
    tensor = value.detach().cpu()
    # NumPy has no bfloat16.
    return (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy()


def is_frame(value: Any) -> bool:
    """Whether it is a DataFrame, an Arrow table or the like, or a column of one."""
    signs = "iloc", "__arrow_c_stream__", "__arrow_c_array__"
    # xarray's arrays offer themselves to Arrow too, with a row for each value.
    return any(hasattr(value, name) for name in signs) and not hasattr(type(value), "dims")


def _file_bytes(file: Any) -> bytes:
    """From where the file stands."""
    if not isinstance(file.read(0), bytes):
        raise LcmdError("the file of an image must be opened in binary mode ('rb')")
    data = bytearray()
    while len(data) <= MOST_BYTES and (piece := file.read(1 << 20)):
        data += piece
    if len(data) > MOST_BYTES:
        raise LcmdError(f"the file is larger than {MOST_BYTES >> 30} GiB")
    return bytes(data)


def settled(value: Any) -> Any:
    """With tensors as arrays, open files as bytes and iterators as lists: it can be read twice."""
    if value is None or isinstance(value, np.ndarray | str) or is_frame(value):
        return value
    if isinstance(value, Mapping):
        return {name: settled(each) for name, each in value.items()}
    if hasattr(value, "read") and not hasattr(value, "shape"):
        return _file_bytes(value)
    if isinstance(value, list | tuple) or hasattr(value, "__next__"):
        listed = list(value)
        plain = set(map(type, listed)) <= {str, int, float}
        return listed if plain else list(map(settled, listed))
    return without_torch(value)
