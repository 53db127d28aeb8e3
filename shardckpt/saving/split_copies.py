"""Parts of split tensors that several ranks hold, as under HSDP or where pipeline stages use the same names.

Only one copy of such a part is written, so the copies are compared. That goes by groups of tensors that have the same
holders, since a digest for each tensor of each rank would swamp the first rank.
"""

from collections.abc import Hashable, Iterable, Iterator

from shardckpt.format.digests import digest
from shardckpt.format.values import Path
from shardckpt.state import fingerprint
from shardckpt.state.frameworks import dtensor, questions
from shardckpt.stream.tensors import Held
from shardckpt.text import shown

_SAMPLED_TENSORS = 32  # of each group, after the first save
_Group = list[tuple[Path, Held]]


def full_digests(tensors: Iterable[tuple[Path, Held]]) -> Iterator[tuple[bytes, bytes]]:
    """For each group, a key that ranks with the same parts share, and a digest of the values."""
    for group in _groups(tensors):
        yield _key_of(group), digest(*(fingerprint.local_digest(held) for _, held in group))


def sampled_digests(dtensors: Iterable[tuple[Path, Held]], turn: int) -> Iterator[tuple[tuple[str, bytes], bytes]]:
    """Like `full_digests`, for each entry of the target. A key begins with the entry's name."""
    by_entry: dict[Path, _Group] = {}
    for path, held in dtensors:
        by_entry.setdefault(path[:1], []).append((path, held))
    for entry, tensors in by_entry.items():
        for group in _groups(tensors):
            stride = -(-len(group) // _SAMPLED_TENSORS) if turn else 1
            chosen = group[turn % stride :: stride]
            samples = fingerprint.sampled_digests([held for _, held in chosen], turn // stride)
            yield (shown(entry), _key_of(chosen, turn)), digest(*samples)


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
