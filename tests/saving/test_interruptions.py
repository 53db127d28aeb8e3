"""Real kills, power cuts and Ctrl-C; repeating what was interrupted; two jobs in one run."""

import itertools
import os
import random
import signal
import threading
import time
from contextlib import suppress
from functools import partial

import pytest
import torch
import torch.distributed as dist
from support import mounts
from support.callbacks import stop_halfway
from support.files import names
from support.kills import kill_after_a_save
from support.ranks import in_new_process, on_ranks, processes
from support.trees import assert_same, blank, tensors

import shardckpt
from shardckpt.api.session import reset_session
from shardckpt.run import owners
from shardckpt.run.claims import Claim


def state(step):
    return {"weights": torch.full((2_000_000,), float(step)), "step": step}


def assert_whole(run, at_least):
    target = state(0)
    step = shardckpt.resume(target, run)
    assert step >= at_least
    assert_same(target, state(step))
    return step


def save_forever(run, acknowledged):
    for step in itertools.count(acknowledged.value + 1):
        shardckpt.save(state(step), run, step=step, keep=1)
        acknowledged.value = step


@pytest.mark.slow
def test_30_sigkills_lose_nothing(run):
    chance, acknowledged = random.Random(0), processes.Value("i", 0, lock=False)
    for _ in range(30):
        kill_after_a_save(save_forever, run, acknowledged, chance.uniform(0, 0.03))
        assert_whole(run, acknowledged.value)
    shardckpt.save(state(0), run, step=0, keep=1)
    assert len(names(run)) == 2 and names(run)[0] == "step-00000000"  # and the highest step, which is spared


@pytest.mark.system
def test_20_power_cuts_on_ext4_lose_nothing(tmp_path):
    image, chance, acknowledged = mounts.image(tmp_path / "image", "ext4", 128), random.Random(0), 0
    for trial in range(20):
        with mounts.mounted(tmp_path / "mount", "-o", "loop", image) as mount:
            step = assert_whole(mount / "run", acknowledged) + 1
            shardckpt.save(state(step), mount / "run", step=step, keep=1)
            acknowledged = step
            # Half come right after a save has returned, and half in the middle of later ones.
            cut = threading.Timer(trial % 2 * chance.uniform(0, 0.05), mounts.cut_the_power, (mount, image))
            cut.start()
            with suppress(shardckpt.StorageError):
                while trial % 2:
                    acknowledged = shardckpt.save(
                        state(acknowledged + 1), mount / "run", step=acknowledged + 1, keep=1
                    ).step
            cut.join()
    with mounts.mounted(tmp_path / "mount", "-o", "loop", image) as mount:
        assert assert_whole(mount / "run", acknowledged) >= 20


@pytest.mark.parametrize("call", ["save", "convert", "copy"])
def test_a_repeat_writes_only_the_missing_shards(run, tmp_path, small_shards, call):
    saved = tensors(0, count=40)
    source = {"save": saved, "convert": tmp_path / "in.safetensors", "copy": tmp_path / "source"}[call]
    shardckpt.save(saved, tmp_path / "source", step=1)
    shardckpt.convert(tmp_path / "source", tmp_path / "in.safetensors")
    with pytest.raises(KeyboardInterrupt):
        getattr(shardckpt, call)(source, run, step=1, progress=stop_halfway)
    there = {file: file.stat().st_mtime_ns for file in run.glob("*/*.safetensors")}
    reset_session()  # as in a new process
    result = getattr(shardckpt, call)(source, run, step=1)
    assert 20 < len(there) < 40 and result.bytes_reused == sum(file.stat().st_size for file in there)
    assert all(file.stat().st_mtime_ns == written for file, written in there.items())
    assert_same(shardckpt.read(run), saved, exact_types=False)


def ctrl_c(run, save):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs inherit SIG_IGN
    shardckpt.shards.writing.packing.SHARD_BYTES = 256 << 10
    threads, written = threading.active_count(), []

    def slow_disk(*_):
        written.append(True)
        if len(written) == 1:
            os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.05)

    with pytest.raises(KeyboardInterrupt):
        getattr(shardckpt, save)(
            tensors(0, count=100), run, progress=slow_disk, **{"memory_budget": 0} if "async" in save else {}
        )
    return len(written), threading.active_count() - threads


@pytest.mark.parametrize("save", ["save", "save_async"])
def test_ctrl_c_stops_promptly_and_leaves_no_thread(run, save):
    written, threads = in_new_process(ctrl_c, run, save)
    assert written < 30 and threads == 0
    assert [each.status for each in shardckpt.checkpoints(run)] == ["incomplete"]


def two_jobs_and_a_reader(run):
    rank, loads = dist.get_rank(), 0
    if rank == 0:
        shardckpt.save(state(1), run, step=1, alone=True)
    dist.barrier()
    for step in range(2, 25):
        if rank < 2:
            shardckpt.save(state(step), run, step=step, keep=1, alone=True)
            continue
        with suppress(shardckpt.UsageError):  # the two newest are tied
            tree = shardckpt.read(run)
            assert_same(tree, state(tree["step"]))
            loads += 1
    return loads


def test_two_jobs_in_one_run_never_give_a_wrong_or_dangling_checkpoint(run):
    on_ranks(3, two_jobs_and_a_reader, run)
    assert shardckpt.verify(run).ok
    for each in shardckpt.checkpoints(run):
        assert_same(shardckpt.read(each.path), state(each.step))


def test_a_prune_during_a_load_moves_it_to_the_newer_checkpoint(run, small_shards):
    def prune_once(*_):
        if not (run / "step-00000002").exists():
            in_new_process(save_second, run)

    shardckpt.save(tensors(1, count=30), run, step=1)
    target = blank(tensors(0, count=30))
    result = shardckpt.load(target, run, progress=prune_once)
    assert (result.step, result.damaged) == (2, ())
    assert_same(target, tensors(2, count=30))


def save_second(run, **options):
    shardckpt.save(tensors(2, count=30), run, step=2, keep=1, **options)


def test_another_job_leaves_a_running_save_alone(run, small_shards):
    def other_job(*_):
        if not (run / "step-00000002").exists():
            in_new_process(save_second, run)

    shardckpt.save(tensors(1, count=30), run, step=1, progress=other_job)
    assert_same(shardckpt.read(run), tensors(1, count=30))


def let_another_job_overtake(monkeypatch, run, is_marked, **options):
    """It saves between the next save's commit and that save's pruning."""
    unmark = Claim.unmark

    def overtaken(claim):
        if not is_marked:
            unmark(claim)
        in_new_process(partial(save_second, **options), run)
        unmark(claim)

    monkeypatch.setattr(Claim, "unmark", overtaken)


@pytest.mark.parametrize(("step", "is_marked"), [(9, True), (9, False), (1, True)])
def test_a_save_that_another_job_overtakes_does_not_prune_its_own_checkpoint(run, monkeypatch, step, is_marked):
    let_another_job_overtake(monkeypatch, run, is_marked)
    saved = shardckpt.save(tensors(step), run, step=step, keep=1)
    assert_same(shardckpt.read(saved.path), tensors(step))


def test_a_label_that_two_jobs_move_ends_on_the_later_checkpoint(run, monkeypatch):
    shardckpt.save(tensors(0), run, step=0, pin="best")
    let_another_job_overtake(monkeypatch, run, is_marked=True, pin="best")
    shardckpt.save(tensors(1), run, step=1, pin="best")
    assert [each.step for each in shardckpt.checkpoints(run) if each.pins] == [2]


def test_a_save_that_was_taken_for_dead_fails_instead_of_dangling(run, monkeypatch):
    monkeypatch.setattr(owners, "_is_gone", lambda *_: True)
    with pytest.raises(shardckpt.StorageError):
        shardckpt.save(tensors(1), run, step=1, progress=lambda *_: shardckpt.prune(run))
    assert not list(run.rglob("manifest"))
