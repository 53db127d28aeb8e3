"""Copies between host buffers and tensors. On CUDA they are DMA transfers on a side stream."""

import threading
from collections.abc import Collection, Sequence
from typing import Any

import torch

from shardckpt.errors import UnsupportedError
from shardckpt.format.boxes import cut, whole
from shardckpt.stream.buffers import Buffer
from shardckpt.text import byte_size

# A strided or converting transfer makes a temporary of its own size on the GPU.
SLAB_BYTES = 16 << 20
_HOST_REGISTER_PORTABLE = 1
_SAME_SIZE_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Cuda:
    """All that shardckpt asks of CUDA."""

    def __init__(self) -> None:
        self._side_streams: dict[torch.device, Any] = {}

    def drives(self, device: torch.device) -> bool:
        return device.type == "cuda"

    def follow_current_stream(self, device: torch.device) -> None:
        """Later transfers wait for the work that the calling thread has queued so far, and for nothing newer."""
        if device not in self._side_streams:
            self._side_streams[device] = torch.cuda.Stream(device)
        self._side_streams[device].wait_stream(torch.cuda.current_stream(device))

    def pin(self, buffer: Buffer, device: torch.device) -> None:
        # Unlike pin_memory=True, this pins the exact size, and memory that is already aligned for O_DIRECT.
        runtime, address = torch.cuda.cudart(), buffer.address
        with torch.cuda.device(device):
            code = int(runtime.cudaHostRegister(address, len(buffer.view), _HOST_REGISTER_PORTABLE))
        if code:
            raise UnsupportedError(
                f"CUDA cannot pin {byte_size(len(buffer.view))} of host memory (error {code}). "
                "Free some memory, or pass a lower memory_budget=."
            )

        def unpin() -> None:
            with torch.cuda.device(device):
                runtime.cudaHostUnregister(address)

        buffer.unpin = unpin

    def enqueue(self, to: torch.Tensor, source: torch.Tensor, device: torch.device) -> None:
        # The device first: a new thread starts on GPU 0, where switching streams would create a context.
        with torch.cuda.device(device), torch.cuda.stream(self._side_streams[device]):
            to.copy_(source, non_blocking=True)

    def wait(self, device: torch.device) -> None:
        with torch.cuda.device(device):
            done = torch.cuda.Event(blocking=True)  # sleeps, where a plain event would spin on a core
            done.record(self._side_streams[device])
            done.synchronize()


backend = Cuda()
_pinning = threading.Lock()


class Transfers:
    """The copies of one save or load. Create it on the training thread; use it from any."""

    def __init__(self, devices: Collection[torch.device]) -> None:
        self._streamed = {device for device in devices if backend.drives(device)}
        self._is_all_on_cpu = not self._streamed and all(device.type == "cpu" for device in devices)
        for device in self._streamed:
            backend.follow_current_stream(device)

    def is_plain_memory(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor's values are the bytes at its address, in order."""
        return (
            tensor.is_cpu
            and tensor.is_contiguous()
            and not (tensor.is_conj() or tensor.is_neg())
            and not (self._streamed and tensor.device in self._streamed)
        )

    def is_all_plain_memory(self, tensors: Sequence[Any], may_be_complex: bool) -> bool:
        """`is_plain_memory` of many at once. Lazy tensors are not."""
        Tensor = torch.Tensor
        return (
            self._is_all_on_cpu
            and all(issubclass(kind, Tensor) for kind in set(map(type, tensors)))
            and all(map(Tensor.is_contiguous, tensors))
            and not any(map(Tensor.is_neg, tensors))
            and not (may_be_complex and any(map(Tensor.is_conj, tensors)))
        )

    def copy(self, to: torch.Tensor, source: torch.Tensor, buffer: Buffer, device: torch.device) -> None:
        """One side lies in `buffer` and the other on `device`. The copy is complete only after `wait`."""
        # Inference mode is the one in which every kind of tensor may be written.
        with torch.inference_mode():
            to, source = as_bits(to, source)
            if device not in self._streamed:
                to.copy_(source)
                return
            with _pinning:
                if buffer.unpin is None:
                    backend.pin(buffer, device)
            if to.dtype == source.dtype and to.is_contiguous() and source.is_contiguous():
                backend.enqueue(to, source, device)
                return
            box = whole(tuple(to.shape))
            for slab in cut(box, SLAB_BYTES // max(to.element_size(), source.element_size())):
                backend.enqueue(to[slab.slices_in(box)], source[slab.slices_in(box)], device)

    def wait(self) -> None:
        for device in self._streamed:
            backend.wait(device)


def as_bits(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Two tensors of one dtype as integers, which have kernels for everything and keep every bit."""
    bits = _SAME_SIZE_INTEGERS.get(a.element_size())
    if bits is None or a.dtype != b.dtype or any(side.is_conj() or side.is_neg() for side in (a, b)):
        return a, b
    return a.view(bits), b.view(bits)
