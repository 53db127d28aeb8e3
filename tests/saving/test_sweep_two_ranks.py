"""Fails or kills either of two ranks at each of its file operations and messages."""

import errno

import pytest
import torch
import torch.distributed as dist
from support import thread_ranks
from support.disk import Disk, Killed
from support.trees import assert_same

import shardckpt

pytestmark = pytest.mark.usefixtures("one_writer")
FAULTS = {
    "killed": (Killed, True),
    "Ctrl-C": (KeyboardInterrupt, False),
    "EIO once": (OSError(errno.EIO, "EIO"), False),
    "ENOSPC once": (OSError(errno.ENOSPC, "ENOSPC"), False),
    "EFBIG for good": (OSError(errno.EFBIG, "EFBIG"), True),
    "store lost": (dist.DistNetworkError("reset"), False),
}


def state(step, rank):
    frozen = torch.nn.Parameter(torch.arange(4.0) + 4 * rank, requires_grad=False)
    return {
        "frozen": shardckpt.sharded(frozen, shape=[8], offset=[4 * rank]),
        "rows": shardckpt.sharded(torch.full((3,), step + 10 * rank), shape=[6], offset=[3 * rank]),
        "position": step + rank,
    }


def whole(step):
    rows = torch.tensor([step] * 3 + [step + 10] * 3)
    return {"frozen": torch.arange(8.0), "rows": rows, "position": {0: step, 1: step + 1}}


def save(job, step):
    return job.run(lambda rank: shardckpt.save(state(step, rank), job.disk / "run", step=step, keep=1))


def saved_once(has_plan):
    job = thread_ranks.Job(Disk())
    assert [result.step for result in save(job, 1)] == [1, 1]
    return job if has_plan else thread_ranks.Job(job.disk)


def check(disk, allowed):
    found = shardckpt.read(disk / "run")
    assert found["position"][0] in allowed
    assert_same(found, whole(found["position"][0]))
    assert shardckpt.verify(disk / "run").ok


def is_swept(operation, error, has_plan):
    """A new plan adds only messages, so the file operations are swept once."""
    if operation.startswith("store"):
        return not isinstance(error, OSError)
    return has_plan and not isinstance(error, dist.DistNetworkError)


CASES = [pytest.param(True, fault, marks=pytest.mark.slow) for fault in FAULTS]
CASES += [(False, fault) for fault in ("killed", "Ctrl-C", "store lost")]


@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.parametrize("has_plan, fault", CASES)
def test_a_failure_of_either_rank_at_every_operation_and_exchange(has_plan, culprit, fault, monkeypatch):
    monkeypatch.setattr("shardckpt.storage.location.BACKOFF_SECONDS", (0,))
    thread_ranks.install(monkeypatch)
    save(healthy := saved_once(has_plan), 2)
    error, for_good = FAULTS[fault]
    operations = healthy.ranks[culprit].operations
    points = [at for at, (operation, _) in enumerate(operations) if is_swept(operation, error, has_plan)]
    assert len(points) >= 4
    for at in points:
        job = saved_once(has_plan)
        job.ranks[culprit].fail(at, error, for_good)
        outcomes = save(job, 2)
        returned = [isinstance(outcome, shardckpt.SaveResult) for outcome in outcomes]
        assert isinstance(outcomes[1 - culprit], shardckpt.SaveResult | shardckpt.ShardckptError), operations[at]
        assert returned[culprit] or isinstance(outcomes[culprit], shardckpt.ShardckptError | Killed | KeyboardInterrupt)
        assert all(returned) or fault != "EIO once", operations[at]
        if isinstance(error, OSError):
            assert all(returned) or not any(returned), operations[at]
        allowed = {2} if any(returned) else {1, 2}
        if any("Nothing was committed" in str(outcome) for outcome in outcomes):
            allowed = {1}
        check(next(job.disk.after_power_cuts()), allowed)
        check(job.disk, allowed)
        if fault == "killed":
            job = thread_ranks.Job(job.disk)
        job.ranks[culprit].fault = lambda: None
        assert [getattr(result, "step", result) for result in save(job, 3)] == [3, 3], operations[at]
        check(job.disk, {3})
        assert [each.step for each in shardckpt.checkpoints(job.disk / "run")] == [3], operations[at]


def test_a_rank_that_is_looking_for_the_folder_hears_of_an_interrupt_at_once(monkeypatch):
    thread_ranks.install(monkeypatch)
    job = thread_ranks.Job(Disk())
    first, second = job.ranks

    def interrupt():
        if first.operations[-1][1].endswith(".safetensors"):
            raise KeyboardInterrupt

    def lag():
        """It takes the order to write only once the first rank has gone."""
        is_claimed = any("owner-" in path for _, path in first.operations)
        while is_claimed and second.operations[-1][0] == "store get" and not first.has_left:
            second.pause()

    first.fault, second.fault = interrupt, lag
    assert "Rank 0 was interrupted" in str(save(job, 1)[1])
    assert 0 < sum("owner-" in path for _, path in second.operations) < 5
