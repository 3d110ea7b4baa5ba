"""Run tasks on a cluster, without ever waiting on one that can no longer deliver."""

import asyncio
from collections.abc import Callable
from queue import Empty, Queue
from typing import TYPE_CHECKING, Any

import dask
import numpy as np
from dask.delayed import Delayed

from lcmd_dask.compute.faults import require_scheduler, wait_for_worker

if TYPE_CHECKING:
    from distributed import Client

_SECONDS_BETWEEN_LOOKS = 1.0


def _results(client: "Client", futures: list[Any]) -> list[Any]:
    """A plain `gather` would wait for ever for results that were lost with the last worker."""

    async def gather() -> list[Any]:
        return await client.gather(futures, asynchronous=True)

    done: Queue = Queue()
    loop: Any = client.loop
    asyncio.run_coroutine_threadsafe(gather(), loop.asyncio_loop).add_done_callback(done.put)
    return _patiently(client, done).result()


def _patiently(client: "Client", arrivals: Queue) -> Any:
    """Wait for the next, as long as there is a cluster that may deliver it."""
    while True:
        try:
            return arrivals.get(timeout=_SECONDS_BETWEEN_LOOKS)
        except Empty:
            wait_for_worker(client)


def _submit_in_runs(client: "Client", tasks: list[Delayed]) -> list[Any]:
    """A run of consecutive tasks for each worker. One that is idle may still take another's."""
    threads = sorted(client.nthreads().items())
    ends = np.cumsum([0, *(count for _, count in threads)])
    ends = (ends * len(tasks) // max(ends[-1], 1)).tolist()
    return [
        future
        for (worker, _), start, stop in zip(threads, ends, ends[1:], strict=False)
        if stop > start
        for future in client.compute(
            tasks[start:stop], optimize_graph=False, workers=[worker], allow_other_workers=True
        )
    ]


def run_on_cluster(
    client: "Client", tasks: list[Delayed], collect: Callable[[Any, Any], None], pinned: bool
) -> None:
    """Call `collect(key, result)` as each task ends. If that raises, the rest are cancelled."""
    from distributed import as_completed

    # Dask warns of large graphs, as they tend to repeat data. Here each task has its own few rows.
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1GB"}):
        # With no worker at present, nothing is pinned.
        futures = (pinned and _submit_in_runs(client, tasks)) or client.compute(
            tasks, optimize_graph=False
        )
    pending = {future.key: future for future in futures}
    del futures
    arrivals = as_completed(list(pending.values()), loop=client.loop)
    try:
        while pending:
            # Its queue, because iterating cannot be given a timeout for each item.
            batch = [_patiently(client, arrivals.queue), *arrivals.next_batch(block=False)]
            require_scheduler(client)
            for future, outcome in zip(batch, _results(client, batch), strict=True):
                collect(future.key, outcome)
                # A result that is still held is computed again if its worker dies.
                pending.pop(future.key).release()
    finally:
        for future in pending.values():
            future.release()
