"""What every reader gives, and every writer takes."""

import json
from dataclasses import dataclass, field
from typing import Any

from shardckpt.errors import DamagedError
from shardckpt.format import limits
from shardckpt.format.manifest import MODULE, Metrics, Role
from shardckpt.format.values import Path, lookup


@dataclass
class Source:
    """A tree in the codec's terms, whose tensors are read on demand."""

    kind: str
    tree: Any
    roles: dict[Path, Role] = field(default_factory=dict)
    step: int | None = None
    partial: str | None = None
    problem: str | None = None  # damage to the file as a whole
    base_digests: dict[str, Any] = field(default_factory=dict)  # of what trainable_only left out, by name
    metrics: Metrics = field(default_factory=dict)

    def details(self, path: Path) -> dict[str, Any]:
        """What is known of the module at `path`, such as its config."""
        return self.roles.setdefault(path, Role(MODULE, {})).details


def step_in(tree: Any, key: str) -> int | None:
    step = lookup(tree, (key,))
    return step if type(step) is int and step in limits.STEPS else None


def json_object(data: bytes | str, file: object) -> dict[str, Any]:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"{file} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise DamagedError(f"{file} does not hold a JSON object.")
    return value
