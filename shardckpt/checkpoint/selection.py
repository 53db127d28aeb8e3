"""Picks parts of a saved tree."""

import re
from bisect import bisect_left
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import Any

from shardckpt.checkpoint.view import View
from shardckpt.errors import NotFoundError
from shardckpt.format.copies import MARKED, VALUES
from shardckpt.format.trees import (
    ABSENT,
    branches,
    children,
    is_branch,
    is_sequence,
    leaves_through_records,
    lookup,
    map_leaves,
    replaced,
    with_branches,
)
from shardckpt.format.values import OMITTED, Path, Tagged, Tree
from shardckpt.shards.reading.stored import StoredTensor, local_part
from shardckpt.text import dotted, some_of

_WILDCARD = re.compile(r"[*?[]")
Key = str | int | tuple[Any, ...]


class Keys:
    """A key is a dotted path, which may have wildcards, or a tuple of keys. Only wildcards are tried one by one."""

    def __init__(self, keys: Iterable[Key]) -> None:
        self.all = list(keys)
        self._names = {key for key in self.all if isinstance(key, str)}
        self._patterns = [name for name in self._names if _WILDCARD.search(name)]
        self._paths: dict[Path, list[Key]] = {}
        for key in self.all:
            if not isinstance(key, str):
                self._paths.setdefault(key if isinstance(key, tuple) else (key,), []).append(key)
        self._texts = sorted(dotted(key) if isinstance(key, tuple) else str(key) for key in self.all)

    def matching(self, path: Path) -> list[Key]:
        found = list(self._paths.get(path, ()))
        if path and self._names:
            name = dotted(path)
            found += self._names.intersection(accumulate(name.split("."), "{}.{}".format))
            found += (pattern for pattern in self._patterns if fnmatchcase(name, pattern))
        return found

    def may_pick_below(self, path: Path) -> bool:
        name = dotted(path)
        at = bisect_left(self._texts, name)
        if at < len(self._texts) and self._texts[at].startswith(name):
            return True
        return any(name.startswith(_WILDCARD.split(pattern)[0]) for pattern in self._patterns)


def keys_from(given: Iterable[Key] | None) -> Keys | None:
    """A caller may give one dotted path in the place of a list."""
    return None if given is None else Keys([given] if isinstance(given, str) else given)


def whole_tree(view: View, side_by_side: Collection[str], keys: Keys | None = None, keep_parts: bool = False) -> Tree:
    """For a reader without a target. Unequal copies of the kinds `side_by_side` come as {rank: value}.

    It leaves out the tensors that trainable_only left out, and data that only other ranks than the chosen one had.
    Where a rank's own value has only its part of a split tensor, that comes as a tensor by itself, unless `keep_parts`.
    """
    changes: dict[Path, Tree] = {}
    for path in unresolved(view, side_by_side):
        if is_wanted(keys, path):
            changes[path] = dict(view.all_values(path))
    changes |= {each.path: ABSENT for each in view.withheld if each.is_missing}
    for path, kinds in view.keys_of_others.items():
        changes |= {(*path, key): ABSENT for key, kind in kinds.items() if path and kind == VALUES}
    tree = replaced(view.tree, changes)
    if view.checkpoint.copies and not keep_parts:
        tree = map_leaves(tree, lambda leaf, _: local_part(leaf) if isinstance(leaf, StoredTensor) else leaf)
    return replaced(tree, dict.fromkeys(omitted_in(tree), ABSENT))


def unresolved(view: View, kinds: Collection[str]) -> list[Path]:
    """The paths with copies of these kinds, among which no rank has been chosen."""
    copies = view.checkpoint.copies.items() if view.rank is None else ()
    return [path for path, each in copies if each.kind in kinds and (each.differ or each.kind == MARKED)]


def omitted_in(tree: Tree) -> dict[Path, Any]:
    """What trainable_only recorded of each tensor that it left out."""
    found = leaves_through_records(tree)
    return {path: leaf.value for path, leaf in found if type(leaf) is Tagged and leaf.kind == OMITTED}


def refuse_withheld(view: View, tree: Tree, keys: Keys | None = None) -> None:
    for each in view.withheld:
        if lookup(tree, each.path) is each and is_wanted(keys, each.path):
            raise each.refusal()


def is_wanted(keys: Keys | None, path: Path) -> bool:
    """Whether the keys may pick what is at this path, or a part of it."""
    return keys is None or keys.may_pick_below(path) or any(keys.matching(path[:end]) for end in range(len(path) + 1))


def select(tree: Any, keys: Keys | None, source: object) -> Any:
    """The tree with only these subtrees."""
    if keys is None:
        return tree
    picked, unused = pick(tree, keys)
    if unused:
        raise no_such_keys(unused, tree, source)
    return picked


def no_such_keys(unused: Iterable[Key], tree: Any, source: object) -> NotFoundError:
    missing, present = some_of(sorted(map(str, unused))), some_of(dict(children(tree)))
    return NotFoundError(f"{source} has no key {missing}. It has {present}.")


def pick(tree: Any, keys: Keys) -> tuple[Any, set[Key]]:
    """The subtrees that are there, and the keys that match none."""
    unused = set(keys.all)

    def visit(node: Any, path: Path, is_taken: bool) -> Any:
        matching = keys.matching(path)
        unused.difference_update(matching)
        is_taken = is_taken or bool(matching)
        if not is_branch(node) or (is_taken and not unused):
            return node if is_taken else ABSENT
        items = [(key, visit(child, (*path, key), is_taken)) for key, child in branches(node)]
        if is_taken:
            return node
        if all(item is ABSENT for _, item in items):
            return ABSENT
        if is_sequence(node):
            return with_branches(node, [(key, None if item is ABSENT else item) for key, item in items])
        return with_branches(node, [(key, item) for key, item in items if item is not ABSENT])

    picked = visit(tree, (), False)
    return {} if picked is ABSENT else picked, unused
