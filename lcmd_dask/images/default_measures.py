"""Which measures suit a set of images."""

import logging
from contextlib import suppress

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.images.catalogue import ImageFiles, read_image
from lcmd_dask.images.decoder import decode
from lcmd_dask.measures.describer import UnusableImage
from lcmd_dask.measures.images import NETWORK, PHOTO_MEASURES_WITHOUT_NETWORK, image_measures
from lcmd_dask.measures.measure import Measure
from lcmd_dask.measures.network import INSTALL, is_installed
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
            with suppress(UnusableImage):
                rgba = decode(read_image(path, stamp), _SIDE)
                if rgba[..., 3].any() and (rgba != rgba[0, 0]).any():
                    verdicts.append(is_silhouette(rgba))
    return verdicts


def _for_photographs() -> tuple[Measure, ...]:
    if not is_installed():
        log.info(f"{NETWORK} ranks photographs much better: {INSTALL}")
    else:
        try:
            return image_measures([NETWORK])
        except LcmdError as error:
            log.warning(error)
    return image_measures(PHOTO_MEASURES_WITHOUT_NETWORK)


def choose_measures(files: ImageFiles) -> tuple[Measure, ...]:
    """The best measures that are installed, for silhouettes or for photographs."""
    verdicts = _verdicts(files)
    if verdicts and np.mean(verdicts) >= _SILHOUETTE_SHARE:
        kind, measures = "silhouettes", image_measures(DEFAULT_SHAPE_MEASURES)
    else:
        kind, measures = "photographs", _for_photographs()
    flags = " ".join(f"--measure {measure.name}" for measure in measures)
    log.info(f"{files.origin}: the images look like {kind}, so they are compared by {flags}")
    return measures
