"""The public functions and classes, which `lcmd_dask` exports and the commands call.

These modules check a caller's arguments, start the workers, and translate between the ids that
users know and the row numbers of a store. The work itself is done in the packages below.
"""
