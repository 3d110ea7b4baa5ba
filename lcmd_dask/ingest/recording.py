"""What a store keeps of how its inputs were read, so that later ones are read alike."""

import hashlib
import json
from itertools import islice
from typing import Any

from lcmd_dask.images.member_ids import KnownImages
from lcmd_dask.ingest.collection import Collection, ReadHistory
from lcmd_dask.io.column_mapping import ColumnMapping
from lcmd_dask.io.ranked_lists import ListMatrix, ListSource
from lcmd_dask.io.shards import ShardedSource
from lcmd_dask.store import Snapshot, schema


def shard_digests(collection: Collection) -> list[str]:
    """For a sole input of shards: a digest of each one's file, columns and ids."""
    given, *others = collection.inputs
    if others or not isinstance(source := given.source, ShardedSource):
        return []
    if given.item_rows is not None or not given.measures[0].has_features:
        return []
    states = {stamp.origin: stamp.state for stamp in source.stamps}
    ids = iter(range(collection.count) if collection.ids is None else collection.ids)
    described = (
        [states[file], shard.mapping.vector, list(islice(ids, shard.shape[0]))]
        for file, shard in zip(source.files, source.shards, strict=True)
    )
    return [hashlib.sha256(json.dumps(own).encode()).hexdigest()[:20] for own in described]


def collection_record(collection: Collection) -> schema.GenerationRecord:
    """For the whole of a collection. The names of a matrix's columns are its ids, and not kept."""
    readings: dict[str, Any] = {
        each.measure.name: each.source.mapping.record()
        | ({} if each.measure.has_features else {"vector": []})
        for each in collection.array_inputs
    }
    sources = {each.measure.name: each.source for each in collection.array_inputs}
    sources = {n: own.lists if isinstance(own, ListMatrix) else own for n, own in sources.items()}
    return {
        "read": list(collection.summary_lines),
        "readings": readings,
        "frame_index": collection.frame_index,
        "lists": {n: own.record() for n, own in sources.items() if isinstance(own, ListSource)},
        "shards": shard_digests(collection),
    }


def load_read_history(snapshot: Snapshot, adding: bool = False) -> ReadHistory:
    """Return what a store has recorded, for inputs that continue it or are `adding` to it."""
    recorded = snapshot.record["readings"]
    names = [measure.name for measure in snapshot.measures if not measure.of_images]
    mappings = {name: ColumnMapping(**recorded[name]) for name in names}
    first_rows = {own["first_row"] for own in snapshot.record["lists"].values()}
    first_row = first_rows.pop() if len(first_rows) == 1 else None
    return ReadHistory(mappings, first_row, KnownImages(snapshot.iter_image_files, adding))
