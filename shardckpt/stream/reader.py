"""Reads ranges of shards. No call returns before every byte that it read has matched its digest."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import NamedTuple

from zstandard import ZstdError

from shardckpt.errors import DamagedError
from shardckpt.format import planes
from shardckpt.format.digests import digest
from shardckpt.format.index import ShardRecord
from shardckpt.format.shard import ALIGNMENT, round_up
from shardckpt.storage.interface import Entry, File
from shardckpt.storage.location import Location
from shardckpt.stream.buffers import Buffer, SlotPool, copy_memory, memory_at
from shardckpt.stream.workers import Progress, ProgressCallback, cores, run_parallel
from shardckpt.stream.workspace import Workspace

READ_THREADS = 8
_READ_BYTES = 16 << 20
_WINDOW_BYTES = _READ_BYTES + 2 * ALIGNMENT
_SMALL_RUN_BYTES = 1 << 20  # stays in the CPU's cache between being copied and being hashed
_FEW_SPANS = 64


class Span(NamedTuple):
    """Wanted bytes of a shard's data. They go to `address`, or to `deliver(buffer, offset in it, start, stop)`."""

    start: int
    stop: int
    address: int = 0
    deliver: Callable[[Buffer, int, int, int], None] | None = None


class Damage(NamedTuple):
    shard: ShardRecord
    start: int  # the range of its data that is lost
    stop: int
    message: str


class _Task(NamedTuple):
    shard: ShardRecord
    chunks: range  # empty for the header
    spans: list[Span]


def size_problem(file: Location, entry: Entry | None, size: int) -> str | None:
    if entry is None or entry.is_folder:
        return f"{file} is missing."
    if entry.size == size:
        return None
    how = "empty" if not entry.size else "cut short" if entry.size < size else "too long"
    return f"{file} is {how}: it has {entry.size:,} bytes in place of {size:,}."


def everything(shard: ShardRecord) -> list[Span]:
    return [Span(0, shard.data_size)]


@dataclass
class ShardReader:
    folder: Location
    workspace: Workspace
    from_device: bool = False  # never from the page cache
    damage: list[Damage] | None = None  # where given, damage is noted here and the reading goes on
    settle: Callable[[], None] | None = None  # waits until deliveries no longer use their buffer

    def read(
        self,
        wanted: dict[ShardRecord, list[Span]],
        progress: ProgressCallback | None = None,
        threads: int = READ_THREADS,
    ) -> None:
        tasks = [task for shard, spans in wanted.items() for task in _tasks(shard, spans)]
        tracker = Progress(progress, sum(map(_stored_length, tasks)))

        uncached: list[_Task] = []

        def read_if_cached(file: File, task: _Task) -> bool:
            shard, chunks, _ = task
            cached = file.is_cached(shard.position(chunks.start) if chunks else 0, _stored_length(task))
            if cached:
                self._read_task(file, task, cached=True)
            return cached

        def read_from_device(file: File, task: _Task) -> bool:
            file.bypass_cache()
            self._read_task(file, task, cached=False)
            return True

        def work(read: Callable[[File, _Task], bool], task: _Task) -> None:
            try:
                if not (self.folder / task.shard.name).reading(lambda file: read(file, task)):
                    return uncached.append(task)
            except (FileNotFoundError, IsADirectoryError):
                self._damaged(task.shard, task.chunks, "is missing")
            tracker.advance(_stored_length(task))

        if not self.from_device:
            # Cached reads wait for nothing, so more threads than cores would only fight over the GIL.
            run_parallel(tasks, partial(work, read_if_cached), min(threads, cores()))
        run_parallel(tasks if self.from_device else uncached, partial(work, read_from_device), threads)

    def _read_task(self, file: File, task: _Task, cached: bool) -> None:
        shard, chunks, spans = task
        with self.workspace.slots.borrow(_WINDOW_BYTES) as window:
            if not chunks:
                header = window.view[: shard.header_size]
                if digest(header[: file.read_into(header, 0)]) != shard.header_digest:
                    self._damaged(shard, chunks, "has a header that does not match its digest")
                return
            if not cached or shard.compressed:
                return self._read_through_window(file, task, window)
            for run, span in _runs(task):
                if span is None:
                    self._read_through_window(file, _Task(shard, run, spans), window)
                else:
                    self._read_into_place(file, shard, run, span)

    def _read_into_place(self, file: File, shard: ShardRecord, chunks: range, span: Span) -> None:
        start, stop = shard.data_offset(chunks.start), shard.data_offset(chunks.stop)
        target = memory_at(span.address + start - span.start, stop - start)
        for run in _small_runs(shard, chunks):
            view = target[shard.data_offset(run.start) - start : shard.data_offset(run.stop) - start]
            self._check(shard, run, view[: file.read_into(view, shard.position(run.start))])

    def _read_through_window(self, file: File, task: _Task, window: Buffer) -> None:
        shard, chunks, spans = task
        position = shard.position(chunks.start)
        lead = position % ALIGNMENT
        length = file.read_into(window.view[: round_up(lead + _stored_length(task))], position - lead)
        stored = window.view[lead:length]
        if not shard.compressed:
            only_memory = len(spans) <= _FEW_SPANS and not any(span.deliver for span in spans)
            runs = _small_runs(shard, chunks) if only_memory else [chunks]
            for run in runs:
                offset = shard.position(run.start) - position
                self._check(shard, run, stored[offset:])
                self._deliver(_Task(shard, run, spans), window, offset)
            return
        intact = self._check(shard, chunks, stored)
        with self.workspace.slots.borrow(_WINDOW_BYTES) as expanded:
            base = shard.data_offset(chunks.start)
            for chunk in intact:
                out = expanded.view[shard.data_offset(chunk) - base : shard.data_offset(chunk + 1) - base]
                try:
                    planes.decompress(stored[shard.position(chunk) - position :], shard.compressed.sizes[chunk], out)
                except (ValueError, ZstdError):
                    self._damaged(shard, range(chunk, chunk + 1), "is malformed: a chunk does not decompress")
            self._deliver(task, expanded, 0)

    def _check(self, shard: ShardRecord, chunks: range, stored: memoryview) -> list[int]:
        intact = []
        base = shard.position(chunks.start)
        start = 0
        for chunk in chunks:
            stop = shard.position(chunk + 1) - base
            if stop > len(stored):
                self._damaged(shard, range(chunk, chunks.stop), "is cut short")
                break
            if shard.matches(chunk, stored[start:stop]):
                intact.append(chunk)
            else:
                cause = f"is corrupt: bytes {base + start:,} to {base + stop:,} do not match their digest"
                self._damaged(shard, range(chunk, chunk + 1), cause)
            start = stop
        return intact

    def _deliver(self, task: _Task, buffer: Buffer, offset: int) -> None:
        """The task's data lies at `offset` in the buffer."""
        base, end = task.shard.data_offset(task.chunks.start), task.shard.data_offset(task.chunks.stop)
        try:
            for span_start, span_stop, address, deliver in task.spans:
                start, stop = max(span_start, base), min(span_stop, end)
                if start < stop and address:
                    copy_memory(address + start - span_start, buffer.address + offset + start - base, stop - start)
                elif start < stop and deliver:
                    deliver(buffer, offset + start - base, start, stop)
        finally:
            if self.settle:
                self.settle()

    def _damaged(self, shard: ShardRecord, chunks: range, cause: str) -> None:
        self.workspace.trusted.revoke(shard.name)
        message = f"{self.folder / shard.name} {cause}."
        if self.damage is None:
            raise DamagedError(message)
        self.damage.append(Damage(shard, shard.data_offset(chunks.start), shard.data_offset(chunks.stop), message))


def _stored_length(task: _Task) -> int:
    shard, chunks, _ = task
    return shard.position(chunks.stop) - shard.position(chunks.start) if chunks else shard.header_size


def _small_runs(shard: ShardRecord, chunks: range) -> Iterator[range]:
    count = max(1, _SMALL_RUN_BYTES // shard.chunk_size)
    return (chunks[first : first + count] for first in range(0, len(chunks), count))


def _tasks(shard: ShardRecord, spans: list[Span]) -> list[_Task]:
    """The header, then the chunks that the spans touch, in runs that fit a window."""
    most = max(1, _READ_BYTES // shard.chunk_size)
    runs: list[tuple[int, list[int], list[Span]]] = []
    for span in sorted(spans, key=itemgetter(0)):
        chunk, end = span.start // shard.chunk_size, -(-span.stop // shard.chunk_size)
        # Spans can overlap, so one may start in an earlier run than the last.
        at = max(0, bisect_right(runs, chunk, key=itemgetter(0)) - 1)
        while chunk < end:
            if at == len(runs):
                runs.append((chunk, [chunk], []))
            first, stop, members = runs[at]
            if chunk <= stop[0] and chunk < first + most:
                chunk = min(end, first + most)
                stop[0] = max(stop[0], chunk)
                members.append(span)
            at += 1
    return [_Task(shard, range(0), []), *(_Task(shard, range(first, stop[0]), spans) for first, stop, spans in runs)]


def _runs(task: _Task) -> Iterator[tuple[range, Span | None]]:
    """Splits a task into runs that lie wholly in one span's memory, and the runs between them."""
    shard, chunks, spans = task
    at = chunks.start
    if all(before.stop <= after.start for before, after in zip(spans, spans[1:], strict=False)):
        for span in spans:
            first = max(at, -(-span.start // shard.chunk_size))
            end = min(chunks.stop, shard.chunks if span.stop == shard.data_size else span.stop // shard.chunk_size)
            if span.address and first < end:
                if at < first:
                    yield range(at, first), None
                yield range(first, end), span
                at = end
    if at < chunks.stop:
        yield range(at, chunks.stop), None


def read_whole(folder: Location, shard: ShardRecord, into: memoryview) -> memoryview:
    """The shard's file as it is stored, checked. `into` is page-aligned."""
    file = folder / shard.name

    def read(opened: File) -> int:
        opened.bypass_cache()
        return opened.read_into(into[: round_up(shard.size)], 0)

    if problem := size_problem(file, file.stat(), shard.size):
        raise DamagedError(problem)
    stored = into[: file.reading(read)]
    chunks = (shard.matches(at, stored[shard.position(at) : shard.position(at + 1)]) for at in range(shard.chunks))
    if digest(stored[: shard.header_size]) != shard.header_digest or not all(chunks):
        raise DamagedError(f"{file} is corrupt: it does not match its digests.")
    return stored


def is_on_device(file: Location, data: bytes | memoryview, slots: SlotPool) -> bool:
    """Whether the file, read past the page cache, is exactly `data`."""

    def compare(opened: File) -> bool:
        opened.bypass_cache()
        with slots.borrow(_WINDOW_BYTES) as window:
            for start in range(0, len(data) + 1, _READ_BYTES):
                count = opened.read_into(window.view[:_READ_BYTES], start)
                if digest(window.view[:count]) != digest(memoryview(data)[start : start + _READ_BYTES]):
                    return False
        return True

    return file.reading(compare)
