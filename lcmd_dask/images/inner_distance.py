"""Shortest paths inside a polygon (Ling and Jacobs 2007). Polygons run anticlockwise.

Nearly convex parts of a polygon, and lengths through them once each is normalised affinely.

After Gopalan, Turaga and Chellappa 2010. A part is a sorted array of the polygon's vertices.
"""

import numpy as np

from lcmd_dask.kernels.jit import kernel

# Above any path through a polygon of unit size, and far from overflow when added.
NO_EDGE_LENGTH = 1e9

# A cut leaves at least this many sides of the part on either hand.
_SHORTEST_ARC = 3
# The mean of straight over inner distance in a part. Much less leaves most shapes in one piece.
_CONVEXITY = 0.99
# In a polygon of unit size, so that a sliver is not blown up into its noise.
_THINNEST = 0.05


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


@kernel
def _normalised_cut(part: np.ndarray, affinity: np.ndarray, visible: np.ndarray) -> tuple[int, int]:
    """The ends of the inner chord with the least normalised cut, or (0, 0) where there is none."""
    m = len(part)
    sums = np.zeros((m + 1, m + 1))
    for i in range(m):
        running = 0.0
        for j in range(m):
            running += affinity[part[i], part[j]]
            sums[i + 1, j + 1] = sums[i, j + 1] + running
    least, ends = np.inf, (0, 0)
    for i in range(m):
        for j in range(i + _SHORTEST_ARC, min(m, m + i - _SHORTEST_ARC + 1)):
            if not visible[part[i], part[j]]:
                continue
            # The chord's ends belong to both sides: count them once with each.
            score = 0.0
            for low, high in ((i, j + 1), (i + 1, j)):
                volume = sums[high, m] - sums[low, m]
                cut = volume - (sums[high, high] - 2 * sums[low, high] + sums[low, low])
                score += cut / volume + cut / max(sums[m, m] - volume, 1e-9)
            if score < least:
                least, ends = score, (i, j)
    return ends


def split_convex_parts(polygon: np.ndarray, visible: np.ndarray) -> np.ndarray:
    """Cut along chords until each part is nearly convex. Gives a parts × vertices mask."""
    straight = np.hypot(*(polygon - polygon[:, None]).T)
    inner = all_pairs_shortest_paths(np.where(visible, straight, NO_EDGE_LENGTH))[0]
    ratio = (straight + 1e-9) / (inner + 1e-9)
    affinity = np.exp(-(((1 - ratio) / 0.03) ** 2))
    parts, pending = [], [np.arange(len(polygon))]
    while pending:
        part = pending.pop()
        i = j = 0
        if ratio[part[:, None], part].mean() < _CONVEXITY:
            i, j = _normalised_cut(part, affinity, visible)
        if i == j:
            parts.append(np.bincount(part, minlength=len(polygon)) > 0)
        else:
            pending += [part[i : j + 1], np.concatenate([part[: i + 1], part[j:]])]
    return np.stack(parts)


@kernel
def affine_normalising_map(points: np.ndarray, thinnest: float) -> np.ndarray:
    """The symmetric map of determinant 1 that makes the least enclosing parallelogram a square.

    Its sides are sought among 90 directions, and are at least `thinnest` apart.
    """
    angles = np.arange(90) * np.pi / 90
    x, y = np.cos(angles), np.sin(angles)
    widths = np.empty(len(angles))
    for k in range(len(angles)):
        heights = points[:, 0] * x[k] + points[:, 1] * y[k]
        widths[k] = heights.max() - heights.min() + thinnest
    least, a, b = np.inf, 0, 1
    for k in range(len(angles)):
        for other in range(k + 1, len(angles)):
            area = widths[k] * widths[other] / y[other - k]
            if area < least:
                least, a, b = area, k, other
    to_square = np.array([[x[a], y[a]], [x[b], y[b]]]) * np.sqrt(least)
    first, second = to_square[0] / widths[a], to_square[1] / widths[b]
    # For G = MᵀM of determinant 1, √G = (G + I) / √(trace G + 2).
    shifted = np.outer(first, first) + np.outer(second, second) + np.eye(2)
    return shifted / np.sqrt(shifted[0, 0] + shifted[1, 1])


@kernel
def _crossing(polygon: np.ndarray, i: int, j: int, a: int, b: int) -> float:
    """How far from vertex i to vertex j the line through vertices a and b lies, from 0 to 1."""
    x, y = polygon[b, 0] - polygon[a, 0], polygon[b, 1] - polygon[a, 1]
    from_i = abs(x * (polygon[i, 1] - polygon[a, 1]) - y * (polygon[i, 0] - polygon[a, 0]))
    from_j = abs(x * (polygon[j, 1] - polygon[a, 1]) - y * (polygon[j, 0] - polygon[a, 0]))
    return (from_i + 1e-9) / (from_i + from_j + 2e-9)


@kernel
def mapped_chord_lengths(
    polygon: np.ndarray, visible: np.ndarray, members: np.ndarray, maps: np.ndarray
) -> np.ndarray:
    """The length of each inner chord when every stretch of it takes the map of its own part.

    `members` is a parts × vertices mask. Vertices that do not see each other are `NO_EDGE_LENGTH` apart.
    """
    n = len(polygon)
    lengths, covered = np.zeros((n, n)), np.zeros((n, n))
    for part in range(len(members)):
        member, matrix = members[part], maps[part]
        corners = np.flatnonzero(member)
        # Any other vertex lies beyond the cut from corners[after - 1] to corners[after].
        after = np.searchsorted(corners, np.arange(n)) % len(corners)
        for i in range(n):
            for j in range(i + 1, n):
                if not visible[i, j] or (not member[i] and not member[j] and after[i] == after[j]):
                    continue
                enter, leave = 0.0, 1.0
                if not member[i]:
                    enter = _crossing(polygon, i, j, corners[after[i] - 1], corners[after[i]])
                if not member[j]:
                    leave = _crossing(polygon, i, j, corners[after[j] - 1], corners[after[j]])
                x, y = polygon[j, 0] - polygon[i, 0], polygon[j, 1] - polygon[i, 1]
                u, v = matrix[0, 0] * x + matrix[0, 1] * y, matrix[1, 0] * x + matrix[1, 1] * y
                share = max(leave - enter, 1e-9)
                lengths[i, j] += share * np.sqrt(u * u + v * v)
                covered[i, j] += share
    for i in range(n):
        for j in range(i + 1, n):
            # A cut lies in two parts, and takes the mean of their lengths.
            lengths[i, j] = lengths[j, i] = (
                lengths[i, j] / covered[i, j] if visible[i, j] else NO_EDGE_LENGTH
            )
    return lengths


def normalised_chord_lengths(polygon: np.ndarray) -> np.ndarray:
    """The length of each inner chord once every part is a square of its own area."""
    visible = visibility_matrix(polygon)
    members = split_convex_parts(polygon, visible)
    maps = np.stack([affine_normalising_map(polygon[member], _THINNEST) for member in members])
    return mapped_chord_lengths(polygon, visible, members, maps)
