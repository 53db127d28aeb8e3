"""Parts of split tensors that several ranks hold, as under HSDP or where pipeline stages use the same names.

One copy of such a part is written if all are equal, so the copies are compared. A digest for each tensor of each rank
would swamp the first rank, so until a difference shows, that goes by groups of tensors or by a choice of them.
"""

import heapq
from collections.abc import Hashable, Iterable, Iterator

from shardckpt.format.digests import digest
from shardckpt.format.values import Path, Tree, tensors_in
from shardckpt.host.tensors import Held
from shardckpt.state import fingerprint
from shardckpt.state.frameworks import dtensor, questions
from shardckpt.state.saved_trees import is_optimizer_state
from shardckpt.text import shown

_CHOSEN_TENSORS = 32
_Group = list[tuple[Path, Held]]


def is_by_position_on_some_ranks(node: Tree, path: Path) -> bool:
    """Whether it is the state_dict() of an optimizer whose DTensors are on only some ranks, as a stage's are."""
    if not isinstance(node, dict) or not is_optimizer_state(node) or any(type(key) is not int for key in node["state"]):
        return False
    if not path or any(type(key) not in (str, int) for key in path):  # the path has to travel to the other ranks
        return False
    dtensors = [held.wrapper for _, held in tensors_in(node) if questions.is_facade(held.wrapper)]
    return bool(dtensors) and not any(map(dtensor.is_on_all_ranks, dtensors))


def group_digests(tensors: Iterable[tuple[Path, Held]]) -> Iterator[tuple[bytes, bytes]]:
    """For ranks that have the same tensors: a key that those with the same parts share, and a digest of the values."""
    for group in _groups(tensors):
        yield _key_of(group), digest(*(fingerprint.local_digest(held) for _, held in group))


def chosen_digests(dtensors: Iterable[tuple[Path, Held]], turn: int) -> list[tuple[tuple[str, bytes], bytes]]:
    """Samples of a few tensors, by name. They are drawn by a hash, so that ranks draw alike among those they share."""
    copied = (member for group in _groups(dtensors) for member in group)
    chosen = heapq.nsmallest(_CHOSEN_TENSORS, copied, key=lambda member: digest(repr((turn, member[0])).encode()))
    samples = fingerprint.sampled_digests([held for _, held in chosen], turn)
    return [
        ((shown(path), _key_of([(path, held)], turn)), sample)
        for (path, held), sample in zip(chosen, samples, strict=True)
    ]


def _groups(tensors: Iterable[tuple[Path, Held]]) -> list[_Group]:
    """It leaves out the DTensors of which no other rank can have the same part."""
    groups: dict[Hashable, _Group] = {}
    for path, held in tensors:
        split = dtensor.mesh_and_placements(held.wrapper) if questions.is_facade(held.wrapper) else path
        groups.setdefault(split, []).append((path, held))
    return [group for group in groups.values() if _may_have_copies(group[0][1])]


def _may_have_copies(held: Held) -> bool:
    return not questions.is_facade(held.wrapper) or dtensor.may_have_copies(held.wrapper)


def _key_of(group: _Group, turn: int = 0) -> bytes:
    return digest(repr((turn, [(path, held.form.boxes) for path, held in group])).encode())
