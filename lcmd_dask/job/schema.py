"""The keys of a job file. Where a command has a flag for the same thing, the key has its name."""

from typing import Annotated, Any, Self

from dask.utils import parse_bytes, parse_timedelta
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    create_model,
    model_validator,
)

from lcmd_dask.settings import SETTING_FIELDS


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


LineOfText = Annotated[str, Field(pattern=r"^[^\x00-\x1f]+$")]
LinesOfText = Annotated[list[LineOfText], BeforeValidator(_listed)]
PositiveInt = Annotated[int, Field(ge=1)]
MemorySize = Annotated[str, AfterValidator(_size)]


class JobSection(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, str_strip_whitespace=True)


class MeasuresSection(JobSection):
    images: LinesOfText = []
    strict: bool = False
    metric: LineOfText | dict[str, LineOfText] | None = None
    weights: dict[str, float] | None = None
    first_row: Annotated[int, Field(ge=0, le=1)] | None = None


_KEYS: dict[str, Any] = {name: (each.type | None, None) for name, each in SETTING_FIELDS.items()}  # type: ignore[operator]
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
