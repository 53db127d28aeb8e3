"""Tensors whose storage has been freed."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.subclasses import Passing, PassingAndFlattening, Watching, holding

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


@pytest.mark.parametrize("kind", [Passing, PassingAndFlattening, Watching])
@pytest.mark.parametrize("call", [shardckpt.save, shardckpt.load])
def test_a_subclass_over_freed_memory_is_refused(run, kind, call):
    shardckpt.save(holding(torch.ones(1000)), run)
    model = holding(kind(data := torch.ones(1000)))
    data.untyped_storage().resize_(0)
    said = refusal(lambda: call(model, run))
    assert "has no memory" in said
