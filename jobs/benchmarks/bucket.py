"""What a store in a bucket costs in time, requests and bytes, with workers of 1 GiB.

python jobs/benchmarks/bucket.py [latency] [patch] [traffic] [wide]
"""

import json
import sys

import numpy as np
from commands import describe, index, lcmd
from datasets import WORK, additions, moved_fashion
from distributed import Client, LocalCluster
from metered import metered_bucket

from lcmd_dask.filesystem import Folder

TWO = "--workers", 2, "--memory-limit", "1GiB"
TRAFFIC = WORK / "traffic.json"


def cost(counts, items=1):
    unit, size = ("kB an item", 1e3 * items) if items > 1 else ("MB", 1e6)
    read, written = counts["read"] / size, counts["written"] / size
    requests = f"{counts['requests']:,} requests {counts['methods']}"
    return f"{requests}; {read:.2f} read, {written:.2f} written, in {unit}"


def latency():
    """In turn, so that a busy spell of the machine hits both."""
    vectors, pairs = moved_fashion(100_000), []
    with metered_bucket() as (store, meter):
        meter.delay = 0.02
        for number in range(3):
            print(f"disk: {describe(*(local := index(vectors, *TWO)))}")
            meter.taken()
            done = lcmd("index", vectors, "--out", f"{store}-{number}", *TWO)
            counts, info = (
                meter.taken(),
                json.loads(lcmd("info", f"{store}-{number}", "--json").log),
            )
            print(f"bucket: {describe(done, info)}\n  {cost(counts, 100_000)}", flush=True)
            pairs.append((local[0].seconds, done.seconds))
    disk, bucket = np.median(pairs, axis=0)
    print(f"100,000 at 20 ms: {bucket:.1f} s against {disk:.1f} s: {bucket / disk:.2f}×")


def patching(store, meter):
    for name, command in (
        ("100 items as a patch", ["update", store, "--add", additions(0), "--patch"]),
        ("compaction", ["compact", store]),
    ):
        meter.taken()
        done = lcmd(*command)
        print(f"  {name}: {done.seconds:.1f} s; {cost(meter.taken())}", flush=True)


def patch():
    with metered_bucket() as (store, meter):
        lcmd("index", moved_fashion(100_000), "--out", store, *TWO)
        meter.delay = 0.02
        patching(store, meter)


def _build(count, width, workers, patched=False):
    with (
        metered_bucket() as (store, meter),
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            memory_limit="1GiB",
            host="127.0.0.1",
            dashboard_address=None,
        ) as cluster,
        Client(cluster) as client,
    ):
        vectors = moved_fashion(count, width)
        done = lcmd("index", vectors, "--out", store, "--scheduler", cluster.scheduler_address)
        counts, info = meter.taken(), json.loads(lcmd("info", store, "--json").log)
        moved = sum(
            client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values()
        )
        stored = sum(file.size for file in Folder.at(store).list_files())
        print(f"{count:,} × {width}, {workers} workers: {describe(done, info)}")
        print(f"  {cost(counts, count)}; stored {stored / count:,.0f} B an item")
        print(f"  sent by workers: {moved / count:.2f} B an item", flush=True)
        if patched:
            meter.delay = 0.02
            patching(store, meter)
    return {"count": count, "workers": workers, **counts}


def traffic():
    runs = [_build(1_000_000, 128, workers, patched=workers == 8) for workers in (8, 2, 16)]
    TRAFFIC.write_text(json.dumps(runs))


def wide():
    _build(1_000_000, 768, 8)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (latency, patch, traffic, wide)}
    for name in sys.argv[1:] or parts:
        parts[name]()
