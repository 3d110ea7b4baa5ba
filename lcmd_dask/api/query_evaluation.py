"""`evaluate_queries`: score unseen queries' results as retrieval benchmarks do."""

import logging
from typing import Any

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Location
from lcmd_dask.inputs.list_files import read_pairs
from lcmd_dask.inputs.relevance import Truth, read_truth
from lcmd_dask.inputs.tables import composed
from lcmd_dask.kernels.evaluation import CUTS

log = logging.getLogger(__name__)


def _query_figures(results: list[str], truth: Truth, top: int) -> dict[str, float]:
    kept = [item for item in dict.fromkeys(results) if item not in truth.ignored]
    ranks = np.flatnonzero([item in truth.relevant for item in kept]) + 1
    found = np.arange(1, len(ranks) + 1)
    precisions = found / ranks
    just_before = np.where(ranks > 1, (found - 1) / np.maximum(ranks - 1, 1), 1)
    cuts = [k for k in CUTS if k <= top]
    return {
        f"mAP@{top}": precisions.sum() / len(truth.relevant),
        f"trapezoid mAP@{top}": (precisions + just_before).sum() / 2 / len(truth.relevant),
        f"MRR@{top}": 1 / ranks[0] if len(ranks) else 0,
        **{f"P@{k}": (ranks <= k).sum() / k for k in cuts},
        **{f"Recall@{k}": float((ranks <= k).any()) for k in cuts},
    }


def _read_results(file: Location) -> dict[str, list[str]]:
    pairs = read_pairs([file], str(file))
    items = np.array([composed(item) for item in pairs.item_ids.to_pylist()], object)[pairs.items]
    lists = np.split(items, np.flatnonzero(np.diff(pairs.queries)) + 1)
    return dict(zip(map(composed, pairs.query_ids.to_pylist()), map(list, lists), strict=True))


def evaluate_queries(results: Location, truth: Any) -> dict[str, Any]:
    """Score queries' results against each query's relevant and ignored items.

    Parameters
    ----------
    results
        A CSV or Parquet file with the columns query, rank and item, as `lcmd query` writes.
    truth
        A CSV or Parquet file with the columns query, item and relevance; or a JSON file or
        a mapping, ``{query: {"relevant": [...], "ignored": [...]}}``.

    Returns
    -------
    The number of `queries` that have relevant items, how many of them are `unanswered` and
    so score 0, and the mean `figures` in percent. Ignored items are taken out of the lists
    first, and relevant items beyond a list's end count as never found.
    """
    wanted = {query: own for query, own in read_truth(truth).items() if own.relevant}
    lists = _read_results(results)
    unanswered = [query for query in wanted if query not in lists]
    if len(unanswered) == len(wanted):
        raise LcmdError(
            f"{results}: has no query of the ground truth: it has {next(iter(lists))!r}, and "
            f"the ground truth {unanswered[0]!r}"
        )
    if unanswered:
        log.warning(
            f"{results}: lacks {len(unanswered):,} queries, such as {unanswered[0]!r}; they score 0"
        )
    relevant = set[str]().union(*(own.relevant for own in wanted.values()))
    if all(relevant.isdisjoint(items) for items in lists.values()):
        log.warning(
            f"{results}: lists no item of the ground truth, whose ids are like {min(relevant)!r}"
        )
    top = max(map(len, lists.values()))
    each = [_query_figures(lists.get(query, []), own, top) for query, own in wanted.items()]
    figures = {name: float(100 * np.mean([one[name] for one in each])) for name in each[0]}
    return {"queries": len(wanted), "unanswered": len(unanswered), "figures": figures}
