"""Long runs, readers beside a trainer that prunes, and paths that only look like a fresh run."""

import gc
import os
import shutil
import tracemalloc

import pytest
from support.disk import Disk
from support.files import flip, names
from support.runs import fill, state, steps

import shardckpt
from shardckpt.api import session
from shardckpt.storage.local import LocalStorage


def elsewhere(monkeypatch, call, *arguments, **options):
    """Makes the call as another process would."""
    with monkeypatch.context() as patch:
        patch.setattr(session, "_session", session.Session())
        return call(*arguments, **options)


@pytest.mark.parametrize("options", [{}, {"keep": 1, "keep_every": 2}], ids=str)
def test_a_repeated_save_does_as_much_beside_many_checkpoints_as_beside_few(options, one_writer):
    counts = []
    for size in (6, 60):
        fill(run := (disk := Disk()) / "run", *range(size), **options)
        disk.before = lambda *operation, done=(operations := []): done.append(operation)
        fill(run, size, **options)
        counts.append(len(operations))
    assert counts[0] == counts[1]


def test_memory_does_not_grow_with_the_size_of_old_manifests(run):
    values = {"x": os.urandom(1 << 20)}
    shardckpt.save(values, run)
    tracemalloc.start()
    for _ in range(12):
        shardckpt.save(values, run)
    gc.collect()
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.reset_peak()
    shardckpt.checkpoints(run)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 1 << 20 and peak < 8 << 20


def test_before_deleting_it_looks_afresh_at_the_victim(run, monkeypatch):
    fill(run, 1, 2, 3)
    elsewhere(monkeypatch, shardckpt.pin, run, step=1)
    flip(run / "step-00000002/manifest")
    fill(run, 4, keep=1)
    assert sorted(steps(run)) == [1, 2, 4]
    elsewhere(monkeypatch, shardckpt.unpin, run, step=1)
    fill(run, 5, keep=1)
    assert sorted(steps(run)) == [2, 5]


@pytest.mark.parametrize("options", [{"keep": 4}, {"keep_best": "min:loss"}], ids=str)
def test_before_deleting_it_looks_afresh_at_those_that_count(run, options):
    for step, loss in ((1, 2), (2, 1), (3, 3), (4, 4)):
        fill(run, step, metrics={"loss": loss})
    (run / "step-00000002/damaged").touch()
    fill(run, 5, metrics={"loss": 5}, **options)
    assert steps(run)[:2] == [1, 2]


def test_a_known_name_that_holds_another_checkpoint_is_noticed(run, monkeypatch):
    fill(run, 1, 2, 3)
    shutil.rmtree(run / "step-00000001")
    elsewhere(monkeypatch, fill, run, 1)
    os.utime(run, (1e9, 1e9))  # the clock may not have ticked since the last save
    fill(run, 4)
    assert [each.sequence for each in shardckpt.checkpoints(run)] == [2, 3, 4, 5]


READERS = {
    "resume": lambda run, _: shardckpt.resume(state(), run),
    "read": lambda run, _: shardckpt.read(run)["w"][0].item(),
    "copy": lambda run, out: shardckpt.copy(run, out).step,
    "convert": lambda run, out: shardckpt.convert(run, out).step,
    "diff": lambda run, _: len(shardckpt.diff(run, run)) + 1,
    "verify": lambda run, _: len((result := shardckpt.verify(run)).checked) * result.ok,
    "checkpoints": lambda run, _: sum(each.status == "committed" for each in shardckpt.checkpoints(run)),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_reader_lists_again_wherever_a_trainer_prunes_under_it(tmp_path, monkeypatch, reader):
    def interfering(method):
        def call(storage, path):
            if path.startswith(str(run)) and countdown and next(countdown[0]) == at:
                countdown.clear()
                elsewhere(monkeypatch, fill, run, 2, keep=1)
            return method(storage, path)

        return call

    countdown = []
    for name in ("names", "list", "open"):
        monkeypatch.setattr(LocalStorage, name, interfering(getattr(LocalStorage, name)))
    for at in range(100):
        fill(run := tmp_path / f"run{at}", 1)
        countdown.append(iter(range(1000)))
        assert READERS[reader](run, tmp_path / f"out{at}") in (1, 2), at
        if countdown:
            break
    assert at >= 3


def test_what_is_no_fresh_run_does_not_resume_at_zero(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fill("runs/a", 1, 2, keep=1)
    os.makedirs("runs/job")
    os.mkdir("cold")
    for link, destination in {"link": "unmounted", "cold/step-00000002": "../unmounted/x", "job": "runs/job"}.items():
        os.symlink(destination, link)
    refusals = {"runs/a/step-00000001": "pruned", "job/../a": "Through its links"}
    for path, cause in {**refusals, **dict.fromkeys(("link", "link/run/b", "cold"), "leads nowhere")}.items():
        with pytest.raises(shardckpt.ShardckptError, match=cause):
            shardckpt.resume(state(), path)
    for path in ("job", "job/new", "job/../new", "runs/save-20260101"):
        assert shardckpt.resume(state(), path) == 0
    fill("job/../a", 7)
    assert shardckpt.resume(state(), "job/../a") == 7 and names("a") == ["step-00000007"]
