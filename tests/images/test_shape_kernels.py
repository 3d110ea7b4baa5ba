import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import shortest_path
from scipy.spatial.distance import cdist

from lcmd_dask.images.inner_distance import (
    NO_EDGE_LENGTH,
    affine_normalising_map,
    all_pairs_shortest_paths,
    mapped_chord_lengths,
    normalised_chord_lengths,
    split_convex_parts,
    visibility_matrix,
)
from lcmd_dask.measures.contour_matching import (
    CONTOUR_COST_SHIFT,
    CONTOUR_FEATURE_SCALE,
    match_contours,
    pack_contour_features,
    unpack_contour_features,
)

seeds = st.integers(0, 2**32 - 1)


def unit_features(rng, points, count):
    features = rng.normal(size=(points, count))
    return features / np.linalg.norm(features, axis=1, keepdims=True)


def mirrored(features):
    return features[::-1] * np.repeat([1, -1], features.shape[1] // 2)


def matched(a, b, skip, band):
    rows = np.stack([pack_contour_features(a), pack_contour_features(b)])
    return match_contours(rows, rows, np.array([0, 1]), np.array([1, 0]), *a.shape, skip, band)


def plain_match(a, b, skip, band):
    """Edit distance from every start, beginning and ending anywhere within one stride of it."""
    n, stride = len(a), len(a) // 16
    least = np.inf
    for other in (b, np.roll(mirrored(b), 1, axis=0)):
        costs = cdist(a, other, "sqeuclidean") / 2
        starts = np.arange(0, n, stride)
        table = {(0, j): np.full(16, skip * max(0, j - stride + 1)) for j in range(band + stride)}
        for i in range(1, n + 1):
            for j in range(max(0, i - band), i + band + stride):
                moves = [
                    table.get((i - 1, j - 1), np.inf) + costs[i - 1, (starts + j - 1) % n],
                    table.get((i - 1, j), np.inf) + skip,
                    table.get((i, j - 1), np.inf) + skip,
                ]
                table[i, j] = np.minimum(moves[0], np.minimum(moves[1], moves[2]))
        least = min(least, *(table[n, n + end].min() for end in range(stride)))
    return least / n


@given(seeds, st.sampled_from([32, 64, 96, 128]), st.sampled_from([2, 28, 128]), st.booleans())
def test_matching_agrees_with_a_plain_programme(seed, points, count, alike):
    rng = np.random.default_rng(seed)
    a, b = unit_features(rng, points, count), unit_features(rng, points, count)
    if alike:
        kept = np.sort(rng.integers(0, points, points))
        b = np.roll(0.8 * mirrored(a)[kept] + 0.2 * b, rng.integers(points), axis=0)
    step = 2**CONTOUR_COST_SHIFT / CONTOUR_FEATURE_SCALE**2
    skip, band = step * int(rng.integers(5, 100)), int(rng.integers(0, 9))
    found = matched(a, b, skip, band)
    first, second = unpack_contour_features(
        np.array(sorted([pack_contour_features(a), pack_contour_features(b)], key=tuple)),
        points,
        count,
    )
    # Each point's cost is rounded up to a whole step.
    assert -1e-4 <= found[0] - plain_match(first, second, skip, band) <= step + 1e-4
    assert found[0] == found[1]


@given(seeds, st.integers(0, 63), st.booleans())
def test_a_shifted_or_mirrored_copy_costs_exactly_nothing(seed, shift, mirror):
    a = unit_features(np.random.default_rng(seed), 64, 32)
    b = np.roll(mirrored(a) if mirror else a, shift, axis=0)
    assert matched(a, b, 0.25, 8).tolist() == [0, 0]


def test_opposite_features_do_not_overflow():
    a = np.zeros((128, 128))
    a[:, :64] = 1 / 8
    # Every point is skipped, less the seven that a path may leave out between its two ends.
    np.testing.assert_allclose(matched(a, -a, 0.9, 16), 0.9 * (256 - 7) / 128, atol=0.01)
    assert matched(a, a, 0.9, 16).tolist() == [0, 0]


@given(seeds, st.sampled_from([2, 28, 32]))
def test_packing_keeps_features_to_half_a_level(seed, count):
    features = unit_features(np.random.default_rng(seed), 64, count)
    restored = unpack_contour_features(pack_contour_features(features)[None], 64, count)[0]
    np.testing.assert_allclose(restored, features, atol=0.501 / CONTOUR_FEATURE_SCALE)


def star(seed, n=20):
    rng = np.random.default_rng(seed)
    angles = (np.arange(n) + rng.uniform(0, 0.8, n)) * 2 * np.pi / n
    return np.column_stack([np.cos(angles), np.sin(angles)]) * rng.uniform(0.2, 1, (n, 1))


def inside(polygon, points):
    """By the winding number."""
    rays = polygon @ [1, 1j] - (points @ [1, 1j])[:, None]
    return np.angle(np.roll(rays, -1, axis=1) / rays).sum(axis=1) > np.pi


@pytest.mark.parametrize("seed", range(5))
def test_visible_chords_are_those_that_stay_inside(seed):
    polygon = star(seed)
    visible = visibility_matrix(polygon)
    for i, j in zip(*np.triu_indices(len(polygon), 2), strict=True):
        if j - i < len(polygon) - 1:
            chord = np.linspace(polygon[i], polygon[j], 2000)[1:-1]
            assert visible[i, j] == visible[j, i] == inside(polygon, chord).all()


@given(seeds)
def test_shortest_paths_agree_with_scipy(seed):
    polygon = star(seed)
    visible, straight = visibility_matrix(polygon), cdist(polygon, polygon)
    distances, steps = all_pairs_shortest_paths(np.where(visible, straight, NO_EDGE_LENGTH))
    np.testing.assert_allclose(distances, shortest_path(straight * visible), rtol=1e-5)
    i, j = np.indices(steps.shape)
    assert visible[i, steps].all()
    np.testing.assert_allclose(straight[i, steps] + distances[steps, j], distances, rtol=1e-5)


def elbow():
    corners = np.array([[0, 0], [6, 0], [6, 1], [1, 1], [1, 6], [0, 6]], float)
    sides = zip(corners, np.roll(corners, -1, axis=0), strict=True)
    return np.vstack([np.linspace(a, b, int(2 * abs(a - b).sum()), False) for a, b in sides])


def test_an_elbow_is_cut_at_its_joint():
    polygon = elbow()
    members = split_convex_parts(polygon, visibility_matrix(polygon))
    assert len(members) == 2 and members.any(axis=0).all()
    assert polygon[members.all(axis=0)].max() <= 1


@given(seeds)
def test_each_stretch_of_a_chord_takes_the_map_of_its_part(seed):
    polygon = star(seed)
    visible = visibility_matrix(polygon)
    members = split_convex_parts(polygon, visible)
    maps = np.random.default_rng(seed).normal(size=(len(members), 2, 2))
    lengths = mapped_chord_lengths(polygon, visible, members, maps)
    assert (lengths[~visible] == NO_EDGE_LENGTH).all()
    within_a_part = members.T @ members
    for i, j in np.argwhere(np.triu(visible & ~within_a_part))[::5]:
        chord = np.linspace(polygon[i], polygon[j], 1000)[1:-1]
        shares = [inside(polygon[member], chord).mean() for member in members]
        expected = shares @ np.linalg.norm(maps @ (polygon[j] - polygon[i]), axis=1)
        assert lengths[i, j] == pytest.approx(expected, abs=0.02)


def test_shearing_one_part_hardly_changes_normalised_paths():
    def inner_lengths(polygon):
        return np.where(visibility_matrix(polygon), cdist(polygon, polygon), NO_EDGE_LENGTH)

    def change(lengths):
        before, after = (all_pairs_shortest_paths(lengths(polygon))[0] for polygon in sheared)
        return np.abs(after - before).mean() / before.mean()

    sheared = [elbow() + (elbow()[:, 1:] - 1).clip(0) * [shear, 0] for shear in (0.3, 1.2)]
    assert change(normalised_chord_lengths) < change(inner_lengths) / 4


def test_a_parallelogram_becomes_a_square_of_its_area():
    corners = np.array([[0, 0], [4, 0], [6, 1], [2, 1]], float)
    square = corners @ affine_normalising_map(corners, 0.0)
    expected = 2 * np.sqrt([0, 1, 2, 1])
    np.testing.assert_allclose(cdist(square, square)[0], expected, rtol=0.05)
