"""The interface that the two variants of LCMD share, and the choice between them.

A preset is a variant of the method: `paper` is LCMD as published, and `auto`, the default, needs no
tuning. Planning, builds, updates and queries call a preset through this interface, so they need not
know which one a store uses.
"""

from collections.abc import Callable
from typing import Protocol

from lcmd_dask.lcmd.auto import AutoPreset
from lcmd_dask.lcmd.paper import PaperPreset
from lcmd_dask.lcmd.scores import Scorer
from lcmd_dask.neighbours.items import IngestedItems
from lcmd_dask.runtime.blocks import BuildContext
from lcmd_dask.settings import Plan, Settings
from lcmd_dask.store import ListTable, Snapshot


class Preset(Protocol):
    """A variant of LCMD."""

    def count_mixture_terms(self, settings: Settings, measures: int) -> int:
        """Return how many affinity graphs a build with this number of measures mixes.

        Each graph needs its own neighbour lists. A preset that mixes distances instead returns 0.
        """

    def accepts_neighbour_lists(self, settings: Settings) -> bool:
        """Return whether imported neighbour lists, which lack most distances, suffice as input."""

    def build(self, context: BuildContext, items: IngestedItems, plan: Plan) -> Snapshot:
        """Run the whole method on the ingested items.

        The result holds the ranked lists, of shape (n, plan.width), and every table that queries
        and updates will need.
        """

    def make_scorer(self, snapshot: Snapshot, budget: int) -> Scorer:
        """Return a scorer for queries and new items, which caches about `budget` bytes."""

    @property
    def insert(
        self,
    ) -> Callable[[BuildContext, Snapshot, ListTable], tuple[Snapshot, ListTable]] | None:
        """The function that adds new items to the preset's tables, or None if it must rebuild them.

        The new items are the snapshot's last rows, and the function takes their neighbour lists.
        It returns the extended snapshot, and a table with the order and distances that
        `WalkScorer.sort_by_graph_distance` gives for those lists.
        """


_PRESETS: dict[str, Preset] = {"auto": AutoPreset(), "paper": PaperPreset()}


def get_preset(settings: Settings) -> Preset:
    """Return the preset that the settings name."""
    return _PRESETS[settings.preset]
