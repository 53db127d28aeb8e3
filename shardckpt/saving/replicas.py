"""What a process remembers of the tensors that should be the same on all ranks."""

from dataclasses import dataclass, field

from shardckpt.format.values import Path


@dataclass
class Replicas:
    """What one team has found out about the tensors that should be the same on all its ranks."""

    compared: set[Path] = field(default_factory=set)  # in full, at least once
    drifted: set[Path] = field(default_factory=set)  # differed at the last save
    copies_have_differed: bool = False  # of DTensors' parts, in any save or load, so no sample is trusted since
    has_warned_of_copies: bool = False
    turn: int = 0  # picks the sample of the others
