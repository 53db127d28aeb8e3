"""The mean of several sources' weights, computed as it is read."""

from collections.abc import Sequence
from typing import Any

import torch

from shardckpt.conversion.edits.casting import take_masters
from shardckpt.conversion.edits.lora_mean import joined_factors
from shardckpt.conversion.edits.recorded_models import recorded_models
from shardckpt.conversion.edits.weights import open_objects, optimizer_paths, weights_of
from shardckpt.conversion.extras import is_an_extra
from shardckpt.conversion.source import Source, beside
from shardckpt.conversion.tensors import Derived
from shardckpt.errors import MismatchError, UnsupportedError
from shardckpt.format.boxes import Box
from shardckpt.format.trees import lookup, map_leaves, tensors_in, without
from shardckpt.format.values import Path, TensorLeaf
from shardckpt.host.tensors import FLOATS
from shardckpt.run.trainer.stock import is_tensor_file
from shardckpt.shards.lazy import is_equal, read_box
from shardckpt.state.quantized import quantized_names
from shardckpt.state.target import MODEL
from shardckpt.text import dotted, log, shown, some_of


def _wide(inputs: Sequence[TensorLeaf]) -> str:
    return "float64" if any(each.dtype == "float64" for each in inputs) else "float32"


class Mean(Derived):
    def compute(self, box: Box) -> torch.Tensor:
        wide = _wide(self.inputs)
        total = read_box(self.inputs[0], box, wide)
        for each in self.inputs[1:]:
            total += read_box(each, box, wide)
        return total.div_(len(self.inputs))


def averaged(sources: Sequence[tuple[object, Source]], dtype: str | None, is_for_peft: bool) -> Source:
    """From sources with their origins. All else in the model is the last one's. With `dtype`, it is yet to be cast."""
    left_out, found = [], []
    for _, source in sources:
        open_objects(source)
        if dtype:
            take_masters(source, "float32")
        optimizers = optimizer_paths(source.tree)
        source.tree = without(source.tree, optimizers)
        found.append(weights_of(source))
        left_out += [*source.left_out, *map(dotted, optimizers), *beside(source.tree, [found[-1][0]])]
        left_out += source.other_ranks_copies() + ["the metrics"] * bool(source.metrics)
    (last_origin, last), (path, weights) = sources[-1], found[-1]
    for (origin, source), (at, others) in zip(sources, found, strict=True):
        if problem := _mismatch(others, weights, _digests(source, at) != _digests(last, path)):
            raise MismatchError(f"{origin} and {last_origin} cannot be averaged: {problem}.")
    if apart := [name for name in last.small_files if is_an_extra(name) and is_tensor_file(name)]:
        raise UnsupportedError(f"{last_origin} has more weights in {some_of(apart, 3)}. Average each file by itself.")
    details = [_details_of(source, "adapters") for _, source in sources]
    joined = joined_factors([each for _, each in found], details, may_grow=is_for_peft)
    quantized = quantized_names(weights)
    means: dict[tuple[int, ...], TensorLeaf] = {}

    def mean(leaf: Any, at: Path) -> Any:
        if not isinstance(leaf, TensorLeaf):
            if any(tensors_in(leaf)):
                raise UnsupportedError(f"{shown(at)} is not a plain tensor, so it has no mean. Dequantize it first.")
            return leaf
        if dotted(at) in joined:
            return joined[dotted(at)]
        inputs = [each[dotted(at) or "tensor"] for _, each in found]
        if (key := tuple(map(id, inputs))) not in means:  # so that ties stay
            means[key] = _mean_of(inputs, bool(dtype) and dotted(at) not in quantized, at)
        return means[key]

    tree = {MODEL: map_leaves(lookup(last.tree, path), mean)}
    roles = {(MODEL,): last.roles[path]} if path in last.roles else {}
    kind = f"mean of {len(sources)} checkpoints"
    result = Source(kind, tree, roles, last.step, last.partial, base_digests=_digests(last, path), left_out=left_out)
    result.small_files, result.check_small_files = last.small_files, last.check_small_files
    return result


def _details_of(source: Source, detail: str) -> dict[str, Any]:
    return next((details for _, details in recorded_models(source) if detail in details), {})


def _digests(source: Source, path: Path) -> dict[Path, Any]:
    return {(MODEL, *at[len(path) :]): saved for at, saved in source.base_digests.items() if at[: len(path)] == path}


def _mismatch(a: dict[str, TensorLeaf], b: dict[str, TensorLeaf], has_other_base: bool) -> str | None:
    if odd := a.keys() ^ b.keys():
        return f"only one has {some_of(sorted(odd), 3)}"
    if odd := {name for name in a if a[name].shape != b[name].shape}:
        return f"their shapes differ in {some_of(sorted(odd), 3)}"
    return "they were trained on different base models" if has_other_base else None


def _mean_of(inputs: list[TensorLeaf], is_wide: bool, path: Path) -> TensorLeaf:
    last = inputs[-1]
    if all(each.dtype in FLOATS for each in inputs):
        return Mean(_wide(inputs) if is_wide else last.dtype, *inputs)
    if not all(is_equal(each, last) for each in inputs[:-1]):
        if last.shape:
            raise UnsupportedError(f"{shown(path)} differs, and as {last.dtype} it has no mean. Dequantize it first.")
        log.info("%s is a counter, and is taken from the last source.", shown(path))
    return last
