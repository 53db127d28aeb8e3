"""Finds the reads whose change of dtype would change a value in kind, as by cutting it off or making it infinite."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch

from shardckpt.errors import MismatchError
from shardckpt.format.boxes import Box, whole
from shardckpt.format.trees import tensors_in
from shardckpt.format.values import Tree
from shardckpt.host.casts import first_change, may_change_values
from shardckpt.host.tensors import DTYPE_NAMES, Request, torch_dtype
from shardckpt.shards.joint import Joint
from shardckpt.shards.reading.scatter import Scatter
from shardckpt.shards.reading.stored import StoredTensor
from shardckpt.text import shown


def stored_boxes(request: Request) -> Iterator[tuple[StoredTensor, Box]]:
    """What has to be read for it."""
    if type(request.tensor) is Joint:
        parts = request.tensor.group.values()
        yield from ((part, whole(part.shape)) for part in parts if isinstance(part, StoredTensor))
    else:
        yield request.tensor, request.box


def narrowing(requests: Iterable[Request]) -> list[Request]:
    return [
        request
        for request in requests
        if DTYPE_NAMES.get(request.out.dtype) != request.tensor.dtype
        and may_change_values(torch_dtype(request.tensor.dtype), request.out.dtype)
    ]


def cast_problem(name: str, values: torch.Tensor, to: torch.dtype) -> str | None:
    if change := first_change(values, to):
        return f"{name}: {DTYPE_NAMES[values.dtype]} in the checkpoint, and {DTYPE_NAMES[to]} here, in which {change}"
    return None


def refuse(problem: str) -> None:
    raise MismatchError(f"{problem}.")


class CastGuard:
    """Calls `report` once for each tensor of the tree that has such a value."""

    def __init__(self, tree: Tree, report: Callable[[str], Any] = refuse) -> None:
        self._tree, self._report = tree, report
        self._names: dict[int, str] = {}
        self._reported: set[StoredTensor] = set()

    def watch(self, scatter: Scatter, requests: Iterable[Request]) -> None:
        for request in narrowing(requests):
            for stored, box in stored_boxes(request):
                scatter.inspect(stored, box, partial(self._look, stored, request.out.dtype))

    def _look(self, stored: StoredTensor, to: torch.dtype, values: torch.Tensor) -> None:
        if stored not in self._reported and first_change(values, to):
            self._reported.add(stored)
            self._names = self._names or {id(tensor): shown(path) for path, tensor in tensors_in(self._tree)}
            self._report(str(cast_problem(self._names.get(id(stored), "a tensor"), values, to)))
