import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lcmd_dask.runtime.blocks import iter_halo_batches


@given(st.integers(0, 999), st.integers(1, 60), st.integers(0, 90), st.sampled_from([1, 4]))
def test_batches_are_the_longest_whose_halos_fit(seed, count, most, step):
    wanted, start = np.random.default_rng(seed).integers(0, 100, (count, 3)) << 16, 0
    for part, halo, slots in iter_halo_batches(wanted, most, step):
        assert part.start == start and start % step == 0
        np.testing.assert_array_equal(halo, np.unique(wanted[part]))
        np.testing.assert_array_equal(halo[slots], wanted[part])
        assert len(halo) <= most or len(slots) <= step
        assert part.stop == count or len(np.unique(wanted[start : part.stop + step])) > most
        start = part.stop
    assert start == count


def test_a_halo_may_outgrow_the_first_hash_table():
    wanted = np.random.default_rng(0).permutation(100_000).reshape(-1, 10)
    assert [len(halo) for _, halo, _ in iter_halo_batches(wanted, 70_005, 1)] == [70_000, 30_000]
