"""Plans the reads of one shard: which chunks, in which tasks, and where each byte goes."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

from shardckpt.format.index import ShardRecord

READ_BYTES = 16 << 20
_SMALL_SPAN_BYTES = 64 << 10


class Span(NamedTuple):
    """Wanted bytes of a shard's data. They go to `address`, or into tensors.

    For those, `pair_up(some of the bytes, where in the data they start)` gives (tensor, its values) pairs.
    """

    start: int
    stop: int
    address: int = 0
    pair_up: Callable[[memoryview, int], Iterable[Any]] | None = None


class Task(NamedTuple):
    shard: ShardRecord
    chunks: range  # empty for the header
    spans: list[Span]  # by their start

    @property
    def position(self) -> int:
        return self.shard.position(self.chunks.start) if self.chunks else 0

    @property
    def length(self) -> int:
        """In the file."""
        return self.shard.position(self.chunks.stop) - self.position if self.chunks else self.shard.header_size

    @property
    def goes_in_steps(self) -> bool:
        """Whether the bytes can go straight to a few ranges of memory, which do not overlap in the shard."""
        spans = self.spans
        return (
            not self.shard.compressed
            and len(spans) <= 4 + self.length // _SMALL_SPAN_BYTES
            and not any(span.pair_up for span in spans)
            and all(before.stop <= after.start for before, after in pairwise(spans))
        )

    def in_windows(self) -> list["Task"]:
        """The task in parts that each fit a window."""
        return self.in_parts(max(1, READ_BYTES // self.shard.chunk_size))

    def in_parts(self, most: int) -> list["Task"]:
        """Of at most that many chunks."""
        if len(self.chunks) <= most:
            return [self]
        parts = [Task(self.shard, self.chunks[at : at + most], []) for at in range(0, len(self.chunks), most)]
        base, size = self.shard.data_offset(self.chunks.start), most * self.shard.chunk_size
        for span in self.spans:
            for part in parts[max(0, span.start - base) // size : (span.stop - 1 - base) // size + 1]:
                part.spans.append(span)
        return parts

    def stretches(self) -> Iterator[tuple[int, int]]:
        """The length and address of each stretch of the data in turn. An unwanted one has the address 0."""
        at, end = self.shard.data_offset(self.chunks.start), self.shard.data_offset(self.chunks.stop)
        for start, stop, address, _ in self.spans:
            if at < start:
                yield start - at, 0
                at = start
            if (length := min(stop, end) - at) > 0:
                yield length, address + at - start if address else 0
                at += length
        if at < end:
            yield end - at, 0


def everything(shard: ShardRecord) -> list[Span]:
    return [Span(0, shard.data_size)]


def tasks_for(shard: ShardRecord, spans: list[Span]) -> list[Task]:
    """The header, then each run of neighbouring chunks that the spans touch."""
    runs: list[tuple[int, list[Span]]] = []
    stops: list[int] = []
    for span in sorted(spans, key=itemgetter(0)):
        first, stop = span.start // shard.chunk_size, -(-span.stop // shard.chunk_size)
        if stops and first <= stops[-1]:
            runs[-1][1].append(span)
            stops[-1] = max(stops[-1], stop)
        else:
            runs.append((first, [span]))
            stops.append(stop)
    tasks = (Task(shard, range(first, stop), members) for (first, members), stop in zip(runs, stops, strict=True))
    return [Task(shard, range(0), []), *tasks]


def one_by_one(tasks: Iterable[Task]) -> list[list[Task]]:
    """A batch for each window of the tasks."""
    return [[part] for task in tasks for part in task.in_windows()]


def in_batches(by_shard: list[list[Task]], threads: int) -> list[list[Task]]:
    """Tasks that share one opening of their file. The last shards go in parts, so that the threads end together."""
    whole = max(0, len(by_shard) - threads)
    return by_shard[:whole] + one_by_one(chain.from_iterable(by_shard[whole:]))
