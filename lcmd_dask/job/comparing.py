"""Whether a store is what a job describes, so that an update will do."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from lcmd_dask.ingest.collection import Collection
from lcmd_dask.job.schema import Job
from lcmd_dask.measures.measure import Measure
from lcmd_dask.settings import Settings
from lcmd_dask.store import Snapshot


def _stored_names(job: Job, collection: Collection, last: Snapshot) -> dict[str, str]:
    """Listed files are matched in order, as by `update`, since a file's name may hold the date."""
    given, stored = (
        [m.name for m in each.measures if not m.of_images] for each in (collection, last)
    )
    if isinstance(job.inputs, dict) or len(given) != len(stored):
        return {}
    names = dict(zip(given, stored, strict=True))
    misplaced = any(name in stored and name != other for name, other in names.items())
    return {} if misplaced else names


def _identities(measures: Sequence[Measure], by_name: bool) -> list[tuple[Any, ...]]:
    """What an update cannot change. A job that names no image measures keeps the store's."""
    identities = [
        (m.name, m.metric, m.model, m.has_features and m.width)
        if by_name or not m.of_images
        else ()
        for m in measures
    ]
    return list(dict.fromkeys(identities))


def find_rebuild_reason(
    job: Job, collection: Collection, settings: Settings, last: Snapshot
) -> str | None:
    """Why the store is not what the job describes, if it is not."""
    names = _stored_names(job, collection, last)
    weights = {names.get(name, name): weight for name, weight in settings.weights.items()}
    wanted, stored = asdict(replace(settings, weights=weights)), last.record["settings"]
    if keys := [key for key, value in wanted.items() if stored.get(key) != value]:
        return f"the settings differ from the store's: {', '.join(keys)}"
    measures = [replace(m, name=names.get(m.name, m.name)) for m in collection.measures]
    by_name = bool(job.measures.images)
    if _identities(measures, by_name) != _identities(last.measures, by_name):
        return "the measures differ from the store's"
    return None
