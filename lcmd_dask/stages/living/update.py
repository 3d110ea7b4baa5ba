"""An update in place of a rebuild: new rows are appended, and removed ones marked."""

from dataclasses import replace

import numpy as np

from lcmd_dask.stages.living.arriving import Intake
from lcmd_dask.stages.living.changes import Changes
from lcmd_dask.stages.living.growth import append_features, append_lists, filled
from lcmd_dask.stages.living.merging import merge_lists
from lcmd_dask.stages.living.recall import RecallCheck
from lcmd_dask.stages.work import Work
from lcmd_dask.store.arrays import TEXT
from lcmd_dask.store.contents import MATRICES, Contents

_NEW_BLOCK = 512


def input_places(contents: Contents, changes: Changes, items: np.ndarray) -> np.ndarray:
    """Where each old row, and then each of the offered `items`, stands in the input order."""
    places, old_rows = contents["input_rows"].read(), changes.old_rows
    if changes.whole:
        places[old_rows[old_rows >= 0]] = np.flatnonzero(old_rows >= 0)
        return np.concatenate([places, items])
    offered = np.where(old_rows < 0, places.max() + np.cumsum(old_rows < 0), places[old_rows])
    return np.concatenate([places, offered[items]])


def update_in_place(
    work: Work, base: Contents, changes: Changes, intake: Intake | None
) -> Contents:
    """The next generation, unpublished. `work` is over the rows of `base`."""
    stale = [
        name for name in base.record["tables"] if name in MATRICES or name.startswith("measure-")
    ]
    contents = base.without(stale).replacing({}, items=changes.items_after(base))
    if len(changes.dropped):
        contents = contents.appending({"removed": filled(work, "removed", changes.dropped)})
    items = np.empty(0, np.int64)
    if intake and len(intake.items):
        new = replace(work, count=len(intake.items), block=min(_NEW_BLOCK, len(intake.items)))
        contents, order = append_features(new, contents, intake.features)
        items, texts = intake.items[order], {"ids": changes.ids[intake.items], **intake.columns}
        contents = contents.appending(
            {name: filled(new, name, values[order], TEXT) for name, values in texts.items()}
        )
    places = input_places(base, changes, items)
    if not np.array_equal(places[: base.rows], base["input_rows"].read()):
        contents = contents.replacing({"input_rows": filled(work, "input_rows", places)})
    elif len(items):
        contents = contents.appending(
            {"input_rows": filled(work, "input_rows", places[base.rows :])}
        )
    if not len(items):
        return merge_lists(work, contents, {})
    check = RecallCheck.of(work, contents, len(items)) if "cell_centres" in contents else None
    contents, offers = append_lists(new, check.tuned(contents) if check else contents, work.block)
    contents = merge_lists(work, contents, offers)
    return check.measured(contents) if check else contents
