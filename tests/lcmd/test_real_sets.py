"""Quality on the labelled sets. jobs/benchmarks/quality.py checks the bars that take longer."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.metrics import normalized_mutual_info_score

import lcmd_dask

pytestmark = pytest.mark.slow

LEAST_MAP = {
    "mpeg7_distances": 92.0,
    "swedish_leaf_distances": 92.4,
    "digits": 93.2,
    "coil20": 95.0,
    "leaves100": 98.2,
    "mfeat": 97.0,
}
# From a dense float64 implementation of the paper.
PAPER_MAP = {"swedish_leaf_distances": 90.2, "digits": 89.2, "leaves100": 50.1}


@pytest.fixture
def load(real_data):
    def measures_and_labels(name):
        folder = real_data / name
        labels = np.loadtxt(folder / "labels.csv", str, delimiter=",", skiprows=1)[:, 1]
        return [np.load(path) for path in sorted(folder.glob("*.npy"))], labels

    return measures_and_labels


@pytest.fixture
def score(build):
    """Figures over whole lists, which lose the list length from their names."""

    def figures(measures, labels, **options):
        top = len(labels) - 1
        found = build(measures, top=top, **options).evaluate(labels)["reranked"]
        return {name.removesuffix(f"@{top}"): value for name, value in found.items()}

    return figures


def input_hits(measures, labels):
    """Whether each of an item's five nearest under the plain sum of distances has its class."""
    square = [m.shape[0] == m.shape[1] for m in measures]
    distances = [m + m.T if yes else cdist(m, m) for m, yes in zip(measures, square, strict=True)]
    total = sum(distance / distance.mean() for distance in distances)
    np.fill_diagonal(total, np.inf)
    return labels[np.argsort(total, axis=1)[:, :5]] == labels[:, None]


def thinned(measures, labels, size, seed):
    rng = np.random.default_rng(seed)
    chosen = [rng.permutation(np.flatnonzero(labels == c))[:size] for c in np.unique(labels)]
    rows = rng.permutation(np.concatenate(chosen))
    return [m[np.ix_(rows, rows)] if len(m) == len(m.T) else m[rows] for m in measures], labels[
        rows
    ]


@pytest.mark.parametrize("name", PAPER_MAP)
def test_paper_reproduces_the_dense_figures(load, score, name):
    found = score(*load(name), preset="paper")
    assert found["mAP"] == pytest.approx(PAPER_MAP[name], abs=1)
    if name == "swedish_leaf_distances":
        assert found["bull's eye"] >= 95


@pytest.mark.parametrize("name", LEAST_MAP)
def test_auto_beats_its_input_in_both_modes(load, score, build, name):
    measures, labels = load(name)
    whole = score(measures, labels)
    assert whole["mAP"] >= LEAST_MAP[name]
    assert whole["P@5"] >= 100 * input_hits(measures, labels).mean()
    # The default number of candidates would cut nothing from sets this small.
    cut = build(measures, candidates=1024).evaluate(labels)["reranked"]
    assert [cut["P@5"], cut["P@20"]] == pytest.approx([whole["P@5"], whole["P@20"]], abs=0.5)


def test_noise_and_a_second_copy_do_no_harm(load, score):
    measures, labels = load("leaves100")
    noise = np.random.default_rng(0).normal(size=(len(labels), 2))
    assert score([noise, *measures, 1000 * measures[1]], labels)["mAP"] >= LEAST_MAP["leaves100"]


def test_the_reverse_distance_does_no_harm(load, score):
    assert score(*load("coil20"), reverse=True)["mAP"] >= LEAST_MAP["coil20"] - 0.5


@pytest.mark.parametrize("name", ["leaves100", "mpeg7_distances"])
@pytest.mark.parametrize("size", [2, 4])
def test_tiny_classes_gain(load, score, name, size):
    draws = [thinned(*load(name), size, seed) for seed in range(3)]
    found = [score(*draw) for draw in draws]
    after = [each["N-S"] - 1 if size == 4 else each["P@1"] / 100 for each in found]
    before = [input_hits(*draw)[:, : size - 1].sum(axis=1).mean() for draw in draws]
    assert np.mean(after) >= np.mean(before)


def test_a_network_gains_from_lists_and_from_diffused_vectors(load, score, build):
    (vectors,), labels = load("embeddings/eth80")
    assert score([vectors], labels, metric="cosine")["mAP"] >= 48

    def precision(rows):
        nearest = np.argsort(cdist(rows[:500], rows, "cosine"), axis=1)[:, 1:41]
        return (labels[nearest] == labels[:500, None]).mean()

    assert precision(build(vectors, metric="cosine").embeddings()) > precision(vectors) + 0.05


def test_affinity_propagation_does_not_end_on_oscillating_messages(load, tmp_path):
    measures, labels = load("digits")
    lcmd_dask.index(measures, tmp_path / "store")
    found = lcmd_dask.cluster(tmp_path / "store", 10, method="affinity", seed=4)
    assert found.converged and normalized_mutual_info_score(labels, found.labels) > 0.88
