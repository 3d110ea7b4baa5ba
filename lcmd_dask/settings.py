"""The options of an index, and their limits."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from lcmd_dask.errors import LcmdError
from lcmd_dask.limits import is_finite, whole_number

PRESETS = ("auto", "paper")
MODES = ("auto", "exact", "candidates")

MOST_MEASURES = 64
MOST_DIMENSIONS = 262_144
MOST_TOP = 50_000
MOST_CANDIDATES = 200_000
FEWEST_CANDIDATES = 128

_WHOLE_NUMBERS: dict[str, tuple[int, ...]] = {
    "neighbours": (1, 1000),
    "steps": (0, 10_000),
    "initial_neighbours": (1, 500),
    "rank_threshold": (1, 500),
    "candidates": (1,),
    "top": (1,),
    "seed": (0, 2**32 - 1),
}


@dataclass(frozen=True)
class Settings:
    """What decides the result, besides the inputs. None leaves the choice to the preset."""

    preset: str = "auto"
    weights: Mapping[str, float] = field(default_factory=dict)
    reverse: bool = False
    neighbours: int | None = None
    steps: int | None = None
    alpha: float | None = None
    initial_neighbours: int | None = None
    rank_threshold: int = 5
    mode: str = "auto"
    candidates: int | None = None
    top: int = 100
    seed: int = 0

    def __post_init__(self) -> None:
        for name, choices in (("preset", PRESETS), ("mode", MODES)):
            if (value := getattr(self, name)) not in choices:
                raise LcmdError(f"--{name} {value}: choose one of {', '.join(choices)}")
        for name, bounds in _WHOLE_NUMBERS.items():
            if (value := getattr(self, name)) is not None:
                flag = f"--{name.replace('_', '-')}"
                object.__setattr__(self, name, whole_number(flag, value, *bounds))
        if self.alpha is not None:
            if not (is_finite(self.alpha) and self.alpha > 0):
                raise LcmdError(f"--alpha {self.alpha}: give a number above 0")
            object.__setattr__(self, "alpha", float(self.alpha))
        for name, weight in self.weights.items():
            if not (is_finite(weight) and weight >= 0):
                raise LcmdError(f"--weight {name}={weight}: give a number of 0 or more")
        object.__setattr__(self, "weights", {k: float(v) for k, v in self.weights.items()})
