"""`index`: from inputs to a published store.

`update`: bring a store up to date with its collection.
"""

import inspect
import logging
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, ParamSpec

from lcmd_dask.api.arguments import validate_arguments
from lcmd_dask.api.index import Index, open_published_index
from lcmd_dask.clustering.incremental import ClusterUpdater
from lcmd_dask.errors import LcmdError
from lcmd_dask.filesystem import Folder, Location
from lcmd_dask.images.archives import KnownImages
from lcmd_dask.io.column_mapping import ReadOptions
from lcmd_dask.io.columns import id_array, read_id_set
from lcmd_dask.io.matching import KeyTargets
from lcmd_dask.limits import format_size, validate_integer
from lcmd_dask.pipeline import compaction
from lcmd_dask.pipeline.build import build_generation, check_item_count, publish_snapshot
from lcmd_dask.pipeline.collection import (
    Collection,
    ReadHistory,
    check_measure_names,
    combine_id_arguments,
    open_collection,
)
from lcmd_dask.pipeline.diff import check_update_size, respell_ids_as_stored
from lcmd_dask.pipeline.item_attributes import (
    attach_attributes,
    attach_update_attributes,
    parse_build_attributes,
    parse_update_attributes,
    resolve_attribute_assignments,
)
from lcmd_dask.pipeline.plan import make_plan
from lcmd_dask.pipeline.store_inputs import open_additions, open_update_items
from lcmd_dask.pipeline.update import StoreUpdater
from lcmd_dask.runtime.executor import Capacity
from lcmd_dask.runtime.workers import ClientLike, Resources
from lcmd_dask.settings import SETTING_FIELDS, Plan, Settings
from lcmd_dask.store import Snapshot
from lcmd_dask.store.generations import newest_generation_number, require_writable_store
from lcmd_dask.store.transaction import count_unfinished_bytes

log = logging.getLogger(__name__)

P = ParamSpec("P")


def check_weights(collection: Collection, weights: Mapping[str, float]) -> None:
    names = [measure.name for measure in collection.measures]
    check_measure_names("weights", weights, names)
    if not any(weights.get(name, 1) for name in names):
        raise LcmdError("`weights`: every measure has weight 0")


def _images_in(store: Location) -> Iterator[tuple[str, str, str]]:
    """Yield the images of the store that a build replaces, if there is one that can be read."""
    with suppress(LcmdError):
        yield from Snapshot.open(Folder.at(store)).iter_image_files()


def _opened(given: Mapping[str, Any]) -> tuple[Collection, Settings]:
    """From the arguments of `index`, by name."""
    opening = {name: given[name] for name in ("inputs", "metric", "measures", "strict")}
    ids = combine_id_arguments(given["ids"], given["id_column"])
    attributes, first_row = parse_build_attributes(given["attributes"]), given["first_row"]
    first_row = None if first_row is None else validate_integer("first_row", first_row, 0, 1)
    options = ReadOptions(attributes=list(attributes), first_row=first_row)
    earlier = ReadHistory(known_images=KnownImages(partial(_images_in, given["out"]), relist=True))
    collection = open_collection(**opening, ids=ids, options=options, history=earlier)
    collection = attach_attributes(collection, attributes, ids)
    names, weights = [measure.name for measure in collection.measures], given["weights"]
    if weights is not None and not isinstance(weights, Mapping):
        if len(weights) != len(names):
            raise LcmdError(f"{len(weights)} weights were given for {len(names)} measures")
        weights = dict(zip(names, weights, strict=True))
    check_weights(collection, weights or {})
    return collection, Settings(
        weights=weights or {}, **{name: given[name] for name in SETTING_FIELDS}
    )


def make_checked_plan(
    collection: Collection, folder: Folder, settings: Settings, capacity: Capacity
) -> Plan:
    check_item_count(collection.origin, collection.count)
    plan = make_plan(collection.count, collection.measures, settings, capacity)
    if folder.local_path:
        existing = next(
            path for path in (folder.local_path, *folder.local_path.parents) if path.exists()
        )
        free = shutil.disk_usage(existing).free
        if free < plan.disk and (free := free + count_unfinished_bytes(folder)) < plan.disk:
            remedy = "use `mode='candidates'`" if plan.mode == "exact" else "choose another `out`"
            raise LcmdError(
                f"{folder.url}: the job needs {format_size(plan.disk)} of disk "
                f"and {format_size(free)} is free: {remedy}"
            )
    log.info(plan)
    return plan


@validate_arguments
def index(
    inputs: Any,
    out: Location,
    *,
    metric: str | Mapping[str, str] | None = None,
    measures: str | Sequence[str] | None = None,
    strict: bool = False,
    weights: Mapping[str, float] | Sequence[float] | None = None,
    ids: Any = None,
    id_column: str | None = None,
    attributes: Any = None,
    first_row: int | None = None,
    preset: str = Settings.preset,
    top: int = Settings.top,
    mode: str = Settings.mode,
    candidates: int | None = Settings.candidates,
    reverse: bool = Settings.reverse,
    neighbours: int | None = Settings.neighbours,
    steps: int | None = Settings.steps,
    alpha: float | None = Settings.alpha,
    initial_neighbours: int | None = Settings.initial_neighbours,
    rank_threshold: int = Settings.rank_threshold,
    seed: int = Settings.seed,
    client: ClientLike = None,
    workers: int | None = None,
    memory_limit: int | str | None = None,
    performance_report: Location | None = None,
) -> Index:
    """Fuse and re-rank one or more measures of the same items, and open the result.

    Parameters
    ----------
    inputs
        A measure, a list of measures, or a mapping from names to measures. A measure is a
        NumPy, zarr or Dask array, a DataFrame, an Arrow table or the path of a file: vectors of
        shape (n, d), or an (n, n) matrix. FILE:COLUMN picks the vectors of a table. One input may
        be images: a folder, a manifest (id, path), or tar, zip or Parquet files.
    out
        The store. If there is one already, it gains a generation.
    metric
        For all measures or by name: euclidean, cosine, cityblock, correlation, chi2 or hamming
        for vectors; precomputed or similarity for a matrix; neighbours for neighbour lists.
    measures
        How the images are compared: names such as "dinov2" or "colour". By default the best
        that are installed, for silhouettes or for photographs.
    strict
        Whether an image that cannot be used is an error. Otherwise it is skipped and listed.
    weights
        In order or by name, where a measure that is not named has weight 1. By default the
        `auto` preset learns them, and `paper` makes them equal.
    ids
        A name for each row, as a file, a list, an array, a Series or a table. By default the
        inputs' own, or the row numbers.
    id_column
        The column that has the ids: of the table of `ids` if there is one, or of the inputs.
    attributes
        What queries can be filtered by: the names of columns of the inputs or of the table of
        `ids`; or by name, values in any form that labels may have; or a table of ids and values.
    first_row
        Whether neighbour lists count the rows from 0 or from 1, if the lists do not show it.
    preset, top, mode, candidates, seed
        auto or paper; the length of each list; auto, exact or candidates; how many items nearby
        queries diffuse over; and the seed of every sample.
    reverse, neighbours, steps, alpha, initial_neighbours, rank_threshold
        The method's own constants, as for `lcmd index`. By default the preset's.
    client, workers, memory_limit
        A Dask client or a scheduler's address; or else how many local processes to start,
        and the memory of each. By default the current client, or this process's threads.
    performance_report
        An HTML file for Dask's performance report, where the job runs on worker processes.

    References
    ----------
    Luo, Shen, Zhang, van den Hengel, "Shape Similarity Analysis by Self-Tuning Locally
    Constrained Mixed-Diffusion", IEEE Transactions on Multimedia, 2012.
    """
    require_writable_store(folder := Folder.at(out))
    after = newest_generation_number(folder)
    collection, settings = _opened(locals())
    with Resources(client, workers, memory_limit, performance_report).connect() as available:
        make_checked_plan(collection, folder, settings, available.capacity)
        runner = available.start(reads=collection.read_locations, writes=folder)
        with build_generation(runner, collection, folder, settings, after) as built:
            number = publish_snapshot(runner, *built)
    return open_published_index(out, number)


def _planning(like: Callable[P, Index]) -> Callable[P, Plan]:
    """A function with the arguments of `index`, as editors and `help` see them too."""
    signature = inspect.signature(like)

    def dry_run(*args: P.args, **kwargs: P.kwargs) -> Plan:
        """What `index` would do with the same arguments: its `mode`, `memory` and `disk`."""
        (bound := signature.bind(*args, **kwargs)).apply_defaults()
        given = bound.arguments
        collection, settings = _opened(given)
        with Resources(given["client"], given["workers"], given["memory_limit"]).connect() as found:
            require_writable_store(folder := Folder.at(given["out"]))
            return make_checked_plan(collection, folder, settings, found.capacity)

    dry_run.__qualname__ = "dry_run"
    dry_run.__signature__ = signature.replace(return_annotation=Plan)  # type: ignore[attr-defined]
    return validate_arguments(dry_run)


dry_run = _planning(index)


@validate_arguments
def update(
    store: Location,
    inputs: Any = None,
    *,
    add: Any = None,
    remove: Any = None,
    ids: Any = None,
    id_column: str | None = None,
    attributes: Any = None,
    patch: bool = False,
    force: bool = False,
    strict: bool = False,
    client: ClientLike = None,
    workers: int | None = None,
    memory_limit: int | str | None = None,
    performance_report: Location | None = None,
) -> Index:
    """Publish the changes to a collection as a new generation, and open it.

    An update is approximate, and turns into a rebuild where that is better; `info()["change"]`
    says which it was. With nothing changed, nothing is written.

    Parameters
    ----------
    inputs
        The collection as it is now: an input for each of the store's measures, as for `index`.
    add
        Instead of `inputs`: only the new and the changed items.
    remove
        Instead of `inputs`: the ids to remove, in any form that `ids` may have. Text is a file.
    ids
        A name for each row of `inputs` or `add`, unless they have their own.
    attributes
        New values for the store's attributes, where the inputs lack those columns: as for
        `index`, or a table with ids. Without inputs, only the ids that it names change.
        A value that does not fit its attribute's type is refused.
    patch
        Write what is new for the other items' lists as a patch, which readers apply, and do not
        rewrite those lists. Without it, an update leaves no patches.
    force
        Allow more than half of the items to be removed.
    id_column, strict, client, workers, memory_limit, performance_report
        As for `index`.
    """
    whole, ids = inputs is not None, combine_id_arguments(ids, id_column)
    if whole == (add is not None or remove is not None) and (whole or attributes is None):
        raise LcmdError("give either the collection as it is now, or `add` and `remove`")
    base = Snapshot.open(Folder.at(store))
    if add is not None and not base.has_features:
        raise LcmdError(
            f"{store}: was made from a matrix or neighbour lists, so items cannot be added alone: "
            "give the whole collection"
        )
    collection = None
    if whole:
        collection = open_update_items(base, inputs, ids, strict=strict)
    elif add is not None:
        collection = open_additions(base, add, ids, strict)
    given = parse_update_attributes(base, attributes)
    assigned = resolve_attribute_assignments(base, given) if not whole and add is None else {}
    if collection:
        collection = attach_update_attributes(collection, base, given, ids, whole)
        collection = respell_ids_as_stored(collection, base)
    items = KeyTargets.from_lookup(base.ids_to_rows, base.n_items)
    unwanted = () if remove is None else id_array(read_id_set(remove, "remove", items)).tolist()
    with Resources(client, workers, memory_limit, performance_report).connect() as available:
        if collection:
            check_update_size(base, collection, available.capacity)
        runner = available.start(
            reads=collection.read_locations if collection else (), writes=base.folder
        )
        keeper = ClusterUpdater(runner, base)
        updater = StoreUpdater(runner, base, collection, force, keeper, patch)
        number = updater.run(whole, unwanted, assigned)
    if keeper.error:
        log.warning(f"{store}: has lost its clusters, as clustering failed: {keeper.error}")
    return open_published_index(store, number)


@validate_arguments
def compact(
    store: Location,
    *,
    client: ClientLike = None,
    workers: int | None = None,
    memory_limit: int | str | None = None,
) -> Index:
    """Fold a store's patches into its lists, as a new generation, and open it.

    No result changes. With no patches, nothing is written.

    Parameters
    ----------
    client, workers, memory_limit
        As for `index`.
    """
    if not (base := Snapshot.open(Folder.at(store))).n_patches:
        return open_published_index(store, base.number)
    with Resources(client, workers, memory_limit).connect() as available:
        number = compaction.compact_store(available.start(reads=(), writes=base.folder), base)
    return open_published_index(store, number)
