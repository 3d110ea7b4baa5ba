"""How every kernel is compiled."""

from collections.abc import Callable
from typing import Any

import numba

from lcmd_dask.kernels.cache import enable_disk_cache

# Sums may be reordered, which lets loops vectorise. NaN and infinity keep their meaning.
_FASTMATH = {"reassoc", "contract", "nsz", "arcp"}


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on first use, cache on disk, and run on one thread without the GIL."""
    return enable_disk_cache(
        numba.njit(nogil=True, fastmath=_FASTMATH, error_model="numpy")(function)
    )


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """An operation written in LLVM. Kernels call it without the definition's first argument."""
    return numba.extending.intrinsic(definition)
