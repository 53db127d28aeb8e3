"""What `Checkpointer.step` costs where nothing is due, on one rank and on two."""

import time
from pathlib import Path

import torch
import torch.distributed as dist

import shardckpt
from bench.measure import Settings, in_fresh_processes, table, target

CALLS = 300_000


def _microseconds(folder: Path) -> tuple[float, float | None]:
    """Of one step, and of the one all-reduce that `Preemption.requested` takes in its place."""
    with shardckpt.Checkpointer({"w": torch.zeros(4)}, folder, every="1h", deadline="10h") as run:
        start = time.perf_counter()
        for step in range(1, CALLS + 1):
            run.step(step)
        ours = (time.perf_counter() - start) / CALLS * 1e6
    if not dist.is_initialized():
        return ours, None
    dist.barrier()
    with shardckpt.Preemption() as preemption:
        start = time.perf_counter()
        for _ in range(1000):
            preemption.requested()
    return ours, (time.perf_counter() - start) * 1e3


def main(settings: Settings) -> None:
    rows = [(world or 1, *in_fresh_processes(world, _microseconds, settings.folder / "run")[0]) for world in (0, 2)]
    table(("Ranks", "step(), µs", "Preemption.requested(), µs"), rows)
    target("step() on one rank, µs", rows[0][1], at_most=20)
