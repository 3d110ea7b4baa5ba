"""A build: check the inputs, copy them into a new generation, rank them, and publish."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.compute.runner import Runner
from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Folder
from lcmd_dask.ingest.collection import Collection
from lcmd_dask.ingest.features import IngestedItems
from lcmd_dask.ingest.readers import ingest_collection, make_input_reader
from lcmd_dask.ingest.recording import collection_record
from lcmd_dask.ingest.vectors import values_digest
from lcmd_dask.lcmd.presets import get_preset
from lcmd_dask.limits import check_memory
from lcmd_dask.planning import make_plan
from lcmd_dask.settings import Settings
from lcmd_dask.store import Draft, Snapshot
from lcmd_dask.store.draft import open_draft

# In the client: its share of the tasks and of the files that are published.
_BYTES_AN_ITEM = 12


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
