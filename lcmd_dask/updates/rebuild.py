"""The store's own features as the input of a rebuild."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.compute.sorting import write_columns
from lcmd_dask.ingest.features import Items, Prepared
from lcmd_dask.plan import Plan
from lcmd_dask.store import Array, Snapshot, schema

_COLUMNS = (schema.IDS, schema.INPUT_ROWS, schema.PATHS, schema.STAMPS)


def _split(
    snapshot: Snapshot, picks: Array, inputs: list[Array], columns: Mapping[str, Array], rows: range
) -> None:
    features = snapshot[schema.FEATURES].take(picked := picks.read(rows))
    for measure, array in zip(snapshot.measures, inputs, strict=True):
        array.write(rows.start, snapshot.fused.part(measure, features))
    write_columns(columns, rows, {name: snapshot[name].take(picked) for name in columns})


def stored_items(context: BuildContext, snapshot: Snapshot, plan: Plan) -> Items:
    """The live items. What was learnt from the inputs stays as it is."""
    context, measures = replace(context, count=plan.count, block=plan.block), snapshot.measures
    # Matrices are in input order. Otherwise, store order is the quicker to read.
    rows = snapshot.input_order() if plan.dense else np.flatnonzero(snapshot.live())
    arrays = [context.array(f"stored-{n}", m.width, "float32") for n, m in enumerate(measures)]
    columns = {
        name: context.array(f"stored_{name}", None, snapshot[name].dtype)
        for name in (*_COLUMNS, *snapshot.attributes.values())
        if name in snapshot
    }
    picks = context.filled("kept", rows, "int32")
    context.each_block("read", _split, snapshot, picks, arrays, columns, part="stored")
    lasting = snapshot.without(lambda name: schema.meaning(name).lasts != "ingest")
    return Items(len(rows), lasting, tuple(map(Prepared, measures, arrays)), columns)
