"""Small made-up collections, and ways to compare results."""

import numpy as np

from lcmd_dask import Index


def blobs(count=300, width=8, classes=6, seed=0, spread=1.0):
    """Vectors around a few centres, and their classes. Seeds change the noise alone."""
    labels = np.arange(count) % classes
    centres = np.random.default_rng(width).normal(0, 2, (classes, width))
    return centres[labels] + np.random.default_rng(seed).normal(0, spread, (count, width)), labels


def people(count, width=64, spread=0.4, most=5, seed=0):
    """One to `most` vectors around each of `count` centres, shuffled; and whose they are."""
    rng = np.random.default_rng(seed)
    owners = rng.permutation(np.arange(count).repeat(rng.integers(1, most + 1, count)))
    vectors = rng.normal(size=(count, width))[owners] + rng.normal(0, spread, (len(owners), width))
    return vectors.astype(np.float32), owners


def sheet(count, width=12, seed=0):
    """Vectors on a curved sheet, where neighbourhoods overlap and there are no clusters."""
    place = np.random.default_rng(seed).uniform(0, 3, (count, 3))
    return np.sin(place @ np.random.default_rng(width).normal(size=(3, width))).astype(np.float32)


def dense_scores(index: Index):
    """The lists as an n × n array, with zero for what is not listed."""
    items, scores = index.ranks()
    dense = np.zeros((len(items), len(items)))
    np.put_along_axis(dense, items, scores, axis=1)
    return dense


def overlap(first, second):
    """The mean share of a list that the other list has too."""
    return np.mean([len(set(a) & set(b)) / len(a) for a, b in zip(first, second, strict=True)])


def assert_well_formed(index: Index, top):
    items, scores = index.ranks()
    assert items.shape == (len(index), top)
    assert items.min() >= 0 and items.max() < len(index)
    assert (items != np.arange(len(index))[:, None]).all()
    assert (np.diff(np.sort(items, axis=1), axis=1) > 0).all()
    assert np.isfinite(scores).all() and (np.diff(scores, axis=1) <= 0).all()


def assert_same_lists(first: Index, second: Index):
    for ours, theirs in zip(first.ranks(), second.ranks(), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def files_under(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_close(ours, theirs, share):
    """Scores agree to a share of each row's best."""
    others = ~np.eye(len(ours), dtype=bool)
    ours, theirs = ours * others, theirs * others
    assert (np.abs(ours - theirs).max(axis=1) <= share * theirs.max(axis=1)).all()
