"""One writer at a time: a file lock on a disk, and a lease in object storage."""

import errno
import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from lcmd_dask.errors import BusyError, LcmdError
from lcmd_dask.filesystem import Folder, MissingFileError, WriteConflictError
from lcmd_dask.tuning import TUNING

log = logging.getLogger(__name__)

LOCK_FILE = ".lock"
_MARKER = ".lock-held"
# What Lustre, NFS and SMB answer when they are mounted without locks.
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)

# Raises unless the lock is still held. Called before whatever another writer could notice.
LockCheck = Callable[[], None]


def writer_lock(folder: Folder) -> AbstractContextManager[LockCheck]:
    return _file_lock(folder) if folder.local_path else _Lease(folder).held()


def _acquired(folder: Folder) -> BaseFileLock:
    """The operating system frees a `flock` when its holder dies. Nothing frees a marker."""
    busy = f"{folder.url}: another job is writing to this store"
    try:
        (lock := FileLock(f"{folder.url}/{LOCK_FILE}", fallback_to_soft=False)).acquire(
            blocking=False
        )
        return lock
    except Timeout:
        raise BusyError(busy) from None
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
    try:
        (marker := SoftFileLock(f"{folder.url}/{_MARKER}")).acquire(blocking=False)
        return marker
    except Timeout:
        raise BusyError(
            f"{busy}, or was killed: if none is running, delete {marker.lock_file}"
        ) from None


@contextmanager
def _file_lock(folder: Folder) -> Iterator[LockCheck]:
    with folder.translate_errors("lock", LOCK_FILE):
        lock = _acquired(folder)
    try:
        yield lambda: None
    finally:
        lock.release()


class _Lease:
    """An object that its holder keeps rewriting, each time on condition that no one else has.

    A rival watches it. A change shows a live holder, and a whole term without one a dead holder,
    so no two clocks are ever compared.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._holder = f"process {os.getpid()} on {socket.gethostname()}"
        self._token = uuid.uuid4().hex
        self._writes = 0
        self._tag: str | None = None
        self._writing = threading.Lock()

    def _read(self) -> tuple[dict[str, Any], str | None]:
        try:
            with self._folder.translate_errors("read", LOCK_FILE):
                reply = self._folder.object_store.get(LOCK_FILE)
                tag, data = reply.meta["e_tag"], bytes(reply.bytes())
        except MissingFileError:
            return {}, None
        try:
            return dict(json.loads(data)), tag
        except (ValueError, TypeError, RecursionError):
            return {"seconds": TUNING.lease_seconds}, tag

    def _put(self, seconds: float, over: str | None) -> str | None:
        # The count makes each write differ, and with it the ETag.
        self._writes += 1
        state = {"holder": self._holder, "token": self._token, "writes": self._writes}
        mode: Any = {"e_tag": over} if over else "create"
        with self._folder.translate_errors("lock", LOCK_FILE):
            data = json.dumps(state | {"seconds": seconds}).encode()
            return self._folder.object_store.put(LOCK_FILE, data, mode=mode)["e_tag"]

    def _write(self, seconds: float) -> None:
        """Claim the lease for so long. 0 frees it, as a delete cannot be made conditional."""
        with self._writing:
            while True:
                try:
                    self._tag = self._put(seconds, self._tag)
                    return
                except WriteConflictError:
                    state, tag = self._read()
                    # An earlier write may have landed although its answer was lost.
                    if state.get("token") != self._token or tag == self._tag:
                        raise self._busy(state) from None
                    self._tag = tag

    def _busy(self, state: dict[str, Any]) -> BusyError:
        holder = f" ({state['holder']})" if "holder" in state else ""
        return BusyError(f"{self._folder.url}: another job is writing to this store{holder}")

    def _acquire(self) -> None:
        state, self._tag = self._read()
        if term := state.get("seconds"):
            log.info(f"{self._folder.url}: locked; watching up to {term:g} s for a sign of life")
            deadline = time.monotonic() + term
            while state.get("seconds") and time.monotonic() < deadline:
                time.sleep(term / TUNING.renewals_per_lease / 4)
                state, tag = self._read()
                if tag != self._tag and state.get("seconds"):
                    raise self._busy(state)
                self._tag = tag
        self._write(TUNING.lease_seconds)
        if state.get("seconds"):
            log.warning(f"{self._folder.url}: took over the lock of a job that has died")

    def _require_conditional_writes(self) -> None:
        for over in (None, '"no such version"'):
            with suppress(WriteConflictError):
                self._tag = self._put(TUNING.lease_seconds, over)
                raise LcmdError(
                    f"{self._folder.url}: the server ignores conditional writes (If-None-Match, "
                    "If-Match), so it cannot keep two writers apart"
                )

    def _renew_until(self, done: threading.Event) -> None:
        while not done.wait(TUNING.lease_seconds / TUNING.renewals_per_lease):
            # An outage may pass, and a lease that is lost shows when it is next confirmed.
            with suppress(LcmdError):
                self._write(TUNING.lease_seconds)

    @contextmanager
    def held(self) -> Iterator[LockCheck]:
        self._acquire()
        done = threading.Event()
        renewing = threading.Thread(target=self._renew_until, args=[done], daemon=True)
        try:
            self._require_conditional_writes()
            renewing.start()
            yield lambda: self._write(TUNING.lease_seconds)
        finally:
            done.set()
            if renewing.is_alive():
                renewing.join()
            with suppress(LcmdError):
                self._write(0)
