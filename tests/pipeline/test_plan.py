"""The sizes that a plan chooses."""

import pytest

from lcmd_dask.measures.measure import Measure
from lcmd_dask.pipeline.plan import make_plan
from lcmd_dask.runtime.executor import Capacity
from lcmd_dask.settings import Settings

SMALL, LARGE = Capacity(2, 1, 1 << 30), Capacity(64, 4, 64 << 30)


@pytest.mark.parametrize(
    ("count", "width", "block"),
    [
        (10**6, 128, 8192),
        (5 * 10**6, 128, 16_384),
        (10**7, 128, 32_768),
        (10**8, 128, 32_768),
        (10**6, 768, 4096),
        (10**8, 768, 16_384),
    ],
)
def test_blocks_grow_with_the_collection_but_not_with_the_workers(count, width, block):
    measures = [Measure("vectors", "euclidean", width)]
    small, large = (make_plan(count, measures, Settings(), each) for each in (SMALL, LARGE))
    assert small.block == large.block == block
    assert small.memory <= SMALL.memory
