"""Optimizer state whose axes lie in memory in another order, as a QR's factor does.

A product with such a tensor can round differently once it is contiguous, so a load gives it the same order again.
"""

from collections.abc import Sequence
from typing import Any

import torch

from shardckpt.format.trees import lookup, tensors_in
from shardckpt.format.values import Path, TensorLeaf, Tree

AXIS_ORDERS = "axis_orders"  # an optimizer's detail
Order = tuple[int, ...]  # the axes, from the slowest in memory to the fastest


def order_of(tensor: torch.Tensor) -> Order | None:
    """None where that is the usual one."""
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided or tensor.is_nested:
        return None
    return None if tensor.is_contiguous() else order_of_strides(tensor.stride())


def order_of_strides(strides: Sequence[int]) -> Order | None:
    order = sorted(range(len(strides)), key=strides.__getitem__, reverse=True)
    return None if order == sorted(order) else tuple(order)


class Noticing:
    """Collects the orders in the optimizer at `root`, by their paths below it."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self.orders: dict[Path, Order] = {}

    def notice(self, tensor: torch.Tensor, path: Path, parameter: Any = None) -> None:
        """State that is laid out like its parameter follows the parameter that it is loaded for."""
        if (order := order_of(tensor)) and all(type(key) in (str, int) for key in path):
            if parameter is None or parameter.shape != tensor.shape or order_of(parameter.detach()) != order:
                self.orders[path[len(self._root) :]] = order


def recorded_orders(saved: Tree, details: dict[str, Any]) -> dict[int, Order]:
    """By the id of each saved tensor that has one."""
    found = {}
    for path, tensor in tensors_in(saved) if details.get(AXIS_ORDERS) else ():
        if _is_an_order_for(tensor, order := lookup(details, (AXIS_ORDERS, path))):
            found[id(tensor)] = order
    return found


def _is_an_order_for(tensor: TensorLeaf, order: Any) -> bool:
    is_numbers = type(order) is tuple and all(type(axis) is int for axis in order)
    return is_numbers and sorted(order) == list(range(len(tensor.shape)))
