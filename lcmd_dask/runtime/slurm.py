"""Workers as Slurm jobs, through dask-jobqueue."""

import logging
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lcmd_dask.errors import LcmdError
from lcmd_dask.filesystem import Folder
from lcmd_dask.runtime.cluster_checks import ClusterError, worker_failure_reason
from lcmd_dask.runtime.forkserver import WORKER_ENVIRONMENT
from lcmd_dask.runtime.workers import make_scheduler_options

if TYPE_CHECKING:
    from distributed import Client, Security


log = logging.getLogger(__name__)

# squeue's manual asks not to call it in a tight loop.
_SECONDS_BETWEEN_LOOKS = 10
# As for local workers: there is nothing to spill.
_ENVIRONMENT = WORKER_ENVIRONMENT | {
    f"DASK_DISTRIBUTED__WORKER__MEMORY__{step}": "False" for step in ("TARGET", "SPILL", "PAUSE")
}


def _check_set_up(folder: str) -> None:
    if not (find_spec("dask_jobqueue") and find_spec("cryptography")):
        raise LcmdError("Slurm needs dask-jobqueue: install lcmd-dask with the extra `slurm`")
    if not shutil.which("sbatch"):
        raise ClusterError("sbatch is not on PATH: run the job on a host that can submit to Slurm")
    # dask-jobqueue puts the path into a shell script as it is.
    if not re.fullmatch(r"[\w@+=,./-]+", folder):
        raise LcmdError(f"{folder}: Slurm's folder needs a local path with no spaces or signs")
    with Folder(folder).translate_errors("create", ""):
        Path(folder).mkdir(parents=True, exist_ok=True)


def _check_request(script: str) -> None:
    """dask-jobqueue submits in the background, where a refusal would look like a long queue."""
    trial = subprocess.run(["sbatch", "--test-only"], input=script, capture_output=True, text=True)
    if trial.returncode:
        raise ClusterError(f"Slurm refuses the jobs: {'; '.join(trial.stderr.splitlines())}")


def _submit(cluster: Any, jobs: int) -> list[str]:
    """The ids of so many new jobs."""

    async def scale() -> None:
        cluster.scale(jobs=jobs)
        await cluster

    try:
        cluster.sync(scale)
    except RuntimeError as error:
        raise ClusterError(f"Slurm refuses the jobs: {' '.join(str(error).split())}") from error
    return [job.job_id for job in cluster.workers.values()]


@dataclass
class _QueueWatch:
    """Jobs that have ended are not replaced, so there is nothing to wait for after the last."""

    ids: list[str]
    folder: str
    next_look: float = 0

    def failure_reason(self) -> str:
        if time.monotonic() < self.next_look:
            return ""
        self.next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        command = ["squeue", "--noheader", "--format=%i", f"--jobs={','.join(self.ids)}"]
        reply = subprocess.run(command, capture_output=True, text=True)
        # It refuses a lone job that it has forgotten. Any other failure tells nothing.
        if reply.stdout.strip() or (reply.returncode and "Invalid job id" not in reply.stderr):
            return ""
        return (
            f"all of Slurm's jobs have ended, at their walltime or as the logs in {self.folder} say"
        )


@contextmanager
def _temporary_security(folder: str) -> Iterator["Security"]:
    """A key for this run, in files that the workers can read. dask-jobqueue's own outlive it."""
    from distributed import Security

    made = Security.temporary()
    with tempfile.TemporaryDirectory(prefix=".tls-", dir=folder) as secrets:
        certificate, key = Path(secrets, "certificate"), Path(secrets, "key")
        certificate.write_text(made.tls_worker_cert)
        key.write_text(made.tls_worker_key)
        roles = ("client", "scheduler", "worker")
        yield Security(
            require_encryption=True,
            tls_ca_file=str(certificate),
            **{f"tls_{role}_cert": str(certificate) for role in roles},
            **{f"tls_{role}_key": str(key) for role in roles},
        )


@contextmanager
def start_slurm_cluster(
    *,
    jobs: int,
    cores: int,
    memory: str,
    walltime: str,
    queue: str | None,
    account: str | None,
    interface: str | None,
    directives: Sequence[str],
    prologue: Sequence[str],
    folder: str,
    dashboard: str | None,
) -> Iterator["Client"]:
    """A scheduler here, and a worker on each core of each job. The jobs end with the block.

    They talk over TLS, with a key made for this run and kept in `folder` beside their logs.
    """
    _check_set_up(folder)
    from dask_jobqueue import SLURMCluster
    from distributed import Client

    exports = [f"export {name}={value}" for name, value in _ENVIRONMENT.items()]
    with _temporary_security(folder) as security:
        try:
            cluster = SLURMCluster(
                cores=cores,
                processes=cores,
                memory=memory,
                walltime=walltime,
                queue=queue,
                account=account,
                interface=interface,
                job_name="lcmd",
                job_extra_directives=list(directives),
                job_script_prologue=[*exports, *prologue],
                log_directory=folder,
                security=security,
                scheduler_options=make_scheduler_options(dashboard),
                silence_logs=logging.CRITICAL,
            )
        except (ValueError, RuntimeError, OSError) as error:
            raise ClusterError(f"cannot start the scheduler: {error}".splitlines()[0]) from error
        with cluster, Client(cluster, set_as_default=False) as client:
            _check_request(cluster.job_script())
            queue_watch = _QueueWatch(_submit(cluster, jobs), folder)
            log.info(f"asked Slurm for {jobs} × {cores} cores; the workers log to {folder}")
            token = worker_failure_reason.set(queue_watch.failure_reason)
            try:
                yield client
            finally:
                worker_failure_reason.reset(token)
