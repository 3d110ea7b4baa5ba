"""Numba's disk cache, made safe for upgrades and for workers that compile at the same time.

A kernel's machine code includes that of the kernels that it calls, but numba checks only the
kernel's own file. Here a change to any kernel outdates them all.

Numba gives a new signature the first free file number, and writes its index before that file.
Two processes can so take one number for two signatures, and later runs load the wrong machine
code. Here a file is named after its signature and written first. The worst that a race can do is
drop an entry from the index, and that kernel is compiled once more.
"""

import hashlib
import logging
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.runtime import rtsys

from lcmd_dask.release import kernels_digest

log = logging.getLogger(__name__)


@cache
def _announce() -> None:
    log.info("compiling kernels on their first use; later runs start faster")


def log_if_kernels_uncompiled() -> None:
    """For a process whose workers would compile unheard."""
    with suppress(RuntimeError):
        if any(
            Path(FunctionCache(enable_disk_cache).cache_path).glob(f"*.{kernels_digest()}-*.nbc")
        ):
            return
    _announce()


class _NamedFiles(IndexDataCacheFile):
    def load(self, key: Any) -> Any:
        if (data := super().load(key)) is None:
            _announce()
        return data

    def save(self, key: Any, data: Any) -> None:
        function = self._index_name.removesuffix(".nbi")
        current = f"{function}.{kernels_digest()}-"
        signature = repr((key, self._version, self._source_stamp))
        name = f"{current}{hashlib.sha256(signature.encode()).hexdigest()[:16]}.nbc"
        # A full disk is no reason to fail: the kernel is in memory.
        with suppress(OSError):
            self._save_data(name, data)
            self._save_index(self._load_index() | {key: name})
            for file in Path(self._cache_path).glob(f"{function}.*.nbc"):
                if not file.name.startswith(current):
                    file.unlink()


class _Loader(FunctionCache):
    def load_overload(self, signature: Any, context: Any) -> Any:
        """Numba would first import all that it can compile, which machine code does not need."""
        rtsys.initialize(context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)


def enable_disk_cache(dispatcher: Any) -> Any:
    """Do for a compiled function what `cache=True` would."""
    try:
        compiled = _Loader(dispatcher.py_func)
    except RuntimeError:
        message = "no folder can be written, so kernels are compiled each time: set NUMBA_CACHE_DIR"
        warnings.warn(message, stacklevel=1)
        return dispatcher
    files = compiled._cache_file
    files.__class__, files._source_stamp = _NamedFiles, (files._source_stamp, kernels_digest())
    dispatcher._cache = compiled
    return dispatcher
