"""Optimizer state that is not placed like its parameter, which a new optimizer has no way to know."""

from collections.abc import Iterator
from typing import Any

import torch

from shardckpt.format.manifest import Role
from shardckpt.format.values import Path, leaves
from shardckpt.state import placement
from shardckpt.state.frameworks.questions import is_facade

PLACES = "places"  # an optimizer's detail
MARKED = "per-rank"  # an optimizer marks its state only when it makes it
UNSPLIT = "unsplit"  # whole though its parameter is split, as a square weight's preconditioner is


def may_have_places(fields: dict[Any, Any], parameter: torch.Tensor) -> bool:
    """A quick look, since training waits for it once a parameter."""
    is_whole = type(parameter) is torch.nn.Parameter and placement.DECLARATION not in parameter.__dict__
    for value in fields.values():
        if type(value) is not torch.Tensor:
            if not is_facade(value) or placement.is_marked_per_rank(value):
                return True
        elif value.__dict__ or (not is_whole and value.dim()):
            return True
    return False


def places_in(fields: dict[Any, Any], parameter: torch.Tensor, path: Path) -> Iterator[tuple[Path, tuple[str, ...]]]:
    found = [(at, value) for at, value in leaves(dict(fields), path) if isinstance(value, torch.Tensor)]
    found = [(at, value) for at, value in found if not value.is_nested and all(type(key) in (str, int) for key in at)]
    whole_shape = placement.whole_shape(parameter) if placement.is_split(parameter) and parameter.dim() else None
    following = {
        at for at, value in found if is_facade(value) == is_facade(parameter) and value.shape == parameter.shape
    }
    for at, value in found:
        places: tuple[str, ...] = (MARKED,) if placement.is_marked_per_rank(value) else ()
        # State that is whole throughout may be a plain model's, which a load is to split.
        if (places or following) and at not in following and not is_facade(value) and value.shape == whole_shape:
            places += (UNSPLIT,)
        if places:
            yield at, places


def marked_state(roles: dict[Path, Role]) -> set[Path]:
    recorded = ((path, role.details.get(PLACES, {})) for path, role in roles.items())
    return {(*path, *at) for path, found in recorded for at, places in found.items() if MARKED in places}
