"""How far a store's lists have moved, which is all that can be told without labels."""

from typing import Any

import numpy as np

from lcmd_dask.kernels.lists import look_up_values
from lcmd_dask.neighbours.fusion import sample_rows
from lcmd_dask.store import Snapshot, schema
from lcmd_dask.store.generations import list_generations

LIST_CHANGE_NOTE = (
    "This is how much the lists have changed, and not their accuracy, which needs labels."
)
_SAMPLE = 2000
_CUTS = (1, 10, 100)


def _kept(lists: np.ndarray, earlier: np.ndarray) -> dict[str, float]:
    """The percentage of each list's first k that were among the first k of the `earlier` one."""
    top, figures = min(lists.shape[1], earlier.shape[1]), {}
    for k in sorted({min(k, top) for k in _CUTS}) if len(lists) else ():
        ours, theirs = (np.ascontiguousarray(each[:, :k], np.int32) for each in (lists, earlier))
        found = look_up_values(theirs + 1, np.ones(theirs.shape, np.float32), ours + 1)
        figures[f"kept@{k}"] = 100 * float((found > 0).mean())
    return figures


def _shown(snapshot: Snapshot, names: schema.ListTableNames, rows: np.ndarray) -> np.ndarray:
    return snapshot[names.rows].take(rows)[:, : min(snapshot.top, max(_CUTS))]


def measure_list_changes(snapshot: Snapshot) -> dict[str, Any]:
    live = np.flatnonzero(snapshot.live_mask())
    rows = live[sample_rows(len(live), _SAMPLE, 0)]
    lists, previous = _shown(snapshot, schema.RANKS, rows), None
    if numbers := [n for n in list_generations(snapshot.folder) if n < snapshot.number]:
        earlier = Snapshot.read(snapshot.folder, numbers[-1])
        both = (then := earlier.ids_to_rows(snapshot.rows_to_ids(rows))) >= 0
        renumbered = earlier.ids_to_rows(snapshot.rows_to_ids(lists[both].ravel()))
        theirs = _shown(earlier, schema.RANKS, then[both])
        kept = _kept(renumbered.reshape(lists[both].shape), theirs)
        previous = {"generation": earlier.number, "sampled": int(both.sum()), "figures": kept}
    return {
        "items": snapshot.n_items,
        "input": {
            "sampled": len(rows),
            "figures": _kept(lists, _shown(snapshot, schema.NEIGHBOURS, rows)),
        },
        "previous": previous,
        "note": LIST_CHANGE_NOTE,
    }
