"""A build: check the inputs, copy them into a new generation, rank them, and publish."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.compute.runner import Runner
from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Folder
from lcmd_dask.ingest.collection import Collection
from lcmd_dask.ingest.features import Items
from lcmd_dask.ingest.readers import ingest, reader_of
from lcmd_dask.ingest.recording import record_of
from lcmd_dask.ingest.vectors import values_digest
from lcmd_dask.lcmd.presets import preset_of
from lcmd_dask.limits import check_memory
from lcmd_dask.planning import make_plan
from lcmd_dask.settings import Settings
from lcmd_dask.store import Draft, Snapshot
from lcmd_dask.store.draft import drafting

# In the client: its share of the tasks and of the files that are published.
_BYTES_AN_ITEM = 12


def require_items(origin: str, count: int) -> None:
    if count < 2:
        raise LcmdError(f"{origin}: a ranking needs at least 2 items, not {count}")


@contextmanager
def building(
    runner: Runner, collection: Collection, folder: Folder, settings: Settings, after: int
) -> Iterator[tuple[Draft, Snapshot]]:
    """Lock the store and write the generation after number `after`, for the block to publish."""
    check_memory(collection.origin, collection.count, _BYTES_AN_ITEM, "start it on a larger host")
    plan = make_plan(collection.count, collection.measures, settings, runner.capacity)
    readers = [reader_of(each).checked(runner, plan.block) for each in collection.inputs]
    identity = [
        [each.identity for each in readers],
        collection.ids and collection.ids.digest,
        asdict(settings),
        {n: [a.type.record(), values_digest(a.texts)] for n, a in collection.attributes.items()},
    ]
    with drafting(folder, identity, after) as draft:
        context = BuildContext(runner, draft, settings, plan.count, plan.block, plan.halo_bytes)
        items = ingest(context, collection, readers)
        require_items(collection.origin, items.count)
        next_id = items.count if collection.ids is None else None
        yield draft, rank(context, items).replacing(**record_of(collection) | {"next_id": next_id})


def rank(context: BuildContext, items: Items) -> Snapshot:
    """From ingested items to all the tables of an index, for a build or a rebuild."""
    settings, measures = context.settings, [each.measure for each in items.inputs]
    plan = make_plan(items.count, measures, settings, context.runner.capacity)
    context = replace(context, count=plan.count, block=plan.block, halo_bytes=plan.halo_bytes)
    built = preset_of(settings).build(context, items, plan)
    return items.snapshot.replacing(built.tables, **built.record).replacing(
        items=plan.count,
        top=plan.top,
        settings=asdict(settings),
        plan=asdict(plan),
        drift=0,
        patches=0,
    )


def publish(runner: Runner, draft: Draft, snapshot: Snapshot) -> int:
    stages = {name: asdict(cost) for name, cost in runner.costs.items()}
    return draft.publish(snapshot.record | {"stages": stages}, snapshot.tables).number
