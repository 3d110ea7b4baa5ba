"""A worker's caches of pages and of decoded chunks."""

import dask
import numpy as np
import pytest

from lcmd_dask.folders import Folder
from lcmd_dask.store import Array, decoded, transfers
from lcmd_dask.store.pages import CACHE_SETTING, PAGE, PageCache

VALUES = np.random.default_rng(0).random((8192, 64), np.float32)


@pytest.mark.parametrize("room", [0, 3 * PAGE, 100 * PAGE])
def test_a_cache_of_any_size_reads_what_was_written(s3, monkeypatch, room):
    monkeypatch.setattr(decoded, "KEPT_BYTES", room // 10)
    monkeypatch.setattr(transfers, "_pages", pages := PageCache())
    array = Array(Folder.at(s3), "a", VALUES.shape, "float32", (4096, 64)).sharded()
    with dask.config.set({CACHE_SETTING: room}):
        with transfers.task_transfers("one"):
            array.write(0, VALUES)
        for run, count in (("one", 3), ("one", 900), ("two", 3), ("two", 900), ("two", 5)):
            rows = np.random.default_rng(count).integers(0, len(VALUES), count)
            with transfers.task_transfers(run):
                np.testing.assert_array_equal(array.take(rows), VALUES[rows])
    pages.close()


def test_only_the_same_run_is_spared_the_bucket(s3):
    array = Array(Folder.at(s3), "a", VALUES.shape, "float32", (4096, 64)).sharded()
    with transfers.task_transfers("one"):
        array.write(0, VALUES)
    array.write(0, 1 - VALUES)
    for run, expected in (("one", VALUES), ("two", 1 - VALUES)):
        with transfers.task_transfers(run):
            np.testing.assert_array_equal(array.read(), expected)
