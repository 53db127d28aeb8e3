"""What a save or a resume asks of the storage does not grow with files that it has no need of."""

import threading
from collections import Counter

import pytest
import torch
from support.files import names
from support.runs import fill, state, steps

import shardckpt
from shardckpt.conversion.verify import check_stock
from shardckpt.run.trainer.output import OutputDir
from shardckpt.saving.commit import history, run_view
from shardckpt.storage.local import LocalStorage


def in_many_files(value):
    return {**state(value), "large": torch.arange(1_500_000.0) + value}


@pytest.fixture
def calls(monkeypatch, small_shards):
    """The paths that the storage is asked about. A listing with sizes asks about each."""
    paths = []
    for name in ("names", "stat", "open", "is_link"):
        real = getattr(LocalStorage, name)
        monkeypatch.setattr(LocalStorage, name, lambda self, path, real=real: paths.append(path) or real(self, path))
    return paths


def most_for_one_of(folders, calls):
    counts = Counter(str(folder) for path in calls for folder in folders if f"{path}/".startswith(f"{folder}/"))
    return max(counts.values())


def test_a_resume_reads_only_the_manifests_of_older_checkpoints(run, calls):
    paths = [shardckpt.save(in_many_files(step), run, step=step).path for step in range(1, 5)]
    calls.clear()
    assert shardckpt.resume(state(), run) == 4 and len(names(paths[0])) > 10
    assert most_for_one_of(paths[:-1], calls) == 1


@pytest.mark.parametrize("keep", [None, 6])
def test_a_trainer_s_save_asks_little_about_older_checkpoints(run, calls, keep):
    for step in range(1, 10):
        calls.clear()
        shardckpt.save(in_many_files(step), OutputDir(str(run), check_stock), step=step, keep=keep)
    assert most_for_one_of([run / f"checkpoint-{step}" for step in range(4, 8)], calls) <= 3
    assert len(names(run)) == (keep or 9)


def test_a_slow_mount_gets_its_deletions_side_by_side(run, small_shards, monkeypatch):
    shardckpt.save(in_many_files(1), run, step=1)
    remove, threads = LocalStorage.remove, set()

    def slowly(storage, path):
        threads.add(threading.current_thread())
        threading.Event().wait(0.02)
        remove(storage, path)

    monkeypatch.setattr(LocalStorage, "remove", slowly)
    fill(run, 2, keep=1)
    assert len(threads) > 8 and names(run) == ["step-00000002"]


@pytest.mark.parametrize("waiting", [shardckpt.checkpoints, lambda _: shardckpt.wait(), lambda run: fill(run, 3)])
def test_a_save_does_not_wait_for_the_pruning_of_many_files(run, small_shards, monkeypatch, waiting):
    first = shardckpt.save(in_many_files(1), run, step=1).path
    monkeypatch.setattr(run_view, "MANY_FILES", 10)
    monkeypatch.setattr(history, "PATIENCE_SECONDS", 0.01)
    remove, may_go_on = LocalStorage.remove, threading.Event()
    monkeypatch.setattr(
        LocalStorage, "remove", lambda self, path: (str(first) not in path or may_go_on.wait(60)) and remove(self, path)
    )
    fill(run, 2, keep=1)
    assert first.exists()
    threading.Timer(0.05, may_go_on.set).start()
    waiting(run)
    assert not first.exists() and steps(run)[0] == 2
