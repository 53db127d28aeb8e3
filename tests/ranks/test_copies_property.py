"""Each rank gets exactly its own, or the rule's refusal, whatever holds a value and however the ranks' copies differ.

One seed draws a case. All cases of a test share its processes: four ranks save, four new ones resume and save again,
and then three do. A longer run: COPIES_CASES=1000 scripts/test tests/ranks/test_copies_property.py
"""

import dataclasses
import os
import random
from argparse import Namespace
from collections import deque, namedtuple
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.rank_states import Holder
from support.ranks import on_ranks
from support.trees import assert_same
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.parallel import DistributedDataParallel

import shardckpt
from shardckpt.integrations.dcp import Reader, Writer

CASES = int(os.environ.get("COPIES_CASES", 120))
RANKS, SHAPE = 4, (12, 5)

Job = dataclasses.make_dataclass("Job", ["inner", "note"])
Frozen = dataclasses.make_dataclass("Frozen", ["inner", "note"], frozen=True)
Pair = namedtuple("Pair", ["inner", "note"])
Entries = type("Entries", (dict,), {})
# How each is made around a value, and how that is taken out again.
CONTAINERS = {
    "dict": (lambda x: {"inner": x, "note": 1}, lambda box: box["inner"]),
    "list": (lambda x: [1, x], lambda box: box[1]),
    "tuple": (lambda x: (x, 1), lambda box: box[0]),
    "deque": (lambda x: deque([x]), lambda box: box[0]),
    "dict subclass": (lambda x: Entries(inner=x, note=1), lambda box: box["inner"]),
    "object": (lambda x: Holder({"inner": x, "note": 1}), lambda box: box.state["inner"]),
    **{
        kind.__name__: (lambda x, kind=kind: kind(inner=x, note=1), lambda box: box.inner)
        for kind in (Job, Frozen, Pair, Namespace, SimpleNamespace)
    },
}
SPLIT = ("replicate", "shard", "hsdp", "stages", "slices")
LAYOUTS = {
    "parameter": ("plain", "ddp", "marked", *SPLIT),
    "moment": ("plain", "ddp", "marked", *SPLIT),
    "buffer": ("plain", "ddp", "marked", "hsdp"),
    "tensor": ("plain", "marked", *SPLIT),
    "array": ("plain",),
    "value": ("plain",),
    "keys": ("plain",),
}
DECLARED = ("ddp", "replicate", "hsdp")


@cache
def mesh(*shape):
    ranks = torch.arange(dist.get_world_size()).view(shape)
    return DeviceMesh("cpu", ranks, mesh_dim_names=("copy", "part")[-len(shape) :])


class Case:
    def __init__(self, seed):
        draw = random.Random(seed)
        self.name = str(seed)
        self.kind = draw.choice(list(LAYOUTS))
        self.layout = draw.choice(LAYOUTS[self.kind])
        is_live = self.kind in ("parameter", "moment", "buffer")
        choices = [name for name in CONTAINERS if not (is_live and name == "object")]
        self.containers = draw.choices(choices, k=draw.randrange(3))
        self.dtype = draw.choice([torch.float32, torch.bfloat16, torch.float64])
        self.is_transposed = draw.random() < 0.3
        self.element = tuple(map(draw.randrange, SHAPE))
        copies = {"shard": 1, "hsdp": 2, "stages": 2, "slices": 2}.get(self.layout, RANKS)
        self.changes = [draw.randrange(draw.choice([1, 2, 4])) for _ in range(copies)]
        self.chosen = draw.randrange(RANKS)
        self.in_background = draw.random() < 0.3
        is_for_dcp = (
            self.kind == "tensor" and self.layout not in ("marked", "slices") and set(self.containers) <= {"dict"}
        )
        self.through_dcp = is_for_dcp and draw.random() < 0.7

    def __repr__(self):
        return f"Case({vars(self)})"

    def change_of(self, rank):
        return self.changes[rank * len(self.changes) // RANKS]

    @property
    def is_refused_elsewhere(self):
        if self.layout == "marked":
            return True
        if self.kind == "keys" and "object" not in self.containers:
            return False
        return len(set(self.changes)) > 1 and self.layout not in DECLARED and self.kind != "buffer"

    def whole(self, change):
        """The copies differ in one element. None gives values that no rank saved."""
        tensor = torch.arange(60.0).view(SHAPE).to(self.dtype)
        tensor[self.element] += change or 0
        tensor = tensor.T.contiguous().T if self.is_transposed else tensor
        return tensor.fill_(-1) if change is None else tensor

    def placed(self, whole, layout):
        rank, size = dist.get_rank(), dist.get_world_size()
        if layout == "replicate":
            return DTensor.from_local(whole, mesh(size), [Replicate()])
        if layout == "shard":
            return DTensor.from_local(whole.chunk(size)[rank].clone(), mesh(size), [Shard(0)])
        half = whole.chunk(2)[rank % 2].clone()
        if layout == "hsdp":
            return DTensor.from_local(half, mesh(2, 2), [Replicate(), Shard(0)])
        if layout == "stages":
            return DTensor.from_local(half, mesh(2, 2)["part"], [Shard(0)])
        return half if layout == "slices" else whole

    def marked(self, tensor, layout):
        if layout == "slices":
            return shardckpt.sharded(tensor, shape=SHAPE, offset=(6 * (dist.get_rank() % 2), 0))
        return shardckpt.per_rank(tensor) if layout == "marked" else tensor

    def content(self, change, layout):
        """With a function that takes what was saved out of it."""
        if self.kind == "value":
            return {"seen": [1.5, change]}, lambda found: found
        if self.kind == "keys":
            return {} if change is None else {f"document{change}": self.whole(change)}, lambda found: found
        if self.kind == "array":
            return np.tile(self.whole(change).double().numpy(), 20), lambda found: found
        if self.kind == "tensor":
            return self.marked(self.placed(self.whole(change), layout), layout), lambda found: found
        return self.trained(change, layout)

    def trained(self, change, layout):
        model, tensor = nn.Module(), self.placed(self.whole(change), layout)
        model.weight = nn.Parameter(self.placed(self.whole(0), layout))
        model.register_buffer("buffer", self.placed(self.whole(0), layout))
        for each in (model.weight, model.buffer):
            self.marked(each, layout)
        wrapped = DistributedDataParallel(model) if layout == "ddp" else model
        optimizer = torch.optim.SGD(model.parameters())
        if self.kind == "moment":
            optimizer.state[model.weight].update({} if change is None else {"moment": tensor})
            return {"model": wrapped, "optimizer": optimizer}, lambda _: optimizer.state[model.weight].get("moment")
        live = model.weight if self.kind == "parameter" else model.buffer
        local(live).copy_(local(tensor))
        return wrapped, lambda _: live

    def target(self, change, layout):
        """With a function that shows what this rank has of it."""
        value, inner = self.content(change, layout)
        for name in self.containers:
            value = CONTAINERS[name][0](value)
        target = {"top": value}

        def shown():
            found = target["top"]
            for name in reversed(self.containers):
                found = CONTAINERS[name][1](found)
            return local(inner(found))

        return target, shown

    def save(self, target, run):
        if self.through_dcp:
            dcp.save(target, storage_writer=Writer(run / self.name, step=1))
        elif self.in_background:
            shardckpt.save_async(target, run / self.name, step=1).result()
        else:
            shardckpt.save(target, run / self.name, step=1)

    def resume(self, target, run, **options):
        if not self.through_dcp:
            return shardckpt.resume(target, run / self.name, **options)
        try:
            dcp.load(target, storage_reader=Reader(run / self.name, **options))
        except dcp.CheckpointException as error:
            raise error.failures[dist.get_rank()][0] from None

    def assert_resumes(self, run, layout, change, **options):
        target, shown = self.target(None, layout)
        self.resume(target, run, **options)
        assert_same(shown(), self.target(change, layout)[1](), repr(self))
        return target


def local(value):
    value = value.detach() if isinstance(value, torch.Tensor) else value
    return value.to_local() if isinstance(value, DTensor) else value


def save_each(cases, run):
    for case in cases:
        case.save(case.target(case.change_of(dist.get_rank()), case.layout)[0], run)


def resume_alike(cases, runs, again):
    for case in cases:
        for run in runs:
            target = case.assert_resumes(run, case.layout, case.change_of(dist.get_rank()))
        case.save(target, again)
        case.assert_resumes(again, case.layout, case.change_of(dist.get_rank()))


def resume_elsewhere(cases, run, again):
    for case in cases:
        layout = "shard" if case.layout in SPLIT else "plain"
        if case.kind == "keys" and not case.is_refused_elsewhere:
            target, shown = case.target(None, layout)
            case.resume(target, run)
            assert_same(shown(), {f"document{change}": case.whole(change) for change in case.changes}, repr(case))
        elif case.is_refused_elsewhere:
            target, shown = case.target(None, layout)
            with pytest.raises(shardckpt.MismatchError, match="rank="):
                case.resume(target, run)
            assert_same(shown(), case.target(None, layout)[1](), repr(case))
        else:
            case.assert_resumes(run, layout, case.changes[0])
        target = case.assert_resumes(run, layout, case.change_of(case.chosen), rank=case.chosen)
        case.save(target, again)
        case.assert_resumes(again, layout, case.change_of(case.chosen))


@pytest.mark.slow
@pytest.mark.parametrize("part", range(2))
def test_C3_each_rank_gets_its_own_or_the_rule_s_answer(tmp_path, part):
    cases = [Case(seed) for seed in range(part, CASES, 2)]
    first, converted, second, third = (tmp_path / name for name in ("first", "converted", "second", "third"))
    on_ranks(RANKS, save_each, cases, first)
    for case in cases:
        assert shardckpt.verify(first / case.name).ok
        shardckpt.convert(first / case.name, converted / case.name)
    on_ranks(RANKS, resume_alike, cases, [converted, first], second)
    on_ranks(3, resume_elsewhere, cases, second, third)
