"""Walks and edits a checkpoint's tree.

A branch is a container or a record: a saved dataclass, named tuple, namespace or dict subclass. Paths lead through both
alike, so `job.model` names the same subtree whether `job` was a dict or a dataclass.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from itertools import chain
from typing import Any

from shardckpt.format.values import MAPPINGS, SCALARS, Path, Tagged, TensorLeaf, Tree


def children(node: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(node, dict):
        return iter(node.items())
    if isinstance(node, list | tuple | deque):
        return enumerate(node)
    return iter(())


def rebuilt(node: Any, items: list[tuple[Any, Any]]) -> Any:
    """A container like `node` that holds these (key, child) pairs."""
    kind = type(node)
    if kind is defaultdict:
        return defaultdict(node.default_factory, items)
    if isinstance(node, dict):
        return dict(items) if kind is dict else kind(dict(items))
    values = [item for _, item in items]
    return deque(values, node.maxlen) if kind is deque else kind(values)


CONTAINERS = frozenset((*MAPPINGS, defaultdict, list, tuple, deque))
_SCALARS_AND_TUPLES = SCALARS | {tuple}


def is_plain(node: Any) -> bool:
    """Whether it is a container of scalars and of tuples of them. A walk can pass over one at the speed of C."""
    if type(node) not in CONTAINERS:
        return False
    return _are_plain(node.values()) and _are_plain(node) if isinstance(node, dict) else _are_plain(node)


def _are_plain(items: Iterable[Any]) -> bool:
    while not SCALARS.issuperset(map(type, items)):
        if not _SCALARS_AND_TUPLES.issuperset(map(type, items)):
            return False
        items = list(chain.from_iterable([item for item in items if type(item) is tuple]))
    return True


def fields_of(node: Tree) -> dict[Any, Tree] | None:
    """A record's entries by name. None for any other node."""
    if type(node) is not Tagged or not isinstance(node.value, dict):
        return None
    if node.kind == "namespace":
        return node.value
    return _fields_of_object(node.value) if node.kind == "object" else None


def _fields_of_object(described: dict[str, Tree]) -> dict[Any, Tree] | None:
    """A dict subclass has its entries in `items`, a named tuple in `args`, and a dataclass in `state`."""
    args, state, items = described.get("args"), described.get("state"), described.get("items")
    if type(args) is not tuple or type(items) is not list:
        return None
    if state is None:
        return None if args else _by_key(items)
    if type(state) is not dict or items:
        return None
    if state.keys() == {"_fields"}:
        names = state["_fields"]
        if type(names) is not tuple or len(names) != len(args):
            return None
        return _by_key(list(zip(names, args, strict=True)))
    is_enum_member = "_name_" in state
    return None if args or is_enum_member else state


def _by_key(pairs: list[Any]) -> dict[Any, Tree] | None:
    if not all(type(pair) is tuple and len(pair) == 2 and type(pair[0]) in SCALARS for pair in pairs):
        return None
    entries = dict(pairs)
    return entries if len(entries) == len(pairs) else None


def is_branch(node: Tree) -> bool:
    return type(node) in CONTAINERS or fields_of(node) is not None


def is_sequence(node: Any) -> bool:
    """Whether it is a branch whose keys are positions."""
    return type(node) in (list, tuple, deque)


def branches(node: Tree) -> Iterator[tuple[Any, Tree]]:
    """Like `children`, and a record's too."""
    return children(fields_of(node) if type(node) is Tagged else node)


def with_branches(node: Tree, items: list[tuple[Any, Tree]]) -> Tree:
    """Like `rebuilt`, and for a record too."""
    if type(node) is not Tagged:
        return rebuilt(node, items)
    if node.kind == "namespace":
        return Tagged(node.kind, dict(items))
    state = node.value.get("state")
    changed: dict[str, Any] = {"state": dict(items)}
    if state is None:
        changed = {"items": list(items)}
    elif state.keys() == {"_fields"}:
        changed = {"args": tuple(item for _, item in items), "state": {"_fields": tuple(name for name, _ in items)}}
    return Tagged(node.kind, {**node.value, **changed})


def map_leaves(node: Any, change: Callable[[Any, Path], Any], path: Path = (), keys: bool = False) -> Any:
    """A copy of the tree with every leaf but the scalars changed; with `keys`, also keys and members of sets.

    What is inside a Tagged is changed before the Tagged itself.
    """
    kind = type(node)
    if kind in SCALARS or is_plain(node):
        return node if kind in SCALARS else copy(node)
    if kind in CONTAINERS or (keys and kind in (set, frozenset)):
        items = [(key, map_leaves(item, change, (*path, key), keys)) for key, item in _members(node)]
        if keys and isinstance(node, dict):
            items = [
                (key if type(key) in SCALARS else map_leaves(key, change, path, keys), item) for key, item in items
            ]
        return rebuilt(node, items)
    if kind is Tagged:
        node = Tagged(node.kind, map_leaves(node.value, change, path, keys))
    return change(node, path)


def _members(node: Any) -> Iterator[tuple[Any, Any]]:
    return enumerate(node) if isinstance(node, set | frozenset) else children(node)


def leaves(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every leaf with its path. A Tagged is one leaf."""
    if type(node) in CONTAINERS:
        for key, item in children(node):
            yield from leaves(item, (*path, key))
    else:
        yield path, node


def leaves_through_records(node: Tree, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every leaf but the scalars, with its path. A record is no leaf, and any other Tagged is one."""
    if (fields := fields_of(node)) is None and type(node) not in CONTAINERS:
        if type(node) not in SCALARS:
            yield path, node
    elif not is_plain(node):
        for key, item in children(node if fields is None else fields):
            if isinstance(item, TensorLeaf):
                yield (*path, key), item
            elif type(item) not in SCALARS:
                yield from leaves_through_records(item, (*path, key))


def tensors_in(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    for at, leaf in leaves_through_records(node, path):
        if isinstance(leaf, TensorLeaf):
            yield at, leaf
        elif type(leaf) is Tagged and not is_plain(leaf.value):
            yield from tensors_in(leaf.value, at)


def distinct_tensors(tree: Any) -> list[TensorLeaf]:
    """Tied ones count once."""
    return list({id(tensor): tensor for _, tensor in tensors_in(tree)}.values())


class _Absent:
    def __repr__(self) -> str:
        return "ABSENT"


ABSENT: Any = _Absent()


def lookup(node: Any, path: Path) -> Any:
    """The node at `path`, or ABSENT."""
    for key in path:
        if type(node) is Tagged:
            node = fields_of(node)
        if isinstance(node, dict):
            node = node.get(key, ABSENT)
        elif isinstance(node, list | tuple | deque) and type(key) is int and 0 <= key < len(node):
            node = node[key]
        else:
            return ABSENT
    return node


def replaced(node: Any, changes: dict[Path, Any]) -> Any:
    """The tree with other nodes at these paths; ABSENT drops a mapping's entry. Untouched subtrees are shared."""
    if () in changes:
        return changes[()]
    below: dict[Any, dict[Path, Any]] = {}
    for path, value in changes.items():
        below.setdefault(path[0], {})[path[1:]] = value
    if not below or not is_branch(node):
        return node
    items = [(key, replaced(item, below[key]) if key in below else item) for key, item in branches(node)]
    if is_sequence(node):
        return rebuilt(node, [(key, None if item is ABSENT else item) for key, item in items])
    return with_branches(node, [(key, item) for key, item in items if item is not ABSENT])


def with_records_opened(tree: Tree, paths: Iterable[Path]) -> Tree:
    """The tree with a dict in the place of each record on the way to one of these paths."""
    for above in sorted({path[:end] for path in paths for end in range(len(path))}, key=len):
        if (fields := fields_of(lookup(tree, above))) is not None:
            tree = replaced(tree, {above: fields})
    return tree


def without(tree: Any, paths: list[Path]) -> Any:
    """A path may lead into a Tagged leaf, which then goes as a whole."""
    gone = {}
    for path in paths:
        while lookup(tree, path) is ABSENT:
            path = path[:-1]
        gone[path] = ABSENT
    return None if () in gone else replaced(tree, gone)
