"""Which row of the last generation each row of the next one continues.

An id alone does not say. Row numbers shift when a row is deleted, and a vector that was computed
again differs a little from what it was, or altogether.
"""

from functools import partial

import numpy as np

from lcmd_dask.compute.runner import Runner
from lcmd_dask.kernels.clustering.carrying import match_points
from lcmd_dask.measures.measure import Measure
from lcmd_dask.spans import split_batches, split_range
from lcmd_dask.store import Snapshot, schema

# Random projections: enough to tell rows apart, and few enough for a k-d tree.
_DIMENSIONS = 8
_SAMPLE = 128
_YARDSTICK_RANK = 10
# A vector that moved by less than this share of the way to its neighbours is the same one.
_SAME = 0.1


def _sketch(snapshot: Snapshot, like: tuple[Measure, ...], rows: np.ndarray) -> np.ndarray:
    """Projections of the features, in the units of the measures `like`."""
    features, fused = snapshot[schema.FEATURES].take(rows), snapshot.fused_metric
    sketch, rng = np.zeros((len(rows), _DIMENSIONS)), np.random.default_rng(0)
    for own, other in zip(snapshot.measures, like, strict=True):
        values = fused.measure_features(own, features).astype(np.float64) * own.unit
        values += np.subtract(own.centre, other.centre)
        directions = rng.standard_normal((own.width, _DIMENSIONS))
        sketch += np.nan_to_num(values, copy=False) @ directions / (other.unit * other.spread)
    return sketch


def _sketches(runner: Runner, snapshot: Snapshot, base: Snapshot, rows: np.ndarray) -> np.ndarray:
    blocks = split_batches(rows, snapshot.plan.block)
    return np.vstack(runner.map("compare", partial(_sketch, snapshot, base.measures), blocks))


def _yardstick(base: Snapshot) -> float:
    """The usual distance between the sketches of two neighbours."""
    rows = np.flatnonzero(base.live_mask())
    rows = rows[:: -(-len(rows) // _SAMPLE)]
    others = base[schema.NEIGHBOURS.rows].take(rows)[:, :_YARDSTICK_RANK][:, -1]
    gaps = np.linalg.norm(
        np.subtract(*(_sketch(base, base.measures, r) for r in (rows, others))), axis=1
    )
    return float(np.median(gaps[gaps > 0])) if gaps.any() else 0.0


def _comparable(base: Snapshot, snapshot: Snapshot) -> bool:
    old, new = ([(m.metric, m.width, m.model) for m in each.measures] for each in (base, snapshot))
    return base.has_features and old == new


def find_predecessors(
    runner: Runner, base: Snapshot, snapshot: Snapshot, dropped: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's row in `base`, or −1; and marks for those that share only their id with it.

    `dropped` are the rows of `base`, ascending, whose items were removed or may have changed.
    """
    live = snapshot.live_mask()
    # An update leaves the old rows where they are.
    ids = snapshot[schema.IDS]
    same = base.n_rows if ids.parts[0] == base[schema.IDS].parts[0] else 0
    moved = (
        base.ids_to_rows(ids.read(span)) for span in split_range(range(same, len(ids)), 1 << 17)
    )
    old_rows = np.where(live, np.concatenate([np.arange(same, dtype=np.int32), *moved]), -1)
    by_id_alone = np.isin(old_rows, dropped)
    arrived = np.flatnonzero(live & (by_id_alone | (old_rows < 0)))
    if len(arrived) and len(dropped) and _comparable(base, snapshot):
        found = match_points(
            _sketches(runner, snapshot, base, arrived),
            _sketches(runner, base, base, dropped),
            np.searchsorted(dropped, old_rows[arrived]),
            _SAME * _yardstick(base),
        )
        arrived, found = arrived[found >= 0], dropped[found[found >= 0]]
        # An id whose vector has gone to another one names a new item.
        old_rows[by_id_alone & np.isin(old_rows, found)] = -1
        old_rows[arrived], by_id_alone[arrived] = found, False
    return old_rows, by_id_alone & (old_rows >= 0)
