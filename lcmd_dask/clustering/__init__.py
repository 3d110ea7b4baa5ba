"""Cluster vectors and stores.

Start with elsc.py, which runs the five steps of ELSC and names the module that holds each one.
methods.py clusters a store by ELSC, a graph cut or affinity propagation. incremental.py keeps a
store's clusters current as the store is updated.
"""
