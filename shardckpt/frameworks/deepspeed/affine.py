"""The maps in which AutoTP and AutoEP say how a parameter is split, on the parameter and in DeepSpeed's files."""

from math import prod
from typing import Any

from shardckpt.format.boxes import Box, Shape, checked_shape, row_major, tiles, whole
from shardckpt.state.tensors.marks import Split


def is_replicated(mapping: dict[str, Any]) -> bool:
    """Whether every rank holds all of the parameter, unscaled."""
    shape = checked_shape(mapping["logical_shape"])
    same = ((whole(shape), whole(shape)),)
    return all(_blocks(shape, entry) == same for entry in mapping["ranks"].values())


def split_in(mapping: dict[str, Any], rank: int, local: Shape) -> Split | None:
    """None unless the ranks' slices are boxes that make up the parameter exactly once."""
    shape = checked_shape(mapping["logical_shape"])
    blocks = {number: _blocks(shape, entry) for number, entry in mapping["ranks"].items()}
    if None in blocks.values() or tuple(mapping["ranks"][rank]["shard_shape"]) != local:
        return None
    if not tiles([outer for each in blocks.values() for _, outer in each or ()], whole(shape)):
        return None
    return Split(shape, blocks[rank] or ())


def _blocks(shape: Shape, entry: dict[str, Any]) -> tuple[tuple[Box, Box], ...] | None:
    local, blocks = checked_shape(entry["shard_shape"]), []
    for piece in entry["pieces"]:
        if prod(size := checked_shape(piece["shape"])):
            inner, outer = _box(local, size, *piece["dest"]), _box(shape, size, *piece["source"])
            if inner is None or outer is None or piece.get("scale", 1) != 1:
                return None
            blocks.append((inner, outer))
    return tuple(blocks) if tiles([inner for inner, _ in blocks], whole(local)) else None


def _box(shape: Shape, size: Shape, first: int, strides: list[int]) -> Box | None:
    """A strided view of a row-major tensor, if it is a box of it."""
    steps = row_major(shape)
    if len(size) != len(shape) or not 0 <= first < prod(shape):
        return None
    if any(count > 1 and stride != step for count, stride, step in zip(size, strides, steps, strict=True)):
        return None
    return Box(tuple(first // step % extent for step, extent in zip(steps, shape, strict=True)), size)
