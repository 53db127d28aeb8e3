"""Checkpointer on several ranks, with real signals."""

import os
import random
import signal
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
from support.files import ROOT
from support.ranks import free_port, on_ranks
from support.runs import state, steps
from support.setups import build, tokens

import shardckpt


def unbroken_losses(kind, count):
    return build(kind, 0).train(range(count))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ddp", "fsdp", "zero2"])
def test_a_job_under_torchrun_is_preempted_and_goes_on_bit_for_bit(tmp_path, kind):
    def launch():
        options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        job = ["-m", "support.preempted_job", kind, tmp_path, "100"]
        path = os.pathsep.join(filter(None, (str(ROOT / "tests"), os.environ.get("PYTHONPATH"))))
        return subprocess.Popen(
            [sys.executable, "-m", "torch.distributed.run", *options, *job], env={**os.environ, "PYTHONPATH": path}
        )

    first, losses = launch(), tmp_path / "losses"
    while first.poll() is None and not (losses.exists() and losses.read_text().count("\n") > 3):
        time.sleep(0.02)
    first.send_signal(signal.SIGTERM)
    first.wait()
    assert steps(tmp_path / "run") == [stopped := losses.read_text().count("\n")] and stopped < 100
    assert launch().wait() == 0 and steps(tmp_path / "run") == [stopped, 100]
    expected = on_ranks(2, unbroken_losses, kind, 100)[0]
    assert losses.read_text().splitlines() == [f"{step} {loss!r}" for step, loss in enumerate(expected)]


def until_preempted(run, options, signalled, pace):
    """The steps at which saves began, and that of the stop."""
    rank, began = dist.get_rank(), []
    chance = random.Random(rank)
    with pytest.raises(shardckpt.Preempted) as raised, shardckpt.Checkpointer(state(), run, **options) as checkpoints:
        started = time.monotonic()
        for step in range(1, 10**9):
            time.sleep(chance.random() * pace * (rank + 1))
            if pace == 0:
                dist.barrier()
            if rank == signalled and time.monotonic() > started + 1.5:
                os.kill(os.getpid(), signal.SIGTERM)
            began += [step] * checkpoints.step(step)
    return began, raised.value.step


@pytest.mark.parametrize("pace", [0, 0.002, 0.2], ids=["in step", "drifting apart", "slow"])
def test_all_save_and_stop_at_the_same_steps(run, pace):
    first, *others = on_ranks(3, until_preempted, run, {"every": "200ms"}, 1, pace)
    assert others == [first, first] and first[0] and steps(run) == [*first[0], first[1]]


def stopped_by(run, deadline_seconds):
    end = time.time() + deadline_seconds
    stop = until_preempted(run, {"every": 50, "deadline": end}, None, 0.005)[1]
    return stop, end - time.time()


@pytest.mark.slow
def test_all_stop_before_the_deadline(run):
    (stop, left), (other_stop, _) = on_ranks(2, stopped_by, run, 6)
    assert stop == other_stop == steps(run)[-1] and 0 < left < 4


def without_the_other_rank(run, file):
    with shardckpt.Checkpointer(state(), run, every="1h") as checkpoints:
        while dist.get_rank() and not file.exists():
            time.sleep(0.01)
        assert not any(checkpoints.step(step) for step in range(1, 1000))
        file.touch()


def test_with_nothing_due_no_rank_waits_for_another(run, tmp_path):
    on_ranks(2, without_the_other_rank, run, tmp_path / "first is done")


def signalled_after_the_other_has_left(run):
    with shardckpt.Checkpointer(state(), run) as checkpoints:
        if dist.get_rank():
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.6)
        return [checkpoints.step(step) for step in (1, 2)]


def test_a_signal_after_another_rank_s_last_step_hangs_nobody(run):
    assert on_ranks(2, signalled_after_the_other_has_left, run) == [[False, False]] * 2


def stopped_in_mid_accumulation(run, framework):
    if framework == "deepspeed":
        target = build("zero2+accumulate", 0).engine

        def micro_step():
            target.backward(target(tokens(0, 0)))
            target.step()
    else:
        target = pytest.importorskip("accelerate").Accelerator(cpu=True, gradient_accumulation_steps=2)
        model = target.prepare(torch.nn.Linear(2, 2))

        def micro_step():
            with target.accumulate(model):
                target.backward(model(torch.ones(2)).sum())

    with pytest.raises(shardckpt.Preempted) as raised, shardckpt.Checkpointer(target, run) as checkpoints:
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(1)
        for step in range(1, 99):
            micro_step()
            checkpoints.step(step)
    return raised.value.step


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["deepspeed", "accelerate"])
def test_it_waits_for_the_end_of_an_accumulation(run, framework):
    assert on_ranks(2, stopped_in_mid_accumulation, run, framework) == [2, 2]


def slow_steps_until_the_stop(run):
    with pytest.raises(shardckpt.Preempted) as raised, shardckpt.Checkpointer(state(), run) as checkpoints:
        for step in range(1, 5100):
            if step == 5000 and dist.get_rank():
                os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.2 * (step >= 5000))
            checkpoints.step(step)
    return raised.value.step - 5000


def test_quick_steps_before_a_signal_do_not_put_off_the_stop(run):
    assert max(on_ranks(2, slow_steps_until_the_stop, run)) < 15
