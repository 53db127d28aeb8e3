"""Finds, names and casts the model's weights in a source."""

from collections import OrderedDict
from typing import Any

from shardckpt.conversion.source import Source
from shardckpt.conversion.tensors import cast
from shardckpt.errors import UsageError
from shardckpt.format.values import CONTAINERS, Path, TensorLeaf, children, leaves, lookup, rebuilt
from shardckpt.state.saved_trees import is_optimizer_state, masters_by_weight, weights_path
from shardckpt.stream.tensors import FLOATS, float_name
from shardckpt.text import dotted


def named_weights(source: Source, picked: bool) -> tuple[Path, dict[str, TensorLeaf], list[str]]:
    """For formats that hold only tensors by name: where they were found, they themselves, and what is left out.

    They are the model's, or with `picked` all that were picked.
    """
    tree = source.tree
    lone = [(key,) for key, child in children(tree) if isinstance(child, dict) and len(tree) == 1]
    path: Path = ()
    if lone:
        path = lone[0]
    elif not picked:
        path = weights_path(tree)
    weights: dict[str, TensorLeaf] = OrderedDict()
    left_out = [str(key) for key, _ in children(tree) if path and (key,) != path]
    for at, leaf in leaves(lookup(tree, path)):
        if not isinstance(leaf, TensorLeaf):
            left_out.append(dotted((*path, *at)))
        elif weights.setdefault(dotted(at) or "tensor", leaf) is not leaf:
            raise UsageError(f"Two tensors would both be named {dotted(at)}. Pick one with --only, or convert to .pt.")
    if not weights:
        raise UsageError("The source holds no plain tensors to export. Convert it to .pt or to a run.")
    return path, weights, left_out


def weights_of(source: Source) -> tuple[Path, dict[str, TensorLeaf]]:
    return named_weights(source, picked=False)[:2]


def cast_weights(source: Source, dtype: object) -> str:
    """Casts floating-point tensors outside optimizer state, from the fp32 master where there is one."""
    name = float_name(dtype, "--dtype")
    masters = masters_by_weight(source.tree, source.roles)
    done: dict[int, TensorLeaf] = {}

    def visit(node: Any) -> Any:
        if isinstance(node, TensorLeaf) and node.dtype in FLOATS and node.dtype != name:
            return done.setdefault(id(node), cast(masters.get(id(node), node), name))
        if type(node) in CONTAINERS and not is_optimizer_state(node):
            return rebuilt(node, [(key, visit(child)) for key, child in children(node)])
        return node

    source.tree = visit(source.tree)
    return name
