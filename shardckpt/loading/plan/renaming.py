"""rename=: moves parts of a saved tree to where the target has them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from shardckpt.format.trees import ABSENT, branches, is_branch, is_sequence, with_branches
from shardckpt.format.values import Path, Tree
from shardckpt.loading.plan.names import DottedPaths, prefixes_of
from shardckpt.text import dotted

Entries = Callable[[Any, Path], Mapping[Any, Any] | None]  # opens a live branch


class _Moved(NamedTuple):
    name: str  # where it goes, below the branch that it is being put into
    origin: Path
    node: Tree


class Renaming:
    """`pairs` maps dotted paths in the checkpoint to dotted paths in the target. The longest match counts."""

    def __init__(self, pairs: Mapping[str, str]) -> None:
        self.pairs, self._old = pairs, DottedPaths(pairs)
        self.unmatched = dict.fromkeys(pairs)
        self.displaced: list[str] = []  # saved entries whose place a renamed one took
        self.origins: dict[Path, Path] = {}  # where each moved node was

    def to_live(self, name: str) -> str:
        for old in self._old.holding(name):
            return self.pairs[old] + name[len(old) :]
        return name

    def origin(self, path: Path) -> Path:
        """The path in the checkpoint of what the renamed tree has at `path`."""
        for end in range(len(path) if self.origins else -1, -1, -1):
            if path[:end] in self.origins:
                return (*self.origins[path[:end]], *path[end:])
        return path

    def applied(self, tree: Tree, live: Any, entries: Entries) -> Tree:
        """All are taken out before any is put back, so two names can be swapped."""
        moved: list[_Moved] = []
        tree = self._without_moved(tree, (), "", moved) if self.pairs else tree
        return self._with_moved(tree, live, (), moved, entries) if moved else tree

    def _without_moved(self, node: Tree, path: Path, above: str, moved: list[_Moved]) -> Tree:
        """`above` is the node's dotted path. A subtree comes into `moved` before anything from inside it."""
        items = []
        for key, child in branches(node):
            at = (*path, key)
            name = f"{above}.{key}" if path else str(key)
            inner: list[_Moved] = []
            if is_branch(child) and self._old.reach_into(name):
                child = self._without_moved(child, at, name, inner)
            matching = [old for old in self._old.holding(name) if len(old) > len(above)]
            if matching:
                self.unmatched.pop(matching[0], None)
                moved.append(_Moved(self.to_live(name), self.origin(at), child))
            if not matching or is_sequence(node):
                items.append((key, ABSENT if matching else child))
            moved += inner
        return with_branches(node, items)

    def _with_moved(self, node: Tree, live: Any, path: Path, moved: list[_Moved], entries: Entries) -> Tree:
        """The target shows which dots of a name are steps into a branch, and which are part of a module's key."""
        saved, ours = dict(branches(node)), entries(live, path) or {}
        keys = {str(key): key for key in ours}
        below: dict[Any, list[_Moved]] = {}
        pending = moved[::-1]
        while pending:
            name, origin, child = pending.pop()
            step = next((prefix for prefix in prefixes_of(name) if prefix in keys), None)
            if step is not None and step != name:
                below.setdefault(keys[step], []).append(_Moved(name[len(step) + 1 :], origin, child))
            elif step is None and isinstance(child, dict) and path and not name.endswith("_extra_state"):
                # A whole module becomes a part of one.
                pending += (_Moved(f"{name}.{key}", (*origin, key), item) for key, item in reversed(child.items()))
            else:
                key = keys.get(name, name)
                if saved.get(key, ABSENT) is not ABSENT:
                    self.displaced.append(dotted((*path, key)))
                saved[key] = child
                self.origins[(*path, key)] = origin
        for key, inner in below.items():
            saved[key] = self._with_moved(saved.get(key, {}), ours[key], (*path, key), inner, entries)
        return _branch_of(saved, node, live)


def _branch_of(items: dict[Any, Tree], saved: Tree, live: Any) -> Tree:
    """A list where the target has a sequence, and otherwise of the saved branch's type if that has keys."""
    if is_sequence(live):
        last = max(at for at in (0, *items) if type(at) is int)
        return [items.get(at, ABSENT) for at in range(last + 1)]
    has_keys = is_branch(saved) and not is_sequence(saved)
    return with_branches(saved, list(items.items())) if has_keys else items
