"""What lets a stage go on where it was interrupted."""

import base64
import io
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Folder
from lcmd_dask.threads import thread_map

_ARRAY = "$npy"


def _as_json(array: np.ndarray) -> dict[str, str]:
    np.save(file := io.BytesIO(), array, allow_pickle=False)
    return {_ARRAY: base64.b64encode(file.getbuffer()).decode()}


def _from_json(entries: dict[str, Any]) -> Any:
    if entries.keys() != {_ARRAY}:
        return entries
    return np.load(io.BytesIO(base64.b64decode(entries[_ARRAY], validate=True)))


@dataclass(frozen=True)
class Journal:
    """The results of a stage's finished tasks, which a rerun takes instead of running them."""

    folder: Folder
    path: str
    resumed: bool

    def read_results(self) -> dict[int, Any]:
        results = {}

        def read(name: str) -> None:
            data = bytes(self.folder.get(f"{self.path}/{name}"))
            # A power cut can leave a note empty; its tasks run again.
            with suppress(ValueError):
                noted = json.loads(data, object_hook=_from_json)
                results.update({int(task): result for task, result in noted.items()})

        names = self.folder.list_names(self.path) if self.resumed else []
        thread_map(
            read, zip(name for name in names if name.endswith(".json")), self.folder.is_remote
        )
        return results

    def write_results(self, results: Mapping[int, Any]) -> None:
        text = json.dumps(results, default=_as_json)
        self.folder.put(f"{self.path}/{min(results)}.json", text.encode())

    def clear(self) -> None:
        with suppress(LcmdError):
            self.folder.delete_prefix(self.path)
