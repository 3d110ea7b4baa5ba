"""Clients that a job makes for itself: of a scheduler's address, or of local processes."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import dask

from lcmd_dask.compute import forking
from lcmd_dask.compute.faults import ClusterError

if TYPE_CHECKING:
    from distributed import Client

_LOCAL_CONFIG = {
    # Results are tiny, so there is nothing to spill, and a paused worker would never resume.
    "distributed.worker.memory.target": False,
    "distributed.worker.memory.spill": False,
    "distributed.worker.memory.pause": False,
    "distributed.worker.profile.enabled": False,
    # The scheduler and the nannies share the workers' cores, and each wake-up interrupts a task.
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.system-monitor.interval": "2s",
    "distributed.worker.memory.monitor-interval": "250ms",
    "distributed.scheduler.work-stealing-interval": "200ms",
    "distributed.nanny.pre-spawn-environ": forking.WORKER_ENVIRONMENT,
}


def make_scheduler_options(dashboard: str | None) -> dict[str, Any]:
    """Dask serves HTTP on every interface unless it is given an address."""
    if dashboard is None:
        return {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    return {"dashboard": True, "dashboard_address": dashboard}


@contextmanager
def connect_to_scheduler(address: str) -> Iterator["Client"]:
    from distributed import Client
    from distributed.utils import silence_logging_cmgr

    # Dask would log a traceback for each fault that is reported here in one line.
    with silence_logging_cmgr(logging.CRITICAL):
        try:
            client = Client(address, set_as_default=False)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            cause = str(error).partition("\n")[0]
            raise ClusterError(f"{address}: cannot reach the scheduler: {cause}") from error
        with client:
            yield client


@contextmanager
def start_local_cluster(count: int, memory: int, dashboard: str | None) -> Iterator["Client"]:
    """Processes of one thread each, which listen on loopback."""
    method = "forkserver" if forking.start_forkserver() else "spawn"
    from distributed import Client, LocalCluster
    from distributed.utils import silence_logging_cmgr

    options = make_scheduler_options(dashboard)
    with ExitStack() as stack:
        # The cluster's own silence ends before its connections do.
        stack.enter_context(silence_logging_cmgr(logging.CRITICAL))
        config = _LOCAL_CONFIG | {"distributed.worker.multiprocessing-method": method}
        stack.enter_context(dask.config.set(config))
        cluster = LocalCluster(
            n_workers=count,
            threads_per_worker=1,
            memory_limit=memory,
            host="127.0.0.1",
            dashboard_address=options.pop("dashboard_address"),
            scheduler_kwargs=options,
            silence_logs=logging.CRITICAL,
        )
        stack.enter_context(cluster)
        yield stack.enter_context(Client(cluster, set_as_default=False))
