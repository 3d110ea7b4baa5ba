import subprocess
import sys

import dask.array
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans

from lcmd_dask import Dictionary, LcmdError
from tests.support.samples import sheet

DESCRIPTORS, UNSEEN = sheet(20_000), sheet(5000, seed=1)


def test_words_quantise_as_well_as_k_means_however_they_are_read():
    dictionary = Dictionary.fit(DESCRIPTORS, 64)
    theirs = -KMeans(64, n_init=1, random_state=0).fit(DESCRIPTORS).score(UNSEEN)
    assert (dictionary.assign(UNSEEN)[1] ** 2).sum() < 1.02 * theirs
    lazy = dask.array.from_array(DESCRIPTORS, chunks=3000)
    np.testing.assert_array_equal(Dictionary.fit(lazy, 64).words, dictionary.words)


@pytest.mark.parametrize("nearest", [1, 4, 50])
def test_multiple_assignment_matches_a_plain_search(nearest):
    words, descriptors = DESCRIPTORS[:50] + 1000, UNSEEN + 1000
    numbers, distances = Dictionary(words).assign(descriptors, nearest)
    plain = cdist(descriptors, words)
    np.testing.assert_allclose(distances, np.sort(plain)[:, :nearest], atol=1e-3)
    np.testing.assert_allclose(distances, np.take_along_axis(plain, numbers, 1), atol=1e-3)
    assert Dictionary(words).assign(descriptors[:0], nearest)[0].shape == (0, nearest)


def test_as_many_words_as_distinct_descriptors_are_those_descriptors():
    descriptors = np.tile((100 * DESCRIPTORS[:20] + 100).astype(np.uint8), (300, 1))
    assert Dictionary.fit(descriptors, 20).assign(descriptors)[1].max() < 0.5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Dictionary.fit(DESCRIPTORS[:9], 10), "only 9 distinct"),
        (lambda: Dictionary.fit(DESCRIPTORS, 0), "from 1 to 16,384 words"),
        (lambda: Dictionary.fit(DESCRIPTORS, 2.5), "from 1 to 16,384 words"),
        (lambda: Dictionary.fit(DESCRIPTORS, 2, seed=-1), "seed=-1"),
        (lambda: Dictionary(UNSEEN[:0]), "no rows"),
        (lambda: Dictionary(UNSEEN[:5] * np.nan), "row 0 has a NaN"),
        (lambda: Dictionary(UNSEEN[:5]).assign(UNSEEN, 6), "from 1 to the number of words"),
        (lambda: Dictionary(UNSEEN[:5]).assign(UNSEEN[:, :3]), "width 3, but the words"),
    ],
)
def test_bad_requests_are_refused(call, message):
    with pytest.raises(LcmdError, match=message):
        call()


def test_only_the_estimator_loads_scikit_learn():
    script = (
        "import sys; from lcmd_dask import Clustering, Dictionary, cluster; "
        "assert 'sklearn' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
