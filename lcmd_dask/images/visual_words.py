"""Describe a photograph by the visual words in it: the `bow` and `vocabulary-tree` measures.

A *visual word* is a cluster centre of SIFT descriptors, and a *dictionary* is a set of such words.
pipeline/image_input.py learns the dictionaries from a sample of the collection's images.

- `bow` takes SIFT descriptors on a dense grid, and counts their words over a spatial pyramid
  (Lazebnik, Schmid and Ponce 2006).
- `vocabulary-tree` takes SIFT descriptors at keypoints, passes each down a tree of k-means centres,
  and weights the leaves that they reach by tf-idf (Nistér and Stewénius 2006).
"""

import cv2
import numpy as np

from lcmd_dask.errors import UnusableImageError
from lcmd_dask.images.decoder import MAX_PHOTO_SIDE, to_resized_grey
from lcmd_dask.kernels.jit import kernel
from lcmd_dask.kernels.kmeans import lloyd_kmeans, nearest_words
from lcmd_dask.measures.metrics import MAX_WORDS_PER_IMAGE, pack_sparse_histogram

# The size of the `bow` dictionary.
BOW_WORDS = 1024
# The spatial pyramid has two levels: the whole image, and a grid with this many cells a side.
_PYRAMID_GRID = 2
BOW_WIDTH = BOW_WORDS * (1 + _PYRAMID_GRID**2)
# Dense SIFT scales the image to this longer side, and samples it at this spacing, in pixels.
_DENSE_IMAGE_SIDE = 320
_DENSE_STEP = 8
# A descriptor covers a square whose side is six times this many pixels.
_DENSE_KEYPOINT_SIZE = 3
# Each descriptor is shared among this many of its nearest words.
_WORDS_PER_DESCRIPTOR = 3

# The root's children are the *trunks*. Each has a subtree of two levels, which gives up to
# 64 × 32 × 32 = 65,536 leaves.
TREE_ROOT_BRANCHES = 64
_MAX_BRANCHES = 32
_SUBTREE_LEVELS = 2
# Nodes get fewer branches where a leaf would otherwise have fewer training descriptors than this.
_DESCRIPTORS_PER_LEAF = 8

_KMEANS_ROUNDS = 6

# A stored tree is one float32 array with a row for each node, the root first. A row has the node's
# centre, the row of its first child, its number of children, and its inverse document frequency.
_SIFT_LENGTH = 128
_FIRST_CHILD, _CHILD_COUNT, _IDF = range(_SIFT_LENGTH, _SIFT_LENGTH + 3)


def root_sift(descriptors: np.ndarray) -> np.ndarray:
    """Convert SIFT descriptors to RootSIFT (Arandjelović and Zisserman 2012): √(x / Σx).

    These are unit vectors, and Euclidean distances between them match images better.
    """
    return np.sqrt(descriptors / descriptors.sum(axis=1, keepdims=True, dtype=np.float32))


# --- Bag of words


def dense_sift_descriptors(rgba: np.ndarray) -> np.ndarray:
    """Return the SIFT descriptors, of shape (n, 128), at the grid points that have any contrast."""
    descriptors, _ = _dense_sift_with_cells(rgba)
    return descriptors


def _dense_sift_with_cells(rgba: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the dense SIFT descriptors, and the cell of the pyramid's grid that each lies in."""
    grey = to_resized_grey(rgba, _DENSE_IMAGE_SIDE)
    height, width = grey.shape
    # The offset centres the grid on the image.
    axes = [np.arange((side - 1) % _DENSE_STEP // 2, side, _DENSE_STEP) for side in grey.shape]
    y, x = (axis.ravel() for axis in np.meshgrid(*axes, indexing="ij"))
    keypoints = [
        cv2.KeyPoint(column, row, size=_DENSE_KEYPOINT_SIZE, angle=0)
        for column, row in zip(x.tolist(), y.tolist(), strict=True)
    ]
    _, descriptors = cv2.SIFT.create().compute(grey, keypoints)
    if np.ptp(grey) == 0 or not descriptors.any():
        raise UnusableImageError("the image is blank")
    has_contrast = descriptors.any(axis=1)
    cells = (y * _PYRAMID_GRID // height) * _PYRAMID_GRID + x * _PYRAMID_GRID // width
    return descriptors[has_contrast], cells[has_contrast]


def bag_of_words_histogram(words: np.ndarray, rgba: np.ndarray) -> np.ndarray:
    """Count an image's visual words over the whole image, and then over each of its quarters.

    The `BOW_WIDTH` counts sum to 1, half on each level of the pyramid, and are compared by χ².
    """
    descriptors, cells = _dense_sift_with_cells(rgba)
    n_nearest = min(_WORDS_PER_DESCRIPTOR, len(words))
    nearest = nearest_words(root_sift(descriptors), words, n_nearest)[0]
    # A descriptor's nearest word gets a vote of 1, the next 1/2, and so on.
    votes = np.broadcast_to(0.5 ** np.arange(nearest.shape[1]), nearest.shape)
    bins = cells[:, None] * BOW_WORDS + nearest
    cell_counts = np.bincount(bins.ravel(), votes.ravel(), minlength=_PYRAMID_GRID**2 * BOW_WORDS)
    image_counts = cell_counts.reshape(-1, BOW_WORDS).sum(axis=0)
    counts = np.concatenate([image_counts, cell_counts])
    return (counts / counts.sum()).astype(np.float32)


# --- Vocabulary tree


def keypoint_sift_descriptors(rgba: np.ndarray) -> np.ndarray:
    """Return the distinct SIFT descriptors, of shape (n, 128), at the strongest keypoints."""
    grey = to_resized_grey(rgba, MAX_PHOTO_SIDE)
    _, descriptors = cv2.SIFT.create(nfeatures=MAX_WORDS_PER_IMAGE).detectAndCompute(grey, None)
    if descriptors is None or not descriptors.any():
        raise UnusableImageError("the image has no keypoints")
    # `unique` also sorts, so the result does not depend on the timing of OpenCV's threads.
    return np.unique(descriptors[descriptors.any(axis=1)], axis=0)


class VocabularyTree:
    """A tree of visual words, made from the array that `assemble_vocabulary_tree` returns."""

    def __init__(self, nodes: np.ndarray) -> None:
        self._centres = np.ascontiguousarray(nodes[:, :_SIFT_LENGTH])
        self._first_child = nodes[:, _FIRST_CHILD].astype(np.int32)
        self._child_counts = nodes[:, _CHILD_COUNT].astype(np.int32)
        self._idf = nodes[:, _IDF].copy()

    def find_leaves(self, descriptors: np.ndarray) -> np.ndarray:
        """Return the node number of the leaf that each SIFT descriptor reaches."""
        return descend_vocabulary_tree(
            root_sift(descriptors), self._centres, self._first_child, self._child_counts
        )

    def describe(self, rgba: np.ndarray) -> np.ndarray:
        """Return an image's sparse histogram of leaves, each weighted by √count × idf."""
        descriptors = keypoint_sift_descriptors(rgba)
        leaves, counts = np.unique(self.find_leaves(descriptors), return_counts=True)
        # The square root keeps a repeated pattern, such as a fence, from drowning out the rest.
        return pack_sparse_histogram(leaves, np.sqrt(counts) * self._idf[leaves])


@kernel
def descend_vocabulary_tree(
    points: np.ndarray, centres: np.ndarray, first_child: np.ndarray, child_counts: np.ndarray
) -> np.ndarray:
    """Return the leaf that each point reaches from node 0, by always taking the nearest child.

    `points` has shape (n, d) and `centres` (nodes, d). A node's children are the
    `child_counts[node]` consecutive nodes from `first_child[node]`. Distances are Euclidean.
    """
    leaves = np.zeros(len(points), np.int64)
    for i in range(len(points)):
        point = points[i]
        node = 0
        while child_counts[node]:
            first = first_child[node]
            count = child_counts[node]
            best_distance = np.float32(np.inf)
            for child in range(first, first + count):
                centre = centres[child]
                squared_distance = np.float32(0)
                for j in range(len(point)):
                    difference = point[j] - centre[j]
                    squared_distance += difference * difference
                # Always accept the first child, so that even a NaN point moves down.
                if squared_distance < best_distance or child == first:
                    node = child
                    best_distance = squared_distance
        leaves[i] = node
    return leaves


def grow_subtree(points: np.ndarray, seed: int) -> list[tuple[np.ndarray, int]]:
    """Build the subtree of one trunk by hierarchical k-means on its RootSIFT descriptors.

    Return each node's centre and its parent's number, level by level. The trunk is number 0, and
    the returned nodes are numbered from 1.
    """
    rng = np.random.default_rng(seed)
    nodes: list[tuple[np.ndarray, int]] = []
    level = [(0, points)]
    for levels_left in range(_SUBTREE_LEVELS, 0, -1):
        next_level = []
        for parent, members in level:
            n_leaves = len(members) / _DESCRIPTORS_PER_LEAF
            n_branches = min(round(n_leaves ** (1 / levels_left)), _MAX_BRANCHES)
            if n_branches < 2:
                continue
            initial_centres = members[rng.choice(len(members), n_branches, replace=False)]
            centres, branches = lloyd_kmeans(members, initial_centres, _KMEANS_ROUNDS)
            for branch in np.unique(branches):
                nodes.append((centres[branch], parent))
                next_level.append((len(nodes), members[branches == branch]))
        level = next_level
    return nodes


def assemble_vocabulary_tree(
    trunks: np.ndarray, subtrees: list[list[tuple[np.ndarray, int]]]
) -> np.ndarray:
    """Join the trunks' centres and their results from `grow_subtree` into one array of nodes.

    Every inverse document frequency is 1 until `set_idf_weights` is called.
    """
    centres = [np.zeros(_SIFT_LENGTH), *trunks]
    parents = [-1] + [0] * len(trunks)
    for trunk, subtree in enumerate(subtrees, start=1):
        offset = len(centres) - 1
        centres += [centre for centre, _ in subtree]
        parents += [offset + parent if parent else trunk for _, parent in subtree]
    nodes = np.zeros((len(centres), _IDF + 1), np.float32)
    nodes[:, :_SIFT_LENGTH] = centres
    nodes[:, _IDF] = 1
    # Siblings are consecutive. The slices skip −1, which stands for the root's missing parent.
    inner_nodes, first_child, child_counts = np.unique(
        parents, return_index=True, return_counts=True
    )
    nodes[inner_nodes[1:], _FIRST_CHILD] = first_child[1:]
    nodes[inner_nodes[1:], _CHILD_COUNT] = child_counts[1:]
    return nodes


def set_idf_weights(nodes: np.ndarray, images: list[np.ndarray]) -> None:
    """Set a tree's inverse document frequencies in place, from each image's SIFT descriptors.

    A leaf that n of the N images reach gets log((N + 1) / max(n, 1)).
    """
    tree = VocabularyTree(nodes)
    leaves = np.concatenate([np.unique(tree.find_leaves(descriptors)) for descriptors in images])
    images_per_leaf = np.bincount(leaves, minlength=len(nodes))
    nodes[:, _IDF] = np.log((len(images) + 1) / images_per_leaf.clip(min=1))
