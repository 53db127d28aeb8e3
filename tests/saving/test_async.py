"""save_async, with and without overlap."""

import gc
import resource
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import pytest
import torch
from support.callbacks import Gate
from support.files import shards
from support.ranks import in_new_process, on_ranks
from support.setups import build
from support.trees import assert_same, frozen, take_step, tensors, training_state

import shardckpt
from shardckpt.api.session import current_session
from shardckpt.host.tensors import Pace
from shardckpt.shards.writing.live import LiveShard


def slow_down_copies(set_attribute, wait):
    begin_copy = LiveShard.begin_copy

    def slow(self, *arguments):
        if self.pace is not Pace.ANY_TIME:
            wait()
        return begin_copy(self, *arguments)

    set_attribute(LiveShard, "begin_copy", slow)


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("budget", [None, 450_000, 0])
def test_the_checkpoint_holds_the_values_at_the_call(run, session, small_shards, budget, compress):
    state = {**tensors(0, count=8), "nested": {"list": [1, [2]]}}
    future = shardckpt.save_async(state, run, step=1, memory_budget=budget, compress=compress)
    for name in tensors(0, count=8):
        state[name].zero_()
    state["nested"]["list"][1].append(3)
    assert future.result().step == 1
    assert_same(shardckpt.read(run), {**tensors(0, count=8), "nested": {"list": [1, [2]]}})
    assert budget is None or sum(len(buffer.view) for buffer in session.workspace.snapshot) <= budget


def test_the_call_returns_before_the_commit_and_the_next_one_waits(run):
    gate = Gate()
    first = shardckpt.save_async(tensors(1), run, step=1, progress=gate)
    assert not first.done() and not list(run.rglob("manifest"))
    threading.Timer(0.1, gate.opened.set).start()
    assert shardckpt.resume(tensors(0), run) == 1 and first.done()


def test_sync_and_async_write_the_same_shards(run, small_shards):
    state = {**training_state(), **tensors(0)}
    shardckpt.save(state, run)
    again = shardckpt.save_async(state, run).result()
    assert again.bytes_reused == sum(file.stat().st_size for file in shards(again.path))


def test_buffers_are_reused_and_can_be_released(run, session):
    shardckpt.release_buffers()
    shardckpt.save_async(tensors(1), run).result()
    (buffer,) = session.workspace.snapshot
    shardckpt.save_async(tensors(2), run).result()
    assert session.workspace.snapshot == [buffer] and len(buffer.view) < 1.02 * 600_000
    shardckpt.release_buffers()
    assert session.workspace.snapshot == []


def test_a_finished_save_does_not_keep_the_model_alive(run):
    state = tensors(0)
    alive, future = weakref.ref(state["t0"]), shardckpt.save_async(state, run)
    shardckpt.wait()
    del state
    gc.collect()
    assert alive() is None and future.done()


@pytest.mark.parametrize("notice", ["result", "wait", "next save"])
def test_an_error_reaches_the_caller_exactly_once(run, tmp_path, notice):
    (tmp_path / "file").touch()
    future = shardckpt.save_async(tensors(0), tmp_path / "file/run")
    with pytest.raises(shardckpt.ShardckptError, match="file"):
        {"result": future.result, "wait": shardckpt.wait, "next save": lambda: shardckpt.save({"x": 1}, run)}[notice]()
    assert shardckpt.save({"x": 1}, run, step=1).step == 1


def test_a_pending_save_finishes_at_exit(run):
    script = (
        "import sys, time, torch, shardckpt\n"
        "shardckpt.save_async({'t': torch.ones(9)}, sys.argv[1], step=1, progress=lambda *_: time.sleep(0.5))"
    )
    subprocess.run([sys.executable, "-c", script, run], check=True)
    assert_same(shardckpt.read(run), {"t": torch.ones(9)})


@pytest.mark.parametrize("budget", [None, 0])
def test_overlap_is_fenced_before_the_step_and_batch_norm_is_copied_at_once(run, monkeypatch, budget):
    state, gate = training_state(), Gate()
    shardckpt.save(state, run, step=1)
    slow_down_copies(monkeypatch.setattr, gate)
    future = shardckpt.save_async(state, run, step=2, overlap=True, memory_budget=budget)
    state["model"](torch.randn(4, 6)).sum().backward()  # runs while the copier is held up, and moves the statistics
    threading.Timer(0.2, gate.opened.set).start()
    state["optimizer"].step()
    assert gate.opened.is_set()
    assert_same(shardckpt.read(future.result().path), shardckpt.read(run, step=1))


def test_a_change_before_the_fence_fails_the_save(run, monkeypatch):
    state, gate = training_state(), Gate()
    slow_down_copies(monkeypatch.setattr, gate)
    future = shardckpt.save_async(state, run, step=1, overlap=True)
    with torch.no_grad():
        state["model"][0].weight.clamp_(-0.1, 0.1)
    gate.opened.set()
    with pytest.raises(shardckpt.UsageError, match=r"model\.0\.weight changed"):
        future.result()
    assert not list(run.rglob("manifest"))


@pytest.mark.parametrize("budget", [None, 0])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_sample_shows_a_write_through_data(run, monkeypatch, budget, transposed):
    state, gate = training_state(), Gate()
    weight = state["model"][0].weight
    weight.data = weight.data.T.contiguous().T if transposed else weight.data
    slow_down_copies(monkeypatch.setattr, gate)
    future = shardckpt.save_async(state, run, overlap=True, memory_budget=budget)
    weight.data.mul_(0.999)
    gate.opened.set()
    with pytest.raises(shardckpt.UsageError, match=r"model\.0\.weight changed"):
        future.result()
    assert not list(run.rglob("manifest"))


def save_with_little_memory(run):
    shardckpt.save_async(tensors(0), run / "warm").result()
    large = {"w": torch.arange(1 << 28, dtype=torch.int32)}
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + (800 << 20), resource.RLIM_INFINITY))
    future = shardckpt.save_async(large, run / "large")
    large["w"].zero_()
    future.result()
    return sum(len(buffer.view) for buffer in current_session().workspace.snapshot)


@pytest.mark.slow
def test_what_there_is_no_memory_for_is_streamed(run):
    assert in_new_process(save_with_little_memory, run) < 800 << 20
    assert torch.equal(shardckpt.read(run / "large")["w"], torch.arange(1 << 28, dtype=torch.int32))


def makes_a_group_meanwhile(run):
    future = shardckpt.save_async(tensors(0), run, step=1, timeout=10, progress=lambda *_: time.sleep(0.3))
    if torch.distributed.get_rank() == 0:
        future.result()
    torch.distributed.new_group()
    return future.result().step


def test_a_background_save_goes_on_while_a_rank_waits_in_new_group(run):
    assert on_ranks(2, makes_a_group_meanwhile, run) == [1, 1]


def test_overlap_does_not_change_training(run):
    weights = []
    for saving in (False, True):
        state = training_state()
        for step in range(5):
            if saving:
                shardckpt.save_async(state, run, step=step, overlap=True)
            take_step(**state)
        weights.append(frozen(state["model"]))
    shardckpt.wait()
    assert_same(*weights)


def overlapped(kind, run):
    setup = build(kind, 0)
    setup.train(range(2))
    before = shardckpt.save(setup.target, run, step=2)
    slow_down_copies(setattr, lambda: time.sleep(0.3))
    future = shardckpt.save_async(setup.target, run, step=2, overlap=True)
    setup.train(range(2, 4))
    return shardckpt.read(future.result().path), shardckpt.read(before.path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["ddp", "fsdp", "zero1+bf16+acc32", "zero2", "zero2+fp16+offload", "zero3", "zero3+bf16"]
)
def test_overlap_on_many_ranks_and_deepspeed_engines(run, kind):
    assert_same(*on_ranks(2, overlapped, kind, run)[0])


def changed_under_fsdp(run):
    setup, gate = build("fsdp", 0), Gate()
    slow_down_copies(setattr, gate)
    future = shardckpt.save_async(setup.target, run, overlap=True)
    with torch.no_grad():
        setup.module.up.weight.mul_(2)
    gate.opened.set()
    return str(future.exception())


def test_a_change_to_a_dtensor_before_the_fence_fails_the_save(run):
    assert all("model.up.weight changed" in message for message in on_ranks(2, changed_under_fsdp, run))


@pytest.mark.parametrize("variable", ["LOCAL_WORLD_SIZE", "LOCAL_SIZE", "SLURM_NTASKS_PER_NODE"])
def test_the_ranks_of_a_host_share_the_default_budget(run, session, monkeypatch, small_shards, variable):
    monkeypatch.setattr("shardckpt.host.machine.host_memory", lambda: 8_000_000)
    monkeypatch.setenv(variable, "4")
    shardckpt.save_async(tensors(0, count=10), run).result()
    assert 250_000 < sum(len(buffer.view) for buffer in session.workspace.snapshot) <= 500_000
