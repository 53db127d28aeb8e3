"""Finds the tensors and values that differ between two saved trees, a slab at a time."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch

from shardckpt.format.boxes import whole
from shardckpt.format.trees import ABSENT, leaves
from shardckpt.format.values import Path, Tagged, TensorLeaf
from shardckpt.host.buffers import SlotPool
from shardckpt.host.tensors import Request
from shardckpt.host.workers import Progress, ProgressCallback
from shardckpt.shards.lazy import in_slabs
from shardckpt.text import dotted


@dataclass(frozen=True)
class Difference:
    """For two tensors of one shape, `changed` counts the elements that differ, and `max_abs` is the largest gap."""

    key: str
    description: str
    changed: int | None = None
    max_abs: float | None = None


def differences(a: Any, b: Any, slots: SlotPool, progress: ProgressCallback | None) -> list[Difference]:
    first, second = _flat(a), _flat(b)
    found: dict[Path, Difference | None] = {}
    pairs: dict[Path, tuple[Any, Any]] = {}
    for path in {**first, **second}:
        x, y = first.get(path, ABSENT), second.get(path, ABSENT)
        found[path] = None
        if x is ABSENT or y is ABSENT:
            found[path] = Difference(dotted(path), f"only in the {'second' if x is ABSENT else 'first'}")
        elif isinstance(x, TensorLeaf) and isinstance(y, TensorLeaf) and x.shape == y.shape:
            pairs[path] = (x, y)
        elif _text(x) != _text(y):
            found[path] = Difference(dotted(path), f"{_text(x):.60} -> {_text(y):.60}")
    found.update(_compare(pairs, slots, progress))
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


def _compare(
    pairs: dict[Path, tuple[Any, Any]], slots: SlotPool, progress: ProgressCallback | None
) -> dict[Path, Difference]:
    tracker = Progress(progress, sum(x.nbytes for x, _ in pairs.values()))
    left, right = (in_slabs([pair[side] for pair in pairs.values()], slots) for side in (0, 1))
    with closing(left), closing(right):
        return _differences_in(pairs, zip(left, right, strict=True), tracker)


def _differences_in(
    pairs: dict[Path, tuple[Any, Any]], streams: Iterator[tuple[Request, Request]], tracker: Progress
) -> dict[Path, Difference]:
    found = {}
    for path, (x, y) in pairs.items():
        changed, largest = 0, torch.zeros((), dtype=torch.float64)
        remaining = volume = whole(x.shape).volume
        while remaining:
            u, v = (request.out.view(-1) for request in next(streams))
            remaining -= len(u)
            tracker.advance(u.nbytes)
            if u.dtype != v.dtype or not torch.equal(u.view(torch.uint8), v.view(torch.uint8)):
                differs = _widened(u) != _widened(v) if u.dtype != v.dtype else _bits(u).ne(_bits(v)).any(1)
                changed += int(differs.sum())
                largest = torch.maximum(largest, (_widened(u) - _widened(v)).abs().where(differs, 0).max())
        if changed or x.dtype != y.dtype:
            cast = f"{x.dtype} -> {y.dtype}; " if x.dtype != y.dtype else ""
            description = f"{cast}{changed:,} of {volume:,} elements differ, by up to {float(largest):.3g}"
            found[path] = Difference(dotted(path), description, changed, float(largest))
    return found


def _bits(flat: torch.Tensor) -> torch.Tensor:
    return flat.view(torch.uint8).view(len(flat), -1)


def _widened(flat: torch.Tensor) -> torch.Tensor:
    if "float4" in str(flat.dtype):  # torch cannot convert packed pairs
        flat = flat.view(torch.uint8)
    return flat.to(torch.complex128 if flat.is_complex() else torch.float64)
