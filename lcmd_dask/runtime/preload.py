"""Prepare the fork server, the process from which local workers are forked.

The server imports this module last (see `runtime.forkserver`). No other process may import it,
because it changes how the whole process collects garbage and exits.
"""

import atexit
import gc
import os

# Every worker needs this, and inherits it from the server.
import distributed  # noqa: F401

from lcmd_dask.runtime.workarounds import initialise_numba

initialise_numba()
# A worker's garbage collector would otherwise touch, and so copy, every page that it inherits.
gc.freeze()
# Skip Python's shutdown, during which the server would keep the command's output pipes open.
atexit.register(os._exit, 0)
