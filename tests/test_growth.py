"""What a task reads does not grow with the collection.

The sizes at which the engine takes another level or pass are scaled down, to come into play here.
"""

import threading
from collections import Counter

import numpy as np
import pytest

import lcmd_dask
from lcmd_dask import planning
from lcmd_dask.compute import runner, sorting
from lcmd_dask.folders import Folder
from lcmd_dask.neighbours import cells, centres, recall
from lcmd_dask.store import arrays, decoded, schema
from tests.support.samples import assert_well_formed
from tests.support.stores import on_progress

SMALL, LARGE = 6000, 24_000


def plane(count):
    """Points of one density, so that a block has as many others around it at any size."""
    points = np.random.default_rng(0).random((count, 2)) * np.sqrt(count)
    return points @ np.linalg.qr(np.random.default_rng(1).normal(size=(32, 2)))[0].T


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    """For each size: the index, and the bytes read by each stage and by its hungriest task."""
    task, stages, built = threading.local(), [], {}
    get_spans, run_task = Folder.get_spans, runner._run_task

    def counting(*given):
        found = get_spans(*given)
        task.read = getattr(task, "read", 0) + sum(map(len, found))
        return found

    def run(*given):
        task.read = 0
        outcome = run_task(*given)
        reads.append((stages[-1], task.read))
        return outcome

    with pytest.MonkeyPatch.context() as patch, on_progress(lambda name, *_: stages.append(name)):
        for owner, name, value in (
            (Folder, "get_spans", counting),
            (runner, "_run_task", run),
            (planning, "_LARGEST_BLOCK", 256),
            (planning, "_USUAL_BLOCK", 256),
            (arrays, "_CHUNK_BYTES", 2048),
            (decoded, "KEPT_BYTES", 0),
            (sorting, "_FAN_IN", 12),
            (centres, "TOP", 24),
            (centres, "BEAM", 6),
            (cells, "_CENTRES_A_PROBE", 2),
            (recall, "_BLOCKS_AN_EXACT_TASK", (2, 2)),
        ):
            patch.setattr(owner, name, value)
        for count in (SMALL, LARGE):
            reads, store = [], tmp_path_factory.mktemp("growth")
            index, total = lcmd_dask.index(plane(count), store, candidates=512), Counter()
            for stage, size in reads:
                total[stage] += size
            built[count] = index, total, dict(sorted(reads))
    return built


def test_four_times_the_items_are_about_four_times_the_bytes(builds):
    (_, small, _), (_, large, _) = builds.values()
    assert small["neighbours"] > SMALL * 32 and small["arrange"] > SMALL * 32
    assert large.total() / LARGE < 1.35 * small.total() / SMALL


@pytest.mark.parametrize(
    "stage", ["assign", "arrange", "neighbours", "san", "graph", "walks", "scores"]
)
def test_no_task_reads_much_more(builds, stage):
    (_, _, small), (_, _, large) = builds.values()
    assert 0 < large[stage] < 2 * small[stage]


def test_segments_and_a_tree_of_centres_find_the_neighbours(builds):
    index = builds[LARGE][0]
    assert schema.CENTRE_LEVELS.format(1) in index._snapshot
    assert index.info()["search"]["recall"] > 0.95
    assert_well_formed(index, 100)
    assert list(index.query(plane(LARGE)[:20], top=5).items[:, 0]) == list(map(str, range(20)))
