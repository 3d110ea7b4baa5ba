"""Sixteen int16 values as one value in compiled code.

Numba widens int16 arithmetic to 64 bits, so plain loops fill a quarter of a register at best.
These operations emit generic LLVM vectors, which become AVX2, SSE or NEON as the host allows.
They wrap on overflow and check no bounds. Arrays must be flat, contiguous and int16.

Order-preserving matching of closed contours, from every starting point, plain and mirrored.

Each point has a feature vector of length at most 1, and matching two points costs half their
squared distance: 1 − Σ√(p·q) for square-rooted histograms. Mirroring a shape keeps the first
half of the features (*even*) and negates the second (*odd*), so one product gives both costs.

The sixteen lanes hold sixteen starting points of one pair, so a shortlist runs as fast as a full
matrix. All arithmetic is on integers: a distance is the same on every machine and in every batch.

The distance between two shapes, by matching their contours.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic as _intrinsic
from numba.extending import models, register_model

from lcmd_dask.kernels.jit import kernel
from lcmd_dask.measures.metrics import EUCLIDEAN_METRIC
from lcmd_dask.tuning import TUNING

# Callers leave out an intrinsic's first argument, which numba's type hints do not know.
intrinsic: Callable[[Any], Any] = _intrinsic

I16_LANES = 16
_VECTOR = ir.VectorType(ir.IntType(16), I16_LANES)
_flat = types.Array(types.int16, 1, "C")

# The stored length of a unit vector. After rounding, twice its square still fits in an int16.
CONTOUR_FEATURE_SCALE = 120
# Costs lose this many bits, so that their sum along a contour fits in an int16 too.
CONTOUR_COST_SHIFT = 7
_TILE = 4
_UNREACHABLE = -30_000

# The first harmonic of each band. Higher ones shift as a contour stretches, so they are pooled.
_BANDS = (0, 1, 2, 3, 4, 6, 9, 14)
# Added to each variety, because a circle has none.
_LEAST_VARIETY = 0.05
# Makes the whole-shape vector count about as much in the embedding as in the distance.
_VECTOR_GAIN = 4
_ROWS_AT_ONCE = 256


class _Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"int16x{I16_LANES}")


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


_lanes = _Lanes()


def _element(context: Any, builder: Any, array: Any, at: Any) -> Any:
    return builder.gep(context.make_array(_flat)(context, builder, array).data, [at])


def _address(context: Any, builder: Any, array: Any, at: Any) -> Any:
    return builder.bitcast(_element(context, builder, array, at), _VECTOR.as_pointer())


def _repeated(builder: Any, value: Any) -> Any:
    first = builder.insert_element(_VECTOR(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), I16_LANES)(None))


@intrinsic
def i16_load(_: Any, array: Any, at: Any) -> Any:
    """array[at : at + LANES]"""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, *values), align=2)

    return _lanes(_flat, types.intp), emit


@intrinsic
def i16_store(_: Any, array: Any, at: Any, value: Any) -> Any:
    """array[at : at + LANES] = value"""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        builder.store(values[2], _address(context, builder, *values[:2]), align=2)
        return context.get_dummy_value()

    return types.none(_flat, types.intp, _lanes), emit


@intrinsic
def i16_broadcast(_: Any, value: Any) -> Any:
    """One number in every lane."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return _repeated(builder, values[0])

    return _lanes(types.int16), emit


@intrinsic
def i16_load_broadcast(_: Any, array: Any, at: Any) -> Any:
    """array[at] in every lane, without the test for a negative index."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return _repeated(builder, builder.load(_element(context, builder, *values)))

    return _lanes(_flat, types.intp), emit


def _lanewise(operation: Callable[[Any, Any, Any], Any]) -> Any:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            return operation(builder, *values)

        return _lanes(_lanes, _lanes), emit

    return apply


i16_add = _lanewise(lambda builder, x, y: builder.add(x, y))
i16_subtract = _lanewise(lambda builder, x, y: builder.sub(x, y))
i16_multiply = _lanewise(lambda builder, x, y: builder.mul(x, y))
i16_shift_right = _lanewise(lambda builder, x, y: builder.ashr(x, y))
i16_maximum = _lanewise(lambda builder, x, y: builder.select(builder.icmp_signed(">", x, y), x, y))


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


@dataclass(frozen=True)
class ContourMetric:
    """√(matching cost / variety of both shapes), plus the distance of any whole-shape vectors.

    A shape's *variety* is the variance of its point features. Plain shapes match everything
    cheaply, and dividing by it stops them from leading every list.

    The sum is squared, which sets near shapes apart for the diffusion, and levels off at 1 beyond
    `unrelated`, so that one measure's failure cannot outvote another's good match.

    A row holds the packed point features, the variety, and then the whole-shape vector.
    """

    point_count: int
    feature_count: int
    skip_cost: float
    saturation_distance: float
    vector_width: int = 0
    is_expensive = True

    @property
    def width(self) -> int:
        return self._variety_at + 1 + self.vector_width

    @property
    def band(self) -> int:
        return self.point_count // 8

    @property
    def _variety_at(self) -> int:
        return packed_contour_width(self.point_count, self.feature_count)

    def pack_row(self, features: np.ndarray, vector: np.ndarray | tuple[()] = ()) -> np.ndarray:
        variety = features.var(axis=0).sum() + _LEAST_VARIETY
        return np.concatenate(
            [pack_contour_features(features), [variety], vector], dtype=np.float32
        )

    def pairwise_distances(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        symmetric = a is b
        a, b = self._checked(a), self._checked(b)
        distances = np.zeros((len(a), len(b)), np.float32)
        step = max(1, TUNING.contour_pairs_per_batch // max(1, len(b)))
        for start in range(0, len(a), step):
            wanted = np.ones(distances[start : start + step].shape, bool)
            rows, columns = np.nonzero(np.triu(wanted, start + 1) if symmetric else wanted)
            rows = rows + start
            distances[rows, columns] = found = self.paired_distances(a, b, rows, columns)
            if symmetric:
                distances[columns, rows] = found
        return distances

    def paired_distances(
        self, a: np.ndarray, b: np.ndarray, rows_a: np.ndarray, rows_b: np.ndarray
    ) -> np.ndarray:
        a, b = self._checked(a), self._checked(b)
        rows_a, rows_b = (np.ascontiguousarray(rows, np.intp) for rows in (rows_a, rows_b))
        at = self._variety_at
        # Indexing here first also refuses a row that the kernel would read out of bounds.
        variety = a[rows_a, at] + b[rows_b, at]
        costs = match_contours(
            a, b, rows_a, rows_b, self.point_count, self.feature_count, self.skip_cost, self.band
        )
        distances = np.sqrt(costs / variety)
        if self.vector_width:
            left, right = (np.ascontiguousarray(rows[:, at + 1 :]) for rows in (a, b))
            distances += EUCLIDEAN_METRIC.paired_distances(left, right, rows_a, rows_b)
        squares = np.square(distances / np.float32(self.saturation_distance))
        return squares / np.sqrt(1 + np.square(squares))

    def embed(self, a: np.ndarray) -> np.ndarray:
        """The strength of each feature in bands of harmonics along the contour, and the vector.

        Neither the starting point nor a mirror changes them.
        """
        vectors = np.empty((len(a), len(_BANDS) * self.feature_count), np.float32)
        for start in range(0, len(a), _ROWS_AT_ONCE):
            block = slice(start, start + _ROWS_AT_ONCE)
            features = unpack_contour_features(a[block], self.point_count, self.feature_count)
            power = np.abs(np.fft.rfft(features, axis=1, norm="forward")) ** 2
            bands = np.add.reduceat(power, _BANDS, axis=1)
            # Less than a square root, or the first harmonics would drown the rest.
            vectors[block] = bands.reshape(len(features), -1) ** 0.3
        return np.hstack([vectors, _VECTOR_GAIN * a[:, self._variety_at + 1 :]])

    def _checked(self, rows: np.ndarray) -> np.ndarray:
        if rows.shape[1:] != (self.width,):
            raise ValueError(f"expected rows of width {self.width}, got shape {rows.shape}")
        return np.ascontiguousarray(rows, np.float32)


# The sizes of the descriptors that images/shapes.py computes. They are part of the store format.
SHAPE_POINTS = 64
SHAPE_CONTEXT_FEATURES = 32
CHORD_FEATURES = 32
FOURIER_DESCRIPTOR_WIDTH = 104

# The paper's measures hardly level off: that would shrink the neighbourhoods of its preset.
_CONTEXTS = ContourMetric(
    SHAPE_POINTS, SHAPE_CONTEXT_FEATURES, skip_cost=0.25, saturation_distance=1
)
_CHORDS = ContourMetric(SHAPE_POINTS, CHORD_FEATURES, skip_cost=0.1, saturation_distance=0.375)
# Closing may join two limbs in one image and not in the next, so skipping a stretch is cheap.
_CLOSED = replace(
    _CONTEXTS,
    skip_cost=0.12,
    saturation_distance=0.5,
    vector_width=FOURIER_DESCRIPTOR_WIDTH,
)

# The metric of each shape measure, by the measure's name.
CONTOUR_METRICS = {
    "sc": _CONTEXTS,
    "idsc": _CONTEXTS,
    "air": _CONTEXTS,
    "chords": _CHORDS,
    "closed": _CLOSED,
}
