"""Tiny pictures, which pick the pairs that may be copies however either is turned or mirrored.

Whether two images are one picture, but for size, compression, brightness and a slight crop.

One is laid over the other. They must then agree in their detail as a whole, in colour everywhere,
and in every small place, which is where a changed word or figure shows.
"""

import cv2
import numpy as np
from scipy.spatial import KDTree

from lcmd_dask.kernels.kmeans import lloyd_kmeans
from lcmd_dask.ranges import split_batches, split_slices

FINGERPRINT_SIDE = 8
N_ORIENTATIONS = 8
_NEAREST = 24
_KEPT = 3
MIN_FINGERPRINT_CORRELATION = 0.6
_AT_ONCE = 1 << 12
_ROUNDS = 8
_RINGS = (
    np.maximum(
        *np.abs(np.indices((FINGERPRINT_SIDE, FINGERPRINT_SIDE)) - (FINGERPRINT_SIDE - 1) / 2)
    )
    .astype(int)
    .clip(1, 3)
)


_PLACES = np.arange(3 * FINGERPRINT_SIDE**2).reshape(FINGERPRINT_SIDE, FINGERPRINT_SIDE, 3)

MAX_COMPARISON_SIDE = 1280
_SIDE, _FINER = 96, 256
_COARSE = 32
_MARGIN = 6
_SCALES = 1.06 ** np.arange(-4, 5)
_STOPPING = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 12, 1e-4)
_FLAT = 0.5
_LEAST_ROUGH_MATCH = 0.75
_LEAST_COVERED = 0.5
_LEAST_DETAIL = 0.95
_MOST_GAIN = 1.7
# In levels of 255. JPEG blurs colour over blocks of 16 pixels.
_COLOUR_BLOCK, _COLOUR_ANYWHERE, _COLOUR_OVERALL = 16, 14, 4
# What may stand out in one place: a few times the pair's own noise, within bounds.
_SPOT_FLOOR, _SPOT_TIMES, _SPOT_CEILING = 4, 5, 14


def composite_on_grey(rgba: np.ndarray) -> np.ndarray:
    """RGB, with what is transparent shown mid-grey."""
    if (alpha := rgba[..., 3:]).min() == 255:
        return cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB)
    return (128.5 + (rgba[..., :3] - np.float32(128)) * alpha / 255).astype(np.uint8)


def compute_fingerprint(rgba: np.ndarray) -> np.ndarray:
    return cv2.resize(
        composite_on_grey(rgba), (FINGERPRINT_SIDE, FINGERPRINT_SIDE), interpolation=cv2.INTER_AREA
    )


def reorient_images(images: np.ndarray, pose: int) -> np.ndarray:
    """One of the eight quarter turns and mirrorings, of one image or several. 0 is as it is."""
    turned = np.rot90(images, pose % 4, (-3, -2))
    return turned[..., ::-1, :] if pose >= 4 else turned


# For each pose, a column: the order of `_centred`'s values that undoes it.
_UNDONE = np.transpose(
    [[*np.argsort(reorient_images(_PLACES, n), None), _PLACES.size] for n in range(N_ORIENTATIONS)]
)


def _centred(prints: np.ndarray) -> np.ndarray:
    values = prints - prints.mean(axis=(1, 2), keepdims=True, dtype=np.float32)
    # The constant makes two plain images alike.
    flat = np.column_stack(
        [values.reshape(len(prints), 3 * FINGERPRINT_SIDE**2), np.full(len(prints), 8, "f4")]
    )
    return flat / np.linalg.norm(flat, axis=1, keepdims=True)


def correlate_fingerprints(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Of shape (n, k, POSES): between first[i] and each of the k in second[i], in each pose."""
    others = _centred(second.reshape(-1, FINGERPRINT_SIDE, FINGERPRINT_SIDE, 3)).reshape(
        *second.shape[:2], -1
    )
    # Undoing each pose on the one is less work than posing the k.
    return others @ _centred(first)[:, _UNDONE]


def _invariants(prints: np.ndarray) -> np.ndarray:
    """What no pose changes: each ring's colour, and how light and colour vary along the axes."""
    values = prints.astype(np.float32)
    rings = np.stack([values[:, ring == _RINGS].mean(axis=1) for ring in (1, 2, 3)], axis=1)
    light = rings.mean(axis=(1, 2))[:, None]
    waves = (
        np.cos(np.pi * np.outer([1, 2], np.arange(FINGERPRINT_SIDE) + 0.5) / FINGERPRINT_SIDE)
        / FINGERPRINT_SIDE
    )
    across = np.stack([waves @ values.mean(axis=axis) for axis in (1, 2)])
    sizes = np.linalg.norm(across, axis=(0, 3))
    spread = values.std(axis=(1, 2)).mean(axis=1, keepdims=True)
    return np.hstack([rings.reshape(-1, 9) - light, light / 2, 3 * sizes, 2 * spread])


def _all_invariants(prints: np.ndarray) -> np.ndarray:
    return np.vstack([_invariants(part) for part in split_batches(prints, _AT_ONCE)])


def fit_fingerprint_centroids(count: int, sample: np.ndarray) -> np.ndarray:
    """Up to `count` points, each in the midst of some fingerprints that are alike."""
    points = _all_invariants(sample)
    centres = np.unique(points[:: -(-len(points) // count)], axis=0)
    centres, cells = lloyd_kmeans(points, centres, _ROUNDS)
    return centres[np.unique(cells)]


def assign_fingerprint_cells(centres: np.ndarray, count: int, prints: np.ndarray) -> np.ndarray:
    return KDTree(centres).query(_all_invariants(prints), [*range(1, count + 1)])[1]


def find_similar_fingerprints(
    asking: np.ndarray, among: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each fingerprint, the few others that are most like it; itself too, if it is `among`.

    Gives pairs of places in the two, and their `correlations`.
    """
    tree, ranks = KDTree(_all_invariants(among)), [*range(1, min(_NEAREST, len(among)) + 1)]
    pairs, found = [], []
    for part in split_slices(len(asking), _AT_ONCE // _NEAREST):
        near = tree.query(_invariants(asking[part]), ranks, eps=0.3)[1]
        scores = correlate_fingerprints(asking[part], among[near])
        best = np.nonzero((-scores.max(axis=2)).argsort(axis=1).argsort(axis=1) <= _KEPT)
        pairs.append(np.column_stack([part.start + best[0], near[best]]))
        found.append(scores[best])
    return np.vstack(pairs), np.vstack(found)


def candidate_orientations(scores: np.ndarray) -> np.ndarray:
    """The poses of a pair that come near its best, the best first."""
    order = np.argsort(-scores, kind="stable")
    return order[scores[order] >= max(scores.max() - 0.03, MIN_FINGERPRINT_CORRELATION)]


def _shrunk(image: np.ndarray, width: int, height: int) -> np.ndarray:
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)


def _rough_warp(a: np.ndarray, b: np.ndarray) -> np.ndarray | None:
    """The scale and shift under which the middle of `a` best matches `b`."""
    middle = _shrunk(a, _COARSE, _COARSE)[_MARGIN:-_MARGIN, _MARGIN:-_MARGIN]
    fits = []
    for side in np.rint(_COARSE * _SCALES).astype(int).tolist():
        match = cv2.matchTemplate(_shrunk(b, side, side), middle, cv2.TM_CCOEFF_NORMED)
        _, best, _, corner = cv2.minMaxLoc(match)
        fits.append((best, side, corner))
    best, side, corner = max(fits)
    if middle.std() < _FLAT:
        return np.eye(2, 3, dtype=np.float32)
    if best < _LEAST_ROUGH_MATCH:
        return None
    shift = (np.array(corner) - _MARGIN) * _SIDE / side
    return np.c_[np.eye(2) * _COARSE / side, shift].astype(np.float32)


def _detail(image: np.ndarray) -> np.ndarray:
    return cv2.GaussianBlur(image, (0, 0), 1) - cv2.GaussianBlur(image, (0, 0), 3)


def _grey(rgb: np.ndarray, width: int, height: int) -> np.ndarray:
    return _shrunk(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), width, height).astype(np.float32)


def _rescaled(warp: np.ndarray, first: tuple[float, ...], second: tuple[float, ...]) -> np.ndarray:
    """The same warp, once each of its two images is enlarged by its factors."""

    def enlarging(x: float, y: float) -> np.ndarray:
        return np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2], [0, 0, 1]])

    whole = enlarging(*second) @ np.vstack([warp, [0, 0, 1]]) @ np.linalg.inv(enlarging(*first))
    return whole[:2].astype(np.float32)


def _fitted(a: np.ndarray, b: np.ndarray, warp: np.ndarray) -> np.ndarray | None:
    try:
        return cv2.findTransformECC(a, b, warp, cv2.MOTION_AFFINE, _STOPPING)[1]
    except cv2.error:  # This is how it says that the images have too little in common.
        return None


def _laid(b: np.ndarray, warp: np.ndarray, size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """`b` under a warp, and what it covers."""
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    laid = cv2.warpAffine(b, warp, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    return laid, cv2.warpAffine(np.ones(b.shape[:2], np.float32), warp, size, flags=flags) > 0.6


def _alignment(a: np.ndarray, b: np.ndarray) -> np.ndarray | None:
    """From a square of `_SIDE` over `a` to one over `b`, if their details agree under it.

    Coarse shading is left out, because different photographs of one kind of scene share it.
    """
    ours, theirs = _grey(a, _SIDE, _SIDE), _grey(b, _SIDE, _SIDE)
    if max(ours.std(), theirs.std()) < _FLAT:
        return np.eye(2, 3, dtype=np.float32) if abs(ours - theirs).mean() < 4 * _FLAT else None
    if (warp := _rough_warp(ours, theirs)) is None or (warp := _fitted(ours, theirs, warp)) is None:
        return None
    laid, covered = _laid(theirs, warp, (_SIDE, _SIDE))
    if covered.mean() < _LEAST_COVERED:
        return None
    ours, theirs = _detail(np.where(covered, ours, laid))[covered], _detail(laid)[covered]
    alike = ours @ theirs >= _LEAST_DETAIL * np.linalg.norm(ours) * np.linalg.norm(theirs)
    return warp if alike else None


def _overlaid(a: np.ndarray, b: np.ndarray, warp: np.ndarray) -> tuple[np.ndarray, ...]:
    """Both as YCrCb on one grid, which is no finer than either's; and what both cover."""
    if min(a.shape[:2]) > _SIDE:
        factors = (_FINER / _SIDE,) * 2
        start, squares = (
            _rescaled(warp, factors, factors),
            (_grey(i, _FINER, _FINER) for i in (a, b)),
        )
        if (finer := _fitted(next(squares), next(squares), start)) is not None:
            warp = _rescaled(finer, *[(_SIDE / _FINER,) * 2] * 2)
    zoom = np.abs(warp.diagonal())
    size = np.minimum(a.shape[1::-1], zoom * b.shape[1::-1]).round().clip(1).astype(int)
    other = np.minimum(b.shape[1::-1], size / zoom).round().clip(1).astype(int)
    ours, theirs = (
        cv2.cvtColor(_shrunk(image, *own.tolist()), cv2.COLOR_RGB2YCrCb).astype(np.float32)
        for image, own in ((a, size), (b, other))
    )
    warp = _rescaled(warp, tuple(size / _SIDE), tuple(other / _SIDE))
    return ours, *_laid(theirs, warp, tuple(size.tolist()))


def _spots(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """How far each small place lies outside the other's values within a pixel of it."""
    ours, theirs = (cv2.GaussianBlur(image, (0, 0), 0.7) for image in (ours, theirs))
    around = np.ones((3, 3), np.uint8)
    beyond = [
        np.maximum(x - cv2.dilate(y, around), cv2.erode(y, around) - x)
        for x, y in ((ours, theirs), (theirs, ours))
    ]
    return cv2.blur(np.maximum(*beyond).clip(0), (3, 3))


def measure_image_differences(a: np.ndarray, b: np.ndarray) -> dict[str, float] | None:
    """Between two RGB images, each as a share of what a copy may have. None if far apart."""
    if (warp := _alignment(a, b)) is None:
        return None
    ours, theirs, covered = _overlaid(a, b, warp)
    light, other = ours[..., 0][covered], theirs[..., 0][covered]
    gain = float((light.std() + 1) / (other.std() + 1))
    ours[..., 1:] -= 128
    theirs = gain * (theirs - np.array([other.mean() - light.mean() / gain, 128, 128], np.float32))
    ours[~covered] = theirs[~covered]
    # Brightening clips the highlights.
    spots = _spots(*(image[..., 0].clip(*_shared(light, other, gain)) for image in (ours, theirs)))
    noise = float(np.quantile(spots[covered], 0.9))
    tints = np.linalg.norm(cv2.blur((ours - theirs)[..., 1:], (_COLOUR_BLOCK,) * 2), axis=2)
    return {
        "gain": abs(np.log(gain)) / np.log(_MOST_GAIN),
        "spot": float(spots.max()) / min(_SPOT_FLOOR + _SPOT_TIMES * noise, _SPOT_CEILING),
        "tint": float(tints.max()) / _COLOUR_ANYWHERE,
        "cast": float(tints[covered].mean()) / _COLOUR_OVERALL,
    }


def _shared(light: np.ndarray, other: np.ndarray, gain: float) -> tuple[float, float]:
    """The range of levels that both can show."""
    black = float(light.mean() - gain * other.mean())
    return max(black, 0), min(black + 255 * gain, 255)


def is_same_picture(a: np.ndarray, b: np.ndarray) -> bool:
    found = measure_image_differences(a, b)
    return found is not None and max(found.values()) <= 1
