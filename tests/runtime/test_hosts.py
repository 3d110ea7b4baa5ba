"""A scheduler, two workers and a job on hosts of their own, with TLS, sharing only a bucket."""

import json
import os
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

import lcmd_dask
from tests.support.services import (
    BIN,
    ROOT,
    dask_scheduler,
    dask_worker,
    finish,
    network_namespace,
    program,
    s3_server,
    succeed,
)
from tests.support.stores import GROWN, X, save

pytestmark = pytest.mark.slow

ADDRESSES = {
    name: f"10.77.0.{number}"
    for number, name in enumerate(["storage", "scheduler", "first", "second", "client"], 1)
}
UPLOAD = (
    "import obstore.store as s, sys; s.S3Store('lcmd').put(sys.argv[1], open(sys.argv[2], 'rb'))"
)


def join_up(hosts):
    """Plug every host into a bridge on the storage host."""
    ip, hub = program("ip"), hosts["storage"]
    steps = [(hub, "link add lan type bridge")]
    for name, host in hosts.items():
        if host is not hub:
            steps += [
                (hub, f"link add {name} type veth peer name lan netns {host[-1]}"),
                (hub, f"link set {name} master lan up"),
            ]
        steps += [(host, f"address add {ADDRESSES[name]}/24 dev lan"), (host, "link set lan up")]
    for host, step in steps:
        succeed([ip, "-n", host[-1], *step.split()])


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (private := folder / "private").mkdir()
    with ExitStack() as stack:
        hosts = {name: stack.enter_context(network_namespace(name)) for name in ADDRESSES}
        join_up(hosts)
        storage = s3_server(folder, inside=hosts["storage"], s3_address=ADDRESSES["storage"])
        bucket = stack.enter_context(storage)
        program("openssl")
        succeed([ROOT / "deploy/make-certificates", folder / "tls"])
        config = (ROOT / "deploy/dask.yaml").read_text().replace("/etc/lcmd", str(folder))
        (folder / "dask.yaml").write_text(config)
        plain = {k: v for k, v in os.environ.items() if not k.startswith("AWS_")} | bucket
        environment = plain | {"DASK_CONFIG": str(folder / "dask.yaml")}
        options = {"inside": hosts["scheduler"], "host": ADDRESSES["scheduler"], "port": 8786}
        scheduler = dask_scheduler(folder, "--protocol", "tls", env=environment, **options)
        _, address = stack.enter_context(scheduler)

        def worker(name, host, **changes):
            # `ip netns exec` gives it mounts of its own, so here the folder is another, empty one.
            own_disk = ["sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', private]
            options = {"inside": [*hosts[host], *own_disk], "host": ADDRESSES[host]}
            return dask_worker(folder, address, name, env=environment | changes, **options)

        for name in ("first", "second"):
            stack.enter_context(worker(name, name))

        def on_client(*command, env=environment):
            return finish([*hosts["client"], *command], env=env, cwd=private)

        yield SimpleNamespace(
            run=on_client, worker=worker, address=address, private=private, plain=plain
        )


def test_the_example_job_builds_and_updates_across_hosts(site, tmp_path):
    text = (ROOT / "jobs/scheduler.toml").read_text().replace("tls://scheduler:8786", site.address)
    job = site.private / "job.toml"
    job.write_text(text.replace("s3://lcmd/ranks.parquet", "ranks.csv"))
    for vectors, action, locally in [(X, "built", lcmd_dask.index), (GROWN, "updated", None)]:
        file = save(tmp_path / "embeddings.npy", vectors)
        assert site.run(sys.executable, "-c", UPLOAD, "embeddings.npy", file).returncode == 0
        done = site.run(BIN / "lcmd", "run", job)
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout)["action"] == action
        store = tmp_path / "store"
        expected = locally(file, store) if locally else lcmd_dask.update(store, file)
        expected.export(tmp_path / "ranks.csv")
        assert (site.private / "ranks.csv").read_text() == (tmp_path / "ranks.csv").read_text()


def test_a_worker_that_cannot_see_the_input_or_the_store_is_reported(site):
    def error(vectors, store):
        done = site.run(BIN / "lcmd", "index", vectors, "--out", store, "--scheduler", site.address)
        assert done.returncode == 1 and "check:" not in done.stderr, done.stderr
        return done.stderr.splitlines()[-1]

    local, shared = save(site.private / "a.npy", X), "s3://lcmd/a.npy"
    assert site.run(sys.executable, "-c", UPLOAD, "a.npy", local).returncode == 0
    assert f"cannot see the input {local}: it finds nothing" in error(local, "s3://lcmd/other")
    message = error(shared, site.private / "store")
    assert f"worker tls://{ADDRESSES['first']}" in message and "cannot see the store" in message
    assert not (site.private / "store").exists()
    with site.worker("third", "second", AWS_SECRET_ACCESS_KEY="mistyped") as third:
        message = error(shared, "s3://lcmd/other")
        assert third in message and "SignatureDoesNotMatch" in message


def test_a_client_without_a_certificate_is_turned_away(site):
    address = site.address.replace("tls://", "tcp://")
    environment = site.plain | {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "1s"}
    arguments = [save(site.private / "a.npy", X), "--out", "store", "--scheduler", address]
    done = site.run(BIN / "lcmd", "index", *arguments, env=environment)
    assert done.returncode == 1 and done.stderr.count("\n") == 2, done.stderr
    assert "cannot reach the scheduler" in done.stderr
