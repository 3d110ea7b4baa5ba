"""Shortest paths inside a polygon (Ling and Jacobs 2007). Polygons run anticlockwise."""

import numpy as np

from lcmd_dask.kernels.jit import kernel

# Above any path through a polygon of unit size, and far from overflow when added.
NO_EDGE_LENGTH = 1e9


@kernel
def visibility_matrix(polygon: np.ndarray) -> np.ndarray:
    """Whether the straight line between two vertices stays inside. Neighbours always see."""
    n = len(polygon)
    x, y = np.empty(n + 1), np.empty(n + 1)
    x[:n], y[:n] = polygon[:, 0], polygon[:, 1]
    x[n], y[n] = x[0], y[0]
    inward = np.empty((n, n), np.bool_)
    # sides[i, k]: which side of edge k vertex i is on.
    sides = np.empty((n, n), np.float32)
    for i in range(n):
        for k in range(n):
            sides[i, k] = (x[k + 1] - x[k]) * (y[i] - y[k]) - (y[k + 1] - y[k]) * (x[i] - x[k])
    # Rounding must not hide the points of a straight side from each other.
    tolerance = np.float32(1e-6 * np.abs(sides).max())
    for i in range(n):
        before = (i - 1) % n
        convex = sides[(i + 1) % n, before] >= 0
        for j in range(n):
            left, right = sides[j, before] >= -tolerance, sides[j, i] >= -tolerance
            inward[i, j] = (left and right) if convex else (left or right)

    visible = np.eye(n, dtype=np.bool_)
    across, limit = np.empty(n + 1, np.float32), -tolerance * tolerance
    for i in range(n):
        dx, dy = (x - x[i]).astype(np.float32), (y - y[i]).astype(np.float32)
        for j in range(i + 2, n):
            if not (inward[i, j] and inward[j, i]):
                continue
            to_x, to_y = dx[j], dy[j]
            for k in range(n + 1):
                side = to_x * dy[k] - to_y * dx[k]
                across[k] = side if abs(side) > tolerance else np.float32(0)
            from_i, from_j, after = sides[i], sides[j], across[1:]
            crossed = False
            for k in range(n):
                crossed |= (across[k] * after[k] < 0) & (from_i[k] * from_j[k] < limit)
            visible[i, j] = visible[j, i] = not crossed
        visible[i, (i + 1) % n] = visible[(i + 1) % n, i] = True
    return visible


@kernel
def all_pairs_shortest_paths(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The length of each shortest path and its second vertex. `NO_EDGE_LENGTH` marks a missing edge."""
    n = len(lengths)
    distance = lengths.astype(np.float32)
    first_step = np.empty((n, n), np.int32)
    first_step[:] = np.arange(n)
    for via in range(n):
        onward = distance[via].copy()
        for i in range(n):
            row, steps = distance[i], first_step[i]
            head, step = row[via], steps[via]
            if i == via or head >= NO_EDGE_LENGTH:
                continue
            for j in range(n):
                length, known, known_step = head + onward[j], row[j], steps[j]
                shorter = length < known
                row[j] = length if shorter else known
                steps[j] = step if shorter else known_step
    return distance, first_step
