"""Every kind of input behind one interface, for builds and for queries."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.compute.runner import Runner
from lcmd_dask.ingest.collection import Collection, ImageInput
from lcmd_dask.ingest.features import IngestedItems, IngestedMeasure, PendingItems
from lcmd_dask.ingest.vectors import ArrayReader
from lcmd_dask.io.sources import ArrayInput
from lcmd_dask.store import Snapshot, schema

log = logging.getLogger(__name__)


class InputReader(Protocol):
    def validate(self, runner: Runner, block: int) -> "InputReader":
        """Refuse bad values before anything is written."""

    @property
    def identity(self) -> Any:
        """All that the ingested rows depend on, as JSON."""

    def ingest(self, context: BuildContext, items: PendingItems) -> PendingItems:
        """Write the input into the draft, and add its measures to the items'."""

    def iter_query_blocks(self, snapshot: Snapshot, size: int) -> Iterator[dict[str, np.ndarray]]:
        """By measure, the rows of `size` items at a time; NaN where an item has none."""


def make_input_reader(given: ArrayInput | ImageInput) -> InputReader:
    if isinstance(given, ArrayInput):
        return ArrayReader(given)
    # Imported here, so that a collection of vectors never loads OpenCV.
    from lcmd_dask.ingest.images import ImageReader

    return ImageReader(given)


def ingest_collection(
    context: BuildContext, collection: Collection, readers: Sequence[InputReader]
) -> IngestedItems:
    """The items that have at least one measure. Each measure knows how many of them lack it."""
    ids, items = (
        collection.ids,
        PendingItems(collection.count, context.empty_snapshot.with_changes(digests=[])),
    )
    for reader in readers:
        items = reader.ingest(context, items)
    tables = schema.attribute_table_names(collection.attributes)
    types = {name: own.type.record() for name, own in collection.attributes.items()}
    snapshot = items.snapshot.with_changes(attributes=tables, attribute_types=types)
    items = replace(items, snapshot=snapshot)
    items = items.with_inputs(
        **{tables[name]: own.texts for name, own in collection.attributes.items()}
    )
    if not (usable := items.usable_mask()).all():
        items, ids = items.select(np.flatnonzero(usable)), ids and ids[usable]
    return replace(items, inputs=tuple(map(_counted, items.inputs))).write_to_draft(context, ids)


def _counted(given: IngestedMeasure) -> IngestedMeasure:
    if (rows := given.item_rows) is None:
        return given
    if missing := int((rows < 0).sum()):
        log.warning(
            f"{missing:,} of {len(rows):,} items lack {given.measure.name}, "
            "and are ranked by their other measures"
        )
    in_order = np.array_equal(rows, np.arange(given.array.shape[0]))
    measure = replace(given.measure, missing=missing)
    return IngestedMeasure(measure, given.array, None if in_order else rows)
