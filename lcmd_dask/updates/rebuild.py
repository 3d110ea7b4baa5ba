"""The store's own features as the input of a rebuild."""

from dataclasses import replace

import numpy as np

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.ingest.features import Ingested, Prepared
from lcmd_dask.plan import Plan
from lcmd_dask.store import Array, Snapshot, schema


def _split(snapshot: Snapshot, picks: Array, out: list[Array], rows: range) -> None:
    picked = snapshot[schema.FEATURES].take(picks.read(rows))
    for measure, array in zip(snapshot.measures, out, strict=True):
        array.write(rows.start, snapshot.fused.part(measure, picked))


def stored_items(context: BuildContext, snapshot: Snapshot, plan: Plan) -> Ingested:
    """The live items. What was learnt from the inputs stays as it is."""
    context, measures = replace(context, count=plan.count, block=plan.block), snapshot.measures
    # Matrices are in input order. Otherwise, store order is the quicker to read.
    rows = snapshot.input_order() if plan.dense else np.flatnonzero(snapshot.live())
    arrays = [context.array(f"stored-{n}", m.width, "float32") for n, m in enumerate(measures)]
    picks = context.filled("kept", rows, "int32")
    context.each_block("read", _split, snapshot, picks, arrays, part="stored")
    names = (schema.IDS, schema.INPUT_ROWS, schema.PATHS, schema.STAMPS)
    columns = {name: snapshot[name].read()[rows] for name in names if name in snapshot}
    lasting = snapshot.without(lambda name: schema.meaning(name).lasts != "ingest")
    inputs = tuple(map(Prepared, measures, arrays))
    return Ingested(len(rows), columns.pop(schema.IDS), lasting, inputs, columns)
