"""Inputs for these tests, and ways to compare stores and to step into a running job."""

import io
import logging
from contextlib import contextmanager

import numpy as np
from PIL import Image

import lcmd_dask
from lcmd_dask.filesystem import Folder
from lcmd_dask.store.generations import Generation
from tests.support.samples import sheet

# Three blocks, so that a stage can stop with some of its tasks done.
X = sheet(600)
GROWN = np.vstack([X, sheet(12, seed=1)])


def save(location, array):
    folder, key = Folder.parent_and_key(location)
    np.save(file := io.BytesIO(), array)
    folder.put(key, file.getvalue())
    return str(location)


def save_images(location, numbers):
    """Small pictures in four hues."""
    folder = Folder.at(location)
    if folder.local_path:
        folder.local_path.mkdir(exist_ok=True)
    for number in numbers:
        hue = np.array([(200, 40, 40), (40, 200, 40), (40, 40, 200), (200, 200, 40)][number % 4])
        noise = np.random.default_rng(number).integers(-40, 40, (24, 24, 3))
        Image.fromarray((hue + noise).astype(np.uint8)).save(file := io.BytesIO(), "png")
        folder.put(f"{number:03d} é#%41.png", file.getvalue())
    return str(location)


def tables(store, number=None):
    generation = Generation.open(Folder.at(store), number)
    return {name: generation[name].read() for name in generation.record["tables"]}


def assert_same_tables(store, expected):
    np.testing.assert_equal(tables(store), expected)


def assert_sound(store):
    assert lcmd_dask.verify(store)["faults"] == []


def keys(store):
    return {file.key for file in Folder.at(store).list_files()}


def numbers(store):
    return [each["generation"] for each in lcmd_dask.generations(store)]


def resumed_tasks(store):
    return sum(cost["resumed"] for cost in lcmd_dask.Index(store).info()["stages"].values())


@contextmanager
def on_progress(callback):
    """Call `callback(stage, done, total)` in the job's own thread, as its tasks finish."""
    log = logging.getLogger("lcmd_dask.progress")

    def notice(record):
        callback(record.stage, record.done, record.total)
        return False

    level = log.level
    log.setLevel(logging.DEBUG)
    log.addFilter(notice)
    try:
        yield
    finally:
        log.removeFilter(notice)
        log.setLevel(level)


def at_stage(stage, action):
    """Do something once, when the first task of a stage has finished."""
    pending = [action]

    def look(name, done, _):
        if name == stage and done and pending:
            pending.pop()()

    return on_progress(look)


def before_stage(stage, action):
    """Do something once, before the first task of a stage starts."""
    pending = [action]
    return on_progress(lambda name, *_: name == stage and pending and pending.pop()())


def interrupt():
    raise KeyboardInterrupt
