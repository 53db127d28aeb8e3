"""Limits on a parent group, in trees laid out as Slurm, Kubernetes and Docker have them."""

import os

import pytest

from shardckpt.host import machine
from shardckpt.storage import cgroups

GIB = 1 << 30
V1_UNLIMITED = 9223372036854771712
V2 = "35 24 0:30 {root} {at} rw,nosuid shared:9 - cgroup2 cgroup2 rw,nsdelegate"
V1 = """\
36 27 0:32 {root} {at}/cpuset rw - cgroup cgroup rw,cpuset
37 27 0:33 {root} {at}/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct
38 27 0:34 {root} {at}/memory rw - cgroup cgroup rw,memory
39 27 0:35 / {at}/unified rw - cgroup2 cgroup2 rw"""
# The mounts, which group they show, this process's groups, and the files. Each allows 2 GiB and 4.5 cores.
TREES = {
    "Slurm, version 2": (
        V2,
        "/",
        "0::/slurm/job_7/step_0/task_0",
        {
            "slurm/memory.max": 8 * GIB,
            "slurm/job_7/memory.max": 2 * GIB,
            "slurm/job_7/step_0/cpu.max": "450000 100000",
            "slurm/job_7/step_0/task_0/memory.max": "max",
            "slurm/job_7/step_0/task_0/cpu.max": "max 100000",
            "slurm/job_8/memory.max": GIB,
        },
    ),
    "Slurm, version 1": (
        V1,
        "/",
        "5:cpuset:/\n4:memory:/job:7/task_0\n2:cpu,cpuacct:/job/task\n0::/",
        {
            "memory/job:7/memory.limit_in_bytes": 2 * GIB,
            "memory/job:7/task_0/memory.limit_in_bytes": V1_UNLIMITED,
            "cpu,cpuacct/job/cpu.cfs_quota_us": 225000,
            "cpu,cpuacct/job/cpu.cfs_period_us": 50000,
            "cpu,cpuacct/job/task/cpu.cfs_quota_us": -1,
            "cpu,cpuacct/job/task/cpu.cfs_period_us": 100000,
        },
    ),
    "a container's own namespace": (
        V2,
        "/",
        "0::/",
        {"memory.max": 3 * GIB, "memory.high": 2 * GIB, "cpu.max": "450000 100000"},
    ),
    "a container that cannot see its pod": (
        V1,
        "/kubepods/pod1/box",
        "4:memory:/kubepods/pod1/box\n2:cpu,cpuacct:/kubepods/pod1/box",
        {
            "memory/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/memory.stat": f"cache 5\nhierarchical_memory_limit {2 * GIB}\nhierarchical_memsw_limit {GIB}",
            "cpu,cpuacct/cpu.cfs_quota_us": 450000,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
        },
    ),
    "a group outside of the mount": (V2, "/", "0::/../other", {"memory.max": 2 * GIB, "cpu.max": "450000 100000"}),
}


def forget():
    for function in (cgroups.memory_limit, cgroups.cpu_limit, cgroups._folders):
        function.cache_clear()


@pytest.fixture(autouse=True)
def a_large_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(96), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    forget()
    yield
    forget()


@pytest.mark.parametrize("name", TREES)
def test_budgets_and_threads_follow_the_smallest_limit(tmp_path, name):
    mounts, root, groups, files = TREES[name]
    (tmp_path / "cgroup").write_text(groups + "\n")
    (tmp_path / "mountinfo").write_text(mounts.format(root=root, at=rf"{tmp_path}/c\040groups") + "\n")
    for path, content in files.items():
        (tmp_path / "c groups" / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "c groups" / path).write_text(f"{content}\n")
    assert (machine.memory_budget(), machine.cores(), machine.threads()) == (GIB // 2, 5, 5)


def test_without_groups_the_whole_machine_counts():
    assert (machine.cores(), machine.host_memory()) == (96, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE"))
