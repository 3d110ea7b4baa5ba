"""Shared disks that lack what a local one has. Their answers are simulated."""

import errno
import fcntl
import json
import os
import stat

import pytest

import lcmd_dask
from lcmd_dask import LcmdError
from tests.support.stores import X, assert_sound, at_stage, save


def failing(number):
    def call(*_):
        raise OSError(number, os.strerror(number))

    return call


@pytest.mark.parametrize("number", [errno.EINVAL, errno.ENOTSUP], ids=errno.errorcode.get)
def test_a_disk_that_cannot_flush_a_folder_holds_a_store(tmp_path, monkeypatch, number):
    monkeypatch.setattr(
        os, "fsync", lambda fd: stat.S_ISDIR(os.fstat(fd).st_mode) and failing(number)()
    )
    for count in (40, 50):
        lcmd_dask.index(X[:count], tmp_path)
    assert lcmd_dask.prune(tmp_path, keep=1)["removed"] == [1]
    assert_sound(tmp_path)
    monkeypatch.setattr(os, "fsync", failing(number))
    with pytest.raises(LcmdError, match="cannot write"):
        lcmd_dask.index(X[:40], tmp_path)


@pytest.mark.parametrize(
    "number", [errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP], ids=errno.errorcode.get
)
def test_a_disk_without_flock_keeps_writers_apart_and_can_be_freed(tmp_path, monkeypatch, number):
    monkeypatch.setattr(fcntl, "flock", failing(number))
    lcmd_dask.index(X[:40], tmp_path)
    marker, refusals = tmp_path / ".lock-held", []

    def rival():
        with pytest.raises(LcmdError, match="another job") as refused:
            lcmd_dask.prune(tmp_path)
        refusals.append(str(refused.value))

    with at_stage("walks", rival):
        lcmd_dask.index(X[:50], tmp_path)
    # What a job leaves that is killed on another host.
    marker.write_text("1\nanother-host\n")
    rival()
    assert [text.rpartition("delete ")[2] for text in refusals] == [str(marker)] * 2
    marker.unlink()
    assert lcmd_dask.prune(tmp_path, keep=1)["removed"] == [1]


@pytest.mark.parametrize(("number", "code"), [(errno.ESTALE, 6), (errno.ENOSPC, 1)])
def test_a_disk_that_is_away_is_a_reason_to_try_again(tmp_path, monkeypatch, lcmd, number, code):
    save(tmp_path / "a.npy", X[:40])
    (tmp_path / "job.toml").write_text('store = "store"\ninputs = "a.npy"\n')
    monkeypatch.setattr(os, "fsync", failing(number))
    assert json.loads(lcmd("run", tmp_path / "job.toml")[1])["exit_code"] == code
