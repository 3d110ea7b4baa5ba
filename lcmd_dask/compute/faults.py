"""A cluster that loses its workers or its scheduler, as one line."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

import dask
from dask.utils import parse_timedelta

from lcmd_dask.errors import TransientError

if TYPE_CHECKING:
    from distributed import Client

log = logging.getLogger(__name__)

WORKER_WAIT_CONFIG_KEY = "lcmd.wait"
# Where a job has asked for its own workers: says why none can come any more, if that is so.
worker_failure_reason: ContextVar[Callable[[], str]] = ContextVar("why_none_can_come", default=str)
_RESUME = "run the command again, and it resumes"


class ClusterError(TransientError):
    """The scheduler or the workers are at fault, not the request."""


def require_scheduler(client: "Client") -> None:
    """A client that is reconnecting would hold every call until its timeout."""
    if client.status != "running":
        raise CancelledError


@contextmanager
def translate_cluster_errors(client: "Client", doing: str) -> Iterator[None]:
    from distributed import KilledWorker
    from distributed.client import ClosedClientError

    try:
        require_scheduler(client)
        yield
    except KilledWorker as error:
        raise ClusterError(
            f"{doing}: {error.allowed_failures + 1} workers died on the same task, the last at "
            f"{error.last_worker.address}, most likely short of memory: give them more, {_RESUME}"
        ) from error
    except (CancelledError, ClosedClientError, OSError) as error:
        from distributed.comm import CommClosedError

        lost = client.status != "running" or isinstance(error, CommClosedError)
        if not lost and isinstance(error, OSError):
            raise
        what = "the connection to the scheduler was lost" if lost else "the tasks were cancelled"
        raise ClusterError(f"{doing}: {what}: {_RESUME}") from error


def wait_for_worker(client: "Client") -> None:
    """Return at once if the scheduler has a worker; else when it has one, or give up."""
    require_scheduler(client)
    if client.nthreads():
        return
    wait = dask.config.get(WORKER_WAIT_CONFIG_KEY, "10 minutes")
    deadline = time.monotonic() + parse_timedelta(wait)
    log.info(f"waiting up to {wait} for a worker")
    # An adaptive cluster starts a worker only for a task that is waiting.
    demand = client.submit(os.getpid, pure=False)
    try:
        while not client.nthreads():
            if time.monotonic() > deadline:
                raise ClusterError(f"the scheduler had no worker for {wait}: start some, {_RESUME}")
            if reason := worker_failure_reason.get()():
                raise ClusterError(f"{reason}: {_RESUME}")
            time.sleep(0.2)
            require_scheduler(client)
    finally:
        demand.release()
