"""All that differs between the presets, behind one interface."""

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
    def count_mixture_terms(self, settings: Settings, measures: int) -> int:
        """How many sets of lists it mixes, which the plan must make room for."""

    def accepts_neighbour_lists(self, settings: Settings) -> bool:
        """Whether neighbour lists are enough for it, without the distances among their items."""

    def build(self, context: BuildContext, items: IngestedItems, plan: Plan) -> Snapshot:
        """Steps 1 to 4: the ranks, of shape (n, plan.width), and all that they were made from."""

    def make_scorer(self, snapshot: Snapshot, budget: int) -> Scorer:
        """For queries and new items. It may keep about `budget` bytes."""

    @property
    def insert(
        self,
    ) -> Callable[[BuildContext, Snapshot, ListTable], tuple[Snapshot, ListTable]] | None:
        """Extends its own tables to the last rows, given their neighbours; None if it cannot.

        Also returns those rows' `Found.effective`.
        """


_PRESETS: dict[str, Preset] = {"auto": AutoPreset(), "paper": PaperPreset()}


def get_preset(settings: Settings) -> Preset:
    return _PRESETS[settings.preset]
