"""Every kind of input behind one interface, for builds and for queries."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.compute.runner import Runner
from lcmd_dask.ingest.collection import Collection, ImageInput
from lcmd_dask.ingest.features import Ingested, Items, Prepared
from lcmd_dask.ingest.vectors import ArrayReader
from lcmd_dask.io.sources import ArrayInput
from lcmd_dask.store import Snapshot, schema

log = logging.getLogger(__name__)


class Reader(Protocol):
    def checked(self, runner: Runner, block: int) -> "Reader":
        """Refuse bad values before anything is written."""

    @property
    def identity(self) -> Any:
        """All that the ingested rows depend on, as JSON."""

    def ingest(self, context: BuildContext, items: Ingested) -> Ingested:
        """Write the input into the draft, and add its measures to the items'."""

    def query_rows(self, snapshot: Snapshot, size: int) -> Iterator[dict[str, np.ndarray]]:
        """By measure, the rows of `size` items at a time; NaN where an item has none."""


def reader_of(given: ArrayInput | ImageInput) -> Reader:
    if isinstance(given, ArrayInput):
        return ArrayReader(given)
    # Imported here, so that a collection of vectors never loads OpenCV.
    from lcmd_dask.ingest.images import ImageReader

    return ImageReader(given)


def ingest(context: BuildContext, collection: Collection, readers: Sequence[Reader]) -> Items:
    """The items that have at least one measure. Each measure knows how many of them lack it."""
    ids, items = collection.ids, Ingested(collection.count, context.empty.replacing(digests=[]))
    for reader in readers:
        items = reader.ingest(context, items)
    tables = schema.attribute_tables(collection.attributes)
    types = {name: own.type.record() for name, own in collection.attributes.items()}
    snapshot = items.snapshot.replacing(attributes=tables, attribute_types=types)
    items = replace(items, snapshot=snapshot)
    items = items.adding(**{tables[name]: own.texts for name, own in collection.attributes.items()})
    if not (usable := items.usable()).all():
        items, ids = items.only(np.flatnonzero(usable)), ids and ids[usable]
    return replace(items, inputs=tuple(map(_counted, items.inputs))).stored(context, ids)


def _counted(given: Prepared) -> Prepared:
    if (rows := given.item_rows) is None:
        return given
    if missing := int((rows < 0).sum()):
        log.warning(
            f"{missing:,} of {len(rows):,} items lack {given.measure.name}, "
            "and are ranked by their other measures"
        )
    in_order = np.array_equal(rows, np.arange(given.array.shape[0]))
    measure = replace(given.measure, missing=missing)
    return Prepared(measure, given.array, None if in_order else rows)
