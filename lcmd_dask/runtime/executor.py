"""One BLAS thread a task. More would compete with the other tasks, and round differently.

Run tasks on a cluster, without ever waiting on one that can no longer deliver.

Run a stage's tasks on a Dask cluster or on this process's threads.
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
from queue import Empty, Queue
from typing import TYPE_CHECKING, Any, Protocol

import dask
import dask.threaded
import numpy as np
import psutil
from dask.callbacks import Callback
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
from lcmd_dask.runtime.workarounds import patch_current_frames
from lcmd_dask.store.worker_cache import task_io_scope
from lcmd_dask.tuning import TUNING

if TYPE_CHECKING:
    from distributed import Client


_turn, _limits, _holders = threading.Lock(), ExitStack(), 0

_SECONDS_BETWEEN_LOOKS = 1.0

# Its records carry `stage`, `done` and `total`, for whoever wants to draw them.
progress_log = logging.getLogger("lcmd_dask.progress")

_NOTES_A_STAGE = 4
_SECONDS_BETWEEN_NOTES = 5
_BYTES_A_WAVE = 128 << 20

_watched_runners: ContextVar[list["Runner"]] = ContextVar("watched_runners")


@lru_cache(maxsize=1)
def _libraries(_modules_loaded: int) -> ThreadpoolController:
    """Finding them takes milliseconds, and only an import brings another."""
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """The limit is the whole process's, so the last thread to leave is the one that lifts it."""
    global _holders
    with _turn:
        libraries = _libraries(len(sys.modules))
        if any(library.num_threads != 1 for library in libraries.lib_controllers):
            _limits.enter_context(libraries.limit(limits=1))
        _holders += 1
    try:
        yield
    finally:
        with _turn:
            _holders -= 1
            if not _holders:
                _limits.close()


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


class TaskJournal(Protocol):
    def read_results(self) -> dict[int, Any]: ...
    def write_results(self, results: Mapping[int, Any]) -> None: ...


class _Notes:
    """Gathers the results of a stage's `tasks`, so that its journal takes few writes."""

    def __init__(self, journal: TaskJournal | None, tasks: int) -> None:
        self._journal, self._most = journal, -(-tasks // _NOTES_A_STAGE)
        self._results: dict[int, Any] = {}
        self._written = time.monotonic()

    def add(self, task: int, result: Any) -> None:
        self._results[task] = result
        late = time.monotonic() > self._written + _SECONDS_BETWEEN_NOTES
        if late or len(self._results) >= self._most:
            self.write()

    def write(self) -> None:
        results, self._results, self._written = self._results, {}, time.monotonic()
        if self._journal and results:
            self._journal.write_results(results)


@dataclass(frozen=True)
class Capacity:
    """How many tasks run at once, and the memory of the smallest worker."""

    workers: int
    threads: int
    memory: int


@dataclass
class StageCost:
    seconds: float = 0.0
    tasks: int = 0
    resumed: int = 0
    peak_bytes: int = 0


@contextmanager
def collect_stage_costs() -> Iterator[dict[str, StageCost]]:
    """When the block ends, however it does, the dict has the costs of all stages run in it."""
    totals: dict[str, StageCost] = {}
    runners: list[Runner] = []
    token = _watched_runners.set(runners)
    try:
        yield totals
    finally:
        _watched_runners.reset(token)
        for stage, cost in (item for runner in runners for item in runner.costs.items()):
            total = totals.setdefault(stage, StageCost())
            total.seconds += cost.seconds
            total.tasks += cost.tasks
            total.resumed += cost.resumed
            total.peak_bytes = max(total.peak_bytes, cost.peak_bytes)


@contextmanager
def _watching_memory() -> Iterator[list[int]]:
    """Sample this process's resident memory; the list ends up holding the largest sample."""
    process, stop = psutil.Process(), threading.Event()
    peak = [process.memory_info().rss]

    def watch() -> None:
        while not stop.wait(0.05):
            peak[0] = max(peak[0], process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peak
    finally:
        stop.set()


def _secede() -> None:
    from distributed import secede

    # The next task gets a new thread, for which glibc would fill another arena.
    if os.environ.get("MALLOC_ARENA_MAX") == "1":
        secede()


def _run_task(
    run: str,
    needs: WorkerRequirements | None,
    step_aside: Callable[[], None] | None,
    call: Callable[..., Any],
    *computed: Any,
) -> tuple[Any, int] | LcmdError:
    patch_current_frames()
    if needs and (fault := find_unmet_requirement(needs)):
        from distributed import get_worker

        return ClusterError(f"worker {get_worker().address} {fault}")
    try:
        with _watching_memory() as peak, limit_blas_threads(), task_io_scope(run, step_aside):
            result = call(*computed)
    except LcmdError as error:
        # Returned, not raised: a worker would log a traceback for what is only bad input.
        return error
    return result, peak[0]


@dataclass
class Runner:
    """Runs stages and keeps their costs. Without a client, tasks run on `threads` threads.

    With `pinned`, each worker is given the same run of tasks in every stage, so that it has most
    of their rows in its cache.
    """

    client: "Client | None"
    threads: int
    capacity: Capacity
    requirements: WorkerRequirements | None
    pin_tasks: bool = False
    costs: dict[str, StageCost] = field(default_factory=dict)
    _run: str = field(default_factory=lambda: uuid.uuid4().hex)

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
        """`function(item)` for each item, one task each.

        With a `journal`, results must be JSON or arrays, and finished tasks are not run again.
        `computed` gives each task a second argument that Dask computes first. `here` keeps
        the tasks in this process, for data that lives in its memory. `progress` has how many of
        a longer stage's tasks came before these, and how many it has.
        """
        began = time.perf_counter()
        cost = self.costs.setdefault(stage, StageCost())
        results = journal.read_results() if journal else {}
        cost.tasks += len(items)
        cost.resumed += len(results)
        # The dashboard groups tasks by what comes before the dash.
        name = f"{stage}-{uuid.uuid4().hex}"
        step_aside = _secede if self.client and not in_process else None
        run = partial(_run_task, self._run, None if in_process else self.requirements, step_aside)
        tasks = {
            number: dask.delayed(partial(run, partial(function, item)), name=name)(
                *([delayed_args[number]] if delayed_args else []), dask_key_name=(name, number)
            )
            for number, item in enumerate(items)
            if number not in results
        }

        def announce() -> None:
            before, total = progress or (0, len(items))
            state = {"stage": stage, "done": before + len(results), "total": total}
            progress_log.debug("%(stage)s: %(done)d of %(total)d", state, extra=state)

        def collect(key: Any, outcome: tuple[Any, int] | LcmdError) -> None:
            if isinstance(outcome, LcmdError):
                raise outcome
            results[key[1]] = outcome[0]
            notes.add(key[1], outcome[0])
            cost.peak_bytes = max(cost.peak_bytes, outcome[1])
            announce()

        announce()
        notes = _Notes(journal, len(items))
        try:
            if self.client and not in_process:
                with translate_cluster_errors(self.client, f"stage {stage}"):
                    run_on_cluster(self.client, list(tasks.values()), collect, self.pin_tasks)
            else:
                self._on_threads(list(tasks.values()), collect)
        except BaseException:
            with suppress(LcmdError):
                notes.write()
            raise
        else:
            notes.write()
        finally:
            cost.seconds += time.perf_counter() - began
        return [results[number] for number in range(len(items))]

    def imap(
        self,
        stage: str,
        function: Callable[..., Any],
        items: Iterable[Any],
        count: int,
        item_bytes: int = 1,
    ) -> Iterator[Any]:
        """`map` in waves, for `count` items or results that this process cannot hold at once."""
        size = min(max(_BYTES_A_WAVE // item_bytes, 1), TUNING.max_tasks_per_wave)
        waves = batched(items, size)
        for before in range(0, count, size):
            yield from self.map(stage, function, next(waves), progress=(before, count))

    def _on_threads(self, tasks: list[Delayed], collect: Callable[[Any, Any], None]) -> None:
        keys = {task.key for task in tasks}

        def after(key: Any, outcome: Any, *_: Any) -> None:
            if key in keys:
                collect(key, outcome)

        # Leaving the pool waits for running tasks, so none writes on after an error.
        with ThreadPoolExecutor(self.threads) as pool:
            callbacks = [Callback(posttask=after)._callback]
            # By function, because naming a scheduler makes Dask import `distributed`.
            get = dask.threaded.get
            dask.compute(
                *tasks, scheduler=get, pool=pool, callbacks=callbacks, optimize_graph=False
            )
