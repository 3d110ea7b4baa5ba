"""The options of an index, and their limits.

How a job will run and what it will need.

What is asked of a clustering, checked.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from lcmd_dask.errors import LcmdError
from lcmd_dask.limits import format_size, is_finite_number, validate_integer

MAX_MEASURES = 64
MAX_DIMENSIONS = 262_144
MAX_TOP = 50_000
MAX_CANDIDATES = 200_000
MIN_CANDIDATES = 128

# Lists hold a fifth more than is shown, so that they stay full as items are removed.
_SPARE = 1.2

CLUSTERING_METHODS = ("elsc", "graph", "affinity")
CONSENSUS_FUNCTIONS = ("cspa", "hgpa", "mcla")


def _setting(default: Any, text: str, allowed: tuple = ()) -> Any:
    """`allowed` has the choices, or a whole number's least and greatest value."""
    return field(default=default, metadata={"help": text, "allowed": allowed})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What decides the result, besides the inputs. None leaves the choice to the preset.

    The flags of `lcmd index` and the keys of a job's [settings] are made from these fields.
    """

    weights: Mapping[str, float] = field(default_factory=dict)
    preset: str = _setting("auto", "The method's variant.", ("auto", "paper"))
    top: int = _setting(100, "Length of each list.", (1,))
    mode: str = _setting(
        "auto", "Exact mode makes n × n matrices.", ("auto", "exact", "candidates")
    )
    candidates: int | None = _setting(
        None, "Items that nearby queries diffuse over. Default: 2048.", (1,)
    )
    reverse: bool = _setting(False, "Add the reverse distance.")
    neighbours: int | None = _setting(None, "A fixed k, in place of SAN.", (1, 1000))
    steps: int | None = _setting(None, "Diffusion steps, t.", (0, 10_000))
    alpha: float | None = _setting(None, "Width of the Gaussian affinity, α.")
    initial_neighbours: int | None = _setting(
        None, "Nearest items among which SAN chooses.", (1, 500)
    )
    rank_threshold: int = _setting(
        5, "SAN trusts a dominant set that has an item of this rank or better.", (1, 500)
    )
    seed: int = _setting(0, "Seed of every sample and random start.", (0, 2**32 - 1))

    def __post_init__(self) -> None:
        for name, option in SETTING_FIELDS.items():
            allowed = option.metadata["allowed"]
            if option.type is str and (value := getattr(self, name)) not in allowed:
                raise LcmdError(f"`{name}={value!r}`: choose one of {', '.join(allowed)}")
            left_to_preset = option.default is None and getattr(self, name) is None
            if option.type is not str and allowed and not left_to_preset:
                object.__setattr__(
                    self, name, validate_integer(name, getattr(self, name), *allowed)
                )
        if self.alpha is not None:
            if not (is_finite_number(self.alpha) and self.alpha > 0):
                raise LcmdError(f"`alpha={self.alpha}`: give a number above 0")
            object.__setattr__(self, "alpha", float(self.alpha))
        for name, weight in self.weights.items():
            if not (is_finite_number(weight) and weight >= 0):
                raise LcmdError(f"`weights={ {name: weight} }`: give a number of 0 or more")
        object.__setattr__(self, "weights", {k: float(v) for k, v in self.weights.items()})


# The settings that are one value each.
SETTING_FIELDS = {each.name: each for each in fields(Settings) if each.metadata}


def stored_list_width(shown: int, others: int) -> int:
    return min(int(shown * _SPARE), others)


@dataclass(frozen=True)
class Plan:
    """`memory` is the predicted peak of a worker and `disk` that of the store, in bytes.

    `n_neighbours` of each list are kept right, and a list has room for `width`.
    """

    mode: str
    reason: str
    count: int
    dense: bool
    block: int
    top: int
    n_neighbours: int
    width: int
    candidates: int
    halo_bytes: int
    memory: int
    disk: int

    def __str__(self) -> str:
        blocks = -(-self.count // self.block)
        return (
            f"plan: {self.mode} mode, {self.reason}\n"
            f"plan: {self.count:,} items in {blocks:,} block{'s' * (blocks > 1)} of "
            f"{self.block:,}; up to {format_size(self.memory)} a worker and "
            f"{format_size(self.disk)} of disk"
        )


@dataclass(frozen=True)
class ClusterParams:
    """Without `clusters`, a number is suggested. `min_size` changes only what is shown of them."""

    clusters: int | None = None
    method: str = "elsc"
    preset: str = "auto"
    consensus: str | None = None
    seed: int = 0
    min_size: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "seed", Settings(preset=self.preset, seed=self.seed).seed)
        if self.clusters is not None:
            object.__setattr__(self, "clusters", validate_integer("clusters", self.clusters, 1))
        object.__setattr__(self, "min_size", validate_integer("min_size", self.min_size, 1))
        if self.method not in CLUSTERING_METHODS:
            raise LcmdError(
                f"`method={self.method!r}`: choose one of {', '.join(CLUSTERING_METHODS)}"
            )
        if self.consensus is None:
            return
        if self.consensus not in (known := CONSENSUS_FUNCTIONS):
            raise LcmdError(f"`consensus={self.consensus!r}`: choose one of {', '.join(known)}")
        if (self.preset, self.method) != ("paper", "elsc"):
            raise LcmdError("`consensus` is for `method='elsc'` with `preset='paper'`")

    @property
    def consensus_functions(self) -> tuple[str, ...]:
        return (self.consensus,) if self.consensus else CONSENSUS_FUNCTIONS
