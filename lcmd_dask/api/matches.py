"""The answer to a batch of queries."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from lcmd_dask.folders import Location

if TYPE_CHECKING:
    import pyarrow


@dataclass(frozen=True, eq=False)
class Matches:
    """For each id in `queries`, a row of `items` (ids, best first) and a row of their `scores`."""

    queries: np.ndarray
    items: np.ndarray
    scores: np.ndarray

    def table(self) -> "pyarrow.Table":
        """The columns query, rank, item and score."""
        import pyarrow as pa

        from lcmd_dask.outputs.tables import ranks_table

        queries, items = (pa.array(ids.ravel(), pa.string()) for ids in (self.queries, self.items))
        return ranks_table(queries, items, self.scores)

    def export(self, file: Location) -> None:
        """Write the table to a .parquet or .csv file."""
        from lcmd_dask.outputs.tables import RANKS, write_table

        write_table(file, RANKS, [self.table()])
