"""Dask's performance report: the task stream and the workers' profiles, as one HTML file."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from lcmd_dask.errors import LcmdError
from lcmd_dask.folders import Folder, Location

if TYPE_CHECKING:
    from distributed import Client

log = logging.getLogger(__name__)


def require_bokeh(purpose: str) -> None:
    if not find_spec("bokeh"):
        raise LcmdError(f"{purpose} needs bokeh: install lcmd-dask with the extra `dashboard`")


def check_performance_report(file: Location, has_workers: bool) -> None:
    """Refuse a report that could not be made, before any work is done."""
    folder, key = Folder.parent_and_key(file)
    if not has_workers:
        raise LcmdError(f"{file}: a performance report needs local workers or a scheduler")
    if not key.lower().endswith(".html"):
        raise LcmdError(f"{file}: the name must end in .html")
    if folder.local_path and not folder.local_path.is_dir():
        raise LcmdError(f"{file}: there is no folder {folder.url}")
    require_bokeh(f"{file}: a performance report")


@contextmanager
def record_performance_report(client: "Client", file: Location) -> Iterator[None]:
    """Report on the block, if it succeeds. The work is done by then, so a failure only warns."""
    from distributed import performance_report

    folder, key = Folder.parent_and_key(file)
    with tempfile.TemporaryDirectory(prefix="lcmd-") as scratch:
        path = Path(scratch, "report.html")
        report = performance_report(str(path), mode="inline")
        with client.as_current():
            client.sync(report.__aenter__)
        yield
        try:
            with client.as_current():
                client.sync(report.__aexit__, None, None, None, code="")
            folder.put_file(key, path)
        except (LcmdError, OSError, ImportError) as error:
            log.warning(f"{file}: the performance report was not saved: {error}")
