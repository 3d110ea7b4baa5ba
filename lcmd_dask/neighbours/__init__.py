"""Find each item's nearest neighbours under the joint distance.

A build compares all pairs (exact.py), searches an inverted-file index (ivf.py, approximate.py), or
imports lists (imported.py). order.py stores neighbours close together, and search.py serves
queries.
"""
