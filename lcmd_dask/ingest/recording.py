"""What a store keeps of how its inputs were read, so that later ones are read alike."""

import hashlib
import json
from collections.abc import Iterator
from itertools import chain, compress, islice
from typing import Any

from lcmd_dask.inputs.collection import Collection
from lcmd_dask.inputs.packed_images import KnownMembers
from lcmd_dask.inputs.shards import ShardedSource
from lcmd_dask.store import Snapshot, schema

_, _SKIPPED_PATHS, _SKIPPED_STAMPS, _ = schema.SKIPPED


def shard_tokens(collection: Collection) -> list[str]:
    """For a sole input of shards: a digest of each one's file, columns and ids."""
    given, *others = collection.inputs
    if others or not isinstance(source := given.source, ShardedSource):
        return []
    if given.item_rows is not None or not given.measures[0].has_features:
        return []
    states = {stamp.origin: stamp.state for stamp in source.stamps}
    ids = iter(range(collection.count) if collection.ids is None else collection.ids)
    described = (
        [states[file], shard.reading.vector, list(islice(ids, shard.shape[0]))]
        for file, shard in zip(source.files, source.shards, strict=True)
    )
    return [hashlib.sha256(json.dumps(own).encode()).hexdigest()[:20] for own in described]


def record_of(collection: Collection) -> schema.Record:
    """For the whole of a collection. The names of a matrix's columns are its ids, and not kept."""
    readings: dict[str, Any] = {
        each.measure.name: each.source.reading.record()
        | ({} if each.measure.has_features else {"vector": []})
        for each in collection.arrays
    }
    account = list(collection.account)
    return {"read": account, "readings": readings, "shards": shard_tokens(collection)}


def packed_in(snapshot: Snapshot | None) -> KnownMembers:
    """The images that a store has from archives, and those that it has skipped there."""
    if snapshot is None or schema.PATHS not in snapshot:
        return KnownMembers()

    def files(paths: str, stamps: str) -> Iterator[tuple[str, str]]:
        return zip(snapshot[paths].values(), snapshot[stamps].values(), strict=True)

    live = compress(files(schema.PATHS, schema.STAMPS), snapshot.live())
    return KnownMembers(chain(live, files(_SKIPPED_PATHS, _SKIPPED_STAMPS)))
