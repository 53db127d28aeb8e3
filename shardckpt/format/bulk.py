"""Large plain data, such as a replay buffer. Its encoded bytes become a tensor, and so go into the shards."""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple, NoReturn

from shardckpt.format import envelope
from shardckpt.format.trees import branches, is_branch, with_branches
from shardckpt.format.values import PACKED, Path, Tagged, TensorLeaf, Tree, decode, encode

FEATURE = PACKED
FEWEST_BYTES = 256 << 10
_FEWEST_ITEMS = 32
_FEWEST_ENTRIES = 1000  # a smaller dict stays open, so that its entries can be read one by one


class _HoldsATensor(Exception):
    pass


def _refuse_a_tensor(*_: object) -> NoReturn:
    raise _HoldsATensor


def _may_be_bulk(node: Tree) -> bool:
    kind = type(node)
    if kind in (bytes, bytearray, str):
        return len(node) >= FEWEST_BYTES
    if kind in (list, tuple, deque, set, frozenset):
        return len(node) >= _FEWEST_ITEMS
    return isinstance(node, dict) and len(node) >= _FEWEST_ENTRIES


def with_bulk_packed(tree: Tree, hold: Callable[[bytearray, Path], TensorLeaf], fixed: Iterable[Path]) -> Tree:
    """What lies at or below a path in `fixed` stays as it is. So does the way there, and the tree's top."""
    fixed = set(fixed)
    on_the_way = {path[:end] for path in fixed for end in range(len(path))} | {()}
    return _Packer(hold, fixed, on_the_way).visit(tree, ())


class _Packer(NamedTuple):
    """No closure: one that calls itself is a cycle, and would keep the whole state alive after its save."""

    hold: Callable[[bytearray, Path], TensorLeaf]
    fixed: set[Path]
    on_the_way: set[Path]

    def visit(self, node: Tree, path: Path) -> Tree:
        if path in self.fixed or path[-1:] == ("param_groups",):  # which the planning of a save looks into
            return node
        if _may_be_bulk(node) and path not in self.on_the_way:
            with suppress(_HoldsATensor):
                data = envelope.pack(encode(node, _refuse_a_tensor, path, len(path)))
                return Tagged(PACKED, self.hold(bytearray(data), path)) if len(data) >= FEWEST_BYTES else node
        if not is_branch(node):
            return node
        inner = ((key, item) for key, item in branches(node) if not isinstance(item, TensorLeaf))
        changed = {key: new for key, item in inner if (new := self.visit(item, (*path, key))) is not item}
        return with_branches(node, [(key, changed.get(key, item)) for key, item in branches(node)]) if changed else node


def is_packed(node: Tree) -> bool:
    return type(node) is Tagged and node.kind == PACKED


def is_named_in(contents: bytes) -> bool:
    """Whether a manifest's contents may have a packed value."""
    return envelope.pack(PACKED) in contents


def unpacked(data: bytes | bytearray, depth: int) -> Tree:
    return decode(envelope.unpack(data), ().__getitem__, depth)
