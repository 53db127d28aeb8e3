"""rename=: moves parts of a saved tree to where the target has them."""

from collections.abc import Mapping
from typing import Any

from shardckpt.format.values import ABSENT, Path, Tree, children, lookup
from shardckpt.text import dotted


def is_within(name: str, prefix: str) -> bool:
    return name == prefix or name.startswith(f"{prefix}.")


class Renaming:
    """`pairs` maps dotted paths in the checkpoint to dotted paths in the target. The longest match counts."""

    def __init__(self, pairs: Mapping[str, str]) -> None:
        self.pairs = dict(sorted(pairs.items(), key=lambda pair: -len(pair[0])))
        self.unmatched: list[str] = []
        self.displaced: list[str] = []  # saved entries whose place a renamed one took
        self.origins: dict[Path, Path] = {}  # where each moved node was

    def to_live(self, name: str) -> str:
        for old, new in self.pairs.items():
            if is_within(name, old):
                return new + name[len(old) :]
        return name

    def origin(self, path: Path) -> Path:
        """The path in the checkpoint of what the renamed tree has at `path`."""
        for end in range(len(path) if self.origins else -1, -1, -1):
            if path[:end] in self.origins:
                return (*self.origins[path[:end]], *path[end:])
        return path

    def applied(self, tree: Tree, live: Any) -> Tree:
        """All are taken out before any is put back, so two names can be swapped."""
        taken: list[tuple[str, Path, Tree]] = []
        for old, new in self.pairs.items():
            found: list[tuple[str, Path, Tree]] = []
            tree = _take(tree, (), old, found)
            taken += [(new + rest, self.origin(path), node) for rest, path, node in found]
            if not found:
                self.unmatched.append(old)
        for name, origin, node in reversed(taken):  # a subtree before anything that goes inside it
            tree = self._put(tree, live, (), name, origin, node)
        return tree

    def _put(self, tree: Tree, live: Any, path: Path, name: str, origin: Path, node: Tree) -> Tree:
        """The target shows which dots of `name` are steps into a container, and which are part of a module's key."""
        entries = dict(children(tree))
        key = next((key for key, _ in children(live) if is_within(name, str(key))), ABSENT)
        if key is not ABSENT and name != str(key):
            rest = name[len(str(key)) + 1 :]
            entries[key] = self._put(entries.get(key, {}), lookup(live, (key,)), (*path, key), rest, origin, node)
        elif key is ABSENT and isinstance(node, dict) and not name.endswith("_extra_state") and path:
            for inner, child in node.items():  # a whole module becomes a part of one
                entries = self._put(entries, None, path, f"{name}.{inner}", (*origin, inner), child)
        else:
            key = name if key is ABSENT else key
            if key in entries and entries[key] is not ABSENT:
                self.displaced.append(dotted((*path, key)))
            entries[key], self.origins[(*path, key)] = node, origin
        if isinstance(live, list | tuple):
            return [entries.get(at, ABSENT) for at in range(max(entries) + 1)]
        return entries


def _take(node: Tree, path: Path, name: str, found: list[tuple[str, Path, Tree]]) -> Tree:
    """The node without what lies at the dotted `name`. Each such part goes to `found`, with the rest of its name."""
    entries = {}
    for key, child in children(node):
        if is_within(str(key), name):
            found.append((str(key)[len(name) :], (*path, key), child))
        elif is_within(name, str(key)):
            entries[key] = _take(child, (*path, key), name[len(str(key)) + 1 :], found)
        else:
            entries[key] = child
    if not found:
        return node
    return entries if isinstance(node, dict) else [entries.get(at, ABSENT) for at in range(len(node))]
