"""What reading and writing shards keep from one call to the next."""

from dataclasses import dataclass, field
from typing import Any

from shardckpt.host.buffers import Buffer, SlotPool
from shardckpt.host.trust import TrustedFiles


@dataclass(frozen=True)
class Workspace:
    slots: SlotPool = field(default_factory=SlotPool)
    trusted: TrustedFiles = field(default_factory=TrustedFiles)
    snapshot: list[Buffer] = field(default_factory=list)  # the last background save's, one for each shard
    gpus: dict[object, Any] = field(default_factory=dict)  # a GpuWorkspace by device; this module needs no torch
    base_sums: dict[object, Any] = field(default_factory=dict)  # of what the last trainable_only save left out

    def release_memory(self) -> None:
        while self.snapshot:
            self.snapshot.pop().release()
        self.slots.release_idle()
        self.gpus.clear()
