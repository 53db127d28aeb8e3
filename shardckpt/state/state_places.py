"""Optimizer state that is not placed like its parameter, which a new optimizer has no way to know."""

from collections.abc import Iterator
from typing import Any

import torch

from shardckpt.format.values import Path, leaves
from shardckpt.state import placement
from shardckpt.state.frameworks.questions import is_facade

PLACES = "places"  # an optimizer's detail
MARKED = "per-rank"  # an optimizer marks its state only when it makes it
UNSPLIT = "unsplit"  # plain, with its DTensor parameter's shape, as a square weight's preconditioner is


def places_in(fields: dict[Any, Any], parameter: torch.Tensor, path: Path) -> Iterator[tuple[Path, str]]:
    found = list(leaves(dict(fields), path))
    # State that is plain throughout may be a plain model's, which a load is to split.
    is_split = is_facade(parameter) and any(is_facade(value) for _, value in found)
    for at, value in found:
        if type(value) is torch.Tensor and all(type(key) in (str, int) for key in at):
            if placement.is_marked_per_rank(value):
                yield at, MARKED
            elif is_split and not value.is_nested and value.dim() and value.shape == parameter.shape:
                yield at, UNSPLIT
