"""Prepare the fork server, from which local workers are forked, as the last of its imports.

Only the fork server imports this module (see `forkserver`). Importing it changes how the whole
process collects garbage and exits, so no other code may do so.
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
# Exit at once. The server holds the command's output open, and has nothing to clean up.
atexit.register(os._exit, 0)
