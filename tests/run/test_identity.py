"""Which checkpoints are a run's own, beside copies, branches, stale marks and other jobs."""

import shutil

import pytest
import torch
from support.disk import Disk
from support.runs import fill, in_the_fallback, overlap, state, steps
from torch import nn

import shardckpt


@pytest.fixture
def folders(tmp_path):
    return [tmp_path / name for name in ("a", "b", "spare")]


def test_a_copy_in_a_fallback_is_not_another_run_s(folders):
    a, b, spare = folders
    fill(a, 50)
    copied = shardckpt.copy(a, spare).path
    assert shardckpt.resume(state(), b, fallback=spare) == 0
    fill(b, 1, 2, fallback=spare, keep=1)
    fill(a, 51, 52, fallback=spare, keep=1)
    assert copied.exists()


def test_a_run_that_has_lost_its_folder_goes_on_from_its_copy_and_leaves_that(folders):
    a, _, spare = folders
    fill(a, 50)
    copied = shardckpt.copy(a, spare).path
    shutil.rmtree(a)
    assert shardckpt.resume(state(), a, fallback=spare) == 50
    fill(a, 51, 52, fallback=spare, keep=1)
    assert copied.exists() and shardckpt.resume(state(), a, fallback=spare) == 52


@pytest.mark.parametrize("branch", [shardckpt.copy, shutil.copytree])
def test_a_run_and_its_branch_keep_to_their_own_in_a_fallback(folders, monkeypatch, branch):
    a, b, spare = folders
    fill(a, 1)
    branch(a, b)
    in_the_fallback(a, spare, 50, monkeypatch)
    assert shardckpt.resume(state(), b, fallback=spare) == 1
    in_the_fallback(b, spare, 2, monkeypatch, keep=1)
    fill(b, 3, fallback=spare, keep=1)
    assert [shardckpt.resume(state(), run, fallback=spare) for run in (a, b)] == [50, 3]


def test_a_run_that_was_moved_keeps_what_it_has_in_its_fallback(folders, monkeypatch):
    a, b, spare = folders
    fill(a, 1)
    in_the_fallback(a, spare, 50, monkeypatch)
    a.rename(b)
    assert shardckpt.resume(state(), b, fallback=spare) == 50
    fill(a, 7)
    assert shardckpt.resume(state(), b, fallback=spare) == 50


def test_a_backup_takes_the_run_that_was_restored_from_it(folders):
    a, _, backup = folders
    for step in (1, 2, 3):
        fill(a, step)
        shardckpt.copy(a, backup)
    shutil.rmtree(a)
    shardckpt.copy(backup, a, step=1)
    for step in (7, 8):
        fill(a, step)
        shardckpt.copy(a, backup)
        assert shardckpt.resume(state(), backup) == step
    assert shardckpt.copy(a, backup, step=7).bytes_written == 0 and steps(backup) == [1, 2, 3, 7, 8]


@pytest.mark.parametrize("reason", ["best", "finite", "full"])
def test_K10_a_stale_mark_costs_no_checkpoint_its_place(run, reason):
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2))
    (shardckpt.save(model, run, step=1, metrics={"loss": 0}).path / "incomplete").touch()
    model[1].weight.data.fill_(float("nan") if reason == "finite" else 1)
    options = {"keep_best": "min:loss" if reason == "best" else None, "trainable_only": reason == "full"}
    for step in (2, 3, 4):
        shardckpt.save(model, run, step=step, metrics={"loss": 1}, keep=1, **options)
    assert steps(run) == [1, 4]


@pytest.mark.parametrize("earlier", [(), (1,)])
def test_pruning_goes_on_after_two_jobs_have_overlapped(earlier):
    run = (disk := Disk()) / "run"
    fill(run, *earlier)
    overlap(disk, lambda: fill(run, 3), lambda: fill(run, 2))
    with pytest.raises(shardckpt.UsageError, match="Cannot tell the newest"):
        shardckpt.resume(state(), run)
    fill(run, 4, 5, 6, keep=2)
    assert (
        shardckpt.resume(back := state(), run) == 6 and steps(run) == [5, 6] and torch.equal(back["w"], state(6)["w"])
    )
