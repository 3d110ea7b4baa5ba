"""`update`: bring a store up to date with its collection."""

import logging
from collections.abc import Iterable
from typing import Any

from lcmd_dask.api.index import Index
from lcmd_dask.clustering.keeping import Keeper
from lcmd_dask.compute.resources import ClientLike, Resources
from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Folder, Location
from lcmd_dask.ingest.opening import open_additions, open_items
from lcmd_dask.inputs.files import EmptyError
from lcmd_dask.inputs.sources import is_location
from lcmd_dask.inputs.tables import read_ids
from lcmd_dask.store import Snapshot
from lcmd_dask.updates import compaction
from lcmd_dask.updates.diff import check_offer
from lcmd_dask.updates.updater import Updater

log = logging.getLogger(__name__)


def _ids_to_remove(remove: Any) -> list[str]:
    listed: Any = () if remove is None else remove
    try:
        listed = list(read_ids(listed)) if is_location(listed) else listed
    except EmptyError:
        listed = ()
    return [str(item) for item in listed]


def update(
    store: Location,
    inputs: Any = None,
    *,
    add: Any = None,
    remove: Iterable[Any] | Location | None = None,
    ids: Any = None,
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
        Instead of `inputs`: the ids to remove, or a file that lists them.
    ids
        A name for each row of `inputs` or `add`, unless they have their own.
    patch
        Write what is new for the other items' lists as a patch, which readers apply, and do not
        rewrite those lists. Without it, an update leaves no patches.
    force
        Allow more than half of the items to be removed.
    strict, client, workers, memory_limit, performance_report
        As for `index`.
    """
    whole = inputs is not None
    if whole == (add is not None or remove is not None):
        raise LcmdError("give either the collection as it is now, or --add and --remove")
    base = Snapshot.open(Folder.at(store))
    if add is not None and not base.searchable:
        raise LcmdError(
            f"{store}: was made from a matrix or neighbour lists, so items cannot be added alone: "
            "give the whole collection"
        )
    collection = None
    if whole:
        collection = open_items(base, inputs, ids, strict=strict)
    elif add is not None:
        collection = open_additions(base, add, ids, strict)
    unwanted = _ids_to_remove(remove)
    with Resources(client, workers, memory_limit, performance_report).connect() as available:
        if collection:
            check_offer(base, collection, available.capacity)
        runner = available.start(reads=collection.reads if collection else (), writes=base.folder)
        keeper = Keeper(runner, base)
        number = Updater(runner, base, collection, force, keeper, patch).run(whole, unwanted)
    if keeper.failure:
        log.warning(f"{store}: has lost its clusters, as clustering failed: {keeper.failure}")
    return Index(store, generation=number)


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
    if not (base := Snapshot.open(Folder.at(store))).patches:
        return Index(store, generation=base.number)
    with Resources(client, workers, memory_limit).connect() as available:
        number = compaction.compact(available.start(reads=(), writes=base.folder), base)
    return Index(store, generation=number)
