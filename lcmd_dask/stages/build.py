"""A build: check the inputs, copy them into a new generation, rank them, and publish."""

import hashlib
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from lcmd_dask.compute.resources import Capacity
from lcmd_dask.compute.runner import Runner
from lcmd_dask.errors import LcmdError
from lcmd_dask.inputs.collection import Collection, ImageInput
from lcmd_dask.plan import make_plan
from lcmd_dask.settings import Settings
from lcmd_dask.stages.geometry import Prepared
from lcmd_dask.stages.intake import copy_in, survey
from lcmd_dask.stages.pipeline import Tables, rank_collection
from lcmd_dask.stages.work import Work
from lcmd_dask.storage import Folder
from lcmd_dask.store.contents import Contents
from lcmd_dask.store.draft import Draft, drafting


def _digest(values: np.ndarray | None) -> str:
    return "" if values is None else hashlib.sha256(repr(values.tolist()).encode()).hexdigest()


def require_items(origin: str, count: int) -> None:
    if count < 2:
        raise LcmdError(f"{origin}: a ranking needs at least 2 items, not {count}")


def _images_identity(images: ImageInput | None) -> list[Any]:
    if images is None:
        return []
    columns = (images.files.paths, images.files.stamps, images.item_rows)
    return [*map(asdict, images.measures), *map(_digest, columns), images.place]


def _rank_with_images(
    work: Work,
    collection: Collection,
    others: list[Prepared],
    settings: Settings,
    capacity: Capacity,
) -> tuple[dict[str, Any], Tables]:
    # Imported here, so that a collection of vectors never loads OpenCV.
    from lcmd_dask.stages.images import take_images, without_empty_items

    assert collection.images and collection.ids is not None
    taken = take_images(work, collection.images, settings.seed)
    prepared = collection.images.among(others, taken.measures)
    prepared, items = without_empty_items(prepared, collection.count)
    require_items(collection.origin, len(items))
    plan = make_plan(len(items), [each.measure for each in prepared], settings, capacity)
    work = replace(work, count=len(items), block=plan.block, halo_bytes=plan.halo_bytes)
    record, tables = rank_collection(work, prepared, collection.ids[items], plan, settings)
    facts, kept = taken.keep(work.draft, items[tables["input_rows"].read()])
    return record | facts, tables | kept


def build(
    runner: Runner,
    collection: Collection,
    folder: Folder,
    settings: Settings,
    capacity: Capacity,
    after: int,
    finish: Callable[[Draft, Contents], Contents] | None = None,
) -> int:
    """Write and publish the generation that follows number `after`, and return its number.

    `finish` gives what to publish in place of the bare index.
    """
    inputs = collection.inputs
    plan = make_plan(collection.count, collection.measures, settings, capacity)
    surveys = [survey(runner, each.measure, each.source, plan.block) for each in inputs]
    identity = [
        [[asdict(measure), digest] for measure, digest in surveys],
        [_digest(collection.ids), *(_digest(each.item_rows) for each in inputs)],
        [each.source.stride for each in inputs],
        _images_identity(collection.images),
        asdict(settings),
    ]
    with drafting(folder, identity, after) as draft:
        work = Work(runner, draft, collection.count, plan.block, plan.halo_bytes)
        prepared = [
            Prepared(measure, copy_in(work, number, measure, each.source, digest), each.item_rows)
            for number, (each, (measure, digest)) in enumerate(zip(inputs, surveys, strict=True))
        ]
        if collection.images:
            record, tables = _rank_with_images(work, collection, prepared, settings, capacity)
        else:
            record, tables = rank_collection(work, prepared, collection.ids, plan, settings)
        record["digests"] = [digest for _, digest in surveys]
        contents = Contents(folder, draft.number, {"tables": {}}).replacing(tables, **record)
        return publish(runner, draft, finish(draft, contents) if finish else contents)


def publish(runner: Runner, draft: Draft, contents: Contents) -> int:
    stages = {name: asdict(cost) for name, cost in runner.costs.items()}
    return draft.publish(contents.record | {"stages": stages}, contents.tables).number
