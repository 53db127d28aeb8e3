"""Passes the CPU off as a GPU that is as strict as a real one. It stands in for torch.cuda and for the driver.

Nothing that is queued on a stream runs until something waits for it, so a missing wait gives wrong bytes.
"""

import sys
import threading
import time
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch

import shardckpt
from shardckpt.gpu import cuda
from shardckpt.host import buffers

RELAXED, CONTEXT = 2, 77


class Transfer(NamedTuple):
    to_host: bool
    size: int
    is_pinned: bool
    needs_a_temporary: bool


class Stream:
    def __init__(self, gpu):
        self.gpu, self.queue, self.done = gpu, [], 0

    def wait_event(self, event):
        assert not (self is self.gpu.training and self.gpu.capturing), "a capture waits for an event outside it"
        if self.gpu.is_needed():
            self.queue.append(event.reach)

    def run(self, until=None):
        with self.gpu.lock:
            while self.done < (len(self.queue) if until is None else until):
                work, self.queue[self.done] = self.queue[self.done], None
                self.done += 1
                work()


class Event:
    def __init__(self, gpu):
        self.gpu = gpu

    def record(self, stream):
        self.gpu.check_thread()
        self.stream, self.position = stream, len(stream.queue)

    def reach(self):
        self.stream.run(self.position)

    def synchronize(self):
        if self.gpu.is_needed():
            deadline = time.monotonic() + 60
            while self.gpu.is_slow and self.stream.done < self.position:
                assert time.monotonic() < deadline, "it waits for a device that the test holds still"
                time.sleep(0.001)
            self.reach()


class _Watch(torch.overrides.TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function is torch.Tensor.copy_:
            self.gpu.note_copy(*arguments[:2])
        elif function is torch._foreach_copy_:
            for pair in zip(*arguments[:2], strict=True):
                self.gpu.note_copy(*pair)
        return function(*arguments, **keywords or {})


class LateGpu:
    def __init__(self, monkeypatch):
        self.lock, self.thread = threading.RLock(), threading.local()
        self.training = Stream(self)
        self.streams, self.buffers, self.pinned, self.transfers = [], [], {}, []
        self.capturing = self.is_slow = self.refuses_pins = self.broke_a_capture = False
        self.free_bytes = 1 << 40
        self.waits, self.ignored_wait = set(), None
        make_buffer, allocate = buffers.Buffer.__init__, cuda.Gpu.allocate

        def made(buffer, size):
            make_buffer(buffer, size)
            self.buffers.append(buffer)

        def allocated(gpu, size):
            self.check_thread()
            if size > self.free_bytes:
                return None
            self.free_bytes -= size
            return allocate(gpu, size)

        monkeypatch.setattr(buffers.Buffer, "__init__", made)
        monkeypatch.setattr(cuda.Gpu, "allocate", allocated)
        for name, value in {
            "DEVICE_TYPE": "cpu",
            "runtime": self,
            "driver": lambda: self,
            "launch": self.launch,
        }.items():
            monkeypatch.setattr(cuda, name, value)

    def train(self, work):
        """Queues work on the training stream, as a kernel or a graph's replay does. It bumps no version counter."""
        self.training.queue.append(work)

    @contextmanager
    def capture(self):
        self.capturing = True
        try:
            yield
        finally:
            self.capturing = False
        assert not self.broke_a_capture

    def assert_idle(self):
        assert all(stream.done == len(stream.queue) or not any(map(_is_copy, stream.queue)) for stream in self.streams)

    def check_thread(self):
        if threading.current_thread() is not threading.main_thread():
            self.broke_a_capture |= self.capturing and getattr(self.thread, "mode", 0) != RELAXED
            assert not self.broke_a_capture, "a thread that is not relaxed made a call during a capture"
            assert getattr(self.thread, "context", None) == CONTEXT, "a thread without the context made a call"

    def is_needed(self):
        """Notes the line of shardckpt that waits, and whether the test has removed that wait."""
        self.check_thread()
        frame = sys._getframe(2)
        while frame.f_code.co_filename == cuda.__file__:
            frame = frame.f_back
        site = f"{frame.f_code.co_name}+{frame.f_lineno - frame.f_code.co_firstlineno}"
        self.waits.add(site)
        return site != self.ignored_wait

    def note_copy(self, to, source):
        for side in (to, source):
            for buffer in self.buffers:
                if 0 <= side.data_ptr() - buffer.address < len(buffer.view):
                    is_direct = to.dtype == source.dtype and to.is_contiguous() and source.is_contiguous()
                    size = max(to.nbytes, source.nbytes)
                    self.transfers.append(Transfer(side is to, size, buffer.address in self.pinned, not is_direct))

    def launch(self, work):
        def run():
            with torch.inference_mode(), _Watch(self):
                work()

        self.check_thread()
        run.is_copy, stream = True, self.current_stream()
        assert stream is not self.training or threading.current_thread() is threading.main_thread()
        stream.queue.append(run)

    # torch.cuda

    def device(self, device):
        self.check_thread()
        return nullcontext()

    def current_stream(self, device=None):
        return getattr(self.thread, "stream", self.training)

    @contextmanager
    def stream(self, stream):
        before, self.thread.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self.thread.stream = before

    def Stream(self, device, priority):
        self.check_thread()
        self.streams.append(stream := Stream(self))
        return stream

    def Event(self, blocking):
        return Event(self)

    def is_current_stream_capturing(self):
        return self.capturing and threading.current_thread() is threading.main_thread()

    # The driver

    def cuThreadExchangeStreamCaptureMode(self, mode):
        self.thread.mode, mode._obj.value = mode._obj.value, getattr(self.thread, "mode", 0)

    def cuCtxGetCurrent(self, context):
        is_main = threading.current_thread() is threading.main_thread()
        context._obj.value = CONTEXT if is_main else getattr(self.thread, "context", None)

    def cuCtxSetCurrent(self, context):
        self.thread.context = context.value

    def cuMemHostRegister_v2(self, address, size, flags):
        self.check_thread()
        assert address.value not in self.pinned and size.value <= buffers.SLOT_BYTES
        if self.refuses_pins:
            return 2
        self.pinned[address.value] = size.value
        return 0

    def cuMemHostUnregister(self, address):
        self.check_thread()
        del self.pinned[address.value]


def _is_copy(work):
    return getattr(work, "is_copy", False)


@contextmanager
def late_gpu(monkeypatch):
    shardckpt.release_buffers()
    with monkeypatch.context() as patch:
        # So that a result which was never waited for cannot be right by chance.
        torch.use_deterministic_algorithms(True)
        gpu = LateGpu(patch)
        try:
            yield gpu
        finally:
            gpu.is_slow = False
            shardckpt.release_buffers()
            torch.use_deterministic_algorithms(False)
        gpu.assert_idle()
        assert gpu.pinned == {} and getattr(gpu.thread, "mode", 0) == 0
