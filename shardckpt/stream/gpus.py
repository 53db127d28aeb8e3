"""What is kept for each GPU between calls: its streams, a staging buffer, and the fingerprints of frozen shards."""

from collections.abc import Iterable
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from shardckpt.stream import cuda
from shardckpt.stream.buffers import Buffer
from shardckpt.stream.sources import StoredShard
from shardckpt.stream.workspace import Workspace
from shardckpt.text import log

BLOCK_BYTES = 8192
_FINGERPRINT_SLAB_BLOCKS = 4096  # the products of a slab take twice its size for a moment


class GpuWorkspace:
    def __init__(self, device: torch.device) -> None:
        self.gpu = cuda.Gpu(device)
        self.staging: torch.Tensor | None = None
        # Both by a shard's layout, so that they go when its plan does.
        self.staging_views: WeakKeyDictionary[Any, list[torch.Tensor]] = WeakKeyDictionary()
        self.frozen: WeakKeyDictionary[Any, tuple[bytes, StoredShard]] = WeakKeyDictionary()
        self._has_warned = False

    @cached_property
    def weights(self) -> torch.Tensor:
        words = BLOCK_BYTES // 4
        weights = torch.randint(-(2**63), 2**63 - 1, (words,), generator=torch.Generator().manual_seed(0), device="cpu")
        return (weights | 1).to(self.gpu.device)

    def pin(self, buffer: Buffer) -> None:
        buffer.pin_once(self._pin)

    def _pin(self, buffer: Buffer) -> None:
        # Faulted in first, or the driver would do that under its lock, which stalls every kernel.
        buffer.fault_in()
        if not (error := self.gpu.pin(buffer.address, len(buffer.view))):
            buffer.unpin = partial(self.gpu.unpin, buffer.address)
        elif not self._has_warned:
            self._has_warned = True
            log.warning(
                "CUDA refused to pin host memory (error %d), so copies to and from the GPU are slower. "
                "Free some memory, raise `ulimit -l`, or pass a lower memory_budget=.",
                error,
            )

    def fingerprint(self, blocks: torch.Tensor) -> torch.Tensor:
        """Queues, for each block of the bytes, the sum of its 32-bit words times random odd weights.

        A plain sum would miss a negation, or a permutation of the words.
        """
        words, weights = blocks.view(torch.int32).view(-1, BLOCK_BYTES // 4), self.weights
        sums = torch.empty(len(words), dtype=torch.int64, device=blocks.device)

        def work() -> None:
            for slab, out in zip(
                words.split(_FINGERPRINT_SLAB_BLOCKS), sums.split(_FINGERPRINT_SLAB_BLOCKS), strict=True
            ):
                torch.sum(slab * weights, 1, out=out)

        cuda.launch(work)
        return sums


def gpus_among(devices: Iterable[torch.device], workspace: Workspace) -> dict[torch.device, GpuWorkspace]:
    found = {}
    for device in filter(cuda.drives, devices):
        if device not in workspace.gpus:
            workspace.gpus[device] = GpuWorkspace(device)
        found[device] = workspace.gpus[device]
    return found
