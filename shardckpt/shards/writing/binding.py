"""Makes the sources of one save's shards, and looks after the GPUs that they are on."""

from collections.abc import Sequence

import torch

from shardckpt.format.values import TensorLeaf
from shardckpt.gpu.workspace import gpus_among
from shardckpt.host.tensors import Held
from shardckpt.host.workspace import Workspace
from shardckpt.shards.writing.downloads import Download
from shardckpt.shards.writing.gpu_shards import GpuShard
from shardckpt.shards.writing.live import LiveShard
from shardckpt.shards.writing.packing import ShardLayout


class Binder:
    """Use it on the training thread. With `may_skip`, a GPU's unchanged frozen shards are linked untransferred."""

    def __init__(self, workspace: Workspace, may_skip: bool) -> None:
        self.workspace, self._may_skip = workspace, may_skip
        self.downloads: dict[torch.device, Download] = {}

    def shards(self, layouts: Sequence[ShardLayout], tensors: Sequence[Held]) -> list[LiveShard]:
        real = [layout for layout in layouts if not _is_lazy(layout, tensors)]
        for device, kept in gpus_among({layout.device for layout in real}, self.workspace).items():
            self.downloads[device] = Download(kept, [layout for layout in real if layout.device == device])
        return [
            GpuShard(number, layout, tensors, self.downloads[layout.device], self._may_skip)
            if layout.device in self.downloads
            else LiveShard(number, layout, tensors)
            for number, layout in enumerate(layouts)
        ]

    def drain(self) -> None:
        for download in self.downloads.values():
            download.drain()


def _is_lazy(layout: ShardLayout, tensors: Sequence[Held]) -> bool:
    """Whether the shard comes from a conversion, whose tensors are read on demand."""
    return isinstance(tensors[layout.pieces[0].origin.tensor].data[0], TensorLeaf)
