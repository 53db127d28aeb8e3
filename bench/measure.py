"""Clocks, the page cache, memory, processes and tables."""

import multiprocessing
import os
import shutil
import socket
import statistics
import subprocess
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

MIB = 1 << 20
T = TypeVar("T")
_SAMPLER = """
import re, select, sys
def anonymous():
    return sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\\s+(\\d+)", open(f"/proc/{sys.argv[1]}/status").read())))
first = peak = anonymous()
print(flush=True)
while not select.select([sys.stdin], [], [], 0.002)[0]:
    peak = max(peak, anonymous())
print(max(peak, anonymous()) - first)
"""


@dataclass(frozen=True)
class Settings:
    folder: Path
    device: str
    repeats: int
    chart: Path | None
    size: float | None  # in GB; None leaves it to the suite
    ram_disk: Path
    only: str = ""


def _settle() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    if dist.is_initialized() and dist.get_world_size() > 1:
        dist.barrier()


class Timings:
    """Seconds by any key, as medians. With several ranks, a time lasts until the slowest is done."""

    def __init__(self) -> None:
        self.samples: defaultdict[Any, list[float]] = defaultdict(list)

    def time(self, key: Any, call: Callable[..., T], *arguments: Any, **options: Any) -> T:
        _settle()
        start, cpu = time.perf_counter(), time.process_time()
        result = call(*arguments, **options)
        _settle()
        self.samples[key].append(time.perf_counter() - start)
        self.samples[key, "cpu"].append(time.process_time() - cpu)
        return result

    def time_on_host(self, key: Any, call: Callable[..., T], *arguments: Any, **options: Any) -> T:
        """Stops when the call returns, and lets the copies that it queued on a GPU run on."""
        _settle()
        start = time.perf_counter()
        result = call(*arguments, **options)
        self.samples[key].append(time.perf_counter() - start)
        return result

    def __getitem__(self, key: Any) -> float:
        return statistics.median(self.samples[key])

    def get(self, key: Any) -> float | None:
        return self[key] if key in self.samples else None


def interleaved(items: Iterable[T], repeats: int) -> Iterator[T]:
    """Each round starts one item later, so that none always follows the same neighbour."""
    items = list(items)
    for repeat in range(repeats):
        yield from items[repeat % len(items) :] + items[: repeat % len(items)]


def _descriptors(path: Path) -> Iterator[int]:
    for each in (*path.rglob("*"), path, path.parent):
        descriptor = os.open(each, os.O_RDONLY)
        yield descriptor
        os.close(descriptor)


def make_durable(path: Path) -> None:
    for descriptor in _descriptors(path):
        os.fsync(descriptor)


def make_cold(path: Path) -> None:
    for descriptor in _descriptors(path):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def make_warm(path: Path) -> None:
    """Caches every tool's files in the same way. Pages that came in through a mapping are slower to map again."""
    make_cold(path)
    for file in filter(Path.is_file, path.rglob("*")):
        with open(file, "rb", buffering=0) as opened:
            while opened.read(8 * MIB):
                pass


def clear(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    os.sync()


def extra_memory(call: Callable[..., object], *arguments: Any, **options: Any) -> float:
    """The peak of anonymous memory during the call, in MiB above its start, as another process samples it."""
    sampler = subprocess.Popen([sys.executable, "-c", _SAMPLER, str(os.getpid())], stdin=-1, stdout=-1)
    assert sampler.stdout
    sampler.stdout.readline()
    call(*arguments, **options)
    return int(sampler.communicate(b"\n")[0]) / 1024


def _process(rank: int, world: int, port: int, function: Callable[..., T], arguments: Any) -> T:
    warnings.simplefilter("ignore")
    if world:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_SIZE", "LOCAL_WORLD_SIZE"), str(world)))
        os.environ.update(GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR="cpu")
        torch.set_num_threads(max(1, (os.cpu_count() or 1) // world))
        dist.init_process_group("gloo")
    result = function(*arguments)
    _settle()
    sys.stdout.flush()
    return result


def in_fresh_processes(world: int, function: Callable[..., T], *arguments: Any) -> list[T]:
    """Each rank's result. A world of 0 is one process without torch.distributed."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with ProcessPoolExecutor(world or 1, multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(_process, rank, world, port, function, arguments) for rank in range(world or 1)]
        return [future.result() for future in futures]


def table(heading: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    def cell(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:.{0 if value >= 20 else 2 if value >= 0.1 else 3}f}"
        return "" if value is None else str(value)

    print()
    for row in (heading, ["---"] * len(heading), *rows):
        print("| " + " | ".join(map(cell, row)) + " |")
    print(flush=True)


def target(what: str, found: float, *, at_most: float | None = None, at_least: float | None = None) -> None:
    met = (at_most is None or found <= at_most) and (at_least is None or found >= at_least)
    goal = f"at most {at_most:g}" if at_least is None else f"at least {at_least:g}"
    print(f"- {what}: {found:.3g} (target {goal}: {'met' if met else 'MISSED'})", flush=True)
