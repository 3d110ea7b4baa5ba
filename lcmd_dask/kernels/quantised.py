"""Tell vectors that were decoded from short product-quantiser codes."""

import numpy as np

from lcmd_dask.kernels.whitening import l2_normalise

_CODE_BYTES, _CODEWORDS = 8, 256
_NARROWEST_PART = 4
_ROUNDING = 1e-5


def _directions(rows: np.ndarray) -> int:
    """About how many the rows have. Lengths are left out, as the cosine changes them."""
    along = (
        l2_normalise(rows) @ l2_normalise(np.sin(np.arange(1.0, rows.shape[1] + 1) ** 2)[None])[0]
    )
    return int((np.diff(np.sort(along)) > _ROUNDING).sum()) + 1


def is_product_quantised(rows: np.ndarray) -> bool:
    """Whether many different rows are each made of eight parts, out of 256 for each part."""
    if rows.shape[1] < _CODE_BYTES * _NARROWEST_PART or rows.shape[1] % _CODE_BYTES:
        return False
    most = max(map(_directions, np.hsplit(rows, _CODE_BYTES)))
    return _CODEWORDS // 2 < most <= _CODEWORDS and _directions(rows) > 2 * _CODEWORDS
