"""What the `lcmd` command may do to its process, and a library call may not."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from lcmd_dask.compute import forking


def _stop(number: int, _: object) -> None:
    raise SystemExit(128 + number)


@contextmanager
def configure_cli_process() -> Iterator[None]:
    """Unwind on SIGTERM and SIGHUP as on Ctrl-C, so that workers stop and the lock is freed."""
    stopping = (number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP"))
    numbers = [number for number in stopping if signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, _stop)
    forking.forkserver_preload = ["lcmd_dask.commands", "lcmd_dask.build"]
    try:
        yield
    finally:
        forking.forkserver_preload = None
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def prestart_forkserver(workers: int | None) -> int | None:
    """Let the workers' imports run beside this process's own."""
    if workers:
        forking.start_forkserver()
    return workers
