"""Tables that keep the chunks that they have read, for many small reads."""

from collections.abc import Callable

import numpy as np

from lcmd_dask.store.arrays import Table
from lcmd_dask.threads import at_once


class Cached:
    """A table, read a band of rows at a time, with up to `budget` bytes of bands in memory.

    Rows are kept as `convert` leaves them. Not for two threads at once.
    """

    def __init__(
        self, table: Table, budget: int, convert: Callable[[np.ndarray], np.ndarray] = np.asarray
    ) -> None:
        self._table, self._convert = table, convert
        self._height = max(part.chunks[0] for part in table.parts)
        self._slots = np.full(-(-len(table) // self._height), -1)
        row = convert(table.read(range(1)))
        room = min(max(budget // (self._height * row.nbytes), 1), len(self._slots))
        # Pages that are never filled take no memory.
        self._kept = np.empty((room * self._height, *row.shape[1:]), row.dtype)
        self._room, self._used = room, 0

    def locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """An array that holds the rows until the next call, and their places in it."""
        bands, within = np.divmod(rows, self._height)
        slots = self._slots[bands]
        if slots.min(initial=0) < 0:
            missing = np.unique(bands[slots < 0])
            if self._used + len(missing) > self._room:
                missing = np.unique(bands)
                if len(missing) > self._room:
                    wanted, places = np.unique(rows, return_inverse=True)
                    return self._convert(self._table.take(wanted)), places
                self._slots[:], self._used = -1, 0
            self._load(missing)
            slots = self._slots[bands]
        return self._kept, slots * self._height + within

    def take(self, rows: np.ndarray) -> np.ndarray:
        kept, places = self.locate(rows)
        return kept.take(places, axis=0)

    def _load(self, bands: np.ndarray) -> None:
        def load(band: int, slot: int) -> None:
            height = self._height
            values = self._convert(self._table.band(range(band * height, (band + 1) * height)))
            self._kept[slot * height : slot * height + len(values)] = values

        slots = range(self._used, self._used + len(bands))
        at_once(load, zip(bands.tolist(), slots, strict=True), self._table.parts[0].folder.remote)
        self._slots[bands], self._used = slots, slots.stop
