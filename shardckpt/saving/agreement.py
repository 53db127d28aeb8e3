"""The first round of a save: which values are the same on all ranks, and which are each rank's own."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from shardckpt.errors import RankError
from shardckpt.format.digests import digest
from shardckpt.format.envelope import pack, unpack
from shardckpt.format.manifest import OPTIMIZER
from shardckpt.format.values import CONTAINERS, OMITTED, PER_RANK, Path, Tagged, children, encode, replaced, tensors_in
from shardckpt.ranks.team import Team
from shardckpt.state import fingerprint
from shardckpt.state.capture import Capture
from shardckpt.stream.tensors import Held, Pace, Sharing
from shardckpt.text import shown, some_of

_compared: set[tuple[str, Path]] = set()  # parameters that this process has seen to be replicas


def settle(team: Team, capture: Capture, base: dict[Path, Held]) -> tuple[Any, dict[Path, Any]]:
    """The tree that the ranks share, with `base` left out, and this rank's own values by path."""
    if team.size == 1 and not base:
        return capture.tree, {}
    replicas, values, own = {}, {}, {}
    for path, node in _units(capture, capture.tree, ()) if team.size > 1 else ():
        if not isinstance(node, Held) or (node.sharing is Sharing.REPLICATED and node.pace is Pace.ANY_TIME):
            values[path] = node
        elif node.sharing is Sharing.PER_RANK:
            own[path] = node
        elif node.sharing is Sharing.REPLICATED and (team.name, path) not in _compared:
            replicas[path] = node
    report = {
        "replicas": pack(
            [(repr(path), shown(path), fingerprint.local_digest(held)) for path, held in replicas.items()]
        ),
        "values": pack([(repr(path), _value_digest(node, path)) for path, node in values.items()]),
        "base": [(repr(path), fingerprint.part_sums(held)) for path, held in base.items()],
    }
    differing, digests = team.exchange(report, compare)
    _compared.update((team.name, path) for path in replicas)
    differing = set(differing)
    own.update((path, node) for path, node in values.items() if repr(path) in differing)
    left_out = {
        path: Tagged(OMITTED, {"dtype": held.dtype, "shape": held.shape, "digest": digests[repr(path)]})
        for path, held in base.items()
    }
    return replaced(capture.tree, dict.fromkeys(own, PER_RANK) | left_out), own


def _units(capture: Capture, node: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    """The subtrees that are stored once or per rank as a whole. Only a container of tensors is taken apart."""
    role = capture.roles.get(path)
    if path in capture.objects:
        divisible = any(tensor.sharing is Sharing.SHARDED for _, tensor in tensors_in(node))
    else:
        divisible = (
            not path
            or role is not None
            or any(tensors_in(node))
            or any(at[: len(path)] == path for at in capture.roles)
        )
    if type(node) not in CONTAINERS or not divisible:
        yield path, node
        return
    for key, child in children(node):
        if not (role and role.kind == OPTIMIZER and (key == "param_groups" or (key == "state" and not child))):
            if type(child) is Held:
                yield (*path, key), child
            else:
                yield from _units(capture, child, (*path, key))


def _value_digest(node: Any, path: Path) -> bytes:
    tensors = []

    def number_of(tensor: Held, _: Path) -> int:
        tensors.append(fingerprint.local_digest(tensor))
        return 0

    return digest(pack(encode(node, number_of, path)), *tensors)


def compare(reports: list[dict[str, Any]]) -> tuple[list[str], dict[str, int]]:
    """The paths whose values differ, and the digest of each tensor of the base model."""
    replicas = {entry for blob in {report["replicas"] for report in reports} for entry in unpack(blob)}
    if unequal := sorted(name for (_, name), count in Counter(entry[:2] for entry in replicas).items() if count > 1):
        raise RankError(
            f"These should be the same on all ranks, and are not: {some_of(unequal)}. One rank's copy would lose "
            "the others. Declare them with shardckpt.sharded() or shardckpt.per_rank(), or keep the ranks in step."
        )
    values = {entry for blob in {report["values"] for report in reports} for entry in unpack(blob)}
    differing = [path for path, count in Counter(path for path, _ in values).items() if count > 1]
    sums: dict[str, list[Any]] = {}
    for report in reports:
        for path, shares in report["base"]:
            sums.setdefault(path, []).extend(shares)
    return differing, {path: fingerprint.combined(shares) for path, shares in sums.items()}
