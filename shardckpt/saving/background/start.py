"""Takes a snapshot, and finishes the save on a thread of its own."""

import math
import threading
import time
from collections.abc import Collection
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardckpt.host import machine
from shardckpt.host.tensors import Pace
from shardckpt.host.threads import Crew
from shardckpt.saving.background.pending import OneAtATime, PendingSave, SaveFuture
from shardckpt.saving.background.stages import Fence, Stage, UntilStored
from shardckpt.saving.commit.transaction import SaveResult, Transaction
from shardckpt.saving.draft import Draft
from shardckpt.shards.writing.downloads import Download
from shardckpt.shards.writing.gpu_shards import GpuShard
from shardckpt.shards.writing.live import LiveShard
from shardckpt.shards.writing.snapshot import Snapshot
from shardckpt.shards.writing.sources import ShardSource
from shardckpt.text import log

_OVERLAP_COPY_THREADS = 2  # leaves the cores to the training that is going on


class SnapshotOptions(NamedTuple):
    memory_budget: int
    device_budget: int
    overlap: bool
    may_replay: bool  # the step may be a CUDA graph, whose replays run no hook


class _BackgroundSave:
    """Making it does what has to happen on the training thread, at the call."""

    def __init__(
        self,
        transaction: Transaction,
        draft: Draft[LiveShard],
        downloads: Collection[Download],
        options: SnapshotOptions,
    ) -> None:
        self.future: SaveFuture[Any] = SaveFuture()
        self.blocked = math.inf  # seconds, known once the call returns
        self._transaction, self._downloads = transaction, downloads
        self._draft: Draft[Any] = replace(draft, shards=())
        # What can change at any time gets room first, and frozen weights, which are only hashed, last.
        shards = sorted(draft.shards, key=lambda shard: shard.pace)
        later = []
        with ExitStack() as streams:
            for download in downloads:
                streams.enter_context(download.on_training_stream())
            aside = _set_aside(shards, options.device_budget)
            if options.overlap:
                later = [s for s in shards if s.pace is not Pace.ANY_TIME and s not in aside and s.can_be_watched]
            for shard in later:
                shard.watch()
        self._on_gpus = WeakSet(shard for shard in shards if isinstance(shard, GpuShard))
        self._has_set_aside = bool(aside)
        watched = set(later)
        self._snapshot = Snapshot([s for s in shards if s not in aside], options.memory_budget, transaction.workspace)
        self.at_once = Stage([s for s in shards if s not in watched], is_watched=False)
        self.before_step = Stage(later, is_watched=True)
        self.fence = Fence(self.before_step)

    def run(self, stack: ExitStack) -> None:
        try:
            with stack.pop_all():  # not before: if this thread never works, its starter has to close it
                result = self._write(self._copy_at_once() + self._copy_before_step())
        except BaseException as error:
            for shard in self._on_gpus:  # the traceback keeps them alive
                shard.give_back()
            if isinstance(error, Exception):
                log.error("The background save to %s failed: %s", self._transaction.options.places.dir, error)
            self.future.set_exception(error)
        else:
            result = replace(result, blocked_seconds=min(result.seconds, self.blocked + self.fence.seconds_held))
            self._transaction.log_saved(result)
            self.future.set_result(result)
        finally:
            self.fence.lift()
            self.at_once.release()
            self.before_step.release()

    def _copy_at_once(self) -> list[ShardSource]:
        fitting, others = self._sort_out(self.at_once)
        finish = self._snapshot.begin(fitting, min(machine.threads(), machine.cores()))
        copies = finish()
        if self._has_set_aside:
            for download in self._downloads:
                download.gpu.wait(download.last)
        self.at_once.note_read(*_unwaited([*copies, *others]))
        return [*copies, *others]

    def _copy_before_step(self) -> list[ShardSource]:
        fitting, others = self._sort_out(self.before_step)
        # A GPU's copies take these threads' time only at the first save, to pin each buffer.
        threads = machine.threads(in_background=True) if self._downloads else _OVERLAP_COPY_THREADS
        finish = self._snapshot.begin(fitting, threads)
        self.fence.follow(self._downloads)
        self.before_step.note_read(*_unwaited([*fitting, *others]))
        copies = finish()
        self.fence.lift()
        return [*copies, *others]

    def _sort_out(self, stage: Stage) -> tuple[list[LiveShard], list[UntilStored]]:
        """The shards to copy to the host, and sources for the others."""
        fitting, others = [], []
        for shard in stage.shards:
            if source := shard.without_a_copy():
                others.append(UntilStored(source))
            elif self._snapshot.has_room_for(shard):
                fitting.append(shard)
            else:
                others.append(UntilStored(shard, stage))
        return fitting, others

    def _write(self, sources: list[ShardSource]) -> SaveResult:
        sources.sort(key=lambda source: not _is_waited_for(source))
        threads = machine.threads(in_background=not any(map(_is_waited_for, sources)))
        return self._transaction.run(replace(self._draft, shards=sources), threads=threads)


def _set_aside(shards: list[LiveShard], budget: int) -> set[LiveShard]:
    aside: set[LiveShard] = set()
    for shard in shards:
        if isinstance(shard, GpuShard) and (taken := shard.set_aside(budget)):
            aside.add(shard)
            budget -= taken
    return aside


def _is_waited_for(source: ShardSource) -> bool:
    """Whether it is written straight from the live tensors, so that training waits until it is stored."""
    return isinstance(source, UntilStored) and source.stage is not None


def _unwaited(sources: list[ShardSource]) -> list[int]:
    return [source.number for source in sources if not _is_waited_for(source)]


def start(
    queue: OneAtATime,
    stack: ExitStack,
    transaction: Transaction,
    draft: Draft[LiveShard],
    downloads: Collection[Download],
    options: SnapshotOptions,
) -> Future[SaveResult]:
    """Returns once training may go on. The save takes over `stack`, and closes it when it ends."""
    save = _BackgroundSave(transaction, draft, downloads, options)
    save.future.set_running_or_notify_cancel()
    crew, hooks = Crew("shardckpt-save"), ExitStack()
    pending = PendingSave(save.future, crew, transaction.options.places.runs, hooks.close)
    if not threading.main_thread().is_alive():  # the interpreter is exiting, and would not wait for a new thread
        save.run(stack)
        queue.pending = pending
        return save.future
    try:
        crew.start(partial(save.run, stack))
        queue.pending = pending
        save.at_once.released.wait()
        if options.overlap:
            if options.may_replay and downloads:
                save.fence()
            # On every optimizer: DeepSpeed's engines step a torch optimizer before they touch any weight.
            hooks.enter_context(register_optimizer_step_pre_hook(save.fence))
    except BaseException:
        save.future.observed = True
        crew.call_off()  # or it would go on copying while the caller changes the tensors
        queue.finish()
        raise
    save.blocked = time.monotonic() - transaction.began
    return save.future
