"""Learn the dictionaries of `bow` and `vocabulary-tree` from a sample of the images."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.compute.runner import Runner
from lcmd_dask.elsc.dictionary import fit_visual_words
from lcmd_dask.images.catalogue import ImageFiles, read_image_bytes
from lcmd_dask.images.decoder import decode_rgba
from lcmd_dask.io.vectors import open_source
from lcmd_dask.kernels.clustering.words import nearest_words
from lcmd_dask.measures import bag_of_words, photo, vocabulary_tree
from lcmd_dask.measures.bag_of_words import root_sift
from lcmd_dask.measures.describer import UnusableImageError
from lcmd_dask.measures.images import BOW_MEASURE, VOCABULARY_TREE_MEASURE
from lcmd_dask.measures.measure import Measure
from lcmd_dask.spans import split_batches
from lcmd_dask.store import StoreArray, schema

_Local = Callable[[np.ndarray], np.ndarray]
_IMAGES_A_TASK = 16
_IMAGES_FOR_BOW, _IMAGES_FOR_TREE = 256, 1024
_DESCRIPTORS_A_WORD = 64
_FEWEST_A_WORD = 8
_DESCRIPTORS_FOR_TRUNKS = 1 << 15
_NODES_A_SHARD = 4096


def _sample_block(
    local: _Local, quota: int, files: list[tuple[str, str, str]]
) -> list[np.ndarray | None]:
    found: list[np.ndarray | None] = []
    for _, path, stamp in files:
        found.append(None)
        with suppress(UnusableImageError):
            descriptors = local(decode_rgba(read_image_bytes(path, stamp), photo.MAX_PHOTO_SIDE))
            kept = np.random.default_rng(len(descriptors)).permutation(len(descriptors))[:quota]
            found[-1] = descriptors[kept].astype(np.uint8)
    return found


def _sample(
    runner: Runner, files: ImageFiles, local: _Local, images: int, descriptors: int, seed: int
) -> list[np.ndarray]:
    """Up to so many SIFT descriptors from up to so many images, as an array for each image."""
    chosen = np.random.default_rng(seed).permutation(len(files))[:images]
    # In order, which files that hold many images are quickest to read in.
    tasks = split_batches(list(files[np.sort(chosen)].rows()), _IMAGES_A_TASK)
    sample = partial(_sample_block, local, descriptors // len(chosen))
    found = [image for task in runner.map("sift", sample, tasks) for image in task]
    return [own for place in chosen.argsort().argsort() if (own := found[place]) is not None]


def _words(runner: Runner, descriptors: np.ndarray, most: int, seed: int) -> np.ndarray:
    distinct = root_sift(np.unique(descriptors, axis=0))
    if (count := min(most, len(distinct) // _FEWEST_A_WORD)) < _FEWEST_A_WORD:
        return distinct[:most]
    return fit_visual_words(runner, open_source(distinct, "SIFT descriptors"), count, seed)


def _bow(runner: Runner, files: ImageFiles, seed: int) -> np.ndarray | None:
    wanted = _DESCRIPTORS_A_WORD * bag_of_words.BOW_WORDS
    images = _sample(
        runner, files, bag_of_words.dense_sift_descriptors, _IMAGES_FOR_BOW, wanted, seed
    )
    return _words(runner, np.vstack(images), bag_of_words.BOW_WORDS, seed) if images else None


def _grow(seed: int, descriptors: np.ndarray) -> list[tuple[np.ndarray, int]]:
    return vocabulary_tree.grow_subtree(root_sift(descriptors), seed)


def _tree(runner: Runner, files: ImageFiles, seed: int) -> np.ndarray | None:
    local, wanted = (
        vocabulary_tree.keypoint_sift_descriptors,
        _IMAGES_FOR_TREE * vocabulary_tree.MAX_WORDS_PER_IMAGE,
    )
    if not (images := _sample(runner, files, local, _IMAGES_FOR_TREE, wanted, seed)):
        return None
    descriptors = np.vstack(images)
    few = descriptors[:: len(descriptors) // _DESCRIPTORS_FOR_TRUNKS + 1]
    trunks = _words(runner, few, vocabulary_tree.TREE_ROOT_BRANCHES, seed)
    nearest = np.concatenate([nearest_words(root_sift(each), trunks)[0][:, 0] for each in images])
    shares = [descriptors[nearest == trunk] for trunk in range(len(trunks))]
    grown = runner.map("branches", partial(_grow, seed), shares, in_process=True)
    nodes = vocabulary_tree.assemble_vocabulary_tree(trunks, grown)
    vocabulary_tree.set_idf_weights(nodes, images)
    return nodes


_LEARNERS = {BOW_MEASURE: _bow, VOCABULARY_TREE_MEASURE: _tree}


def _learn(context: BuildContext, files: ImageFiles, name: str) -> StoreArray | None:
    def array(shape: Sequence[int]) -> StoreArray:
        table = schema.DICTIONARY.format(name)
        return context.draft.create_array(table, tuple(shape), "float32", _NODES_A_SHARD)

    journal = context.draft.open_journal(f"dictionary-{name}")
    if finished := journal.read_results():
        return array(finished[0])
    if (values := _LEARNERS[name](context.runner, files, context.settings.seed)) is None:
        return None
    (out := array(values.shape)).write(0, values)
    journal.write_results({0: values.shape})
    return out


def learn_dictionaries(
    context: BuildContext, files: ImageFiles, measures: Sequence[Measure]
) -> dict[str, StoreArray | None]:
    """For each measure that needs one, by name. None if the images show nothing to learn from."""
    return {m.name: _learn(context, files, m.name) for m in measures if m.name in _LEARNERS}
