"""Which measures suit a set of images."""

import logging
from contextlib import suppress

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.images.catalogue import ImageFiles, read_image_bytes
from lcmd_dask.images.decoder import decode_rgba
from lcmd_dask.measures.describer import UnusableImageError
from lcmd_dask.measures.images import (
    NETWORK_MEASURE,
    PHOTO_MEASURES_WITHOUT_NETWORK,
    parse_image_measures,
)
from lcmd_dask.measures.measure import Measure
from lcmd_dask.measures.network import NETWORK_INSTALL_COMMAND, is_network_installed
from lcmd_dask.measures.shapes import DEFAULT_SHAPE_MEASURES
from lcmd_dask.measures.silhouette import is_silhouette

log = logging.getLogger(__name__)

_JUDGED = 24
_SIDE = 1024
_MOST_TRIED = 200
_SILHOUETTE_SHARE = 0.75


def _verdicts(files: ImageFiles) -> list[bool]:
    """Whether each image of a sample is a silhouette. Broken and blank ones have no say."""
    verdicts: list[bool] = []
    waiting = np.random.default_rng(0).permutation(len(files))[:_MOST_TRIED]
    while len(waiting) and (wanted := _JUDGED - len(verdicts)):
        # In order, which files that hold many images are quickest to read in.
        numbers, waiting = np.sort(waiting[:wanted]), waiting[wanted:]
        for _, path, stamp in files[numbers].rows():
            with suppress(UnusableImageError):
                rgba = decode_rgba(read_image_bytes(path, stamp), _SIDE)
                if rgba[..., 3].any() and (rgba != rgba[0, 0]).any():
                    verdicts.append(is_silhouette(rgba))
    return verdicts


def _for_photographs() -> tuple[Measure, ...]:
    if not is_network_installed():
        log.info(f"{NETWORK_MEASURE} ranks photographs much better: {NETWORK_INSTALL_COMMAND}")
    else:
        try:
            return parse_image_measures([NETWORK_MEASURE])
        except LcmdError as error:
            log.warning(error)
    return parse_image_measures(PHOTO_MEASURES_WITHOUT_NETWORK)


def choose_image_measures(files: ImageFiles) -> tuple[Measure, ...]:
    """The best measures that are installed, for silhouettes or for photographs."""
    verdicts = _verdicts(files)
    if verdicts and np.mean(verdicts) >= _SILHOUETTE_SHARE:
        kind, measures = "silhouettes", parse_image_measures(DEFAULT_SHAPE_MEASURES)
    else:
        kind, measures = "photographs", _for_photographs()
    flags = " ".join(f"--measure {measure.name}" for measure in measures)
    log.info(f"{files.origin}: the images look like {kind}, so they are compared by {flags}")
    return measures
