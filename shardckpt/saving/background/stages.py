"""What training waits for during a background save, so that it changes no tensor that is still being read."""

import threading
import time
from collections.abc import Callable, Collection

from shardckpt.format.index import ShardRecord
from shardckpt.gpu import cuda
from shardckpt.host.buffers import Buffer
from shardckpt.host.threads import Latch
from shardckpt.shards.writing.downloads import Download
from shardckpt.shards.writing.live import LiveShard, changed_too_early
from shardckpt.shards.writing.sources import EncodedShard, FileShard, ShardSource, StoredShard
from shardckpt.state import pytorch


class Stage:
    """Shards that must have been read before training may go past a certain point."""

    def __init__(self, shards: list[LiveShard], is_watched: bool) -> None:
        self.shards = shards
        self.released = Latch()
        self._unread = {shard.number for shard in shards}
        self._lock = threading.Lock()
        self._versions = []
        if is_watched:
            named = (pair for shard in shards for pair in shard.named_tensors())
            self._versions = [(name, tensor, pytorch.version(tensor)) for name, tensor in named]

    def note_read(self, *numbers: int) -> None:
        with self._lock:
            self._unread.difference_update(numbers)
            if self._unread or self.released.is_open:
                return
            changed = [name for name, tensor, seen in self._versions if pytorch.version(tensor) != seen]
            self.release()
        if changed:
            raise changed_too_early(changed)

    def release(self) -> None:
        self.shards, self._versions = [], []  # so that nothing here keeps the model alive
        self.released.open()


class Fence:
    """Holds an optimizer's step back: the CPU until a stage's copies are queued, and each GPU until they are done."""

    def __init__(self, stage: Stage) -> None:
        self._queued = stage.released
        self.seconds_held = 0.0  # on the CPU
        self._done = Latch()
        self._events: list[tuple[cuda.Gpu, cuda.Event]] = []

    def follow(self, downloads: Collection[Download]) -> None:
        """Call it once the copies are queued, and before the stage is released."""
        self._events = [(download.gpu, download.last) for download in downloads]

    def lift(self) -> None:
        self._events = []
        self._done.open()

    def __call__(self, *_: object) -> None:
        if not self._queued.is_open:
            start = time.monotonic()
            self._queued.wait()
            self.seconds_held += time.monotonic() - start
        for gpu, event in self._events:
            if gpu.is_capturing():  # a graph cannot wait for an event from outside it, and its replays run no hook
                self._done.wait()
            else:
                gpu.queue_wait(event)


class UntilStored(ShardSource):
    """A source that is let go of once its shard is stored. From then on, only the file is read."""

    def __init__(self, source: ShardSource, stage: Stage | None = None) -> None:
        super().__init__(source.number, source.size, source.itemsize)
        self._source = source
        self.stage = stage  # which waits for it, where the source reads live tensors

    def known_record(self) -> ShardRecord | None:
        return self._source.known_record()

    def encode(self, scratch: Callable[[], Buffer]) -> EncodedShard:
        return self._source.encode(scratch)

    def on_stored(self, stored: StoredShard) -> None:
        self._source.on_stored(stored)
        self._source = FileShard(self.number, stored)
        if self.stage:
            self.stage.note_read(self.number)
