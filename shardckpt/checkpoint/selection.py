"""Picks parts of a saved tree."""

import re
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from shardckpt.checkpoint.view import View
from shardckpt.errors import NotFoundError
from shardckpt.format.copies import MARKED, VALUES
from shardckpt.format.trees import (
    ABSENT,
    branches,
    children,
    is_branch,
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


def keys_from(given: Iterable[Key] | None) -> list[Key] | None:
    """A caller may give one dotted path in the place of a list."""
    if isinstance(given, str):
        return [given]
    return None if given is None else list(given)


def whole_tree(
    view: View, side_by_side: Collection[str], keys: Sequence[Key] | None = None, keep_parts: bool = False
) -> Tree:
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


def refuse_withheld(view: View, tree: Tree, keys: Sequence[Key] | None = None) -> None:
    for each in view.withheld:
        if lookup(tree, each.path) is each and is_wanted(keys, each.path):
            raise each.refusal()


def is_wanted(keys: Sequence[Key] | None, path: Path) -> bool:
    """Whether the keys may pick what is at this path, or a part of it."""
    return keys is None or any(_may_touch(key, path) for key in keys)


def _may_touch(key: Key, path: Path) -> bool:
    text, name = dotted(key) if isinstance(key, tuple) else str(key), dotted(path)
    if isinstance(key, str) and name.startswith(literal := _WILDCARD.split(key)[0]) and literal != key:
        return True
    return text.startswith(name) or _matches(key, path) or any(_matches(key, path[:end]) for end in range(len(path)))


def _matches(key: Key, path: Path) -> bool:
    if isinstance(key, str):
        name = dotted(path)
        return bool(path) and (name == key or name.startswith(key + ".") or fnmatchcase(name, key))
    return path == (key if isinstance(key, tuple) else (key,))


def select(tree: Any, keys: Sequence[Key] | None, source: object) -> Any:
    """The tree with only these subtrees. A key is a dotted path, which may have wildcards, or a tuple of keys."""
    if keys is None:
        return tree
    unused = set(keys)

    def pick(node: Any, path: Path, taken: bool) -> Any:
        matching = [key for key in keys if _matches(key, path)]
        unused.difference_update(matching)
        if not is_branch(node) or ((taken or matching) and not unused):
            return node if taken or matching else ABSENT
        items = [(key, pick(child, (*path, key), taken or bool(matching))) for key, child in branches(node)]
        if taken or matching:
            return node
        if all(item is ABSENT for _, item in items):
            return ABSENT
        return replaced(with_branches(node, items), {(key,): ABSENT for key, item in items if item is ABSENT})

    picked = pick(tree, (), False)
    if unused:
        raise NotFoundError(
            f"{source} has no key {some_of(sorted(map(str, unused)))}. It has {some_of(dict(children(tree)))}."
        )
    return {} if picked is ABSENT else picked
