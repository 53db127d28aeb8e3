"""Finds out which values are the same on all ranks, and which are each rank's own."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from shardckpt.errors import RankError
from shardckpt.format.boxes import Box
from shardckpt.format.digests import digest
from shardckpt.format.envelope import pack, unpack
from shardckpt.format.manifest import OPTIMIZER, REPLICA, TRAINABLE_ONLY, Role
from shardckpt.format.values import (
    ABSENT,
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
from shardckpt.saving.replicas import Replicas
from shardckpt.state import fingerprint
from shardckpt.state.capture import Capture
from shardckpt.state.frameworks.questions import is_facade
from shardckpt.state.leaves import local_part_of
from shardckpt.stream.tensors import Held, Pace, Sharing
from shardckpt.text import log, shown, some_of


class Digests(Message):
    """What one rank's values look like. A path travels as its repr."""

    replicas: bytes  # packed (path, name, digest) of tensors that must be equal on all ranks, at their first save
    samples: bytes  # packed ((path, turn), digest) of a sample of those that were equal at the last save
    suspects: bytes  # packed (path, digest) of those that were not
    values: bytes  # packed (path, digest) of subtrees that may differ
    wrapped: bytes  # packed paths of DTensors whose local part is a subclass
    objects: bytes  # packed (path, whether it is taken apart) of each state_dict() of no known form
    base: tuple[tuple[str, tuple[tuple[Box, int], ...]], ...]  # its shares of each left-out tensor's digest


class Agreement(Message):
    differing: tuple[str, ...] = ()  # the paths of the subtrees that are stored per rank
    drifted: tuple[str, ...] = ()  # the paths of replicas that are no longer equal, and so are stored per rank too
    base: tuple[tuple[str, int], ...] = ()  # the digest of each tensor that trainable_only leaves out
    wrapped_on_some: tuple[str, ...] = ()  # the paths of DTensors whose local part is a subclass on only some ranks


class Comparison:
    """One rank's side. `base` is what is left out. With `in_full`, no replica is merely sampled."""

    def __init__(
        self,
        capture: Capture,
        base: dict[Path, Held],
        known: Replicas | None,
        in_full: bool = False,
        to_divide: Collection[str] = (),
    ) -> None:
        """`known` is None for a process alone. `to_divide` has the objects that other ranks take apart."""
        self._capture, self._base, self._known = capture, base, known or Replicas()
        self._is_divided = dict.fromkeys(to_divide, True)
        self._replicas: dict[Path, Held] = {}
        self._values: dict[Path, Tree] = {}
        self._declared_own: dict[Path, Tree] = {}
        if known:
            self._sort_units()
        new, suspects, sampled, turn = [], [], {}, self._known.turn
        for path, held in self._replicas.items():
            if path not in self._known.compared:
                new.append((repr(path), shown(path), fingerprint.local_digest(held)))
            elif in_full or path in self._known.drifted:
                suspects.append((repr(path), fingerprint.local_digest(held)))
            else:
                sampled[repr(path), turn] = held
        self.digests = Digests(
            pack(new),
            pack(list(zip(sampled, fingerprint.sampled_digests(list(sampled.values()), turn), strict=True))),
            pack(suspects),
            pack([(repr(path), _value_digest(node, path)) for path, node in self._values.items()]),
            pack([repr(path) for path, node in self._declared_own.items() if local_part_of(node) is not ABSENT]),
            pack(list(self._is_divided.items())),
            tuple((repr(path), tuple(fingerprint.part_sums(held))) for path, held in base.items()),
        )

    def _sort_units(self) -> None:
        for path, node in self._units(self._capture.tree, ()):
            if type(node) is Tagged and any(held.form.sharing is Sharing.PER_RANK for _, held in tensors_in(node)):
                self._declared_own[path] = node
            elif not isinstance(node, Held):
                self._values[path] = node
            elif node.form.sharing is Sharing.PER_RANK:
                self._declared_own[path] = node
            elif node.form.sharing is Sharing.REPLICATED:
                (self._values if node.form.pace is Pace.ANY_TIME else self._replicas)[path] = node

    def _units(self, node: Tree, path: Path) -> Iterator[tuple[Path, Tree]]:
        """The subtrees that are stored once or per rank as a whole. Only a container of tensors is taken apart."""
        roles = self._capture.roles
        role = roles.get(path)
        if path in self._capture.objects:
            is_sharded = any(held.form.sharing is Sharing.SHARDED for _, held in tensors_in(node))
            divisible = self._is_divided.setdefault(repr(path), is_sharded)
        else:
            divisible = (
                not path or role is not None or any(tensors_in(node)) or any(at[: len(path)] == path for at in roles)
            )
        if type(node) not in CONTAINERS or not divisible:
            yield path, node
            return
        for key, child in children(node):
            if not (role and role.kind == OPTIMIZER and (key == "param_groups" or (key == "state" and not child))):
                if type(child) is Held:
                    yield (*path, key), child
                else:
                    yield from self._units(child, (*path, key))

    def _drifted(self, agreement: Agreement) -> dict[Path, Held]:
        drifted = set(agreement.drifted)
        return (
            {path: held for path, held in self._replicas.items() if repr(path) in drifted and path not in self._base}
            if drifted
            else {}
        )

    def _wrapped_elsewhere(self, agreement: Agreement) -> dict[Path, Tree]:
        """A low-bit optimizer quantizes a shard or not by its size. All ranks have to store such a tensor alike."""
        capture, wrapped = self._capture, set(agreement.wrapped_on_some)
        return {
            path: capture.by_parts(node.wrapper, path)
            for path, node in (self._units(capture.tree, ()) if wrapped else ())
            if type(node) is Held and node.wrapper is not None and is_facade(node.wrapper) and repr(path) in wrapped
        }

    def conclude(self, agreement: Agreement, next_turn: int) -> None:
        known, drifted = self._known, self._drifted(agreement)
        if new := [path for path in drifted if path not in known.drifted]:
            log.warning(
                "%s should be the same on all ranks, and have drifted apart. Each rank's copy is saved.",
                some_of(map(shown, new), 3),
            )
        known.compared.update(self._replicas)
        known.drifted = known.drifted.difference(self._replicas).union(drifted)
        known.turn = next_turn

    def state_under(self, agreement: Agreement) -> RankState:
        """Splits the captured tree into what the ranks share and what is this rank's own."""
        capture, differing, digests = self._capture, set(agreement.differing), dict(agreement.base)
        own = self._declared_own | {path: node for path, node in self._values.items() if repr(path) in differing}
        drifted = self._drifted(agreement)
        own |= drifted | self._wrapped_elsewhere(agreement)
        roles = capture.roles | dict.fromkeys(drifted, Role(REPLICA, {}))
        left_out = {
            path: Tagged(OMITTED, {"dtype": held.dtype, "shape": held.shape, "digest": digests.get(repr(path))})
            for path, held in self._base.items()
        }
        tree = replaced(capture.tree, dict.fromkeys(own, PER_RANK) | left_out)
        return RankState(tree, roles, TRAINABLE_ONLY if left_out else None, own, capture.generators)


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
    sums: dict[str, list[tuple[Box, int]]] = {}
    for report in reports:
        for path, shares in report.base:
            sums.setdefault(path, []).extend(shares)
    base = tuple((path, fingerprint.combined(shares)) for path, shares in sums.items())
    differing, drifted = _differing(r.values for r in reports), _differing(r.suspects for r in reports)
    wrapped = [set(unpack(blob)) for blob in {report.wrapped for report in reports}]
    return Agreement(differing, drifted, base, tuple(sorted(set.union(*wrapped) - set.intersection(*wrapped))))


def objects_to_divide(reports: list[Digests]) -> tuple[str, ...]:
    """Empty unless some rank keeps an object whole that another takes apart, since only that one has shards of it."""
    if not _differing(blobs := {report.objects for report in reports}):
        return ()
    return tuple({path for blob in blobs for path, is_divided in unpack(blob) if is_divided})


def samples_differ(reports: list[Digests]) -> bool:
    return bool(_differing(report.samples for report in reports))


def _differing(blobs: Iterable[bytes]) -> tuple[Any, ...]:
    """The keys that have more than one digest."""
    distinct = set(blobs)
    if len(distinct) == 1:
        return ()
    entries = {entry for blob in distinct for entry in unpack(blob)}
    return tuple(sorted(key for key, count in Counter(key for key, _ in entries).items() if count > 1))
