"""The copies of one load from windows of host memory into tensors. Those to a GPU run while the next is read."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count

import torch

from shardckpt.format.boxes import cut, whole
from shardckpt.gpu import cuda
from shardckpt.gpu.workspace import gpus_among
from shardckpt.host.buffers import Window
from shardckpt.host.tensors import as_bits, copy_bits
from shardckpt.host.workers import run_parallel
from shardckpt.host.workspace import Workspace

# A strided or converting transfer makes a temporary of its own size on the GPU.
SLAB_BYTES = 4 << 20


class _Lane:
    """A stream on each GPU, and two windows that take turns. One thread uses it at a time."""

    def __init__(self, number: int, windows: list[Window]) -> None:
        self.number = number
        self.windows = windows
        self.in_flight: dict[Window, list[tuple[cuda.Gpu, cuda.Event]]] = {window: [] for window in windows}


class Uploads:
    """Make it on the calling thread: its copies follow what that has queued."""

    def __init__(self, devices: Iterable[torch.device], workspace: Workspace) -> None:
        self._gpus, self._slots = gpus_among(devices, workspace), workspace.slots
        self._idle: list[_Lane] = []
        self._lane_of: dict[Window, _Lane] = {}
        self._numbers = count()
        self._borrowed = ExitStack()
        self._lock = threading.Lock()
        self._queued_before = [(kept.gpu, kept.gpu.record()) for kept in self._gpus.values()]

    def run(self, read: Callable[[], object]) -> None:
        """Calls `read`, which makes the copies. None is in flight when this ends, even if Ctrl-C ends it."""
        run_parallel([read], self._read_and_drain, threads=1, shielded=bool(self._gpus))

    def _read_and_drain(self, read: Callable[[], object]) -> None:
        with self._borrowed:
            try:
                read()
            finally:
                for window, lane in self._lane_of.items():
                    for gpu, event in lane.in_flight[window]:
                        gpu.wait(event)

    @contextmanager
    def window(self) -> Iterator[Window]:
        """A window that no copy reads any more."""
        if not self._gpus:
            with self._slots.window() as window:
                yield window
            return
        with self._lock:
            lane = self._idle.pop() if self._idle else self._new_lane()
        lane.windows.reverse()
        window = lane.windows[0]
        for gpu, event in lane.in_flight[window]:
            gpu.wait(event)
        for kept in self._gpus.values():
            kept.pin(window.slot)
        try:
            yield window
        finally:
            lane.in_flight[window] = []
            for kept in self._gpus.values():
                with kept.gpu.working():
                    lane.in_flight[window].append((kept.gpu, kept.gpu.record(lane.number)))
            self._idle.append(lane)

    def _new_lane(self) -> _Lane:
        lane = _Lane(next(self._numbers), [self._borrowed.enter_context(self._slots.window()) for _ in range(2)])
        self._lane_of.update(dict.fromkeys(lane.windows, lane))
        for gpu, event in self._queued_before:
            with gpu.working(lane.number):
                gpu.queue_wait(event)
        return lane

    def copy(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]], window: Window) -> None:
        """Copies into the first of each pair from the second, which lies in the window."""
        queued: dict[torch.device, list[tuple[torch.Tensor, torch.Tensor]]] = {}
        for to, source in pairs:
            if to.device in self._gpus:
                queued.setdefault(to.device, []).extend(_in_slabs(*as_bits(to, source)))
            else:
                copy_bits(to, source)
        for device, slabs in queued.items():
            with self._gpus[device].gpu.working(self._lane_of[window].number):
                cuda.launch(partial(_copy_all, slabs))


def _in_slabs(to: torch.Tensor, source: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
    if to.dtype == source.dtype and to.is_contiguous() and source.is_contiguous():
        return [(to, source)]
    box = whole(tuple(to.shape))
    slabs = cut(box, SLAB_BYTES // max(to.element_size(), source.element_size()))
    return [(to[slab.slices_in(box)], source[slab.slices_in(box)]) for slab in slabs]


def _copy_all(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    for to, source in pairs:
        to.copy_(source, non_blocking=True)
