"""What is stored per rank, where a pipeline's layer has moved to a rank that saved none of it."""

import pytest
import torch
import torch.distributed as dist
from support.rank_states import Holder, rows, warnings_of
from support.ranks import on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.two_tensor import TwoTensor

import shardckpt

pytestmark = pytest.mark.slow
REMARK = "not loaded, since each rank saved its own and this one had none"


def assert_is_missing(target, run, name):
    with pytest.raises(shardckpt.MismatchError, match=f"{name}: {REMARK}"):
        shardckpt.load(target, run)
    assert f"{name}: {REMARK}" in shardckpt.load(target, run, strict=False).skipped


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
    assert_is_missing(target, run, f"count{1 - rank}")
    assert not count


def test_so_does_another_value(run):
    on_ranks(2, swap_values, run)


def swap_buffers(run):
    def stage(number):
        model = nn.ParameterDict({"shared": torch.ones(1)})
        model.register_buffer(f"count{number}", shardckpt.per_rank(torch.zeros(1)))
        return model

    shardckpt.save(stage(dist.get_rank()), run)
    other = 1 - dist.get_rank()
    assert_is_missing(stage(other), run, f"model.count{other}")


def test_so_does_a_buffer(run):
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


def with_an_owner(stage, has_state):
    """As in Shampoo, one of the ranks that share a parameter keeps its preconditioner."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "data"))["data"]
    model = nn.ModuleDict({f"layer{stage}": fully_shard(nn.Linear(2, 2, bias=False), mesh=mesh)})
    (weight,), optimizer = model.parameters(), torch.optim.SGD(model.parameters())
    if has_state:
        optimizer.state[weight] = {"moment": torch.ones_like(weight)}
        if not mesh.get_local_rank():
            optimizer.state[weight]["factor"] = shardckpt.per_rank(torch.ones(3))
    return {"model": model, "optimizer": optimizer}


def resume_with_an_owner(run):
    stage = dist.get_rank() // 2
    shardckpt.save(with_an_owner(stage, True), run)
    assert warnings_of(shardckpt.load, target := with_an_owner(stage, False), run) == ""
    assert_is_missing(with_an_owner(1 - stage, False), run, f"optimizer.state.model.layer{1 - stage}.weight.factor")
    return [list(fields) for fields in target["optimizer"].state.values()]


def test_state_that_an_owner_keeps_is_missing_only_once_its_layer_has_moved(run):
    assert on_ranks(4, resume_with_an_owner, run) == [[["moment", "factor"]], [["moment"]]] * 2


def resume_experts_of_other_shapes(run):
    def expert():
        model = nn.ParameterDict({"weight": shardckpt.per_rank(nn.Parameter(torch.ones((2,) * (dist.get_rank() + 1))))})
        return {"model": model, "optimizer": torch.optim.Adafactor(model.parameters())}

    saved, loaded = expert(), expert()
    saved["model"]["weight"].sum().backward()
    saved["optimizer"].step()
    shardckpt.save(saved, run)
    assert warnings_of(shardckpt.load, loaded, run) == ""
    torch.testing.assert_close(*(each["optimizer"].state_dict()["state"] for each in (saved, loaded)), rtol=0, atol=0)


def test_fields_that_this_rank_never_had_are_not_reported(run):
    on_ranks(2, resume_experts_of_other_shapes, run)


def load_tied(run):
    def tied(value, *names):
        return nn.ParameterDict(dict.fromkeys(names, shardckpt.per_rank(nn.Parameter(torch.full((1,), value)))))

    shardckpt.save(tied(dist.get_rank() + 1.0, ("embedding", "head")[dist.get_rank()]), run)
    shardckpt.load(model := tied(0.0, "embedding", "head"), run)
    return model["head"].item()


def test_a_weight_that_is_loaded_under_another_name_is_not_missing(run):
    assert on_ranks(2, load_tied, run) == [1.0, 2.0]


def swap_inside_an_object(run):
    def stage(number, value):
        return {"object": Holder({"rows": rows(), f"part{number}": value})}

    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2, 1), mesh_dim_names=("stage", "data"))["data"]
    count = shardckpt.per_rank(torch.ones(1))
    shardckpt.save(stage(rank, count), run)
    assert warnings_of(shardckpt.load, stage(rank, count), run) == ""
    assert_is_missing(stage(1 - rank, count), run, f"object.part{1 - rank}")

    moment = DTensor.from_local(TwoTensor(torch.ones(2), torch.ones(2)), mesh, [Shard(0)])
    shardckpt.save(stage(rank, moment), run)
    assert warnings_of(shardckpt.load, stage(rank, moment), run) == ""
    with pytest.raises(shardckpt.MismatchError, match=f"object.part0: {REMARK}"):
        shardckpt.load(stage(1 - rank, moment), run)

    shardckpt.save({"object": Holder({f"part{rank}": moment})}, run)
    target = {"object": Holder({f"part{1 - rank}": moment})}
    with pytest.raises(shardckpt.MismatchError, match=f"object.part{1 - rank}: {REMARK}"):
        shardckpt.load(target, run)


def test_it_is_reported_inside_an_object_too(run):
    on_ranks(2, swap_inside_an_object, run)
