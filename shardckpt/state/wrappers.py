"""Tensor subclasses that only change how their elements are computed with, as float8 training's weights do."""

from typing import Any

import torch

_MARK = "_shardckpt_is_its_elements"


def elements_of(tensor: Any) -> torch.Tensor:
    """The plain tensor inside such a subclass. Any other tensor is returned as it is."""
    if type(tensor) is torch.Tensor:
        return tensor
    if type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        return tensor.as_subclass(torch.Tensor)
    inner = _only_inner(tensor)
    return tensor if inner is None else elements_of(inner.detach())


def _only_inner(tensor: Any) -> torch.Tensor | None:
    flattens = hasattr(tensor, "__tensor_flatten__") and not tensor.is_nested
    inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]] if flattens else []
    return inner[0] if len(inner) == 1 and (inner[0].dtype, inner[0].shape) == (tensor.dtype, tensor.shape) else None


def wraps_plain_elements(tensor: Any) -> bool:
    return type(_only_inner(tensor)) is torch.Tensor


def plain_copy(wrapper: torch.Tensor) -> torch.Tensor:
    """Its values as torch's operations give them, which need not be the elements inside it."""
    plain = torch.empty(wrapper.shape, dtype=wrapper.dtype, device="cpu")
    plain.copy_(wrapper.detach())
    return plain


def vouch_for(tensor: torch.Tensor) -> None:
    """Its settings could hold a scale, so it is saved as a plain tensor only where its framework treats it as one."""
    if wraps_plain_elements(tensor):
        setattr(tensor, _MARK, True)


def is_vouched_for(tensor: torch.Tensor) -> bool:
    return _MARK in tensor.__dict__


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    return elements_of(tensor) if type(tensor) is not torch.Tensor and is_vouched_for(tensor) else tensor
