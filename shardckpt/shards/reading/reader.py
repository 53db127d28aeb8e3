"""Reads ranges of shards. No call returns before every byte that it read has matched its digest."""

import threading
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Protocol

from zstandard import ZstdError

from shardckpt.errors import DamagedError
from shardckpt.format import planes
from shardckpt.format.digests import ChunkHashes, digest
from shardckpt.format.index import ShardRecord
from shardckpt.format.shard import ALIGNMENT, round_up
from shardckpt.host import machine
from shardckpt.host.buffers import SlotPool, Window, copy_memory
from shardckpt.host.workers import Progress, ProgressCallback, run_parallel
from shardckpt.host.workspace import Workspace
from shardckpt.shards.locator import ShardLocator
from shardckpt.shards.reading.in_place import copy_into_place, read_into_place
from shardckpt.shards.reading.mending import Mending
from shardckpt.shards.reading.ranges import READ_BYTES, Span, Task, in_batches, one_by_one, tasks_for
from shardckpt.storage.interface import Entry, File
from shardckpt.storage.location import Location
from shardckpt.text import log

FEWEST_UNCACHED_THREADS = 8  # they mostly wait for the storage
_MOST_CACHED_THREADS = 12  # more only queue for the GIL


class Damage(NamedTuple):
    shard: ShardRecord
    start: int  # the range of its data that is lost
    stop: int
    message: str


class Receiver(Protocol):
    """Takes the bytes that go into tensors, and lends the windows that they pass through."""

    def window(self) -> AbstractContextManager[Window]: ...

    def copy(self, pairs: Iterable[Any], window: Window) -> None: ...


def size_problem(file: Location, entry: Entry | None, size: int) -> str | None:
    if entry is None or entry.is_folder:
        return f"{file} is missing."
    if entry.size == size:
        return None
    how = "empty" if not entry.size else "cut short" if entry.size < size else "too long"
    return f"{file} is {how}: it has {entry.size:,} bytes in place of {size:,}."


@dataclass
class ShardReader:
    locator: ShardLocator
    workspace: Workspace
    from_device: bool = False  # never from the page cache
    damage: list[Damage] | None = None  # where given, damage is noted here and the reading goes on
    receiver: Receiver | None = None
    mending: Mending | None = None

    def __post_init__(self) -> None:
        self._cores = machine.cores()
        # With more threads at work than cores, all would finish late, and the storage would stand idle until then.
        self._on_a_core = threading.Semaphore(self._cores)

    def read(
        self,
        wanted: dict[ShardRecord, list[Span]],
        progress: ProgressCallback | None = None,
        threads: int | None = None,
    ) -> None:
        by_shard = [tasks_for(shard, spans) for shard, spans in wanted.items()]
        total = sum(task.length for tasks in by_shard for task in tasks)
        tracker = Progress(progress, total)
        uncached: list[Task] = []

        def work(cached: bool, tasks: list[Task]) -> None:
            first, *others = self.locator.copies(tasks[0].shard.name)
            is_read = self._read_any([first, *others], tasks, cached) if others else self._read(first, tasks, cached)
            if is_read:
                tracker.advance(sum(task.length for task in tasks))
            else:
                uncached.extend(tasks)

        if self.from_device:
            uncached += chain.from_iterable(by_shard)
        else:
            # Cached reads wait for nothing, so more threads than cores would only fight over the GIL.
            count = threads or min(machine.threads(), self._cores, _MOST_CACHED_THREADS, 1 + total // READ_BYTES)
            run_parallel(by_shard if threads else in_batches(by_shard, count), partial(work, True), count)
        if uncached:
            count = threads or max(machine.threads(), FEWEST_UNCACHED_THREADS)
            run_parallel(one_by_one(uncached), partial(work, False), count)

    def _read(self, file: Location, tasks: list[Task], cached: bool) -> bool:
        try:
            return file.reading(partial(self._read_cached if cached else self._read_uncached, tasks))
        except (FileNotFoundError, IsADirectoryError):
            for task in tasks:
                self.note_damage(task.shard, task.chunks, "is missing")
        return True

    def _read_any(self, copies: list[Location], tasks: list[Task], cached: bool) -> bool:
        """Each chunk comes from the first copy in which it is intact."""
        if (is_read := self._read_first_intact(copies, tasks, cached)) is not None:
            return is_read
        chunks = [part for task in tasks for part in task.in_parts(1)]
        if len(chunks) > 1:
            return all(self._read_any(copies, [chunk], cached=False) for chunk in chunks)
        return self._read(copies[0], chunks, cached=False)  # which notes the damage

    def _read_first_intact(self, copies: list[Location], tasks: list[Task], cached: bool) -> bool | None:
        """`_read` of the first copy in which all these tasks are intact. None where each copy has some damage."""
        raising = replace(self, damage=None)
        failures: list[Exception] = []
        for file in copies:
            try:
                # After a failure it reads from the device, and that goes in windows.
                parts = [part for task in tasks for part in task.in_windows()] if failures else tasks
                is_read = raising._read(file, parts, cached and not failures)
            except (DamagedError, OSError) as error:
                failures.append(error)
            else:
                if failures:
                    log.warning("%s cannot be read or is damaged, so %s is used.", copies[0], file)
                return is_read
        if storage_failure := next((each for each in failures if isinstance(each, OSError)), None):
            raise storage_failure  # which proves no damage
        return None

    def _read_cached(self, tasks: list[Task], file: File) -> bool:
        """Returns False, with nothing read, where the bytes are not in the page cache."""
        if not file.is_cached(tasks[-1].position, tasks[-1].length):
            return False
        for task in tasks:
            # What goes straight into place needs no window to fit in.
            is_direct = task.goes_in_steps and not (self.mending and task.shard in self.mending.spans)
            for part in [task] if is_direct else task.in_windows():
                self._read_task(file, part, cached=True)
        return True

    def _read_uncached(self, tasks: list[Task], file: File) -> bool:
        file.bypass_cache()
        for task in tasks:
            self._read_task(file, task, cached=False)
        return True

    def _read_task(self, file: File, task: Task, cached: bool) -> None:
        with (self.receiver or self.workspace.slots).window() as window:
            if self.mending and task.shard in self.mending.spans:
                self._read_with_mending(file, task, window, self.mending)
            elif not task.chunks:
                if digest(_stored(file, task, window)) != task.shard.header_digest:
                    self.note_damage(task.shard, task.chunks, "has a header that does not match its digest")
            elif task.shard.compressed:
                self._expand(file, task, window)
                self._deliver(task, window)
            elif not task.goes_in_steps:
                self._check(task, _stored(file, task, window))
                self._deliver(task, window)
            elif cached:
                self._judge(task, read_into_place(file, task, window))
            else:
                stored = _stored(file, task, window)
                with self._on_a_core:
                    hashes = copy_into_place(stored, task, window)
                self._judge(task, hashes)

    def _read_with_mending(self, file: File, task: Task, window: Window, mending: Mending) -> None:
        """Nothing is delivered before it has matched, since the place that it goes to may hold the right bytes."""
        noting = replace(self, damage=[], mending=None)
        shard, base = task.shard, task.shard.data_offset(task.chunks.start)
        if not task.chunks:
            if digest(_stored(file, task, window)) != shard.header_digest:
                mending.mended.add(shard.name)  # no reader needs the header
            return
        if shard.compressed:
            noting._expand(file, task, window)
        else:
            noting._check(task, _stored(file, task, window))

        for _, start, stop, message in noting.damage or ():
            if not mending.mend(shard, start, window.view[start - base : stop - base]):
                raise DamagedError(message)
        self._deliver(task, window)

    def _check(self, task: Task, stored: memoryview) -> Sequence[int]:
        hashes = ChunkHashes(task.shard.lengths(task.chunks))
        with self._on_a_core:
            hashes.take(stored)
        return self._judge(task, hashes)

    def _judge(self, task: Task, hashes: ChunkHashes) -> Sequence[int]:
        """Notes each damaged chunk, and returns those that are intact."""
        shard, intact = task.shard, []
        if b"".join(hashes.found) == shard.digests_of(task.chunks):
            return task.chunks
        for chunk, found in zip(task.chunks, hashes.found, strict=False):
            if found == shard.digest_of(chunk):
                intact.append(chunk)
            else:
                where = f"bytes {shard.position(chunk):,} to {shard.position(chunk + 1):,}"
                self.note_damage(shard, range(chunk, chunk + 1), f"is corrupt: {where} do not match their digest")
        if unread := task.chunks[len(hashes.found) :]:
            self.note_damage(shard, unread, "is cut short")
        return intact

    def _expand(self, file: File, task: Task, into: Window) -> None:
        shard, base = task.shard, task.shard.data_offset(task.chunks.start)
        assert shard.compressed
        with self.workspace.slots.window() as window:
            stored = _stored(file, task, window)
            for chunk in self._check(task, stored):
                out = into.view[shard.data_offset(chunk) - base : shard.data_offset(chunk + 1) - base]
                try:
                    planes.decompress(
                        stored[shard.position(chunk) - task.position :], shard.compressed.sizes[chunk], out
                    )
                except (ValueError, ZstdError):
                    self.note_damage(shard, range(chunk, chunk + 1), "is malformed: a chunk does not decompress")

    def _deliver(self, task: Task, window: Window) -> None:
        """The task's data lies at the start of the window."""
        base, end = task.shard.data_offset(task.chunks.start), task.shard.data_offset(task.chunks.stop)
        view, source = window.view, window.address
        pairs: list[Any] = []
        for span_start, span_stop, address, pair_up in task.spans:
            start, stop = max(span_start, base), min(span_stop, end)
            if start < stop and address:
                copy_memory(address + start - span_start, source + start - base, stop - start)
            elif start < stop and pair_up:
                pairs += pair_up(view[start - base : stop - base], start)
        if pairs and self.receiver:
            self.receiver.copy(pairs, window)

    def note_damage(self, shard: ShardRecord, chunks: range, cause: str) -> None:
        self.workspace.trusted.revoke(shard.name)
        message = f"{self.locator.locate(shard.name)} {cause}."
        if self.damage is None:
            raise DamagedError(message)
        self.damage.append(Damage(shard, shard.data_offset(chunks.start), shard.data_offset(chunks.stop), message))


def _stored(file: File, task: Task, window: Window) -> memoryview:
    """Reads a task's bytes with the alignment that O_DIRECT needs. Only a compressed shard's start further in."""
    lead = task.position % ALIGNMENT
    count = file.read_into(window.view[: round_up(lead + task.length)], task.position - lead)
    return window.view[lead : min(count, lead + task.length)]


def read_whole(folder: Location, shard: ShardRecord, into: memoryview) -> memoryview:
    """The shard's file as it is stored, checked. `into` is page-aligned."""

    def read(opened: File) -> int:
        opened.bypass_cache()
        return opened.read_into(into[: round_up(shard.size)], 0)

    problems = []
    for file in (folder / shard.name).copies():
        if problem := size_problem(file, file.stat(), shard.size):
            problems.append(problem)
        elif shard.matches(stored := into[: file.reading(read)]):
            return stored
        else:
            problems.append(f"{file} is corrupt: it does not match its digests.")
    raise DamagedError(" ".join(problems))


def is_on_device(file: Location, data: bytes | memoryview, slots: SlotPool) -> bool:
    """Whether the file, read past the page cache, is exactly `data`."""

    def compare(opened: File) -> bool:
        opened.bypass_cache()
        with slots.window() as window:
            for start in range(0, len(data) + 1, READ_BYTES):
                count = opened.read_into(window.view[:READ_BYTES], start)
                if digest(window.view[:count]) != digest(memoryview(data)[start : start + READ_BYTES]):
                    return False
        return True

    return file.reading(compare)
