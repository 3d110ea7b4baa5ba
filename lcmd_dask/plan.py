"""How a job will run and what it will need."""

from dataclasses import dataclass

from lcmd_dask.limits import format_size

# Lists hold a fifth more than is shown, so that they stay full as items are removed.
_SPARE = 1.2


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
