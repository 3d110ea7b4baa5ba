"""A worker's caches of pages and of decoded chunks."""

import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import dask
import numpy as np
import pytest

from lcmd_dask.filesystem import Folder
from lcmd_dask.runtime.workers import Resources
from lcmd_dask.store import CachedTable, StoreArray, worker_cache
from lcmd_dask.store import array as codecs
from lcmd_dask.store.worker_cache import PAGE_BYTES, PAGE_CACHE_CONFIG_KEY, PageCache
from tests.support.internals import wait_for_idle_caches_to_be_freed
from tests.support.services import wait_until

VALUES = np.random.default_rng(0).random((8192, 64), np.float32)


@pytest.mark.parametrize("room", [0, 3 * PAGE_BYTES, 100 * PAGE_BYTES])
def test_a_cache_of_any_size_reads_what_was_written(s3, monkeypatch, tune, room):
    tune(chunk_cache_bytes=room // 10)
    monkeypatch.setattr(worker_cache, "_page_cache", pages := PageCache())
    array = StoreArray(Folder.at(s3), "a", VALUES.shape, "float32", (4096, 64)).with_sharding()
    with dask.config.set({PAGE_CACHE_CONFIG_KEY: room}):
        with worker_cache.task_io_scope("one"):
            array.write(0, VALUES)
        for run, count in (("one", 3), ("one", 900), ("two", 3), ("two", 900), ("two", 5)):
            rows = np.random.default_rng(count).integers(0, len(VALUES), count)
            with worker_cache.task_io_scope(run):
                np.testing.assert_array_equal(array.take(rows), VALUES[rows])
    pages.close()


def test_only_the_same_run_is_spared_the_bucket(s3):
    array = StoreArray(Folder.at(s3), "a", VALUES.shape, "float32", (4096, 64)).with_sharding()
    with worker_cache.task_io_scope("one"):
        array.write(0, VALUES)
    array.write(0, 1 - VALUES)
    for run, expected in (("one", VALUES), ("two", 1 - VALUES)):
        with worker_cache.task_io_scope(run):
            np.testing.assert_array_equal(array.read(), expected)


def test_a_shard_that_is_mostly_wanted_takes_one_request(s3, monkeypatch, tune):
    array = StoreArray(Folder.at(s3), "a", VALUES.shape, "float32", (8192, 64)).with_sharding()
    array.write(0, VALUES)
    asked, get_spans = [], Folder.get_spans
    monkeypatch.setattr(Folder, "get_spans", lambda *its: asked.extend(its[2]) or get_spans(*its))
    tune(small_array_bytes=0)
    for rows, pages in ((range(3000, 8000), [9]), (range(8000, 8010), [1, 1])):
        asked.clear()
        with worker_cache.task_io_scope(str(rows)):
            np.testing.assert_array_equal(array.read(rows), VALUES[rows])
        assert [len(span) // PAGE_BYTES for span in asked] == pages


def test_a_worker_goes_on_while_a_task_waits_for_its_write(s3, relay):
    def write(start):
        array.write(start, VALUES[start : start + 4096])

    array = StoreArray(Folder.at(s3), "a", VALUES.shape, "float32", (4096, 64)).with_sharding()
    noted = []
    journal = SimpleNamespace(read_results=dict, write_results=noted.extend)
    with Resources(None, 1).open_runner([]) as runner, ThreadPoolExecutor(1) as pool:
        relay.throttle(600, "/a/c.")
        stage = pool.submit(runner.map, "write", write, [0, 4096], journal=journal)
        try:
            (worker,) = runner.client.cluster.scheduler.workers.values()
            wait_until(lambda: len(worker.long_running) == 2, "both tasks to step aside", 60)
            assert not noted
        finally:
            relay.throttle(0)
        stage.result()
    assert sorted(noted) == [0, 1]
    np.testing.assert_array_equal(array.read(), VALUES)


@pytest.fixture
def counted(tmp_path, monkeypatch):
    """An array of 64 chunks, and a list that grows by each chunk that is decoded."""
    array = StoreArray(
        Folder.at(tmp_path), "a", VALUES.shape, "float32", (4096, 64)
    ).with_sharding()
    array.write_metadata()
    array.write(0, VALUES)
    calls, decode = [], codecs.decode_chunk
    monkeypatch.setattr(codecs, "decode_chunk", lambda *given: calls.append(decode(*given)))
    monkeypatch.setattr(worker_cache, "_chunk_cache", worker_cache.ChunkCache())
    return array, calls


def test_a_halo_larger_than_the_cache_still_finds_what_is_kept(counted, tune):
    array, calls = counted
    tune(chunk_cache_bytes=VALUES.nbytes // 2 + 4096)
    with worker_cache.task_io_scope("one"):
        array.read()
        array.take(np.arange(0, len(VALUES), 128))
        calls.clear()
        np.testing.assert_array_equal(array.read(), VALUES)
    assert len(calls) == 32


def test_a_full_table_cache_keeps_the_bands_that_are_in_use(counted):
    array, calls = counted
    cached = CachedTable(array, 4 * 128 * 256)
    calls.clear()
    for band in range(1, 64):
        rows = np.array([0, 128 * band])
        np.testing.assert_array_equal(cached.take(rows), VALUES[rows])
    assert len(calls) == 64


def test_caches_are_freed_only_when_no_task_runs(counted, tune):
    array, calls = counted
    tune(cache_idle_seconds=0)
    with worker_cache.task_io_scope("one"):
        with worker_cache.task_io_scope("one"):
            array.read()
        time.sleep(0.05)
        array.read()
    assert len(calls) == 64
    wait_for_idle_caches_to_be_freed()
    with worker_cache.task_io_scope("one"):
        array.read()
    assert len(calls) == 128
