"""Read JSON documents, and JSON Lines files with an object for each item.

A document becomes lists and dicts, which are then treated as if they had been passed from Python.
JSON Lines becomes a table in memory, with a column for each key.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from lcmd_dask.errors import LcmdError
from lcmd_dask.filesystem import Location
from lcmd_dask.io.files import EmptyInputError, open_text
from lcmd_dask.io.tables import Column, MemoryTable, concatenate_columns, records_to_columns

# Lines are converted in batches, because Python's objects are much larger than Arrow's columns.
_CHARACTERS_PER_BATCH = 4 << 20


def _parse(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise LcmdError(f"{what} is not JSON: {error}") from error


def load_json(location: Location) -> Any:
    """Return the list or the object in a JSON file."""
    with open_text(location) as file:
        document = _parse(file.read(), f"{location}:")
    if not isinstance(document, dict | list):
        raise LcmdError(f"{location}: must hold a list or an object")
    return document


def _record_batches(location: Location) -> Iterator[list[dict[str, Any]]]:
    """Yield the objects of a JSON Lines file in batches, skipping blank lines."""
    first_line = 1
    with open_text(location) as file:
        for lines in iter(lambda: file.readlines(_CHARACTERS_PER_BATCH), []):
            numbered = [(n, line) for n, line in enumerate(lines, first_line) if line.strip()]
            records = [_parse(line, f"{location}: line {n}") for n, line in numbered]
            for (number, _), record in zip(numbered, records, strict=True):
                if not isinstance(record, dict):
                    raise LcmdError(f"{location}: line {number} is not a JSON object")
            first_line += len(lines)
            yield records


def open_json_lines(location: Location, _wanted: Sequence[str], _numbers: bool) -> MemoryTable:
    """Read the file as `TableFormat.open` does. A key that a line lacks is null in that row.

    `pyarrow.json` is not used, because it turns ids that look like dates into timestamps.
    """
    origin = str(location)
    batches = [
        (len(records), records_to_columns(records, origin)) for records in _record_batches(location)
    ]
    columns = []
    for name in dict.fromkeys(name for _, batch in batches for name in batch):
        pieces = [batch.get(name, Column(origin, pa.nulls(rows))) for rows, batch in batches]
        columns.append((name, concatenate_columns(pieces, origin)))
    if not columns:
        raise EmptyInputError(f"{origin}: has no rows")
    return MemoryTable(origin, columns)
