"""The mean of several sources' weights, computed as it is read."""

from collections.abc import Sequence
from typing import Any

import torch

from shardckpt.conversion.edits.weights import cast_weights, named_weights
from shardckpt.conversion.source import Source
from shardckpt.conversion.tensors import SCRATCH_BYTES, Derived
from shardckpt.errors import MismatchError, UnsupportedError
from shardckpt.format.boxes import Box, cut, whole
from shardckpt.format.dtypes import ITEMSIZE
from shardckpt.format.values import Path, TensorLeaf, children, lookup, map_leaves, tensors_in, without
from shardckpt.state.saved_trees import is_optimizer_state
from shardckpt.state.target import MODEL
from shardckpt.stream.lazy import read_box
from shardckpt.stream.tensors import bytes_of
from shardckpt.text import dotted, log, shown, some_of

_AVERAGED = ("float16", "bfloat16", "float32", "float64")


class Mean(Derived):
    def compute(self, box: Box) -> torch.Tensor:
        wide = "float64" if any(each.dtype == "float64" for each in self.inputs) else "float32"
        total = read_box(self.inputs[0], box, wide)
        for each in self.inputs[1:]:
            total += read_box(each, box, wide)
        return total.div_(len(self.inputs))


def averaged(sources: Sequence[tuple[object, Source]], dtype: str | None) -> tuple[Source, list[str]]:
    """From sources with their origins. All else in the model is the last one's. Also returns what is left out."""
    if dtype and ITEMSIZE[dtype] <= 4:
        for _, source in sources:
            cast_weights(source, "float32")  # which takes the masters, where there are any
    left_out = [key for _, source in sources for key in _drop_optimizers(source)]
    found = [named_weights(source, picked=False) for _, source in sources]
    (last_origin, last), (path, weights, _) = sources[-1], found[-1]
    for (origin, source), (at, others, _) in zip(sources, found, strict=True):
        left_out += [str(key) for key, _ in children(source.tree) if at and (key,) != at]
        if problem := _mismatch(others, weights, source.base_digests != last.base_digests):
            raise MismatchError(f"{origin} and {last_origin} cannot be averaged: {problem}.")
    means: dict[tuple[int, ...], TensorLeaf] = {}

    def mean(leaf: Any, at: Path) -> Any:
        if not isinstance(leaf, TensorLeaf):
            if any(tensors_in(leaf)):
                raise UnsupportedError(f"{shown(at)} is not a plain tensor, so it has no mean. Dequantize it first.")
            return leaf
        inputs = [each[dotted(at) or "tensor"] for _, each, _ in found]
        if (key := tuple(map(id, inputs))) not in means:  # so that ties stay
            means[key] = _mean_of(inputs, dtype, at)
        return means[key]

    tree = {MODEL: map_leaves(lookup(last.tree, path), mean)}
    roles = {(MODEL,): last.roles[path]} if path in last.roles else {}
    kind = f"mean of {len(sources)} checkpoints"
    return Source(kind, tree, roles, last.step, last.partial, None, last.base_digests), list(dict.fromkeys(left_out))


def _drop_optimizers(source: Source) -> list[str]:
    keys = [key for key, child in children(source.tree) if is_optimizer_state(child)]
    source.tree = without(source.tree, [(key,) for key in keys])
    return list(map(str, keys))


def _mismatch(a: dict[str, TensorLeaf], b: dict[str, TensorLeaf], has_other_base: bool) -> str | None:
    if odd := a.keys() ^ b.keys():
        return f"only one has {some_of(sorted(odd), 3)}"
    if odd := {name for name in a if a[name].shape != b[name].shape}:
        return f"their shapes differ in {some_of(sorted(odd), 3)}"
    return "they were trained on different base models" if has_other_base else None


def _mean_of(inputs: list[TensorLeaf], dtype: str | None, path: Path) -> TensorLeaf:
    last = inputs[-1]
    if all(each.dtype in _AVERAGED for each in inputs):
        return Mean(dtype or last.dtype, *inputs)
    if not all(_is_equal(each, last) for each in inputs[:-1]):
        if last.shape:
            raise UnsupportedError(f"{shown(path)} differs, and as {last.dtype} it has no mean. Dequantize it first.")
        log.info("%s is a counter, and is taken from the last source.", shown(path))
    return last


def _is_equal(a: TensorLeaf, b: TensorLeaf) -> bool:
    slabs = cut(whole(a.shape), SCRATCH_BYTES // 8) if a.nbytes else ()
    return a.dtype == b.dtype and all(_bytes_in(a, slab) == _bytes_in(b, slab) for slab in slabs)


def _bytes_in(tensor: TensorLeaf, box: Box) -> bytes:
    values = read_box(tensor, box)
    return bytes(bytes_of(values))
