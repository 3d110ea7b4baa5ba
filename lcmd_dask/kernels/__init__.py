"""Numerical building blocks that several packages share, most of them compiled with numba.

They are functions from arrays to arrays, and know nothing of Dask, zarr or the store.
"""
