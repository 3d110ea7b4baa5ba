"""Unsupervised re-ranking, fusion and clustering of large image collections."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lcmd_dask.errors import BusyError, LcmdError, TransientError
from lcmd_dask.settings import Plan

if TYPE_CHECKING:
    from lcmd_dask.api.cluster import cluster
    from lcmd_dask.api.cluster_result import Clustering
    from lcmd_dask.api.estimators import ELSC, Dictionary
    from lcmd_dask.api.index import Index
    from lcmd_dask.api.indexing import compact, dry_run, index, update
    from lcmd_dask.api.maintenance import generations, prune, rollback, verify
    from lcmd_dask.api.matches import Matches
    from lcmd_dask.api.nightly import run
    from lcmd_dask.api.query_evaluation import evaluate_queries
    from lcmd_dask.api.rerank import rerank, rerank_distances

__all__ = [
    "ELSC",
    "BusyError",
    "Clustering",
    "Dictionary",
    "Index",
    "LcmdError",
    "Matches",
    "Plan",
    "TransientError",
    "cluster",
    "compact",
    "dry_run",
    "evaluate_queries",
    "generations",
    "index",
    "prune",
    "rerank",
    "rerank_distances",
    "rollback",
    "run",
    "update",
    "verify",
]

# Loaded on first use, so that `lcmd --help` and each worker import only what they need.
_HOMES = {
    "cluster": ("cluster",),
    "cluster_result": ("Clustering",),
    "estimators": ("ELSC", "Dictionary"),
    "index": ("Index",),
    "indexing": ("compact", "dry_run", "index", "update"),
    "maintenance": ("generations", "prune", "rollback", "verify"),
    "matches": ("Matches",),
    "nightly": ("run",),
    "query_evaluation": ("evaluate_queries",),
    "rerank": ("rerank", "rerank_distances"),
}


def __getattr__(name: str) -> Any:
    for home in (home for home, names in _HOMES.items() if name in names):
        return getattr(import_module(f"{__name__}.api.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
