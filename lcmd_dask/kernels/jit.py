"""Compile kernels with numba, and keep their machine code in a disk cache.

Two faults of numba's own cache are mended here.

A kernel's machine code includes that of the kernels that it calls, but numba checks only the
kernel's own file for changes. Here, a change to any file of kernels that it imports, directly or
not, also makes it compile again.

Numba gives a new signature the first free file number, and writes its index before that file.
Two processes can therefore take one number for two signatures, and later runs load the wrong
machine code. Here, a file is named after its signature and written first. The worst that a race
can do is drop an entry from the index, and then that kernel is compiled once more.
"""

import hashlib
import logging
import re
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.runtime import rtsys

log = logging.getLogger(__name__)

# Sums may be reordered, which lets loops vectorise. NaN and infinity keep their meaning.
_FASTMATH = {"reassoc", "contract", "nsz", "arcp"}


_PACKAGE = Path(__file__).parents[1]
_PACKAGE_IMPORT = re.compile(rb"^from lcmd_dask\.([\w.]+) import", re.MULTILINE)


@cache
def _kernel_source(file: Path) -> bytes:
    """Return the source of a file that defines or supports kernels, or b"" for any other file."""
    source = file.read_bytes() if file.is_file() else b""
    if file.parent.name == "kernels" or b"from lcmd_dask.kernels.jit import" in source:
        return source
    return b""


def _digest(files: Iterable[Path]) -> str:
    sources = filter(None, map(_kernel_source, sorted(files)))
    return hashlib.sha256(b"\0".join(sources)).hexdigest()[:12]


@cache
def kernels_digest() -> str:
    """Hash the source of all kernels, to tell apart two builds that have one version number."""
    return _digest(_PACKAGE.rglob("*.py"))


@cache
def _dependency_digest(file: Path) -> str:
    """Hash a file of kernels together with those that it imports, directly or not."""
    found = {file}
    pending = [file]
    while pending:
        for module in _PACKAGE_IMPORT.findall(_kernel_source(pending.pop())):
            imported = _PACKAGE.joinpath(*module.decode().split(".")).with_suffix(".py")
            if imported not in found:
                found.add(imported)
                pending.append(imported)
    return _digest(found)


@cache
def _log_compiling_once() -> None:
    log.info("compiling kernels on their first use; later runs start faster")


def log_if_kernels_uncompiled() -> None:
    """Say in this process that kernels will be compiled, because its workers' logs are not shown.

    Every job selects nearest neighbours, so the kernels of topk.py stand for all the others.
    """
    digest = _dependency_digest(Path(__file__).with_name("topk.py"))
    # Numba raises RuntimeError if it has no folder that it can write to.
    with suppress(RuntimeError):
        folder = Path(FunctionCache(enable_disk_cache).cache_path)
        if any(folder.glob(f"topk.*.{digest}-*.nbc")):
            return
    _log_compiling_once()


class _NamedFiles(IndexDataCacheFile):
    """One kernel's cache files, each named after the kernel's source and signature."""

    def load(self, key: Any) -> Any:
        data = super().load(key)
        if data is None:
            _log_compiling_once()
        return data

    def save(self, key: Any, data: Any) -> None:
        function = self._index_name.removesuffix(".nbi")
        _, digest = self._source_stamp
        current_prefix = f"{function}.{digest}-"
        signature = repr((key, self._version, self._source_stamp))
        name = f"{current_prefix}{hashlib.sha256(signature.encode()).hexdigest()[:16]}.nbc"
        # A full disk is no reason to fail: the kernel is in memory.
        with suppress(OSError):
            self._save_data(name, data)
            self._save_index(self._load_index() | {key: name})
            for file in Path(self._cache_path).glob(f"{function}.*.nbc"):
                if not file.name.startswith(current_prefix):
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
    files.__class__ = _NamedFiles
    source_file = Path(dispatcher.py_func.__code__.co_filename)
    files._source_stamp = (files._source_stamp, _dependency_digest(source_file))
    dispatcher._cache = compiled
    return dispatcher


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on first use, cache on disk, and run on one thread without the GIL."""
    return enable_disk_cache(
        numba.njit(nogil=True, fastmath=_FASTMATH, error_model="numpy")(function)
    )


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """An operation written in LLVM. Kernels call it without the definition's first argument."""
    return numba.extending.intrinsic(definition)
