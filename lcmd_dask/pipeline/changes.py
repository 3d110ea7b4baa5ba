"""What differs between a store and the items that it is offered."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from lcmd_dask.ids import IdList
from lcmd_dask.neighbours.items import PendingItems
from lcmd_dask.runtime.blocks import BuildContext
from lcmd_dask.store import Snapshot


def block_digest(values: np.ndarray) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(values).data).digest()


def combine_block_digests(blocks: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(blocks)).hexdigest()


def values_digest(values: np.ndarray | None) -> str:
    if values is None or not values.dtype.hasobject:
        return "" if values is None else block_digest(values).hex()
    return hashlib.sha256(repr(values.tolist()).encode()).hexdigest()


@dataclass(frozen=True)
class InputChanges(ABC):
    """What one input has to say. `fresh` marks the offered items that it must supply anew."""

    fresh_mask: np.ndarray

    @property
    @abstractmethod
    def identity(self) -> Any:
        """All that the new rows depend on, as JSON."""

    @abstractmethod
    def ingest(
        self, context: BuildContext, items: PendingItems, wanted: np.ndarray
    ) -> tuple[Self, PendingItems]:
        """Add the input's measures to the `wanted` items', and note what proved unusable."""

    @property
    def edited_count(self) -> int:
        """How many items change in nothing that is ranked."""
        return 0

    def has_metadata_changes(self, base: Snapshot) -> bool:
        """Whether the store needs `written` even if no item changes."""
        return False

    def write_metadata(self, context: BuildContext, base: Snapshot) -> Snapshot:
        """The snapshot with what it keeps of the input besides its rows."""
        return base

    def should_reread(self, base: Snapshot, items: int) -> bool:
        """Whether a rebuild of so many items should read it all again, and not the store."""
        return True

    def with_build_skips(self, built: Snapshot) -> Self:
        """With what a build has found to be unusable."""
        return self

    def check_mass_removal(self, base: Snapshot) -> None:  # noqa: B027
        """Refuse to lose most of what the store has of the input."""


@dataclass(frozen=True)
class ChangeSet:
    """`ids`, `old_rows` (−1 for a new id) and `fresh` have an entry for each offered item.

    `whole` says that the offered items are the whole collection. `removed` has the rows whose
    ids go.
    """

    ids: IdList
    old_rows: np.ndarray
    fresh_mask: np.ndarray
    removed_rows: np.ndarray
    is_whole_collection: bool
    next_id: int | None
    inputs: Sequence[InputChanges]

    def __bool__(self) -> bool:
        return bool(self.fresh_mask.any() or len(self.removed_rows))

    @property
    def dropped_rows(self) -> np.ndarray:
        """The rows that go: a changed item is removed and added again."""
        return np.concatenate(
            [self.removed_rows, self.old_rows[self.fresh_mask & (self.old_rows >= 0)]]
        )

    @property
    def counts(self) -> dict[str, int]:
        added = int((self.fresh_mask & (self.old_rows < 0)).sum())
        return {
            "added": added,
            "changed": int(self.fresh_mask.sum()) - added,
            "removed": len(self.removed_rows),
        }

    def item_count_after(self, snapshot: Snapshot) -> int:
        return snapshot.n_items + self.counts["added"] - len(self.removed_rows)

    @property
    def identity(self) -> Any:
        listed = self.ids.digest, values_digest(self.removed_rows)
        return [self.is_whole_collection, *listed, *(each.identity for each in self.inputs)]

    def ingest(self, context: BuildContext, base: Snapshot) -> tuple["ChangeSet", PendingItems]:
        """The changes that prove usable, and their fresh items."""
        if not self.fresh_mask.any():
            return self, PendingItems(0, base)
        items, inputs = PendingItems(len(self.ids), base), []
        for each in self.inputs:
            each, items = each.ingest(context, items, self.fresh_mask)
            inputs.append(each)
        changes = self.restrict_to_usable(items.usable_mask(), inputs)
        return changes, items.select(np.flatnonzero(changes.fresh_mask))

    def restrict_to_usable(self, usable: np.ndarray, inputs: Sequence[InputChanges]) -> "ChangeSet":
        """The changes once only some of the fresh items have proved usable."""
        lost = self.old_rows[self.fresh_mask & ~usable]
        removed = np.concatenate([self.removed_rows, lost[lost >= 0]])
        return replace(
            self, fresh_mask=self.fresh_mask & usable, removed_rows=removed, inputs=inputs
        )
