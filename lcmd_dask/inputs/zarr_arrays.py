"""What a zarr array must be checked for before its rows are read."""

import json
import logging
import re
from collections import Counter
from itertools import pairwise
from typing import Any

from lcmd_dask.errors import LcmdError

log = logging.getLogger(__name__)

_CHUNK_KEY = re.compile(r"(?:c[./])?(\d+)[./](\d+)")
_GAPS_SHOWN = 3


def _rows_without_chunks(array: Any) -> list[range]:
    from zarr.core.sync import collect_aiterator

    (height, width), (count, columns) = array.shards or array.chunks, array.shape
    prefix = f"{array.path}/".lstrip("/")
    keys = collect_aiterator(array.store.list_prefix(prefix))
    chunks = (_CHUNK_KEY.fullmatch(key.removeprefix(prefix)) for key in keys)
    bands = Counter(int(c[1]) for c in chunks if c and int(c[2]) * width < columns)
    whole = sorted(band for band, present in bands.items() if present * width >= columns)
    gaps = pairwise([-1, *whole, count])
    return [rows for a, b in gaps if (rows := range(count)[(a + 1) * height : b * height])]


def check_zarr(array: Any, origin: str) -> None:
    codecs = {k: v for k, v in array.metadata.to_dict().items() if k != "attributes"}
    if "pickle" in json.dumps(codecs, default=str):
        raise LcmdError(f"{origin}: its chunks are pickled, and pickles are never loaded")
    if not all(array.chunks):
        raise LcmdError(f"{origin}: is damaged: its chunks have the shape {array.chunks}")
    # Not an error, because zarr does not write a chunk that holds only the fill value.
    if array.ndim == 2 and array.store.supports_listing and (gaps := _rows_without_chunks(array)):
        shown = ", ".join(f"{rows.start} to {rows.stop - 1}" for rows in gaps[:_GAPS_SHOWN])
        more = f" ({sum(map(len, gaps)):,} in all)" if len(gaps) > _GAPS_SHOWN else ""
        log.warning(
            f"{origin}: lacks chunks in rows {shown}{more}, which are read as {array.fill_value}"
        )
