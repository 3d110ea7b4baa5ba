"""What differs between a store and the items that it is offered."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.ids import IdList
from lcmd_dask.ingest.features import Ingested
from lcmd_dask.ingest.vectors import values_digest
from lcmd_dask.store import Snapshot


@dataclass(frozen=True)
class InputChanges(ABC):
    """What one input has to say. `fresh` marks the offered items that it must supply anew."""

    fresh: np.ndarray

    @property
    @abstractmethod
    def identity(self) -> Any:
        """All that the new rows depend on, as JSON."""

    @abstractmethod
    def ingest(
        self, context: BuildContext, items: Ingested, wanted: np.ndarray
    ) -> tuple[Self, Ingested]:
        """Add the input's measures to the `wanted` items', and note what proved unusable."""

    @property
    def edited(self) -> int:
        """How many items change in nothing that is ranked."""
        return 0

    def outdates(self, base: Snapshot) -> bool:
        """Whether the store needs `written` even if no item changes."""
        return False

    def written(self, context: BuildContext, base: Snapshot) -> Snapshot:
        """The snapshot with what it keeps of the input besides its rows."""
        return base

    def is_worth_reading(self, base: Snapshot, items: int) -> bool:
        """Whether a rebuild of so many items should read it all again, and not the store."""
        return True

    def as_in(self, built: Snapshot) -> Self:
        """With what a build has found to be unusable."""
        return self

    def check_loss(self, base: Snapshot) -> None:  # noqa: B027
        """Refuse to lose most of what the store has of the input."""


@dataclass(frozen=True)
class Changes:
    """`ids`, `old_rows` (−1 for a new id) and `fresh` have an entry for each offered item.

    `whole` says that the offered items are the whole collection. `removed` has the rows whose
    ids go.
    """

    ids: IdList
    old_rows: np.ndarray
    fresh: np.ndarray
    removed: np.ndarray
    whole: bool
    next_id: int | None
    inputs: Sequence[InputChanges]

    def __bool__(self) -> bool:
        return bool(self.fresh.any() or len(self.removed))

    @property
    def dropped(self) -> np.ndarray:
        """The rows that go: a changed item is removed and added again."""
        return np.concatenate([self.removed, self.old_rows[self.fresh & (self.old_rows >= 0)]])

    @property
    def counts(self) -> dict[str, int]:
        added = int((self.fresh & (self.old_rows < 0)).sum())
        return {
            "added": added,
            "changed": int(self.fresh.sum()) - added,
            "removed": len(self.removed),
        }

    def items_after(self, snapshot: Snapshot) -> int:
        return snapshot.items + self.counts["added"] - len(self.removed)

    @property
    def identity(self) -> Any:
        listed = self.ids.digest, values_digest(self.removed)
        return [self.whole, *listed, *(each.identity for each in self.inputs)]

    def ingest(self, context: BuildContext, base: Snapshot) -> tuple["Changes", Ingested]:
        """The changes that prove usable, and their fresh items."""
        if not self.fresh.any():
            return self, Ingested(0, base)
        items, inputs = Ingested(len(self.ids), base), []
        for each in self.inputs:
            each, items = each.ingest(context, items, self.fresh)
            inputs.append(each)
        changes = self.keeping(items.usable(), inputs)
        return changes, items.only(np.flatnonzero(changes.fresh))

    def keeping(self, usable: np.ndarray, inputs: Sequence[InputChanges]) -> "Changes":
        """The changes once only some of the fresh items have proved usable."""
        lost = self.old_rows[self.fresh & ~usable]
        removed = np.concatenate([self.removed, lost[lost >= 0]])
        return replace(self, fresh=self.fresh & usable, removed=removed, inputs=inputs)
