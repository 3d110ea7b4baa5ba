"""The answer to a batch of queries."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING

import numpy as np

from lcmd_dask.api.arguments import validate_arguments
from lcmd_dask.errors import LcmdError
from lcmd_dask.filesystem import Location

if TYPE_CHECKING:
    import pyarrow


@dataclass(frozen=True, eq=False)
class Matches:
    """For each id in `queries`, a row of `items` (ids, best first) and a row of their `scores`.

    A score orders one list only. To tell whether a match is any good, use its entry in
    `distances`, which are the input's, or in `ratios`: the distance over the collection's usual
    one to a 10th neighbour. A list that is shorter than the others ends in None and NaN.
    """

    queries: np.ndarray
    items: np.ndarray
    scores: np.ndarray
    distances: np.ndarray | None = None
    ratios: np.ndarray | None = None

    @validate_arguments
    def table(self, *, details: bool = False) -> "pyarrow.Table":
        """The columns query, rank, item and score; with `details`, distance and ratio too."""
        import pyarrow as pa

        from lcmd_dask.io.writers import ranks_table

        queries, items = (pa.array(ids.ravel(), pa.string()) for ids in (self.queries, self.items))
        table = ranks_table(queries, items, self.scores)
        for name, values in {"distance": self.distances, "ratio": self.ratios}.items():
            if details and values is None:
                raise LcmdError(f"these matches have no {name}s")
            if details and values is not None:
                table = table.append_column(name, pa.array(values.ravel(), from_pandas=True))
        return table.filter(items.is_valid()) if items.null_count else table

    @validate_arguments
    def export(self, file: Location, *, details: bool = False) -> None:
        """Write the table to a .parquet or .csv file."""
        export_matches([self], file, details)


def export_matches(blocks: Iterable[Matches], file: Location, details: bool) -> None:
    from lcmd_dask.io.writers import DETAILED_RANKS_SCHEMA, RANKS_SCHEMA, write_table

    tables = (block.table(details=details) for block in blocks)
    write_table(file, DETAILED_RANKS_SCHEMA if details else RANKS_SCHEMA, tables)


def concatenate_matches(blocks: list[Matches]) -> Matches:
    if len(blocks) == 1:
        return blocks[0]
    return Matches(*(np.concatenate([getattr(b, f.name) for b in blocks]) for f in fields(Matches)))
