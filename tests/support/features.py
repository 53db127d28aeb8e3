"""What the checkpoints in tests/data/release-1.1 were made of."""

import dataclasses
import datetime
import enum

import torch
from torch.utils._pytree import keystr, tree_leaves_with_path

ENGINES = {
    "slices": "zero1+tp2+opaque",
    "copies": "zero1+tp2+drifted",
    "partitions": "zero2+blocks",
    "pipeline": "zero1+pipe2",
    "experts": "zero2+ep2",
}


class Phase(enum.Enum):
    WARM = 1


@dataclasses.dataclass
class Settings:
    phase: Phase | None = None
    began: datetime.date | None = None
    weights: torch.Tensor | None = None


SETTINGS = Settings(Phase.WARM, datetime.date(2026, 1, 2), torch.arange(3.0))


def tensors_by_name(tree):
    return {keystr(path): leaf for path, leaf in tree_leaves_with_path(tree) if isinstance(leaf, torch.Tensor)}
