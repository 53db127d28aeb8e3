"""Tensors that are fused or split together are read once, and one group is in memory at a time."""

import weakref

import torch
from support.trees import assert_same

from shardckpt.conversion.tensors import InMemory
from shardckpt.shards.joint import transformed
from shardckpt.shards.lazy import read_box


def test_each_group_is_computed_once_and_alone():
    values = {f"{layer}.{part}": torch.randn(2, 3) for layer in "abc" for part in "qk"} | {"norm": torch.ones(3)}
    calls, made = [], []

    def transform(tensors):
        result = {"renamed": tensors["norm"]} if "norm" in tensors else {}
        for layer in (layer for layer in "abc" if f"{layer}.q" in tensors):
            fused = torch.cat([tensors[f"{layer}.q"], tensors[f"{layer}.k"]], dim=1)
            result.update({f"{layer}.{at}": row for at, row in enumerate(fused)})
        return result

    def watched(tensors):
        result = transform(tensors)
        if not any(tensor.is_meta for tensor in tensors.values()):
            assert all(reference() is None for reference in made)
            calls.append(list(tensors))
            made.extend(map(weakref.ref, result.values()))
        return result

    weights = {name: InMemory(tensor) for name, tensor in values.items()}
    lazy = transformed(weights, watched)
    assert lazy["renamed"] is weights["norm"] and not calls
    assert_same({name: read_box(leaf) for name, leaf in lazy.items()}, transform(values))
    assert calls == [["a.q", "a.k"], ["b.q", "b.k"], ["c.q", "c.k"]]
