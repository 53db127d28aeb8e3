"""Optimizer state that has its parameter's shape, and is not placed like it."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from support.rank_states import rows, warnings_of
from support.ranks import on_ranks
from support.trees import assert_same
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import shardckpt

pytestmark = pytest.mark.slow


def build(is_split, name="layer", size=4):
    torch.manual_seed(0)
    model = nn.ModuleDict({name: nn.Linear(size, size, bias=False)})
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
        own["factor"] = shardckpt.per_rank(torch.eye(3))
    fields_of(state := build(is_split)).update(own)
    for _ in range(2):
        shardckpt.save(state, run)
        shardckpt.load(state := build(is_split), run)
        assert_same(fields_of(state), own)


@pytest.mark.parametrize("is_split", [False, True])
def test_state_that_is_marked_per_rank_stays_each_rank_s_own(run, is_split):
    on_ranks(2, resume_twice, run, is_split)


def save_marked(run):
    """They are equal at first, and then differ in one element."""
    fields_of(state := build(False, size=512))["residual"] = residual = shardckpt.per_rank(torch.zeros(512, 512))
    shardckpt.save(state, run, step=1)
    residual[300, 300] = dist.get_rank() + 1
    assert warnings_of(partial(shardckpt.save, step=2), state, run) == ""
    shardckpt.load(state := build(False, size=512), run)
    assert_same(fields_of(state), {"residual": residual})


def test_marked_state_with_its_parameter_s_shape_loads_at_another_world_size(run):
    on_ranks(2, save_marked, run)
    state = build(False, size=512)
    assert warnings_of(partial(shardckpt.load, step=1), state, run) == ""
    with pytest.raises(shardckpt.MismatchError, match="residual: it belongs to one rank.*rank="):
        shardckpt.load(state, run)
    shardckpt.load(state, run, rank=0)
    assert fields_of(state)["residual"].sum() == 1


def save_a_factor_after_a_resume(run, factors):
    state = build(False)
    if (factor := factors[dist.get_rank()]) is not None:
        fields_of(state)["factor"] = shardckpt.per_rank(factor)
    shardckpt.save(state, run)
    shardckpt.load(state := build(False), run)
    shardckpt.save(state, run)


def test_marked_state_of_another_shape_loads_at_another_world_size_while_it_is_equal(run):
    on_ranks(3, save_a_factor_after_a_resume, run, [torch.eye(3)] * 3)
    assert warnings_of(shardckpt.load, state := build(False), run) == ""
    assert_same(fields_of(state), {"factor": torch.eye(3)})


@pytest.mark.parametrize("last", [torch.eye(3) * 2, torch.eye(3).view(9), torch.eye(3).double(), None])
def test_it_is_refused_there_once_any_rank_has_another(run, last):
    on_ranks(3, save_a_factor_after_a_resume, run, [torch.eye(3), torch.eye(3), last])
    with pytest.raises(shardckpt.MismatchError, match="it belongs to one rank"):
        shardckpt.load(build(False), run)


def move_marked(run):
    rank = dist.get_rank()
    state = build(False, f"layer{rank // 2}")
    fields_of(state).update(moment=torch.ones(4, 4), residual=shardckpt.per_rank(torch.full((4, 4), float(rank))))
    shardckpt.save(state, run)
    with pytest.raises(shardckpt.MismatchError, match=f"layer{rank // 2}.weight.residual: not loaded"):
        shardckpt.load(build(False, f"layer{1 - rank // 2}"), run)


def test_it_is_missing_once_its_layer_has_moved(run):
    on_ranks(4, move_marked, run)


def resume_beside_a_shard(run, is_all_plain):
    def build_shard():
        weight = nn.Parameter(rows())
        vars(weight).update(vars(rows()))
        model = nn.ParameterDict({"weight": weight})
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters())}

    def values():
        return torch.full_like(rows(), dist.get_rank() + 1.0)

    own = {"marked": shardckpt.per_rank(values()), "listed": [values()], "row": shardckpt.per_rank(values()[0])}
    own |= {"whole": torch.arange(60.0).view(12, 5), "whole_and_own": shardckpt.per_rank(values().repeat(2, 1))}
    if is_all_plain:
        own = {"moment": values(), "whole": own["whole"]}
    fields_of(state := build_shard()).update(own)
    for _ in range(2):
        shardckpt.save(state, run)
        shardckpt.load(state := build_shard(), run)
        assert_same(fields_of(state), own)


@pytest.mark.parametrize("is_all_plain", [False, True])
def test_a_shard_s_state_keeps_its_shape_and_values(run, is_all_plain):
    on_ranks(2, resume_beside_a_shard, run, is_all_plain)


def save_once_equal(run):
    fields_of(state := build(False))["factors"] = [torch.full((2,), float(dist.get_rank()))]
    shardckpt.save(state, run)
    shardckpt.load(state := build(False), run)
    dist.all_reduce(fields_of(state)["factors"][0])
    shardckpt.save(state, run)


def test_state_that_merely_differed_gets_no_mark(run):
    on_ranks(2, save_once_equal, run)
    shardckpt.load(state := build(False), run)
    assert_same(fields_of(state), {"factors": [torch.ones(2)]})


def resume_a_plain_model_s_state(run):
    fields_of(state := build(True))["momentum_buffer"] = torch.ones(4, 4)
    shardckpt.save(state, run)
    shardckpt.load(state := build(True), run)
    assert type(fields_of(state)["momentum_buffer"]) is DTensor


def test_state_that_is_plain_throughout_is_split(run):
    on_ranks(2, resume_a_plain_model_s_state, run)


def split_a_plain_model_s_own_state(run):
    fields_of(state := build(False))["sides"] = [torch.full((4, 4), float(dist.get_rank()))]
    shardckpt.save(state, run)
    with pytest.raises(shardckpt.MismatchError, match="sides.0: it belongs to one rank, and is now split otherwise"):
        shardckpt.load(build(True), run)
    shardckpt.load(state := build(True), run, rank=dist.get_rank())
    assert_same(fields_of(state)["sides"][0].to_local(), torch.full((2, 4), float(dist.get_rank())))


def test_so_is_a_plain_model_s_state_that_differed_once_a_copy_is_chosen(run):
    on_ranks(2, split_a_plain_model_s_own_state, run)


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
