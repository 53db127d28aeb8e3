"""Plain optimizer state that has the shape of its DTensor parameter, as a square weight's preconditioner does.

A load makes DTensors of such state unless it is recorded, since that is what a plain model's state needs.
"""

from collections.abc import Iterator
from typing import Any

import torch

from shardckpt.format.values import Path, leaves
from shardckpt.state.frameworks.questions import is_facade

UNSPLIT = "unsplit"  # an optimizer's detail


def unsplit_in(fields: dict[Any, Any], parameter: torch.Tensor, path: Path) -> Iterator[Path]:
    for at, value in leaves(dict(fields), path) if is_facade(parameter) and parameter.dim() else ():
        if type(value) is torch.Tensor and value.shape == parameter.shape and all(type(k) in (str, int) for k in at):
            yield at
