"""Tensors whose address leads nowhere: those with a freed storage, and subclasses that wrap another tensor."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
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
        tensor = torch.Tensor._make_wrapper_subclass(cls, half.shape, dtype=half.dtype)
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
        return result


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


def test_a_wrapper_that_does_not_say_what_it_holds_is_refused_by_name(run):
    with pytest.raises(shardckpt.UnsupportedError, match="weight: a .*Doubled"):
        shardckpt.save(holding(Doubled(torch.ones(4))), run)
