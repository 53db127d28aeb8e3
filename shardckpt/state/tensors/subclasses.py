"""Tensor subclasses that only change how their elements are computed with, as float8 training's weights do."""

from collections.abc import Callable
from typing import Any

import torch

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_MARK = "_shardckpt_is_its_elements"


def elements_of(tensor: Any) -> torch.Tensor:
    """The plain tensor inside such a subclass. Any other tensor is returned as it is."""
    if type(tensor) is torch.Tensor:
        return tensor
    if not has_own_dispatch(tensor):
        return tensor.as_subclass(torch.Tensor)
    inner = _only_inner(tensor)
    return tensor if inner is None else elements_of(inner.detach())


def has_own_dispatch(tensor: Any) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _only_inner(tensor: Any) -> torch.Tensor | None:
    flattens = hasattr(tensor, "__tensor_flatten__") and not tensor.is_nested
    inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]] if flattens else []
    return inner[0] if len(inner) == 1 and (inner[0].dtype, inner[0].shape) == (tensor.dtype, tensor.shape) else None


def wraps_plain_elements(tensor: Any) -> bool:
    return type(_only_inner(tensor)) in PLAIN_TYPES


def plain_copy(wrapper: torch.Tensor) -> torch.Tensor:
    """Its values as torch's operations give them, which need not be the elements inside it."""
    plain = torch.empty(wrapper.shape, dtype=wrapper.dtype, device="cpu")
    plain.copy_(wrapper.detach())
    return plain


def rebuilt_with(tensor: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor | None:
    """A tensor of its class and settings around other inner tensors. None where its class cannot make one."""
    if not hasattr(tensor, "__tensor_unflatten__"):
        return None
    names, context = tensor.__tensor_flatten__()
    parts = {name: getattr(tensor, name) for name in names}
    parts = {name: change(part) if isinstance(part, torch.Tensor) else part for name, part in parts.items()}
    try:
        new = type(tensor).__tensor_unflatten__(parts, context, tensor.shape, tensor.stride())
    except Exception:  # the method once took two arguments, and a class that is never compiled may just raise
        return None
    return new if type(new) is type(tensor) else None


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """A subclass's own clone() may quantize its values again, with other settings."""
    new = rebuilt_with(tensor, lambda part: copy_of(part.detach()))
    return tensor.clone() if new is None else new


def mark_as_plain(tensor: torch.Tensor) -> None:
    """Its settings could hold a scale, so it is saved as a plain tensor only where its framework treats it as one."""
    if wraps_plain_elements(tensor):
        setattr(tensor, _MARK, True)


def is_marked_as_plain(tensor: torch.Tensor) -> bool:
    return _MARK in tensor.__dict__


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    return elements_of(tensor) if type(tensor) is not torch.Tensor and is_marked_as_plain(tensor) else tensor
