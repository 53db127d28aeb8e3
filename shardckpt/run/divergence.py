"""What a resume makes of a checkpoint in which tensors have turned to NaN or Inf."""

from collections.abc import Callable, Mapping
from contextlib import suppress

from shardckpt.errors import DamagedError
from shardckpt.format.manifest import TURNED_NAMES, Use
from shardckpt.run.folders import Committed
from shardckpt.text import some_of


def _turned(folder: Committed) -> Mapping[str, int]:
    with suppress(DamagedError):
        return folder.manifest().turned
    return {}


def has_diverged(folder: Committed, use_of: Callable[[str], int | None] = lambda _: None) -> bool:
    """`use_of` may know better than the save, to which a state dict's weights and buffers looked alike."""
    turned = _turned(folder)
    if not turned or (len(turned) >= TURNED_NAMES and folder.summary.has_diverged):
        return folder.summary.has_diverged
    return any((use if (known := use_of(name)) is None else known) >= Use.WEIGHT for name, use in turned.items())


def turned_in(folder: Committed) -> str:
    return some_of(_turned(folder), 3) or "its weights"


def going_back(diverged: Committed, chosen: Committed) -> str:
    return (
        f"The run diverged: {diverged.location} has NaN or Inf in {turned_in(diverged)}. Going on from step "
        f"{chosen.step}, the last finite one. To take another, name it."
    )
