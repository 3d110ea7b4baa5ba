"""All that an `Index` holds of one generation, so that moving to another is one assignment."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from lcmd_dask.store import Snapshot
from lcmd_dask.store.generations import generation_numbers

if TYPE_CHECKING:
    from lcmd_dask.api.searching import Answers


class Opened:
    """Queries may keep `budget` bytes; None leaves that to the size of the store."""

    def __init__(self, snapshot: Snapshot, budget: int | None) -> None:
        self.snapshot, self.budget = snapshot, budget

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process is sent nothing that was read."""
        return Opened, (self.snapshot, self.budget)

    @cached_property
    def ids(self) -> np.ndarray:
        return self.snapshot.ids_of(self.snapshot.input_order())

    @cached_property
    def answers(self) -> "Answers":
        from lcmd_dask.api.searching import Answers

        return Answers(self.snapshot, self.budget)

    @cached_property
    def attribute_types(self) -> dict[str, str]:
        """The name of each attribute's Arrow type."""
        if not self.snapshot.attributes:
            return {}
        from lcmd_dask.ingest.attributes import stored_types

        return {name: str(own and own.dtype) for name, own in stored_types(self.snapshot).items()}

    def newest(self) -> "Opened":
        """Itself, if there is nothing newer. A store that was made anew counts from 1 again."""
        snapshot = Snapshot.open(self.snapshot.folder)
        if (snapshot.number, snapshot.record) == (self.snapshot.number, self.snapshot.record):
            return self
        if self.snapshot.has_read_ids:
            # Now, so that no lookup has to wait for it.
            snapshot.rows_of([""])
        return Opened(snapshot, self.budget)

    def is_gone(self) -> bool:
        folder, number = self.snapshot.folder, self.snapshot.number
        if number not in generation_numbers(folder):
            return True
        return Snapshot.read(folder, number).record != self.snapshot.record
