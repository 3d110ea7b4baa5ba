"""Tiny pictures, which pick the pairs that may be copies however either is turned or mirrored."""

import cv2
import numpy as np
from scipy.spatial import KDTree

from lcmd_dask.kernels.kmeans import lloyd_kmeans
from lcmd_dask.spans import split_batches, split_slices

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


_PLACES = np.arange(3 * FINGERPRINT_SIDE**2).reshape(FINGERPRINT_SIDE, FINGERPRINT_SIDE, 3)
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
