"""The first rank's part of a save: puts DCP's flat entries back into the tree that they came from."""

from collections.abc import Iterable
from typing import Any

from shardckpt.errors import RankError
from shardckpt.format.envelope import pack, unpack
from shardckpt.format.values import Path, TensorLeaf, Tree, decode, encode
from shardckpt.saving.merging import Merged
from shardckpt.state.dcp_entries import WHOLE_VALUE, is_taken_apart
from shardckpt.text import shown

PATHS = 0  # the key of a flat tree under which its entries' packed paths are; every other key is text


class _Numbered(TensorLeaf):
    def __init__(self, number: int) -> None:
        self.number = number


class _Branch(dict[Any, Any]):
    """A container that DCP took apart, unlike a dict that is one entry's value."""


def nested(order: Iterable[str], merged: Merged) -> Merged:
    """`order` has the first rank's names. DCP deals the entries out among the ranks, which loses their order."""
    flat = decode(unpack(merged.tree), _Numbered)
    paths, root = flat.pop(PATHS), _Branch()
    roles: dict[Path, Any] = {}
    for name in dict.fromkeys((*filter(flat.__contains__, order), *flat)):
        path = unpack(paths[name]) if name in paths else (name,)
        _insert(root, path, flat[name])
        if is_taken_apart(flat[name]):
            roles[path] = (WHOLE_VALUE, {})
    tree, described = (pack(encode(each, lambda tensor, _: tensor.number)) for each in (_finished(root), roles))
    return merged._replace(tree=tree, roles=described)


def _insert(node: Any, path: Path, value: Tree) -> None:
    for depth, key in enumerate(path, 1):
        is_last = depth == len(path)
        if key in node and (is_last or type(node[key]) is not _Branch):
            raise RankError(f"{shown(path[:depth])} is a container on one rank, and something else on another.")
        node = node.setdefault(key, value if is_last else _Branch())


def _finished(node: Any) -> Tree:
    if type(node) is not _Branch:
        return node
    items = {key: _finished(child) for key, child in node.items()}
    # DCP turns a mapping's keys into text, so these were a list. It drops empty dicts, which can leave no list to make.
    as_list = [items[at] for at in range(len(items))] if items.keys() == set(range(len(items))) else None
    return as_list if is_taken_apart(as_list) else items
