"""Distances along paths inside a polygon, for the `idsc` and `air` shape measures.

The *inner distance* between two vertices is the length of the shortest path between them that stays
inside the polygon (Ling and Jacobs 2007). Such a path is made of *inner chords*: straight segments
between vertices that can see each other. A polygon is an (n, 2) array of anticlockwise vertices,
scaled to about unit size.

`air` (Gopalan, Turaga and Chellappa 2010) first cuts the polygon into nearly convex parts, and
measures each chord as if the parts were affinely normalised. Unlike the paper, we map each part to
a square of its own area, and map only lengths, not angles: unit squares and mapped angles each
scored lower on MPEG-7. The joint between two parts can be assigned to either, so the lengths are
only approximately invariant to articulation.
"""

import numpy as np

from lcmd_dask.kernels.jit import kernel

# Marks a missing edge. It exceeds the length of any path, and its sums cannot overflow.
NO_EDGE_LENGTH = 1e9

# A cut leaves at least this many of a part's edges on each side.
_MIN_EDGES_PER_SIDE = 3
# A part counts as convex if its mean ratio of straight to inner distance reaches this. A much lower
# value would leave most shapes in one piece.
_MIN_CONVEXITY = 0.99
# The affinity of two vertices is exp(−((1 − ratio) / width)²), for that ratio and this width.
_AFFINITY_WIDTH = 0.03
# Added to the widths of a part, so that normalising a sliver does not magnify its noise.
_MIN_PART_WIDTH = 0.05
# The sides of a part's enclosing parallelogram are sought among this many directions.
_N_DIRECTIONS = 90


# --- Inner distances


@kernel
def visibility_matrix(polygon: np.ndarray) -> np.ndarray:
    """Return an (n, n) mask of the pairs of vertices whose chord stays inside the polygon.

    A chord does so if it points into the polygon at both ends and crosses no edge. Adjacent
    vertices always see each other. Edge k runs from vertex k to vertex k + 1.
    """
    n = len(polygon)
    x, y = np.empty(n + 1), np.empty(n + 1)
    x[:n], y[:n] = polygon[:, 0], polygon[:, 1]
    x[n], y[n] = x[0], y[0]
    # edge_sides[i, k] is a cross product, positive if vertex i is on the inner side of edge k.
    edge_sides = np.empty((n, n), np.float32)
    for i in range(n):
        for k in range(n):
            edge_sides[i, k] = (x[k + 1] - x[k]) * (y[i] - y[k]) - (y[k + 1] - y[k]) * (x[i] - x[k])
    # Rounding must not hide collinear vertices from each other.
    tolerance = np.float32(1e-6 * np.abs(edge_sides).max())

    # inward[i, j]: whether the direction from i to j lies within the interior angle at i.
    inward = np.empty((n, n), np.bool_)
    for i in range(n):
        previous = (i - 1) % n
        is_convex = edge_sides[(i + 1) % n, previous] >= 0
        for j in range(n):
            inside_previous = edge_sides[j, previous] >= -tolerance
            inside_next = edge_sides[j, i] >= -tolerance
            if is_convex:
                inward[i, j] = inside_previous and inside_next
            else:
                inward[i, j] = inside_previous or inside_next

    visible = np.eye(n, dtype=np.bool_)
    # chord_sides[k]: which side of the current chord vertex k is on, or 0 if it is on its line.
    chord_sides = np.empty(n + 1, np.float32)
    opposite_limit = -tolerance * tolerance
    for i in range(n):
        dx, dy = (x - x[i]).astype(np.float32), (y - y[i]).astype(np.float32)
        for j in range(i + 2, n):
            if not (inward[i, j] and inward[j, i]):
                continue
            chord_x, chord_y = dx[j], dy[j]
            for k in range(n + 1):
                side = chord_x * dy[k] - chord_y * dx[k]
                chord_sides[k] = side if abs(side) > tolerance else np.float32(0)
            sides_of_i, sides_of_j = edge_sides[i], edge_sides[j]
            next_chord_sides = chord_sides[1:]
            # Two segments cross if each has its ends on opposite sides of the other.
            crossed = False
            for k in range(n):
                edge_straddles = chord_sides[k] * next_chord_sides[k] < 0
                chord_straddles = sides_of_i[k] * sides_of_j[k] < opposite_limit
                crossed |= edge_straddles & chord_straddles
            visible[i, j] = visible[j, i] = not crossed
        visible[i, (i + 1) % n] = visible[(i + 1) % n, i] = True
    return visible


@kernel
def all_pairs_shortest_paths(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Run Floyd–Warshall on (n, n) edge lengths, in which `NO_EDGE_LENGTH` marks a missing edge.

    Return two (n, n) arrays: the float32 length of the shortest path from i to j, and the vertex
    that follows i on that path.
    """
    n = len(lengths)
    distances = lengths.astype(np.float32)
    first_steps = np.empty((n, n), np.int32)
    first_steps[:] = np.arange(n)
    for via in range(n):
        from_via = distances[via].copy()
        for i in range(n):
            row, steps = distances[i], first_steps[i]
            to_via, step_to_via = row[via], steps[via]
            if i == via or to_via >= NO_EDGE_LENGTH:
                continue
            # Unconditional loads and stores let this loop vectorise.
            for j in range(n):
                new_length = to_via + from_via[j]
                old_length, old_step = row[j], steps[j]
                is_shorter = new_length < old_length
                row[j] = new_length if is_shorter else old_length
                steps[j] = step_to_via if is_shorter else old_step
    return distances, first_steps


# --- Affinely normalised convex parts


def normalised_chord_lengths(polygon: np.ndarray) -> np.ndarray:
    """Return the (n, n) lengths of the inner chords once each convex part is mapped to a square."""
    visible = visibility_matrix(polygon)
    part_masks = split_convex_parts(polygon, visible)
    maps = np.stack([affine_normalising_map(polygon[mask], _MIN_PART_WIDTH) for mask in part_masks])
    return mapped_chord_lengths(polygon, visible, part_masks, maps)


def split_convex_parts(polygon: np.ndarray, visible: np.ndarray) -> np.ndarray:
    """Cut a polygon recursively along inner chords, until every part is nearly convex.

    Return a mask of shape (parts, n) of each part's vertices. A cut's ends belong to both parts.
    """
    straight = np.hypot(*(polygon - polygon[:, None]).T)
    inner, _ = all_pairs_shortest_paths(np.where(visible, straight, NO_EDGE_LENGTH))
    convexity = (straight + 1e-9) / (inner + 1e-9)
    affinity = np.exp(-(((1 - convexity) / _AFFINITY_WIDTH) ** 2))
    part_masks = []
    pending = [np.arange(len(polygon))]
    while pending:
        part = pending.pop()
        start = end = 0
        if convexity[part[:, None], part].mean() < _MIN_CONVEXITY:
            start, end = _best_normalised_cut(part, affinity, visible)
        if start == end:
            part_masks.append(np.bincount(part, minlength=len(polygon)) > 0)
        else:
            pending.append(part[start : end + 1])
            pending.append(np.concatenate([part[: start + 1], part[end:]]))
    return np.stack(part_masks)


@kernel
def _best_normalised_cut(
    part: np.ndarray, affinity: np.ndarray, visible: np.ndarray
) -> tuple[int, int]:
    """Find the inner chord that splits a part with the smallest normalised cut.

    `part` has the m sorted vertex numbers of the part, and `affinity` and `visible` have shape
    (n, n). For sides A and B, the normalised cut is cut(A, B) / vol(A) + cut(A, B) / vol(B). Return
    the chord's ends as positions in `part`, or (0, 0) if no chord is allowed.
    """
    m = len(part)
    # A summed-area table of the affinities. A side is a run of vertices, so its sums take O(1).
    sums = np.zeros((m + 1, m + 1))
    for i in range(m):
        row_sum = 0.0
        for j in range(m):
            row_sum += affinity[part[i], part[j]]
            sums[i + 1, j + 1] = sums[i, j + 1] + row_sum
    best_score = np.inf
    best_ends = (0, 0)
    for i in range(m):
        for j in range(i + _MIN_EDGES_PER_SIDE, min(m, m + i - _MIN_EDGES_PER_SIDE + 1)):
            if not visible[part[i], part[j]]:
                continue
            # The chord's ends belong to both sides, so add the scores with them on either side.
            score = 0.0
            for low, high in ((i, j + 1), (i + 1, j)):
                volume = sums[high, m] - sums[low, m]
                cut = volume - (sums[high, high] - 2 * sums[low, high] + sums[low, low])
                score += cut / volume + cut / max(sums[m, m] - volume, 1e-9)
            if score < best_score:
                best_score = score
                best_ends = (i, j)
    return best_ends


@kernel
def affine_normalising_map(points: np.ndarray, min_width: float) -> np.ndarray:
    """Return the 2 × 2 map that turns the smallest parallelogram around some points into a square.

    `points` has shape (m, 2). `min_width` is added to their width in every direction. The map is
    symmetric and has determinant 1, so it neither rotates the points nor changes their area.
    """
    angles = np.arange(_N_DIRECTIONS) * np.pi / _N_DIRECTIONS
    cos, sin = np.cos(angles), np.sin(angles)
    widths = np.empty(len(angles))
    for k in range(len(angles)):
        projections = points[:, 0] * cos[k] + points[:, 1] * sin[k]
        widths[k] = projections.max() - projections.min() + min_width
    # Find the directions a and b whose pairs of supporting lines enclose the least area.
    min_area = np.inf
    a, b = 0, 1
    for k in range(len(angles)):
        for other in range(k + 1, len(angles)):
            area = widths[k] * widths[other] / sin[other - k]
            if area < min_area:
                min_area = area
                a, b = k, other
    # The rows of a map M that takes that parallelogram to a square of the same area.
    normals = np.array([[cos[a], sin[a]], [cos[b], sin[b]]]) * np.sqrt(min_area)
    first_row, second_row = normals[0] / widths[a], normals[1] / widths[b]
    # Its symmetric factor is √G for G = MᵀM. As det G = 1, √G = (G + I) / √(trace G + 2).
    gram_plus_identity = (
        np.outer(first_row, first_row) + np.outer(second_row, second_row) + np.eye(2)
    )
    return gram_plus_identity / np.sqrt(gram_plus_identity[0, 0] + gram_plus_identity[1, 1])


@kernel
def _crossing_fraction(polygon: np.ndarray, i: int, j: int, a: int, b: int) -> float:
    """Return where the chord from vertex i to j crosses the line through a and b, from 0 to 1."""
    x, y = polygon[b, 0] - polygon[a, 0], polygon[b, 1] - polygon[a, 1]
    from_i = abs(x * (polygon[i, 1] - polygon[a, 1]) - y * (polygon[i, 0] - polygon[a, 0]))
    from_j = abs(x * (polygon[j, 1] - polygon[a, 1]) - y * (polygon[j, 0] - polygon[a, 0]))
    return (from_i + 1e-9) / (from_i + from_j + 2e-9)


@kernel
def mapped_chord_lengths(
    polygon: np.ndarray, visible: np.ndarray, part_masks: np.ndarray, maps: np.ndarray
) -> np.ndarray:
    """Return the (n, n) lengths of the inner chords, under the maps of the parts they cross.

    `part_masks` has shape (parts, n) and `maps` (parts, 2, 2). A chord c with the fraction f_p of
    its length in part p gets the length Σ f_p ‖maps[p] c‖ / Σ f_p. Vertices that do not see each
    other get `NO_EDGE_LENGTH`.
    """
    n = len(polygon)
    lengths = np.zeros((n, n))
    total_fractions = np.zeros((n, n))
    for part in range(len(part_masks)):
        in_part, matrix = part_masks[part], maps[part]
        corners = np.flatnonzero(in_part)
        # An outside vertex v lies beyond the cut from corners[cut[v] - 1] to corners[cut[v]].
        cut = np.searchsorted(corners, np.arange(n)) % len(corners)
        for i in range(n):
            for j in range(i + 1, n):
                # A chord misses the part if both of its ends lie beyond the same cut.
                if not visible[i, j] or (not in_part[i] and not in_part[j] and cut[i] == cut[j]):
                    continue
                enter, leave = 0.0, 1.0
                if not in_part[i]:
                    enter = _crossing_fraction(polygon, i, j, corners[cut[i] - 1], corners[cut[i]])
                if not in_part[j]:
                    leave = _crossing_fraction(polygon, i, j, corners[cut[j] - 1], corners[cut[j]])
                x, y = polygon[j, 0] - polygon[i, 0], polygon[j, 1] - polygon[i, 1]
                u, v = matrix[0, 0] * x + matrix[0, 1] * y, matrix[1, 0] * x + matrix[1, 1] * y
                fraction = max(leave - enter, 1e-9)
                lengths[i, j] += fraction * np.sqrt(u * u + v * v)
                total_fractions[i, j] += fraction
    for i in range(n):
        for j in range(i + 1, n):
            # The fractions sum to 1, unless the chord is a cut. A cut takes its two parts' mean.
            lengths[i, j] = lengths[j, i] = (
                lengths[i, j] / total_fractions[i, j] if visible[i, j] else NO_EDGE_LENGTH
            )
    return lengths
