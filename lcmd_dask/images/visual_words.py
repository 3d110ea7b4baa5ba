"""Dense SIFT, counted by visual word over a spatial pyramid (Lazebnik, Schmid, Ponce 2006).

SIFT keypoints as tf-idf weights of a tree's leaves (Nistér and Stewénius 2006).

A tree is one array with a row for each node, the root first: the node's centre, its first
child's row, its number of children, and its inverse document frequency.
"""

import cv2
import numpy as np

from lcmd_dask.errors import UnusableImageError
from lcmd_dask.images.decoder import MAX_PHOTO_SIDE, to_resized_grey
from lcmd_dask.kernels.jit import kernel
from lcmd_dask.kernels.kmeans import lloyd_kmeans, nearest_words
from lcmd_dask.measures.metrics import MAX_WORDS_PER_IMAGE, pack_sparse_histogram

BOW_WORDS = 1024
# The whole image, then a 2 × 2 grid.
_GRID = 2
BOW_WIDTH = BOW_WORDS * (1 + _GRID**2)
_SIDE = 320
_STEP = 8
# OpenCV's descriptor covers six times this many pixels.
_KEYPOINT_SIZE = 3
_WORDS_A_DESCRIPTOR = 3

# Up to 64 × 32 × 32 = 65,536 leaves.
TREE_ROOT_BRANCHES = 64
_BRANCHES = 32
_LEVELS_BELOW_TRUNK = 2
_DESCRIPTORS_A_LEAF = 8
_ROUNDS = 6
_CENTRE = 128


def root_sift(descriptors: np.ndarray) -> np.ndarray:
    """Arandjelović and Zisserman's (2012) unit vectors, which compare better than SIFT's own."""
    return np.sqrt(descriptors / descriptors.sum(axis=1, keepdims=True, dtype=np.float32))


def _dense(rgba: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Descriptors on a grid, where there is any contrast, and the pyramid cell of each."""
    tones = to_resized_grey(rgba, _SIDE)
    axes = [np.arange((length - 1) % _STEP // 2, length, _STEP) for length in tones.shape]
    y, x = (axis.ravel() for axis in np.meshgrid(*axes, indexing="ij"))
    points = [
        cv2.KeyPoint(*at, _KEYPOINT_SIZE, 0) for at in zip(x.tolist(), y.tolist(), strict=True)
    ]
    descriptors = cv2.SIFT.create().compute(tones, points)[1]
    if np.ptp(tones) == 0 or not (kept := descriptors.any(axis=1)).any():
        raise UnusableImageError("the image is blank")
    cells = y * _GRID // tones.shape[0] * _GRID + x * _GRID // tones.shape[1]
    return descriptors[kept], cells[kept]


def dense_sift_descriptors(rgba: np.ndarray) -> np.ndarray:
    return _dense(rgba)[0]


def bag_of_words_histogram(words: np.ndarray, rgba: np.ndarray) -> np.ndarray:
    """A histogram for χ² that sums to 1, half of it on each level of the pyramid."""
    descriptors, cells = _dense(rgba)
    nearest = nearest_words(root_sift(descriptors), words, min(_WORDS_A_DESCRIPTOR, len(words)))[0]
    # Each word gets half as much as the one before it.
    shares = np.broadcast_to(0.5 ** np.arange(nearest.shape[1]), nearest.shape)
    bins = cells[:, None] * BOW_WORDS + nearest
    by_cell = np.bincount(bins.ravel(), shares.ravel(), _GRID**2 * BOW_WORDS)
    counts = np.concatenate([by_cell.reshape(-1, BOW_WORDS).sum(axis=0), by_cell])
    return (counts / counts.sum()).astype(np.float32)


@kernel
def descend_vocabulary_tree(
    points: np.ndarray, centres: np.ndarray, first_child: np.ndarray, children: np.ndarray
) -> np.ndarray:
    """The leaf that each point reaches from node 0, by taking the nearest child."""
    leaves = np.zeros(len(points), np.int64)
    for i in range(len(points)):
        point, node = points[i], 0
        while children[node]:
            first, count, least = first_child[node], children[node], np.float32(np.inf)
            for child in range(first, first + count):
                centre, total = centres[child], np.float32(0)
                for j in range(len(point)):
                    gap = point[j] - centre[j]
                    total += gap * gap
                if total < least or child == first:
                    node, least = child, total
        leaves[i] = node
    return leaves


def keypoint_sift_descriptors(rgba: np.ndarray) -> np.ndarray:
    found = cv2.SIFT.create(MAX_WORDS_PER_IMAGE).detectAndCompute(
        to_resized_grey(rgba, MAX_PHOTO_SIDE), None
    )[1]
    if found is None or not found.any():
        raise UnusableImageError("the image has no keypoints")
    # OpenCV's threads find them in any order.
    return np.unique(found[found.any(axis=1)], axis=0)


def grow_subtree(points: np.ndarray, seed: int) -> list[tuple[np.ndarray, int]]:
    """The nodes below one trunk, level by level: each one's centre and its parent's number.

    The trunk is number 0.
    """
    rng, nodes = np.random.default_rng(seed), list[tuple[np.ndarray, int]]()
    level = [(0, points)]
    for remaining in range(_LEVELS_BELOW_TRUNK, 0, -1):
        below = []
        for parent, own in level:
            count = min(round((len(own) / _DESCRIPTORS_A_LEAF) ** (1 / remaining)), _BRANCHES)
            if count < 2:
                continue
            centres, groups = lloyd_kmeans(
                own, own[rng.choice(len(own), count, replace=False)], _ROUNDS
            )
            for group in np.unique(groups):
                nodes.append((centres[group], parent))
                below.append((len(nodes), own[groups == group]))
        level = below
    return nodes


def assemble_vocabulary_tree(
    trunks: np.ndarray, grown: list[list[tuple[np.ndarray, int]]]
) -> np.ndarray:
    """The tree, with every weight 1."""
    centres, parents = [np.zeros(_CENTRE), *trunks], [-1] + [0] * len(trunks)
    for trunk, nodes in enumerate(grown, 1):
        before = len(centres) - 1
        centres += [centre for centre, _ in nodes]
        parents += [before + parent if parent else trunk for _, parent in nodes]
    tree = np.zeros((len(centres), _CENTRE + 3), np.float32)
    tree[:, :_CENTRE], tree[:, -1] = centres, 1
    inner, first, children = np.unique(parents, return_index=True, return_counts=True)
    tree[inner[1:], -3], tree[inner[1:], -2] = first[1:], children[1:]
    return tree


class VocabularyTree:
    def __init__(self, nodes: np.ndarray) -> None:
        self._centres = np.ascontiguousarray(nodes[:, :_CENTRE])
        self._first_child, self._children = np.ascontiguousarray(nodes[:, -3:-1].T, np.int32)
        self._weights = nodes[:, -1].copy()

    def find_leaves(self, descriptors: np.ndarray) -> np.ndarray:
        return descend_vocabulary_tree(
            root_sift(descriptors), self._centres, self._first_child, self._children
        )

    def describe(self, rgba: np.ndarray) -> np.ndarray:
        leaves, counts = np.unique(
            self.find_leaves(keypoint_sift_descriptors(rgba)), return_counts=True
        )
        # The root keeps a repeated pattern, such as a fence, from drowning the rest.
        return pack_sparse_histogram(leaves, np.sqrt(counts) * self._weights[leaves])


def set_idf_weights(nodes: np.ndarray, images: list[np.ndarray]) -> None:
    """Set the inverse document frequencies from the descriptors of some images."""
    tree = VocabularyTree(nodes)
    seen = np.concatenate([np.unique(tree.find_leaves(descriptors)) for descriptors in images])
    nodes[:, -1] = np.log((len(images) + 1) / np.bincount(seen, minlength=len(nodes)).clip(1))
