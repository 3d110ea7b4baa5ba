"""Clusters from a store's diffused lists."""
