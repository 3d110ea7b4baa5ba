"""The measures of images, by name."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.measures import bag_of_words, overlap_metric, photo
from lcmd_dask.measures.measure import CONTOUR_METRIC, OVERLAP_METRIC, Measure
from lcmd_dask.measures.network import DEFAULT_NETWORK_MODEL, load_network
from lcmd_dask.measures.shapes import SHAPE_MEASURES
from lcmd_dask.measures.vocabulary_tree import VocabularyTree

# From an RGBA image to a measure's row, or `UnusableImageError`.
DescribeFunction = Callable[[np.ndarray], np.ndarray]

COLOUR_MEASURE, BOW_MEASURE, VOCABULARY_TREE_MEASURE, NETWORK_MEASURE = (
    "colour",
    "bow",
    "vocabulary-tree",
    "dinov2",
)
PHOTO_MEASURES_WITHOUT_NETWORK = (COLOUR_MEASURE, BOW_MEASURE)

_BUILT_IN = {
    **{name: Measure(name, CONTOUR_METRIC, shape.width) for name, shape in SHAPE_MEASURES.items()},
    COLOUR_MEASURE: Measure(COLOUR_MEASURE, "euclidean", photo.COLOUR_WIDTH),
    BOW_MEASURE: Measure(BOW_MEASURE, "chi2", bag_of_words.BOW_WIDTH),
    VOCABULARY_TREE_MEASURE: Measure(
        VOCABULARY_TREE_MEASURE, OVERLAP_METRIC, overlap_metric.SPARSE_HISTOGRAM_WIDTH
    ),
}
_OTHER_NAMES = {"color": COLOUR_MEASURE}


def _name_and_model(text: str) -> tuple[str, str]:
    name, given, model = (part.strip() for part in text.partition("="))
    plain = re.sub(r"[_ ]", "-", name.lower())
    plain = _OTHER_NAMES.get(plain, plain)
    if plain in _BUILT_IN and not given:
        return plain, ""
    if plain == NETWORK_MEASURE:
        return plain, model or DEFAULT_NETWORK_MODEL
    if plain in _BUILT_IN or not (name and model):
        known = ", ".join([*_BUILT_IN, NETWORK_MEASURE])
        raise LcmdError(f"--measure {text}: choose one of {known}, or a new NAME=MODEL")
    return name, model


def _network_measure(name: str, model: str) -> Measure:
    if model.startswith(("/", ".", "~")) or Path(model).is_dir():
        model = str(Path(model).expanduser().absolute())
    network = load_network(model)
    return Measure(name, "cosine", network.width, model=model, probe=network.probe)


def parse_image_measures(texts: Sequence[str]) -> tuple[Measure, ...]:
    """The measures for values of `--measure`: NAME, or NAME=MODEL for a network."""
    asked = dict.fromkeys(map(_name_and_model, texts))
    if len(dict(list(asked))) < len(asked):
        raise LcmdError("--measure: two networks have the same name")
    return tuple(
        replace(_network_measure(name, model) if model else _BUILT_IN[name], of_images=True)
        for name, model in asked
    )


def max_image_side(measure: Measure) -> int | None:
    """The size to which an image is shrunk for this measure; None keeps every pixel."""
    return None if measure.metric == CONTOUR_METRIC else photo.MAX_PHOTO_SIDE


def make_describe_function(measure: Measure) -> DescribeFunction:
    if measure.model:
        return load_network(measure.model, measure.probe).describe
    return (
        photo.colour_histogram
        if measure.name == COLOUR_MEASURE
        else SHAPE_MEASURES[measure.name].describe
    )


def make_dictionary_describe_function(name: str, dictionary: np.ndarray) -> DescribeFunction:
    return (
        partial(bag_of_words.bag_of_words_histogram, dictionary)
        if name == BOW_MEASURE
        else VocabularyTree(dictionary).describe
    )
