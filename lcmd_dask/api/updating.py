"""`update`: bring a store up to date with its collection."""

import logging
from typing import Any

from lcmd_dask.api.arguments import validate_arguments
from lcmd_dask.api.index import Index, open_published_index
from lcmd_dask.clustering.keeping import ClusterUpdater
from lcmd_dask.compute.resources import ClientLike, Resources
from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Folder, Location
from lcmd_dask.ingest.attributes import (
    attach_update_attributes,
    parse_update_attributes,
    resolve_attribute_assignments,
)
from lcmd_dask.ingest.collection import combine_id_arguments
from lcmd_dask.ingest.opening import open_additions, open_update_items
from lcmd_dask.io.columns import id_array, read_id_set
from lcmd_dask.io.matching import KeyTargets
from lcmd_dask.store import Snapshot
from lcmd_dask.updates import compaction
from lcmd_dask.updates.diff import check_update_size, respell_ids_as_stored
from lcmd_dask.updates.updater import StoreUpdater

log = logging.getLogger(__name__)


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
        raise LcmdError("give either the collection as it is now, or --add and --remove")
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
