"""Bring the record of an older store up to today's format, in memory, as it is opened.

A fact that an older release did not record is None here. It is worked out from the store's tables
where it is needed.
"""

from lcmd_dask.measures.measure import LIST_METRIC
from lcmd_dask.store.schema import Record


def upgrade(record: Record) -> Record:
    """Return a record that has every key of format 3. One that has them already is unchanged."""
    if "measures" not in record:
        return record
    inputs = [measure for measure in record["measures"] if not measure.get("of_images")]
    lists = [measure["name"] for measure in inputs if measure["metric"] == LIST_METRIC]
    defaults: Record = {
        # Format 1 kept neither attributes nor the columns that its inputs were read from.
        "attributes": {},
        "readings": {measure["name"]: {"recorded": False} for measure in inputs},
        # Format 2 kept attributes as untyped text. It counted lists from 0 where it was in doubt.
        "attribute_types": dict.fromkeys(record.get("attributes", {})),
        "frame_index": None,
        "lists": {name: {"distances": None, "first_row": 0} for name in lists},
    }
    return defaults | record
