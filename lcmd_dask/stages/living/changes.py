"""What an update is to do, and whether a rebuild would do it better."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from lcmd_dask.compute.resources import Capacity
from lcmd_dask.compute.runner import Runner
from lcmd_dask.errors import LcmdError
from lcmd_dask.inputs.collection import Collection
from lcmd_dask.limits import check_memory
from lcmd_dask.plan import Plan, make_plan
from lcmd_dask.stages.living.arriving import find_fresh
from lcmd_dask.stages.living.image_changes import ImageChanges, compare_images
from lcmd_dask.store.contents import Contents
from lcmd_dask.store.images import PATHS, SKIPPED

log = logging.getLogger(__name__)

# Old walks know nothing of the changes. Past this share, an update also costs about as much
# as a rebuild.
_MOST_DRIFT = 0.3
# In the client: its id as text, its row and its hash.
_BYTES_AN_ITEM = 160


@dataclass(frozen=True)
class Changes:
    """`ids`, `old_rows` (−1 for a new id) and `fresh` have an entry for each offered item.

    `whole` says that the offered items are the whole collection. `removed` has the rows whose
    ids go.
    """

    ids: np.ndarray
    old_rows: np.ndarray
    fresh: np.ndarray
    removed: np.ndarray
    whole: bool
    next_id: int | None
    digests: list[str]
    images: ImageChanges | None = None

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

    def items_after(self, contents: Contents) -> int:
        return contents.record["items"] + self.counts["added"] - len(self.removed)

    def keeping(self, usable: np.ndarray) -> "Changes":
        """The changes once only some of the fresh items have proved usable."""
        fresh = np.zeros_like(self.fresh)
        fresh[usable] = True
        lost = self.old_rows[self.fresh & ~fresh]
        return replace(self, fresh=fresh, removed=np.concatenate([self.removed, lost[lost >= 0]]))


def check_offer(contents: Contents, collection: Collection, capacity: Capacity) -> None:
    """Refuse more items than a build could take, before they are compared with the store's."""
    check_memory(collection.origin, collection.count, _BYTES_AN_ITEM, "use `lcmd index`")
    if collection.count > contents.record["items"]:
        make_plan(collection.count, contents.measures, contents.settings, capacity)


def _offered_ids(
    contents: Contents, collection: Collection, whole: bool
) -> tuple[np.ndarray, int | None]:
    """The ids, and the next number for an item that comes without one."""
    next_id = contents.record["next_id"]
    if collection.ids is not None:
        return collection.ids, None
    if next_id is None:
        raise LcmdError(
            f"{collection.origin}: has no ids, but the store's items have: "
            "give it an id column, or name its rows with --ids"
        )
    numbers = np.arange(collection.count) + (0 if whole else next_id)
    return numbers.astype(str).astype(object), len(numbers) + (0 if whole else next_id)


def find_changes(
    runner: Runner,
    contents: Contents,
    collection: Collection | None,
    whole: bool,
    remove: np.ndarray,
) -> Changes:
    removed = contents.rows_of(remove)
    skipped = set(contents[SKIPPED[0]].read()) if PATHS in contents else set()
    if absent := [item for item in remove[removed < 0] if item not in skipped]:
        # Not an error, so that running the same command twice is harmless.
        log.warning(f"--remove: {len(absent):,} ids are not in the store, such as {absent[0]!r}")
    removed = np.unique(removed[removed >= 0])
    ids, next_id = remove[:0], contents.record["next_id"]
    if collection:
        ids, next_id = _offered_ids(contents, collection, whole)
    old_rows = contents.rows_of(ids)
    if (both := np.isin(old_rows, removed)).any():
        raise LcmdError(f"the id {ids[both][0]!r} is both added and removed")
    if whole:
        removed = np.setdiff1d(np.flatnonzero(contents.live()), old_rows)
    fresh, digests, images = np.zeros(0, bool), list[str](), None
    if collection:
        fresh, digests = find_fresh(runner, contents, collection, old_rows)
    if PATHS in contents:
        images = compare_images(contents, collection, old_rows, whole, remove)
        fresh |= images.unread | images.lost
    return Changes(ids, old_rows, fresh, removed, whole, next_id, digests, images)


def check_removal(contents: Contents, changes: Changes, force: bool) -> None:
    url, items = contents.folder.url, contents.record["items"]
    if 2 * len(changes.removed) > items and not force:
        raise LcmdError(
            f"{url}: the update would remove {len(changes.removed):,} of its {items:,} items: "
            "if that is meant, use --force"
        )
    if changes.images and not force:
        changes.images.check_loss(contents)
    if (left := changes.items_after(contents)) < 2:
        raise LcmdError(f"{url}: a ranking needs at least 2 items, and {left} would be left")


def drift(contents: Contents, changes: Changes) -> int:
    """How many items will have been added, changed or removed since the last build."""
    return contents.record["drift"] + sum(changes.counts.values())


def reason_to_rebuild(contents: Contents, changes: Changes, plan: Plan) -> str:
    """Empty where an update will do. `plan` is that of a rebuild."""
    built, settings = contents.record["plan"], contents.settings
    if not contents.searchable:
        return "a matrix or neighbour lists can only be indexed whole" if changes.whole else ""
    if settings.preset == "paper":
        return "the paper preset keeps no walks to extend"
    if settings.mode == "exact":
        return "--mode exact was asked for"
    if plan.width != built["width"] or plan.width >= min(plan.count, built["count"]) - 1:
        return "each list holds the whole collection"
    if (share := drift(contents, changes) / built["count"]) > _MOST_DRIFT:
        return f"{share:.0%} of the items have changed since the last build"
    return ""
