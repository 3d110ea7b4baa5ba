"""Read a job file, and refuse it before any work if it could not be carried out."""

import os
import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self

from pydantic import ValidationError

from lcmd_dask.clustering.params import ClusterParams
from lcmd_dask.compute.performance import check_performance_report, require_bokeh
from lcmd_dask.errors import LcmdError, TransientError
from lcmd_dask.folders import Folder, Location, absolute_url, check_writable_url
from lcmd_dask.ingest.attributes import parse_build_attributes
from lcmd_dask.io.writers import check_output_name
from lcmd_dask.job.mistakes import format_validation_error
from lcmd_dask.job.schema import Job
from lcmd_dask.measures.measure import parse_metric_name
from lcmd_dask.settings import Settings

_MOST_BYTES = 1 << 20
_TABLES = (".parquet", ".csv")
_SUFFIXES = {
    "summary": (".json",),
    "export": _TABLES,
    "clusters": _TABLES,
    "report": (".html",),
    "performance_report": (".html",),
}


class JobFileError(LcmdError):
    """The job file itself is at fault."""


def _check_integers(value: Any) -> None:
    """TOML's have 64 bits, and Python's reader takes any."""
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            _check_integers(each)
    elif isinstance(value, int) and value.bit_length() > 63:
        raise ValueError


@dataclass(frozen=True)
class JobFile:
    """A file's keys and values, not yet checked. Its paths are relative to its `folder`."""

    origin: str
    folder: Folder
    values: dict[str, Any]

    @classmethod
    def read(cls, location: Location) -> Self:
        try:
            folder, key = Folder.parent_and_key(location)
            if folder.size(key) > _MOST_BYTES:
                raise LcmdError(f"{location}: is over 1 MiB, so it is not a job file")
            text = bytes(folder.get(key)).decode("utf-8-sig")
            values = tomllib.loads(text)
            _check_integers(values)
            return cls(str(location), folder, values)
        except TransientError:
            raise
        except LcmdError as error:
            raise JobFileError(str(error)) from error
        except UnicodeDecodeError as error:
            raise JobFileError(f"{location}: is not UTF-8: save it as UTF-8") from error
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise JobFileError(f"{location}: is not valid TOML: {error}") from error
        except ValueError as error:
            raise JobFileError(f"{location}: has a number that is too large") from error

    def resolve_path(self, text: str) -> str:
        if "://" not in text and not text.startswith(("/", "~")):
            text = f"{self.folder.url}/{text}"
        return absolute_url(text)

    def summary_path(self) -> str | None:
        """Found even in a faulty job, so that an old summary does not pass for this run's."""
        with suppress(KeyError, TypeError, AttributeError, ValueError):
            path = self.resolve_path(self.values["outputs"]["summary"].strip())
            check_output_name(path, *_SUFFIXES["summary"])
            if not _is_within(path, self.resolve_path(str(self.values.get("store")))):
                return path
        return None

    def validate(self) -> Job:
        """The checked job, with every path absolute."""
        try:
            job = self._located(Job.model_validate(self.values))
            _check_values(job)
            _check_outputs(job)
        except ValidationError as error:
            raise JobFileError(f"{self.origin}: {format_validation_error(error)}") from error
        except LcmdError as error:
            raise JobFileError(f"{self.origin}: {error}") from error
        return job

    def _located(self, job: Job) -> Job:
        values = job.model_dump(exclude_none=True)
        inputs = values["inputs"]
        keys = inputs if isinstance(inputs, dict) else range(len(inputs))
        places: list[tuple[Any, Any]] = [(inputs, key) for key in keys]
        places += [(values, key) for key in ("store", "ids", "labels") if key in values]
        places += [(values["outputs"], key) for key in values["outputs"]]
        if job.cluster.slurm:
            places.append((values["cluster"]["slurm"], "folder"))
        for table, key in places:
            table[key] = self.resolve_path(table[key])
        return Job.model_validate(values)


@contextmanager
def _in_table(table: str) -> Iterator[None]:
    """Let a message about a flag name the key."""
    try:
        yield
    except LcmdError as error:
        message = re.sub(r"^--([\w-]+)", lambda flag: flag[1].replace("-", "_"), str(error))
        raise LcmdError(f"[{table}] {message}") from error


def _check_values(job: Job) -> None:
    check_writable_url(job.store)
    if not job.inputs:
        raise LcmdError("inputs is empty")
    try:
        parse_build_attributes(job.attributes)
    except LcmdError as error:
        raise LcmdError(str(error).replace("--attribute", "attributes")) from error
    with _in_table("settings"):
        Settings(**job.settings.model_dump(exclude_none=True))
    with _in_table("measures"):
        Settings(weights=job.measures.weights or {})
        metric = job.measures.metric
        for name in filter(None, metric.values() if isinstance(metric, dict) else [metric]):
            parse_metric_name(name)
    if job.clustering:
        with _in_table("clustering"):
            ClusterParams(job.clustering.clusters, job.clustering.method)
    if job.cluster.dashboard:
        require_bokeh("[cluster] dashboard")


def _is_within(path: str, folder: str) -> bool:
    return f"{os.path.realpath(path)}/".startswith(f"{os.path.realpath(folder)}/")


def _check_outputs(job: Job) -> None:
    inputs = job.inputs.values() if isinstance(job.inputs, dict) else job.inputs
    taken = {os.path.realpath(path) for path in (*inputs, job.ids, job.labels) if path}
    with _in_table("outputs"):
        for key, path in job.outputs.model_dump(exclude_none=True).items():
            check_output_name(path, *_SUFFIXES[key])
            if _is_within(path, job.store):
                raise LcmdError(f"{path}: is inside the store")
            if os.path.realpath(path) in taken:
                raise LcmdError(f"{path}: is named twice, and would be overwritten")
            taken.add(os.path.realpath(path))
        if report := job.outputs.performance_report:
            cluster = job.cluster
            check_performance_report(
                report, bool(cluster.is_local or cluster.scheduler or cluster.slurm)
            )
