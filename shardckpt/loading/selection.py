"""Picks parts of a saved tree."""

from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

from shardckpt.checkpoint.opened import OpenCheckpoint
from shardckpt.errors import DamagedError, NotFoundError
from shardckpt.format.manifest import REPLICA
from shardckpt.format.values import (
    ABSENT,
    CONTAINERS,
    OMITTED,
    PER_RANK,
    Path,
    Tagged,
    children,
    leaves,
    rebuilt,
    replaced,
)
from shardckpt.text import dotted, log, shown, some_of

Key = str | int | tuple[Any, ...]


def keys_from(given: Iterable[Key] | None) -> list[Key] | None:
    """A caller may give one dotted path in the place of a list."""
    if isinstance(given, str):
        return [given]
    return None if given is None else list(given)


def whole_tree(
    checkpoint: OpenCheckpoint, rank: int | None = None, keys: Sequence[Key] | None = None, skip_damaged: bool = False
) -> Any:
    """With the ranks' own values in place, and without the tensors that trainable_only left out."""
    if rank is not None and rank not in range(checkpoint.ranks):
        raise NotFoundError(f"{checkpoint.folder} was saved by {checkpoint.ranks} ranks, so it has no rank {rank}.")
    tree, changes = checkpoint.tree, {}
    if rank is None:
        tree, remarks = with_one_replica(checkpoint, None, skip_damaged)
        for remark in remarks:
            log.warning("%s", remark)
    for path, leaf in leaves(tree):
        if type(leaf) is Tagged and leaf.kind == OMITTED:
            changes[path] = ABSENT
        elif type(leaf) is Tagged and leaf == PER_RANK and (keys is None or any(_may_touch(key, path) for key in keys)):
            values = dict(
                _own_values(checkpoint, path, range(checkpoint.ranks) if rank is None else [rank], skip_damaged)
            )
            changes[path] = values if rank is None else values.get(rank, ABSENT)
    return replaced(tree, changes)


def with_one_replica(checkpoint: OpenCheckpoint, rank: int | None, skip_damaged: bool = False) -> tuple[Any, list[str]]:
    """The tree with one copy of each replica that had drifted apart, and what to warn of.

    That is the copy of `rank`, or else of the first rank that has one.
    """
    paths = [path for path, role in checkpoint.roles.items() if role.kind == REPLICA]
    if not paths:
        return checkpoint.tree, []
    copies = dict.fromkeys(paths, ABSENT)
    holders = range(checkpoint.ranks) if rank is None else [rank]
    for holder in holders:
        try:
            values = checkpoint.own_values(holder)
        except DamagedError:
            if skip_damaged:
                continue
            raise
        copies.update((path, values[path]) for path in paths if copies[path] is ABSENT and path in values)
        if ABSENT not in copies.values():
            break
    remark = (
        f"{some_of(map(shown, paths), 3)} had drifted apart between the ranks that saved {checkpoint.folder}. "
        "The first rank's copy is taken."
    )
    return replaced(checkpoint.tree, copies), [remark] if rank is None else []


def _own_values(checkpoint: OpenCheckpoint, path: Path, ranks: Any, skip_damaged: bool) -> Iterator[tuple[int, Any]]:
    for rank in ranks:
        try:
            values = checkpoint.own_values(rank)
        except DamagedError as error:
            if not skip_damaged:
                raise
            log.warning("Left out %s of rank %d: %s", shown(path), rank, error)
        else:
            if path in values:
                yield rank, values[path]


def _may_touch(key: Key, path: Path) -> bool:
    text, name = dotted(key) if isinstance(key, tuple) else str(key), dotted(path)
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
        if type(node) not in CONTAINERS or ((taken or matching) and not unused):
            return node if taken or matching else ABSENT
        items = [(key, pick(child, (*path, key), taken or bool(matching))) for key, child in children(node)]
        if taken or matching:
            return node
        if all(item is ABSENT for _, item in items):
            return ABSENT
        return replaced(rebuilt(node, items), {(key,): ABSENT for key, item in items if item is ABSENT})

    picked = pick(tree, (), False)
    if unused:
        raise NotFoundError(
            f"{source} has no key {some_of(sorted(map(str, unused)))}. It has {some_of(dict(children(tree)))}."
        )
    return {} if picked is ABSENT else picked
