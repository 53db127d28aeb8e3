"""What reading and writing shards keep from one call to the next."""

from dataclasses import dataclass, field

from shardckpt.stream.buffers import Buffer, SlotPool
from shardckpt.stream.trust import TrustedFiles


@dataclass(frozen=True)
class Workspace:
    slots: SlotPool = field(default_factory=SlotPool)
    trusted: TrustedFiles = field(default_factory=TrustedFiles)
    snapshot: list[Buffer] = field(default_factory=list)  # at most one, since saves run one at a time

    def release_snapshot(self) -> None:
        while self.snapshot:
            self.snapshot.pop().release()

    def release_memory(self) -> None:
        self.release_snapshot()
        self.slots.release_idle()
