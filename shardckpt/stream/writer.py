"""The one pipeline of save, save_async, convert and copy: fill a slot, hash it, then link or write it."""

import errno
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from threading import Semaphore
from typing import Protocol

from shardckpt.errors import DamagedError
from shardckpt.format import planes
from shardckpt.format.digests import digest
from shardckpt.format.index import Compressed, ShardRecord
from shardckpt.format.manifest import COMPRESSION
from shardckpt.format.shard import header_bytes, round_up
from shardckpt.storage.location import Location
from shardckpt.stream import trust
from shardckpt.stream.buffers import Buffer, borrow
from shardckpt.stream.reader import ShardReader, everything, is_on_device, read_whole
from shardckpt.stream.workers import Progress, ProgressCallback, run_parallel
from shardckpt.text import log

SHARD_BYTES = 64 << 20
HEADER_ROOM = 4 << 20
WRITE_THREADS = 4  # each holds one slot, so this bounds the memory too
_READ_BACK_ATTEMPTS = 3


class Content(Protocol):
    """The bytes of one shard, not yet copied."""

    header: bytes
    data_size: int
    chunk_size: int
    itemsize: int

    def copy_to(self, buffer: Buffer, offset: int) -> None:
        """Writes the header and then the data."""

    def chunk_digests(self) -> bytes | None:
        """The digests without a copy, where the data is likely unchanged and that is cheaper."""


@dataclass(eq=False)
class Job:
    """One shard on its way to a folder. It remembers how far it got, so that a second pass does only the rest."""

    size: int
    content: Content | None = None  # None once the live tensors may have changed
    snapshot: memoryview | None = None
    record: ShardRecord | None = None
    home: Location | None = None  # a folder that holds it durably
    reused: bool = False


@dataclass
class ShardWriter:
    folder: Location
    sources: Sequence[Location] = ()  # folders whose shards may be linked
    compress: bool = False
    read_back: bool = False
    compressed_before: dict[str, ShardRecord] = field(default_factory=dict)  # by the uncompressed name
    on_stored: Callable[[Job], None] | None = None
    # A journal lets concurrent fsyncs return together. One filled slot waits, to keep the disk busy as they refill.
    _disk: Semaphore = field(default_factory=lambda: Semaphore(max(1, WRITE_THREADS - 1)), init=False)

    def write(self, jobs: Sequence[Job], progress: ProgressCallback | None = None, only_reuse: bool = False) -> None:
        tracker = Progress(progress, sum(job.size for job in jobs))

        def work(job: Job) -> None:
            if job.home != self.folder:
                with ExitStack() as slots:
                    self._store(job, slots, only_reuse)
            tracker.advance(job.size)

        run_parallel(jobs, work, WRITE_THREADS)

    def _store(self, job: Job, slots: ExitStack, only_reuse: bool) -> None:
        data = job.snapshot
        if job.content and (data is None or job.record is None):
            if data is None:
                if self.sources and self._reuse_in_place(job, job.content):
                    return
                slot = slots.enter_context(borrow(SHARD_BYTES + HEADER_ROOM))
                job.content.copy_to(slot, 0)
                data = slot.view[: job.size]
            record = _describe(job.content, data)
            if self.compress:
                if self._reuse(job, self.compressed_before.get(record.name)):
                    return
                record, data = _compress_in_place(record, data, job.content.itemsize)
            job.record = record
            if job.snapshot is not None:
                job.snapshot = data
        assert job.record
        if self._reuse(job, job.record) or only_reuse:
            return
        if data is None:
            assert job.home
            slot = slots.enter_context(borrow(max(SHARD_BYTES + HEADER_ROOM, round_up(job.record.size))))
            data = read_whole(job.home, job.record, slot.view)
        file = self.folder / job.record.name
        try:
            with nullcontext() if file.is_remote else self._disk:
                write_checked(file, data, self.read_back)
        except OSError:
            with suppress(OSError):  # gives back the space
                file.storage.remove(file.path)
            raise
        self._stored(job, job.record, reused=False)

    def _reuse_in_place(self, job: Job, content: Content) -> bool:
        digests = content.chunk_digests()
        if digests is None:
            return False
        record = ShardRecord(
            len(content.header), digest(content.header), content.data_size, content.chunk_size, digests
        )
        return self._reuse(job, self.compressed_before.get(record.name) if self.compress else record)

    def _reuse(self, job: Job, record: ShardRecord | None) -> bool:
        """Finds the shard in this folder, left by an interrupted save, or links it from a source."""
        if record is None:
            return False
        file = self.folder / record.name
        for folder in (self.folder, *self.sources):
            entry = (folder / record.name).stat()
            if entry is None:
                continue
            if entry.size == record.size and (folder == self.folder or file.link_from(folder / record.name)):
                trusted = trust.holds(folder, record.name, entry) and not self.read_back
                if trusted or self._is_intact(record):
                    if not trusted:
                        file.sync()
                    self._stored(job, record, reused=True)
                    return True
            # Never written over: it may be a hard link into another checkpoint.
            file.remove()
        return False

    def _is_intact(self, record: ShardRecord) -> bool:
        try:
            ShardReader(self.folder, from_device=True).read({record: everything(record)}, threads=1)
        except DamagedError:
            return False
        return True

    def _stored(self, job: Job, record: ShardRecord, reused: bool) -> None:
        if entry := (self.folder / record.name).stat():
            trust.grant(self.folder, record.name, entry)
        if job.record is not record:
            job.snapshot = None  # it holds another form of the shard than the record describes
        job.record, job.home, job.reused = record, self.folder, reused
        if self.on_stored:
            self.on_stored(job)


def write_checked(file: Location, data: bytes | memoryview, read_back: bool) -> None:
    for _ in range(_READ_BACK_ATTEMPTS):
        file.write(data)
        if not read_back or is_on_device(file, data):
            return
        log.warning("%s read back wrong; writing it again.", file)
        file.remove()
    raise OSError(errno.EIO, "What was written keeps reading back wrong", file.path)


def _describe(content: Content, data: memoryview) -> ShardRecord:
    step, header = content.chunk_size, content.header
    digests = b"".join([digest(data[start : start + step]) for start in range(len(header), len(data), step)])
    return ShardRecord(len(header), digest(header), content.data_size, step, digests)


def _compress_in_place(plain: ShardRecord, data: memoryview, width: int) -> tuple[ShardRecord, memoryview]:
    """No chunk grows, so each can be put down at or before the place where it was."""
    end = plain.header_size
    sizes, digests = [], []
    for chunk in range(plain.chunks):
        stored = planes.compress(data[plain.position(chunk) : plain.position(chunk + 1)], width)
        start = end
        for plane in stored:
            data[end : end + len(plane)] = plane
            end += len(plane)
        sizes.append(tuple(map(len, stored)))
        digests.append(digest(data[start:end]))
    length = end - plain.header_size
    header = header_bytes(
        [("planes", "uint8", (length,), length)], {"compression": COMPRESSION, "original": plain.name}
    )
    data = data[plain.header_size - len(header) : end]
    data[: len(header)] = header
    compressed = Compressed(width, tuple(sizes), plain.name)
    return ShardRecord(
        len(header), digest(header), plain.data_size, plain.chunk_size, b"".join(digests), compressed
    ), data
