"""What is wrong with a job file's keys and values, as one line."""

import json
from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any, get_args

from pydantic import ValidationError

from lcmd_dask.job.schema import Job, JobSection

KeyPath = tuple[str, ...]

# Words that the commands, Dask or Slurm use for the same things.
_OTHER_WORDS = {
    "out": "store",
    "measure": "images",
    "ranks": "export",
    "partition": "queue",
    "time": "walltime",
    "address": "scheduler",
    "generations": "keep",
}
_WANTED = {
    "model_type": "give a table of keys, under a line in [brackets]",
    "int_type": "give a whole number, without quotes",
    "float_type": "give a number, without quotes",
    "bool_type": "give true or false, without quotes",
    "string_type": "give text in quotes",
    "list_type": "give a list of texts in quotes",
    "dict_type": "give a table of names and values",
}
_FORMS = {
    ("inputs",): "give a path, a list of paths, or a table of names and paths",
    ("measures", "metric"): "give a metric in quotes, or a table of names and metrics",
    ("cluster", "dashboard"): 'give an address such as "127.0.0.1:8787"',
}


def _keys(section: type[JobSection] = Job, table: KeyPath = ()) -> Iterator[KeyPath]:
    for name, field in section.model_fields.items():
        yield (*table, name)
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, JobSection):
                yield from _keys(kind, (*table, name))


def _suggestion(key: KeyPath) -> str:
    table, typed = key[:-1], key[-1].lower().replace("-", "_")
    typed = _OTHER_WORDS.get(typed, typed)
    own = [known[-1] for known in _keys() if known[:-1] == table]
    elsewhere = {known[-1]: known[:-1] for known in _keys() if known[:-1] != table}
    # The table's own keys win, unless another table's is much closer.
    for cutoff in (1, 0.8, 0.6):
        for name in get_close_matches(typed, own, 1, cutoff):
            return f"did you mean {name}?"
        for name in get_close_matches(typed, elsewhere, 1, max(cutoff, 0.8)):
            home = ".".join(elsewhere[name])
            return f"{name} belongs " + (f"under [{home}]" if home else "above the first [table]")
    return f"the keys here are {', '.join(own)}"


def _explained(mistake: Any) -> str:
    key, kind = mistake["loc"], mistake["type"]
    name = ".".join(part for part in key if isinstance(part, str))
    if kind == "extra_forbidden":
        return f"unknown key {name}: {_suggestion(key)}"
    if kind == "missing":
        return f"{name} is missing"
    for start, wanted in _FORMS.items():
        if key[: len(start)] == start:
            return f"{'.'.join(start)}: {wanted}"
    if kind == "string_pattern_mismatch":
        wanted = "give text on one line, and write a backslash twice"
    else:
        wanted = _WANTED.get(kind, mistake["msg"].removeprefix("Value error, "))
    if isinstance(mistake["input"], dict):
        return f"{name}: {wanted}"
    value = json.dumps(mistake["input"], default=str, ensure_ascii=False)
    return f"{name} = {value[:80]}: {wanted.replace('Input should be', 'give a value')}"


def format_validation_error(error: ValidationError) -> str:
    """An unknown key comes first: it is the likely cause of a key that is missing."""
    return _explained(min(error.errors(), key=lambda each: each["type"] != "extra_forbidden"))
