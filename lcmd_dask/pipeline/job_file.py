"""The keys of a job file. Where a command has a flag for the same thing, the key has its name.

What is wrong with a job file's keys and values, as one line.

Read a job file, and refuse it before any work if it could not be carried out.
"""

import json
import os
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Annotated, Any, Self, get_args

from dask.utils import parse_bytes, parse_timedelta
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    create_model,
    model_validator,
)

from lcmd_dask.errors import LcmdError, TransientError
from lcmd_dask.filesystem import Folder, Location, absolute_url, check_writable_url
from lcmd_dask.io.writers import check_output_name
from lcmd_dask.measures.measure import parse_metric_name
from lcmd_dask.pipeline.item_attributes import parse_build_attributes
from lcmd_dask.runtime.workers import check_performance_report, require_bokeh
from lcmd_dask.settings import SETTING_FIELDS, ClusterParams, Settings

LineOfText = Annotated[str, Field(pattern=r"^[^\x00-\x1f]+$")]
PositiveInt = Annotated[int, Field(ge=1)]


_KEYS: dict[str, Any] = {name: (each.type | None, None) for name, each in SETTING_FIELDS.items()}  # type: ignore[operator]

KeyPath = tuple[str, ...]

# Words that the commands, Dask or Slurm use for the same things.
_OTHER_WORDS = {
    "out": "store",
    "measure": "images",
    "ranks": "export",
    "partition": "queue",
    "time": "walltime",
    "address": "scheduler",
    "generations": "keep",
}
_WANTED = {
    "model_type": "give a table of keys, under a line in [brackets]",
    "int_type": "give a whole number, without quotes",
    "float_type": "give a number, without quotes",
    "bool_type": "give true or false, without quotes",
    "string_type": "give text in quotes",
    "list_type": "give a list of texts in quotes",
    "dict_type": "give a table of names and values",
}
_FORMS = {
    ("inputs",): "give a path, a list of paths, or a table of names and paths",
    ("measures", "metric"): "give a metric in quotes, or a table of names and metrics",
    ("cluster", "dashboard"): 'give an address such as "127.0.0.1:8787"',
}

_MOST_BYTES = 1 << 20
_TABLES = (".parquet", ".csv")
_SUFFIXES = {
    "summary": (".json",),
    "export": _TABLES,
    "clusters": _TABLES,
    "report": (".html",),
    "performance_report": (".html",),
}


def _size(text: str) -> str:
    try:
        if parse_bytes(text) >= 1 << 20:
            return text
    except (ValueError, OverflowError):
        pass
    raise ValueError('give a size such as "4GiB"')


def _duration(text: str) -> str:
    try:
        if parse_timedelta(text) > 0:
            return text
    except (ValueError, KeyError, IndexError, OverflowError):
        pass
    raise ValueError('give a time such as "30 minutes"')


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


LinesOfText = Annotated[list[LineOfText], BeforeValidator(_listed)]
MemorySize = Annotated[str, AfterValidator(_size)]


class JobSection(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, str_strip_whitespace=True)


class MeasuresSection(JobSection):
    images: LinesOfText = []
    strict: bool = False
    metric: LineOfText | dict[str, LineOfText] | None = None
    weights: dict[str, float] | None = None
    first_row: Annotated[int, Field(ge=0, le=1)] | None = None


SettingsSection: Any = create_model("Options", __base__=JobSection, **_KEYS)


class SlurmSection(JobSection):
    jobs: Annotated[int, Field(ge=1, le=10_000)] = 1
    cores: Annotated[int, Field(ge=1, le=10_000)]
    memory: MemorySize
    walltime: LineOfText
    queue: LineOfText | None = None
    account: LineOfText | None = None
    interface: LineOfText | None = None
    directives: LinesOfText = []
    prologue: LinesOfText = []
    folder: LineOfText = "slurm"


class ClusterSection(JobSection):
    workers: PositiveInt | None = None
    memory_limit: MemorySize | None = None
    scheduler: LineOfText | None = None
    slurm: SlurmSection | None = None
    wait: Annotated[str, AfterValidator(_duration)] | None = None
    dashboard: Annotated[str, Field(pattern=r"^[\w.-]+:[0-9]{1,5}$")] | None = None

    @property
    def is_local(self) -> bool:
        return bool(self.workers or self.memory_limit)

    @model_validator(mode="after")
    def _of_one_kind(self) -> Self:
        if sum(map(bool, (self.is_local, self.scheduler, self.slurm))) > 1:
            raise ValueError("choose one of workers (with memory_limit), scheduler and slurm")
        if self.dashboard and not (self.is_local or self.slurm):
            raise ValueError("dashboard is for workers or slurm; a scheduler serves its own")
        return self


class ClusteringSection(JobSection):
    clusters: PositiveInt | None = None
    method: str = "elsc"
    min_size: PositiveInt = 1


class OutputsSection(JobSection):
    summary: LineOfText | None = None
    export: LineOfText | None = None
    clusters: LineOfText | None = None
    report: LineOfText | None = None
    performance_report: LineOfText | None = None


class RetentionSection(JobSection):
    keep: PositiveInt = 2
    keep_days: Annotated[float, Field(ge=0, le=100_000)] = 0


class Job(JobSection):
    store: LineOfText
    inputs: Annotated[list[LineOfText] | dict[str, LineOfText], BeforeValidator(_listed)]
    ids: LineOfText | None = None
    id_column: LineOfText | None = None
    attributes: LinesOfText = []
    labels: LineOfText | None = None
    patch: bool = False
    measures: MeasuresSection = MeasuresSection()
    settings: SettingsSection = SettingsSection()
    cluster: ClusterSection = ClusterSection()
    clustering: ClusteringSection | None = None
    outputs: OutputsSection = OutputsSection()
    retention: RetentionSection | None = None


def _keys(section: type[JobSection] = Job, table: KeyPath = ()) -> Iterator[KeyPath]:
    for name, field in section.model_fields.items():
        yield (*table, name)
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, JobSection):
                yield from _keys(kind, (*table, name))


def _suggestion(key: KeyPath) -> str:
    table, typed = key[:-1], key[-1].lower().replace("-", "_")
    typed = _OTHER_WORDS.get(typed, typed)
    own = [known[-1] for known in _keys() if known[:-1] == table]
    elsewhere = {known[-1]: known[:-1] for known in _keys() if known[:-1] != table}
    # The table's own keys win, unless another table's is much closer.
    for cutoff in (1, 0.8, 0.6):
        for name in get_close_matches(typed, own, 1, cutoff):
            return f"did you mean {name}?"
        for name in get_close_matches(typed, elsewhere, 1, max(cutoff, 0.8)):
            home = ".".join(elsewhere[name])
            return f"{name} belongs " + (f"under [{home}]" if home else "above the first [table]")
    return f"the keys here are {', '.join(own)}"


def _explained(mistake: Any) -> str:
    key, kind = mistake["loc"], mistake["type"]
    name = ".".join(part for part in key if isinstance(part, str))
    if kind == "extra_forbidden":
        return f"unknown key {name}: {_suggestion(key)}"
    if kind == "missing":
        return f"{name} is missing"
    for start, wanted in _FORMS.items():
        if key[: len(start)] == start:
            return f"{'.'.join(start)}: {wanted}"
    if kind == "string_pattern_mismatch":
        wanted = "give text on one line, and write a backslash twice"
    else:
        wanted = _WANTED.get(kind, mistake["msg"].removeprefix("Value error, "))
    if isinstance(mistake["input"], dict):
        return f"{name}: {wanted}"
    value = json.dumps(mistake["input"], default=str, ensure_ascii=False)
    return f"{name} = {value[:80]}: {wanted.replace('Input should be', 'give a value')}"


def format_validation_error(error: ValidationError) -> str:
    """An unknown key comes first: it is the likely cause of a key that is missing."""
    return _explained(min(error.errors(), key=lambda each: each["type"] != "extra_forbidden"))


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
    """Prefix errors with the name of the job file's table whose keys they are about."""
    try:
        yield
    except LcmdError as error:
        raise LcmdError(f"[{table}] {error}") from error


def _check_values(job: Job) -> None:
    check_writable_url(job.store)
    if not job.inputs:
        raise LcmdError("inputs is empty")
    parse_build_attributes(job.attributes)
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
