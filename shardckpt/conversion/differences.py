"""Finds the tensors and values that differ between two saved trees."""

from dataclasses import dataclass
from typing import Any

from shardckpt.conversion.gaps import Gap, Pair, gaps_of
from shardckpt.format.boxes import whole
from shardckpt.format.trees import ABSENT, leaves
from shardckpt.format.values import Path, Tagged, TensorLeaf
from shardckpt.host.buffers import SlotPool
from shardckpt.host.workers import ProgressCallback
from shardckpt.text import dotted


@dataclass(frozen=True)
class Difference:
    """For two tensors of one shape, `changed` counts the elements that differ, and `max_abs` is the largest gap."""

    key: str
    description: str
    changed: int | None = None
    max_abs: float | None = None


def differences(a: Any, b: Any, slots: SlotPool, threads: int, progress: ProgressCallback | None) -> list[Difference]:
    first, second = _flat(a), _flat(b)
    found: dict[Path, Difference | None] = {}
    pairs: dict[Path, Pair] = {}
    for path in {**first, **second}:
        x, y = first.get(path, ABSENT), second.get(path, ABSENT)
        found[path] = None
        if x is ABSENT or y is ABSENT:
            found[path] = Difference(dotted(path), f"only in the {'second' if x is ABSENT else 'first'}")
        elif isinstance(x, TensorLeaf) and isinstance(y, TensorLeaf) and x.shape == y.shape:
            pairs[path] = (x, y)
        elif _text(x) != _text(y):
            found[path] = Difference(dotted(path), f"{_text(x):.60} -> {_text(y):.60}")
    for (path, pair), gap in zip(pairs.items(), gaps_of([*pairs.values()], slots, threads, progress), strict=True):
        found[path] = _described(path, *pair, gap)
    return [difference for difference in found.values() if difference]


def _flat(tree: Any, path: Path = ()) -> dict[Path, Any]:
    flat = {}
    for at, leaf in leaves(tree, path):
        flat.update(_flat(leaf.value, at) if type(leaf) is Tagged else {at: leaf})
    return flat


def _text(leaf: Any) -> str:
    if isinstance(leaf, set | frozenset):
        return "{" + ", ".join(sorted(map(repr, leaf))) + "}"
    if isinstance(leaf, TensorLeaf):
        return f"{leaf.dtype} {leaf.shape}"
    return hex(leaf) if type(leaf) is int and leaf.bit_length() > 256 else repr(leaf)


def _described(path: Path, x: TensorLeaf, y: TensorLeaf, gap: Gap) -> Difference | None:
    if not gap.changed and x.dtype == y.dtype:
        return None
    cast = f"{x.dtype} -> {y.dtype}; " if x.dtype != y.dtype else ""
    description = f"{cast}{gap.changed:,} of {whole(x.shape).volume:,} elements differ, by up to {gap.largest:.3g}"
    return Difference(dotted(path), description, *gap)
