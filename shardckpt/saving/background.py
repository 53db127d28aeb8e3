"""Finishes a save on its own thread, and keeps training from changing tensors that are still being read."""

import os
import threading
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardckpt.errors import UsageError
from shardckpt.ranks.job import is_distributed
from shardckpt.ranks.team import Team
from shardckpt.saving.coordinator import Draft
from shardckpt.saving.draft import TreeDraft
from shardckpt.saving.options import WriteOptions
from shardckpt.saving.transaction import SaveResult, write_checkpoint
from shardckpt.state import torch_private
from shardckpt.storage import cancellation
from shardckpt.storage.linux import host_memory
from shardckpt.stream import buffers, snapshot
from shardckpt.stream.tensors import Pace
from shardckpt.stream.writer import Job
from shardckpt.text import log, some_of

_OVERLAP_COPY_THREADS = 2  # leaves the cores to the training that is going on
_RANKS_ON_THIS_HOST = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")


class _SaveFuture(Future[SaveResult]):
    observed = False

    def result(self, timeout: float | None = None) -> SaveResult:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.observed = True
        return error

    def unobserved_failure(self) -> BaseException | None:
        return None if self.observed else self.exception()


class _Stage:
    """A group of jobs that still read live tensors."""

    def __init__(self, jobs: list[Job]) -> None:
        self.jobs = jobs
        self.waiting = set(jobs)
        self.released = threading.Event()


class _BackgroundSave(Draft):
    def __init__(self, draft: TreeDraft, overlap: bool, budget: int) -> None:
        self._draft = draft
        self.step = draft.step
        self.future = _SaveFuture()
        self.stop = threading.Event()
        paces = {job: shard.pace for job, shard in zip(draft.jobs, draft.shards, strict=True)}
        # What can change at any time gets room first, and frozen weights, which are only hashed, last.
        by_pace = sorted(draft.jobs, key=paces.__getitem__)
        self._snapshot = snapshot.Snapshot(by_pace, budget)
        self.at_once = _Stage([job for job in by_pace if not overlap or paces[job] is Pace.ANY_TIME])
        self.before_step = _Stage([job for job in by_pace if job not in self.at_once.waiting])
        self.jobs = sorted(by_pace, key=lambda job: job in self._snapshot.offsets)  # the streamed ones first
        self._versions = [
            (part.name, tensor, torch_private.version(tensor))
            for job, shard in zip(draft.jobs, draft.shards, strict=True)
            if job in self.before_step.waiting
            for part in shard.parts
            for tensor in (part.source, part.tensor.wrapper)
            if tensor is not None
        ]
        self._changed: list[str] = []
        self._lock = threading.Lock()

    def run(self, stack: ExitStack, team: Team, options: WriteOptions) -> None:
        cancellation.obey(self.stop)
        try:
            with stack:
                self._copy(self.at_once)
                self._copy(self.before_step, _OVERLAP_COPY_THREADS)
                result = write_checkpoint(team, self, options)
        except BaseException as error:
            if isinstance(error, Exception):
                log.error("The background save to %s failed: %s", options.dir, error)
            self.future.set_exception(error)
        else:
            log.info("Saved %s.", result.path)
            self.future.set_result(result)
        finally:
            self.at_once.released.set()
            self.before_step.released.set()
            # The future outlives the save, and must not keep the model alive.
            self.jobs, self._versions, self.at_once.jobs, self.before_step.jobs = [], [], [], []
            del self._draft, self._snapshot

    def _copy(self, stage: _Stage, *threads: int) -> None:
        self._snapshot.take(stage.jobs, *threads)
        self._done_reading(stage, [job for job in stage.jobs if job.snapshot is not None])

    def on_stored(self, job: Job) -> None:
        if job.snapshot is None:
            job.content = None
            for stage in (self.at_once, self.before_step):
                if job in stage.waiting:
                    self._done_reading(stage, [job])

    def _done_reading(self, stage: _Stage, jobs: list[Job]) -> None:
        with self._lock:
            stage.waiting.difference_update(jobs)
            if not stage.waiting and not stage.released.is_set():
                if stage is self.before_step:
                    self._changed = [
                        name for name, tensor, seen in self._versions if torch_private.version(tensor) != seen
                    ]
                stage.released.set()

    def fence(self, *_: object) -> None:
        self.before_step.released.wait()

    def check_unchanged(self) -> None:
        if self._changed:
            raise UsageError(
                f"{some_of(self._changed, 3)} changed while save_async(overlap=True) was copying, so nothing was "
                "committed. With overlap, only an optimizer's step() may change parameters: turn it off here."
            )

    def indexes(self) -> list[bytes]:
        return self._draft.indexes()

    def manifest(self, run: str, sequence: int, indexes: tuple[str, ...], files: dict[str, int]) -> bytes:
        return self._draft.manifest(run, sequence, indexes, files)


class _OneAtATime:
    """Entering waits for the pending save, and for any other thread's call."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.pending: _BackgroundSave | None = None
        self.thread: threading.Thread | None = None
        self.fence: Any = None
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()
        try:
            self.finish()
        except BaseException:
            self._lock.release()
            raise

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def finish(self) -> None:
        if self.thread is threading.current_thread():
            raise UsageError("A save's callback cannot save or load: it would wait for itself.")
        if self.thread and self.pending:
            Future.exception(self.pending.future)  # unlike join, this wait is safe to interrupt
            self.thread.join()
            self.thread = None
        if self.fence:
            self.fence.remove()
            self.fence = None


one_at_a_time = _OneAtATime()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=one_at_a_time.reset)
# Runs before the thread pools that an object store needs are shut down; atexit would be too late.
threading._register_atexit(one_at_a_time.finish)  # type: ignore[attr-defined]


def raise_unobserved_failure() -> None:
    pending, one_at_a_time.pending = one_at_a_time.pending, None
    if pending and (error := pending.future.unobserved_failure()):
        raise error


def start(
    stack: ExitStack, team: Team, draft: TreeDraft, options: WriteOptions, overlap: bool, budget: int | None
) -> Future[SaveResult]:
    save = _BackgroundSave(draft, overlap, _default_budget() if budget is None else budget)
    save.future.set_running_or_notify_cancel()
    thread = threading.Thread(target=save.run, args=(stack.pop_all(), team, options), name="shardckpt-save")
    thread.start()
    one_at_a_time.pending, one_at_a_time.thread = save, thread
    try:
        save.at_once.released.wait()
    except BaseException:
        save.stop.set()
        one_at_a_time.finish()
        one_at_a_time.pending = None
        raise
    if overlap:
        # On every optimizer: DeepSpeed's engines step a torch optimizer before they touch any weight.
        one_at_a_time.fence = register_optimizer_step_pre_hook(save.fence)
    return save.future


def _default_budget() -> int:
    counts = (int(value) for name in _RANKS_ON_THIS_HOST if (value := os.environ.get(name, "")).isdigit())
    # Where no launcher says, there may be a rank for each GPU.
    return host_memory() // 4 // max(1, next(counts, torch.cuda.device_count() if is_distributed() else 1))


def wait() -> None:
    """Waits for the pending background save, and raises its error unless that was already taken from its future."""
    with one_at_a_time:
        raise_unobserved_failure()


def release_buffers() -> None:
    """Frees the host memory that is kept between saves. Waits for a pending save first."""
    with one_at_a_time:
        snapshot.release()
        buffers.release_idle()
