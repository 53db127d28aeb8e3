"""Checkpointer with a local tier."""

import errno
import logging
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from unittest.mock import patch

import pytest
import torch.distributed as dist
from support import mounts
from support.files import ROOT, flip, names, shards
from support.machines import agreed, blank, job, state, step_in, whole
from support.ranks import free_port, on_ranks
from support.runs import steps
from support.setups import build
from support.trees import assert_same

import shardckpt
from shardckpt.storage.local import LocalStorage


def advance(tree, step):
    now = state(step)
    for name in ("rows", "frozen", "everywhere"):
        tree[name].data.copy_(now[name])
    tree["step"] = step


def train(local, dir, to, after=lambda step: None, **options):
    """Returns the step that it began at."""
    options = {"every": 4, "local_every": 1, **options}
    with shardckpt.Checkpointer(tree := blank(), dir, local=local, **options) as run:
        assert run.start == 0 or step_in(tree) == run.start
        for step in range(run.start + 1, to + 1):
            advance(tree, step)
            run.step(step)
            after(step)
    return run.start


class Gate:
    """Holds back or fails each write of a shard to a folder."""

    def __init__(self, folder, error=None):
        self.is_open, write = threading.Event(), LocalStorage.write

        def held(storage, path, data):
            if path.startswith(f"{folder}/") and path.endswith(".safetensors"):
                if error and not self.is_open.is_set():
                    raise OSError(error, os.strerror(error))
                assert error or self.is_open.wait(60)
            write(storage, path, data)

        self._patch = patch.object(LocalStorage, "write", held)

    def __enter__(self):
        self._patch.start()
        return self.is_open

    def __exit__(self, *_):
        self._patch.stop()


def test_each_step_reaches_its_tier_and_the_log_says_so(tmp_path, run, caplog):
    with caplog.at_level(logging.INFO, "shardckpt"):
        train(tmp_path / "local", run, 10, keep_best="min:loss", keep=5)
    assert steps(run) == [4, 8] and steps(tmp_path / "local")[-2:] == [9, 10] and len(names(run)) == 2
    assert_same(shardckpt.read(run), whole(8))
    assert shardckpt.verify(run).ok and shardckpt.verify(tmp_path / "local").ok
    assert caplog.text.count("in the local tier: step") == 10 and caplog.text.count("to the durable tier: step") == 2


def test_a_resume_takes_the_newest_of_both_and_no_shard_from_the_durable_one(tmp_path, run):
    local = tmp_path / "local"
    train(local, run, 4)
    for shard in shards(run / "step-00000004"):
        shard.write_bytes(bytes(shard.stat().st_size))
    assert train(local, run, 6) == 4 and train(local, run, 8) == 6
    assert train(tmp_path / "new machine", run, 13) == 8
    assert train(local, run, 0) == 12


def test_damage_in_the_local_tier_leads_to_the_durable_one(tmp_path, run):
    train(local := tmp_path / "local", run, 4)
    flip(shards(local / "step-00000004")[0])
    assert train(local, run, 0) == train(local, run, 0, step=4) == 4


def test_M6_another_runs_checkpoints_are_neither_resumed_nor_deleted(tmp_path, run):
    train(local := tmp_path / "local", tmp_path / "other", 3)
    shardckpt.save(state(9), shardckpt.NodeLocal(local), step=9)
    (local / "step-00000001").mkdir()
    (local / "step-00000001/manifest").write_bytes(b"rotten")
    before = names(local)
    assert train(local, run, 3) == 0 and train(local, run, 11, keep=1) == 3
    assert set(before) < set(names(local)) and train(local, tmp_path / "other", 0) == 3

    shutil.copytree(run, tmp_path / "branch")
    assert train(local, tmp_path / "branch", 0) == 8
    shutil.rmtree(run)
    assert train(local, run, 0) == 0


@pytest.mark.parametrize("keep, expected", [(None, [2, 4, 6, 8, 10]), (1, [6, 10])])
def test_a_slow_upload_holds_nothing_up_and_keeps_its_source(tmp_path, run, keep, expected):
    def after(step):
        if step == 11:
            assert not list(run.glob("*/manifest")) and {2, 11} <= set(steps_once_saved(tmp_path / "local"))
            gate.set()

    with Gate(run) as gate:
        train(tmp_path / "local", run, 11, after, every=2, keep=keep, keep_every=keep and 6)
    assert steps(run) == expected and shardckpt.verify(run).ok


def steps_once_saved(local):
    shardckpt.wait()
    return steps(local)


def test_the_last_step_is_durable_when_step_returns(tmp_path, run):
    seen = []
    train(tmp_path / "local", run, 5, lambda step: seen.append(bool(list(run.glob("*5/manifest")))), until=5)
    assert seen[-1] and steps(run) == [4, 5]


def test_what_a_killed_job_did_not_upload_is_uploaded_by_the_next(tmp_path, run):
    with Gate(run, errno.EFBIG), pytest.raises(shardckpt.StorageError):
        train(tmp_path / "local", run, 5)
    assert train(tmp_path / "local", run, 5, until=5) == 5 and steps(run) == [4, 5]


def test_an_upload_that_fails_is_tried_again_and_the_third_raises(tmp_path, run):
    def slowly(step):
        time.sleep(0.1)
        gate.set() if step == 5 else None

    with Gate(run, errno.EFBIG) as gate:
        train(tmp_path / "local", run, 9, slowly)
    assert steps(run)[-1] == 8
    with Gate(run, errno.EFBIG), pytest.raises(shardckpt.StorageError, match="larger than allowed"):
        train(tmp_path / "local", run, 10**6, every=1)


def test_while_the_local_tier_is_full_saves_go_straight_to_the_durable_one(tmp_path, run):
    with Gate(tmp_path / "local", errno.ENOSPC):
        train(tmp_path / "local", run, 10, until=10)
        assert steps(run) == [4, 8, 10]
        train(tmp_path / "local", tmp_path / "short", 1, until=1)
    assert_same(shardckpt.read(tmp_path / "short"), whole(1))


@pytest.mark.parametrize("options", [{"local_every": 1}, {"local": "run"}, {"local": "a", "local_every": "soon"}])
def test_bad_arguments(options):
    with pytest.raises(shardckpt.UsageError):
        shardckpt.Checkpointer({}, "run", **options)


def until_a_signal(local, dir):
    def after(step):
        time.sleep(0.05)
        if dist.get_rank() == 1 and list(dir.glob("*/manifest")):
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(shardckpt.Preempted) as raised:
        train(local, dir, 10**6, after, every="1s", local_every="200ms", keep=1)
    return raised.value.step, steps(dir)


@pytest.mark.slow
def test_ranks_save_by_the_clock_stop_for_a_signal_and_lose_machines(tmp_path, run):
    stopped, durable = agreed(tmp_path, "abc", until_a_signal, run)
    assert durable == [stopped]
    assert agreed(tmp_path, "dcb", train, run, stopped + 2, every=10**6) == stopped
    assert agreed(tmp_path, "bd", train, run, 0, every=10**6) == stopped + 2
    assert agreed(tmp_path, "ebf", train, run, 0, every=10**6) == stopped


def test_remains_before_the_first_upload_are_no_new_run(tmp_path, run):
    agreed(tmp_path, "abc", train, run, 2)
    assert all(isinstance(each, shardckpt.DamagedError) for each in job(tmp_path, "ad", train, run, 0))


@pytest.mark.system
def test_a_full_ram_disk_on_one_machine_costs_no_durable_checkpoint(tmp_path, run):
    with mounts.tmpfs(tmp_path / "b", 1):
        (tmp_path / "b/other").write_bytes(bytes(900 << 10))
        agreed(tmp_path, "abc", train, run, 6, until=6)
    assert steps(run) == [4, 6] and shardckpt.verify(run).ok


def unbroken_losses(count):
    return build("fsdp", 0).train(range(count))


class Namespace:
    """A machine with a tmpfs of its own at `path`, which lasts as long as this does."""

    def __init__(self, path):
        script = f"mount -t tmpfs tmpfs {path} && echo && exec cat"
        self._keeper = subprocess.Popen(["unshare", "--mount", "sh", "-c", script], stdin=-1, stdout=-1)
        assert self._keeper.stdout.readline()

    def start(self, *command, **options):
        return subprocess.Popen(["nsenter", f"--mount=/proc/{self._keeper.pid}/ns/mnt", *command], **options)

    def lose(self):
        self._keeper.communicate()


@pytest.mark.system
@pytest.mark.slow
def test_torchrun_agents_in_mount_namespaces_with_a_tmpfs_each(tmp_path):
    mounts.command("unshare", "--mount", "true")
    (ram := tmp_path / "ram").mkdir()
    machines = [Namespace(ram) for _ in range(4)]
    path = os.pathsep.join(filter(None, (str(ROOT / "tests"), os.environ.get("PYTHONPATH"))))

    def launch(chosen, steps):
        options = ["--nnodes=3", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        script = ["-m", "support.local_job", tmp_path, ram, str(steps)]
        agents = [
            machines[number].start(
                *(sys.executable, "-m", "torch.distributed.run", *options, f"--node-rank={rank}", *script),
                env={**os.environ, "PYTHONPATH": path},
            )
            for rank, number in enumerate(chosen)
        ]
        assert [agent.wait(300) for agent in agents] == [0, 0, 0]

    try:
        launch([0, 1, 2], 3)
        machines[0].lose()
        assert not names(ram) and not list(tmp_path.glob("run/*/manifest"))
        launch([2, 3, 1], 6)
    finally:
        for machine in machines[1:]:
            machine.lose()
    expected = on_ranks(3, unbroken_losses, 6)[0]
    assert (tmp_path / "losses").read_text().split() == list(map(repr, expected)) and steps(tmp_path / "run") == [5]
