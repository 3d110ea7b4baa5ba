"""Each stage's processor time beside the least that its arithmetic and its bytes could take.

python jobs/benchmarks/limits.py
"""

import logging
import shutil
import time
import timeit
from collections import defaultdict

import numpy as np
import psutil
from commands import STORE
from datasets import moved_fashion
from threadpoolctl import threadpool_limits

import lcmd_dask
from lcmd_dask.filesystem import Folder
from lcmd_dask.lcmd.diffusion import ENTRIES_PER_WALK, iter_candidate_groups
from lcmd_dask.lcmd.parameters import WalkParams
from lcmd_dask.neighbours.ivf import ROWS_PER_CELL
from lcmd_dask.runtime.executor import progress_log
from lcmd_dask.store import Snapshot, schema

COUNT, WIDTH = 300_000, 128
OWN_ROWS = ("neighbours", "learn", "san", "graph", "walks", "scores")


def rate(amount, function, calls):
    return amount * calls / min(timeit.repeat(function, number=calls, repeat=7))


def core_rates():
    """One core's FLOP/s in a matrix product, and its bytes/s from L2 and in a copy."""
    square, small, large, out = (
        np.ones(shape, np.float32) for shape in ((2048, 2048), (2, 1 << 16), 1 << 26, 1 << 26)
    )
    with threadpool_limits(1):
        return (
            rate(2 * 2048**3, lambda: square @ square, 1),
            rate(small.nbytes, lambda: small[0] @ small[1], 1000),
            rate(large.nbytes, lambda: np.copyto(out, large), 1),
        )


class Meter(logging.Handler):
    """Charges processor time, and bytes to and from files, to the stage that reports progress."""

    def __init__(self):
        super().__init__()
        self.spent, self.last = defaultdict(lambda: np.zeros(2)), self.reading()

    @staticmethod
    def reading():
        files = psutil.Process().io_counters()
        return np.array([time.process_time(), files.read_chars + files.write_chars])

    def emit(self, record):
        before, self.last = self.last, self.reading()
        if record.done:
            self.spent[record.stage if record.stage in OWN_ROWS else "others"] += self.last - before


def inner_loops(snapshot):
    """For one item: each stage's FLOP, and the bytes that it gathers from cache."""
    plan = snapshot.plan
    params = WalkParams.from_snapshot(snapshot)
    some = range(COUNT // 2, COUNT // 2 + plan.block)
    graph = [snapshot.lists(schema.GRAPH)]
    groups = iter_candidate_groups(graph, some, plan.candidates, plan.halo_bytes)
    edges = np.mean([len(group.submatrices[0].data) for group in groups])
    return {
        "neighbours": (2 * WIDTH * ROWS_PER_CELL * snapshot.record["search"]["probes"], 0),
        "learn": (2 * WIDTH * (WIDTH + params.list_length), 4 * WIDTH * params.list_length),
        "san": (0, (params.initial_neighbours + 1) * params.list_length * 8),
        "walks": (0, params.steps * edges * 4),
        "scores": (0, ENTRIES_PER_WALK * ENTRIES_PER_WALK * 8),
    }


def main():
    flops, cache, memory = core_rates()
    print(
        f"{flops / 1e9:.0f} GFLOP/s; {cache / 1e9:.0f} GB/s in L2; {memory / 1e9:.0f} GB/s copied"
    )
    shutil.rmtree(STORE, ignore_errors=True)
    vectors, meter = moved_fashion(COUNT, WIDTH), Meter()
    progress_log.setLevel(logging.DEBUG)
    progress_log.addHandler(meter)
    lcmd_dask.index(vectors, STORE)
    loops = inner_loops(Snapshot.open(Folder.at(STORE)))
    for stage, spent in meter.spent.items():
        (seconds, stored), (computed, gathered) = spent / COUNT, loops.get(stage, (0, 0))
        least = computed / flops + gathered / cache + stored / memory
        print(
            f"{stage}: {computed / 1e6:.2f} MFLOP, {gathered / 1e3:.0f} kB from L2, "
            f"{stored / 1e3:.1f} kB of files: at least {1e6 * least:.1f} µs an item, "
            f"measured {1e6 * seconds:.1f}"
        )


if __name__ == "__main__":
    main()
