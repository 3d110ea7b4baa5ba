"""The example job for Slurm, on a real Slurm of one node in a network namespace."""

import json
import os
import socket
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

import lcmd_dask
from tests.support.services import (
    BIN,
    ROOT,
    finish,
    network_namespace,
    program,
    running,
    succeed,
    wait_for_line,
    wait_until,
)
from tests.support.stores import X, assert_same_tables, save, tables

pytestmark = pytest.mark.slow

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
SlurmdTimeout=0
MessageTimeout=60
ReturnToService=2
NodeName=node NodeHostname={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=16000
PartitionName=batch Nodes=node Default=YES State=UP
"""


@pytest.fixture(scope="module")
def on_login_node():
    """Runs a command where sbatch works."""
    munged, slurmctld, slurmd = map(program, ("munged", "slurmctld", "slurmd"))
    with ExitStack() as stack:
        # Sockets need short paths.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        inside = stack.enter_context(network_namespace("slurm"))
        # The resolver gives no answers on a host whose only address is 127.0.0.1.
        succeed([*inside, "ip", "address", "add", "127.0.0.2/8", "dev", "lo"])
        host = socket.gethostname().partition(".")[0]
        (folder / "slurm.conf").write_text(CONFIG.format(host=host, folder=folder))
        # No cgroup is used, but without a version slurmd looks for them and gives up.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "spool").mkdir()
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}

        def start(*command):
            log = folder / f"{Path(command[0]).name}.log"
            return stack.enter_context(running([*inside, *command], log, env=environment)), log

        def run(*command):
            return finish([*inside, *command], env=environment)

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start(munged, "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists, "munge")
        wait_for_line(*start(slurmctld, "-D"), "Running as primary controller")
        wait_for_line(*start(slurmd, "-D", "-N", "node"), "slurmd started on")
        wait_until(lambda: run("sinfo", "-h", "-o", "%T").stdout == "idle\n", "the node")
        yield run


def example(folder, **keys):
    """The example, cut to the size of the node."""
    text = (ROOT / "jobs/slurm.toml").read_text().replace("cores = 8", "cores = 1")
    text = text.replace('"16GiB"', '"2GiB"').replace('"4 hours"', '"4 minutes"')
    extra = "".join(f'{key} = "{value}"\n' for key, value in {"interface": "lo", **keys}.items())
    (folder / "job.toml").write_text(text.replace("[cluster.slurm]\n", f"[cluster.slurm]\n{extra}"))
    save(folder / "embeddings.npy", X)
    return folder / "job.toml"


def test_the_example_job_runs_on_slurm_and_gives_its_jobs_back(on_login_node, tmp_path):
    done = on_login_node(BIN / "lcmd", "run", example(tmp_path))
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    assert json.loads(done.stdout)["action"] == "built"
    lcmd_dask.index(X, tmp_path / "threads")
    assert_same_tables(tmp_path / "index", tables(tmp_path / "threads"))
    logs = [log.read_text() for log in tmp_path.glob("slurm/lcmd-*.err")]
    assert any("Registered to:" in log and "tls://127.0.0.1" in log for log in logs)
    assert not list(tmp_path.glob("slurm/.*")), "the run's key is left behind"
    wait_until(lambda: not on_login_node("squeue", "-h").stdout, "the queue to empty")
    assert on_login_node("scontrol", "show", "jobs").stdout.count("JobName=lcmd") == 2


def test_a_request_that_slurm_refuses_fails_at_once(on_login_node, tmp_path):
    done = on_login_node(BIN / "lcmd", "run", example(tmp_path, queue="absent"))
    assert done.returncode == 4 and "invalid partition" in done.stderr.splitlines()[-1].lower()


def test_a_host_without_slurm_says_so(tmp_path, lcmd, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    code, _, error = lcmd("run", example(tmp_path))
    assert code == 4 and "sbatch is not on PATH" in error


def test_the_job_ends_when_slurms_last_job_has(on_login_node, tmp_path):
    """Slurm ends a job at its walltime as it ends one that is cancelled, but a minute later."""
    job = example(tmp_path, prologue="scancel $SLURM_JOB_ID; sleep 60; exit")
    done = on_login_node(BIN / "lcmd", "run", job)
    assert done.returncode == 4 and "all of Slurm's jobs have ended" in done.stderr, done.stderr
