"""Ctrl-C at each point where a thread is started or waited for."""

import gc
import itertools
import os
import signal
import threading
import time
import weakref
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from support.interrupts import is_interrupted
from support.ranks import in_new_process
from torch.optim.optimizer import _global_optimizer_pre_hooks

import shardckpt
from shardckpt.host.buffers import SlotPool
from shardckpt.host.workers import run_parallel
from shardckpt.shards import lazy
from shardckpt.shards.writing.live import LiveShard


def wait_for_stray_threads():
    for thread in threading.enumerate():
        if thread.name.startswith("shardckpt") and thread.is_alive():
            thread.join()


def check_commits_at_each_point(folder, options):
    """The loop that trains on after Ctrl-C, or changes something and saves once more."""
    begin_copy = LiveShard.begin_copy

    def late_copy(*arguments):
        time.sleep(0 if threading.current_thread() is threading.main_thread() else 0.01)
        return begin_copy(*arguments)

    def save_and_wait(state, run):
        shardckpt.save_async(state, run, step=0, **options)
        state["optimizer"].step()  # it has no gradient yet, and only meets the fence
        shardckpt.wait()

    LiveShard.begin_copy = late_copy
    for point in itertools.count(1):
        model, run = torch.nn.Linear(4, 4), folder / str(point)
        torch.nn.init.zeros_(model.weight)
        state = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=1), "seen": torch.zeros(4)}
        if not is_interrupted(partial(save_and_wait, state, run), point):
            return point
        state["seen"].fill_(1)
        state["optimizer"].step()
        torch.nn.init.ones_(model.weight)
        shardckpt.save(state, run, step=1)
        _global_optimizer_pre_hooks.clear()  # an idle fence may be left, and would add points without end
        wait_for_stray_threads()
        for each in shardckpt.checkpoints(run):
            if each.status != "incomplete":
                saved = shardckpt.read(each.path)
                assert (saved["seen"] == each.step).all() and (saved["model"]["weight"] == each.step).all(), point


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"memory_budget": 0}], ids=str)
def test_a_background_save_commits_the_state_at_the_call_or_nothing(tmp_path, options):
    assert in_new_process(check_commits_at_each_point, tmp_path, options) > 40


def check_threads_at_each_point(starter):
    worked = []

    def slow_work(_):
        time.sleep(0.01)
        worked.append(True)

    lazy.fill, slots = slow_work, SlotPool()
    calls = {
        "run_parallel": lambda: run_parallel([1, 2], slow_work, threads=2),
        "in_slabs": lambda: list(lazy.in_slabs([SimpleNamespace(dtype="float32", shape=(4,))], slots)),
    }
    for point in itertools.count(1):
        if not is_interrupted(calls[starter], point):
            assert worked
            return point
        worked.clear()
        wait_for_stray_threads()
        assert not worked, point


@pytest.mark.parametrize("starter", ["run_parallel", "in_slabs"])
def test_no_thread_works_on_after_the_call(starter):
    """It would write to a slot that the next save fills."""
    assert in_new_process(check_threads_at_each_point, starter) > 40


def tensors_held_after_ctrl_c():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs inherit SIG_IGN
    gc.disable()

    def work(tensor):
        if tensor == 2:
            os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.05)

    items = [torch.tensor(number) for number in range(100)]
    references = list(map(weakref.ref, items))
    with suppress(KeyboardInterrupt):
        run_parallel(items, work, threads=2)
    del items
    return sum(reference() is not None for reference in references)


def test_stopped_threads_hold_no_tensor_until_the_next_collection():
    assert in_new_process(tensors_held_after_ctrl_c) == 0


def test_the_collector_is_back_on(tmp_path, monkeypatch):
    def interrupted(disable=gc.disable):
        disable()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(gc, "disable", interrupted)
        shardckpt.save({"step": 1}, tmp_path)
    assert gc.isenabled()
