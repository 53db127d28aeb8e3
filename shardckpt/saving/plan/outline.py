"""Parts one rank's tree into its structure, which seldom changes, and the tensors and plain values that fill it."""

from collections import OrderedDict
from collections.abc import Sequence
from enum import IntEnum
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import zstandard

from shardckpt.format import limits
from shardckpt.format.boxes import Box, Shape
from shardckpt.format.envelope import pack
from shardckpt.format.manifest import MODULE, OPTIMIZER, Role
from shardckpt.format.trees import branches, is_branch, with_branches
from shardckpt.format.values import SCALARS, Path, Tagged, Tree, check_depth, encode
from shardckpt.host.tensors import Form, Held
from shardckpt.ranks.messages import Message
from shardckpt.saving.rank_state import RankState

# A node of a skeleton is one of these two, or a branch: (an empty one of its type, packed; Style; keys; nodes).
TENSOR, VALUE = 0, 1
Skeleton = Any
_RECORD_NESTING = 4  # the most levels that a record's entry lies below it, once it is encoded


class Style(IntEnum):
    OPEN = 0  # each entry is compared by itself
    GROUPS = 1  # an optimizer's, whose keys are their parameters, since pipeline stages each have a first group
    OBJECT = 2  # an object's state, which is a rank's own as a whole if anything in it differs
    TAGGED = 3  # likewise the parts of an array, or of a tensor that is more than its elements


class Kind(NamedTuple):
    """What the first rank needs to know of a tensor. Unlike its form, this is alike on all ranks."""

    dtype: str
    shape: Shape
    device: str
    is_split: bool
    pace: int
    copies: str
    are_unrelated: bool


class Share(NamedTuple):
    """What one rank holds of a tensor."""

    boxes: tuple[Box, ...]
    copy: int
    replica_group: int | None


class Holdings(Message):
    """One rank's report for a new plan."""

    structure: bytes  # the same on ranks that run the same program, so that the first rank parses it once
    shares: Sequence[Share]  # each distinct one
    share_of: bytes  # for each tensor, a position in `shares`, as a uint32
    values_are_replicas: bool


class Structure(NamedTuple):
    """All that a plan depends on, beside which copies differ. It holds no tensor, address or value."""

    skeleton: Skeleton
    forms: list[Form]
    ties: list[int] | None  # for each tensor, the position at which it came first
    roles: dict[Path, Role]
    values_are_replicas: bool

    def holdings(self) -> Holdings:
        kinds: dict[Kind, int] = {}
        shares: dict[Share, int] = {}
        positions = {}
        for key, form in dict(zip(map(id, self.forms), self.forms, strict=True)).items():
            holders = form.holders
            kind = Kind(
                form.dtype, form.shape, form.device.type, form.is_split, form.pace, holders.kind, holders.are_unrelated
            )
            share = Share(form.boxes, holders.copy, holders.replica_group)
            positions[key] = kinds.setdefault(kind, len(kinds)), shares.setdefault(share, len(shares))
        columns = np.array([positions[id(form)] for form in self.forms], np.uint32).reshape(-1, 2)
        roles = packed({path: tuple(role) for path, role in self.roles.items()})
        structure = pack((_for_the_wire(self.skeleton, ()), roles, list(kinds), columns[:, 0].tobytes(), self.ties))
        return Holdings(
            zstandard.compress(structure, 1), list(shares), columns[:, 1].tobytes(), self.values_are_replicas
        )


def packed(value: Tree, path: Path = (), depth: int = 0) -> bytes:
    """For a tree without tensors."""
    return pack(encode(value, lambda *_: 0, path, depth))


def _for_the_wire(node: Skeleton, path: Path) -> Any:
    if type(node) is int:
        return node
    shell, style, keys, nodes = node
    names = ("tuple", *[key if type(key) is str and key.isascii() else encode(key, lambda *_: 0, path) for key in keys])
    if nodes.count(TENSOR) < len(nodes):
        nodes = [_for_the_wire(each, (*path, key)) for key, each in zip(keys, nodes, strict=True)]
    return shell, style, names, nodes


SHELLS = {kind: packed(kind()) for kind in (dict, OrderedDict, list, tuple)}
_ONLY_HELD = {Held}


class Outline:
    """Making it refuses what cannot be saved, and fixes every plain value as it is now.

    A subtree without tensors is one value. Training waits for this, so a branch of tensors takes no step for each.
    """

    def __init__(self, state: RankState) -> None:
        self.state = state
        self.tensors: list[Held] = []  # a tied one comes once for each path
        self._found: list[tuple[Tree, Path, int]] = []
        merged = [path for path, role in state.roles.items() if role.kind in (MODULE, OPTIMIZER)]
        self._open = {(), *state.open_branches, *(path[:end] for path in merged for end in range(len(path) + 1))}
        self._optimizers = {path for path, role in state.roles.items() if role.kind == OPTIMIZER}
        skeleton = self._node(state.tree, (), 0)
        self.values = [packed(*each) for each in self._found]
        limits.enforce("The number of tensors", len(self.tensors), limits.TENSORS)
        self.structure = Structure(
            skeleton, [tensor.form for tensor in self.tensors], self._ties(), state.roles, state.values_are_replicas
        )

    def _ties(self) -> list[int] | None:
        if len(set(self.tensors)) == len(self.tensors):
            return None
        first: dict[Held, int] = {}
        return [first.setdefault(tensor, at) for at, tensor in enumerate(self.tensors)]

    def _node(self, node: Tree, path: Path, depth: int, stays_open: bool = False) -> Skeleton:
        kind = type(node)
        if kind is Held:
            self.tensors.append(node)
            return TENSOR
        if kind not in SCALARS:
            tensors, values = len(self.tensors), len(self._found)
            branch = self._branch(node, path, depth)
            # An empty dict may be one that has tensors on other ranks.
            is_empty_dict = isinstance(node, dict) and not node
            if branch and (len(self.tensors) > tensors or stays_open or is_empty_dict or path in self._open):
                return branch
            del self._found[values:]
        self._found.append((node, path, depth))
        return VALUE

    def _branch(self, node: Tree, path: Path, depth: int) -> Skeleton:
        """None where it is sure to be one value."""
        check_depth(depth, path)
        if not is_branch(node):
            if type(node) is not Tagged:
                return None
            inner = self._node(node.value, path, depth + 1)
            return packed(Tagged(node.kind, None)), Style.TAGGED, (None,), (inner,)
        if type(node) in (list, tuple) and SCALARS.issuperset(map(type, node)):
            return None
        entries, first = node if isinstance(node, dict) else dict(branches(node)), len(self.tensors)
        depth += _RECORD_NESTING if type(node) is Tagged else 1
        if set(map(type, entries.values())) == _ONLY_HELD:
            self.tensors += entries.values()
            nodes = (TENSOR,) * len(entries)
        elif path in self._optimizers:
            nodes = tuple(self._of_optimizer(item, (*path, key), depth) for key, item in entries.items())
        else:
            nodes = tuple([self._node(item, path + (key,), depth) for key, item in entries.items()])
        shell = SHELLS.get(type(node)) or packed(with_branches(node, []), path)
        return shell, Style.OBJECT if self._is_one_object(path, first) else Style.OPEN, tuple(entries), nodes

    def _is_one_object(self, path: Path, first_tensor: int) -> bool:
        """Modules, optimizers and parts of split tensors in it would each be stored too often, or lose their boxes."""
        if path not in self.state.objects or path in self._open:
            return False
        return not any(held.form.is_split or held.form.holders.are_unrelated for held in self.tensors[first_tensor:])

    def _of_optimizer(self, node: Tree, path: Path, depth: int) -> Skeleton:
        if path[-1] == "state" and (skeleton := self._of_plain_state(node)):
            return skeleton
        if path[-1] != "param_groups":
            return self._node(node, path, depth, stays_open=path[-1] == "state")
        keys: list[tuple[Any, ...]] = []
        for group in node:
            names = tuple(group["params"])
            keys.append(names or (None, len(keys)))
        nodes = tuple(self._node(group, (*path, at), depth + 1, stays_open=True) for at, group in enumerate(node))
        return SHELLS[list], Style.GROUPS, tuple(keys), nodes

    def _of_plain_state(self, state: Tree) -> Skeleton:
        """What `_node` gives, without a call for each parameter. None unless each has tensors and nothing else."""
        if type(state) is not dict or set(map(type, state.values())) != {dict}:
            return None
        tensors = list(chain.from_iterable(map(dict.values, state.values())))
        if set(map(type, tensors)) != _ONLY_HELD:
            return None
        self.tensors += tensors
        fields = list(map(tuple, state.values()))
        nodes = {names: (SHELLS[dict], Style.OPEN, names, (TENSOR,) * len(names)) for names in set(fields)}
        return SHELLS[dict], Style.OPEN, tuple(state), tuple(map(nodes.__getitem__, fields))
