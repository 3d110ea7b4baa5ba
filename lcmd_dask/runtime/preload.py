"""Imported by the workers' template process alone, after all else: see `forking`."""

import atexit
import gc
import os

import distributed  # noqa: F401
from numba.core.registry import cpu_target

# Numba does this before it loads the first kernel.
cpu_target.target_context.refresh()
# A worker's collections would otherwise walk, and so copy, every page that it shares.
gc.freeze()
# The template holds the command's output open, and has nothing to put in order.
atexit.register(os._exit, 0)
