"""What a process remembers of the tensors that should be the same on all ranks."""

from dataclasses import dataclass, field

from shardckpt.format.values import Path


@dataclass
class Replicas:
    """What one team has found out about the tensors that should be the same on all its ranks."""

    compared: set[Path] = field(default_factory=set)  # in full, at least once
    drifted: set[Path] = field(default_factory=set)  # differed at the last save
    unequal_copies: tuple[str, ...] = ()  # the DTensors that the warning named, which are in every sample since
    turn: int = 0  # picks the sample of the others
