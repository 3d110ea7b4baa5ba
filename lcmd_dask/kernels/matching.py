"""Order-preserving matching of closed contours, from every starting point, plain and mirrored.

Each point has a feature vector of length at most 1, and matching two points costs half their
squared distance: 1 − Σ√(p·q) for square-rooted histograms. Mirroring a shape keeps the first
half of the features (*even*) and negates the second (*odd*), so one product gives both costs.

The sixteen lanes hold sixteen starting points of one pair, so a shortlist runs as fast as a full
matrix. All arithmetic is on integers: a distance is the same on every machine and in every batch.
"""

import numpy as np

from lcmd_dask.kernels.int16_lanes import (
    I16_LANES,
    i16_add,
    i16_broadcast,
    i16_load,
    i16_load_broadcast,
    i16_maximum,
    i16_multiply,
    i16_shift_right,
    i16_store,
    i16_subtract,
)
from lcmd_dask.kernels.jit import kernel

# The stored length of a unit vector. After rounding, twice its square still fits in an int16.
CONTOUR_FEATURE_SCALE = 120
# Costs lose this many bits, so that their sum along a contour fits in an int16 too.
CONTOUR_COST_SHIFT = 7
_TILE = 4
_UNREACHABLE = -30_000


def packed_contour_width(points: int, features: int) -> int:
    """The length of `pack`'s result."""
    return -(-points * features // 3)


def pack_contour_features(features: np.ndarray) -> np.ndarray:
    """Points × features as bytes, three to each float32, which holds 24 bits exactly.

    There are 32, 64, 96 or 128 points and an even number of features, at most 128.
    """
    points, count = features.shape
    by_lane = features.reshape(I16_LANES, points // I16_LANES, count).transpose(2, 1, 0)
    planes = np.zeros((3, packed_contour_width(points, count)))
    planes.ravel()[: features.size] = np.rint(by_lane * CONTOUR_FEATURE_SCALE).ravel() + 128
    return (planes[0] + 256 * planes[1] + 65536 * planes[2]).astype(np.float32)


def unpack_contour_features(rows: np.ndarray, points: int, count: int) -> np.ndarray:
    """The features that each row begins with, as float32 of shape (rows, points, count)."""
    words = rows[:, : packed_contour_width(points, count)].astype(np.int32)
    levels = np.hstack([words & 255, (words >> 8) & 255, words >> 16])[:, : points * count]
    by_lane = (levels.astype(np.float32) - 128).reshape(-1, count, points // I16_LANES, I16_LANES)
    return by_lane.transpose(0, 3, 2, 1).reshape(-1, points, count) / CONTOUR_FEATURE_SCALE


@kernel
def _widen(row: np.ndarray, points: int, count: int, out: np.ndarray, half: np.ndarray) -> None:
    """A packed row as int16 in its stored order, and half of each point's squared length."""
    width = len(out) // 3
    low, middle, high = out[:width], out[width : 2 * width], out[2 * width :]
    for at in range(width):
        word = np.int32(row[at])
        low[at] = (word & 255) - 128
        middle[at] = ((word >> 8) & 255) - 128
        high[at] = (word >> 16) - 128
    for at in range(0, points, I16_LANES):
        total = i16_broadcast(0)
        for feature in range(count):
            value = i16_load(out, feature * points + at)
            total = i16_add(total, i16_multiply(value, value))
        i16_store(half, at, i16_shift_right(total, i16_broadcast(1)))


@kernel
def _products(
    a: np.ndarray, b: np.ndarray, points: int, at: int, first: int, last: int, out: np.ndarray
) -> None:
    """Dot products over features first…last of `_TILE` points of a with every point of b."""
    for column in range(0, points, 2 * I16_LANES):
        s00 = s01 = s10 = s11 = s20 = s21 = s30 = s31 = i16_broadcast(0)
        for feature in range(first, last):
            base = feature * points
            left, right = i16_load(b, base + column), i16_load(b, base + column + I16_LANES)
            value = i16_load_broadcast(a, base + at)
            s00, s01 = (
                i16_add(s00, i16_multiply(value, left)),
                i16_add(s01, i16_multiply(value, right)),
            )
            value = i16_load_broadcast(a, base + at + 1)
            s10, s11 = (
                i16_add(s10, i16_multiply(value, left)),
                i16_add(s11, i16_multiply(value, right)),
            )
            value = i16_load_broadcast(a, base + at + 2)
            s20, s21 = (
                i16_add(s20, i16_multiply(value, left)),
                i16_add(s21, i16_multiply(value, right)),
            )
            value = i16_load_broadcast(a, base + at + 3)
            s30, s31 = (
                i16_add(s30, i16_multiply(value, left)),
                i16_add(s31, i16_multiply(value, right)),
            )
        to = at * points + column
        i16_store(out, to, s00)
        i16_store(out, to + I16_LANES, s01)
        i16_store(out, to + points, s10)
        i16_store(out, to + points + I16_LANES, s11)
        i16_store(out, to + 2 * points, s20)
        i16_store(out, to + 2 * points + I16_LANES, s21)
        i16_store(out, to + 3 * points, s30)
        i16_store(out, to + 3 * points + I16_LANES, s31)


@kernel
def _comes_first(a: np.ndarray, b: np.ndarray, width: int) -> bool:
    for at in range(width):
        if a[at] != b[at]:
            return a[at] < b[at]
    return True


@kernel
def match_contours(
    a: np.ndarray,
    b: np.ndarray,
    rows_a: np.ndarray,
    rows_b: np.ndarray,
    points: int,
    count: int,
    skip: float,
    band: int,
) -> np.ndarray:
    """The mean cost per point of the best match of a[rows_a[i]] and b[rows_b[i]], for each i.

    Rows begin with `pack`'s result for `points` × `count` features. An unmatched point costs
    `skip` (at most 0.9), and a match may drift by `band` points from where it started.
    """
    stride = points // I16_LANES
    width = -(-points * count // 3)
    skip_cost = round(skip * CONTOUR_FEATURE_SCALE * CONTOUR_FEATURE_SCALE) >> CONTOUR_COST_SHIFT
    # A match gains what skipping both of its points would cost, less its own cost.
    saving = i16_broadcast(2 * skip_cost << CONTOUR_COST_SHIFT)
    shift = i16_broadcast(CONTOUR_COST_SHIFT)
    offsets = 2 * band + stride

    # Lane s of column j is point j + s·stride of b. Each vector of gains is stored twice in a
    # row, so that a load from the right place rotates it.
    column = np.arange(-band, points + band + stride)
    forward = column % stride * 2 * I16_LANES + column % points // stride
    backward = -column % stride * 2 * I16_LANES + -column % points // stride + 2 * points

    first, second = np.empty(3 * width, np.int16), np.empty(3 * width, np.int16)
    first_half, second_half = np.empty(points, np.int16), np.empty(points, np.int16)
    even, odd = np.empty(points * points, np.int16), np.empty(points * points, np.int16)
    gains = np.empty(stride * 4 * points, np.int16)
    start = np.full(offsets + 1, _UNREACHABLE, np.int16)
    for offset in range(band + stride):
        start[band + offset] = min(offset, stride - 1) * skip_cost
    best = np.empty(start.size * 2 * I16_LANES, np.int16)
    distances = np.empty(len(rows_a), np.float32)

    for pair in range(len(rows_a)):
        row_a, row_b = a[rows_a[pair]], b[rows_b[pair]]
        # The band treats the two contours differently; a fixed order makes the result symmetric.
        if not _comes_first(row_a, row_b, width):
            row_a, row_b = row_b, row_a
        _widen(row_a, points, count, first, first_half)
        _widen(row_b, points, count, second, second_half)
        for at in range(0, points, _TILE):
            _products(first, second, points, at, 0, count // 2, even)
            _products(first, second, points, at, count // 2, count, odd)

        for offset in range(offsets + 1):
            value = i16_broadcast(start[offset])
            i16_store(best, 2 * I16_LANES * offset, value)
            i16_store(best, 2 * I16_LANES * offset + I16_LANES, value)
        for lane in range(I16_LANES):
            for step in range(stride):
                at = step * I16_LANES + lane
                allowance = i16_subtract(saving, i16_load_broadcast(first_half, at))
                for j in range(0, points, I16_LANES):
                    shared = i16_subtract(allowance, i16_load(second_half, j))
                    shared = i16_add(shared, i16_load(even, at * points + j))
                    signed = i16_load(odd, at * points + j)
                    plain = i16_shift_right(i16_add(shared, signed), shift)
                    mirrored = i16_shift_right(i16_subtract(shared, signed), shift)
                    to = 4 * points * step + 2 * j
                    i16_store(gains, to, plain)
                    i16_store(gains, to + I16_LANES, plain)
                    i16_store(gains, to + 2 * points, mirrored)
                    i16_store(gains, to + 2 * points + I16_LANES, mirrored)
            for step in range(stride):
                point, base = np.uintp(lane * stride + step), 4 * points * step
                plain = mirrored = i16_broadcast(_UNREACHABLE)
                plain_before, mirrored_before = i16_load(best, 0), i16_load(best, I16_LANES)
                for offset in range(offsets):
                    partner, to = point + np.uintp(offset), 2 * I16_LANES * offset
                    plain_match = i16_add(plain_before, i16_load(gains, base + forward[partner]))
                    mirrored_match = i16_add(
                        mirrored_before, i16_load(gains, base + backward[partner])
                    )
                    plain_before = i16_load(best, to + 2 * I16_LANES)
                    mirrored_before = i16_load(best, to + 3 * I16_LANES)
                    plain = i16_maximum(plain, i16_maximum(plain_match, plain_before))
                    mirrored = i16_maximum(mirrored, i16_maximum(mirrored_match, mirrored_before))
                    i16_store(best, to, plain)
                    i16_store(best, to + I16_LANES, mirrored)

        # A path ends in the stretch of b where it began, though not always at the same point.
        saved = i16_broadcast(0)
        for offset in range(stride):
            to = 2 * I16_LANES * (band + offset)
            either = i16_maximum(i16_load(best, to), i16_load(best, to + I16_LANES))
            saved = i16_maximum(saved, i16_subtract(either, i16_broadcast(offset * skip_cost)))
        i16_store(best, 0, saved)
        cost = 2 * skip_cost * points - best[:I16_LANES].max()
        distances[pair] = (cost << CONTOUR_COST_SHIFT) / (
            points * CONTOUR_FEATURE_SCALE * CONTOUR_FEATURE_SCALE
        )
    return distances
