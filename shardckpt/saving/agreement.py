"""Finds out which values are the same on all ranks, and which are each rank's own."""

from collections import Counter
from collections.abc import Container, Iterator

from shardckpt.errors import RankError
from shardckpt.format.boxes import Box
from shardckpt.format.digests import digest
from shardckpt.format.envelope import pack, unpack
from shardckpt.format.manifest import OPTIMIZER, TRAINABLE_ONLY
from shardckpt.format.values import (
    CONTAINERS,
    OMITTED,
    PER_RANK,
    Path,
    Tagged,
    Tree,
    children,
    encode,
    replaced,
    tensors_in,
)
from shardckpt.ranks.messages import Message
from shardckpt.saving.description import RankState
from shardckpt.state import fingerprint
from shardckpt.state.capture import Capture
from shardckpt.stream.tensors import Held, Pace, Sharing
from shardckpt.text import shown, some_of


class Digests(Message):
    """What one rank's values look like. A path travels as its repr."""

    replicas: bytes  # packed (path, name, digest) of tensors that must be equal on all ranks
    values: bytes  # packed (path, digest) of subtrees that may differ
    base: tuple[tuple[str, tuple[tuple[Box, int], ...]], ...]  # its shares of each left-out tensor's digest


class Agreement(Message):
    differing: tuple[str, ...] = ()  # the paths of the subtrees that are stored per rank
    base: tuple[tuple[str, int], ...] = ()  # the digest of each tensor that trainable_only leaves out


class Comparison:
    """One rank's side. `base` is what is left out, and `known_replicas` need not be compared again."""

    def __init__(
        self, capture: Capture, base: dict[Path, Held], is_alone: bool, known_replicas: Container[Path]
    ) -> None:
        self._capture, self._base = capture, base
        self.replicas: dict[Path, Held] = {}
        self._values: dict[Path, Tree] = {}
        self._declared_own: dict[Path, Tree] = {}
        if not is_alone:
            self._sort_units(known_replicas)
        self.digests = Digests(
            pack([(repr(path), shown(path), fingerprint.local_digest(held)) for path, held in self.replicas.items()]),
            pack([(repr(path), _value_digest(node, path)) for path, node in self._values.items()]),
            tuple((repr(path), tuple(fingerprint.part_sums(held))) for path, held in base.items()),
        )

    def _sort_units(self, known_replicas: Container[Path]) -> None:
        for path, node in _units(self._capture, self._capture.tree, ()):
            if type(node) is Tagged and any(held.form.sharing is Sharing.PER_RANK for _, held in tensors_in(node)):
                self._declared_own[path] = node
            elif not isinstance(node, Held) or (
                node.form.sharing is Sharing.REPLICATED and node.form.pace is Pace.ANY_TIME
            ):
                self._values[path] = node
            elif node.form.sharing is Sharing.PER_RANK:
                self._declared_own[path] = node
            elif node.form.sharing is Sharing.REPLICATED and path not in known_replicas:
                self.replicas[path] = node

    def state_under(self, agreement: Agreement) -> RankState:
        """Splits the captured tree into what the ranks share and what is this rank's own."""
        capture, differing, digests = self._capture, set(agreement.differing), dict(agreement.base)
        own = self._declared_own | {path: node for path, node in self._values.items() if repr(path) in differing}
        left_out = {
            path: Tagged(OMITTED, {"dtype": held.dtype, "shape": held.shape, "digest": digests.get(repr(path))})
            for path, held in self._base.items()
        }
        tree = replaced(capture.tree, dict.fromkeys(own, PER_RANK) | left_out)
        return RankState(tree, capture.roles, TRAINABLE_ONLY if left_out else None, own, capture.generators)


def _units(capture: Capture, node: Tree, path: Path) -> Iterator[tuple[Path, Tree]]:
    """The subtrees that are stored once or per rank as a whole. Only a container of tensors is taken apart."""
    role = capture.roles.get(path)
    if path in capture.objects:
        divisible = any(tensor.form.sharing is Sharing.SHARDED for _, tensor in tensors_in(node))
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


def _value_digest(node: Tree, path: Path) -> bytes:
    tensors = []

    def number_of(tensor: Held, _: Path) -> int:
        tensors.append(fingerprint.local_digest(tensor))
        return 0

    return digest(pack(encode(node, number_of, path)), *tensors)


def agree(reports: list[Digests]) -> Agreement:
    """The first rank's side."""
    replicas = {entry for blob in {report.replicas for report in reports} for entry in unpack(blob)}
    if unequal := sorted(name for (_, name), count in Counter(entry[:2] for entry in replicas).items() if count > 1):
        raise RankError(
            f"These should be the same on all ranks, and are not: {some_of(unequal)}. One rank's copy would lose "
            "the others. Declare them with shardckpt.sharded() or shardckpt.per_rank(), or keep the ranks in step."
        )
    values = {entry for blob in {report.values for report in reports} for entry in unpack(blob)}
    differing = sorted(path for path, count in Counter(path for path, _ in values).items() if count > 1)
    sums: dict[str, list[tuple[Box, int]]] = {}
    for report in reports:
        for path, shares in report.base:
            sums.setdefault(path, []).extend(shares)
    return Agreement(tuple(differing), tuple((path, fingerprint.combined(shares)) for path, shares in sums.items()))
