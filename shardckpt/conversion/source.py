"""What every reader gives, and every writer takes."""

import json
from dataclasses import dataclass, field
from typing import Any

from shardckpt.errors import DamagedError
from shardckpt.format import limits
from shardckpt.format.manifest import MODULE, Role
from shardckpt.format.values import Path, leaves, lookup
from shardckpt.storage.location import Location
from shardckpt.text import some_of

REBUILD_FROM_ZERO = (
    "This happens when a model is saved under ZeRO-3 without gathering it. The values are in the DeepSpeed files "
    "(global_step*) of the same checkpoint: run `shardckpt convert` on the folder that holds them, with `--to peft` "
    "for an adapter or `--to hf` for a model."
)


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

    def details(self, path: Path) -> dict[str, Any]:
        """What is known of the module at `path`, such as its config."""
        return self.roles.setdefault(path, Role(MODULE, {})).details


def step_in(tree: Any, key: str) -> int | None:
    step = lookup(tree, (key,))
    return step if type(step) is int and step in limits.STEPS else None


def read_small(file: Location) -> bytes:
    entry = file.stat()
    if entry is None or entry.is_folder:
        raise DamagedError(f"{file} is missing.")
    limits.enforce(f"The size of {file} in bytes", entry.size, limits.METADATA_STORED_BYTES)
    return file.read(entry.size)


def json_object(data: bytes | str, file: object) -> dict[str, Any]:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"{file} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise DamagedError(f"{file} does not hold a JSON object.")
    return value


def read_json(file: Location) -> dict[str, Any]:
    return json_object(read_small(file), file)


def named_file(folder: Location, name: object, named_by: Location) -> Location:
    """A file that another file names. It must lie right in the folder."""
    if not isinstance(name, str) or name in ("", ".", "..") or not name.isprintable() or any(c in name for c in "/\\:"):
        raise DamagedError(f"{named_by} names {name!r:.100}, which is not a plain file name.")
    return folder / name


def refuse_placeholders(tree: Any, file: Location) -> None:
    empty = [
        path[-1]
        for path, leaf in leaves(tree)
        if getattr(leaf, "shape", None) == (0,) and path and str(path[-1]).endswith((".weight", ".bias"))
    ]
    if empty:
        raise DamagedError(f"{file} holds empty placeholders in place of {some_of(empty, 3)}. {REBUILD_FROM_ZERO}")
