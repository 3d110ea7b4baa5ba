"""The interface between images and a metric."""

from typing import Protocol

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.measures.metric import Metric


class UnusableImageError(LcmdError):
    """One image that a run can skip. The message is the reason; the caller names the file."""


class Describer(Protocol):
    """Turns an image into the row that its metric compares."""

    @property
    def width(self) -> int:
        """The length of every row."""

    @property
    def metric(self) -> Metric:
        """How rows are compared."""

    def describe(self, rgba: np.ndarray) -> np.ndarray:
        """A finite float32 row for a uint8 H × W × 4 image, or `UnusableImageError`."""
