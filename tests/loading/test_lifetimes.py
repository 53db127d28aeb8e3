"""Training stacks turn the garbage collector off, so a load must free its memory without it."""

import gc
import weakref

import pytest
import torch
from support.files import flip, shards
from torch import nn

import shardckpt

SHAPE = (173, 211)


class Staged(nn.Linear):
    """Its override has to be given copies of the saved tensors."""

    def load_state_dict(self, state, strict=True):
        return super().load_state_dict(state, strict)


def training(kind=nn.Linear, stepped=False):
    model = kind(*reversed(SHAPE))
    optimizer = torch.optim.AdamW(model.parameters())
    if stepped:
        model(torch.ones(SHAPE[1])).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def matrices():
    """How many with the weight's shape are in memory."""
    tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter))
    return len({tensor.data_ptr() for tensor in tensors if tensor.shape == SHAPE})


@pytest.fixture
def run(tmp_path):
    for step in (1, 2):
        shardckpt.save(training(stepped=True), tmp_path, step=step)
    gc.collect()
    gc.disable()
    yield tmp_path
    gc.enable()


def test_staged_copies_are_gone_when_a_load_returns(run):
    target, before = training(Staged), matrices()
    shardckpt.load(target, run)
    assert matrices() == before + 2  # the moments


@pytest.mark.parametrize("kind", [nn.Linear, Staged])
def test_a_load_keeps_no_hold_on_its_target(run, kind):
    target = training(kind)
    shardckpt.load(target, run)
    weight = weakref.ref(target["model"].weight)
    del target
    assert weight() is None


def test_a_refused_load_frees_what_it_had_allocated(run):
    target, before = {**training(), "more": nn.Linear(2, 2)}, matrices()
    with pytest.raises(shardckpt.MismatchError) as refusal:
        shardckpt.load(target, run)
    assert refusal.value.__traceback__ and matrices() == before


def test_a_fall_back_does_not_hold_the_optimizer_state_twice(run):
    for shard in shards(max(run.glob("step-*"))):
        if shard.stat().st_nlink == 1:
            flip(shard)
    target, before, seen = training(), matrices(), []
    result = shardckpt.load(target, run, progress=lambda *_: seen.append(matrices()))
    assert result.step == 1 and max(seen) == before + 2
