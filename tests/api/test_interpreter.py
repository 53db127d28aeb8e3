"""The settings of Python's that a call changes are as they were once it has ended."""

import gc
import os
import sys
import weakref

import pytest
import torch

import shardckpt
from shardckpt.host.interpreter import unhindered


@pytest.fixture(params=[0.005, 0.0123, 1e-7])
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


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_worker_that_is_forked_during_a_call_has_the_usual_settings(run, interval):
    statuses = []

    class Loader:
        def state_dict(self):
            if not (child := os.fork()):
                os._exit((sys.getswitchinterval(), gc.isenabled()) != (interval, True))
            statuses.append(os.waitpid(child, 0)[1])
            return {}

        def load_state_dict(self, state):
            pass

    shardckpt.save({"loader": Loader()}, run)
    assert set(statuses) == {0}


def test_the_collector_is_on_after_one_call_has_ended_just_as_another_began(monkeypatch):
    first, ask = unhindered(), gc.isenabled
    first.__enter__()

    def ask_and_let_the_first_end():
        answer = ask()
        first.__exit__(None, None, None)
        return answer

    with monkeypatch.context() as patch:
        patch.setattr(gc, "isenabled", ask_and_let_the_first_end)
        with unhindered():
            pass
    is_enabled = gc.isenabled()
    gc.enable()
    assert is_enabled


@pytest.mark.parametrize("call", [shardckpt.save, shardckpt.save_async, shardckpt.load, shardckpt.resume])
def test_no_call_leaves_the_state_to_the_collector(run, call):
    model = torch.nn.Linear(2, 2)
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters()), "memory": bytes(1 << 20)}
    shardckpt.save(state, run, step=1)
    weight = weakref.ref(model.weight)
    gc.collect()
    gc.disable()
    try:
        call(state, run, step=1)
        shardckpt.wait()
        del model, state
        assert weight() is None
    finally:
        gc.enable()
