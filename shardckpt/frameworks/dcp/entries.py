"""A saved tree as torch.distributed.checkpoint (DCP) sees state: flat entries, each a tensor or a value."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from shardckpt.errors import UnsupportedError
from shardckpt.format.boxes import Box, Shape, checked_shape
from shardckpt.format.envelope import typed
from shardckpt.format.manifest import OPTIMIZER, Role
from shardckpt.format.trees import lookup, replaced, with_records_opened
from shardckpt.format.values import OMITTED, Path, Tagged, TensorLeaf, Tree
from shardckpt.state.saved_trees import dicts_in, is_optimizer_state
from shardckpt.text import dotted, shown

WHOLE_VALUE = "value"  # the role of a container that DCP was given as one entry
# A name from a pickle always has a dot, so no converted object can pass for one of these.
_OPAQUE_BYTES = "opaque bytes"
_OPAQUE_TENSOR = "opaque tensor"


class OpaqueBytes(NamedTuple):
    """What DCP's planner made of a value that the codec cannot hold."""

    data: Any  # a tensor of bytes

    def tagged(self) -> Tagged:
        return _described(_OPAQUE_BYTES, None, {"data": self.data})


class OpaqueTensor(NamedTuple):
    """A tensor that is more than its elements, such as a quantized one. Each box is as torch.save wrote it."""

    dtype: str
    shape: Shape
    boxes: dict[Box, Any]

    def tagged(self) -> Tagged:
        """A record, so that the ranks' boxes are merged by key."""
        boxes = {tuple(box): data for box, data in self.boxes.items()}
        return _described(_OPAQUE_TENSOR, (), {"dtype": self.dtype, "shape": self.shape, "boxes": boxes})


class Entry(NamedTuple):
    path: Path  # with text for the keys of mappings, as in DCP
    content: Any  # a TensorLeaf, OpaqueBytes, an OpaqueTensor or a tree


def _described(type_name: str, args: tuple[()] | None, state: dict[str, Any]) -> Tagged:
    return Tagged("object", {"type_name": type_name, "args": args, "state": state, "items": []})


def entries_of(tree: Tree, roles: dict[Path, Role]) -> dict[str, Entry]:
    """By DCP's dotted names. What is malformed raises what `envelope.parsing` reports as damage."""
    if not isinstance(tree, dict):
        raise UnsupportedError(f"DCP takes only a dict, and this holds a {type(tree).__name__}.")
    tree = with_records_opened(tree, roles)
    optimizers = [at for at, role in roles.items() if role.kind == OPTIMIZER and is_optimizer_state(lookup(tree, at))]
    tree = replaced(tree, {at: _with_names_in_the_model(lookup(tree, at), tree) for at in optimizers})
    values = {at for at, role in roles.items() if role.kind == WHOLE_VALUE}
    entries: dict[str, Entry] = {}
    for path, node in _flattened(tree, (), values):
        if (name := dotted(path)) in entries:
            raise UnsupportedError(f"Two entries have the dotted name {shown(path)}, so DCP cannot tell them apart.")
        entries[name] = Entry(path, _content(node))
    return entries


def is_taken_apart(node: Tree) -> bool:
    """Whether DCP makes an entry of each item: of any dict, and of a list that has a dict or a tensor in it."""
    return isinstance(node, dict) or (
        isinstance(node, list)
        and any(isinstance(item, TensorLeaf) or _opaque_kind(item) or is_taken_apart(item) for item in node)
    )


def _flattened(node: Tree, path: Path, values: Collection[Path]) -> Iterator[tuple[Path, Tree]]:
    if path in values or not is_taken_apart(node):
        if not (type(node) is Tagged and node.kind == OMITTED):
            yield path, node
        return
    for key, item in ((str(key), item) for key, item in node.items()) if isinstance(node, dict) else enumerate(node):
        yield from _flattened(item, (*path, key), values)


def _opaque_kind(node: Tree) -> str | None:
    name = lookup(node.value, ("type_name",)) if type(node) is Tagged and node.kind == "object" else None
    return name if name in (_OPAQUE_BYTES, _OPAQUE_TENSOR) else None


def _content(node: Tree) -> Any:
    if not (kind := _opaque_kind(node)):
        return node
    state = node.value["state"]
    if kind == _OPAQUE_BYTES:
        return OpaqueBytes(_bytes(state["data"]))
    boxes = {Box(*map(checked_shape, box)): _bytes(data) for box, data in state["boxes"].items()}
    return OpaqueTensor(typed(state["dtype"], str), checked_shape(state["shape"]), boxes)


def _bytes(data: Any) -> TensorLeaf:
    if not isinstance(data, TensorLeaf) or data.dtype != "uint8" or len(data.shape) != 1:
        raise ValueError("opaque bytes are not in a tensor of bytes")
    return data


def _with_names_in_the_model(optimizer: dict[str, Any], tree: Tree) -> dict[str, Any]:
    """A checkpoint names a parameter by its path in the whole tree, and DCP by its first name within the model."""
    paths = {key for group in optimizer["param_groups"] for key in group["params"]}
    for at, model in dicts_in(tree):
        prefix = dotted((*at, ""))
        if paths and all(type(key) is str and key.startswith(prefix) and key[len(prefix) :] in model for key in paths):
            first = {id(weight): name for name, weight in reversed(model.items())}
            names = {key: first[id(model[key[len(prefix) :]])] for key in paths}
            state = {names.get(key, key): fields for key, fields in optimizer["state"].items()}
            groups = [{**g, "params": [names[key] for key in g["params"]]} for g in optimizer["param_groups"]]
            return {**optimizer, "state": state, "param_groups": groups}
    return optimizer
