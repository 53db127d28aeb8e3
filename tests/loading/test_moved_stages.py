"""What is stored per rank, where a pipeline's layer has moved to a rank that saved none of it."""

import pytest
import torch
import torch.distributed as dist
from support.rank_states import warnings_of
from support.ranks import on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.testing._internal.two_tensor import TwoTensor

import shardckpt

pytestmark = pytest.mark.slow
REMARK = "not loaded, since each rank saved its own and this one had none"


def expert_of(stage):
    expert = shardckpt.per_rank(nn.Parameter(torch.full((2,), float(stage))))
    return nn.ParameterDict({f"expert{stage}": expert, "shared": torch.ones(1)})


def swap_experts(run):
    rank = dist.get_rank()
    shardckpt.save(expert_of(rank), run)
    assert shardckpt.load(expert_of(rank), run).skipped == ()
    with pytest.raises(shardckpt.MismatchError, match=f"model.expert0: {REMARK}"):
        shardckpt.load(expert_of(1 - rank), run)
    assert f"model.expert1: {REMARK}" in shardckpt.load(expert_of(1 - rank), run, strict=False).skipped


def test_a_weight_counts_as_missing(run):
    on_ranks(2, swap_experts, run)


def swap_values(run):
    rank = dist.get_rank()
    shardckpt.save({"step": 1, f"count{rank}": shardckpt.per_rank(torch.ones(1))}, run)
    target = {"step": 0, f"count{1 - rank}": (count := shardckpt.per_rank(torch.zeros(1)))}
    assert warnings_of(shardckpt.load, target, run) == f"count{1 - rank}: {REMARK}" and not count


def test_another_value_is_left_with_a_warning(run):
    on_ranks(2, swap_values, run)


def swap_buffers(run):
    def stage(number):
        model = nn.ParameterDict({"shared": torch.ones(1)})
        model.register_buffer(f"count{number}", shardckpt.per_rank(torch.zeros(1)))
        return model

    shardckpt.save(stage(dist.get_rank()), run)
    other = 1 - dist.get_rank()
    assert warnings_of(shardckpt.load, stage(other), run) == f"model.count{other}: {REMARK}"


def test_so_is_a_buffer(run):
    on_ranks(2, swap_buffers, run)


def resume_counters(run):
    model = nn.ParameterDict({"weight": torch.ones(1)})
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.state[model["weight"]] = {"count": dist.get_rank()}
    shardckpt.save(state := {"model": model, "optimizer": optimizer}, run)
    optimizer.state.clear()
    shardckpt.load(state, run)
    return optimizer.state[model["weight"]]


def test_a_parameter_s_state_that_is_per_rank_as_a_whole_goes_back(run):
    assert on_ranks(2, resume_counters, run) == [{"count": 0}, {"count": 1}]


def swap_optimizer_state(run):
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("stage", "data"))["data"]

    def stage(number):
        model = nn.ModuleDict({f"layer{number}": fully_shard(nn.Linear(2, 2, bias=False), mesh=mesh)})
        (weight,), optimizer = model.parameters(), torch.optim.SGD(model.parameters())
        moment = DTensor.from_local(TwoTensor(torch.ones(2, 2), torch.ones(2, 2)), mesh, weight.placements)
        optimizer.state[weight] = {"step": 1, "moment": moment}
        return {"model": model, "optimizer": optimizer}

    shardckpt.save(stage(dist.get_rank()), run)
    shardckpt.load(stage(dist.get_rank()), run)
    with pytest.raises(shardckpt.MismatchError, match=f"layer0.weight.moment: {REMARK}"):
        shardckpt.load(stage(1 - dist.get_rank()), run)


def test_an_optimizer_does_not_get_half_of_a_parameter_s_state(run):
    on_ranks(2, swap_optimizer_state, run)
