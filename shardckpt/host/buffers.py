"""Page-aligned host memory, kept between calls so that it is faulted in and pinned only once."""

import ctypes
import mmap
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from shardckpt.storage.linux import IS_LINUX, address_of

SHARD_BYTES = 64 << 20  # of data
SLOT_BYTES = SHARD_BYTES + (4 << 20)  # with its header
WINDOW_BYTES = SLOT_BYTES // 4
HUGE_PAGE = 2 << 20
_MADV_WIPEONFORK = 18
_MADV_POPULATE_WRITE = 23
_SMALL_COPY_BYTES = 64 << 10
_Memory = ctypes.c_char * (1 << 62)  # one class for every length, since ctypes is slow to make them
# For small copies, which take less time than a call through ctypes and giving up the GIL.
_ALL_MEMORY = memoryview(_Memory.from_address(0)).cast("B")
if IS_LINUX:  # mmap's own madvise holds the GIL
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def copy_memory(to: int, source: int, length: int) -> None:
    if length > _SMALL_COPY_BYTES:
        ctypes.memmove(to, source, length)
    else:
        _ALL_MEMORY[to : to + length] = _ALL_MEMORY[source : source + length]


def ask_for_huge_pages(address: int, length: int) -> None:
    """For new memory that is about to be filled. Faulting it in page by page takes longer than the read."""
    if IS_LINUX and length >= 2 * HUGE_PAGE:
        lead = -address % mmap.PAGESIZE
        _madvise(address + lead, length - lead - mmap.PAGESIZE, mmap.MADV_HUGEPAGE)


def are_small(total: int, copies: int) -> bool:
    return total <= _SMALL_COPY_BYTES * copies


def gather_memory(to: int, sources: Sequence[int], lengths: Sequence[int]) -> None:
    """Copies many ranges to lie one after another."""
    is_small, memory = are_small(sum(lengths), len(lengths)), _ALL_MEMORY
    for source, length in zip(sources, lengths, strict=True):
        if is_small:
            memory[to : to + length] = memory[source : source + length]
        else:
            ctypes.memmove(to, source, length)
        to += length


def memory_at(address: int, length: int) -> memoryview:
    """A view of memory that the caller keeps alive."""
    return memoryview(_Memory.from_address(address)).cast("B")[:length]


class Buffer:
    def __init__(self, size: int) -> None:
        if IS_LINUX:
            memory = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
            # Data loader workers fork. Copy-on-write would move pages from under a DMA in flight.
            for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
                with suppress(OSError):
                    memory.madvise(advice)
        else:
            memory = mmap.mmap(-1, size + HUGE_PAGE)
        start = -address_of(memoryview(memory)) % HUGE_PAGE
        self.view = memoryview(memory)[start : start + size]
        self.address = address_of(self.view)
        self.unpin: Callable[[], object] | None = None
        self._may_be_pinned = True
        self._pinning = threading.Lock()

    def fault_in(self) -> None:
        """Changes no byte, since another window of a slot may be in use. Where it fails, pinning does the same."""
        if IS_LINUX:
            _madvise(self.address, len(self.view), _MADV_POPULATE_WRITE)

    def pin_once(self, pin: Callable[["Buffer"], None]) -> None:
        with self._pinning:
            if self._may_be_pinned:
                self._may_be_pinned = False
                pin(self)

    def release(self) -> None:
        if self.unpin:
            self.unpin()
            self.unpin = None


class Window(NamedTuple):
    """A quarter of a slot, which is what a reader needs at a time."""

    slot: Buffer
    start: int

    @property
    def view(self) -> memoryview:
        return self.slot.view[self.start : self.start + WINDOW_BYTES]

    @property
    def address(self) -> int:
        return self.slot.address + self.start


class SlotPool:
    """Lends slots to writers and windows to readers. It keeps as many slots as they have needed at once."""

    def __init__(self) -> None:
        self._idle: list[Buffer] = []
        self._windows: dict[Buffer, list[Window]] = {}  # the free ones of each slot that is lent in parts
        self._lock = threading.Lock()

    @contextmanager
    def slot(self, size: int = SLOT_BYTES) -> Iterator[Buffer]:
        """Only another writer's shard can be larger than a slot. It gets a buffer that is not kept."""
        with self._lock:
            buffer = self._take() if size <= SLOT_BYTES else Buffer(size)
        try:
            yield buffer
        finally:
            if size <= SLOT_BYTES:
                self._idle.append(buffer)

    @contextmanager
    def window(self) -> Iterator[Window]:
        with self._lock:
            free = next(filter(None, self._windows.values()), None)
            if not free:
                slot = self._take()
                starts = reversed(range(0, SLOT_BYTES, WINDOW_BYTES))
                free = self._windows[slot] = [Window(slot, start) for start in starts]
            window = free.pop()
        try:
            yield window
        finally:
            with self._lock:
                free.append(window)
                if len(free) * WINDOW_BYTES == SLOT_BYTES:
                    del self._windows[window.slot]
                    self._idle.append(window.slot)

    def release_idle(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().release()

    def _take(self) -> Buffer:
        return self._idle.pop() if self._idle else Buffer(SLOT_BYTES)
