"""What one rank stores for itself, in its index."""

from typing import Any

from shardckpt.format.envelope import pack, require_room
from shardckpt.format.values import Path, Tree, encode
from shardckpt.host.tensors import Held


class OwnPart:
    """Making it fixes every plain value as it is now."""

    def __init__(self, rank: int, values: dict[Path, Tree], generators: Tree) -> None:
        self.tensors: dict[Held, Path] = {}  # -1, -2, ..., each with the path where it came first
        self._numbers: dict[Held, int] = {}
        self.fields: dict[str, Any] = {
            "rank": rank,  # also keeps apart the indexes of ranks that store nothing
            "own_values": encode(values, self._number_of),
            "own_tensors": list(map(_described, self.tensors)),
            "generators": encode(generators, self._number_of),
        }
        require_room(pack(self.fields))

    def _number_of(self, tensor: Held, path: Path) -> int:
        self.tensors.setdefault(tensor, (*path[0], *path[1:]))
        return self._numbers.setdefault(tensor, -len(self.tensors))


def _described(tensor: Held) -> tuple[Any, ...]:
    whole = tensor.dtype, tensor.shape, tensor.form.device.type
    return (*whole, tensor.form.boxes) if tensor.form.is_split else whole
