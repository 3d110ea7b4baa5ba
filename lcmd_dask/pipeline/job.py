"""Whether a store is what a job describes, so that an update will do.

What a run did, as JSON that an operator can alert on.
"""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import InitVar, asdict, dataclass, field, replace
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from lcmd_dask.errors import BusyError, LcmdError, TransientError
from lcmd_dask.filesystem import Folder
from lcmd_dask.measures.measure import Measure
from lcmd_dask.pipeline.collection import Collection
from lcmd_dask.pipeline.job_file import Job, JobFileError
from lcmd_dask.runtime.cluster_checks import ClusterError
from lcmd_dask.runtime.executor import collect_stage_costs
from lcmd_dask.settings import Settings
from lcmd_dask.store import Snapshot

log = logging.getLogger(__name__)

EXIT_CODES = {
    "ok": 0,
    "failed": 1,
    "invalid": 2,
    "busy": 3,
    "cluster_failed": 4,
    "partial": 5,
    "unavailable": 6,
}
# The first that fits. All but `invalid` say "try again".
_STATUSES = {
    JobFileError: "invalid",
    BusyError: "busy",
    ClusterError: "cluster_failed",
    TransientError: "unavailable",
}
_MOST_WARNINGS = 100


def _stored_names(job: Job, collection: Collection, last: Snapshot) -> dict[str, str]:
    """Listed files are matched in order, as by `update`, since a file's name may hold the date."""
    given, stored = (
        [m.name for m in each.measures if not m.of_images] for each in (collection, last)
    )
    if isinstance(job.inputs, dict) or len(given) != len(stored):
        return {}
    names = dict(zip(given, stored, strict=True))
    misplaced = any(name in stored and name != other for name, other in names.items())
    return {} if misplaced else names


def _identities(measures: Sequence[Measure], by_name: bool) -> list[tuple[Any, ...]]:
    """What an update cannot change. A job that names no image measures keeps the store's."""
    identities = [
        (m.name, m.metric, m.model, m.has_features and m.width)
        if by_name or not m.of_images
        else ()
        for m in measures
    ]
    return list(dict.fromkeys(identities))


def find_rebuild_reason(
    job: Job, collection: Collection, settings: Settings, last: Snapshot
) -> str | None:
    """Why the store is not what the job describes, if it is not."""
    names = _stored_names(job, collection, last)
    weights = {names.get(name, name): weight for name, weight in settings.weights.items()}
    wanted, stored = asdict(replace(settings, weights=weights)), last.record["settings"]
    if keys := [key for key, value in wanted.items() if stored.get(key) != value]:
        return f"the settings differ from the store's: {', '.join(keys)}"
    measures = [replace(m, name=names.get(m.name, m.name)) for m in collection.measures]
    by_name = bool(job.measures.images)
    if _identities(measures, by_name) != _identities(last.measures, by_name):
        return "the measures differ from the store's"
    return None


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@dataclass
class JobSummary:
    """Every key is always there, with None for what the run did not get to."""

    job: str
    status: str = "running"
    exit_code: int | None = None
    error: str | None = None
    version: str = field(default_factory=lambda: version("lcmd-dask"))
    started: str = field(default_factory=_now)
    finished: str | None = None
    seconds: float | None = None
    store: str | None = None
    action: str | None = None
    reason: str | None = None
    generation: int | None = None
    items: int | None = None
    added: int | None = None
    changed: int | None = None
    removed: int | None = None
    skipped: int | None = None
    skipped_files: list[dict[str, str]] = field(default_factory=list)
    recall: float | None = None
    clusters: int | None = None
    evaluation: dict[str, Any] | None = None
    outputs: dict[str, str] = field(default_factory=dict)
    pruned: list[int] = field(default_factory=list)
    stages: dict[str, dict[str, Any]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    # Puts an error's message in the caller's terms. It is not part of the summary.
    reword: InitVar[Callable[[str], str]] = str

    def __post_init__(self, reword: Callable[[str], str]) -> None:
        self._reword = reword

    def record_change(self, change: dict[str, Any]) -> None:
        self.action, self.reason = "rebuilt" if change["rebuilt"] else "updated", change["reason"]
        self.added, self.changed, self.removed = (
            change[k] for k in ("added", "changed", "removed")
        )

    def record_index(self, info: dict[str, Any]) -> None:
        self.generation, self.items = info["generation"], info["items"]
        self.recall = (info.get("search") or {}).get("recall")
        skipped = info.get("skipped") or {"count": 0, "first": []}
        self.skipped = skipped["count"]
        self.skipped_files = [{"item": item, "reason": why} for item, why in skipped["first"]]

    def record_outcome(self, error: BaseException | None) -> None:
        if error is None:
            self.status = "ok"
        elif isinstance(error, KeyboardInterrupt | SystemExit):
            self.status, self.error = "interrupted", "stopped by a signal"
            self.exit_code = getattr(error, "code", 130)
            return
        else:
            fitting = (status for kind, status in _STATUSES.items() if isinstance(error, kind))
            self.status = next(fitting, "partial" if self.action else "failed")
            self.error = self._reword(str(error)) if isinstance(error, LcmdError) else repr(error)
        self.exit_code = EXIT_CODES[self.status]

    def save(self, file: str | None) -> None:
        if file:
            folder, key = Folder.parent_and_key(file)
            folder.put_json(key, asdict(self))


class _Warnings(logging.Handler):
    def __init__(self, lines: list[str]) -> None:
        super().__init__(logging.WARNING)
        self._lines = lines

    def emit(self, record: logging.LogRecord) -> None:
        if len(self._lines) < _MOST_WARNINGS:
            self._lines.append(record.getMessage())


@contextmanager
def record_job_run(summary: JobSummary) -> Iterator[None]:
    """Note the block's time, stages and warnings, and how it ended."""
    began, handler = time.monotonic(), _Warnings(summary.warnings)
    logging.getLogger("lcmd_dask").addHandler(handler)
    try:
        with collect_stage_costs() as costs:
            yield
        summary.record_outcome(None)
    except BaseException as error:
        summary.record_outcome(error)
        raise
    finally:
        logging.getLogger("lcmd_dask").removeHandler(handler)
        summary.finished, summary.seconds = _now(), round(time.monotonic() - began, 3)
        summary.stages = {
            stage: asdict(cost) | {"seconds": round(cost.seconds, 3)}
            for stage, cost in costs.items()
        }


@contextmanager
def save_summary_on_exit(summary: JobSummary, file: str | None) -> Iterator[None]:
    """Write the summary when the block ends. Failing at that must not hide an earlier failure."""
    try:
        yield
    finally:
        try:
            summary.save(file)
        except LcmdError as error:
            if summary.status == "ok":
                summary.record_outcome(error)
                raise
            log.warning(f"the summary was not saved: {error}")
