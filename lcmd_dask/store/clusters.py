"""The clusters that a generation may hold."""

from dataclasses import asdict, dataclass, replace

import numpy as np

from lcmd_dask.store.contents import Contents
from lcmd_dask.store.draft import Draft

REMOVED = -1
RECORD_KEY, _ASKED_KEY = "clustering", "clusters_asked"
TABLES = ("clusters", "exemplars")
_CHUNK = 1 << 15


@dataclass(frozen=True)
class Summary:
    """How the clusters were made.

    `suggested` says that no count was asked for, and `choices` has each index's choice if they
    voted on it.
    """

    method: str
    count: int
    suggested: bool
    seed: int
    choices: dict[str, int] | None = None
    converged: bool = True


@dataclass(frozen=True)
class Clusters:
    """`labels` has a number for each row of the store, which means nothing for a removed row.

    Under affinity propagation, `exemplars` has the row of each cluster's exemplar. One that an
    update has removed is a removed row or `REMOVED`, and a whole cluster may be gone. Updates
    may also have added clusters to the count that was `asked` for, if one was.
    """

    summary: Summary
    labels: np.ndarray
    asked: int | None
    exemplars: np.ndarray | None = None

    @classmethod
    def read(cls, contents: Contents) -> "Clusters | None":
        if RECORD_KEY not in contents.record:
            return None
        exemplars = contents["exemplars"].read() if "exemplars" in contents else None
        summary = Summary(**contents.record[RECORD_KEY])
        asked = contents.record.get(_ASKED_KEY, None if summary.suggested else summary.count)
        return cls(summary, contents["clusters"].read(), asked, exemplars)

    def written(self, draft: Draft, contents: Contents) -> Contents:
        """The contents with these clusters in place of any others."""
        tables = {}
        for name, values in zip(TABLES, (self.labels, self.exemplars), strict=True):
            if values is not None:
                chunks = (min(len(values), _CHUNK),)
                tables[name] = draft.array(name, values.shape, "int32", chunks)
                tables[name].write(0, values)
        record = {RECORD_KEY: asdict(self.summary), _ASKED_KEY: self.asked}
        return without_clusters(contents).replacing(tables, **record)


def without_clusters(contents: Contents) -> Contents:
    record = {k: v for k, v in contents.record.items() if k not in (RECORD_KEY, _ASKED_KEY)}
    return replace(contents, record=record).without(TABLES)
