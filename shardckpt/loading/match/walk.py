"""Pairs each saved node with the live one at its path."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass
from typing import Any

from shardckpt.format.trees import ABSENT, CONTAINERS, branches, is_branch, is_plain, is_sequence, with_branches
from shardckpt.format.values import SCALARS, Path, Tagged, Tree
from shardckpt.loading.match.reviving import Reviver
from shardckpt.state.values import objects
from shardckpt.state.values.leaves import untag, untagged

Value = Callable[[], Any]  # gives what belongs at a path, once the reads are done
Entries = Mapping[Any, Any]
_PLAIN = frozenset((*SCALARS, type(ABSENT)))
_MANY_ITEMS = 64  # more than any state_dict() of scalars has, which `pairs` has to see


@dataclass(frozen=True)
class Planned:
    """Stands in a saved tree for a value whose reads are planned."""

    value: Value


class Destination:
    """Says where saved values go. This one makes new containers, around tensors that have been read already."""

    def __init__(self, reviver: Reviver) -> None:
        self.reviver = reviver

    def take(self, live: Any, saved: Tree, path: Path) -> Value | None:
        """For a pair that it fills by itself. None leaves it to the walk."""
        return None

    def entries(self, live: Any, path: Path) -> Entries | None:
        return objects.entries_of(live, self.reviver.frameworks)

    def looks_at_scalars(self, path: Path) -> bool:
        """Whether `take` has to see even a plain scalar of this branch."""
        return False

    def takes_all_entries(self, path: Path) -> bool:
        """Whether `pairs` would leave none of the saved entries out."""
        return True

    def pairs(self, live: Any, ours: Entries, theirs: dict[Any, Tree], path: Path) -> dict[Any, Tree]:
        """The saved entries that the branch is to get. ABSENT keeps the live value under that key."""
        return theirs

    def in_object(self) -> "Destination":
        """For the parts of a saved object that is no record."""
        return self

    def check(self, live: Any, saved: Tree, path: Path) -> None:
        """Notes now whatever `finished` will not be able to rebuild."""
        self.reviver.check(saved, live, path)

    def built(self, live: Any, saved: Tree, items: dict[Any, Any], path: Path) -> Any:
        """What belongs in the place of a branch, from its finished entries."""
        return self.finished(live, with_branches(saved, list(items.items())), path)

    def finished(self, live: Any, node: Tree, path: Path) -> Any:
        return self.reviver.typed(untag(node, path), live, path)


def match(live: Any, saved: Tree, path: Path, into: Destination) -> Value:
    """`live` is what is in the place of `saved` now, or ABSENT."""
    if type(saved) is Planned:
        return saved.value
    if (taken := into.take(live, saved, path)) is not None:
        return taken
    return descend(live, saved, path, into)


def descend(live: Any, saved: Tree, path: Path, into: Destination) -> Value:
    """`match`, for a pair that the destination has already been asked about."""
    into.check(live, saved, path)
    if type(saved) is Tagged and is_plain(saved.value) and not is_branch(saved):
        return lambda: into.finished(live, saved, path)
    if _simply_replaces(live, saved) and not into.looks_at_scalars(path) and into.takes_all_entries(path):
        return lambda: into.finished(live, copy(saved), path)
    if is_branch(saved):
        return _branch(live, saved, path, into)
    if type(saved) is Tagged:
        like = into.reviver.parts_of(live) if saved.kind == "object" else ABSENT
        parts = descend(like, saved.value, path, into.in_object())
        return lambda: into.finished(live, Tagged(saved.kind, parts()), path)
    if type(saved) in (set, frozenset):
        return lambda: into.finished(live, untagged(saved, path), path)
    return lambda: saved


def _simply_replaces(live: Any, saved: Tree) -> bool:
    """True of long plain data, such as a replay buffer, where the live side has nothing that would stay."""
    if type(saved) not in CONTAINERS or len(saved) < _MANY_ITEMS or not is_plain(saved):
        return False
    if isinstance(live, dict) and not (isinstance(saved, dict) and live.keys() <= saved.keys()):
        return False
    return type(live) in _PLAIN or is_plain(live)


def _branch(live: Any, saved: Tree, path: Path, into: Destination) -> Value:
    theirs = dict(branches(saved))
    if not is_sequence(saved) and not SCALARS.issuperset(map(type, theirs)):
        theirs = {untagged(key, path): item for key, item in theirs.items()}
    ours = into.entries(live, path) or into.reviver.entries_in_place_of(live, saved)
    if objects.is_named_tuple(live) and is_sequence(saved):
        ours = dict(enumerate(live))
    items = into.pairs(live, ours, theirs, path)
    likes = into.reviver.likes_for_gained(live, items)
    passed_over = () if into.looks_at_scalars(path) else SCALARS
    pending = {}
    for key, item in items.items():
        present = ours.get(key, ABSENT)
        if item is ABSENT:
            pending[key] = _constant(present)
        elif key in likes:
            pending[key] = match(likes[key], item, (*path, key), into.in_object())
        elif type(item) not in passed_over or type(present) not in _PLAIN:
            pending[key] = match(present, item, (*path, key), into)

    def value() -> Any:
        finished = items | {key: each() for key, each in pending.items()}
        return into.built(live, saved, {key: item for key, item in finished.items() if item is not ABSENT}, path)

    return value


def _constant(value: Any) -> Value:
    return lambda: value


def revived(saved: Tree, live: Any, path: Path, reviver: Reviver) -> Any:
    """For a tree whose tensors are real."""
    return match(live, saved, path, Destination(reviver))()
