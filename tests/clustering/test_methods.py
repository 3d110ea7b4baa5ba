"""ELSC on a store, the number that is suggested, and what a clustering shows."""

import logging

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.metrics import adjusted_rand_score as ari
from sklearn.metrics import homogeneity_score

import lcmd_dask
from lcmd_dask import ELSC, Index, LcmdError, cluster, update
from lcmd_dask.runtime.executor import collect_stage_costs
from tests.support.samples import blobs, people

FACES, OWNERS = people(300)
VECTORS, CLASSES = blobs(900, 48, spread=2.6)


@pytest.fixture
def small_samples(tune):
    """As if the collections were many times larger than a sample."""
    tune(elsc_sample_size=256, groups_per_region=128, regions_per_task=2, clustering_block_rows=128)


@pytest.fixture(params=["vectors", "store"])
def given_as(request, build):
    return build if request.param == "store" else np.asarray


def assert_represented(found):
    assert found.labels[found.representatives].tolist() == [*range(found.count)]


@pytest.mark.slow
@pytest.mark.parametrize(("vectors", "classes"), [(FACES, OWNERS), (VECTORS, CLASSES)])
def test_a_handful_or_hundreds_are_counted(given_as, vectors, classes):
    found, count = cluster(given := given_as(vectors)), len(set(classes))
    assert found.method == "elsc" and 0.8 * count <= found.count <= 1.2 * count
    assert ari(classes, found.labels) > 0.9 and found.confidence > 0.8
    assert found.coarser <= found.count / 2 and found.finer >= 2 * found.count
    assert_represented(found)
    assert (np.diff(np.bincount(found.labels)) <= 0).all()
    told = cluster(given, count)
    assert ari(classes, told.labels) > 0.9 and told.confidence is None and told.count == count


def test_in_noise_most_items_stand_alone(given_as):
    found = cluster(given_as(np.random.default_rng(0).normal(size=(900, 48))))
    assert found.count > 600 and found.confidence < 0.7


def test_the_coarser_level_joins_classes_that_are_akin():
    families = 1.1 * np.random.default_rng(1).normal(size=(4, 48))
    vectors, classes = blobs(1200, 48, 40, spread=2.2)
    found = cluster(vectors := vectors + families[classes % 4])
    assert found.count == 40 and 4 <= found.coarser <= 20
    # Pairing the classes at random gives about 0.6.
    assert homogeneity_score(classes % 4, cluster(vectors, found.coarser).labels) > 0.85


@pytest.mark.slow
def test_small_clusters_are_left_out_and_score_as_single_items(given_as):
    whole, found = (cluster(given_as(FACES), 300, min_size=least) for least in (1, 3))
    large = np.bincount(whole.labels)[whole.labels] >= 3
    np.testing.assert_array_equal(found.labels, np.where(large, whole.labels, -1))
    assert 0 < found.count == found.labels.max() + 1 < 300
    assert_represented(found)
    apart = np.where(large, whole.labels, 300 + np.arange(len(large)))
    assert found.evaluate(OWNERS)["ari"] == pytest.approx(ari(OWNERS, apart))
    assert found.table().to_pydict() == {"item": list(found.ids), "cluster": list(found.labels)}
    assert cluster(FACES, 300, min_size=99).representatives.tolist() == []
    with pytest.raises(LcmdError, match="min_size"):
        cluster(FACES, min_size=0)


@pytest.mark.parametrize(
    "options",
    [{}, {"method": "graph"}, {"preset": "paper"}, {"preset": "paper", "consensus": "mcla"}],
)
def test_a_representative_lies_well_inside_its_cluster(options):
    vectors = blobs(600, spread=0.5)[0]
    assert_represented(found := cluster(vectors, 6, **options))
    means = np.array([vectors[found.labels == n].mean(axis=0) for n in range(found.count)])
    gaps = np.linalg.norm(vectors - means[found.labels], axis=1)
    assert gaps[found.representatives].mean() < gaps.mean() and found.exemplars is None


def test_a_removed_representative_is_replaced(tmp_path):
    lcmd_dask.index(VECTORS, tmp_path)
    before = cluster(tmp_path, 6, min_size=2)
    chosen = before.ids[before.representatives]
    assert_represented(after := update(tmp_path, remove=chosen[:1]).clusters())
    assert (after.ids[after.representatives] == chosen).tolist() == [False] + [True] * 5


@pytest.mark.parametrize("options", [{"preset": "paper"}, {"metric": "precomputed"}])
def test_without_diffused_vectors_the_graph_is_cut(build, options):
    store = build(cdist(VECTORS, VECTORS) if "metric" in options else VECTORS, **options)
    found = cluster(store, 6)
    assert found.method == "graph"
    np.testing.assert_array_equal(found.labels, cluster(store, 6, method="graph").labels)


@pytest.mark.slow
@pytest.mark.parametrize("told", [True, False])
@pytest.mark.parametrize(
    ("vectors", "classes", "stage"), [(FACES, OWNERS, "merge"), (VECTORS, CLASSES, "assign")]
)
def test_a_store_larger_than_its_sample(build, small_samples, vectors, classes, stage, told):
    store, count = build(vectors, mode="candidates"), len(set(classes))
    with collect_stage_costs() as costs:
        found = cluster(store, count if told else None)
    assert costs[stage].tasks > 1 and costs["medoids"].tasks > 1
    assert found.count == pytest.approx(count, rel=0 if told else 0.2)
    assert ari(classes, found.labels) > 0.85
    assert_represented(found)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "stage"), [(6, "assign"), (300, "embed"), (300, "merge")])
def test_an_interrupted_clustering_goes_on(tmp_path, small_samples, count, stage):
    for name in "ab":
        lcmd_dask.index(VECTORS, tmp_path / name, mode="candidates")

    def interrupt(record):
        if (record.stage, record.done) == (stage, 2):
            raise KeyboardInterrupt

    progress = logging.getLogger("lcmd_dask.progress")
    progress.setLevel(logging.DEBUG)
    progress.addFilter(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            cluster(tmp_path / "a", count)
    finally:
        progress.removeFilter(interrupt)
        progress.setLevel(logging.NOTSET)
    assert Index(tmp_path / "a").clusters() is None
    with collect_stage_costs() as costs:
        found = cluster(tmp_path / "a", count)
    assert costs[stage].resumed >= 2 and costs["sample"].resumed == costs["sample"].tasks
    np.testing.assert_array_equal(found.labels, cluster(tmp_path / "b", count).labels)
    assert not list((tmp_path / "a").rglob("journal"))


def test_clustering_that_publishes_nothing_leaves_nothing(tmp_path):
    lcmd_dask.index(VECTORS[:200], tmp_path)
    cluster(tmp_path, 6)
    before = sorted(tmp_path.glob("data/*"))
    cluster(tmp_path, 6)
    with pytest.raises(LcmdError, match="too few"):
        cluster(tmp_path, 201)
    assert sorted(tmp_path.glob("data/*")) == before


def test_a_sample_of_vectors_grows_for_many_clusters_and_then_warns(tune, caplog):
    caplog.set_level(logging.WARNING, "lcmd_dask")
    tune(elsc_sample_size=400)
    assert ari(OWNERS, cluster(FACES).labels) > 0.9 and not caplog.text
    tune(max_elsc_sample_size=600)
    cluster(FACES)
    assert "cluster the store" in caplog.text


def test_overlapping_classes_keep_their_numbers_as_a_model_grows(caplog):
    caplog.set_level(logging.WARNING, "lcmd_dask")
    first = (grown := ELSC(6).fit(VECTORS[:450])).labels_
    after = grown.partial_fit(VECTORS[450:]).predict(VECTORS)
    assert (after[:450] == first).mean() > 0.95 and ari(CLASSES, after) > 0.9 and not caplog.text
