"""Calls beside a pending save, from its callbacks, at exit and under a signal."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from support.callbacks import Gate
from support.ranks import in_new_process, on_ranks
from support.runs import fill, state, steps

import shardckpt

SEES_THE_STEP = {
    "read": lambda run, _: shardckpt.read(run)["w"][0].item(),
    "verify": lambda run, _: len(shardckpt.verify(run).checked),
    "diff": lambda run, _: len(shardckpt.diff(run, run / "step-00000001")) + 1,
    "copy": lambda run, out: shardckpt.copy(run, out).step,
    "convert": lambda run, out: shardckpt.convert(run, out).step,
    "pin": lambda run, _: int(shardckpt.pin(run).name[-1]),
    "prune": lambda run, _: len(shardckpt.prune(run, keep=1, dry_run=True)) + 1,
}


@pytest.mark.parametrize("call", SEES_THE_STEP)
def test_a_call_waits_for_the_pending_save_to_its_run_alone(run, tmp_path, call):
    fill(run, 1)
    fill(other := tmp_path / "other", 1)
    (tmp_path / "link").symlink_to(run)
    shardckpt.save_async(state(2), run, step=2, progress=(gate := Gate()))
    assert SEES_THE_STEP[call](other, tmp_path / "first") == 1 == shardckpt.checkpoints(run)[-1].step
    threading.Timer(0.1, gate.opened.set).start()
    assert SEES_THE_STEP[call](tmp_path / "link", tmp_path / "second") == 2


@pytest.mark.parametrize("save", [shardckpt.save, shardckpt.save_async])
def test_from_a_callback_readers_run_at_once_and_the_rest_raise(run, tmp_path, small_shards, save):
    fill(run, 1)
    seen = []

    def callback(*_):
        if not seen:
            seen.extend(call(run, tmp_path / name) for name, call in SEES_THE_STEP.items())
            for call in (lambda: fill(run, 3), lambda: shardckpt.load(state(), run), shardckpt.wait):
                with pytest.raises(shardckpt.UsageError, match="wait for itself"):
                    call()

    save({"w": torch.ones(300_000)}, run, step=2, progress=callback)
    shardckpt.wait()
    assert seen == [1] * len(SEES_THE_STEP) and steps(run) == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("before", ["", "s.save(w, 'warm');"])
def test_saves_from_atexit(tmp_path, before):
    saves = "atexit.register(lambda: (s.save(w, 'a', step=1), s.save_async(w, 'a', step=2, overlap=True)))"
    code = f"import atexit, torch, shardckpt as s; w = torch.nn.Linear(5000, 5000); {before} {saves}"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert steps(tmp_path / "a") == [1, 2] and shardckpt.verify(tmp_path / "a").ok


def test_no_bare_os_error_leaves_a_call(tmp_path, monkeypatch):
    fill(tmp_path / "run", 1)
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    calls = [shardckpt.read, shardckpt.verify, shardckpt.checkpoints, shardckpt.prune, shardckpt.pin, shardckpt.unpin]
    calls += [
        lambda path, call=call: call(state(), path) for call in (shardckpt.save, shardckpt.load, shardckpt.resume)
    ]
    calls += [lambda path: shardckpt.save_async(state(), path).result()]
    for call in (shardckpt.copy, shardckpt.convert, shardckpt.diff):
        calls += [lambda path, c=call: c(path, tmp_path / "run"), lambda path, c=call: c(tmp_path / "run", path)]
    for path in ("relative", tmp_path / "loop", tmp_path / ("x" * 300), tmp_path / "run/step-00000001/manifest/x"):
        for call in calls:
            with pytest.raises(shardckpt.ShardckptError):
                call(path)


def reuses_where_it_can(root):
    rank = dist.get_rank()
    part = shardckpt.sharded(torch.full((4,), float(rank)), shape=[8], offset=[4 * rank])
    shardckpt.save({"t": part}, root / "first")
    reused = []
    for number, other in enumerate((root / "absent", root / "loop", None)):
        for blind in (0, 1):
            source = other if rank == blind else root / "first"
            reused.append(shardckpt.save({"t": part}, root / f"{number}{blind}", reuse_from=source).bytes_reused > 0)
            assert shardckpt.read(root / f"{number}{blind}")["t"].sum() == 4
    return reused


def test_reuse_from_where_only_some_ranks_see_it(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    assert on_ranks(2, reuses_where_it_can, tmp_path) == [[False, True] * 3] * 2


def signalled_with_its_workers(run, kind):
    from torchdata.stateful_dataloader import StatefulDataLoader

    kinds = {"torch": torch.utils.data.DataLoader, "torchdata": StatefulDataLoader, "ours": shardckpt.DataLoader}
    batches = kinds[kind](torch.zeros(300, 4), num_workers=2, multiprocessing_context="fork", persistent_workers=True)
    with shardckpt.Preemption() as preemption:
        for step, _ in enumerate(batches):
            if step == 3:  # from outside, to the whole process group, as torchrun does
                code = f"import os; os.killpg({os.getpgid(0)}, {int(signal.SIGTERM)})"
                subprocess.run([sys.executable, "-c", code], start_new_session=True, check=True)
                time.sleep(0.2)
            if step > 12 and preemption.requested():  # more batches than were prefetched
                shardckpt.save(state(), run, step=step)
                break
    for worker in (workers := multiprocessing.active_children()):
        worker.terminate()  # as multiprocessing does at exit
        worker.join(20)
    return [worker.exitcode for worker in workers]


@pytest.mark.parametrize("kind", ["torch", "torchdata", "ours"])
def test_preemption_outlives_a_signal_that_also_hits_the_loader_s_workers(run, kind):
    assert in_new_process(signalled_with_its_workers, run, kind) == [0, 0] and steps(run) == [13]
