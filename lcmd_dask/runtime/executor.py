"""Run the tasks of a stage on a Dask cluster or on this process's threads.

A *stage* is one step of a job, split into independent tasks. `Runner.map` runs them, logs their
progress and records their cost. Given a *journal*, it saves the results of finished tasks, so that
an interrupted stage resumes where it stopped. On a cluster it never blocks without a timeout, so
the loss of all workers or of the scheduler is an error and not a hang.

`workers.Resources` creates the runner.
"""

import asyncio
import logging
import os
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache, partial
from math import ceil
from queue import Empty, Queue
from typing import TYPE_CHECKING, Any, Protocol

import dask
import dask.threaded
import numpy as np
import psutil
from dask.delayed import Delayed
from threadpoolctl import ThreadpoolController

from lcmd_dask.errors import LcmdError
from lcmd_dask.ranges import batched
from lcmd_dask.runtime.cluster_checks import (
    ClusterError,
    WorkerRequirements,
    find_unmet_requirement,
    require_scheduler,
    translate_cluster_errors,
    wait_for_worker,
)
from lcmd_dask.runtime.workarounds import (
    completed_futures_queue,
    patch_current_frames,
    posttask_callbacks,
)
from lcmd_dask.store.worker_cache import task_io_scope
from lcmd_dask.tuning import TUNING

if TYPE_CHECKING:
    from distributed import Client

# The records of this logger have the attributes `stage`, `done` and `total`, for progress bars.
progress_log = logging.getLogger("lcmd_dask.progress")

# While it waits for results, the client checks this often that the cluster still has a worker.
_CLUSTER_POLL_SECONDS = 1.0
# How often a task samples the memory of its process.
_MEMORY_POLL_SECONDS = 0.05
# Results are saved to the journal this many times per stage, and also when this long has passed.
_JOURNAL_WRITES_PER_STAGE = 4
_JOURNAL_INTERVAL_SECONDS = 5
# Bytes of items or results in one wave, which is the tasks that `Runner.imap` submits together.
_BYTES_PER_WAVE = 128 << 20

# A task's result and the peak resident memory of its process, or the error that the task raised.
_Outcome = tuple[Any, int] | LcmdError
# Receives the Dask key and the outcome of a task that has finished.
_Collector = Callable[[Any, _Outcome], None]

# The runners that were created inside the current `collect_stage_costs`.
_watched_runners: ContextVar[list["Runner"]] = ContextVar("watched_runners")

# The limits that `limit_blas_threads` has set, and the number of callers that still need them.
_blas_lock = threading.Lock()
_blas_limits = ExitStack()
_n_blas_users = 0


@dataclass(frozen=True)
class Capacity:
    """The number of workers, and the size of the worker that has the least memory per thread."""

    workers: int
    threads: int
    memory: int


@dataclass
class StageCost:
    """The cost of a stage. These fields are saved in the store's metadata.

    `seconds` is wall time, `resumed` counts the tasks that were taken from a journal, and
    `peak_bytes` is the largest resident memory of any process while it ran a task.
    """

    seconds: float = 0.0
    tasks: int = 0
    resumed: int = 0
    peak_bytes: int = 0


class TaskJournal(Protocol):
    """Storage for the results of a stage's finished tasks, which outlives the process."""

    def read_results(self) -> dict[int, Any]:
        """Return the saved results, by task number."""

    def write_results(self, results: Mapping[int, Any]) -> None:
        """Save further results."""


@dataclass
class Runner:
    """An executor of stages, which also adds up their costs.

    Parameters
    ----------
    client
        The Dask client, or None to run all tasks in this process.
    threads
        The number of threads for tasks that run in this process.
    capacity
        The workers' number and memory, by which stages size their tasks.
    requirements
        What a worker must have, which each task checks before it runs. None skips the check.
    pin_tasks
        Whether each worker gets the same range of tasks in every stage. Most rows that a
        task reads are then in the worker's cache, which matters if the store is in a bucket.
    costs
        The cost so far of each stage, by name.
    """

    client: "Client | None"
    threads: int
    capacity: Capacity
    requirements: WorkerRequirements | None
    pin_tasks: bool = False
    costs: dict[str, StageCost] = field(default_factory=dict)
    # Workers share cached data only among the tasks of one runner.
    _run_id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __post_init__(self) -> None:
        patch_current_frames()
        _watched_runners.get([]).append(self)

    def map(
        self,
        stage: str,
        function: Callable[..., Any],
        items: Sequence[Any],
        *,
        journal: TaskJournal | None = None,
        delayed_args: Sequence[Delayed] | None = None,
        in_process: bool = False,
        progress: tuple[int, int] | None = None,
    ) -> list[Any]:
        """Return `function(item)` for each item, computed as one task each.

        Parameters
        ----------
        stage
            The name under which progress and costs are reported.
        journal
            Saves the results, which must then be JSON values or arrays. Tasks whose results it has
            already are not run again.
        delayed_args
            A second argument for each task, which Dask computes first.
        in_process
            Whether to use local threads even with a client, for data that only this process has.
        progress
            If these tasks are only part of a stage: (number of earlier tasks, total in the stage).
        """
        start_time = time.perf_counter()
        cost = self.costs.setdefault(stage, StageCost())
        results = journal.read_results() if journal else {}
        cost.tasks += len(items)
        cost.resumed += len(results)
        unfinished = {number: item for number, item in enumerate(items) if number not in results}
        tasks = self._make_tasks(stage, function, unfinished, delayed_args, in_process)
        journal_buffer = _JournalBuffer(journal, len(items))
        n_earlier, total = progress or (0, len(items))

        def log_progress() -> None:
            state = {"stage": stage, "done": n_earlier + len(results), "total": total}
            progress_log.debug("%(stage)s: %(done)d of %(total)d", state, extra=state)

        def collect(key: tuple[str, int], outcome: _Outcome) -> None:
            if isinstance(outcome, LcmdError):
                raise outcome
            _, number = key
            result, peak_bytes = outcome
            results[number] = result
            journal_buffer.add(number, result)
            cost.peak_bytes = max(cost.peak_bytes, peak_bytes)
            log_progress()

        log_progress()
        try:
            if self.client and not in_process:
                with translate_cluster_errors(self.client, f"stage {stage}"):
                    _run_on_cluster(self.client, tasks, collect, self.pin_tasks)
            else:
                _run_on_threads(self.threads, tasks, collect)
        except BaseException:
            # Save what has finished, but do not let a failure to do so hide the first error.
            with suppress(LcmdError):
                journal_buffer.flush()
            raise
        else:
            journal_buffer.flush()
        finally:
            cost.seconds += time.perf_counter() - start_time
        return [results[number] for number in range(len(items))]

    def imap(
        self,
        stage: str,
        function: Callable[..., Any],
        items: Iterable[Any],
        count: int,
        item_bytes: int = 1,
    ) -> Iterator[Any]:
        """Yield `function(item)` for each of `count` items, running one wave of tasks at a time.

        This is for items or results, of `item_bytes` each, that would not all fit in memory.
        """
        wave_size = min(max(_BYTES_PER_WAVE // item_bytes, 1), TUNING.max_tasks_per_wave)
        waves = batched(items, wave_size)
        for n_earlier in range(0, count, wave_size):
            yield from self.map(stage, function, next(waves), progress=(n_earlier, count))

    def _make_tasks(
        self,
        stage: str,
        function: Callable[..., Any],
        items: Mapping[int, Any],
        delayed_args: Sequence[Delayed] | None,
        in_process: bool,
    ) -> list[Delayed]:
        """Return a Dask task for each numbered item, with the key (name, number)."""
        # The dashboard groups tasks by what comes before the dash.
        name = f"{stage}-{uuid.uuid4().hex}"
        requirements = None if in_process else self.requirements
        release_thread = _release_worker_thread if self.client and not in_process else None
        tasks = []
        for number, item in items.items():
            call = partial(function, item)
            task = partial(_run_task, self._run_id, requirements, release_thread, call)
            args = [delayed_args[number]] if delayed_args else []
            tasks.append(dask.delayed(task, name=name)(*args, dask_key_name=(name, number)))
        return tasks


class _JournalBuffer:
    """A buffer for the results of a stage's tasks, so that its journal takes only a few writes."""

    def __init__(self, journal: TaskJournal | None, n_tasks: int) -> None:
        self._journal = journal
        self._max_results = ceil(n_tasks / _JOURNAL_WRITES_PER_STAGE)
        self._results: dict[int, Any] = {}
        self._last_flush = time.monotonic()

    def add(self, task: int, result: Any) -> None:
        """Add a task's result, and flush the buffer if it is full or has waited long enough."""
        self._results[task] = result
        is_overdue = time.monotonic() > self._last_flush + _JOURNAL_INTERVAL_SECONDS
        if is_overdue or len(self._results) >= self._max_results:
            self.flush()

    def flush(self) -> None:
        """Write the buffered results to the journal. They are not tried again if that fails."""
        results = self._results
        self._results = {}
        self._last_flush = time.monotonic()
        if self._journal and results:
            self._journal.write_results(results)


@contextmanager
def collect_stage_costs() -> Iterator[dict[str, StageCost]]:
    """Yield a dict for the total cost of each stage, over all runners created in this context.

    The dict is filled when the context exits, even by an error.
    """
    totals: dict[str, StageCost] = {}
    runners: list[Runner] = []
    token = _watched_runners.set(runners)
    try:
        yield totals
    finally:
        _watched_runners.reset(token)
        for runner in runners:
            for stage, cost in runner.costs.items():
                total = totals.setdefault(stage, StageCost())
                total.seconds += cost.seconds
                total.tasks += cost.tasks
                total.resumed += cost.resumed
                total.peak_bytes = max(total.peak_bytes, cost.peak_bytes)


# --- Scheduling, in the client


def _run_on_threads(n_threads: int, tasks: list[Delayed], collect: _Collector) -> None:
    """Run tasks with Dask's threaded scheduler, and call `collect` as each one ends."""
    keys = {task.key for task in tasks}

    def after_task(key: Any, outcome: Any, *_: Any) -> None:
        # The graph may also have tasks that compute `delayed_args`.
        if key in keys:
            collect(key, outcome)

    # Leaving the pool waits for running tasks, so none goes on writing after an error.
    with ThreadPoolExecutor(n_threads) as pool:
        dask.compute(
            *tasks,
            # Giving the scheduler by name would make Dask import `distributed`, which is slow.
            scheduler=dask.threaded.get,
            pool=pool,
            callbacks=posttask_callbacks(after_task),
            optimize_graph=False,
        )


def _run_on_cluster(
    client: "Client", tasks: list[Delayed], collect: _Collector, pin_tasks: bool
) -> None:
    """Run tasks on a cluster, and call `collect` as each one ends. An error cancels the rest."""
    from distributed import as_completed

    # Silence Dask's warning that a large graph may repeat data: each task has its own few rows.
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1GB"}):
        futures = _submit_pinned(client, tasks) if pin_tasks else []
        # Pinning submits nothing while the cluster has no workers.
        if not futures:
            futures = client.compute(tasks, optimize_graph=False)
    pending = {future.key: future for future in futures}
    del futures
    completed = as_completed(list(pending.values()), loop=client.loop)
    try:
        while pending:
            batch = [_wait_for_next(client, completed_futures_queue(completed))]
            batch += completed.next_batch(block=False)
            require_scheduler(client)
            for future, outcome in zip(batch, _gather(client, batch), strict=True):
                collect(future.key, outcome)
                # Release the future now, or Dask would recompute it if its worker died.
                pending.pop(future.key).release()
    finally:
        for future in pending.values():
            future.release()


def _submit_pinned(client: "Client", tasks: list[Delayed]) -> list[Any]:
    """Give each worker a range of tasks in proportion to its threads, and return the futures.

    An idle worker may still steal another's tasks.
    """
    workers = sorted(client.nthreads().items())
    cumulative_threads = np.cumsum([0, *(n_threads for _, n_threads in workers)])
    bounds = (cumulative_threads * len(tasks) // max(cumulative_threads[-1], 1)).tolist()
    futures = []
    for (address, _), start, stop in zip(workers, bounds, bounds[1:], strict=False):
        if stop > start:
            futures += client.compute(
                tasks[start:stop], optimize_graph=False, workers=[address], allow_other_workers=True
            )
    return futures


def _gather(client: "Client", futures: list[Any]) -> list[Any]:
    """Return the futures' results. A blocking `Client.gather` hangs if the last worker dies."""

    async def gather() -> list[Any]:
        return await client.gather(futures, asynchronous=True)

    done: Queue = Queue()
    loop: Any = client.loop
    asyncio.run_coroutine_threadsafe(gather(), loop.asyncio_loop).add_done_callback(done.put)
    return _wait_for_next(client, done).result()


def _wait_for_next(client: "Client", queue: Queue) -> Any:
    """Return the next entry of a queue, or raise if the cluster can no longer deliver one."""
    while True:
        try:
            return queue.get(timeout=_CLUSTER_POLL_SECONDS)
        except Empty:
            wait_for_worker(client)


# --- Running one task, in a worker


def _run_task(
    run_id: str,
    requirements: WorkerRequirements | None,
    release_thread: Callable[[], None] | None,
    call: Callable[..., Any],
    *args: Any,
) -> _Outcome:
    """Check the worker, and run `call(*args)` with the worker's caches and one BLAS thread.

    An `LcmdError` is returned instead of raised, or the worker would log a traceback for bad input.
    """
    patch_current_frames()
    fault = find_unmet_requirement(requirements) if requirements else None
    if fault:
        from distributed import get_worker

        return ClusterError(f"worker {get_worker().address} {fault}")
    try:
        with _PeakMemory() as memory, limit_blas_threads(), task_io_scope(run_id, release_thread):
            result = call(*args)
    except LcmdError as error:
        return error
    return result, memory.peak_bytes


def _release_worker_thread() -> None:
    """Let the worker start its next task while the current one waits for its uploads."""
    from distributed import secede

    # Seceding gives the next task a new thread. Do so only if glibc is limited to one arena, or
    # that thread would hold freed memory in an arena of its own.
    if os.environ.get("MALLOC_ARENA_MAX") == "1":
        secede()


class _PeakMemory:
    """A context that samples this process's resident memory on a thread, and keeps the maximum."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._done = threading.Event()
        self.peak_bytes = self._process.memory_info().rss

    def __enter__(self) -> "_PeakMemory":
        threading.Thread(target=self._sample, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()

    def _sample(self) -> None:
        while not self._done.wait(_MEMORY_POLL_SECONDS):
            self.peak_bytes = max(self.peak_bytes, self._process.memory_info().rss)


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread. More would compete with other tasks, and would round differently.

    The limit applies to the whole process, so it is lifted only when the last caller leaves.
    """
    global _n_blas_users
    with _blas_lock:
        libraries = _find_blas_libraries(len(sys.modules))
        if any(library.num_threads != 1 for library in libraries.lib_controllers):
            _blas_limits.enter_context(libraries.limit(limits=1))
        _n_blas_users += 1
    try:
        yield
    finally:
        with _blas_lock:
            _n_blas_users -= 1
            if not _n_blas_users:
                _blas_limits.close()


@lru_cache(maxsize=1)
def _find_blas_libraries(_n_modules: int) -> ThreadpoolController:
    """Return the loaded BLAS libraries.

    The search takes milliseconds, and only an import can load another library. The result is
    therefore cached until the number of imported modules changes.
    """
    return ThreadpoolController().select(user_api="blas")
