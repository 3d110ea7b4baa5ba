"""Start Dask workers as Slurm jobs, through dask-jobqueue.

`start_slurm_cluster` runs a scheduler in this process, submits the jobs, and yields a client. It
also reports when Slurm refuses the jobs, or when they have all ended. With dask-jobqueue alone,
both failures would look like a long wait in the queue. `lcmd run` uses this module.
"""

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

# The least time between two calls of squeue, whose manual asks not to call it in a tight loop.
_SQUEUE_INTERVAL_SECONDS = 10
# The workers neither spill nor pause. Task results are tiny, and a paused worker never resumes.
_SLURM_WORKER_ENVIRONMENT = WORKER_ENVIRONMENT | {
    "DASK_DISTRIBUTED__WORKER__MEMORY__TARGET": "False",
    "DASK_DISTRIBUTED__WORKER__MEMORY__SPILL": "False",
    "DASK_DISTRIBUTED__WORKER__MEMORY__PAUSE": "False",
}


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
    """Submit Slurm jobs with one worker per core, and yield a client.

    The jobs end with the `with` block. The scheduler and the workers talk over TLS, with a key that
    is made for this run.

    Parameters
    ----------
    jobs
        The number of jobs.
    cores, memory, walltime, queue, account
        What each job requests from Slurm.
    interface
        The network interface that the scheduler and the workers use.
    directives, prologue
        Further options for sbatch, and shell commands that a job runs before its workers.
    folder
        A folder on a shared disk, for the jobs' logs and the key.
    dashboard
        The address of Dask's dashboard, or None for no dashboard.
    """
    _check_prerequisites(folder)
    from dask_jobqueue import SLURMCluster
    from distributed import Client

    exports = [f"export {name}={value}" for name, value in _SLURM_WORKER_ENVIRONMENT.items()]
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
            _check_job_script(cluster.job_script())
            queue_watch = _QueueWatch(_submit_jobs(cluster, jobs), folder)
            log.info(f"asked Slurm for {jobs} × {cores} cores; the workers log to {folder}")
            token = worker_failure_reason.set(queue_watch.failure_reason)
            try:
                yield client
            finally:
                worker_failure_reason.reset(token)


def _check_prerequisites(folder: str) -> None:
    """Raise unless the packages and sbatch are installed, and create the folder for the logs."""
    if not (find_spec("dask_jobqueue") and find_spec("cryptography")):
        raise LcmdError("Slurm needs dask-jobqueue: install lcmd-dask with the extra `slurm`")
    if not shutil.which("sbatch"):
        raise ClusterError("sbatch is not on PATH: run the job on a host that can submit to Slurm")
    # dask-jobqueue puts the path into a shell script without quoting it.
    if not re.fullmatch(r"[\w@+=,./-]+", folder):
        raise LcmdError(f"{folder}: Slurm's folder needs a local path with no spaces or signs")
    with Folder(folder).translate_errors("create", ""):
        Path(folder).mkdir(parents=True, exist_ok=True)


@contextmanager
def _temporary_security(folder: str) -> Iterator["Security"]:
    """Yield TLS settings with a new key, whose files stay in `folder` only during the block.

    dask-jobqueue can write such files itself, but they would outlive the run.
    """
    from distributed import Security

    generated = Security.temporary()
    with tempfile.TemporaryDirectory(prefix=".tls-", dir=folder) as secrets:
        certificate = Path(secrets, "certificate")
        certificate.write_text(generated.tls_worker_cert)
        key = Path(secrets, "key")
        key.write_text(generated.tls_worker_key)
        roles = ("client", "scheduler", "worker")
        yield Security(
            require_encryption=True,
            tls_ca_file=str(certificate),
            **{f"tls_{role}_cert": str(certificate) for role in roles},
            **{f"tls_{role}_key": str(key) for role in roles},
        )


def _check_job_script(script: str) -> None:
    """Raise if Slurm would refuse a job. dask-jobqueue's background submission hides that error."""
    trial = subprocess.run(["sbatch", "--test-only"], input=script, capture_output=True, text=True)
    if trial.returncode:
        raise ClusterError(f"Slurm refuses the jobs: {'; '.join(trial.stderr.splitlines())}")


def _submit_jobs(cluster: Any, n_jobs: int) -> list[str]:
    """Submit the jobs, wait until Slurm has queued them, and return their ids."""

    async def scale() -> None:
        cluster.scale(jobs=n_jobs)
        await cluster

    try:
        cluster.sync(scale)
    except RuntimeError as error:
        raise ClusterError(f"Slurm refuses the jobs: {' '.join(str(error).split())}") from error
    return [job.job_id for job in cluster.workers.values()]


@dataclass
class _QueueWatch:
    """A check of whether any job is left. Jobs that end are not replaced by new ones."""

    job_ids: list[str]
    log_folder: str
    next_check_time: float = 0

    def failure_reason(self) -> str:
        """Return a message if squeue shows that all jobs have ended, or else an empty string."""
        if time.monotonic() < self.next_check_time:
            return ""
        self.next_check_time = time.monotonic() + _SQUEUE_INTERVAL_SECONDS
        command = ["squeue", "--noheader", "--format=%i", f"--jobs={','.join(self.job_ids)}"]
        reply = subprocess.run(command, capture_output=True, text=True)
        # squeue fails for a single job that it has forgotten. Any other failure tells us nothing.
        is_inconclusive = reply.returncode and "Invalid job id" not in reply.stderr
        if reply.stdout.strip() or is_inconclusive:
            return ""
        return (
            "all of Slurm's jobs have ended, at their walltime or as the logs in "
            f"{self.log_folder} say"
        )
