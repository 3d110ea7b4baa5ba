"""Find the header among the first rows of a CSV file or a spreadsheet.

People put titles and export details above a header, and programs may write none at all.
`split_header` first looks for a row with known headings, such as `id`. Failing that, in a table of
vectors, it looks just above the first row of numbers. Throughout, `head` is the first rows of the
file, and `wanted` are further headings that the caller looks for.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise

from lcmd_dask.io.headings import (
    ID_HEADINGS,
    KEY_HEADINGS,
    LABEL_HEADINGS,
    QUERY_HEADINGS,
    is_key_heading,
    normalise_heading,
)
from lcmd_dask.io.vector_cells import is_printed_vector

# A line's number, and its cells up to the last that is not empty. Blank lines have no row.
NumberedRow = tuple[int, list[str]]

# A number with a decimal point or a decimal comma, and no thousands separators.
NUMBER_PATTERN = re.compile(
    r"\s*[+-]?((\d+(\.\d*|,\d+)?|[.,]\d+)(e[+-]?\d+)?|nan|inf(inity)?)\s*", re.I
)
# A number, or a malformed or missing one. A row of these is data, and is not skipped as a title.
_MEANT_AS_NUMBER = re.compile(
    r"\W*\d[\W\de]*|\s*(#?n/?a|null|none|[+-]?(nan|inf)|#\S+[!?])\s*", re.I
)
_WHOLE_NUMBER = re.compile(r"\s*\d+\s*")
_KNOWN_HEADINGS = frozenset((*ID_HEADINGS, *KEY_HEADINGS, *LABEL_HEADINGS, *QUERY_HEADINGS))
# In a file of one column, a word that occurs more often than this is a value and not a heading.
_MAX_HEADERS_OF_ONE_COLUMN = 3
# The fewest numbers in a header that is an axis (`_is_axis`), or has column numbers out of order.
_MIN_NUMBERED_COLUMNS = 4
# A row of at least this many numbers can be a header on weaker evidence, even above integers.
_MIN_LONG_ROW = 8


def is_number_cell(cell: str) -> bool:
    """Return whether a cell is a single number."""
    return NUMBER_PATTERN.fullmatch(cell) is not None


def count_numbers(cells: Sequence[str]) -> int:
    """Count the cells that are meant as numbers or as whole vectors."""
    return sum(bool(_MEANT_AS_NUMBER.fullmatch(cell) or is_printed_vector(cell)) for cell in cells)


def modal_row_width(rows: Iterable[NumberedRow]) -> int:
    """Return the commonest number of cells in a row, or 0 if there are no rows."""
    widths = Counter(len(cells) for _, cells in rows)
    return max(widths, key=widths.__getitem__, default=0)


def is_row_counter(cells: Sequence[str]) -> bool:
    """Return whether the cells are 0, 1, 2 and so on, or 1, 2, 3 and so on."""
    return any(list(cells) == [str(n + first) for n in range(len(cells))] for first in (0, 1))


def _known_headings(head: Sequence[NumberedRow], position: int, known: set[str]) -> set[str]:
    """Return a row's known headings, except any that recur in their column and so are values."""
    cells = head[position][1]
    columns = [
        n
        for n, cell in enumerate(cells)
        if normalise_heading(cell) in known or _is_id_heading(cell)
    ]
    if not columns:
        return set()
    # Tables that were joined end to end repeat their whole header.
    others = [row for _, row in head if row != cells]
    if len(cells) == 1 and len(head) - len(others) > _MAX_HEADERS_OF_ONE_COLUMN:
        return set()
    rows = [row for row in others if len(row) == len(cells)]
    return {normalise_heading(cells[n]) for n in columns if all(row[n] != cells[n] for row in rows)}


def _may_follow_titles(head: Sequence[NumberedRow], position: int, known_count: int) -> bool:
    """Return whether a row can be a header, although no blank line comes just before it."""
    cells = head[position][1]
    above = head[position - 1][1]
    below = head[position + 1][1] if position + 1 < len(head) else []
    if len(cells) == 1:
        # The heading could be a value, so the rows above must be titles, with several words each.
        are_titles = all(len(row) > 1 or " " in row[0].strip() for _, row in head[:position])
        return are_titles and normalise_heading(cells[0]) in ("id", "item")
    if len(above) != len(cells):
        return True
    if any(map(is_number_cell, cells)):
        return False
    return known_count > 1 or count_numbers(below) > 0


def find_named_header(head: Sequence[NumberedRow], wanted: Sequence[str]) -> int | None:
    """Return the position of the row with the most headings that are known or `wanted`."""
    known = {*_KNOWN_HEADINGS, *map(normalise_heading, wanted)}
    scores = {}
    for position, (line, cells) in enumerate(head):
        names = _known_headings(head, position, known)
        if not names:
            continue
        has_id_heading = "id" in names or "item" in names
        numbers = [cell for cell in cells if is_number_cell(cell)]
        if numbers and not (has_id_heading and all(map(_WHOLE_NUMBER.fullmatch, numbers))):
            continue
        # A row with one known heading is taken for a title if it is narrower than the table.
        is_wide = len(names) > 1 or len(cells) >= modal_row_width(head[position + 1 :])
        starts_table = position == 0 or head[position - 1][0] < line - 1
        if is_wide and (starts_table or _may_follow_titles(head, position, len(names))):
            scores[position] = len(names), has_id_heading, len(cells), starts_table
    return max(scores, key=scores.__getitem__, default=None)


def _is_id_heading(cell: str) -> bool:
    return normalise_heading(cell).endswith("id") and is_key_heading(cell)


def _is_axis(cells: list[str]) -> bool:
    """Return whether a word is followed by numbers in even steps, such as years or wavelengths."""
    if len(cells) <= _MIN_NUMBERED_COLUMNS or is_number_cell(cells[0]):
        return False
    if not all(map(is_number_cell, cells[1:])):
        return False
    numbers = [float(cell.replace(",", ".")) for cell in cells[1:]]
    steps = [b - a for a, b in pairwise(numbers)]
    # A few values could have nearly even steps by chance, so their steps must be exactly even.
    tolerance = abs(steps[0]) * (0.25 if len(numbers) >= _MIN_LONG_ROW else 1e-6)
    # A row that starts at zero is not an axis, as it may be the distances among points on a line.
    return bool(numbers[0]) and all(abs(step - steps[0]) < tolerance for step in steps)


def _is_numbered_header(cells: list[str], below: list[str]) -> bool:
    """Return whether a row of numbers is a header, such as the 0, 1, 2 that pandas writes."""
    has_fractions = any(
        is_number_cell(cell) and not _WHOLE_NUMBER.fullmatch(cell) for cell in below
    )
    is_long = len(cells) > _MIN_LONG_ROW
    if (has_fractions or is_long) and _is_axis(cells) and not _is_axis(below):
        return True
    numbers = [cell.strip() for cell in cells if is_number_cell(cell)]
    if not all(map(_WHOLE_NUMBER.fullmatch, numbers)):
        return False
    if any(normalise_heading(cell) in ID_HEADINGS for cell in cells) or (not cells[0] and below[0]):
        return True
    below_numbers = [
        other for cell, other in zip(cells, below, strict=False) if is_number_cell(cell)
    ]
    is_above_fractions = not all(map(_WHOLE_NUMBER.fullmatch, below_numbers))
    if is_above_fractions and len(numbers) >= _MIN_NUMBERED_COLUMNS:
        return is_row_counter(sorted(numbers, key=int))
    if len(numbers) < 2 or not is_row_counter(numbers):
        return False
    if is_above_fractions:
        return len(numbers) == len(cells)
    # A matrix of distances may begin 0, 1, 2 too, so a zero on the diagonal rules out a header.
    return len(numbers) >= _MIN_LONG_ROW and below_numbers[1:2] != ["0"]


def _is_word2vec(head: Sequence[NumberedRow]) -> bool:
    """Return whether the first line is the count and the width of the named vectors below it."""
    (_, first), *others = head
    if not (others and len(first) == 2 and all(map(_WHOLE_NUMBER.fullmatch, first))):
        return False
    width = int(first[1][:18])
    return width > 1 and all(len(cells) == width + 1 for _, cells in others)


def _header_above_numbers(head: Sequence[NumberedRow]) -> tuple[list[str], int]:
    """Return the header and the position of the first row of data, from where the numbers begin."""
    counts = [count_numbers(cells) for _, cells in head]
    if not any(counts):
        return [], 0
    if _is_word2vec(head):
        return ["id", *[""] * int(head[0][1][1])], 1
    frequencies = Counter(filter(None, counts))
    usual_count = max(frequencies, key=lambda count: (frequencies[count], count))
    # A row may have one number fewer, as an id may be a number in some rows only.
    min_count = max(usual_count - 1, min(usual_count, 2))
    first_numeric = next(n for n, count in enumerate(counts) if count >= min_count)
    for n in range(max(first_numeric - 1, 0), min(first_numeric + 1, len(head) - 1)):
        is_candidate = n == first_numeric or (counts[n] and len(head[n][1]) >= usual_count)
        if is_candidate and _is_numbered_header(head[n][1], head[n + 1][1]):
            return head[n][1], n + 1
    wide = [
        n
        for n in range(first_numeric)
        if len(head[n][1]) >= usual_count and 2 * counts[n] < usual_count
    ]
    if wide:
        return head[wide[-1]][1], wide[-1] + 1
    titles = [n for n in range(first_numeric) if not counts[n]]
    return [], titles[-1] + 1 if titles else 0


def _has_unnamed_index(head: Sequence[NumberedRow]) -> bool:
    """Return whether only the first row has an empty first cell, as when pandas saves an index."""
    filled = [bool(cells[0].strip()) for _, cells in head]
    return len(head) > 1 and not filled[0] and all(filled[1:])


def split_header(
    head: Sequence[NumberedRow], wanted: Sequence[str], numbers: bool
) -> tuple[list[str], int]:
    """Return each column's heading, or "", and the position in `head` of the first row of data.

    Unless the table should hold `numbers`, only a row with known headings counts as its header.
    """
    position = find_named_header(head, wanted)
    if position is not None:
        header, start = head[position][1], position + 1
    elif numbers:
        header, start = _header_above_numbers(head)
    else:
        header, start = (head[0][1], 1) if _has_unnamed_index(head) else ([], 0)
    if start == len(head):
        return header, start
    width = modal_row_width(head[start:])
    first_row = head[start][1]
    if header[:1] == ["#"] and len(header) > len(first_row):
        header = header[1:]  # NumPy writes its header as a comment.
    lacks_one_heading = bool(header) and all(
        len(cells) == len(header) + 1 for _, cells in head[start:]
    )
    if (
        lacks_one_heading
        and first_row[0] == "1"
        and is_row_counter([cells[0] for _, cells in head[start:]])
    ):
        return ["", *header], start  # R gives its row numbers no heading.
    if position is not None and 2 * count_numbers(first_row) <= len(first_row):
        # In a table of mostly text, extra cells are a fault such as a stray comma. The header is
        # not padded, so that the caller refuses such rows.
        return header, start
    if header and len(header) == width - 1 and not is_number_cell(first_row[0]):
        header = ["", *header]  # R gives its row names no heading.
    elif lacks_one_heading and position is not None and _WHOLE_NUMBER.fullmatch(first_row[0]):
        # The column without a heading could be the first or the last, so let the caller refuse it.
        return header, start
    return header + [""] * (width - len(header)), start
