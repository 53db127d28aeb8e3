"""Optimizer state that has its parameter's shape, and is not placed like it."""

import pytest
import torch
import torch.distributed as dist
from support.ranks import on_ranks
from support.trees import assert_same
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import shardckpt

pytestmark = pytest.mark.slow


def build(is_split, name="layer"):
    torch.manual_seed(0)
    model = nn.ModuleDict({name: nn.Linear(4, 4, bias=False)})
    if is_split:
        fully_shard(model[name], mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.SGD(model.parameters())
    return {"model": model, "optimizer": optimizer}


def fields_of(state):
    return state["optimizer"].state[next(state["model"].parameters())]


def resume_twice(run, is_split):
    """The second save is of what the first load made, so it needs the marks to have come back."""
    own = {"residual": shardckpt.per_rank(torch.full((4, 4), float(dist.get_rank())))}
    if dist.get_rank():
        own["factor"] = shardckpt.per_rank(torch.eye(4))
    fields_of(state := build(is_split)).update(own)
    for _ in range(2):
        shardckpt.save(state, run)
        shardckpt.load(state := build(is_split), run)
        assert_same(fields_of(state), own)


@pytest.mark.parametrize("is_split", [False, True])
def test_state_that_is_marked_per_rank_stays_each_rank_s_own(run, is_split):
    on_ranks(2, resume_twice, run, is_split)


def save_factors(run):
    state, factor = build(True), torch.arange(16.0).view(4, 4)
    moment = torch.ones_like(state["model"]["layer"].weight)
    fields_of(state).update(moment=moment, factor=factor, bases=[factor + 1])
    shardckpt.save(state, run)


def load_factors(run):
    shardckpt.load(state := build(True, "renamed"), run, rename={"model.layer": "model.renamed"})
    fields, factor = fields_of(state), torch.arange(16.0).view(4, 4)
    assert type(fields.pop("moment")) is DTensor
    assert [type(fields["factor"]), type(fields["bases"][0])] == [torch.Tensor] * 2
    assert_same(fields, {"factor": factor, "bases": [factor + 1]})


def test_a_plain_factor_of_a_square_dtensor_stays_plain(run):
    on_ranks(2, save_factors, run)
    on_ranks(4, load_factors, run)
