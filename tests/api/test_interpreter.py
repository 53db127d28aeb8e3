"""The settings of Python's that a call changes are as they were once it has ended."""

import gc
import sys

import pytest
import torch

import shardckpt


@pytest.fixture(params=[0.005, 0.0123])
def interval(request):
    before = sys.getswitchinterval()
    sys.setswitchinterval(request.param)
    yield sys.getswitchinterval()
    sys.setswitchinterval(before)


def test_the_wait_for_the_gil_is_short_only_during_a_call(run, interval):
    state, seen, threads = {"weight": torch.rand(1 << 23)}, [], torch.get_num_threads()
    note = {"progress": lambda *_: seen.append(sys.getswitchinterval())}
    shardckpt.save_async(state, run, **note)
    shardckpt.wait()
    shardckpt.load({"weight": state["weight"].double()}, run, **note)
    with pytest.raises(shardckpt.MismatchError):
        shardckpt.load(torch.nn.Linear(1, 1), run)
    assert seen and max(seen) < 1e-4
    assert (sys.getswitchinterval(), gc.isenabled(), torch.get_num_threads()) == (interval, True, threads)


def test_an_interval_that_the_program_sets_meanwhile_stays(run, interval):
    shardckpt.save({"weight": torch.rand(10)}, run, progress=lambda *_: sys.setswitchinterval(0.25))
    assert sys.getswitchinterval() == 0.25
