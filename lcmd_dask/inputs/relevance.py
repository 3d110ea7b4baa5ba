"""A retrieval benchmark's ground truth: the items that each query should find, or may."""

import json
from dataclasses import dataclass, field
from typing import Any

from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Location
from lcmd_dask.inputs.files import open_text, suffix
from lcmd_dask.inputs.list_files import QUERY_HEADINGS, RESULT_HEADINGS
from lcmd_dask.inputs.sources import is_location
from lcmd_dask.inputs.tables import composed, read_columns
from lcmd_dask.inputs.text_heads import NUMBER

# The words of Oxford and Paris, and of their revisited forms under the Medium protocol.
_GRADES = {
    **dict.fromkeys(("relevant", "positive", "good", "ok", "easy", "hard", "yes", "true"), 1),
    **dict.fromkeys(("irrelevant", "negative", "no", "false"), 0),
    **dict.fromkeys(("ignored", "ignore", "junk", "unclear"), -1),
}
_GRADE_HEADINGS = ("relevance", "relevant", "rel", "grade", "judgement", "judgment", "label")


@dataclass(frozen=True)
class Truth:
    """`ignored` items are taken out of a list before it is scored."""

    relevant: set[str] = field(default_factory=set)
    ignored: set[str] = field(default_factory=set)


def _grade(text: str, origin: str) -> float:
    if (word := text.strip().lower()) in _GRADES:
        return _GRADES[word]
    if NUMBER.fullmatch(text):
        return float(text.replace(",", "."))
    raise LcmdError(f"{origin}: the relevance {text!r} is not relevant, ignored or a number")


def _table_entries(location: Location) -> list[tuple[str, str, str]]:
    headings = {"query": QUERY_HEADINGS, "item": RESULT_HEADINGS}
    queries, items, grades = read_columns(location, headings, {"relevance": _GRADE_HEADINGS})
    grades = ["relevant"] * len(items) if grades is None else grades
    return list(zip(queries, items, grades, strict=True))


def _mapping_entries(truth: Any, origin: str) -> list[tuple[str, str, str]]:
    """A list of queries numbers them from 0, as `lcmd query` does."""
    entries = []
    for query, lists in truth.items() if hasattr(truth, "items") else enumerate(truth):
        for kind, items in lists.items() if hasattr(lists, "items") else [("relevant", lists)]:
            if kind == "bbx":  # The revisited benchmarks keep each query's crop here.
                continue
            if isinstance(items, str) or not hasattr(items, "__iter__"):
                raise LcmdError(f"{origin}: the {kind} items of query {query!r} are not a list")
            entries += [(str(query), str(item), kind) for item in items]
    return entries


def read_truth(truth: Any) -> dict[str, Truth]:
    """From a table (query, item, relevance), or from JSON or a mapping of queries to lists."""
    origin = str(truth) if is_location(truth) else "truth"
    if is_location(truth) and suffix(truth) == ".json":
        with open_text(truth) as text:
            whole = text.whole()
            try:
                truth = json.loads(whole)
            except (ValueError, RecursionError) as error:
                raise LcmdError(f"{origin}: not JSON: {error}") from error
        if not isinstance(truth, dict | list):
            raise LcmdError(f"{origin}: must map each query to its relevant and ignored items")
    entries = _table_entries(truth) if is_location(truth) else _mapping_entries(truth, origin)
    found: dict[str, Truth] = {}
    for query, item, text_grade in entries:
        own, item = found.setdefault(composed(query), Truth()), composed(item)
        if grade := _grade(text_grade, origin):
            (own.relevant if grade > 0 else own.ignored).add(item)
        if item in own.relevant and item in own.ignored:
            raise LcmdError(f"{origin}: {item!r} is both relevant to {query!r} and ignored")
    if not any(own.relevant for own in found.values()):
        raise LcmdError(f"{origin}: no query has a relevant item")
    return found
