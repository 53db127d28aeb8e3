"""This process's share of the machine, which it divides with the other ranks there."""

import mmap
import os
import re
import sys

from shardckpt.storage import cgroups

_RANKS_ON_THIS_HOST = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
_SLURM_TASKS = ("SLURM_STEP_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE", "SLURM_TASKS_PER_NODE")


def cores() -> int:
    """Those that this process may run on, or its container's quota where that is lower."""
    count = _allowed_cores()
    return min(count, cgroups.cpu_limit() or count)


def _allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _own_cores() -> int:
    """A launcher that binds each rank has divided the job's cores already, so only shared ones are divided."""
    allowed, ranks = _allowed_cores(), _local_ranks()
    of_the_job = cgroups.cpu_count() or 0
    if of_the_job < allowed:
        of_the_job = max(allowed, os.cpu_count() or 0)
    return min(allowed, min(of_the_job, cgroups.cpu_limit() or of_the_job) // ranks)


def host_memory() -> int:
    """The machine's memory, or the container's limit where that is lower."""
    size = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE if hasattr(os, "sysconf") else 16 << 30
    return min(size, cgroups.memory_limit() or size)


def threads(in_background: bool = False) -> int:
    """How many threads move and hash shards. A few are needed even on one core, to keep the storage busy."""
    count = min(16, max(4, _own_cores()))
    return max(3, count // 2) if in_background else count


def memory_budget() -> int:
    """The most that a call may take for a copy of the state."""
    return host_memory() // 4 // _local_ranks()


def _tasks_on_this_node(by_node: str) -> int:
    """Slurm writes 3, 3 and 2 as "3(x2),2"."""
    runs = re.findall(r"(\d+)(?:\(x(\d{1,6})\))?", by_node)
    counts = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
    node = os.environ.get("SLURM_NODEID", "")
    return counts[int(node)] if node.isdecimal() and int(node) < len(counts) else max(counts, default=0)


def _local_ranks() -> int:
    for name in _RANKS_ON_THIS_HOST:
        if (value := os.environ.get(name, "")).isdigit():
            return max(1, int(value))
    for name in _SLURM_TASKS:
        if count := _tasks_on_this_node(os.environ.get(name, "")):
            return count
    # Where no launcher says, there may be a rank for each GPU.
    torch = sys.modules.get("torch")
    is_a_rank = torch and torch.distributed.is_available() and torch.distributed.is_initialized()
    return max(1, torch.cuda.device_count()) if torch and is_a_rank else 1
