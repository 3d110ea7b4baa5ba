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

from lcmd_dask.settings import OPTIONS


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


Text = Annotated[str, Field(pattern=r"^[^\x00-\x1f]+$")]
Texts = Annotated[list[Text], BeforeValidator(_listed)]
Count = Annotated[int, Field(ge=1)]
Size = Annotated[str, AfterValidator(_size)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, str_strip_whitespace=True)


class Measures(Section):
    images: Texts = []
    strict: bool = False
    metric: Text | dict[str, Text] | None = None
    weights: dict[str, float] | None = None
    first_row: Annotated[int, Field(ge=0, le=1)] | None = None


_KEYS: dict[str, Any] = {name: (each.type | None, None) for name, each in OPTIONS.items()}  # type: ignore[operator]
Options: Any = create_model("Options", __base__=Section, **_KEYS)


class Slurm(Section):
    jobs: Annotated[int, Field(ge=1, le=10_000)] = 1
    cores: Annotated[int, Field(ge=1, le=10_000)]
    memory: Size
    walltime: Text
    queue: Text | None = None
    account: Text | None = None
    interface: Text | None = None
    directives: Texts = []
    prologue: Texts = []
    folder: Text = "slurm"


class Cluster(Section):
    workers: Count | None = None
    memory_limit: Size | None = None
    scheduler: Text | None = None
    slurm: Slurm | None = None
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


class Clustering(Section):
    clusters: Count | None = None
    method: str = "elsc"
    min_size: Count = 1


class Outputs(Section):
    summary: Text | None = None
    export: Text | None = None
    clusters: Text | None = None
    report: Text | None = None
    performance_report: Text | None = None


class Retention(Section):
    keep: Count = 2
    keep_days: Annotated[float, Field(ge=0, le=100_000)] = 0


class Job(Section):
    store: Text
    inputs: Annotated[list[Text] | dict[str, Text], BeforeValidator(_listed)]
    ids: Text | None = None
    id_column: Text | None = None
    attributes: Texts = []
    labels: Text | None = None
    patch: bool = False
    measures: Measures = Measures()
    settings: Options = Options()
    cluster: Cluster = Cluster()
    clustering: Clustering | None = None
    outputs: Outputs = Outputs()
    retention: Retention | None = None
