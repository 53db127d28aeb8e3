"""The protocol of an optimizer."""

from abc import ABC, abstractmethod
from typing import Any, Protocol

import torch

from shardckpt.format.manifest import Role
from shardckpt.format.values import Path, Tree
from shardckpt.host.tensors import Holders
from shardckpt.state.tensors.axis_orders import Noticing
from shardckpt.state.tensors.kinds import TensorKinds

Key = str | int  # a parameter's dotted path, or its position where the target does not hold it
POOLED = "pooled"  # the detail of an optimizer that deals its state out among the ranks


class Capturing(Protocol):
    """What an optimizer uses of a `Capture`."""

    tensors: TensorKinds
    roles: dict[Path, Role]
    libraries: frozenset[str]  # whose helper objects may be saved
    noticing: Noticing | None

    def walk(self, node: Any, path: Path, depth: int = 0) -> Tree: ...

    def holders_of(self, parameter: torch.Tensor) -> Holders: ...

    def state(self, value: Any, path: Path, parameter: torch.Tensor, follows: bool = True) -> Tree: ...

    def plain_state(self, values: list[Any], parameters: list[torch.Tensor]) -> list[Any] | None: ...


class OptimizerKind(ABC):
    """An optimizer as its state by parameter name."""

    param_groups: list[dict[str, Any]]
    name: str  # of the class that computes the step

    @abstractmethod
    def parameters_by_group(self) -> list[list[torch.Tensor]]: ...

    @abstractmethod
    def captured(self, capture: Capturing, keys: list[list[Key]], path: Path) -> Tree:
        """`keys` are those of `parameters_by_group`. It also sets the role at `path`."""


def captured_groups(capture: Capturing, groups: list[dict[str, Any]], keys: list[list[Key]], path: Path) -> Tree:
    walked = capture.walk([{**group, "params": None} for group in groups], (*path, "param_groups"), len(path))
    return [{**group, "params": names} for group, names in zip(walked, keys, strict=True)]


def innermost(optimizer: Any) -> Any:
    """The optimizer that computes the step, inside any wrappers."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), torch.optim.Optimizer) and inner is not optimizer:
        optimizer = inner
    return optimizer


def name_of(optimizer: Any) -> str:
    return type(innermost(optimizer)).__name__
