"""Applies a function that renames, fuses and splits named tensors to lazy ones, one group at a time."""

import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from shardckpt.format.boxes import Box, whole
from shardckpt.format.trees import leaves
from shardckpt.format.values import TensorLeaf
from shardckpt.host.tensors import DTYPE_NAMES, Request, allocate, copy_bits
from shardckpt.host.workers import run_shielded
from shardckpt.shards.lazy import Computed, fill

Weights = dict[str, TensorLeaf]
Transform = Callable[[dict[str, torch.Tensor]], dict[str, torch.Tensor]]


class _Kinship(TorchFunctionMode):
    """Puts into one family all tensors that meet in a call of torch's, as arguments or as results."""

    def __init__(self) -> None:
        super().__init__()
        self._parents: dict[int, int] = {}
        self._seen: list[torch.Tensor] = []  # so that no id is used twice

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        tensors = [leaf for _, leaf in leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
        self._seen += tensors
        for tensor in tensors[1:]:
            self._parents[self.family(tensor)] = self.family(tensors[0])
        return result

    def watch(self, transform: Transform, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        with self:
            return transform(tensors)

    def family(self, tensor: torch.Tensor) -> int:
        key = id(tensor)
        while (parent := self._parents.get(key, key)) != key:
            key = parent
        return key


class _Workbench:
    """Holds the results of one group, which bounds the memory."""

    def __init__(self, transform: Transform) -> None:
        self._transform = transform
        self._lock = threading.Lock()
        self._group: Weights | None = None
        self._results: list[torch.Tensor] = []

    def result(self, group: Weights, position: int) -> torch.Tensor:
        with self._lock:
            if group is not self._group:
                self._group, self._results = None, []
                values = {name: allocate(leaf.dtype, leaf.shape) for name, leaf in group.items()}
                fill(Request(leaf, whole(leaf.shape), values[name]) for name, leaf in group.items())
                self._group, self._results = group, list(self._transform(values).values())
            return self._results[position]


class Joint(Computed):
    """One of the tensors that are made together from the tensors of `group`."""

    is_parallel = False  # they share one workbench

    def __init__(self, like: torch.Tensor, group: Weights, position: int, workbench: _Workbench) -> None:
        super().__init__(DTYPE_NAMES[like.dtype], tuple(like.shape))
        self.group, self._position, self._workbench = group, position, workbench

    def read_into(self, box: Box, out: torch.Tensor) -> None:
        copy_bits(out, self._workbench.result(self.group, self._position)[box.slices_in(whole(self.shape))])


def transformed(weights: Weights, transform: Transform) -> Weights:
    """Reads nothing: a run on the meta device shows which inputs belong together. One that is only renamed stays."""
    stand_ins = {name: allocate(leaf.dtype, leaf.shape, "meta") for name, leaf in weights.items()}
    kinship = _Kinship()
    results = run_shielded(lambda: kinship.watch(transform, dict(stand_ins)))
    originals = {id(stand_in): weights[name] for name, stand_in in stand_ins.items()}
    groups: dict[int, Weights] = {}
    for name, stand_in in stand_ins.items():
        groups.setdefault(kinship.family(stand_in), {})[name] = weights[name]
    workbench = _Workbench(transform)
    counts = dict.fromkeys(groups, 0)  # of each family's results so far
    lazy: Weights = {}
    for name, result in results.items():
        family = kinship.family(result)
        lazy[name] = originals.get(id(result)) or Joint(result, groups[family], counts[family], workbench)
        counts[family] += 1
    return lazy


def fill_by_group(requests: Iterable[Request]) -> None:
    """For requests of Joint tensors, in an order that computes each group once."""
    groups: dict[int, list[Request]] = {}
    for request in requests:
        groups.setdefault(id(request.tensor.group), []).append(request)
    for batch in groups.values():
        fill(batch)
