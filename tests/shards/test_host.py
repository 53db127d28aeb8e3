"""Threads and slots."""

import os

import pytest
import torch
from support import mounts
from support.ranks import in_new_process

import shardckpt
from shardckpt.host import buffers, machine
from shardckpt.storage import linux
from shardckpt.storage.location import locate


def on_a_machine_with(monkeypatch, cores, allowed):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(allowed))
    monkeypatch.setattr("os.cpu_count", lambda: cores)
    for limit in ("cpu_limit", "cpu_count"):
        monkeypatch.setattr(machine.cgroups, limit, lambda: None)


def test_cores_that_a_launcher_has_divided_are_not_divided_again(monkeypatch):
    on_a_machine_with(monkeypatch, 128, allowed=16)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert machine.threads() == 16
    monkeypatch.setattr(machine.cgroups, "cpu_count", lambda: 16)  # a container, whose ranks share those
    assert machine.threads() == 4


@pytest.mark.parametrize(
    "variables, ranks",
    [
        ({"STEP_TASKS_PER_NODE": "8(x2)", "TASKS_PER_NODE": "1(x2)"}, 8),
        ({"TASKS_PER_NODE": "3(x2),2", "NODEID": "1"}, 3),
        ({"TASKS_PER_NODE": "3(x2),2", "NODEID": "2"}, 2),
        ({"TASKS_PER_NODE": "2,4"}, 4),
        ({"NTASKS_PER_NODE": "5"}, 5),
    ],
)
def test_slurm_s_ranks_share_the_node_s_memory(monkeypatch, variables, ranks):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert machine.memory_budget() == machine.host_memory() // 4 // ranks


@pytest.mark.parametrize(
    "cores, ranks, expected", [(2, 1, (4, 3)), (16, 1, (16, 8)), (96, 8, (12, 6)), (224, 8, (16, 8))]
)
def test_threads_follow_the_cores_of_a_rank(monkeypatch, cores, ranks, expected):
    on_a_machine_with(monkeypatch, cores, cores)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert (machine.threads(), machine.threads(in_background=True)) == expected


def test_reading_and_writing_share_their_slots(run, monkeypatch, small_shards):
    made, make = [], buffers.Buffer.__init__
    monkeypatch.setattr(buffers.Buffer, "__init__", lambda buffer, size: made.append(size) or make(buffer, size))
    state = {"t": torch.randn(3_000_000)}
    for compress in (False, True):
        shardckpt.save(state, run, compress=compress)
        shardckpt.load(state, run, check_first=False)
        assert shardckpt.verify(run).ok
    assert set(made) == {buffers.SLOT_BYTES} and len(made) <= machine.threads()


def cached_for_another_user(path):
    descriptor = os.open(path, os.O_RDONLY)
    os.seteuid(65534)
    linux.drop_cached(descriptor)
    cold = linux.is_cached(descriptor, 0, 1 << 20)
    os.read(descriptor, 1 << 20)
    warm = linux.is_cached(descriptor, 0, 1 << 20)
    os.seteuid(0)
    return cold, warm


@pytest.mark.system
def test_another_user_s_file_is_not_taken_for_cached(tmp_path):
    with mounts.mounted(tmp_path / "mount", "-o", "loop", mounts.image(tmp_path / "image", "ext4", 16)) as folder:
        locate(folder / "file").write(bytes(1 << 20))
        assert in_new_process(cached_for_another_user, folder / "file") == (False, True)
