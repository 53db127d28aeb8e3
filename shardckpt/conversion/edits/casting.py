"""--dtype: casts the weights, and leaves alone optimizer state and the parts of quantized weights."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from shardckpt.conversion.source import Source
from shardckpt.conversion.tensors import Derived
from shardckpt.errors import MismatchError
from shardckpt.format.boxes import Box
from shardckpt.format.trees import CONTAINERS, branches, is_branch, with_branches
from shardckpt.format.values import Path, TensorLeaf
from shardckpt.host.casts import first_change, may_change_values
from shardckpt.host.tensors import torch_dtype
from shardckpt.shards.lazy import read_box
from shardckpt.state.quantized import is_castable, names_that_keep_their_dtype
from shardckpt.state.saved_trees import is_optimizer_state, masters_by_weight
from shardckpt.text import shown


class _Cast(Derived):
    def __init__(self, tensor: TensorLeaf, dtype: str, name: str) -> None:
        super().__init__(dtype, tensor)
        self._name = name

    def compute(self, box: Box) -> torch.Tensor:
        values, dtype = read_box(self.inputs[0], box), torch_dtype(self.dtype)
        if may_change_values(values.dtype, dtype) and (change := first_change(values, dtype)):
            raise MismatchError(f"{self._name} overflows {self.dtype}, in which {change}. Choose a wider --dtype.")
        return values


def _map_weights(tree: Any, change: Callable[[TensorLeaf, Path], TensorLeaf], modules: Iterable[Path]) -> Any:
    """It enters a record only on the way to a module. Any other may be a part of a quantized weight."""
    on_the_way = {path[:end] for path in modules for end in range(len(path))}

    def visit(node: Any, path: Path) -> Any:
        if isinstance(node, TensorLeaf):
            return change(node, path) if is_castable(node.dtype) else node
        if not (type(node) in CONTAINERS or (path in on_the_way and is_branch(node))) or is_optimizer_state(node):
            return node
        fixed = names_that_keep_their_dtype(node) if isinstance(node, dict) else ()
        return with_branches(node, [(key, x if key in fixed else visit(x, (*path, key))) for key, x in branches(node)])

    return visit(tree, ())


def take_masters(source: Source, dtype: str) -> None:
    """Puts its fp32 master, where there is one, in the place of each weight that is yet to be cast."""
    roles = source.roles
    if masters := masters_by_weight(source.tree, roles):
        source.tree = _map_weights(source.tree, lambda x, _: x if x.dtype == dtype else masters.get(id(x), x), roles)


def cast_weights(
    tree: Any, dtype: str | Callable[[str], str], modules: Iterable[Path] = (), kept: Collection[int] = ()
) -> Any:
    """`dtype` may be a function of a tensor's name. `kept` are ids of tensors to leave alone. Ties stay."""
    done: dict[int, TensorLeaf] = {}

    def cast(tensor: TensorLeaf, path: Path) -> TensorLeaf:
        wanted = dtype if isinstance(dtype, str) else dtype(str(path[-1]))
        if id(tensor) not in done:
            stays = tensor.dtype == wanted or id(tensor) in kept
            done[id(tensor)] = tensor if stays else _Cast(tensor, wanted, shown(path))
        return done[id(tensor)]

    return _map_weights(tree, cast, modules)
