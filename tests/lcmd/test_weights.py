import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from lcmd_dask.kernels.distances import typical_distance
from lcmd_dask.lcmd.weights import learn_measure_weights
from lcmd_dask.neighbours.items import sample_rows


def distances_of(points):
    return cdist(points, points).astype(np.float32)


def noise(count, width, seed=0):
    return distances_of(np.random.default_rng(seed).normal(size=(count, width)))


def shuffled(distance, share):
    """The same measure, with `share` of the items swapped among themselves."""
    rng = np.random.default_rng(0)
    order = np.arange(len(distance))
    wrong = rng.permutation(order)[: int(share * len(order))]
    order[wrong] = rng.permutation(wrong)
    return distance[np.ix_(order, order)]


def lacking(distance, items):
    distance = distance.copy()
    distance[items] = distance[:, items] = np.nan
    return distance


def load(folder):
    return [distances_of(np.load(path)[:1000]) for path in sorted(folder.glob("*.npy"))]


@pytest.fixture(scope="module")
def sets(real_data):
    return {name: load(real_data / name) for name in ("digits", "coil20", "leaves100")}


@pytest.mark.parametrize("width", [1, 2, 3, 12, 100])
@pytest.mark.parametrize("name", ["digits", "coil20", "leaves100"])
def test_noise_is_dropped_even_when_given_first(sets, name, width):
    weights = learn_measure_weights([noise(len(sets[name][0]), width), *sets[name]])
    assert weights[0] == 0
    assert weights[1:] == pytest.approx(learn_measure_weights(sets[name]))


def test_two_kinds_of_noise_do_not_outvote_one_real_measure(sets):
    (digits,) = sets["digits"]
    inputs = [noise(len(digits), 2), noise(len(digits), 2, seed=1), digits]
    assert learn_measure_weights(inputs).tolist() == [0, 0, 1]


def embeddings(count, seed=0):
    """Overlapping classes of ten, which have far weaker clusters than `places`."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % max(count // 10, 3)
    return rng.normal(size=(labels.max() + 1, 64))[labels] + 1.2 * rng.normal(size=(count, 64))


def places(count, seed=1):
    rng = np.random.default_rng(seed)
    towns = 5 * rng.normal(size=(30, 2))
    return towns[rng.integers(30, size=count)] + 0.3 * rng.normal(size=(count, 2))


def cosine_distances_of(points):
    return cdist(points, points, "cosine").clip(0).astype(np.float32)


@pytest.mark.parametrize("form", [distances_of, cosine_distances_of])
@pytest.mark.parametrize("width", [2, 8, 300])
@pytest.mark.parametrize("count", [16, 30, 60, 150, 400])
def test_noise_is_dropped_from_a_collection_of_any_size(count, width, form):
    real = form(embeddings(count))
    junk = form(np.random.default_rng(1).normal(size=(count, width)))
    assert learn_measure_weights([junk, real]).tolist() == [0, 1]
    assert learn_measure_weights([real, junk]).tolist() == [1, 0]


@pytest.mark.parametrize("scales", [1, np.geomspace(1, 100, 8)], ids=["equal", "unequal"])
@pytest.mark.parametrize("kind", ["uniform", "normal"])
def test_noise_is_dropped_whatever_the_scales_of_its_columns(kind, scales):
    junk = getattr(np.random.default_rng(1), kind)(size=(300, 8)) * scales
    inputs = [distances_of(junk), distances_of(embeddings(300))]
    assert learn_measure_weights(inputs).tolist() == [0, 1]


@pytest.mark.parametrize(("kind", "width"), [("exponential", 8), ("lognormal", 32)])
def test_noise_with_a_heavy_tail_is_dropped(kind, width):
    junk = getattr(np.random.default_rng(1), kind)(size=(300, width))
    inputs = [distances_of(junk), distances_of(embeddings(300))]
    assert learn_measure_weights(inputs).tolist() == [0, 1]


def distances_under(metric, points):
    if metric != "chi2":
        return np.nan_to_num(cdist(points, points, metric), nan=1).clip(0).astype(np.float32)
    shares = points / points.sum(axis=1, keepdims=True).clip(1e-9)
    rows = [(np.square(shares - row) / (shares + row + 1e-12)).sum(axis=1) for row in shares]
    return np.array(rows, np.float32)


@pytest.mark.parametrize("metric", ["euclidean", "cityblock", "hamming", "cosine", "chi2"])
@pytest.mark.parametrize(("count", "width", "density"), [(200, 64, 0.1), (400, 300, 0.03)])
def test_sparse_noise_is_dropped_when_given_first(count, width, density, metric):
    junk = (np.random.default_rng(2).random((count, width)) < density).astype(float)
    inputs = [distances_under(metric, junk), distances_of(embeddings(count))]
    assert learn_measure_weights(inputs).tolist() == [0, 1]


@pytest.mark.parametrize("metric", ["cityblock", "cosine", "chi2"])
@pytest.mark.parametrize("kind", ["uniform", "exponential"])
@pytest.mark.parametrize(("count", "width"), [(200, 8), (400, 3), (400, 100)])
def test_noise_is_dropped_under_any_metric(count, width, kind, metric):
    junk = getattr(np.random.default_rng(1), kind)(size=(count, width))
    inputs = [distances_under(metric, junk), distances_of(embeddings(count))]
    assert learn_measure_weights(inputs).tolist() == [0, 1]


@pytest.mark.parametrize("metric", ["cityblock", "hamming", "cosine", "chi2"])
def test_real_binary_data_are_kept_under_any_metric(real_data, metric):
    ink = (np.load(real_data / "digits" / "pixels.npy")[:400] > 8).astype(float)
    inputs = [distances_under(metric, ink), distances_of(places(400))]
    assert learn_measure_weights(inputs).tolist() == [1, 0]


def test_an_outlier_does_not_make_noise_look_real():
    junk = np.random.default_rng(1).normal(size=(150, 8))
    junk[0] = 1e6
    inputs = [distances_of(junk), distances_of(embeddings(150))]
    assert learn_measure_weights(inputs).tolist() == [0, 1]


@pytest.mark.parametrize("form", [distances_of, cosine_distances_of])
@pytest.mark.parametrize("count", [150, 1000])
def test_the_first_of_two_unrelated_measures_is_kept(count, form):
    inputs = [form(embeddings(count)), distances_of(places(count))]
    assert learn_measure_weights(inputs).tolist() == [1, 0]
    assert learn_measure_weights(inputs[::-1]).tolist() == [1, 0]


@pytest.mark.parametrize("count", [150, 400])
def test_later_measures_that_agree_do_not_outvote_the_first(count):
    jitter = np.random.default_rng(2).normal(size=(2, count, 2))
    inputs = [embeddings(count), places(count), *(places(count) + jitter)]
    assert learn_measure_weights(list(map(distances_of, inputs))).tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize("count", [30, 50, 80, 120, 190])
def test_views_of_many_small_classes_are_all_kept_in_a_small_collection(sets, count):
    for start in range(0, 800, 200):
        rows = slice(start, start + count)
        assert learn_measure_weights([view[rows, rows] for view in sets["leaves100"]]).min() > 0.1


def test_a_dropped_measure_is_named_with_the_option_that_keeps_it(build, caplog):
    caplog.set_level("WARNING", "lcmd_dask")
    inputs = {"photos": embeddings(150), "shops": places(150)}
    build(inputs, steps=0)
    (message,) = caplog.messages
    assert "'shops' is not used" in message
    assert "`weights={'shops': 1}`" in message


@pytest.mark.parametrize("weights", [{"shops": 1}, {"shops": 0}])
def test_given_weights_are_used_without_a_warning(build, caplog, weights):
    caplog.set_level("WARNING", "lcmd_dask")
    index = build({"photos": embeddings(150), "shops": places(150)}, steps=0, weights=weights)
    assert index.info()["measures"][1]["weight"] == weights["shops"] / 2
    assert not caplog.messages


def test_a_nearly_dropped_measure_is_named(build, caplog, monkeypatch):
    caplog.set_level("WARNING", "lcmd_dask")
    shares = np.array([0.001, 0.999])
    monkeypatch.setattr("lcmd_dask.lcmd.weights.learn_measure_weights", lambda *_: shares)
    build({"shops": places(50), "photos": embeddings(50)}, steps=0)
    (message,) = caplog.messages
    assert "'shops' has a weight of only 0.001" in message


def test_copies_of_a_measure_share_its_weight(sets):
    views = sets["leaves100"]
    *weights, copy = learn_measure_weights([*views, views[1] * 1000])
    assert copy == weights[1]
    weights[1] += copy
    assert weights == pytest.approx(learn_measure_weights(views))


def test_a_copy_does_not_vouch_for_noise(sets):
    (digits,) = sets["digits"]
    junk = noise(len(digits), 3)
    assert learn_measure_weights([junk, junk, digits]).tolist() == [0, 0, 1]


@pytest.mark.parametrize("factor", [1e-6, 1000])
def test_units_do_not_matter(sets, factor):
    first, *others = sets["leaves100"]
    scaled = learn_measure_weights([first * np.float32(factor), *others])
    assert scaled == pytest.approx(learn_measure_weights([first, *others]), abs=1e-3)


def test_repeated_items_do_not_make_noise_agree(sets):
    (digits,) = sets["digits"]
    rows = np.tile(np.arange(500), 4)
    inputs = [measure[np.ix_(rows, rows)] for measure in (noise(500, 2), digits)]
    assert learn_measure_weights(inputs).tolist() == [0, 1]


@pytest.mark.parametrize("name", ["digits", "coil20", "leaves100"])
def test_a_measure_that_is_right_for_a_fifth_of_the_items_is_dropped(sets, name):
    assert learn_measure_weights([*sets[name], shuffled(sets[name][0], 0.8)])[-1] == 0


def test_views_that_complete_each_other_are_all_kept(sets):
    assert learn_measure_weights(sets["leaves100"]).min() > 0.15


def two_views(classes, size):
    """Each view is noisy, and they have nothing in common but the classes."""
    rng, labels = np.random.default_rng(0), np.arange(classes * size) % classes
    centres = rng.normal(size=(2, classes, 16))
    return list(centres[:, labels] + rng.normal(0, 0.3, (2, len(labels), 16)))


def test_views_that_agree_only_on_pairs_are_both_kept():
    assert learn_measure_weights([distances_of(view) for view in two_views(150, 2)]).min() > 0.4


@pytest.mark.slow
@pytest.mark.parametrize("form", [np.asarray, distances_of], ids=["vectors", "matrices"])
def test_agreement_that_the_sample_cannot_show_is_found_in_the_collection(build, tune, form):
    tune(fusion_sample_size=200)
    views = two_views(1500, 2)
    junk = np.random.default_rng(1).normal(size=views[0].shape)
    sample = sample_rows(3000, 200, seed=0)
    assert learn_measure_weights([distances_of(view[sample]) for view in views]).min() == 0
    index = build([form(each) for each in (junk, *views)], mode="candidates", steps=0)
    weights = [measure["weight"] for measure in index.info()["measures"]]
    assert weights == pytest.approx([0, 0.5, 0.5], abs=0.05)


def test_an_outlier_moves_neither_scale_nor_weights():
    first, second = two_views(20, 15)
    before = [distances_of(first), distances_of(second)]
    first[0] = 1e6
    assert typical_distance(distances_of(first)) == pytest.approx(
        typical_distance(before[0]), rel=0.005
    )
    after = learn_measure_weights([distances_of(first), before[1]])
    assert after == pytest.approx(learn_measure_weights(before), abs=0.02)


def test_a_weak_measure_gives_way_to_a_strong_one(real_data, sets):
    pixels = np.load(real_data / "digits" / "pixels.npy")[:1000]
    blurred = pixels + np.random.default_rng(0).normal(0, 1.3 * pixels.std(), pixels.shape)
    assert 0 < learn_measure_weights([distances_of(blurred), *sets["digits"]])[0] < 0.25


def test_missing_items_barely_move_the_weights(sets):
    views = sets["leaves100"]
    gappy = [lacking(view, slice(start, None, 10)) for start, view in enumerate(views)]
    assert learn_measure_weights(gappy) == pytest.approx(learn_measure_weights(views), abs=0.05)


def test_measures_of_different_items_are_both_kept(sets):
    (digits,) = sets["digits"]
    halves = [lacking(digits, slice(start, None, 2)) for start in (0, 1)]
    assert learn_measure_weights(halves).min() > 0.3


@pytest.mark.parametrize("value", [0, 1, np.nan])
def test_a_constant_measure_is_dropped(value):
    constant = np.full((50, 50), value, np.float32)
    assert learn_measure_weights([constant, noise(50, 3)]).tolist() == [0, 1]


@pytest.mark.filterwarnings("error")
@given(
    count=st.sampled_from([2, 3, 14, 15, 19, 20, 50, 260]),
    measures=st.lists(
        st.tuples(st.sampled_from([1, 2, 5, 1000]), st.sampled_from([0, 0.3, 0.99, 1])),
        min_size=1,
        max_size=4,
    ),
    seed=st.integers(0, 1000),
)
def test_any_input_gives_shares_of_one_and_is_left_as_it_was(count, measures, seed):
    rng = np.random.default_rng(seed)
    inputs = [
        lacking(distances_of(rng.integers(levels, size=(count, 2))), rng.random(count) < missing)
        for levels, missing in measures
    ]
    before = np.array(inputs)
    weights = learn_measure_weights(inputs)
    assert weights.shape == (len(inputs),)
    assert weights.min() >= 0
    assert weights.sum() == pytest.approx(1)
    np.testing.assert_array_equal(inputs, before)
