"""The store's own features as the input of a rebuild."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.compute.sorting import write_columns
from lcmd_dask.ingest.features import IngestedItems, IngestedMeasure
from lcmd_dask.plan import Plan
from lcmd_dask.store import Snapshot, StoreArray, schema

_COLUMNS = (schema.IDS, schema.INPUT_ROWS, schema.IMAGE_PATHS, schema.IMAGE_STAMPS)


def _split(
    snapshot: Snapshot,
    picks: StoreArray,
    inputs: list[StoreArray],
    columns: Mapping[str, StoreArray],
    rows: range,
) -> None:
    features = snapshot[schema.FEATURES].take(picked := picks.read(rows))
    for measure, array in zip(snapshot.measures, inputs, strict=True):
        array.write(rows.start, snapshot.fused_metric.measure_features(measure, features))
    write_columns(columns, rows, {name: snapshot[name].take(picked) for name in columns})


def extract_live_items(context: BuildContext, snapshot: Snapshot, plan: Plan) -> IngestedItems:
    """The live items. What was learnt from the inputs stays as it is."""
    context, measures = (
        replace(context, n_rows=plan.count, block_size=plan.block),
        snapshot.measures,
    )
    # Matrices are in input order. Otherwise, store order is the quicker to read.
    rows = snapshot.input_order() if plan.dense else np.flatnonzero(snapshot.live_mask())
    arrays = [
        context.create_array(f"stored-{n}", m.width, "float32") for n, m in enumerate(measures)
    ]
    columns = {
        name: context.create_array(f"stored_{name}", None, snapshot[name].dtype)
        for name in (*_COLUMNS, *snapshot.attribute_tables.values())
        if name in snapshot
    }
    picks = context.write_array("kept", rows, "int32")
    context.map_blocks("read", _split, snapshot, picks, arrays, columns, part="stored")
    lasting = snapshot.without_tables(lambda name: schema.table_spec(name).valid_until != "ingest")
    return IngestedItems(len(rows), lasting, tuple(map(IngestedMeasure, measures, arrays)), columns)
