"""Finds and names the model's weights in a source."""

from collections import OrderedDict
from typing import Any

from shardckpt.conversion.source import Source, beside
from shardckpt.errors import UsageError
from shardckpt.format.manifest import MODULE
from shardckpt.format.trees import children, leaves, lookup, replaced, tensors_in, with_records_opened
from shardckpt.format.values import Path, Tagged, TensorLeaf
from shardckpt.shards.joint import Weights
from shardckpt.state.saved_trees import is_optimizer_state, kind_of, unpickled_weights, weights_path
from shardckpt.text import dotted, some_of


def model_path(tree: Any, picked: bool = False) -> Path:
    """With `picked`, everything in the tree is wanted, and only a key that stands alone is passed."""
    lone = [(key,) for key, child in children(tree) if isinstance(child, dict) and len(tree) == 1]
    if lone:
        return lone[0]
    return () if picked else weights_path(tree)


def named_weights(source: Source, picked: bool) -> tuple[Path, Weights, list[str]]:
    """For formats that hold only tensors by name: where they were found, they themselves, and what is left out.

    They are the model's, or with `picked` all that were picked.
    """
    path = model_path(source.tree, picked)
    found = [(at, leaf) for at, leaf in leaves(lookup(source.tree, path), path) if isinstance(leaf, TensorLeaf)]
    found = found if picked else _without_optimizers(found, source.tree)
    if not found:
        raise no_plain_tensors(source.tree)
    return path, _by_name(found, path), beside(source.tree, (at for at, _ in found))


def state_dict_of(source: Source, picked: bool) -> tuple[Path, dict[str, Any], list[str]]:
    """Like `named_weights`, with the entries that a .pt has room for: quantized tensors, and a module's extra state."""
    path = model_path(source.tree, picked)
    modules = {at for at, role in source.roles.items() if role.kind == MODULE and "versions" in role.details}
    found: list[tuple[Path, Any]] = []

    def visit(node: Any, at: Path) -> None:
        is_entry = at != path and at[:-1] in modules
        if is_entry or isinstance(node, TensorLeaf) or (type(node) is Tagged and node.kind in ("quantized", "sparse")):
            found.append((at, node))
        else:
            for key, child in children(node):
                visit(child, (*at, key))

    visit(lookup(source.tree, path), path)
    found = found if picked else _without_optimizers(found, source.tree)
    if not any(any(tensors_in(node)) for _, node in found):
        raise no_plain_tensors(source.tree)
    return path, _by_name(found, path), beside(source.tree, (at for at, _ in found))


def _without_optimizers(found: list[tuple[Path, Any]], tree: Any) -> list[tuple[Path, Any]]:
    """Unless there is nothing else. Megatron and torchtitan flatten an optimizer's state into dotted names."""
    prefixes = ("optimizer.state.", *(dotted((*path, "")) for path in optimizer_paths(tree)))
    return [(at, node) for at, node in found if not dotted(at).startswith(prefixes)] or found


def _by_name(found: list[tuple[Path, Any]], root: Path) -> dict[str, Any]:
    named: dict[str, Any] = OrderedDict()
    for at, node in found:
        name = dotted(at[len(root) :]) or "tensor"
        if named.setdefault(name, node) is not node:
            raise UsageError(f"Two tensors would both be named {name}. Pick one with --only, or convert to .pt.")
    return named


def no_plain_tensors(tree: Any) -> UsageError:
    kinds = dict.fromkeys(kind_of(leaf) for _, leaf in leaves(tree) if type(leaf) is Tagged and any(tensors_in(leaf)))
    others = f", only some inside {some_of(kinds, 3)}" if kinds else ""
    return UsageError(f"The source holds no plain tensors to export{others}. Convert it to .pt or to a run.")


def weights_of(source: Source) -> tuple[Path, Weights]:
    return named_weights(source, picked=False)[:2]


def open_objects(source: Source) -> None:
    """Puts a dict in the place of each record that holds a model, and of each module that was pickled whole."""
    opened = {at: weights for at, leaf in leaves(source.tree) if (weights := unpickled_weights(leaf)) is not leaf}
    source.tree = with_records_opened(replaced(source.tree, opened), source.roles)


def optimizer_paths(node: Any, path: Path = ()) -> list[Path]:
    if is_optimizer_state(node):
        return [path]
    return [at for key, child in children(node) for at in optimizer_paths(child, (*path, key))]
