"""From runs of rows, each of which a query is to scan, to pairs of a query and a row."""

import numpy as np

from lcmd_dask.kernels.jit import kernel


@kernel
def expand_scan_ranges(
    runs: np.ndarray,
    members: np.ndarray,
    marks: np.ndarray,
    most_pairs: int,
    most_rows: int,
    seen: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, int]:
    """The queries and rows of the first runs, within about both limits; and how many runs that is.

    A run is a query, a start and a stop, and equal starts are consecutive. It is of places in
    `members`, and only rows with `marks` count; either may be empty. `seen` counts each query's.
    """
    longest, total = 0, 0
    for _, start, stop in runs[:most_pairs]:
        longest, total = max(longest, stop - start), total + stop - start
    queries = np.empty(min(total, most_pairs + longest) + 1, np.int64)
    rows, count, distinct, used = np.empty(len(queries), np.int32), 0, 0, 0
    while used < min(len(runs), most_pairs) and count < most_pairs and distinct < most_rows:
        query, start, stop = runs[used]
        before = count
        if len(members) or len(marks):
            for place in range(np.uint64(start), np.uint64(stop)):
                rows[np.uint64(count)] = row = members[place] if len(members) else np.int32(place)
                count += marks[np.uint32(row)] if len(marks) else True
        else:
            own, count = rows[count:], count + stop - start
            for place in range(stop - start):
                own[place] = start + place
        queries[before:count] = query
        seen[query] += count - before
        distinct += (count - before) * (used == 0 or start != runs[used - 1, 1])
        used += 1
    return queries[:count], rows[:count], used


@kernel
def cell_scan_ranges(queries: np.ndarray, cells: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """A run for each of cells[i], for queries[i]. bounds[cell] is its start and stop."""
    runs = np.empty((cells.size, 3), np.int64)
    for i in range(len(cells)):
        for j, cell in enumerate(cells[i]):
            runs[i * cells.shape[1] + j] = queries[i], bounds[cell, 0], bounds[cell, 1]
    return runs
