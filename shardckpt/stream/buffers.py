"""Page-aligned host memory, kept between calls so that it is faulted in and pinned only once."""

import ctypes
import mmap
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate

from shardckpt.storage.linux import IS_LINUX, address_of

_HUGE_PAGE = 2 << 20
_MADV_WIPEONFORK = 18
_SMALL_COPY_BYTES = 64 << 10
# Giving up the GIL costs more than a small copy does.
_memmove_holding_gil = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
)


def copy_memory(to: int, source: int, length: int) -> None:
    (ctypes.memmove if length > _SMALL_COPY_BYTES else _memmove_holding_gil)(to, source, length)


def gather_memory(to: int, sources: Sequence[int], lengths: Sequence[int]) -> None:
    """Copies many ranges to lie one after another. The loop runs in C."""
    copy = ctypes.memmove if sum(lengths) > _SMALL_COPY_BYTES * len(lengths) else _memmove_holding_gil
    deque(map(copy, accumulate(lengths, initial=to), sources, lengths), maxlen=0)


def memory_at(address: int, length: int) -> memoryview:
    """A view of memory that the caller keeps alive."""
    # ctypes makes a class for each array length, so round the length up to keep them few.
    return memoryview((ctypes.c_char * (1 << length.bit_length())).from_address(address)).cast("B")[:length]


class Buffer:
    def __init__(self, size: int) -> None:
        if IS_LINUX:
            memory = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
            # Data loader workers fork. Copy-on-write would move pages from under a DMA in flight.
            for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
                with suppress(OSError):
                    memory.madvise(advice)
        else:
            memory = mmap.mmap(-1, size + _HUGE_PAGE)
        start = -address_of(memoryview(memory)) % _HUGE_PAGE
        self.view = memoryview(memory)[start : start + size]
        self.address = address_of(self.view)
        self.unpin: Callable[[], object] | None = None

    def release(self) -> None:
        if self.unpin:
            self.unpin()
            self.unpin = None


class SlotPool:
    """Lends buffers. It keeps as many of each size as threads have needed at once."""

    def __init__(self) -> None:
        self._idle: defaultdict[int, list[Buffer]] = defaultdict(list)

    @contextmanager
    def borrow(self, size: int) -> Iterator[Buffer]:
        try:
            buffer = self._idle[size].pop()
        except IndexError:
            buffer = Buffer(size)
        try:
            yield buffer
        finally:
            self._idle[size].append(buffer)

    def release_idle(self) -> None:
        for buffers in list(self._idle.values()):
            with suppress(IndexError):
                while True:
                    buffers.pop().release()
