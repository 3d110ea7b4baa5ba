"""A cluster that loses its workers or its scheduler, as one line.

What every worker of a cluster must have, or the result could be wrong or never come.
"""

import asyncio
import logging
import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from importlib.metadata import version
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import dask
from dask.utils import parse_timedelta

from lcmd_dask.errors import LcmdError, TransientError
from lcmd_dask.filesystem import PROBE_PREFIX, Folder, Location, MissingFileError, absolute_url
from lcmd_dask.kernels.jit import kernels_digest

if TYPE_CHECKING:
    from distributed import Client


log = logging.getLogger(__name__)

WORKER_WAIT_CONFIG_KEY = "lcmd.wait"
# Where a job has asked for its own workers: says why none can come any more, if that is so.
worker_failure_reason: ContextVar[Callable[[], str]] = ContextVar("why_none_can_come", default=str)
_RESUME = "run the command again, and it resumes"

_PACKAGES = ("lcmd-dask", "numba", "zarr")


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


def _sighting(url: str) -> str:
    """How a file or folder looks from this process."""
    folder = Folder(url)
    on_disk = folder.local_path and folder.local_path.is_dir()
    if (on_disk or not folder.local_path) and not folder.is_file() and any(folder.list_files()):
        return "a folder with files"
    if on_disk:
        return "a folder with no files"
    parent, key = Folder.parent_and_key(url)
    try:
        return f"a file of {parent.size(key):,} bytes"
    except MissingFileError:
        return "nothing"


@dataclass(frozen=True)
class WorkerRequirements:
    """The code and the inputs as the client has them, and its mark in the store."""

    versions: tuple[tuple[str, str], ...]
    kernels_digest: str
    inputs: tuple[tuple[str, str], ...]
    store: Folder | None
    probe_key: str

    def _first_lack(self) -> str | None:
        for package, wanted in self.versions:
            if (found := version(package)) != wanted:
                return _version_fault(package, found, wanted)
        if kernels_digest() != self.kernels_digest:
            return "has another build of lcmd-dask than this host: install the same everywhere"
        for url, wanted in self.inputs:
            if (found := _sighting(url)) != wanted:
                return f"cannot see the input {url}: it finds {found}, and this host {wanted}"
        if self.store:
            try:
                self.store.get(self.probe_key)
            except MissingFileError:
                return f"cannot see the store {self.store.url}: use a shared disk or an s3:// URL"
            own = f"{self.probe_key}-{uuid.uuid4().hex}"
            self.store.put(own, b"")
            self.store.delete_files(own)
        return None


def _version_fault(package: str, found: str | None, wanted: str) -> str:
    has = f"{package} {found}" if found else f"no {package}"
    return f"has {has}, and this host has {package} {wanted}: install the same everywhere"


@lru_cache(maxsize=8)
def find_unmet_requirement(needs: WorkerRequirements) -> str | None:
    """What this worker lacks. Every task asks, so a worker that joins late is checked too."""
    try:
        return needs._first_lack()
    except (LcmdError, OSError) as error:
        return f"cannot use {error}"


def _report(faults: dict[str, str | None]) -> None:
    found = sorted((who, fault) for who, fault in faults.items() if fault)
    if found:
        (who, fault), others = found[0], len(found) - 1
        raise ClusterError(f"{who} {fault}" + (f" ({others} more fail too)" if others else ""))


def _check_versions(client: "Client", versions: dict[str, str]) -> None:
    """Through Dask's own report, which works where this package is absent."""
    found: Any = client.get_versions(packages=list(versions))
    hosts = {f"worker {address}": report for address, report in found["workers"].items()}
    # The scheduler unpickles the tasks, so it needs the package as well.
    hosts["the scheduler"] = found["scheduler"]
    for package, wanted in versions.items():
        _report(
            {
                who: _version_fault(package, has, wanted)
                for who, report in hosts.items()
                if "packages" in report and (has := report["packages"][package]) != wanted
            }
        )


@contextmanager
def _marking(store: Folder, probe: str) -> Iterator[None]:
    """The same path on another host's disk is not the store, and will lack this file."""
    path = store.local_path
    made = list(takewhile(lambda each: not each.exists(), (path, *path.parents))) if path else []
    with store.translate_errors("create", ""):
        for folder in reversed(made):
            folder.mkdir(exist_ok=True)
    try:
        store.put(probe, b"")
        yield
    finally:
        with suppress(LcmdError, OSError):
            store.delete_files(probe)
            for folder in made:
                folder.rmdir()


@contextmanager
def check_workers(
    client: "Client", reads: Iterable[Location], writes: Folder | None
) -> Iterator[WorkerRequirements]:
    """Check the workers that are there, and give the needs to check later ones against."""
    versions = {package: version(package) for package in _PACKAGES}
    _check_versions(client, versions)
    inputs = tuple((url, _sighting(url)) for url in map(absolute_url, reads))
    probe = f"{PROBE_PREFIX}{uuid.uuid4().hex}"
    needs = WorkerRequirements(tuple(versions.items()), kernels_digest(), inputs, writes, probe)
    with _marking(writes, needs.probe_key) if writes else nullcontext():
        # A worker that dies meanwhile is no reason to stop.
        answers = client.run(_lack_off_the_loop, needs, on_error="ignore")
        _report({f"worker {address}": fault for address, fault in answers.items()})
        yield needs


async def _lack_off_the_loop(needs: WorkerRequirements) -> str | None:
    """Slow storage must not hold up the worker's heartbeat."""
    return await asyncio.to_thread(find_unmet_requirement, needs)
