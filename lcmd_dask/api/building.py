"""`index`: from inputs to a published store."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from lcmd_dask.api.reader import Index
from lcmd_dask.compute.resources import Capacity, Resources
from lcmd_dask.errors import LcmdError
from lcmd_dask.inputs.collection import Collection, Ids, check_names, open_collection
from lcmd_dask.limits import size_text
from lcmd_dask.plan import Plan, make_plan
from lcmd_dask.settings import Settings
from lcmd_dask.stages.build import build, require_items
from lcmd_dask.storage import Folder, Location
from lcmd_dask.store.draft import unfinished_bytes
from lcmd_dask.store.generations import newest_number, require_writable

if TYPE_CHECKING:
    from distributed import Client

log = logging.getLogger(__name__)

Weights = Mapping[str, float] | Sequence[float] | None


def check_weights(collection: Collection, weights: Mapping[str, float]) -> None:
    names = [measure.name for measure in collection.measures]
    check_names("--weight", weights, names)
    if not any(weights.get(name, 1) for name in names):
        raise LcmdError("--weight: every measure has weight 0")


def _settings(collection: Collection, weights: Weights, options: Mapping[str, Any]) -> Settings:
    names = [measure.name for measure in collection.measures]
    if weights is not None and not isinstance(weights, Mapping):
        if len(weights) != len(names):
            raise LcmdError(f"{len(weights)} weights were given for {len(names)} measures")
        weights = dict(zip(names, weights, strict=True))
    check_weights(collection, weights or {})
    return Settings(weights=weights or {}, **options)


def checked_plan(
    collection: Collection, folder: Folder, settings: Settings, capacity: Capacity
) -> Plan:
    require_items(collection.origin, collection.count)
    plan = make_plan(collection.count, collection.measures, settings, capacity)
    if folder.local:
        existing = next(path for path in (folder.local, *folder.local.parents) if path.exists())
        free = shutil.disk_usage(existing).free
        if free < plan.disk and (free := free + unfinished_bytes(folder)) < plan.disk:
            remedy = "use --mode candidates" if plan.mode == "exact" else "choose another --out"
            raise LcmdError(
                f"{folder.url}: the job needs {size_text(plan.disk)} of disk "
                f"and {size_text(free)} is free: {remedy}"
            )
    log.info(plan)
    return plan


def dry_run(
    inputs: Any,
    out: Location,
    *,
    metric: str | Mapping[str, str] | None = None,
    measures: str | Sequence[str] | None = None,
    strict: bool = False,
    weights: Weights = None,
    ids: Ids = None,
    client: "Client | str | None" = None,
    workers: int | None = None,
    memory_limit: int | str | None = None,
    **options: Any,
) -> Plan:
    """What `index` would do with the same arguments: its `mode`, `memory` and `disk`."""
    collection = open_collection(inputs, metric, ids, measures, strict)
    settings = _settings(collection, weights, options)
    with Resources(client, workers, memory_limit).connect() as available:
        require_writable(folder := Folder.at(out))
        return checked_plan(collection, folder, settings, available.capacity)


def index(
    inputs: Any,
    out: Location,
    *,
    metric: str | Mapping[str, str] | None = None,
    measures: str | Sequence[str] | None = None,
    strict: bool = False,
    weights: Weights = None,
    ids: Ids = None,
    client: "Client | str | None" = None,
    workers: int | None = None,
    memory_limit: int | str | None = None,
    performance_report: Location | None = None,
    **options: Any,
) -> Index:
    """Fuse and re-rank one or more measures of the same items, and open the result.

    Parameters
    ----------
    inputs
        A measure, a list of measures, or a mapping from names to measures. A measure is a
        NumPy, zarr or Dask array or the path of a file: vectors of shape (n, d), or an
        (n, n) matrix. One input may be a folder of images, or a manifest (id, path).
    out
        The store. If there is one already, it gains a generation.
    metric
        For all measures or by name: euclidean, cosine, cityblock, correlation or chi2 for
        vectors; precomputed or similarity for a matrix; neighbours for neighbour lists.
    measures
        How the images are compared: names as for `lcmd index --measure`. By default the best
        that are installed, for silhouettes or for photographs.
    strict
        Whether an image that cannot be used is an error. Otherwise it is skipped and listed.
    weights
        In order or by name, where a measure that is not named has weight 1. By default the
        `auto` preset learns them, and `paper` makes them equal.
    ids
        A name for each row, or a file of them. By default the inputs' own, or the row numbers.
    client, workers, memory_limit
        A Dask client or a scheduler's address; or else how many local processes to start,
        and the memory of each. By default the current client, or this process's threads.
    performance_report
        An HTML file for Dask's performance report, where the job runs on worker processes.
    **options
        preset, top, mode, candidates, reverse, neighbours, steps, alpha, initial_neighbours,
        rank_threshold and seed, as for `lcmd index`.

    References
    ----------
    Luo, Shen, Zhang, van den Hengel, "Shape Similarity Analysis by Self-Tuning Locally
    Constrained Mixed-Diffusion", IEEE Transactions on Multimedia, 2012.
    """
    require_writable(folder := Folder.at(out))
    after = newest_number(folder)
    collection = open_collection(inputs, metric, ids, measures, strict)
    settings = _settings(collection, weights, options)
    with Resources(client, workers, memory_limit, performance_report).connect() as available:
        checked_plan(collection, folder, settings, available.capacity)
        runner = available.start(reads=collection.reads, writes=folder)
        number = build(runner, collection, folder, settings, available.capacity, after)
    return Index(out, generation=number)
