"""A guard against a deadlock in Python 3.11.

Dask's profiler calls `sys._current_frames`, which holds the lock on the list of threads. If the
garbage collector runs meanwhile, and another thread starts or ends, the process hangs for good.
Tasks that read a bucket start many threads.
"""

import gc
import sys
import threading
from types import FrameType

_current_frames, _turn = sys._current_frames, threading.RLock()


def _without_collection() -> dict[int, FrameType]:
    with _turn:
        enabled = gc.isenabled()
        gc.disable()
        try:
            return _current_frames()
        finally:
            if enabled:
                gc.enable()


def patch_current_frames() -> None:
    if sys.version_info < (3, 12):
        sys._current_frames = _without_collection
