"""All that differs between the presets, behind one interface."""

from collections.abc import Callable
from typing import Protocol

from lcmd_dask.compute.blocks import BuildContext
from lcmd_dask.ingest.features import Items
from lcmd_dask.lcmd.auto import Auto
from lcmd_dask.lcmd.paper import Paper
from lcmd_dask.lcmd.scoring import Scorer
from lcmd_dask.plan import Plan
from lcmd_dask.settings import Settings
from lcmd_dask.store import Lists, Snapshot


class Preset(Protocol):
    def mixed_terms(self, settings: Settings, measures: int) -> int:
        """How many sets of lists it mixes, which the plan must make room for."""

    def takes_lists(self, settings: Settings) -> bool:
        """Whether neighbour lists are enough for it, without the distances among their items."""

    def build(self, context: BuildContext, items: Items, plan: Plan) -> Snapshot:
        """Steps 1 to 4: the ranks, of shape (n, plan.width), and all that they were made from."""

    def scorer(self, snapshot: Snapshot, budget: int) -> Scorer:
        """For queries and new items. It may keep about `budget` bytes."""

    @property
    def insert(self) -> Callable[[BuildContext, Snapshot, Lists], tuple[Snapshot, Lists]] | None:
        """Extends its own tables to the last rows, given their neighbours; None if it cannot.

        Also returns those rows' `Found.effective`.
        """


_PRESETS: dict[str, Preset] = {"auto": Auto(), "paper": Paper()}


def preset_of(settings: Settings) -> Preset:
    return _PRESETS[settings.preset]
