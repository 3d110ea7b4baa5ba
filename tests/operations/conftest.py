import os
import uuid

import pytest

from operations.relay import relaying
from operations.services import BUCKET, s3_server


@pytest.fixture(autouse=True)
def _no_cloud_account(monkeypatch):
    """The user's own credentials and endpoints must never be used."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def s3_environment(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as environment:
        yield environment


@pytest.fixture
def s3(s3_environment, _no_cloud_account, monkeypatch):
    """An empty prefix on a real server, which this process and its children are set up to use."""
    for name, value in s3_environment.items():
        monkeypatch.setenv(name, value)
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture(params=["disk", "s3"])
def place(request, tmp_path):
    """An empty folder of each kind."""
    return str(tmp_path) if request.param == "disk" else request.getfixturevalue("s3")


@pytest.fixture
def relay(s3, s3_environment, monkeypatch):
    """Puts a `Relay` between this process and the `s3` prefix."""
    with relaying(s3_environment["AWS_ENDPOINT_URL"]) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", relay.url)
        yield relay
