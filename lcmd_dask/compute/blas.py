"""One BLAS thread a task. More would compete with the other tasks, and round differently."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache

from threadpoolctl import ThreadpoolController

_turn, _limits, _holders = threading.Lock(), ExitStack(), 0


@lru_cache(maxsize=1)
def _libraries(_modules_loaded: int) -> ThreadpoolController:
    """Finding them takes milliseconds, and only an import brings another."""
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """The limit is the whole process's, so the last thread to leave is the one that lifts it."""
    global _holders
    with _turn:
        libraries = _libraries(len(sys.modules))
        if any(library.num_threads != 1 for library in libraries.lib_controllers):
            _limits.enter_context(libraries.limit(limits=1))
        _holders += 1
    try:
        yield
    finally:
        with _turn:
            _holders -= 1
            if not _holders:
                _limits.close()
