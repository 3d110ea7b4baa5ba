"""How a job will run and what it will need."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from lcmd_dask.limits import size_text

# Lists hold a fifth more than is shown, so that they stay full as items are removed.
_SPARE = 1.2


def list_width(shown: int, others: int) -> int:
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

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        return cls(**{"n_neighbours" if key == "checked" else key: record[key] for key in record})

    def record(self) -> dict[str, Any]:
        return {"checked" if key == "n_neighbours" else key: v for key, v in asdict(self).items()}

    def __str__(self) -> str:
        blocks = -(-self.count // self.block)
        return (
            f"plan: {self.mode} mode, {self.reason}\n"
            f"plan: {self.count:,} items in {blocks:,} block{'s' * (blocks > 1)} of "
            f"{self.block:,}; up to {size_text(self.memory)} a worker and "
            f"{size_text(self.disk)} of disk"
        )
