"""The limits of this process's control groups. Slurm and Kubernetes set them on a parent, so every level counts."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

PROCESS = Path("/proc/self")


@cache
def memory_limit() -> int | None:
    """In bytes. Past `memory.high` a process is not killed, but it is slowed to a crawl."""
    limits = []
    for folder in _folders("memory"):
        limits += [_text(folder / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes")]
    for folder in _folders("memory")[:1]:
        # Version 1 also tells of the parents that a container cannot see.
        limits += re.findall(r"hierarchical_memory_limit (\d+)", _text(folder / "memory.stat"))
    return min((int(limit) for limit in limits if limit.isdecimal()), default=None)


@cache
def cpu_limit() -> int | None:
    """The quota in cores, rounded up."""
    limits = []
    for folder in _folders("cpu"):
        both = (
            _text(folder / "cpu.max") or f"{_text(folder / 'cpu.cfs_quota_us')} {_text(folder / 'cpu.cfs_period_us')}"
        )
        quota, _, period = both.partition(" ")
        if quota.isdecimal() and period.isdecimal():
            limits.append(math.ceil(int(quota) / int(period)))
    return min(limits, default=None)


@cache
def cpu_count() -> int | None:
    """The cores of its group, which a launcher may have bound this process to a part of."""
    for folder in _folders("cpuset"):
        listed = _text(folder / "cpuset.cpus.effective") or _text(folder / "cpuset.effective_cpus")
        if ranges := re.findall(r"(\d+)(?:-(\d+))?", listed):
            return sum(int(last or first) - int(first) + 1 for first, last in ranges)
    return None


@cache
def _folders(controller: str) -> list[Path]:
    """This process's group, and then its parents as far as they are mounted."""
    groups = {}
    for line in _text(PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        groups.update(dict.fromkeys(controllers.split(","), PurePosixPath(path)))
    # Version 2 has one line for all controllers, which names none.
    name = controller if controller in groups else ""
    folders = []
    for root, mount in _mounts(name) if name in groups else ():
        # A group outside of what is mounted cannot be seen, and the mount's own is the best guess.
        is_inside = groups[name].is_relative_to(root) and ".." not in groups[name].parts
        inner = groups[name].relative_to(root) if is_inside else PurePosixPath()
        folders += [Path(mount, level) for level in (inner, *inner.parents)]
    return folders


def _mounts(controller: str) -> Iterator[tuple[str, str]]:
    """Which group is mounted where."""
    for line in _text(PROCESS / "mountinfo").splitlines():
        where, _, what = line.partition(" - ")
        kind, options = what.split(" ")[0], what.split(" ")[-1].split(",")
        if (kind == "cgroup" and controller in options) if controller else kind == "cgroup2":
            root, mount = where.split(" ")[3:5]
            yield _unescaped(root), _unescaped(mount)


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _text(file: Path) -> str:
    with suppress(OSError):
        return file.read_text(errors="replace").strip()
    return ""
