"""Replicas that drift apart after the first save."""

import pytest
import torch
import torch.distributed as dist
from support.rank_states import warnings_of
from support.ranks import on_ranks
from support.trees import assert_same, state_dicts, take_step, training_state
from torch import nn

import shardckpt


def drifts(run):
    state = training_state()
    shardckpt.save(state, run)
    torch.manual_seed(dist.get_rank())
    take_step(**state)
    state["model"][1].reset_running_stats()  # buffers are the first rank's in any case
    assert "drifted apart" in warnings_of(shardckpt.save, state, run)
    assert warnings_of(shardckpt.save, state, run) == ""
    assert warnings_of(shardckpt.load, target := training_state(1), run) == ""
    assert_same(state_dicts(target), state_dicts(state))
    return state_dicts(state)


def test_each_rank_gets_its_own_back_and_other_readers_the_first_rank_s(run, tmp_path, caplog):
    first, second = on_ranks(2, drifts, run)
    shardckpt.load(target := training_state(1), run)
    shardckpt.convert(run, tmp_path / "out.pt")
    for found in (state_dicts(target), torch.load(tmp_path / "out.pt")):
        assert_same(found, first)
    assert_same([shardckpt.read(run)["model"], shardckpt.read(run, rank=1)["model"]], [first["model"], second["model"]])
    assert caplog.text.count("The first rank's copy is taken") == 3


def one_element_drifts(run, transposed):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(40, 40), nn.Linear(40, 40))
    if transposed:
        model[0].weight.data = model[0].weight.data.T
    shardckpt.save(model, run)
    model[0].weight.data[17, 23] += dist.get_rank()
    stored_apart = []
    for turn in range(10):
        if turn == 9:
            model[0].weight.data[17, 23] = 0
        shardckpt.save(model, run, keep=1)
        copies = [shardckpt.read(run, rank=rank)["model"]["0.weight"] for rank in (0, 1)]
        stored_apart.append(not torch.equal(*copies))
        dist.barrier()
    return stored_apart, warnings_of(shardckpt.read, run)


@pytest.mark.parametrize("transposed", [False, True])
def test_the_sample_comes_round_to_every_element_and_what_it_finds_stays_found(run, transposed):
    stored_apart, last_warnings = on_ranks(2, one_element_drifts, run, transposed)[0]
    assert stored_apart[:9] == sorted(stored_apart[:9]) and stored_apart[6:] == [True, True, True, False]
    assert last_warnings == ""
