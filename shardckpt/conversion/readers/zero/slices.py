"""Joins tensor-parallel slices, where the files say how."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from shardckpt.conversion.tensors import Derived
from shardckpt.format.boxes import Box, Shape, intersect
from shardckpt.format.values import TensorLeaf
from shardckpt.frameworks.deepspeed import affine
from shardckpt.frameworks.deepspeed.model_part import Place
from shardckpt.host.tensors import Request
from shardckpt.shards.lazy import fill
from shardckpt.state.tensors.marks import Split

_MAP_VERSION = 1
_LONGEST_NAME = 512
# A pattern from a file is run only if it has no groups and at most two repeats, which bounds its time.
_CHARACTER = r"(?:\\[dw.\-_]|[\w.\-])"
_SAFE_PATTERN = re.compile(rf"\^?{_CHARACTER}*(?:{_CHARACTER}[*+]{_CHARACTER}*){{0,2}}\$?")
_REPLICATED = ("tp_replicated_parameter_patterns", "parameter_to_average_patterns")
_BY_ROW = "parameter_with_row_parallelism_patterns"
_NOT_PLAIN = ("parameter_with_2_sub_params_cat_dim_0", "autotp_unsupported_parameter_patterns")


class Joined(Derived):
    def __init__(self, slices: Sequence[TensorLeaf], splits: Sequence[Split]) -> None:
        super().__init__(slices[0].dtype, *slices)
        self.shape, self._splits = splits[0].shape, splits

    def read_into(self, box: Box, out: torch.Tensor) -> None:
        for tensor, split in zip(self.inputs, self._splits, strict=True):
            for inner, outer in split.blocks:
                if overlap := intersect(outer, box):
                    spans = zip(inner.offset, overlap.slices_in(outer), strict=True)
                    source = Box(tuple(start + span.start for start, span in spans), overlap.size)
                    fill([Request(tensor, source, out[overlap.slices_in(box)])])


class Stacked(Derived):
    def __init__(self, tensors: Sequence[TensorLeaf]) -> None:
        super().__init__(tensors[0].dtype, *tensors)
        if any(tensor.shape != self.shape for tensor in tensors):
            raise ValueError("the experts of a layer differ in shape")
        self.shape = (len(tensors), *self.shape)

    def read_into(self, box: Box, out: torch.Tensor) -> None:
        tensors, inner = self.inputs[box.offset[0] :], Box(box.offset[1:], box.size[1:])
        fill(Request(tensor, inner, row) for tensor, row in zip(tensors, out, strict=False))


def joined_fields(by_slice: list[dict[str, Any]], splits: list[Any], local: Shape) -> dict[str, Any]:
    """A parameter's state. `local` is the shape of the first slice, and what has another is the same for all."""
    return {
        name: Joined([fields[name] for fields in by_slice], splits) if getattr(value, "shape", 0) == local else value
        for name, value in by_slice[0].items()
    }


class Joining(NamedTuple):
    """What the files say of a tensor. With no splits, every slice has all of it."""

    splits: list[Split]
    axis: int | None = None  # where a pattern gave the splits, which the live parameter may not agree with


class Rules:
    """The `universal_checkpoint_info` that AutoTP and Megatron-DeepSpeed save."""

    def __init__(self, saved: dict[str, Any]) -> None:
        self._info = info = saved.get("universal_checkpoint_info") or {}
        self._buffers = set(saved.get("buffer_names") or ())
        maps = info.get("affine_map", {})
        self._maps = maps.get("params", {}) if maps.get("version") == _MAP_VERSION else {}
        nested = [pattern for each in info.get("parameter_with_sub_params", ()) for pattern in each["patterns"]]
        self._replicated = [pattern for key in _REPLICATED for pattern in info.get(key, ())]
        self._not_plain = [*nested, *(pattern for key in _NOT_PLAIN for pattern in info.get(key, ()))]
        patterns = (*self._replicated, *self._not_plain, *info.get(_BY_ROW, ()))
        self._has_patterns = _BY_ROW in info and not maps and all(map(_is_safe, patterns))

    def of(self, name: str, shapes: list[Shape]) -> Joining | None:
        if name in self._buffers:
            return Joining([]) if self._maps or self._has_patterns else None
        if mapping := self._maps.get(f"^{re.escape(name)}$"):
            return _by_map(mapping, shapes)
        return self._by_patterns(name, shapes)

    def _by_patterns(self, name: str, shapes: list[Shape]) -> Joining | None:
        if not self._has_patterns or len(name) > _LONGEST_NAME or _matches(self._not_plain, name):
            return None
        if _matches(self._replicated, name):
            return Joining([])
        axis = int(_matches(self._info[_BY_ROW], name))
        if len(set(shapes)) > 1 or axis >= len(shapes[0]):
            return None
        return Joining([Split.even(axis, shapes[0], Place(at, len(shapes))) for at in range(len(shapes))], axis)


def _by_map(mapping: dict[str, Any], shapes: list[Shape]) -> Joining | None:
    if affine.is_replicated(mapping):
        return Joining([])
    splits = [affine.split_in(mapping, rank, shape) for rank, shape in enumerate(shapes)]
    is_known = None not in splits and len(mapping["ranks"]) == len(shapes)
    return Joining(list(filter(None, splits))) if is_known else None


def _is_safe(pattern: str) -> bool:
    return len(pattern) <= _LONGEST_NAME and _SAFE_PATTERN.fullmatch(pattern) is not None


def _matches(patterns: Sequence[str], name: str) -> bool:
    return any(re.match(pattern, name) for pattern in patterns)
