"""Tensors whose address leads nowhere: those with a freed storage, and subclasses that wrap another tensor."""

from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.ranks import on_ranks
from torch import nn
from torch.utils._pytree import tree_map_only

import shardckpt
from shardckpt.integrations.dcp import Reader, Writer

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def freed(offset):
    tensor = torch.ones(offset + 4)[offset:]
    tensor.untyped_storage().resize_(0)
    return tensor


def refusal(call):
    """Only its text, since showing such a tensor in a traceback would crash."""
    try:
        call()
    except (shardckpt.UsageError, dcp.CheckpointException) as error:
        return str(error)
    return ""


@pytest.mark.parametrize("offset", [0, 1000])
@pytest.mark.parametrize("save", [shardckpt.save, shardckpt.save_async])
def test_a_freed_tensor_is_not_saved(run, save, offset):
    said = refusal(lambda: save({"like_it": torch.ones(4), "offloaded": freed(offset)}, run))
    assert "offloaded has no memory" in said and not list(run.glob("*/manifest"))


@pytest.mark.parametrize("offset", [0, 1000])
def test_a_freed_tensor_is_not_loaded_into(run, offset):
    shardckpt.save({"other": torch.ones(4), "offloaded": torch.ones(4)}, run)
    other = torch.zeros(4)
    said = refusal(lambda: shardckpt.load({"other": other, "offloaded": freed(offset)}, run))
    assert "offloaded has no memory" in said and not other.any()


def test_dcp_s_storage_refuses_it_too(run):
    said = refusal(lambda: dcp.save({"offloaded": freed(0)}, storage_writer=Writer(run)))
    assert "offloaded has no memory" in said
    dcp.save({"offloaded": torch.ones(4)}, storage_writer=Writer(run))
    said = refusal(lambda: dcp.load({"offloaded": freed(0)}, storage_reader=Reader(run)))
    assert "offloaded has no memory" in said


class Doubled(torch.Tensor):
    """Its inner tensor has its dtype and shape, and half its values."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, half):
        tensor = torch.Tensor._make_wrapper_subclass(cls, half.shape, dtype=half.dtype, device=half.device)
        tensor.half_of_it = half
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        if function is torch.ops.aten.detach.default:
            return cls(arguments[0].half_of_it)
        result = function(*tree_map_only(cls, lambda each: each.half_of_it * 2, arguments), **keywords or {})
        if function is torch.ops.aten.copy_.default and isinstance(arguments[0], cls):
            arguments[0].half_of_it.copy_(result / 2)
            return arguments[0]
        stays = function in (torch.ops.aten.slice.Tensor, torch.ops.aten.alias.default)
        return cls(result / 2) if stays else result


class Flattening(Doubled):
    def __tensor_flatten__(self):
        return ["half_of_it"], None


def holding(tensor):
    return nn.ParameterDict({"weight": nn.Parameter(tensor)})


@pytest.mark.parametrize("kind", [Doubled, Flattening])
def test_a_wrapper_takes_a_plain_weight_as_in_load_state_dict(run, kind):
    shardckpt.save(saved := holding(torch.randn(4)), run)
    ours, theirs = (holding(kind(torch.zeros(4))) for _ in range(2))
    shardckpt.load(ours, run)
    theirs.load_state_dict(saved.state_dict())
    assert torch.equal(ours["weight"].half_of_it, theirs["weight"].half_of_it)
    assert torch.equal(ours["weight"].half_of_it * 2, saved["weight"])


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("save", [shardckpt.save, partial(shardckpt.save_async, overlap=True)], ids=["now", "overlap"])
def test_a_wrapper_that_does_not_say_what_it_holds_is_saved_as_its_values(run, save, is_frozen):
    save(holding(Doubled(torch.arange(4.0))).requires_grad_(not is_frozen), run)
    assert shardckpt.read(run)["model"]["weight"].tolist() == [0, 2, 4, 6]


def save_replicas(run):
    for _ in range(2):  # the first compares the replicas whole, and the second a sample
        shardckpt.save(holding(Doubled(torch.arange(4.0))), run)


def test_such_a_wrapper_is_saved_by_many_ranks(run):
    on_ranks(2, save_replicas, run)
    assert shardckpt.read(run)["model"]["weight"].tolist() == [0, 2, 4, 6]


def test_such_a_wrapper_can_be_the_base_that_is_left_out(run):
    def adapted(base):
        return nn.ModuleList([holding(Doubled(base)).requires_grad_(False), nn.Linear(2, 2)])

    shardckpt.save(saved := adapted(torch.ones(4)), run, trainable_only=True)
    shardckpt.load(loaded := adapted(torch.ones(4)), run)
    assert torch.equal(loaded[1].weight, saved[1].weight)
    with pytest.raises(shardckpt.MismatchError, match="base"):
        shardckpt.load(adapted(torch.zeros(4)), run)


def test_a_new_optimizer_over_such_a_wrapper_gets_its_state(run):
    def training(model):
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), momentum=0.9)}

    saved, loaded = training(holding(torch.ones(4))), training(holding(Doubled(torch.ones(4))))
    saved["model"]["weight"].grad = torch.arange(4.0)
    saved["optimizer"].step()
    shardckpt.save(saved, run)
    shardckpt.load(loaded, run)
    assert loaded["optimizer"].state[loaded["model"]["weight"]]["momentum_buffer"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("kind", [Doubled, Flattening])
def test_a_tied_wrapper_does_not_take_two_different_weights(run, kind):
    shardckpt.save(nn.ParameterDict({"a": torch.zeros(4), "b": torch.ones(4)}), run)
    tied = nn.Parameter(kind(torch.zeros(4)))
    with pytest.raises(shardckpt.MismatchError, match="tied to another"):
        shardckpt.load(nn.ParameterDict({"a": tied, "b": tied}), run)


def test_a_wrapper_on_the_meta_device_is_not_left_empty_in_silence(run):
    shardckpt.save(holding(torch.ones(4)), run)
    with pytest.raises(shardckpt.MismatchError, match="holds no .*Flattening"):
        shardckpt.load(holding(Flattening(torch.ones(4, device="meta"))), run)
