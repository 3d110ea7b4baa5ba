"""A Dask preload script: a worker dies, or hangs, as a task first touches the job's files."""

import os
import signal
import sys
import time
from pathlib import Path

from dask.utils import key_split
from distributed.utils import thread_state


def dask_setup(worker):
    marks, job = Path(os.environ["SABOTAGE_MARKS"]), os.environ["SABOTAGE_FOLDER"]
    hang_in = os.environ.get("SABOTAGE_HANG_IN")

    def audit(event, arguments):
        key = getattr(thread_state, "key", None)
        if event not in ("open", "os.rename") or not key or not str(arguments[0]).startswith(job):
            return
        stage = key_split(key)
        # In the midst of its first write, or as it reads if it writes nothing.
        if event == "open" and stage not in ("check", "compare", "fit", "assign"):
            return
        if hang_in not in (None, stage):
            return
        try:
            (marks / key[0]).mkdir()
        except FileExistsError:
            return
        if hang_in:
            time.sleep(600)
        os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(audit)
