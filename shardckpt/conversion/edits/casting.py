"""--dtype: casts the weights, and leaves alone optimizer state and the parts of quantized weights."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from shardckpt.conversion.source import Source
from shardckpt.conversion.tensors import Derived
from shardckpt.format.boxes import Box
from shardckpt.format.trees import CONTAINERS, branches, is_branch, with_branches
from shardckpt.format.values import Path, TensorLeaf
from shardckpt.host.tensors import FLOATS, torch_dtype
from shardckpt.shards.lazy import read_box
from shardckpt.state.saved_trees import is_optimizer_state, masters_by_weight
from shardckpt.text import log, printable, shown


class _Cast(Derived):
    def __init__(self, tensor: TensorLeaf, dtype: str, name: str) -> None:
        super().__init__(dtype, tensor)
        self._name = name
        self._is_watched = torch.finfo(torch_dtype(dtype)).max < torch.finfo(torch_dtype(tensor.dtype)).max

    def compute(self, box: Box) -> torch.Tensor:
        values = read_box(self.inputs[0], box)
        result = values.to(torch_dtype(self.dtype))
        if self._is_watched and not all(end.isfinite() for end in result.aminmax()):
            if (overflowed := values[result.isinf() & values.isfinite()]).numel():
                self._is_watched = False
                log.warning(
                    "%s overflows %s: values such as %.6g became infinite. Choose a wider --dtype.",
                    *(printable(self._name), self.dtype, overflowed[0].item()),
                )
        return result


def quantized_names(entries: Mapping[Any, Any]) -> set[str]:
    """In a state dict, the codes and scales of quantized layers. They are all that such a layer has but its bias."""
    names = [name for name in entries if isinstance(name, str)]
    layers: set[str] = set()
    for name in names:
        layer, _, last = name.rpartition(".")
        dtype = getattr(entries[name], "dtype", FLOATS[0])
        owner, is_state, _ = name.rpartition(".weight.")  # bitsandbytes names a weight's state after the weight
        if is_state and f"{owner}.weight" in entries:
            layers.update((layer, owner))
        elif dtype.startswith(("float8", "float4")) or last.endswith("zero_point"):
            layers.add(layer)
        elif dtype in ("int8", "uint8", "int16", "int32") and "weight" in last:
            layers.add(layer)
    return {name for name in names if name.rpartition(".")[0] in layers and name.rpartition(".")[2] != "bias"}


def _map_weights(tree: Any, change: Callable[[TensorLeaf, Path], TensorLeaf], modules: Iterable[Path]) -> Any:
    """It enters a record only on the way to a module. Any other may be a part of a quantized weight."""
    on_the_way = {path[:end] for path in modules for end in range(len(path))}

    def visit(node: Any, path: Path) -> Any:
        if isinstance(node, TensorLeaf):
            return change(node, path) if node.dtype in FLOATS else node
        if not (type(node) in CONTAINERS or (path in on_the_way and is_branch(node))) or is_optimizer_state(node):
            return node
        fixed = quantized_names(node) if isinstance(node, dict) else ()
        return with_branches(node, [(key, x if key in fixed else visit(x, (*path, key))) for key, x in branches(node)])

    return visit(tree, ())


def take_masters(source: Source, dtype: str) -> None:
    """Puts its fp32 master, where there is one, in the place of each weight that is yet to be cast."""
    roles = source.roles
    if masters := masters_by_weight(source.tree, roles):
        source.tree = _map_weights(source.tree, lambda x, _: x if x.dtype == dtype else masters.get(id(x), x), roles)


def cast_weights(tree: Any, dtype: str | Callable[[str], str], modules: Iterable[Path] = ()) -> Any:
    """`dtype` may be a function of a tensor's name. Tied tensors stay tied."""
    done: dict[int, TensorLeaf] = {}

    def cast(tensor: TensorLeaf, path: Path) -> TensorLeaf:
        wanted = dtype if isinstance(dtype, str) else dtype(str(path[-1]))
        if id(tensor) not in done:
            done[id(tensor)] = tensor if tensor.dtype == wanted else _Cast(tensor, wanted, shown(path))
        return done[id(tensor)]

    return _map_weights(tree, cast, modules)
