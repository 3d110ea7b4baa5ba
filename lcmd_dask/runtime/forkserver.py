"""Fork local workers from a template process that has done their imports once.

Python has one fork server a process, so only the `lcmd` command takes it. A library call starts
each worker afresh, as Dask does by default.
"""

import os
import signal
from multiprocessing import forkserver

WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # Dask's default hands freed memory back at once, and every block then faults it in again.
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
    "MALLOC_MMAP_THRESHOLD_": str(8 << 20),
    "MALLOC_ARENA_MAX": "1",
}

# The modules that workers will need. None forbids a template.
forkserver_preload: list[str] | None = None


def start_forkserver() -> bool:
    """Start the template, if one is allowed and none runs. It imports in the background."""
    if forkserver_preload is None:
        return False
    added = {name: value for name, value in WORKER_ENVIRONMENT.items() if name not in os.environ}
    os.environ.update(added)
    # Workers inherit this, so Ctrl-C reaches only the command, which then stops them in order.
    interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        forkserver.set_forkserver_preload([*forkserver_preload, f"{__package__}.preload"])
        forkserver.ensure_running()
    except OSError:
        # Its socket needs a temporary folder with a short path.
        return False
    finally:
        signal.signal(signal.SIGINT, interrupt)
        for name in added:
            del os.environ[name]
    return True
