"""The items that pass `where` and `allowed`."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.inputs.headings import plain
from lcmd_dask.inputs.held import without_torch
from lcmd_dask.neighbours.queries import Passing
from lcmd_dask.query.conditions import Attribute
from lcmd_dask.store import Snapshot

# A service sends the same few filters again and again.
_KEPT = 16


def as_ids(ids: Any) -> np.ndarray:
    """One id or several, as text."""
    ids = np.ravel(without_torch(ids)).tolist() if hasattr(ids, "ndim") else ids
    several = isinstance(ids, Iterable) and not isinstance(ids, str)
    return np.array(list(map(str, ids if several else [ids])), object)


def _key(value: Any) -> Hashable:
    if isinstance(value, Mapping):
        return "mapping", tuple((name, _key(each)) for name, each in value.items())
    if hasattr(value, "ndim"):
        array = np.ravel(without_torch(value))
        return tuple(array.tolist()) if array.dtype.hasobject else (array.dtype, array.tobytes())
    return (
        tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else repr(value)
    )


class Filters:
    """Reads an attribute when it is first asked for. Threads may share it."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._turn = snapshot, threading.Lock()
        self._attributes: dict[str, Attribute] = {}
        self._kept: OrderedDict[Hashable, Passing] = OrderedDict()

    def _attribute(self, name: str) -> Attribute:
        snapshot = self._snapshot
        tables = {plain(own): table for own, table in snapshot.attributes.items()}
        if (table := tables.get(plain(str(name)))) is None:
            kept = ", ".join(snapshot.attributes) or "none (`lcmd index --attribute` keeps them)"
            raise LcmdError(f"--where {name}: the store has no such attribute; it has {kept}")
        if table not in self._attributes:
            self._attributes[table] = Attribute(name, snapshot[table], snapshot.live())
        return self._attributes[table]

    def _marks(self, where: Mapping[str, Any], allowed: Any) -> np.ndarray:
        snapshot, marks = self._snapshot, self._snapshot.live()
        if allowed is not None:
            if len(ids := as_ids(allowed)) and set(ids[:64]) <= {"True", "False"}:
                raise LcmdError("allowed: give ids, such as index.ids[mask], and not a mask")
            rows, marks = snapshot.rows_of(ids), np.zeros(snapshot.rows, bool)
            marks[rows[rows >= 0]] = True
        for name, condition in where.items():
            marks &= self._attribute(name).meeting(condition)
        return marks

    def passing(self, where: Mapping[str, Any] | None, allowed: Any) -> Passing | None:
        """None without a filter. Ids that the store lacks are passed over."""
        if where is not None and not isinstance(where, Mapping):
            raise LcmdError("where: give a mapping from attributes to values, lists or ranges")
        if not where and allowed is None:
            return None
        key = _key(where), _key(allowed)
        with self._turn:
            if (found := self._kept.pop(key, None)) is None:
                found = Passing.of(self._marks(where or {}, allowed))
            self._kept[key] = found
            if len(self._kept) > _KEPT:
                self._kept.popitem(last=False)
        return found
