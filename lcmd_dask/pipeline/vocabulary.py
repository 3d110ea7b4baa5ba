"""Learn the visual dictionaries of the image measures `bow` and `vocabulary-tree`.

Both measures describe an image by counting its SIFT descriptors under their nearest *visual words*.
The words are cluster centres of the descriptors of a sample of the collection's own images. For
`bow` they form a flat list, and for `vocabulary-tree` a tree. A build learns them before it
describes any image, and keeps them in the store, so that updates and queries use the same words.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from lcmd_dask.clustering.dictionary import fit_visual_words
from lcmd_dask.errors import UnusableImageError
from lcmd_dask.images.catalogue import ImageFiles, read_image_bytes
from lcmd_dask.images.decoder import MAX_PHOTO_SIDE, decode_rgba
from lcmd_dask.images.descriptors import BOW_MEASURE, VOCABULARY_TREE_MEASURE
from lcmd_dask.images.visual_words import (
    BOW_WORDS,
    TREE_ROOT_BRANCHES,
    assemble_vocabulary_tree,
    dense_sift_descriptors,
    grow_subtree,
    keypoint_sift_descriptors,
    root_sift,
    set_idf_weights,
)
from lcmd_dask.io.vectors import open_source
from lcmd_dask.kernels.kmeans import nearest_words
from lcmd_dask.measures.measure import Measure
from lcmd_dask.measures.metrics import MAX_WORDS_PER_IMAGE
from lcmd_dask.ranges import split_batches
from lcmd_dask.runtime.blocks import BuildContext
from lcmd_dask.runtime.executor import Runner
from lcmd_dask.store import StoreArray, schema

# How many images are sampled for each kind of dictionary, and how many of them a task decodes.
_BOW_SAMPLE_IMAGES = 256
_TREE_SAMPLE_IMAGES = 1024
_IMAGES_PER_TASK = 16
# The sample for `bow` has up to this many descriptors for each word to be learnt.
_DESCRIPTORS_PER_WORD = 64
# A small sample gives fewer words, so that each has at least this many distinct descriptors.
_MIN_DESCRIPTORS_PER_WORD = 8
# If that leaves fewer words than this, the descriptors themselves serve as the words.
_MIN_CLUSTERED_WORDS = 8
# The first level of the tree is learnt from at most this many descriptors.
_MAX_ROOT_DESCRIPTORS = 1 << 15
# A stored dictionary has this many words in each file.
_WORDS_PER_SHARD = 4096

# A function from an RGBA image to its SIFT descriptors, one in each row.
_Extractor = Callable[[np.ndarray], np.ndarray]


def learn_dictionaries(
    context: BuildContext, files: ImageFiles, measures: Sequence[Measure]
) -> dict[str, StoreArray | None]:
    """Learn a dictionary for each measure that needs one, and return them by the measure's name.

    A dictionary is None if every sampled image is unreadable or has no descriptors.
    """
    learners = {BOW_MEASURE: _learn_bag_of_words, VOCABULARY_TREE_MEASURE: _learn_vocabulary_tree}
    names = [measure.name for measure in measures if measure.name in learners]
    return {name: _write_dictionary(context, files, name, learners[name]) for name in names}


def _write_dictionary(
    context: BuildContext,
    files: ImageFiles,
    name: str,
    learn: Callable[[Runner, ImageFiles, int], np.ndarray | None],
) -> StoreArray | None:
    """Learn one dictionary and write it to the store, unless an interrupted run has done so."""

    def open_array(shape: Sequence[int]) -> StoreArray:
        table = schema.DICTIONARY.format(name)
        return context.draft.create_array(table, tuple(shape), "float32", _WORDS_PER_SHARD)

    # Once the dictionary is written, the journal holds its shape as the result of task 0.
    journal = context.draft.open_journal(f"dictionary-{name}")
    saved_results = journal.read_results()
    if saved_results:
        return open_array(saved_results[0])
    words = learn(context.runner, files, context.settings.seed)
    if words is None:
        return None
    out = open_array(words.shape)
    out.write(0, words)
    journal.write_results({0: words.shape})
    return out


def _learn_bag_of_words(runner: Runner, files: ImageFiles, seed: int) -> np.ndarray | None:
    """Cluster the descriptors on a dense grid of each sampled image into a flat list of words."""
    n_descriptors = _DESCRIPTORS_PER_WORD * BOW_WORDS
    per_image = _sample_descriptors(
        runner, files, dense_sift_descriptors, _BOW_SAMPLE_IMAGES, n_descriptors, seed
    )
    if not per_image:
        return None
    return _cluster_words(runner, np.vstack(per_image), BOW_WORDS, seed)


def _learn_vocabulary_tree(runner: Runner, files: ImageFiles, seed: int) -> np.ndarray | None:
    """Cluster the descriptors at the keypoints of the sampled images into a tree of words.

    The first level is learnt from a subsample. Each of its branches then grows in a task of its
    own, and each node is weighted by its inverse document frequency in the sample.
    """
    n_descriptors = _TREE_SAMPLE_IMAGES * MAX_WORDS_PER_IMAGE
    per_image = _sample_descriptors(
        runner, files, keypoint_sift_descriptors, _TREE_SAMPLE_IMAGES, n_descriptors, seed
    )
    if not per_image:
        return None
    descriptors = np.vstack(per_image)
    step = len(descriptors) // _MAX_ROOT_DESCRIPTORS + 1
    branches = _cluster_words(runner, descriptors[::step], TREE_ROOT_BRANCHES, seed)
    nearest_branch = np.concatenate(
        [nearest_words(root_sift(image), branches)[0][:, 0] for image in per_image]
    )
    per_branch = [descriptors[nearest_branch == branch] for branch in range(len(branches))]
    # The descriptors are in this process's memory, so the tasks run on its threads.
    subtrees = runner.map("branches", partial(_grow_branch, seed), per_branch, in_process=True)
    nodes = assemble_vocabulary_tree(branches, subtrees)
    set_idf_weights(nodes, per_image)
    return nodes


def _grow_branch(seed: int, descriptors: np.ndarray) -> list[tuple[np.ndarray, int]]:
    return grow_subtree(root_sift(descriptors), seed)


def _cluster_words(
    runner: Runner, descriptors: np.ndarray, max_words: int, seed: int
) -> np.ndarray:
    """Cluster the distinct SIFT descriptors, as RootSIFT, into at most `max_words` words."""
    distinct = root_sift(np.unique(descriptors, axis=0))
    n_words = min(max_words, len(distinct) // _MIN_DESCRIPTORS_PER_WORD)
    if n_words < _MIN_CLUSTERED_WORDS:
        return distinct[:max_words]
    return fit_visual_words(runner, open_source(distinct, "SIFT descriptors"), n_words, seed)


def _sample_descriptors(
    runner: Runner,
    files: ImageFiles,
    extract: _Extractor,
    max_images: int,
    max_descriptors: int,
    seed: int,
) -> list[np.ndarray]:
    """Return an array of SIFT descriptors for each usable image of a random sample."""
    chosen = np.random.default_rng(seed).permutation(len(files))[:max_images]
    # Files that hold many images, such as archives, are quickest to read in order.
    tasks = split_batches(list(files[np.sort(chosen)].rows()), _IMAGES_PER_TASK)
    extract_batch = partial(_extract_batch, extract, max_descriptors // len(chosen))
    in_file_order = [image for batch in runner.map("sift", extract_batch, tasks) for image in batch]
    # The position of each chosen file among the sorted ones restores the random order.
    positions = chosen.argsort().argsort()
    in_sample_order = (in_file_order[position] for position in positions)
    return [descriptors for descriptors in in_sample_order if descriptors is not None]


def _extract_batch(
    extract: _Extractor, quota: int, file_rows: list[tuple[str, str, str]]
) -> list[np.ndarray | None]:
    """Return up to `quota` random descriptors of each image, or None if it cannot be used."""
    per_image: list[np.ndarray | None] = []
    for _, path, stamp in file_rows:
        try:
            descriptors = extract(decode_rgba(read_image_bytes(path, stamp), MAX_PHOTO_SIDE))
        except UnusableImageError:
            per_image.append(None)
            continue
        chosen = np.random.default_rng(len(descriptors)).permutation(len(descriptors))[:quota]
        per_image.append(descriptors[chosen].astype(np.uint8))
    return per_image
