"""The sort of stored rows, against NumPy's."""

from functools import partial

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lcmd_dask.filesystem import Folder
from lcmd_dask.ranges import split_slices
from lcmd_dask.runtime import sort
from lcmd_dask.runtime.blocks import BuildContext
from lcmd_dask.runtime.executor import Capacity, Runner
from lcmd_dask.settings import Settings
from lcmd_dask.store.transaction import open_draft
from tests.support.internals import tuned

BLOCK = 64


@given(
    st.integers(0, 10**6),
    st.sampled_from([1, 63, 64, 65, 300, 641, 1100]),
    st.sampled_from([2, 50, 10**9]),
    st.sampled_from([None, 4 * BLOCK]),
    st.booleans(),
)
def test_rows_come_out_as_from_a_stable_sort(
    tmp_path_factory, seed, count, values, segment, rising
):
    keys = np.random.default_rng(seed).integers(0, values, count).astype(float)
    keys = np.sort(keys) if rising else keys
    folder, runner = (
        Folder.at(tmp_path_factory.mktemp("sort")),
        Runner(None, 1, Capacity(1, 1, 0), None),
    )
    with tuned(min_sort_fan_in=3), open_draft(folder, [], 0) as draft:
        context = BuildContext(runner, draft, Settings(), count, BLOCK, 0)
        out = {"row": context.create_array("row", None, "int32")}

        def produce(rows):
            return keys[rows], {"row": np.array(rows)}

        consume = partial(sort.write_columns, out)
        sort.sort_rows(context, "test", {"row": (None, "int32")}, produce, consume, segment)
        expected = [
            s.start + np.argsort(keys[s], kind="stable")
            for s in split_slices(count, segment or count)
        ]
        np.testing.assert_array_equal(out["row"].read(), np.concatenate(expected))
