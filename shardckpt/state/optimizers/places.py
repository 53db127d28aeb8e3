"""Optimizer state that is not placed like its parameter, which a new optimizer has no way to know."""

from collections.abc import Iterator
from typing import Any

import torch

from shardckpt.format.trees import leaves
from shardckpt.format.values import Path
from shardckpt.state.tensors import marks
from shardckpt.state.tensors.kinds import TensorKinds

PLACES = "places"  # an optimizer's detail
MARKED = "per-rank"  # an optimizer marks its state only when it makes it
UNSPLIT = "unsplit"  # whole though its parameter is split, as a square weight's preconditioner is


def may_have_places(fields: dict[Any, Any], parameter: torch.Tensor, kinds: TensorKinds) -> bool:
    """A quick look, since training waits for it once a parameter."""
    is_whole = type(parameter) is torch.nn.Parameter and marks.DECLARATION not in parameter.__dict__
    for value in fields.values():
        if type(value) is not torch.Tensor:
            if not kinds.wrapper(value) or marks.is_marked_per_rank(value):
                return True
        elif value.__dict__ or (not is_whole and value.dim()):
            return True
    return False


def places_in(
    fields: dict[Any, Any], parameter: torch.Tensor, path: Path, kinds: TensorKinds
) -> Iterator[tuple[Path, tuple[str, ...]]]:
    """The places of each tensor of one parameter's state that has any."""
    found = _tensors_by_path(fields, path)
    whole_shape = kinds.whole_shape(parameter) if kinds.is_split(parameter) and parameter.dim() else None
    following = {
        at for at, value in found if kinds.wrapper(value) == kinds.wrapper(parameter) and value.shape == parameter.shape
    }
    for at, value in found:
        places: tuple[str, ...] = (MARKED,) if marks.is_marked_per_rank(value) else ()
        # State that is whole throughout may be a plain model's, which a load is to split.
        if (places or following) and at not in following and not kinds.wrapper(value) and value.shape == whole_shape:
            places += (UNSPLIT,)
        if places:
            yield at, places


def _tensors_by_path(fields: dict[Any, Any], path: Path) -> list[tuple[Path, torch.Tensor]]:
    """Those that have a shape, and a path that the manifest can record."""
    found = [(at, value) for at, value in leaves(dict(fields), path) if isinstance(value, torch.Tensor)]
    return [(at, value) for at, value in found if not value.is_nested and all(type(key) in (str, int) for key in at)]
