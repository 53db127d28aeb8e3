"""Finishes a save on its own thread, and keeps training from changing tensors that are still being read."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardckpt.errors import UsageError
from shardckpt.format.index import ShardRecord
from shardckpt.saving.draft import Draft
from shardckpt.saving.pending import OneAtATime, PendingSave, SaveFuture
from shardckpt.saving.transaction import SaveResult, Transaction
from shardckpt.state.frameworks import pytorch
from shardckpt.storage import cancellation
from shardckpt.stream.buffers import Buffer
from shardckpt.stream.live import LiveShard
from shardckpt.stream.snapshot import Snapshot
from shardckpt.stream.sources import EncodedShard, FileShard, ShardSource, StoredShard
from shardckpt.stream.tensors import Pace
from shardckpt.text import log, some_of

_OVERLAP_COPY_THREADS = 2  # leaves the cores to the training that is going on


class _Stage:
    """Shards that must have been read before training may go past a certain point."""

    def __init__(self, shards: list[LiveShard], is_watched: bool) -> None:
        self.shards = shards
        self.released = threading.Event()
        self._unread = {shard.number for shard in shards}
        self._lock = threading.Lock()
        self._versions = []
        if is_watched:
            named = (pair for shard in shards for pair in shard.named_tensors())
            self._versions = [(name, tensor, pytorch.version(tensor)) for name, tensor in named]

    def note_read(self, *numbers: int) -> None:
        with self._lock:
            self._unread.difference_update(numbers)
            if self._unread or self.released.is_set():
                return
            changed = [name for name, tensor, seen in self._versions if pytorch.version(tensor) != seen]
            self.release()
        if changed:
            raise UsageError(
                f"{some_of(changed, 3)} changed while save_async(overlap=True) was copying, so nothing was "
                "committed. With overlap, only an optimizer's step() may change parameters: turn it off here."
            )

    def release(self) -> None:
        self.shards, self._versions = [], []  # so that nothing here keeps the model alive
        self.released.set()


class _StreamedShard(ShardSource):
    """A shard that the snapshot has no room for. Once it is stored, training goes on and only its file is read."""

    def __init__(self, live: LiveShard, stage: _Stage) -> None:
        super().__init__(live.number, live.size, live.itemsize)
        self._source: ShardSource = live
        self._stage = stage

    def known_record(self) -> ShardRecord | None:
        return self._source.known_record()

    def encode(self, scratch: Callable[[], Buffer]) -> EncodedShard:
        return self._source.encode(scratch)

    def on_stored(self, stored: StoredShard) -> None:
        self._source = FileShard(self.number, stored)
        self._stage.note_read(self.number)


class _BackgroundSave:
    def __init__(self, transaction: Transaction, draft: Draft[LiveShard], overlap: bool, budget: int) -> None:
        self.future: SaveFuture[Any] = SaveFuture()
        self.stop = threading.Event()
        # What can change at any time gets room first, and frozen weights, which are only hashed, last.
        shards = sorted(draft.shards, key=lambda shard: shard.pace)
        self._transaction, self._draft = transaction, replace(draft, shards=())
        self._snapshot = Snapshot(shards, budget, transaction.workspace)
        later = [shard for shard in shards if overlap and shard.pace is not Pace.ANY_TIME]
        self.at_once = _Stage(shards[: len(shards) - len(later)], is_watched=False)
        self.before_step = _Stage(later, is_watched=True)

    def run(self, stack: ExitStack) -> None:
        cancellation.obey(self.stop)
        try:
            with stack:
                sources = self._copy(self.at_once) + self._copy(self.before_step, _OVERLAP_COPY_THREADS)
                sources.sort(key=lambda source: not isinstance(source, _StreamedShard))  # training waits for those
                result = self._transaction.run(Draft(sources, self._draft.indexes, self._draft.manifest))
        except BaseException as error:
            if isinstance(error, Exception):
                log.error("The background save to %s failed: %s", self._transaction.options.dir, error)
            self.future.set_exception(error)
        else:
            log.info("Saved %s.", result.path)
            self.future.set_result(result)
        finally:
            self.at_once.release()
            self.before_step.release()

    def _copy(self, stage: _Stage, *threads: int) -> list[ShardSource]:
        shards = stage.shards
        copies = {copy.number: copy for copy in self._snapshot.take(shards, *threads)}
        stage.note_read(*copies)
        return [copies.get(shard.number) or _StreamedShard(shard, stage) for shard in shards]


def start(
    queue: OneAtATime, stack: ExitStack, transaction: Transaction, draft: Draft[LiveShard], overlap: bool, budget: int
) -> Future[SaveResult]:
    """Returns once training may go on. The save takes over `stack`, and closes it when it ends."""
    save = _BackgroundSave(transaction, draft, overlap, budget)
    save.future.set_running_or_notify_cancel()
    thread = threading.Thread(target=save.run, args=(stack.pop_all(),), name="shardckpt-save")
    hooks = ExitStack()
    thread.start()
    queue.pending = PendingSave(save.future, thread, hooks.close)
    try:
        save.at_once.released.wait()
    except BaseException:
        save.stop.set()
        queue.finish()
        save.future.observed = True
        raise
    if overlap:
        # On every optimizer: DeepSpeed's engines step a torch optimizer before they touch any weight.
        copied = save.before_step.released
        hooks.enter_context(register_optimizer_step_pre_hook(lambda *_: _wait_for(copied)))
    return save.future


def _wait_for(event: threading.Event) -> None:
    event.wait()  # its result must not reach torch, which would take it for the step's new arguments
