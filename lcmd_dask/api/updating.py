"""`update`: bring a store up to date with its collection."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from lcmd_dask.api.index import Index, published
from lcmd_dask.clustering.keeping import Keeper
from lcmd_dask.compute.resources import ClientLike, Resources
from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Folder, Location
from lcmd_dask.ingest.opening import open_additions, open_items
from lcmd_dask.inputs.attributes import by_id, read_attributes, with_attributes
from lcmd_dask.inputs.collection import with_id_column
from lcmd_dask.inputs.sources import is_location
from lcmd_dask.inputs.tables import listed_ids
from lcmd_dask.store import Snapshot
from lcmd_dask.updates import compaction
from lcmd_dask.updates.diff import check_offer
from lcmd_dask.updates.updater import Updater

log = logging.getLogger(__name__)


def _ids_to_remove(remove: Any) -> list[str]:
    listed: Any = () if remove is None else remove
    return [str(item) for item in (listed_ids(listed) if is_location(listed) else listed)]


def _known_attributes(base: Snapshot, attributes: Any) -> Mapping[str, Any]:
    if attributes is None:
        return {}
    kept = ", ".join(base.attributes) or "none"
    if is_location(attributes) and base.attributes:
        return read_attributes(attributes, list(base.attributes))
    if not isinstance(attributes, Mapping) or attributes.keys() - base.attributes.keys():
        raise LcmdError(
            f"{base.folder.url}: an update takes values for the store's attributes ({kept}): "
            "to keep others, use `lcmd index --attribute` or a job file"
        )
    return attributes


def _of_rows(base: Snapshot, name: str, values: Any) -> tuple[np.ndarray, np.ndarray]:
    if not isinstance(values, Mapping):
        raise LcmdError(f"attributes: without inputs, give {name} as a mapping from ids to values")
    ids, texts = by_id(name, values)
    if len(absent := ids[(rows := base.rows_of(ids)) < 0]):
        log.warning(f"{name}: {len(absent):,} ids are not in the store, such as {absent[0]!r}")
    return rows[rows >= 0], texts[rows >= 0]


def update(
    store: Location,
    inputs: Any = None,
    *,
    add: Any = None,
    remove: Iterable[Any] | Location | None = None,
    ids: Any = None,
    id_column: str | None = None,
    attributes: Mapping[str, Any] | Location | None = None,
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
    attributes
        New values for the store's attributes, where the inputs lack those columns: as for
        `index`, or a table with ids. Without inputs, only the ids that it names change.
    patch
        Write what is new for the other items' lists as a patch, which readers apply, and do not
        rewrite those lists. Without it, an update leaves no patches.
    force
        Allow more than half of the items to be removed.
    id_column, strict, client, workers, memory_limit, performance_report
        As for `index`.
    """
    whole, ids = inputs is not None, with_id_column(ids, id_column)
    if whole == (add is not None or remove is not None) and (whole or attributes is None):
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
    given, assigned = _known_attributes(base, attributes), {}
    if collection:
        first_id = 0 if whole else base.record["next_id"] or 0
        collection = with_attributes(collection, base.attributes, given, ids, first_id)
    elif add is None:
        assigned = {name: _of_rows(base, name, values) for name, values in given.items()}
    unwanted = _ids_to_remove(remove)
    with Resources(client, workers, memory_limit, performance_report).connect() as available:
        if collection:
            check_offer(base, collection, available.capacity)
        runner = available.start(reads=collection.reads if collection else (), writes=base.folder)
        keeper = Keeper(runner, base)
        updater = Updater(runner, base, collection, force, keeper, patch)
        number = updater.run(whole, unwanted, assigned)
    if keeper.failure:
        log.warning(f"{store}: has lost its clusters, as clustering failed: {keeper.failure}")
    return published(store, number)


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
        return published(store, base.number)
    with Resources(client, workers, memory_limit).connect() as available:
        number = compaction.compact(available.start(reads=(), writes=base.folder), base)
    return published(store, number)
