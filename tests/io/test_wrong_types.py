"""Whatever a public function is given, it returns a result or raises an `LcmdError`."""

import inspect
import io
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse

import lcmd_dask
from lcmd_dask import LcmdError
from tests.support.samples import blobs

X, LABELS = blobs(12, classes=3)
DISTANCES = np.linalg.norm(X[:, None] - X, axis=2)


def odd_values():
    nested = []
    nested.append(nested)
    return [
        *(-2.5, float("nan"), 1j, "a\0b", "\udc80", "x" * 5000, "noise.bin", Path("absent"), b"xy"),
        *(object(), len, np.ndarray, np, slice(1), nested, io.StringIO("a"), set(), [[]]),
        *([None] * 12, [object()] * 12, [[1, 2], [3]], [1, "a"] * 6, [{"a": 1}, 2] * 6, [X, None]),
        *({"a": object()}, {None: 1}, {"a": {"b": {}}}, (X, LABELS), [10**30] * 12),
        *(np.array(3), np.zeros((0, 8)), np.ones((12, 2, 2)), np.zeros(12, "i4,f4"), DISTANCES),
        *(scipy.sparse.csr_array(X), pd.DataFrame(), pd.DataFrame({"a": [object()] * 12})),
        *(pd.Series(LABELS, [None] * 12), pd.Index(LABELS), pa.table({}), pa.nulls(12)),
    ]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd")
    lcmd_dask.index(X, folder / "store", attributes={"size": LABELS})
    (folder / "noise.bin").write_bytes(bytes(range(256)))
    return folder


def calls(index):
    """Each function with arguments that work."""
    return {
        "dry_run": (lcmd_dask.dry_run, {"inputs": X, "out": "new"}),
        "attribute": (lambda v: lcmd_dask.dry_run(X, "new", attributes={"a": v}), {"v": LABELS}),
        "update": (lcmd_dask.update, {"store": "store", "remove": []}),
        "assign": (lambda v: lcmd_dask.update("store", attributes={"size": {0: v}}), {"v": 0}),
        "Index": (lcmd_dask.Index, {"store": "store"}),
        "query": (index.query, {"inputs": X[0]}),
        "where": (
            lambda a, b: index.query(X[0], where={"size": {"=": a, ">": b}}),
            {"a": 1, "b": 0},
        ),
        "lookup": (index.lookup, {"ids": "1"}),
        "recommend": (index.recommend, {"like": "1"}),
        "evaluate": (index.evaluate, {"labels": LABELS}),
        "duplicates": (index.duplicates, {}),
        "cluster": (lcmd_dask.cluster, {"inputs": X[:0]}),
        "rerank": (lcmd_dask.rerank, {"queries": X[:1], "gallery": X[:1, :3]}),
        "truth": (lcmd_dask.evaluate_queries, {"results": DISTANCES, "truth": [[1]]}),
        "cameras": (lcmd_dask.evaluate_queries, {"results": DISTANCES, "labels": [LABELS] * 2}),
        "prune": (lcmd_dask.prune, {"store": "store"}),
        "ELSC": (
            lambda X, random_state: lcmd_dask.ELSC(2, random_state=random_state).fit(X),
            {"X": X[:0], "random_state": 0},
        ),
    }


@pytest.mark.slow
def test_no_argument_ends_in_another_error(store, monkeypatch):
    monkeypatch.chdir(store)
    failures = []
    for name, (function, usual) in calls(lcmd_dask.Index("store")).items():
        for parameter in inspect.signature(function).parameters:
            for value in odd_values():
                if parameter == "client" and isinstance(value, str):
                    continue  # That would be an address to connect to.
                try:
                    with suppress(LcmdError):
                        function(**usual | {parameter: value})
                except Exception as error:
                    failures.append(f"{name}({parameter}={value!r:.40}): {error!r}")
    assert not failures


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": np.linalg.norm}, "the name of a metric"),
        ({"metric": DISTANCES}, "a matrix of your own is an input"),
        ({"measures": [len]}, "the names of measures"),
    ],
)
def test_the_error_says_what_to_give(build, options, message):
    with pytest.raises(LcmdError, match=message):
        build(X, **options)
