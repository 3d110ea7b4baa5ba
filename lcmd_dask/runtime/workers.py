"""Clients that a job makes for itself: of a scheduler's address, or of local processes.

Dask's performance report: the task stream and the workers' profiles, as one HTML file.

Choose, start and stop the workers.
"""

import logging
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import dask
from dask.system import CPU_COUNT

from lcmd_dask.errors import LcmdError
from lcmd_dask.filesystem import Folder, Location
from lcmd_dask.kernels.jit import log_if_kernels_uncompiled
from lcmd_dask.limits import host_memory, parse_size, validate_integer
from lcmd_dask.runtime import forkserver
from lcmd_dask.runtime.cluster_checks import (
    ClusterError,
    check_workers,
    translate_cluster_errors,
    wait_for_worker,
)
from lcmd_dask.runtime.executor import Capacity, Runner, limit_blas_threads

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
    "distributed.nanny.pre-spawn-environ": forkserver.WORKER_ENVIRONMENT,
}

log = logging.getLogger(__name__)

ClientLike: TypeAlias = "Client | str | None"

_IDLE_WORKER = 128 << 20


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
    method = "forkserver" if forkserver.start_forkserver() else "spawn"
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


def require_bokeh(purpose: str) -> None:
    if not find_spec("bokeh"):
        raise LcmdError(f"{purpose} needs bokeh: install lcmd-dask with the extra `dashboard`")


def check_performance_report(file: Location, has_workers: bool) -> None:
    """Refuse a report that could not be made, before any work is done."""
    folder, key = Folder.parent_and_key(file)
    if not has_workers:
        raise LcmdError(f"{file}: a performance report needs local workers or a scheduler")
    if not key.lower().endswith(".html"):
        raise LcmdError(f"{file}: the name must end in .html")
    if folder.local_path and not folder.local_path.is_dir():
        raise LcmdError(f"{file}: there is no folder {folder.url}")
    require_bokeh(f"{file}: a performance report")


@contextmanager
def record_performance_report(client: "Client", file: Location) -> Iterator[None]:
    """Report on the block, if it succeeds. The work is done by then, so a failure only warns."""
    from distributed import performance_report

    folder, key = Folder.parent_and_key(file)
    with tempfile.TemporaryDirectory(prefix="lcmd-") as scratch:
        path = Path(scratch, "report.html")
        report = performance_report(str(path), mode="inline")
        with client.as_current():
            client.sync(report.__aenter__)
        yield
        try:
            with client.as_current():
                client.sync(report.__aexit__, None, None, None, code="")
            folder.put_file(key, path)
        except (LcmdError, OSError, ImportError) as error:
            log.warning(f"{file}: the performance report was not saved: {error}")


@dataclass(frozen=True)
class Resources:
    """Where a job runs.

    `client` is a Dask client or a scheduler's address. `workers` or `memory_limit` starts
    local processes instead. With none of them, the job uses the current Dask client if there
    is one, and otherwise this process's threads. `dashboard` is where local workers serve theirs.
    """

    client: ClientLike = None
    workers: int | None = None
    memory_limit: int | str | None = None
    performance_report: Location | None = None
    dashboard: str | None = None

    def __post_init__(self) -> None:
        if self.client is not None and self._starts_processes:
            raise LcmdError(
                "`workers` and `memory_limit` are for local workers: "
                "a scheduler's workers are sized where they are started"
            )
        if self.workers is not None:
            validate_integer("workers", self.workers, 1, max(host_memory() // _IDLE_WORKER, 1))

    @property
    def _starts_processes(self) -> bool:
        return self.workers is not None or self.memory_limit is not None

    def _local_capacity(self) -> Capacity:
        if not self._starts_processes:
            return Capacity(1, CPU_COUNT, host_memory())
        workers = self.workers or CPU_COUNT
        if self.memory_limit is None:
            return Capacity(workers, 1, host_memory() // workers)
        return Capacity(workers, 1, parse_size("memory_limit", self.memory_limit))

    def _given_client(self, stack: ExitStack) -> "Client | None":
        if isinstance(self.client, str):
            return stack.enter_context(connect_to_scheduler(self.client))
        if self.client is None and not self._starts_processes and "distributed" in sys.modules:
            try:
                return sys.modules["distributed"].default_client()
            except ValueError:
                return None
        return self.client

    @contextmanager
    def connect(self) -> Iterator["WorkerPool"]:
        """Learn what there is to run on. Local processes start only when they are asked for."""
        with ExitStack() as stack:
            stack.enter_context(limit_blas_threads())
            client = self._given_client(stack)
            capacity = _cluster_capacity(client) if client else self._local_capacity()
            if self.performance_report is not None:
                check_performance_report(
                    self.performance_report, bool(client) or self._starts_processes
                )
            yield WorkerPool(capacity, self, client, stack)

    @contextmanager
    def open_runner(self, reads: Iterable[Location] = ()) -> Iterator[Runner]:
        """For a job that needs no plan and writes no store."""
        with self.connect() as available:
            yield available.start(reads=reads)


@contextmanager
def open_thread_runner() -> Iterator[Runner]:
    """This process's threads, whatever Dask client there is."""
    with limit_blas_threads():
        yield Runner(None, CPU_COUNT, Capacity(1, CPU_COUNT, host_memory()), None)


def _cluster_capacity(client: "Client") -> Capacity:
    with translate_cluster_errors(client, "before the work"):
        workers: list[dict[str, Any]] = []
        while not workers:
            wait_for_worker(client)
            workers = list(client.scheduler_info(n_workers=-1)["workers"].values())
    unlimited = sys.maxsize
    tightest = min(workers, key=lambda w: (w["memory_limit"] or unlimited) / w["nthreads"])
    return Capacity(len(workers), tightest["nthreads"], tightest["memory_limit"] or unlimited)


@dataclass
class WorkerPool:
    """Resources that a plan can be checked against before anything is started."""

    capacity: Capacity
    _resources: Resources
    _client: "Client | None"
    _stack: ExitStack

    def start(self, *, reads: Iterable[Location] = (), writes: Folder | None = None) -> Runner:
        """A runner, valid until `Resources.connect` ends.

        Workers that were started elsewhere are checked: they must have this process's packages,
        see the files and folders in `reads`, and share the store `writes`.
        """
        resources, enter, needs = self._resources, self._stack.enter_context, None
        if resources._starts_processes:
            log_if_kernels_uncompiled()
            workers, memory = self.capacity.workers, self.capacity.memory
            self._client = self._client or enter(
                start_local_cluster(workers, memory, resources.dashboard)
            )
        elif self._client:
            with translate_cluster_errors(self._client, "before the work"):
                needs = enter(check_workers(self._client, reads, writes))
        if self._client and resources.performance_report is not None:
            enter(record_performance_report(self._client, resources.performance_report))
        return Runner(
            self._client, CPU_COUNT, self.capacity, needs, bool(writes and writes.is_remote)
        )
