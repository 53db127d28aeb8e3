"""What one model-parallel rank saved, with its data-parallel partitions joined."""

from dataclasses import dataclass, field
from typing import Any

from shardckpt.errors import UnsupportedError
from shardckpt.format.trees import ABSENT, CONTAINERS, children, lookup
from shardckpt.format.values import Tagged, TensorLeaf
from shardckpt.frameworks.deepspeed.model_part import Place
from shardckpt.shards.lazy import is_equal


@dataclass
class Part:
    place: Place
    saved: dict[str, Any]  # its model_states file
    model: dict[str, Any]
    versions: dict[str, Any]
    state: dict[str, dict[str, Any]] = field(default_factory=dict)  # by the parameter's name
    groups: list[dict[str, Any]] = field(default_factory=list)  # with the names in `params`
    partitions: dict[str, Any] = field(default_factory=dict)  # state that cannot be told apart by parameter
    wrapper: dict[str, Any] = field(default_factory=dict)  # the first rank's state of DeepSpeed's optimizer
    zero_wrappers: list[dict[str, Any]] = field(default_factory=list)  # under ZeRO, each rank's

    def setting(self, *path: str) -> Any:
        """From DeepSpeed's config, or None. Before 0.18.6, the files have only the path of one that was a file."""
        found = lookup(self.saved, ("ds_config", *path))
        return None if found is ABSENT else found


def inner_state(wrapper: dict[str, Any]) -> dict[str, Any]:
    """The state dict of the torch optimizer, whose parameters are the masters."""
    inner = wrapper.get("base_optimizer_state", wrapper.get("optimizer_state_dict", wrapper))
    if not isinstance(inner, dict):
        raise UnsupportedError("It was saved with elastic_checkpoint, which is not supported.")
    return inner


def is_same(a: Any, b: Any) -> bool:
    """Bit for bit. It reads the tensors, up to their first difference."""
    if isinstance(a, TensorLeaf) and isinstance(b, TensorLeaf):
        return is_equal(a, b)
    if type(a) is not type(b):
        return False
    if type(a) is Tagged:
        return a.kind == b.kind and is_same(a.value, b.value)
    if type(a) in CONTAINERS:
        ours, theirs = dict(children(a)), dict(children(b))
        return ours.keys() == theirs.keys() and all(is_same(item, theirs[key]) for key, item in ours.items())
    return a == b or a != a and b != b
