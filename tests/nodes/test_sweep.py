"""Kills or fails each of three machines at each change to its disk and each transfer, and then wipes any one."""

import errno
from itertools import combinations

import pytest
import torch
from support import thread_machines
from support.disk import Disk, File, Killed
from support.thread_machines import Job
from support.trees import assert_same

import shardckpt
from shardckpt.format import names

pytestmark = [pytest.mark.usefixtures("one_writer"), pytest.mark.slow]
FAULTS = {
    "killed": (Killed, True),
    "ENOSPC once": (OSError(errno.ENOSPC, "ENOSPC"), False),
    "EIO for good": (OSError(errno.EIO, "EIO"), True),
}


def state(step, rank, size):
    rows = slice(6 * rank // size, 6 * (rank + 1) // size)
    frozen = torch.nn.Parameter(torch.arange(6.0)[rows] * bool(step), requires_grad=False)
    parts = {"frozen": frozen, "rows": torch.arange(6)[rows] + step}
    return {name: shardckpt.sharded(part, shape=[6], offset=[rows.start]) for name, part in parts.items()}


def save(job, step):
    return job.run(lambda rank, local: shardckpt.save(state(step, rank, 3), local, step=step, keep=1))


def resume(rank, local):
    step = shardckpt.resume(found := state(0, rank, 2), local)
    assert_same(found, state(step, rank, 2))
    return step


def contents(disk):
    """What a resume depends on, without the names and times that differ from one save to the next."""
    return frozenset(
        (folder, "index" if name.endswith(".index") else name, bool(node.data))
        for folder, inside in disk.node("/run").entries.items()
        if not isinstance(inside, File)
        for name, node in inside.entries.items()
        if not names.parse_owner(name) and (names.MANIFEST in inside.entries or not names.is_content(name))
    )


def steps_after_a_wipe(disks, known):
    """Also after a power cut, which loses all that is not synced."""
    for images in (disks, [next(disk.after_power_cuts()) for disk in disks]):
        for pair in combinations(images, 2):
            if (key := tuple(map(contents, pair))) not in known:
                first, second = Job([disk.after_kill() for disk in reversed(pair)]).run(resume)
                assert first == second, (first, second)
                known[key] = first
            yield known[key]


@pytest.mark.parametrize("fault", FAULTS)
def test_the_whole_old_or_the_whole_new_checkpoint_is_left(fault, monkeypatch):
    thread_machines.install(monkeypatch)
    save(first := Job([Disk(), Disk(), Disk()]), 1)

    def saved_once():
        return Job([machine.disk.after_kill() for machine in first.machines])

    save(healthy := saved_once(), 2)
    known, outcomes_seen = {}, set()
    for culprit in healthy.machines:
        assert len(culprit.changes) > 40 and ("send", "") in culprit.changes
        for at, change in enumerate(culprit.changes):
            job = saved_once()
            job.machines[culprit.number].fail(at, *FAULTS[fault])
            outcomes = save(job, 2)
            alive = [each for each, machine in zip(outcomes, job.machines, strict=True) if not machine.is_dead]
            assert all(isinstance(each, shardckpt.SaveResult | shardckpt.ShardckptError) for each in alive), alive

            allowed = {2} if any(isinstance(each, shardckpt.SaveResult) for each in outcomes) else {1, 2}
            if any("Nothing was committed" in str(each) for each in outcomes):
                allowed = {1}
            disks = [machine.disk for machine in job.machines]
            found = set(steps_after_a_wipe(disks, known))
            assert found <= allowed, (culprit.number, change, outcomes)
            outcomes_seen |= found

            if at % 3 == culprit.number:
                assert [getattr(each, "step", each) for each in save(Job(disks), 3)] == [3, 3, 3], change
                assert all([each.step for each in shardckpt.checkpoints(disk / "run")] == [3] for disk in disks), change
    assert outcomes_seen == {1, 2}
