"""Puts DCP's flat entries back into the tree that they came from."""

from typing import Any

from shardckpt.errors import UsageError
from shardckpt.format.manifest import Role
from shardckpt.format.values import Path, Tree
from shardckpt.frameworks.dcp.entries import WHOLE_VALUE, is_taken_apart
from shardckpt.saving.rank_state import RankState
from shardckpt.text import shown


class _Branch(dict[Any, Any]):
    """A container that DCP took apart, unlike a dict that is one entry's value."""


def nested(entries: dict[Path, Tree]) -> RankState:
    """As in DCP, each entry is compared with the other ranks' by itself, and as a whole."""
    root = _Branch()
    for path, value in entries.items():
        _insert(root, path, value)
    roles = {path: Role(WHOLE_VALUE, {}) for path, value in entries.items() if is_taken_apart(value)}
    above = {path[:end] for path in entries for end in range(len(path))}
    return RankState(_finished(root), roles, objects=entries.keys(), open_branches=above)


def _insert(node: Any, path: Path, value: Tree) -> None:
    for depth, key in enumerate(path, 1):
        is_last = depth == len(path)
        if key in node and (is_last or type(node[key]) is not _Branch):
            raise UsageError(f"The planner gave {shown(path[:depth])} both as an entry and as a container.")
        node = node.setdefault(key, value if is_last else _Branch())


def _finished(node: Any) -> Tree:
    if type(node) is not _Branch:
        return node
    items = {key: _finished(child) for key, child in node.items()}
    # DCP turns a mapping's keys into text, so these were a list. It drops empty dicts, which can leave no list to make.
    as_list = [items[at] for at in range(len(items))] if items.keys() == set(range(len(items))) else None
    return as_list if is_taken_apart(as_list) else items
