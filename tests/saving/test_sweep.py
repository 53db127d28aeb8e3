"""Fails, kills and cuts the power at every file operation. The run always holds the whole old or new checkpoint."""

import errno
from contextlib import suppress
from dataclasses import dataclass

import pytest
import torch
from support.disk import Disk, Killed
from support.trees import assert_same

import shardckpt
from shardckpt.api.session import current_session

pytestmark = pytest.mark.usefixtures("one_writer")


def state(step):
    """Three shards, of which the frozen one never changes."""
    return {
        "frozen": torch.nn.Parameter(torch.arange(50.0), requires_grad=False),
        "weight": torch.nn.Parameter(torch.full((50,), float(step))),
        "buffer": torch.full((3,), step),
    }


def save(disk, step, **options):
    return shardckpt.save(state(step), disk / "runs/a", step=step, **options)


def saved(*steps):
    disk = Disk()
    for step in steps:
        save(disk, step)
    return disk


def killed_before_an_fsync():
    """A shard of step 2 is whole in the page cache, and not on the device."""
    disk = saved(1)

    def kill(operation, path):
        if operation == "fsync":
            disk.fail(0, Killed, for_good=True)
            raise Killed

    disk.before = kill
    with suppress(Killed):
        save(disk, 2)
    return disk.after_kill()


@dataclass
class Scenario:
    prepare: object
    act: object
    old: int
    new: int
    pinned: int | None = None


SCENARIOS = {
    "first save": Scenario(Disk, lambda disk: save(disk, 1), 0, 1),
    "save with links and keep=1": Scenario(lambda: saved(1), lambda disk: save(disk, 2, keep=1), 1, 2),
    "the same step again": Scenario(lambda: saved(1), lambda disk: save(disk, 1, keep=1), 1, 1),
    "prune": Scenario(lambda: saved(1, 2), lambda disk: shardckpt.prune(disk / "runs/a", keep=1), 2, 2),
    "repeat after a crash": Scenario(killed_before_an_fsync, lambda disk: save(disk, 2, keep=1), 1, 2),
    "pin": Scenario(lambda: saved(1), lambda disk: shardckpt.pin(disk / "runs/a"), 1, 1, pinned=1),
}


def check(disk, allowed, then_save=True):
    run, target = disk / "runs/a", state(0)
    step = shardckpt.resume(target, run)
    assert step in allowed
    assert_same(target, state(step))
    assert not step or shardckpt.verify(run).ok
    if then_save:
        save(disk, 9, keep=1)
        assert_same(shardckpt.read(run), state(9), exact_types=False)
        assert [each.step for each in shardckpt.checkpoints(run) if not each.pins] == [9]


def check_acknowledged(disk, scenario):
    newest = shardckpt.checkpoints(disk / "runs/a")[-1]
    # Under a stale mark, later damage to the manifest would pass for an unfinished save.
    assert "incomplete" not in disk.list(str(newest.path))
    assert bool(newest.pins) == bool(scenario.pinned)
    check(disk, {scenario.new}, then_save=False)


def cut_the_power_everywhere(scenario, ignored_sync=None):
    """Returns the number of distinct disks that were checked, and the syncs that the scenario makes."""
    disk = scenario.prepare()
    disk.syncs, disk.ignored_sync = set(), ignored_sync
    images = disk.after_crashes_in(scenario.act)
    for image in disk.after_power_cuts():
        check_acknowledged(image, scenario)
    for image in images:
        check(image, {scenario.old, scenario.new}, then_save=ignored_sync is None)
    return len(images), disk.syncs


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_power_cut_or_kill_at_every_operation(name, record_property):
    images, _ = cut_the_power_everywhere(SCENARIOS[name])
    record_property("cases", images)
    assert images >= 2


@pytest.mark.slow
def test_removing_any_one_sync_fails_the_sweep(record_property):
    used = {name: cut_the_power_everywhere(scenario, "none")[1] for name, scenario in SCENARIOS.items()}

    def is_noticed(sync, name):
        try:
            cut_the_power_everywhere(SCENARIOS[name], sync)
        except (AssertionError, IndexError, shardckpt.ShardckptError):
            return True
        return False

    syncs = set().union(*used.values())
    record_property("cases", len(syncs))
    assert len(syncs) == 14
    assert [sync for sync in syncs if not any(is_noticed(sync, name) for name in used if sync in used[name])] == []


FAULTS = {
    "EIO once": (errno.EIO, False),
    "ESTALE for good": (errno.ESTALE, True),
    "ENOSPC once": (errno.ENOSPC, False),
    "EFBIG once": (errno.EFBIG, False),
    "Ctrl-C": (KeyboardInterrupt, False),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", SCENARIOS)
def test_a_failure_of_every_operation(name, fault, monkeypatch, record_property):
    monkeypatch.setattr("shardckpt.storage.location.BACKOFF_SECONDS", (0,))
    scenario, operations = SCENARIOS[name], []
    disk = scenario.prepare()
    disk.before = lambda *operation: operations.append(operation)
    scenario.act(disk)
    record_property("cases", len(operations))
    for at in range(len(operations)):
        disk = scenario.prepare()
        disk.fail(at, *FAULTS[fault])
        try:
            scenario.act(disk)
            allowed = {scenario.new}
        except (shardckpt.StorageError, KeyboardInterrupt):
            assert fault != "EIO once", operations[at]
            allowed = {scenario.old, scenario.new}
        disk.heal()
        check(next(disk.after_power_cuts()), allowed, then_save=False)
        current_session().workspace.trusted.revoke_all()
        check(disk, allowed)
