"""An evaluator beside a run."""

import os
import signal
import threading
import time

import pytest
import torch
from support.files import flip, names
from support.ranks import in_new_process, on_ranks
from support.runs import fill, state, steps

import shardckpt
from shardckpt.conversion.verify import check_stock
from shardckpt.run import readers
from shardckpt.run.trainer.output import OutputDir


def test_it_waits_for_the_run_yields_the_newest_and_ends(run):
    threading.Timer(0.2, fill, (run, 1)).start()
    seen = []
    for checkpoint in shardckpt.follow(run, timeout=2):
        seen.append(checkpoint.step)
        if checkpoint.step == 1:
            fill(run, 2, 3)
    assert seen == [1, 3] and [each.step for each in shardckpt.follow(run, timeout=0)] == [3]


@pytest.mark.parametrize("is_a_trainer_s", [False, True])
def test_E1_what_it_has_yielded_stays_until_the_next_is_asked_for(run, is_a_trainer_s):
    place = OutputDir(str(run), check_stock) if is_a_trainer_s else run
    fill(place, 1)
    held = next(following := shardckpt.follow(run))
    in_new_process(shardckpt.pin, run), shardckpt.unpin(run)
    fill(place, 2, 3, keep=1)
    assert steps(run) == [1, 3] and shardckpt.load(state(), held.path).step == 1
    assert next(following).step == 3
    fill(place, 4, keep=1)
    following.close()
    assert steps(run) == [3, 4]
    fill(place, 5, keep=1)
    assert steps(run) == [5]


def dies_while_it_reads(run):
    for _ in shardckpt.follow(run):
        os.kill(os.getpid(), signal.SIGKILL)


def test_or_until_its_process_has_gone(run):
    fill(run, 1)
    on_ranks(0, dies_while_it_reads, run, dying=[0])
    fill(run, 2, keep=1)
    assert names(run) == ["step-00000002"]


def test_a_reader_keeps_showing_that_it_lives(run, monkeypatch):
    monkeypatch.setattr(readers, "_RENEWAL_SECONDS", 0.01)
    (path,) = fill(run, 1)
    for _ in shardckpt.follow(run, timeout=0):
        first = next(path.glob("reader-*"))
        while first.exists():
            time.sleep(0.01)
        assert list(path.glob("reader-*"))
    assert not list(path.glob("reader-*"))


def score(run, step, loss):
    shardckpt.add_metrics(run, step=step, metrics={"loss": loss})


def test_E2_later_metrics_count_everywhere_and_in_another_process(run, tmp_path):
    options = {"keep": 2, "keep_best": "min:loss"}
    fill(run, 1, 2, metrics={"lr": 3}, **options)
    for loss in (9, 0.1):
        in_new_process(score, run, 1, loss)
    score(run, 2, 0.5)
    fill(run, 3, 4, 5, **options)
    assert steps(run) == [1, 4, 5] and shardckpt.load(state(), run, step="min:loss").step == 1
    for carry in (shardckpt.copy, shardckpt.convert):
        carry(run, tmp_path / carry.__name__, step=1)
        assert shardckpt.checkpoints(tmp_path / carry.__name__)[0].metrics == {"lr": 3, "loss": 0.1}


def test_a_damaged_score_is_reported_and_costs_no_checkpoint(run):
    (path,) = fill(run, 1)
    score(run, 1, 0.1)
    flip(next(path.glob("metrics-*")))
    fill(run, 2, keep_best="min:loss")
    assert steps(run) == [1, 2] and "add its metrics again" in shardckpt.verify(run).findings[0].problem


def test_a_score_for_a_checkpoint_that_is_gone_is_refused(run):
    fill(run, 1, 2, keep=1)
    with pytest.raises(shardckpt.NotFoundError):
        score(run, 1, 0.1)


def followed_by_a_slow_rank_too(run):
    seen, rank = [], torch.distributed.get_rank()
    fill(run, 1)
    for checkpoint in shardckpt.follow(run, timeout=0.2):
        if checkpoint.step == 1 and rank == 0:
            fill(run, 2, alone=True, keep=1)
        time.sleep(0.3 * rank)
        seen.append((checkpoint, shardckpt.load(state(), checkpoint.path, alone=True).step))
    return seen


def test_all_ranks_of_an_evaluator_get_the_same(run):
    first, second = on_ranks(2, followed_by_a_slow_rank_too, run)
    assert first == second and [step for _, step in first] == [1, 2]
