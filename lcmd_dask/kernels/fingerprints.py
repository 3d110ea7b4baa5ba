"""Tiny pictures, which pick the pairs that may be copies however either is turned or mirrored."""

import cv2
import numpy as np
from scipy.spatial import KDTree

from lcmd_dask.spans import slices

SIDE = 8
POSES = 8
_NEAREST = 24
_KEPT = 3
LEAST_CORRELATION = 0.6
_PAIRS_AT_ONCE = 1 << 14
_RINGS = np.maximum(*np.abs(np.indices((SIDE, SIDE)) - (SIDE - 1) / 2)).astype(int).clip(1, 3)


def on_grey(rgba: np.ndarray) -> np.ndarray:
    """RGB, with what is transparent shown mid-grey."""
    if (alpha := rgba[..., 3:]).min() == 255:
        return cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB)
    return (128.5 + (rgba[..., :3] - np.float32(128)) * alpha / 255).astype(np.uint8)


def fingerprint(rgba: np.ndarray) -> np.ndarray:
    return cv2.resize(on_grey(rgba), (SIDE, SIDE), interpolation=cv2.INTER_AREA)


def posed(images: np.ndarray, pose: int) -> np.ndarray:
    """One of the eight quarter turns and mirrorings, of one image or several. 0 is as it is."""
    turned = np.rot90(images, pose % 4, (-3, -2))
    return turned[..., ::-1, :] if pose >= 4 else turned


def _centred(prints: np.ndarray) -> np.ndarray:
    values = prints - prints.mean(axis=(1, 2), keepdims=True, dtype=np.float32)
    # The constant makes two plain images alike.
    flat = np.column_stack(
        [values.reshape(len(prints), 3 * SIDE**2), np.full(len(prints), 8, "f4")]
    )
    return flat / np.linalg.norm(flat, axis=1, keepdims=True)


def correlations(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Of shape (pairs, POSES): between first[i] and second[i] in each pose."""
    own = _centred(first)
    return np.stack([(own * _centred(posed(second, n))).sum(axis=1) for n in range(POSES)], axis=1)


def _invariants(prints: np.ndarray) -> np.ndarray:
    """What no pose changes: each ring's colour, and how light and colour vary along the axes."""
    values = prints.astype(np.float32)
    rings = np.stack([values[:, ring == _RINGS].mean(axis=1) for ring in (1, 2, 3)], axis=1)
    light = rings.mean(axis=(1, 2))[:, None]
    waves = np.cos(np.pi * np.outer([1, 2], np.arange(SIDE) + 0.5) / SIDE) / SIDE
    across = np.stack([waves @ values.mean(axis=axis) for axis in (1, 2)])
    sizes = np.linalg.norm(across, axis=(0, 3))
    spread = values.std(axis=(1, 2)).mean(axis=1, keepdims=True)
    return np.hstack([rings.reshape(-1, 9) - light, light / 2, 3 * sizes, 2 * spread])


def best_poses(first: np.ndarray, second: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """`correlations` for pairs of places in the two."""
    some = (pairs[part].T for part in slices(len(pairs), _PAIRS_AT_ONCE))
    return np.vstack([np.empty((0, POSES)), *(correlations(first[a], second[b]) for a, b in some)])


def likely_pairs(asking: np.ndarray, among: np.ndarray) -> np.ndarray:
    """For each fingerprint, the few others that are most like it; itself too, if it is `among`."""
    found, count = [np.empty((0, 2), np.int64)], min(_NEAREST, len(among))
    if not count:
        return found[0]
    tree = KDTree(np.vstack([_invariants(among[part]) for part in slices(len(among), 1 << 14)]))
    for part in slices(len(asking), _PAIRS_AT_ONCE // _NEAREST):
        near = tree.query(_invariants(asking[part]), [*range(1, count + 1)], eps=0.3)[1]
        pairs = np.column_stack([np.arange(part.start, part.stop).repeat(count), near.ravel()])
        scores = best_poses(asking, among, pairs).max(axis=1).reshape(near.shape)
        best = (-scores).argsort(axis=1).argsort(axis=1) <= _KEPT
        found.append(pairs[(best & (scores >= LEAST_CORRELATION)).ravel()])
    return np.vstack(found)


def worth_trying(scores: np.ndarray) -> np.ndarray:
    """The poses of a pair that come near its best, the best first."""
    order = np.argsort(-scores, kind="stable")
    return order[scores[order] >= max(scores.max() - 0.03, LEAST_CORRELATION)]
