"""What is asked of a clustering, checked."""

from dataclasses import dataclass

from lcmd_dask.errors import LcmdError
from lcmd_dask.limits import validate_integer
from lcmd_dask.settings import Settings

CLUSTERING_METHODS = ("elsc", "graph", "affinity")
CONSENSUS_FUNCTIONS = ("cspa", "hgpa", "mcla")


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
            object.__setattr__(self, "clusters", validate_integer("--clusters", self.clusters, 1))
        object.__setattr__(self, "min_size", validate_integer("--min-size", self.min_size, 1))
        if self.method not in CLUSTERING_METHODS:
            raise LcmdError(
                f"--method {self.method}: choose one of {', '.join(CLUSTERING_METHODS)}"
            )
        if self.consensus is None:
            return
        if self.consensus not in (known := CONSENSUS_FUNCTIONS):
            raise LcmdError(f"--consensus {self.consensus}: choose one of {', '.join(known)}")
        if (self.preset, self.method) != ("paper", "elsc"):
            raise LcmdError("--consensus is for --method elsc with --preset paper")

    @property
    def consensus_functions(self) -> tuple[str, ...]:
        return (self.consensus,) if self.consensus else CONSENSUS_FUNCTIONS
