"""Choose, start and stop the workers."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from dask.system import CPU_COUNT

from lcmd_dask.compute.blas import limit_blas_threads
from lcmd_dask.compute.checks import check_workers
from lcmd_dask.compute.clients import connect_to_scheduler, start_local_cluster
from lcmd_dask.compute.faults import translate_cluster_errors, wait_for_worker
from lcmd_dask.compute.performance import check_performance_report, record_performance_report
from lcmd_dask.compute.runner import Capacity, Runner
from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Folder, Location
from lcmd_dask.kernels.cache import log_if_kernels_uncompiled
from lcmd_dask.limits import host_memory, parse_size, validate_integer

if TYPE_CHECKING:
    from distributed import Client

ClientLike: TypeAlias = "Client | str | None"

_IDLE_WORKER = 128 << 20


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
                "--workers and --memory-limit are for local workers: "
                "a scheduler's workers are sized where they are started"
            )
        if self.workers is not None:
            validate_integer("--workers", self.workers, 1, max(host_memory() // _IDLE_WORKER, 1))

    @property
    def _starts_processes(self) -> bool:
        return self.workers is not None or self.memory_limit is not None

    def _local_capacity(self) -> Capacity:
        if not self._starts_processes:
            return Capacity(1, CPU_COUNT, host_memory())
        workers = self.workers or CPU_COUNT
        if self.memory_limit is None:
            return Capacity(workers, 1, host_memory() // workers)
        return Capacity(workers, 1, parse_size("--memory-limit", self.memory_limit))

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
