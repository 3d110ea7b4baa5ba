"""All that an `Index` holds of one generation, so that moving to another is one assignment."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from lcmd_dask.store import Snapshot
from lcmd_dask.store.generations import list_generations

if TYPE_CHECKING:
    from lcmd_dask.api.searching import QueryEngine


class OpenGeneration:
    """Queries may keep `budget` bytes; None leaves that to the size of the store."""

    def __init__(self, snapshot: Snapshot, budget: int | None) -> None:
        self.snapshot, self.cache_bytes = snapshot, budget

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process is sent nothing that was read."""
        return OpenGeneration, (self.snapshot, self.cache_bytes)

    @cached_property
    def ids(self) -> np.ndarray:
        return self.snapshot.rows_to_ids(self.snapshot.input_order())

    @cached_property
    def engine(self) -> "QueryEngine":
        from lcmd_dask.api.searching import QueryEngine

        return QueryEngine(self.snapshot, self.cache_bytes)

    @cached_property
    def attribute_types(self) -> dict[str, str]:
        """The name of each attribute's Arrow type."""
        if not self.snapshot.attribute_tables:
            return {}
        from lcmd_dask.ingest.attributes import stored_attribute_types

        return {
            name: str(own and own.dtype)
            for name, own in stored_attribute_types(self.snapshot).items()
        }

    def open_newest(self) -> "OpenGeneration":
        """Itself, if there is nothing newer. A store that was made anew counts from 1 again."""
        snapshot = Snapshot.open(self.snapshot.folder)
        if (snapshot.number, snapshot.record) == (self.snapshot.number, self.snapshot.record):
            return self
        if self.snapshot.has_id_index:
            # Now, so that no lookup has to wait for it.
            snapshot.ids_to_rows([""])
        return OpenGeneration(snapshot, self.cache_bytes)

    def is_pruned(self) -> bool:
        folder, number = self.snapshot.folder, self.snapshot.number
        if number not in list_generations(folder):
            return True
        return Snapshot.read(folder, number).record != self.snapshot.record
