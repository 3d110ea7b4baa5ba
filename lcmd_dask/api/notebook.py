"""How a notebook shows an index."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

import numpy as np

from lcmd_dask.store import Snapshot, schema

_LISTS_SHOWN = 5
_ITEMS_SHOWN = 6


def _table(header: Sequence[str], rows: Iterable[Iterable[Any]]) -> str:
    def line(tag: str, cells: Iterable[Any]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(line("td", row) for row in rows)
    return f"<table><thead>{line('th', header)}</thead><tbody>{body}</tbody></table>"


def render_index_html(snapshot: Snapshot) -> str:
    """The settings, the measures, and the start of a few lists from across the store."""
    record, live = snapshot.record, np.flatnonzero(snapshot.live_mask())
    facts = [
        f"{record['items']:,} items",
        f"lists of {snapshot.top:,}",
        f"preset {snapshot.settings.preset}",
        f"{record['plan']['mode']} mode",
        f"generation {snapshot.number}",
    ]
    if skipped := record.get("skipped", {}).get("count"):
        facts.append(f"{skipped:,} files skipped")
    measures = ([m.name, m.metric, f"{m.weight:.3f}", m.missing] for m in snapshot.measures)
    rows = live[:: -(-len(live) // _LISTS_SHOWN)]
    shown = min(_ITEMS_SHOWN, snapshot.top)
    lists = np.column_stack([rows, snapshot[schema.RANKS.rows].take(rows)[:, :shown]])
    names = snapshot.rows_to_ids(lists)
    return (
        f"<div><b>Index</b> <code>{escape(snapshot.folder.url)}</code><p>{', '.join(facts)}</p>"
        + _table(["measure", "metric", "weight", "missing"], measures)
        + _table(["query", *map(str, range(1, shown + 1))], names)
        + "</div>"
    )
