"""Tables that keep the chunks that they have read, for many small reads."""

from collections.abc import Callable

import numpy as np

from lcmd_dask.kernels.places import Held, places_in_bands
from lcmd_dask.spans import parts
from lcmd_dask.store.tables import Rows

_LOADED_AT_ONCE = 8 << 20


class Cached:
    """A table, read a band of rows at a time, with up to `budget` bytes of bands in memory.

    Rows are kept as `convert` leaves them. Not for two threads at once.
    """

    def __init__(
        self, table: Rows, budget: int, convert: Callable[[np.ndarray], np.ndarray] = np.asarray
    ) -> None:
        self._table, self._convert, self._height = table, convert, table.chunks[0]
        bands, row = -(-len(table) // self._height), convert(table.read(range(1)))
        room = min(max(budget // (self._height * row.nbytes), 1), bands)
        # Pages that are never written take no memory. Slots count from 1.
        self._slots = np.zeros(bands, np.int32)
        self._kept = np.empty((room * self._height, *row.shape[1:]), row.dtype)
        self._bands, self._used = np.empty(room, np.int64), 0

    @property
    def held(self) -> Held:
        """For kernels. The arrays stay the same objects, whatever is loaded later."""
        return self._slots, self._kept, self._height

    def locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """An array that holds the rows until the next call, and their places in it."""
        flat = np.ascontiguousarray(rows, np.int32).ravel()
        places, whole = places_in_bands(flat, self._slots, self._height)
        if not whole:
            bands = flat // self._height
            missing = np.unique(bands[places < 0])
            if self._used + len(missing) > len(self._bands):
                missing = np.unique(bands)
                if len(missing) > len(self._bands):
                    wanted, places = np.unique(rows, return_inverse=True)
                    return self._convert(self._table.take(wanted)), places.reshape(rows.shape)
                self._slots[self._bands[: self._used]], self._used = 0, 0
            for some in parts(
                missing, _LOADED_AT_ONCE // (self._height * self._table.row_bytes) + 1
            ):
                self._load(some)
            places, _ = places_in_bands(flat, self._slots, self._height)
        return self._kept, places.reshape(rows.shape)

    def take(self, rows: np.ndarray) -> np.ndarray:
        kept, places = self.locate(rows)
        return kept.take(places, axis=0)

    def _load(self, bands: np.ndarray) -> None:
        rows = (bands[:, None] * np.int64(self._height) + np.arange(self._height)).ravel()
        values, start = self._table.take(rows[rows < len(self._table)]), self._used * self._height
        self._kept[start : start + len(values)] = self._convert(values)
        slots = np.arange(self._used, self._used + len(bands))
        self._slots[bands], self._bands[slots], self._used = slots + 1, bands, slots[-1] + 1
