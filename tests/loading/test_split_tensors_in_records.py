"""DTensors and shards inside ordinary objects, such as a dataclass that holds a model."""

import shutil
from argparse import Namespace
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import pytest
import torch
import torch.distributed as dist
from support.files import DATA
from support.rank_states import Holder, rows, warnings_of
from support.ranks import on_ranks
from support.trees import assert_same
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import shardckpt

pytestmark = pytest.mark.slow


@dataclass
class Record:
    value: Any
    note: Any


class Pair(NamedTuple):
    value: Any
    note: Any


class Entries(dict):
    def __getattr__(self, name):
        return self[name] if name in self else object.__getattribute__(self, name)


class WithExtraState(nn.Module):
    def __init__(self, value, note):
        super().__init__()
        self.value, self.note = value, note

    def get_extra_state(self):
        return Record(self.value, self.note)

    def set_extra_state(self, state):
        self.value, self.note = state.value, state.note


KINDS = (Record, Pair, Entries, Namespace, SimpleNamespace, WithExtraState)
WHOLE = torch.arange(15.0).view(5, 3)


def everyone():
    return DeviceMesh("cpu", torch.arange(dist.get_world_size()))


def records(whole, note):
    def made(kind):
        return kind(value=distribute_tensor(whole, everyone(), [Shard(0)]), note=note)

    state = {kind.__name__: made(kind) for kind in KINDS}
    return state | {"listed": [made(Record)], "held": Holder({"inner": Holder(made(Record))})}


def assert_loads(run, whole, note):
    warnings = warnings_of(shardckpt.load, state := records(torch.zeros_like(whole), None), run)
    assert not warnings, warnings
    for found in (state.pop("listed")[0], state.pop("held").state["inner"].state, *state.values()):
        assert (type(found.value), found.note) == (DTensor, note)
        assert_same(found.value.full_tensor(), whole)


def save_records(run):
    for whole in (torch.zeros(5, 3), WHOLE):  # at first the ranks' parts have the same values
        shardckpt.save(records(whole, "same"), run)


@pytest.mark.parametrize("world", [1, 2, 3])
def test_they_are_resharded(run, world):
    on_ranks(2, save_records, run)
    assert shardckpt.verify(run).ok
    assert_same(shardckpt.read(run)["Namespace"].value, WHOLE)
    on_ranks(world, assert_loads, run, WHOLE, "same")


def resume_own_records(run, whole):
    for _ in range(2):
        shardckpt.save(records(whole, dist.get_rank()), run)
        assert_loads(run, whole, dist.get_rank())


@pytest.mark.parametrize("whole", [WHOLE, WHOLE[:1]], ids=["five rows", "one row"])
def test_beside_values_that_differ_each_rank_gets_its_own_part(run, whole):
    on_ranks(2, resume_own_records, run, whole)
    assert shardckpt.verify(run).ok


def save_shards(run):
    shardckpt.save({"record": Record(rows(), dist.get_rank())}, run)


def load_shards(run):
    shardckpt.load(state := {"record": Record(rows(0), None)}, run, skip=["record.note"])
    assert_same(state["record"].value, rows())
    assert vars(state["record"].value) == vars(rows())


def test_a_hand_made_shard_is_resharded_even_beside_values_that_differ(run):
    on_ranks(2, save_shards, run)
    on_ranks(3, load_shards, run)


@dataclass
class TrainState:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    step: int = 0


def build(kind, is_split=True):
    torch.manual_seed(0)
    model = nn.Linear(8, 8)
    if is_split:
        fully_shard(model, mesh=everyone())
    if kind == "dataclass":
        return {"all": TrainState(model, torch.optim.AdamW(model.parameters()))}
    from pytorch_optimizer import ScalableShampoo  # it keeps DTensors in helper objects

    return {"model": model, "optimizer": ScalableShampoo(model.parameters(), lr=0.01)}


def train(state):
    parts, losses = vars(state["all"]) if "all" in state else state, []
    for _ in range(3):
        (loss := parts["model"](torch.arange(16.0).view(2, 8)).square().mean()).backward()
        parts["optimizer"].step()
        parts["optimizer"].zero_grad()
        losses.append(loss.item())
    return losses


def save_trained(run, kind, is_split):
    train(state := build(kind, is_split))
    shardckpt.save(state, run)
    return train(state)


def resume_training(run, kind, is_split):
    assert warnings_of(shardckpt.load, state := build(kind, is_split), run) == ""
    return train(state)


@pytest.mark.parametrize("kind", ["dataclass", "helpers"])
@pytest.mark.parametrize(("before", "after"), [(2, 2), (2, 4), (2, 1), (1, 2)])
def test_training_continues(run, kind, before, after):
    expected = on_ranks(before, save_trained, run, kind, before > 1)[0]
    for found in on_ranks(after, resume_training, run, kind, after > 1):
        assert found == (expected if before == after else pytest.approx(expected, rel=1e-5))


def resume_replicas_of_one_part(run):
    def replica(step):
        torch.manual_seed(0)
        mesh = DeviceMesh("cpu", torch.arange(2).view(2, 1), mesh_dim_names=("replica", "part"))
        model = fully_shard(nn.Linear(8, 8), mesh=mesh)
        return {"all": TrainState(model, torch.optim.AdamW(model.parameters()), step)}

    train(saved := replica(dist.get_rank()))
    shardckpt.save(saved, run)
    shardckpt.load(loaded := replica(9), run)
    assert (loaded["all"].step, train(loaded)) == (dist.get_rank(), train(saved))


def test_so_it_does_where_each_rank_has_whole_dtensors_of_its_own(run):
    on_ranks(2, resume_replicas_of_one_part, run)


@pytest.mark.parametrize("kind", ["dataclass", "helpers"])
def test_what_1_1_6_saved_loads_where_it_is_split_alike(tmp_path, kind):
    expected = on_ranks(2, save_trained, tmp_path / "now", kind, True)[0]
    for found in on_ranks(
        2, resume_training, shutil.copytree(DATA / "release-1.1.6" / kind, tmp_path / "old"), kind, True
    ):
        assert found == pytest.approx(expected, rel=1e-5)
