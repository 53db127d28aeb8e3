"""DeepSpeed's FP8 training, which pickles each weight inside one of TorchAO's wrappers."""

from typing import Any

from shardckpt.conversion.readers.pickle_values import plain_shape
from shardckpt.format.trees import ABSENT, lookup, map_leaves, tensors_in
from shardckpt.format.values import Path, Tagged, TensorLeaf
from shardckpt.state.saved_trees import kind_of


def unwrapped(saved: dict[str, Any]) -> dict[str, Any]:
    """A model file with plain weights and masters. Its config keeps the recipe that the wrappers had."""
    if lookup(saved, ("ds_config", "quantization", "torchao")) is ABSENT or not saved["module"]:
        return saved
    # DeepSpeed wraps no tied parameter, but lists all frozen wrappers as tied to the first.
    wrapped = {name for name, value in saved["module"].items() if type(value) is Tagged}
    ties = {alias: name for alias, name in (saved.get("shared_params") or {}).items() if not wrapped & {alias, name}}
    plain = {key: map_leaves(saved[key], _elements) for key in ("module", "optimizer") if key in saved}
    return saved | plain | {"shared_params": ties}


def _elements(leaf: Any, path: Path) -> Any:
    if type(leaf) is not Tagged or kind_of(lookup(leaf.value, ("args", 0))) != "torch._utils._rebuild_wrapper_subclass":
        return leaf
    _, kind, (_, dtype, shape, *_), attributes = leaf.value["args"]
    if not kind_of(kind).startswith("torchao."):
        return leaf
    inner: list[TensorLeaf] = [tensor for _, tensor in tensors_in(attributes)]
    return inner[0] if [(each.dtype, each.shape) for each in inner] == [(dtype.value, plain_shape(shape))] else leaf
