"""Every kind of input behind one interface, for builds and for queries.

A build: check the inputs, copy them into a new generation, rank them, and publish.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any, Protocol

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.filesystem import Folder
from lcmd_dask.io.sources import ArrayInput
from lcmd_dask.lcmd.presets import get_preset
from lcmd_dask.limits import check_memory
from lcmd_dask.neighbours.items import IngestedItems, IngestedMeasure, PendingItems
from lcmd_dask.pipeline.changes import values_digest
from lcmd_dask.pipeline.collection import Collection, ImageInput
from lcmd_dask.pipeline.plan import make_plan
from lcmd_dask.pipeline.store_inputs import collection_record
from lcmd_dask.pipeline.vector_input import ArrayReader
from lcmd_dask.runtime.blocks import BuildContext
from lcmd_dask.runtime.executor import Runner
from lcmd_dask.settings import Settings
from lcmd_dask.store import Draft, Snapshot, schema
from lcmd_dask.store.transaction import open_draft

log = logging.getLogger(__name__)

# In the client: its share of the tasks and of the files that are published.
_BYTES_AN_ITEM = 12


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
    from lcmd_dask.pipeline.image_input import ImageReader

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


def check_item_count(origin: str, count: int) -> None:
    if count < 2:
        raise LcmdError(f"{origin}: a ranking needs at least 2 items, not {count}")


@contextmanager
def build_generation(
    runner: Runner, collection: Collection, folder: Folder, settings: Settings, after: int
) -> Iterator[tuple[Draft, Snapshot]]:
    """Lock the store and write the generation after number `after`, for the block to publish."""
    check_memory(collection.origin, collection.count, _BYTES_AN_ITEM, "start it on a larger host")
    plan = make_plan(collection.count, collection.measures, settings, runner.capacity)
    readers = [make_input_reader(each).validate(runner, plan.block) for each in collection.inputs]
    identity = [
        [each.identity for each in readers],
        collection.ids and collection.ids.digest,
        asdict(settings),
        {n: [a.type.record(), values_digest(a.texts)] for n, a in collection.attributes.items()},
    ]
    with open_draft(folder, identity, after) as draft:
        context = BuildContext(runner, draft, settings, plan.count, plan.block, plan.halo_bytes)
        items = ingest_collection(context, collection, readers)
        check_item_count(collection.origin, items.count)
        next_id = items.count if collection.ids is None else None
        yield (
            draft,
            build_index_tables(context, items).with_changes(
                **collection_record(collection) | {"next_id": next_id}
            ),
        )


def build_index_tables(context: BuildContext, items: IngestedItems) -> Snapshot:
    """From ingested items to all the tables of an index, for a build or a rebuild."""
    settings, measures = context.settings, [each.measure for each in items.inputs]
    plan = make_plan(items.count, measures, settings, context.runner.capacity)
    context = replace(context, n_rows=plan.count, block_size=plan.block, halo_bytes=plan.halo_bytes)
    built = get_preset(settings).build(context, items, plan)
    return items.snapshot.with_changes(built.tables, **built.record).with_changes(
        items=plan.count,
        top=plan.top,
        settings=asdict(settings),
        plan=asdict(plan),
        drift=0,
        patches=0,
    )


def publish_snapshot(runner: Runner, draft: Draft, snapshot: Snapshot) -> int:
    stages = {name: asdict(cost) for name, cost in runner.costs.items()}
    return draft.publish(snapshot.record | {"stages": stages}, snapshot.tables).number
