"""The kernels of queries and updates, against dense arithmetic."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lcmd_dask.filesystem import Folder
from lcmd_dask.kernels import sparse_rows
from lcmd_dask.kernels.hashtable import RowHashMap, unique_with_inverse
from lcmd_dask.lcmd.ranking import promote_input_neighbours
from lcmd_dask.store import CachedTable, StoreArray, StoreTable
from tests.lcmd.reference_auto import with_first_page

COUNT = 40
seeds, widths = st.integers(0, 10**6), st.integers(1, 20)


def random_lists(rng, rows, width):
    items = rng.permuted(np.tile(np.arange(COUNT, dtype=np.int32), (rows, 1)), axis=1)[:, :width]
    return np.ascontiguousarray(items), rng.uniform(0.1, 1, items.shape).astype(np.float32)


def dense(items, values):
    matrix = np.zeros((len(items), COUNT))
    np.add.at(matrix, (np.arange(len(items))[:, None], items), values)
    return matrix


@given(seeds, widths, widths, st.booleans())
def test_a_blend_is_the_top_of_the_weighted_sum(seed, width, kept, squared):
    rng = np.random.default_rng(seed)
    items, values = random_lists(rng, 9, width)
    slots, shares = rng.integers(0, 9, (5, 3)), rng.random((5, 3), np.float32)
    sums = np.einsum("ie,iej->ij", shares, dense(items, values ** (1 + squared))[slots])
    sums[sums < np.sort(sums)[:, -kept, None]] = 0
    blended = sparse_rows.blend_lists(slots, shares, items, values, squared, kept)
    np.testing.assert_allclose(dense(*blended), sums, rtol=1e-5)


@given(seeds, widths, st.sampled_from([1, 1 << 8, 1 << 20]))
def test_products_and_values_match_dense_ones(seed, width, step):
    """With a large `step` between the items, they all want one slot."""
    rng = np.random.default_rng(seed)
    own, theirs = random_lists(rng, 4, width), random_lists(rng, COUNT, width)
    slots = rng.integers(0, COUNT, (4, 25))
    first = sparse_rows.mark_first_occurrences(slots.astype(np.int32))
    assert first.tolist() == [[s not in row[:j] for j, s in enumerate(row)] for row in slots]
    expected = np.take_along_axis(dense(*own) @ dense(*theirs).T, slots, axis=1) * first
    spread = own[0] * step, own[1], first, slots, theirs[0] * step, theirs[1]
    np.testing.assert_allclose(sparse_rows.sparse_dot_products(*spread), expected, rtol=1e-5)
    found = sparse_rows.look_up_values(*own, slots.astype(np.int32))
    np.testing.assert_array_equal(found, np.take_along_axis(dense(*own), slots, axis=1))


@given(seeds, widths, st.sampled_from([1.0, -1.0]))
def test_a_patched_list_has_the_best_of_the_old_and_the_new(seed, width, sign):
    rng = np.random.default_rng(seed)
    truth = rng.random(COUNT, np.float32)
    live = np.append(rng.random(COUNT) < 0.8, True)
    items = np.argsort(sign * truth[:30])[None, :width].astype(np.int32)
    values, survivors = truth[items], live[items].sum()
    owner, filler = np.array([COUNT], np.int32), 0.0 if sign < 0 else 9.0
    sparse_rows.drop_from_lists(owner, items, values, ~live[items], filler)
    assert list(items[0, survivors:]) == [COUNT] * (width - survivors)
    new = (30 + np.flatnonzero(live[30:COUNT])).astype(np.int32)
    known = np.concatenate([items[0, :survivors], new])
    sparse_rows.insert_into_lists(owner, items, values, np.zeros_like(new), new, truth[new], sign)
    best = known[np.argsort(sign * truth[known])][:width]
    assert list(items[0]) == [*best, *[COUNT] * (width - len(best))]
    assert list(values[0]) == [*truth[best], *[filler] * (width - len(best))]


@given(seeds, st.sampled_from([1, 100, 70_000]), st.sampled_from([1, 1 << 14]))
def test_places_find_rows_however_their_low_bits_agree(seed, count, step):
    rows = (np.random.default_rng(seed).integers(0, count + 1, count) * step).astype(np.int32)
    unique, inverse = np.unique(rows, return_inverse=True)
    np.testing.assert_equal(unique_with_inverse(rows), (unique, inverse))
    places = RowHashMap(unique[::2])
    np.testing.assert_equal(places.lookup(rows), np.where(inverse % 2, -1, inverse // 2))


def test_the_first_known_labels_vote_by_weight():
    labels = np.array([[-1, 2, 5, 5, 2], [-1] * 5], np.int32)
    weights = np.array([[9, 3, 2, 2, 2]] * 2, np.float32)
    assert [
        sparse_rows.weighted_majority_vote(labels, weights, voters).tolist() for voters in (2, 3)
    ] == [[2, -1], [5, -1]]


@given(seeds, st.integers(0, 2000))
def test_a_cache_of_any_size_reads_windows_as_numpy_does(tmp_path_factory, seed, budget):
    rng, values = np.random.default_rng(seed), np.arange(100, dtype=np.int32).reshape(50, 2)
    array = StoreArray(Folder.at(tmp_path_factory.mktemp("cache")), "a", (50, 2), "int32", (4, 2))
    array.write_metadata()
    array.write(0, values)
    cuts = [range(low, low + 17) for low in rng.integers(0, 33, 3).tolist()]
    cached, stacked = (
        CachedTable(StoreTable.stack(*map(array.slice_rows, cuts)), budget),
        values[np.concatenate(cuts)],
    )
    for size in (3, 1, 9, 2, 30, 4):
        rows = rng.integers(0, 51, (size, 2))
        np.testing.assert_array_equal(cached.take(rows), stacked[rows])


@given(st.integers(1, 30), st.integers(0, 999))
def test_the_first_page_is_that_of_moving_items_up(width, seed):
    scores = np.random.default_rng(seed).random((3, width), np.float32)
    expected = [with_first_page(np.argsort(-row), range(min(5, width))) for row in scores]
    promote_input_neighbours(scores, scores)
    assert np.argsort(-scores).tolist() == expected
