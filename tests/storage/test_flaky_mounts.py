"""A real FUSE mount without link, rename, chmod, truncate, mmap or flock, which fails on request."""

import errno
import os
import stat
import tempfile

import pytest
import torch
from support import mounts
from support.files import names
from support.trees import assert_same, blank, tensors

import shardckpt
from shardckpt.storage import linux

ALWAYS = 10**6


@pytest.fixture
def mount(tmp_path):
    with mounts.fuse(tmp_path) as mounted:
        yield mounted


def test_everything_works_without_links_renames_or_a_temporary_folder(mount, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    run, umask = mount.path / "run", os.umask(0o027)
    try:
        for step in (1, 2):
            result = shardckpt.save(tensors(0), run, step=step, keep=1)
    finally:
        os.umask(umask)
    assert result.bytes_reused == 0 and names(run) == ["step-00000002"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in (run, *run.rglob("*"))} == {0o750, 0o640}
    shardckpt.copy(run, mount.path / "copy")
    shardckpt.convert(mount.path / "copy", mount.path / "out.pt")
    assert_same(torch.load(mount.backing / "out.pt"), tensors(0))
    assert names(mount.path) == ["copy", "out.pt", "run"]


def test_a_mount_that_refuses_o_direct_takes_the_buffered_path(run, monkeypatch):
    def refuse(descriptor, command, flags=0):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "no O_DIRECT here")
        return real(descriptor, command, flags)

    real = linux.fcntl.fcntl
    monkeypatch.setattr(linux.fcntl, "fcntl", refuse)
    shardckpt.save(tensors(0), run, verify=True)
    assert_same(shardckpt.read(run), tensors(0))


def test_other_systems_take_the_buffered_path(run, monkeypatch):
    monkeypatch.setattr(linux, "IS_LINUX", False)
    monkeypatch.setattr("shardckpt.host.buffers.IS_LINUX", False)
    shardckpt.release_buffers()
    shardckpt.save(tensors(0), run, verify=True)
    assert_same(shardckpt.read(run), tensors(0))
    shardckpt.release_buffers()


@pytest.mark.parametrize("number", [errno.EIO, errno.ESTALE, errno.ETIMEDOUT], ids=errno.errorcode.get)
@pytest.mark.parametrize("operation", ["mkdir", "create", "write", "fsync", "close"])
def test_a_passing_error_is_retried(mount, operation, number, caplog):
    mount.fail(**{operation: (number, 2)})
    shardckpt.save(tensors(0), mount.path / "run")
    assert "trying again" in caplog.text
    assert_same(shardckpt.read(mount.backing / "run"), tensors(0))


def test_short_writes_are_completed(mount):
    mount.fail(write=("short", ALWAYS))
    shardckpt.save(tensors(0), mount.path / "run")
    assert_same(shardckpt.read(mount.backing / "run"), tensors(0))


@pytest.mark.parametrize(
    "operation, number, cause",
    [(operation, errno.ENOSPC, "disk is full") for operation in ("write", "fsync", "close")]
    + [(operation, errno.EDQUOT, "quota") for operation in ("write", "fsync", "close")]
    + [("create", errno.EACCES, "permission"), ("write", errno.EIO, "storage failed")],
)
def test_a_lasting_error_is_explained_and_costs_nothing(mount, operation, number, cause):
    run = mount.path / "run"
    first = shardckpt.save(tensors(1), run, step=1)
    mount.fail(**{operation: (number, ALWAYS)})
    with pytest.raises(shardckpt.StorageError) as raised:
        shardckpt.save(tensors(2), run, step=2, keep=1)
    for fact in (f"save to {run}", cause, "It needs 589.9 KiB", "iB free", f"last good checkpoint is {first.path}"):
        assert fact in str(raised.value)
    assert raised.value.errno == number
    mount.fail()
    assert shardckpt.resume(blank(tensors(0)), run) == 1


def test_verify_catches_a_device_that_stores_other_bytes(mount, caplog):
    mount.fail(write=("corrupt", 1))
    shardckpt.save(tensors(0), mount.path / "run", step=1, verify=True)
    assert "read back wrong" in caplog.text and shardckpt.verify(mount.backing / "run").ok
    mount.fail(write=("corrupt", ALWAYS))
    with pytest.raises(shardckpt.StorageError, match="Nothing was committed"):
        shardckpt.save(tensors(1), mount.path / "run", step=2, verify=True)


@pytest.mark.parametrize("operation, number", [("open", errno.ESTALE), ("read", errno.ESTALE), ("open", errno.ENOENT)])
def test_a_failing_read_is_retried_or_raised_and_never_a_reason_to_fall_back(mount, operation, number):
    run = mount.path / "run"
    for step in (1, 2):
        shardckpt.save(tensors(step), run, step=step)
    mount.fail(**{operation: (number, 2)})
    assert shardckpt.resume(blank(tensors(0)), run) == 2
    mount.fail(**{operation: (number, ALWAYS)})
    with pytest.raises(shardckpt.StorageError, match="ESTALE"):
        shardckpt.resume(blank(tensors(0)), run)


def test_a_failing_mount_hands_over_to_the_fallback(mount, tmp_path):
    run, spare = mount.path / "run", tmp_path / "spare"
    shardckpt.save(tensors(1), run, step=1, fallback=spare)
    mount.fail(open=(errno.EIO, ALWAYS), create=(errno.EIO, ALWAYS))
    assert shardckpt.save(tensors(2), run, step=2, fallback=spare).path.parent == spare
    mount.fail()
    assert shardckpt.resume(blank(tensors(0)), run, fallback=spare) == 2


def test_a_failing_fallback_does_not_stop_saves_and_the_order_survives(mount, run, monkeypatch):
    spare = mount.path / "spare"
    shardckpt.save(tensors(1), run, step=1, fallback=spare)
    with monkeypatch.context() as patch:
        patch.setattr("shardckpt.run.space.is_short", lambda place, _: place.public == run)
        assert shardckpt.save(tensors(2), run, step=2, fallback=spare).path.parent == spare
    mount.fail(open=(errno.EIO, ALWAYS))
    assert shardckpt.save(tensors(3), run, step=3, fallback=spare).path.parent == run
    mount.fail()
    assert shardckpt.resume(blank(tensors(0)), run, fallback=spare) == 3
