"""Progress and tables. Results go to standard output and all else to standard error.

What the `lcmd` command may do to its process, and a library call may not.
"""

import logging
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lcmd_dask.runtime import forkserver

_SECONDS_BETWEEN_LINES = 10
# Those that take most of a run. Others are named only while nothing else has been said for long.
_MAIN_STAGES = ("describe", "neighbours", "walks", "diffuse", "scores")


class _Lines(logging.Handler):
    """Plain lines, for a log file."""

    def __init__(self, reword: Callable[[str], str]) -> None:
        super().__init__()
        self._reword = reword
        self.verbose, self.last_line, self.awaited = False, time.monotonic(), set(_MAIN_STAGES)

    def _is_news(self, record: Any) -> bool:
        if not hasattr(record, "stage"):
            return self.verbose or record.levelno > logging.DEBUG
        if record.done == record.total and (self.verbose or record.stage in self.awaited):
            self.awaited.discard(record.stage)
            return True
        return record.done > 0 and time.monotonic() - self.last_line > _SECONDS_BETWEEN_LINES

    def emit(self, record: Any) -> None:
        if not self._is_news(record):
            return
        self.say(
            ("warning: " if record.levelno >= logging.WARNING else "")
            + self._reword(record.getMessage())
        )

    def say(self, line: str) -> None:
        self.last_line = time.monotonic()
        print(line, file=sys.stderr, flush=True)


class _Bars(_Lines):
    """A bar for the running stage, for a terminal."""

    bar: Any = None

    def emit(self, record: Any) -> None:
        if not hasattr(record, "stage"):
            super().emit(record)
        elif record.done == record.total:
            self.close()
        else:
            if self.bar is None:
                from rich.console import Console
                from rich.progress import Progress

                self.bar = Progress(console=Console(stderr=True), transient=True)
                self.bar.add_task(record.stage, total=record.total)
                self.bar.start()
            self.bar.update(self.bar.task_ids[0], completed=record.done)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.stop()
            self.bar = None


@contextmanager
def show_progress(reword: Callable[[str], str]) -> Iterator[None]:
    handler = _Bars(reword) if sys.stderr.isatty() else _Lines(reword)
    log = logging.getLogger("lcmd_dask")
    log.setLevel(logging.DEBUG)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        handler.close()


def set_verbose(asked: bool) -> bool:
    for handler in logging.getLogger("lcmd_dask").handlers:
        if isinstance(handler, _Lines):
            handler.verbose = asked
    return asked


def format_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Aligned plain text: the first column to the left, the others to the right."""
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    first, *others = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join(
        "  ".join([line[0].ljust(first), *map(str.rjust, line[1:], others)]).rstrip()
        for line in lines
    )


def format_stage_costs(
    stages: dict[str, dict[str, Any]], total_seconds: float | None = None
) -> str:
    rows = [
        [name, f"{cost['seconds']:.2f}", cost["tasks"], cost["resumed"], cost["peak_bytes"] >> 20]
        for name, cost in stages.items()
    ]
    if total_seconds is not None:
        rest = total_seconds - sum(cost["seconds"] for cost in stages.values())
        rows.append(["start and finish", f"{rest:.2f}", "", "", ""])
        rows.append(["total", f"{total_seconds:.2f}", "", "", ""])
    return format_table(["stage", "seconds", "tasks", "resumed", "peak MiB"], rows)


def format_evaluation(figures: dict[str, Any]) -> str:
    from lcmd_dask.analysis.evaluation import format_comparison_rows

    rows = format_comparison_rows(figures["input"], figures["reranked"])
    heading = f"{figures['labelled']:,} of {figures['items']:,} items have labels"
    heading += f", in {figures['classes']:,} classes"
    if figures["left_out"]:
        heading += f"; {figures['left_out']:,} with nothing to find are left out"
    return f"{heading}\n{format_table(['figure', 'input', 're-ranked', 'change'], rows)}"


def _stop(number: int, _: object) -> None:
    raise SystemExit(128 + number)


@contextmanager
def configure_cli_process() -> Iterator[None]:
    """Unwind on SIGTERM and SIGHUP as on Ctrl-C, so that workers stop and the lock is freed."""
    stopping = (number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP"))
    numbers = [number for number in stopping if signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, _stop)
    forkserver.forkserver_preload = ["lcmd_dask.cli", "lcmd_dask.pipeline.build"]
    try:
        yield
    finally:
        forkserver.forkserver_preload = None
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def prestart_forkserver(workers: int | None) -> int | None:
    """Let the workers' imports run beside this process's own."""
    if workers:
        forkserver.start_forkserver()
    return workers
