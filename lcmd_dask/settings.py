"""The validated options of an index and of a clustering, and the plan of a build.

`Settings` and `ClusterParams` hold what the user asked for. `Plan` holds the mode and the sizes
that pipeline/plan.py derives from the settings and the inputs. Stores save their `Settings` and
`Plan`, so a change to those fields may need a migration (see store/migrations.py). Even
the command's help imports this module, so it must not import NumPy.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from lcmd_dask.errors import LcmdError
from lcmd_dask.limits import format_size, is_finite_number, validate_integer

# Limits on the inputs: how many measures a store combines, and the length of a vector.
MAX_MEASURES = 64
MAX_DIMENSIONS = 262_144
# Limits on the `top` and `candidates` settings. pipeline/plan.py checks them, not `Settings`.
MAX_TOP = 50_000
MAX_CANDIDATES = 200_000
MIN_CANDIDATES = 128

# Stored lists are a fifth longer than needed, so that they stay full as items are removed.
_LIST_HEADROOM = 1.2

CLUSTERING_METHODS = ("elsc", "graph", "affinity")
# The ways in which ELSC (ensemble locality-sensitive clustering), as published, merges partitions.
CONSENSUS_FUNCTIONS = ("cspa", "hgpa", "mcla")


def _setting(default: Any, help_text: str, allowed: tuple = ()) -> Any:
    """Declare a field of `Settings`.

    `allowed` lists the choices of a string, or gives an integer's minimum and optional maximum.
    """
    return field(default=default, metadata={"help": help_text, "allowed": allowed})


def _check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise LcmdError(f"`{name}={value!r}`: choose one of {', '.join(choices)}")


def _set_frozen(instance: Any, name: str, value: Any) -> None:
    """Replace a field of a frozen dataclass with its validated value."""
    object.__setattr__(instance, name, value)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options that, together with the inputs, determine an index's results.

    `weights` fixes the weights of measures, by name. A setting of None leaves the choice to the
    preset. The flags of `lcmd index` and the keys of a job file's [settings] table are generated
    from these fields.
    """

    weights: Mapping[str, float] = field(default_factory=dict)
    preset: str = _setting(
        "auto", "Use the variant that needs no tuning, or the published method.", ("auto", "paper")
    )
    top: int = _setting(100, "Number of results for each item.", (1,))
    mode: str = _setting(
        "auto",
        "Compare all pairs in n × n matrices, or each item only with nearby candidates.",
        ("auto", "exact", "candidates"),
    )
    candidates: int | None = _setting(
        None,
        "Number of items that each diffusion runs over in candidates mode. Default: 2048.",
        (1,),
    )
    reverse: bool = _setting(
        False, "Also use two items' ranks in each other's lists as a distance."
    )
    neighbours: int | None = _setting(
        None,
        "A fixed size for every neighbourhood in the graph. Default: each item chooses its own, by "
        "SAN (self-adaptive neighbourhoods).",
        (1, 1000),
    )
    steps: int | None = _setting(None, "Number of diffusion steps.", (0, 10_000))
    alpha: float | None = _setting(
        None, "Width of the affinity, relative to the mean distance between neighbours."
    )
    initial_neighbours: int | None = _setting(
        None, "Number of nearest items among which SAN chooses a neighbourhood.", (1, 500)
    )
    rank_threshold: int = _setting(
        5,
        "SAN accepts a neighbourhood only if its core has a neighbour of this rank or better.",
        (1, 500),
    )
    seed: int = _setting(0, "Seed of every sample and random start.", (0, 2**32 - 1))

    def __post_init__(self) -> None:
        for name, setting in SETTING_FIELDS.items():
            value = getattr(self, name)
            allowed = setting.metadata["allowed"]
            left_to_preset = setting.default is None and value is None
            if setting.type is str:
                _check_choice(name, value, allowed)
            elif allowed and not left_to_preset:
                _set_frozen(self, name, validate_integer(name, value, *allowed))
        if self.alpha is not None:
            if not (is_finite_number(self.alpha) and self.alpha > 0):
                raise LcmdError(f"`alpha={self.alpha}`: give a number above 0")
            _set_frozen(self, "alpha", float(self.alpha))
        for name, weight in self.weights.items():
            if not (is_finite_number(weight) and weight >= 0):
                raise LcmdError(f"`weights={ {name: weight} }`: give a number of 0 or more")
        _set_frozen(self, "weights", {name: float(weight) for name, weight in self.weights.items()})


# The scalar fields of `Settings`, which are all but `weights`, by name.
SETTING_FIELDS = {setting.name: setting for setting in fields(Settings) if setting.metadata}


def stored_list_width(n_needed: int, n_other_items: int) -> int:
    """Return how many entries to store for a list that must always have `n_needed`."""
    return min(int(n_needed * _LIST_HEADROOM), n_other_items)


@dataclass(frozen=True)
class Plan:
    """How a build will run, and how much memory and disk it is predicted to need.

    `dry_run` returns a plan without building anything. `print(plan)` shows a summary.

    Attributes
    ----------
    mode : {"exact", "candidates"}
        Whether all pairs of items are compared, or each item only with nearby candidates.
    reason : str
        Why that mode was chosen.
    count : int
        The number of items.
    dense : bool
        Whether the build works on n × n distance matrices, as it does in exact mode and
        whenever an input is a matrix.
    block : int
        The number of consecutive items that one task processes.
    top : int
        The length of each item's list of results.
    n_neighbours : int
        How many neighbours each item needs. It is at least `top`.
    width : int
        How many entries a stored list has room for. Those beyond `n_neighbours` are spares, which
        keep the list long enough when items are removed.
    candidates : int
        The number of items that each diffusion runs over. In exact mode it is `count`.
    halo_bytes : int
        The memory that a task may use for its halo: the items outside its block that are
        neighbours of items inside it.
    memory : int
        The predicted peak memory of one worker, in bytes.
    disk : int
        The predicted peak size of the store, in bytes.

    Examples
    --------
    >>> import numpy as np
    >>> import lcmd_dask
    >>> vectors = np.random.default_rng(0).normal(size=(500, 16))
    >>> plan = lcmd_dask.dry_run(vectors, "store")
    >>> plan.mode, plan.count, plan.top
    ('exact', 500, 100)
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
        n_blocks = math.ceil(self.count / self.block)
        noun = "blocks" if n_blocks > 1 else "block"
        return (
            f"plan: {self.mode} mode, {self.reason}\n"
            f"plan: {self.count:,} items in {n_blocks:,} {noun} of {self.block:,}; "
            f"up to {format_size(self.memory)} a worker and {format_size(self.disk)} of disk"
        )


@dataclass(frozen=True)
class ClusterParams:
    """The options of a clustering.

    If `clusters` is None, the method suggests a number. Items of clusters smaller than `min_size`
    are reported as unclustered, but `min_size` does not change the clustering itself.
    """

    clusters: int | None = None
    method: str = "elsc"
    preset: str = "auto"
    consensus: str | None = None
    seed: int = 0
    min_size: int = 1

    def __post_init__(self) -> None:
        # The preset and the seed follow the same rules as those of an index.
        validated = Settings(preset=self.preset, seed=self.seed)
        _set_frozen(self, "seed", validated.seed)
        if self.clusters is not None:
            _set_frozen(self, "clusters", validate_integer("clusters", self.clusters, 1))
        _set_frozen(self, "min_size", validate_integer("min_size", self.min_size, 1))
        _check_choice("method", self.method, CLUSTERING_METHODS)
        if self.consensus is not None:
            _check_choice("consensus", self.consensus, CONSENSUS_FUNCTIONS)
            if self.preset != "paper" or self.method != "elsc":
                raise LcmdError("`consensus` is for `method='elsc'` with `preset='paper'`")

    @property
    def consensus_functions(self) -> tuple[str, ...]:
        """The consensus functions to try: the one that was asked for, or else all of them."""
        return (self.consensus,) if self.consensus else CONSENSUS_FUNCTIONS
