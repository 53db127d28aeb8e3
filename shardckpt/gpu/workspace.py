"""What is kept for each GPU between calls: its streams, a staging buffer, and the fingerprints of frozen shards."""

import os
from collections.abc import Iterable
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary, finalize

import torch

from shardckpt.gpu import cuda
from shardckpt.host.buffers import Buffer
from shardckpt.host.workspace import Workspace
from shardckpt.text import log

BLOCK_BYTES = 8192
_SLAB_BYTES = 32 << 20  # fingerprinted at a time; its products take twice that
# Mapped until it is unpinned, or the driver would send later copies for its address to the old pages.
_pinned: dict[int, memoryview] = {}


class GpuWorkspace:
    def __init__(self, device: torch.device) -> None:
        self.gpu = cuda.Gpu(device)
        self.staging: torch.Tensor | None = None
        self._products: torch.Tensor | None = None
        # Both by a shard's layout, so that they go when its plan does.
        self.staging_views: WeakKeyDictionary[Any, list[torch.Tensor]] = WeakKeyDictionary()
        self.frozen: WeakKeyDictionary[Any, tuple[bytes, Any]] = WeakKeyDictionary()  # and its stored shard
        self._has_warned = False

    @cached_property
    def weights(self) -> torch.Tensor:
        return _weights().to(self.gpu.device)

    def make_room(self, size: int) -> None:
        """For a shard and for its fingerprint's products, so that nothing large is allocated in mid-save."""
        if self.staging is None or len(self.staging) < size:
            self.staging_views.clear()
            self.staging = self._products = None
            if (room := self.gpu.allocate(size + 2 * min(size, _SLAB_BYTES))) is not None:
                self.staging, self._products = room[:size], room[size:].view(torch.int64).view(-1, BLOCK_BYTES // 4)

    def pin(self, buffer: Buffer) -> None:
        buffer.pin_once(self._pin)

    def _pin(self, buffer: Buffer) -> None:
        # Faulted in first, or the driver would do that under its lock, which stalls every kernel.
        buffer.fault_in()
        if not (error := self.gpu.pin(buffer.address, len(buffer.view))):
            _pinned[buffer.address] = buffer.view
            # A finalizer, so that a buffer that is only dropped is unpinned too.
            buffer.unpin = unpin = finalize(buffer, _unpin, self.gpu, buffer.address, os.getpid())
            unpin.atexit = False
        elif not self._has_warned:
            self._has_warned = True
            log.warning(
                "CUDA refused to pin host memory (error %d), so copies to and from the GPU are slower. "
                "Free some memory, raise `ulimit -l`, or pass a lower memory_budget=.",
                error,
            )

    def fingerprint(self, blocks: torch.Tensor, sums: torch.Tensor) -> torch.Tensor:
        """Queues, for each block of the bytes, the sum of its 32-bit words times random odd weights.

        A plain sum would miss a negation, or a permutation of the words.
        """
        words, weights, products = blocks.view(torch.int32).view(-1, BLOCK_BYTES // 4), self.weights, self._products
        assert products is not None

        def work() -> None:
            for slab, out in zip(words.split(len(products)), sums.split(len(products)), strict=True):
                torch.sum(torch.mul(slab, weights, out=products[: len(slab)]), 1, out=out)

        cuda.launch(work)
        return sums


def _weights() -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-(2**63), 2**63 - 1, (BLOCK_BYTES // 4,), generator=generator, device="cpu") | 1


def block_sums(blocks: torch.Tensor) -> torch.Tensor:
    """`GpuWorkspace.fingerprint`, of bytes on the host."""
    return (blocks.view(torch.int32).view(-1, BLOCK_BYTES // 4) * _weights()).sum(1)


def _unpin(gpu: cuda.Gpu, address: int, pid: int) -> None:
    if pid == os.getpid():
        gpu.unpin(address)
    del _pinned[address]


def gpus_among(devices: Iterable[torch.device], workspace: Workspace) -> dict[torch.device, GpuWorkspace]:
    found = {}
    for device in filter(cuda.drives, devices):
        if device not in workspace.gpus:
            workspace.gpus[device] = GpuWorkspace(device)
        found[device] = workspace.gpus[device]
    return found
