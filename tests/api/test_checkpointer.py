"""Checkpointer in one process."""

import errno
import logging
import multiprocessing
import os
import pickle
import signal
import time
from datetime import datetime, timedelta
from types import SimpleNamespace

import pytest
from support.callbacks import Gate
from support.runs import fill, state, steps

import shardckpt
from shardckpt.api.checkpointer import alarm, checkpointer, durations, saves
from shardckpt.storage.local import LocalStorage


@pytest.fixture
def clock(monkeypatch):
    """It moves only when a test moves it."""
    clock = SimpleNamespace(now=0.0, time=lambda: 2e9)
    clock.monotonic = lambda: clock.now
    for module in (alarm, checkpointer, durations, saves):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.delenv("SLURM_JOB_END_TIME", raising=False)
    return clock


def saved_steps(run, until, each_step=lambda step: None, **options):
    with shardckpt.Checkpointer(state(), run, **options) as checkpoints:
        began = []
        for step in range(checkpoints.start + 1, until + 1):
            each_step(step)
            began += [step] * checkpoints.step(step)
    return began


def taking(clock, seconds):
    def each_step(_):
        shardckpt.wait()
        clock.now += seconds

    return each_step


def test_by_steps_with_the_last_and_those_to_keep(run):
    assert saved_steps(run, 11, every=4, keep_every=5, keep=1) == [4, 5, 8, 10] and steps(run) == [5, 10]
    with shardckpt.Checkpointer(back := state(7), run, every=4, until=15) as checkpoints:
        assert checkpoints.start == 10 and back["w"].eq(0).all()
        found = [checkpoints.step(step) for step in (10, 11, 13, 13, 14, 15, 15)]
        assert found == [False, False, True, False, False, True, False]
        assert checkpoints.step(15, force=True, metrics={"loss": 1})
    assert shardckpt.checkpoints(run)[-1].metrics == {"loss": 1}


@pytest.mark.parametrize("every", ["1min30s", "1.5 min", "90s", timedelta(seconds=90)])
def test_by_time(run, clock, every):
    assert saved_steps(run, 10, taking(clock, 30), every=every) == [3, 6, 9]


@pytest.mark.parametrize("blocked, expected", [(0.01, [6, 12, 18, 24, 30]), (1.95, [6, 26])])
def test_auto_keeps_the_blocked_time_under_a_hundredth(run, clock, monkeypatch, blocked, expected):
    def save_async(*arguments, **options):
        clock.now += blocked
        return shardckpt.save_async(*arguments, **options)

    monkeypatch.setattr(checkpointer, "save_async", save_async)
    monkeypatch.setattr(alarm.Alarm, "note_end", lambda self, *_: setattr(self, "is_busy", False))
    assert saved_steps(run, 30, taking(clock, 10.001)) == expected


def test_one_that_is_due_by_time_waits_for_the_last_and_blocks_nothing(run, clock):
    def each_step(step):
        clock.now += 1
        if step == 4:
            gate.opened.set()
            shardckpt.wait()

    assert saved_steps(run, 4, each_step, every="1s", progress=(gate := Gate())) == [1, 4]


def test_a_signal_saves_and_raises_and_the_handler_is_put_back(run):
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(shardckpt.Preempted) as raised:
        saved_steps(run, 9, lambda step: step == 3 and os.kill(os.getpid(), signal.SIGTERM))
    assert (raised.value.code, pickle.loads(pickle.dumps(raised.value)).step) == (143, 3)
    assert steps(run) == [3] and signal.getsignal(signal.SIGTERM) is before


def test_a_signal_at_the_last_step_lets_the_job_end_well(run):
    with shardckpt.Checkpointer(state(), run, until=1) as checkpoints:
        os.kill(os.getpid(), signal.SIGTERM)
        assert checkpoints.step(1)
    assert steps(run) == [1]


@pytest.mark.parametrize("deadline", ["1h", timedelta(hours=1), 2e9 + 3600, datetime.fromtimestamp(2e9 + 3600), None])
def test_it_stops_in_time_for_the_deadline(run, clock, monkeypatch, deadline):
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(2e9) + (99999 if deadline else 3600)))
    with pytest.raises(shardckpt.Preempted):
        saved_steps(run, 99, taking(clock, 100), every=10, deadline=deadline)
    assert clock.now == 3400 and steps(run)[-1] == 34


@pytest.fixture
def full_at(monkeypatch):
    """The steps whose saves find the disk full."""
    failing, write = set(), LocalStorage.write

    def unless_full(storage, path, data):
        if len(data) and any(f"step-{step:08d}" in path for step in failing):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(storage, path, data)

    monkeypatch.setattr(LocalStorage, "write", unless_full)
    return failing


def test_a_failed_save_is_tried_again_at_the_next(run, full_at, caplog):
    full_at.update((1, 2, 4, 5))
    saved_steps(run, 6, every=1)
    assert steps(run) == [3, 6] and caplog.text.count("the disk is full") == 4


def test_three_in_a_row_raise_at_once(run, full_at):
    full_at.update((10, 20, 30))
    seen = []
    with pytest.raises(shardckpt.NoSpaceError):
        saved_steps(run, 99, lambda step: seen.append(step) or shardckpt.wait(), every=10)
    assert seen[-1] == 31


@pytest.mark.parametrize("is_preempted", [False, True])
def test_and_so_does_the_last(run, full_at, is_preempted):
    full_at.add(2)
    with pytest.raises(shardckpt.NoSpaceError):
        saved_steps(run, 2, lambda step: is_preempted and step == 2 and os.kill(os.getpid(), signal.SIGTERM), every=1)


def test_leaving_saves_nothing_and_hides_no_other_error(run, full_at):
    full_at.add(2)
    with pytest.raises(ZeroDivisionError):
        saved_steps(run, 9, lambda step: 1 / (step - 4), every=2)
    assert not steps(run)


@pytest.mark.parametrize(
    "options",
    [{"every": each} for each in ("10", "10 parsecs", "0s", "-1s", "", 0, 1.5, True, None, timedelta())]
    + [{"deadline": 3600}, {"deadline": "soon"}, {"until": "9"}, {"keep_best": "loss"}],
    ids=repr,
)
def test_a_wrong_option_is_refused_at_once(run, options):
    with pytest.raises(shardckpt.UsageError, match=next(iter(options))):
        shardckpt.Checkpointer(state(), run, **options)


def test_a_step_that_goes_back_or_comes_outside_the_block_is_refused(run):
    fill(run, 5)
    with shardckpt.Checkpointer(state(), run) as checkpoints, pytest.raises(shardckpt.UsageError, match="run.start"):
        checkpoints.step(1)
    with pytest.raises(shardckpt.UsageError, match="inside `with"):
        checkpoints.step(6)


def test_results_and_the_log_carry_the_times(run, caplog):
    caplog.set_level(logging.INFO, "shardckpt")
    slow = {"progress": lambda *_: time.sleep(0.3)}
    waited, aside = (
        shardckpt.save(state(), run, step=1, **slow),
        shardckpt.save_async(state(), run, step=2, **slow).result(),
    )
    assert waited.blocked_seconds == waited.seconds > 0.3 and 0 < aside.blocked_seconds < aside.seconds - 0.2
    assert shardckpt.load(state(), run, **slow).seconds > 0.3
    (line,) = [line for line in caplog.messages if "step 2," in line]
    assert f"blocked for {aside.blocked_seconds:.2f} s, of {aside.seconds:.2f} s in all" in line and "KiB" in line


def test_a_signal_that_came_too_late_stops_the_next_block(run):
    with shardckpt.Checkpointer(state(), run, until=1) as checkpoints:
        checkpoints.step(1)
        os.kill(os.getpid(), signal.SIGTERM)
    with pytest.raises(shardckpt.Preempted):
        saved_steps(run, 9)
    assert steps(run) == [1, 2]


def test_a_forked_child_still_ends_on_sigterm(run):
    with shardckpt.Checkpointer(state(), run):
        (child := multiprocessing.get_context("fork").Process(target=time.sleep, args=(20,))).start()
        child.terminate()
        child.join()
    assert child.exitcode == -signal.SIGTERM


def test_a_signal_on_an_epoch_s_last_batch_does_not_skip_the_end_of_that_epoch(run):
    def train(signal_at=None):
        target = {"data": (data := shardckpt.DataLoader(range(3))), "log": []}
        with shardckpt.Checkpointer(target, run) as checkpoints:
            step = checkpoints.start
            while data.epoch < 2:
                for batch in data:
                    target["log"].append(batch.item())
                    if (step := step + 1) == signal_at:
                        os.kill(os.getpid(), signal.SIGTERM)
                    checkpoints.step(step)
                target["log"].append("end")
        return target["log"]

    with pytest.raises(shardckpt.Preempted):
        train(signal_at=3)
    assert train() == [0, 1, 2, "end"] * 2


def test_a_wrong_metric_shows_at_the_first_step(run):
    with shardckpt.Checkpointer(state(), run) as checkpoints, pytest.raises(shardckpt.UsageError, match="loss"):
        checkpoints.step(1, metrics={"loss": state()["w"]})
