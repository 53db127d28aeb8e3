"""Real small disks, quotas and read-only mounts."""

import errno
import os
import resource
import signal
import threading

import pytest
import torch
import torch.distributed as dist
from support import mounts
from support.files import flip, names, shards
from support.ranks import in_new_process, on_ranks
from support.trees import assert_same, blank, tensors

import shardckpt

MIB = 1 << 20


def state(seed, megabytes=18):
    return tensors(seed, count=megabytes // 2, elements=MIB // 2)


def free(folder):
    status = os.statvfs(folder)
    return status.f_bavail * status.f_frsize


@pytest.fixture
def disk(tmp_path):
    with mounts.tmpfs(tmp_path / "small", 48) as folder:
        yield folder


def fill(disk, leaving):
    (disk / "filler").write_bytes(bytes(free(disk) - leaving))
    return disk / "filler"


def test_a_save_that_cannot_fit_is_refused_with_all_the_facts(disk):
    run = disk / "run"
    first = shardckpt.save(state(1), run, step=1)
    fill(disk, leaving=5 * MIB)
    with pytest.raises(shardckpt.NoSpaceError) as raised:
        shardckpt.save(state(2), run, step=2, keep=1, progress=pytest.fail)
    for fact in (
        f"save to {run}",
        "disk is full",
        "needs 18.0 MiB",
        f"tmpfs at {disk} has 5.0 MiB free",
        str(first.path),
    ):
        assert fact in str(raised.value)
    assert raised.value.errno == errno.ENOSPC and free(disk) == 5 * MIB and names(run) == [first.path.name]
    assert_same(shardckpt.read(run), state(1))


def test_a_disk_that_fills_in_mid_save_gets_its_space_back(disk, small_shards):
    shardckpt.save(state(1), disk / "run", step=1)
    before = free(disk)

    def someone_else_writes(done, total):
        if not (disk / "filler").exists():
            (disk / "filler").write_bytes(bytes(20 * MIB))

    with pytest.raises(shardckpt.NoSpaceError, match="step-00000001"):
        shardckpt.save(state(2), disk / "run", step=2, progress=someone_else_writes)
    assert free(disk) == before - 20 * MIB and names(disk / "run") == ["step-00000001"]


def test_what_will_be_reused_needs_no_room(disk):
    shardckpt.save(state(1, 40), disk / "run", step=1)
    assert shardckpt.save({**state(1, 40), "epoch": 2}, disk / "run", step=2).bytes_reused > 40 * MIB


def test_a_warning_comes_when_the_next_save_will_not_fit(disk, caplog):
    shardckpt.save(state(1), disk / "run", step=1)
    assert "will not fit" not in caplog.text
    shardckpt.save(state(2), disk / "run", step=2)
    assert "The next save will not fit" in caplog.text


def test_room_comes_from_what_keep_would_drop_anyway(disk, caplog):
    for step in (1, 2, 3, 4):
        shardckpt.save(state(step), disk / "run", step=step, keep=2)
    assert [each.step for each in shardckpt.checkpoints(disk / "run")] == [3, 4]
    assert "will not fit" not in caplog.text


def test_the_only_intact_checkpoint_never_makes_room(disk):
    run = disk / "run"
    shardckpt.save(state(1), run, step=1)
    flip(shards(shardckpt.save(state(2), run, step=2).path)[0])
    with pytest.raises(shardckpt.NoSpaceError):
        shardckpt.save(state(3), run, step=3, keep=2)
    assert shardckpt.resume(blank(state(0)), run) == 1


def test_debris_makes_room(disk):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        shardckpt.save(state(1, 40), disk / "run", step=1, progress=interrupt)
    shardckpt.save(state(2, 40), disk / "run", step=2)
    assert names(disk / "run") == ["step-00000002"]


def test_wait_for_space_finishes_when_room_appears(disk, caplog):
    timer = threading.Timer(0.5, fill(disk, leaving=MIB).unlink)
    timer.start()
    shardckpt.save(state(1), disk / "run", step=1, wait_for_space=60)
    timer.join()
    assert "Waiting up to 60 s" in caplog.text
    assert_same(shardckpt.read(disk / "run"), state(1))
    fill(disk, leaving=MIB)
    with pytest.raises(shardckpt.NoSpaceError):
        shardckpt.save(state(2), disk / "run", step=2, wait_for_space=0.2)


@pytest.mark.parametrize("save", [shardckpt.save, lambda *given, **more: shardckpt.save_async(*given, **more).result()])
def test_the_fallback_takes_over_and_resume_finds_the_newest_of_both(disk, tmp_path, save):
    run, spare, target = disk / "run", tmp_path / "spare", blank(state(0))
    save(state(1), run, step=1, fallback=spare)
    filler = fill(disk, leaving=MIB)
    assert save(state(2), run, step=2, fallback=spare).path.parent == spare
    assert shardckpt.resume(target, run, fallback=spare) == 2 and names(run) == ["step-00000001"]
    assert_same(target, state(2))
    filler.unlink()
    assert save(state(3), run, step=3, fallback=spare, keep=1).path.parent == run
    assert shardckpt.resume(target, run, fallback=spare) == 3 and names(spare) == []


def two_ranks_on_a_full_disk(run, spare):
    part = shardckpt.sharded(
        torch.full((8 * MIB,), dist.get_rank() + 1.0), shape=[16 * MIB], offset=[8 * MIB * dist.get_rank()]
    )
    with pytest.raises(shardckpt.NoSpaceError, match="needs 64.0 MiB"):
        shardckpt.save({"t": part}, run, step=1)
    return shardckpt.save({"t": part}, run, step=1, fallback=spare).path


def test_all_ranks_fail_or_move_to_the_fallback_together(disk, tmp_path):
    assert (
        on_ranks(2, two_ranks_on_a_full_disk, disk / "run", tmp_path / "spare")
        == [tmp_path / "spare/step-00000001"] * 2
    )
    assert shardckpt.read(tmp_path / "spare")["t"].sum() == 24 * MIB and free(disk) == 48 * MIB


def test_an_export_that_does_not_fit_leaves_the_old_file(disk, tmp_path):
    shardckpt.save(state(1, 60), tmp_path / "run")
    (disk / "out.pt").write_text("old")
    with pytest.raises(shardckpt.NoSpaceError):
        shardckpt.convert(tmp_path / "run", disk / "out.pt", force=True)
    assert names(disk) == ["out.pt"] and (disk / "out.pt").read_text() == "old"


def test_a_read_only_mount_refuses_saves_and_still_loads(disk):
    shardckpt.save(state(1), disk / "run", step=1)
    mounts.command("mount", "-o", "remount,ro", disk)
    with pytest.raises(shardckpt.StorageError, match="read-only.*step-00000001"):
        shardckpt.save(state(2), disk / "run", step=2)
    assert shardckpt.resume(blank(state(0)), disk / "run") == 1 and shardckpt.verify(disk / "run").ok


@pytest.mark.system
def test_a_quota_is_named_though_the_disk_shows_free_space(tmp_path):
    with mounts.mounted(tmp_path / "mount", "-o", "loop", mounts.image(tmp_path / "image", "btrfs", 400)) as mount:
        mounts.command("btrfs", "quota", "enable", mount)
        mounts.command("btrfs", "subvolume", "create", mount / "home")
        mounts.command("btrfs", "qgroup", "limit", "48M", mount / "home")
        run = mount / "home/run"
        shardckpt.save(state(1), run, step=1)
        with pytest.raises(shardckpt.NoSpaceError, match="quota is used up.*btrfs.*step-00000001") as raised:
            shardckpt.save(state(2, 40), run, step=2)
        assert raised.value.errno == errno.EDQUOT and names(run) == ["step-00000001"]
        assert_same(shardckpt.read(run), state(1))


def save_under_a_size_limit(run):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB))
    with pytest.raises(shardckpt.StorageError, match="larger than allowed.*ulimit") as raised:
        shardckpt.save(state(1), run)
    return raised.value.errno


def test_a_file_size_limit_is_named(run):
    assert in_new_process(save_under_a_size_limit, run) == errno.EFBIG
