"""How modules and optimizers look in a saved tree, where there is no live object to ask."""

from collections import OrderedDict
from collections.abc import Collection, Iterator
from typing import Any

from shardckpt.checkpoint.view import Withheld
from shardckpt.format.manifest import OPTIMIZER, Role
from shardckpt.format.trees import leaves_through_records, lookup
from shardckpt.format.values import Path, Tagged, TensorLeaf, Tree
from shardckpt.state import pytorch
from shardckpt.state.optimizers.flat_state import MASTER
from shardckpt.state.target import MODEL
from shardckpt.state.values.leaves import untagged
from shardckpt.text import dotted, printable


def attach_module_versions(tree: Any, roles: dict[Path, Role]) -> None:
    """load_state_dict passes them to modules whose layout has changed over time."""
    for path, role in roles.items():
        node, versions = lookup(tree, path), role.details.get("versions")
        if isinstance(node, OrderedDict) and versions and isinstance(versions, dict):
            pytorch.set_module_versions(node, OrderedDict(untagged(versions)))


def is_optimizer_state(saved: Any) -> bool:
    state, groups = lookup(saved, ("state",)), lookup(saved, ("param_groups",))
    if not isinstance(saved, dict) or not isinstance(state, dict) or not isinstance(groups, list):
        return False
    names = [lookup(group, ("params",)) for group in groups]
    if not all(isinstance(keys, list) and all(type(key) in (str, int) for key in keys) for keys in names):
        return False
    return all(isinstance(state.get(key, {}), dict | Withheld) for keys in names for key in keys)


def is_by_position(optimizer: dict[str, Any]) -> bool:
    """Whether a saved optimizer numbers its parameters, as torch's state_dict() does, and does not name them."""
    return all(type(key) is int for group in optimizer["param_groups"] for key in group["params"])


def unowned_state(saved: dict[str, Any]) -> dict[Any, Any]:
    """The entries of an optimizer's state that belong to no parameter."""
    owners = {key for group in saved["param_groups"] for key in group["params"]}
    return {key: value for key, value in saved["state"].items() if key not in owners}


def weights_path(tree: Any) -> Path:
    """Where a model's weights are: under one of the customary keys, or else at the root."""
    keys = (MODEL, "module", "state_dict", "model_state_dict")
    return next(((key,) for key in keys if isinstance(unpickled_weights(lookup(tree, (key,))), dict)), ())


def kind_of(saved: Any) -> str:
    if type(saved) is not Tagged:
        return "tensor" if isinstance(saved, TensorLeaf) else type(saved).__name__
    return printable(str(lookup(saved.value, ("type_name",)))) if saved.kind == "object" else saved.kind


def unpickled_weights(saved: Any) -> Any:
    """For a module that was pickled whole, its parameters and buffers by name. Anything else stays as it is."""
    fields = lookup(saved.value, ("state",)) if type(saved) is Tagged and saved.kind == "object" else None
    parts = [lookup(fields, (key,)) for key in ("_parameters", "_buffers", "_modules")]
    if not all(isinstance(part, dict) for part in parts):
        return saved
    parameters, buffers, modules = parts
    unsaved = lookup(fields, ("_non_persistent_buffers_set",))
    own = {**parameters, **{k: v for k, v in buffers.items() if not isinstance(unsaved, set) or k not in unsaved}}
    weights = OrderedDict((name, value) for name, value in own.items() if value is not None)
    for name, module in modules.items():
        if isinstance(inner := unpickled_weights(module), dict):
            weights.update((f"{name}.{key}", value) for key, value in inner.items())
    return weights


def masters_by_weight(tree: Any, roles: dict[Path, Any]) -> dict[int, Any]:
    states = [
        lookup(tree, (*at, "state"))
        for at, role in roles.items()
        if role.kind == OPTIMIZER and role.details.get("masters")
    ]
    by_name = {
        key: lookup(fields, (MASTER,)) for state in states if isinstance(state, dict) for key, fields in state.items()
    }
    if not by_name:
        return {}
    pairs = ((leaf, by_name.get(dotted(path))) for path, leaf in leaves_through_records(tree))
    return {id(leaf): master for leaf, master in pairs if getattr(master, "shape", 0) == getattr(leaf, "shape", 1)}


def names_by_path(tree: Tree, names: Collection[Any]) -> dict[Any, Any]:
    """From the dotted path of each parameter to its name within its model, where only one model has them all."""
    models = {
        at: model for at, model in dicts_in(tree) if all(isinstance(model.get(name), TensorLeaf) for name in names)
    }
    candidates = list(models) if len(models) == 1 else [at for at in models if at[-1:] == (MODEL,)]
    return {dotted((*candidates[0], name)): name for name in names} if len(candidates) == 1 else {}


def dicts_in(node: Tree, path: Path = ()) -> Iterator[tuple[Path, dict[Any, Any]]]:
    """Every dict that is reached through dicts and lists."""
    if isinstance(node, dict):
        yield path, node
    if isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from dicts_in(child, (*path, key))
