"""Copies shards into host memory in their final layout, so that they are hashed and written with no second copy."""

import os
from collections.abc import Sequence

from shardckpt.format.shard import round_up
from shardckpt.stream.buffers import Buffer
from shardckpt.stream.workers import cores, run_parallel
from shardckpt.stream.writer import Job

_COPY_THREADS = 8  # more than this only queue up for memory bandwidth
_kept: list[Buffer] = []  # at most one; saves run one at a time
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_kept.clear)


class Snapshot:
    """Room for as many of the jobs, in their order, as the budget allows."""

    def __init__(self, jobs: Sequence[Job], budget: int) -> None:
        self.offsets: dict[Job, int] = {}
        size = 0
        for job in jobs:
            if size + round_up(job.size) <= budget:
                self.offsets[job] = size
                size += round_up(job.size)
        if _kept and not size <= len(_kept[0].view) <= budget:
            release()
        if size and not _kept:
            _kept.append(Buffer(size))

    def take(self, jobs: Sequence[Job], threads: int = _COPY_THREADS) -> None:
        largest_first = sorted((job for job in jobs if job in self.offsets), key=lambda job: -job.size)
        run_parallel(largest_first, self._take, min(threads, cores()))

    def _take(self, job: Job) -> None:
        assert job.content
        offset = self.offsets[job]
        job.content.copy_to(_kept[0], offset)
        job.snapshot = _kept[0].view[offset : offset + job.size]


def release() -> None:
    while _kept:
        _kept.pop().release()
