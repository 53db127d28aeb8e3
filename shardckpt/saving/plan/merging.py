"""Merges the ranks' structures into the one tree of the manifest. Pipeline stages each have a part of it.

Ranks with the same structure are one variant. Each tensor and plain value of the merged tree has a row.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import zstandard

from shardckpt.format.envelope import unpack
from shardckpt.format.trees import is_sequence, with_branches
from shardckpt.format.values import PER_RANK, Path, Tagged, TensorLeaf, Tree, decode
from shardckpt.saving.plan.outline import SHELLS, TENSOR, Holdings, Kind, Style
from shardckpt.state.optimizers.kinds import POOLED
from shardckpt.state.optimizers.places import PLACES
from shardckpt.state.optimizers.usual import UNNAMED
from shardckpt.state.tensors.axis_orders import AXIS_ORDERS

_USUAL_SHELLS = {shell: kind for kind, shell in SHELLS.items()}


class Node(NamedTuple):
    """A node of one variant's skeleton, with the positions of the tensors and values below it."""

    tensors: range
    values: range
    shell: bytes | None = None  # None for a leaf
    style: int = Style.OPEN
    children: dict[Any, "Node"] = {}


class Variant:
    def __init__(self, structure: bytes) -> None:
        skeleton, roles, kinds, kind_of, ties = unpack(zstandard.decompress(structure))
        self.ranks: list[int] = []
        self.roles = _decoded(unpack(roles))
        distinct = [Kind(*kind) for kind in kinds]
        self.kinds = list(map(distinct.__getitem__, np.frombuffer(kind_of, np.uint32).tolist()))
        self.ties: Sequence[int] = ties or range(len(self.kinds))
        self.root = _parsed(skeleton, 0, 0)
        self.tensor_rows = [0] * len(self.root.tensors)
        self.value_rows = [0] * len(self.root.values)

    def rows_of(self, node: Node) -> list[int]:
        return (
            self.tensor_rows[node.tensors.start : node.tensors.stop]
            + self.value_rows[node.values.start : node.values.stop]
        )


def _decoded(data: Any) -> Any:
    return decode(data, ().__getitem__)


def _parsed(skeleton: Any, tensor: int, value: int) -> Node:
    if type(skeleton) is int:
        is_tensor = skeleton == TENSOR
        return Node(range(tensor, tensor + is_tensor), range(value, value + (not is_tensor)))
    shell, style, keys, nodes = skeleton
    children, next_tensor, next_value = {}, tensor, value
    for key, each in zip(_decoded(keys), nodes, strict=True):
        children[key] = child = _parsed(each, next_tensor, next_value)
        next_tensor, next_value = child.tensors.stop, child.values.stop
    return Node(range(tensor, next_tensor), range(value, next_value), shell, style, children)


Nodes = dict[Variant, Node]  # what each variant that has a path has there


class Unit(NamedTuple):
    """A subtree that each rank shares, or stores for itself, as a whole."""

    path: Path
    nodes: Nodes
    own_paths: dict[Variant, Path]  # of the variants in whose own tree it has another path
    is_clash: bool = False  # the ranks have unlike things there

    @property
    def is_leaf(self) -> bool:
        return not self.is_clash and next(iter(self.nodes.values())).shell is None


class Row(TensorLeaf):
    """Stands in the merged tree for a tensor or a plain value."""

    __slots__ = ("number", "kind", "positions", "unit")

    def __init__(self, number: int, kind: Kind | None, positions: dict[Variant, int], unit: int) -> None:
        self.number, self.kind, self.positions, self.unit = number, kind, positions, unit


class Merged:
    def __init__(self, reports: Sequence[Holdings]) -> None:
        by_structure = {structure: Variant(structure) for structure in dict.fromkeys(r.structure for r in reports)}
        self.variants = list(by_structure.values())
        self.variant_of = [by_structure[report.structure] for report in reports]
        for rank, variant in enumerate(self.variant_of):
            variant.ranks.append(rank)
        self.roles = _merged_roles(self.variants)
        self.rows: list[Row] = []
        self.units: list[Unit] = []
        self.of_some: dict[Path, Nodes] = {}  # the keys that only some of the ranks with their parent have
        self._pooled = {path for path, (_, details) in self.roles.items() if details.get(POOLED)}
        self.tree = self._merge({variant: variant.root for variant in self.variants}, (), {}, is_pooled=False)

    def _merge(self, nodes: Nodes, path: Path, own_paths: dict[Variant, Path], is_pooled: bool) -> Tree:
        first = next(iter(nodes.values()))
        if first.shell is not None and _can_be_united(nodes):
            return self._united(nodes, path, own_paths, is_pooled or path in self._pooled)
        is_clash = len(nodes) > 1 and len({_label(variant, node) for variant, node in nodes.items()}) > 1
        self.units.append(Unit(path, nodes, own_paths, is_clash))
        if not is_clash:
            return self._alike(nodes)
        for variant, node in nodes.items():
            self._alike({variant: node})
        return PER_RANK

    def _united(self, nodes: Nodes, path: Path, own_paths: dict[Variant, Path], is_pooled: bool) -> Tree:
        first = next(iter(nodes.values()))
        by_key: dict[Any, Nodes] = {}
        for variant, node in nodes.items():
            for key, child in node.children.items():
                by_key.setdefault(key, {})[variant] = child
        items = []
        for position, (key, children) in enumerate(by_key.items()):
            below = own_paths and {variant: (*own, key) for variant, own in own_paths.items()}
            if first.style == Style.GROUPS:
                below = {variant: (*path, list(nodes[variant].children).index(key)) for variant in children}
                key = position
            if len(children) < len(nodes) and not is_pooled:
                self.of_some[(*path, key)] = children
            items.append((key, self._merge(children, (*path, key), below, is_pooled)))
        return with_branches(_shell_of(first), items)

    def _alike(self, nodes: Nodes) -> Tree:
        """For nodes with one label, inside the last unit."""
        variant, first = next(iter(nodes.items()))
        if first.shell is None:
            kind = variant.kinds[first.tensors.start] if first.tensors else None
            row = Row(len(self.rows), kind, {}, len(self.units) - 1)
            for each, node in nodes.items():
                position = row.positions[each] = (node.tensors or node.values).start
                (each.tensor_rows if kind else each.value_rows)[position] = row.number
            self.rows.append(row)
            return row
        items = [
            (key, self._alike({each: node.children[key] for each, node in nodes.items()})) for key in first.children
        ]
        shell = _shell_of(first)
        return Tagged(shell.kind, items[0][1]) if first.style == Style.TAGGED else with_branches(shell, items)


def _shell_of(node: Node) -> Tree:
    assert node.shell
    return _USUAL_SHELLS[node.shell]() if node.shell in _USUAL_SHELLS else _decoded(unpack(node.shell))


def _can_be_united(nodes: Nodes) -> bool:
    """Whether they are branches whose entries can be merged key by key."""
    styles = {node.style for node in nodes.values()}
    if styles == {Style.OBJECT} or Style.TAGGED in styles or any(node.shell is None for node in nodes.values()):
        return False
    if len(nodes) == 1 or styles == {Style.GROUPS}:
        return True
    distinct = {node.shell: node for node in nodes.values()}
    shells = list(map(_shell_of, distinct.values()))
    if all(isinstance(shell, dict) for shell in shells):
        return True
    if len(shells) > 1 or Style.GROUPS in styles:
        return False
    return not is_sequence(shells[0]) or len({len(node.children) for node in nodes.values()}) == 1


def _label(variant: Variant, node: Node) -> Any:
    """Equal for subtrees that can differ only in their values."""
    if node.shell is None:
        return variant.kinds[node.tensors.start][:2] if node.tensors else None
    return node.shell, tuple((key, _label(variant, child)) for key, child in node.children.items())


def _merged_roles(variants: list[Variant]) -> dict[Path, tuple[str, dict[str, Any]]]:
    """Each rank knows some details only of its own submodules and optimizer state."""
    roles: dict[Path, tuple[str, dict[str, Any]]] = {}
    for variant in variants:
        for path, (kind, theirs) in variant.roles.items():
            details = roles.setdefault(path, (kind, dict(theirs)))[1]
            for name in sorted(theirs.keys() & {"versions", AXIS_ORDERS, PLACES}):
                details[name] = {**details.get(name, {}), **theirs[name]}
            if details.get(UNNAMED) != theirs.get(UNNAMED):  # a position is then another parameter on each stage
                details.pop(UNNAMED, None)
    return roles
