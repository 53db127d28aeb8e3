"""One rank's side of the agreement: digests of its values, and its state once the ranks know what differs."""

from collections.abc import Iterable, Iterator
from typing import Any

from shardckpt.format.digests import digest
from shardckpt.format.envelope import pack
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
    leaves,
    lookup,
    map_leaves,
    replaced,
    tensors_in,
)
from shardckpt.host.tensors import Held, Pace, Sharing
from shardckpt.saving import split_copies
from shardckpt.saving.agreement import Agreement, Digests, Division
from shardckpt.saving.description import RankState
from shardckpt.saving.replicas import Replicas
from shardckpt.state import fingerprint
from shardckpt.state.capture import Capture
from shardckpt.state.frameworks import dtensor
from shardckpt.state.frameworks.questions import is_facade
from shardckpt.state.leaves import local_part_of
from shardckpt.state.state_places import marked_state
from shardckpt.text import log, shown, some_of


class Comparison:
    """One rank's side. `base` is what is left out. With `in_full`, no replica is merely sampled."""

    def __init__(
        self,
        capture: Capture,
        base: dict[Path, Held],
        known: Replicas | None,
        in_full: bool = False,
        divided: dict[str, bool] | None = None,
    ) -> None:
        """`known` is None for a process alone. `divided` is what the ranks have decided for their objects."""
        self._capture, self._base, self._known = capture, base, known or Replicas()
        # Marked state with its parameter's shape is stored once while it is equal, so that any world size loads it.
        self._marked = marked_state(capture.roles)
        self._decided = divided or {}
        self._divisions: dict[str, Division] = {}
        self._replicas: dict[Path, Held] = {}
        self._values: dict[Path, Tree] = {}
        self._declared_own: dict[Path, Tree] = {}
        self._dtensors: dict[Path, Held] = {}
        self._by_position: set[Path] = set()
        if known:
            self._sort_units()
        new, suspects, sampled, turn = [], [], {}, self._known.turn
        for path, held in self._replicas.items():
            is_new = path not in self._known.compared
            is_suspect = not is_new and (in_full or path in self._known.drifted)
            if not (is_new or is_suspect):
                sampled[repr(path), turn] = held
            # Marked state is reported in the usual way too, since it may have no mark on another rank.
            is_suspect = is_suspect or path in self._marked
            found = fingerprint.local_digest(held) if is_new or is_suspect else None
            if is_new:
                new.append((repr(path), shown(path), found))
            if is_suspect:
                suspects.append((repr(path), found))
        wrapped = [repr(path) for path, node in self._declared_own.items() if local_part_of(node) is not ABSENT]
        self.digests = Digests(
            pack(new),
            pack(list(zip(sampled, fingerprint.sampled_digests(list(sampled.values()), turn), strict=True))),
            pack(suspects),
            pack([entry for path, node in self._values.items() for entry in _value_digests(node, path)]),
            pack(split_copies.chosen_digests(self._dtensors.items(), turn)),
            pack(wrapped),
            digest(pack(sorted([*map(repr, self._dtensors), *wrapped]))),
            tuple(_dtensor_names_in_each(self._values)),
            tuple(self._by_position),
            pack([] if divided else list(self._divisions.items())),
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
            elif is_facade(node.wrapper):
                self._dtensors[path] = node

    def _units(self, node: Tree, path: Path) -> Iterable[tuple[Path, Tree]]:
        """The subtrees that are stored once or per rank as a whole. Only a container of tensors is taken apart."""
        roles = self._capture.roles
        if type(node) not in CONTAINERS:
            return [(path, node)]
        if path not in roles and split_copies.is_by_position_on_some_ranks(node, path):
            self._by_position.add(path)
        if path in self._capture.objects:
            return self._units_of_object(node, path)
        is_divided = not path or any(tensors_in(node)) or any(at[: len(path)] == path for at in roles)
        return self._units_inside(node, path) if is_divided else [(path, node)]

    def _units_inside(self, node: Tree, path: Path) -> Iterator[tuple[Path, Tree]]:
        role = self._capture.roles.get(path)
        for key, child in children(node):
            if not (role and role.kind == OPTIMIZER and (key == "param_groups" or (key == "state" and not child))):
                if type(child) is Held:
                    yield (*path, key), child
                else:
                    yield from self._units(child, (*path, key))

    def _units_of_object(self, node: Tree, path: Path) -> Iterable[tuple[Path, Tree]]:
        """Shards have to be stored as such. Parts that cannot be resharded leave the choice."""
        name = repr(path)
        is_sharded = any(held.form.sharing is Sharing.SHARDED for _, held in tensors_in(node))
        has_parts = is_sharded or any(local_part_of(leaf) is not ABSENT for _, leaf in leaves(node))
        if not self._decided.get(name, has_parts):
            self._divisions[name] = False
            return [(path, node)]
        units = list(self._units_inside(node, path))
        self._divisions[name] = is_sharded or digest(pack([repr(at) for at, _ in units]))
        return units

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

    def _with_own_parts(self, node: Tree, path: Path, fewest_parts: int) -> Tree:
        """A rank's own value cannot refer to a tensor that the ranks share, so it gets this rank's part of that."""

        def own_part(leaf: Any, at: Path) -> Tree:
            if type(leaf) is Held and leaf.wrapper is not None and is_facade(leaf.wrapper):
                if dtensor.count_of_parts(leaf.wrapper) >= fewest_parts:
                    return self._capture.by_parts(leaf.wrapper, at)
            return leaf

        return map_leaves(node, own_part, path)

    def _with_stages_apart(self, own: dict[Path, Tree], agreement: Agreement) -> dict[Path, Tree]:
        for place in agreement.by_position:
            if (node := lookup(self._capture.tree, place)) is not ABSENT:
                if not any(place[:end] in own for end in range(len(place))):
                    own = {path: value for path, value in own.items() if path[: len(place)] != place}
                    own[place] = self._with_own_parts(node, place, fewest_parts=1)
        return own

    def conclude(self, agreement: Agreement, next_turn: int, unequal_copies: tuple[str, ...]) -> None:
        known, drifted = self._known, self._drifted(agreement)
        if unequal_copies and not known.has_warned_of_copies:
            known.copies_have_differed = known.has_warned_of_copies = True
            log.warning(
                "%s: ranks have different values for the same part of a DTensor. Saves are slower and larger for it, "
                "and each rank gets its own back only where it is split alike. With a pipeline, pass modules and "
                "optimizers themselves, and give each stage's layers their own names. Mark what may differ with "
                "shardckpt.per_rank().",
                some_of(unequal_copies),
            )
        if new := [path for path in drifted if path not in known.drifted and path not in self._marked]:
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
        for path, node in own.items():
            if type(node) is Tagged and local_part_of(node) is ABSENT:  # low-bit state is in parts already
                own[path] = self._with_own_parts(node, path, fewest_parts=2)
        own = self._with_stages_apart(own | drifted | self._wrapped_elsewhere(agreement), agreement)
        roles = capture.roles | dict.fromkeys(drifted, Role(REPLICA, {}))
        left_out = {
            path: Tagged(OMITTED, {"dtype": held.dtype, "shape": held.shape, "digest": digests.get(repr(path))})
            for path, held in self._base.items()
        }
        tree = replaced(capture.tree, dict.fromkeys(own, PER_RANK) | left_out)
        return RankState(tree, roles, TRAINABLE_ONLY if left_out else None, own, capture.generators)


def _dtensor_names_in_each(values: dict[Path, Tree]) -> Iterator[bytes]:
    for path, node in values.items():
        if names := [repr(at) for at, held in tensors_in(node, path) if is_facade(held.wrapper)]:
            yield digest(pack(sorted(names)))


def _value_digests(node: Tree, path: Path) -> Iterator[tuple[tuple[str, bytes], bytes]]:
    """The parts of split tensors differ by design, so they are compared only between ranks that hold the same ones."""
    tensors, split = [], []

    def number_of(tensor: Held, at: Path) -> int:
        if is_split := tensor.form.sharing is Sharing.SHARDED:
            split.append((at, tensor))
        tensors.append(pack((tensor.dtype, tensor.shape)) if is_split else fingerprint.local_digest(tensor))
        return 0

    yield (repr(path), b""), digest(pack(encode(node, number_of, path)), *tensors)
    if split:
        yield from (((repr(path), key), found) for key, found in split_copies.group_digests(split))
