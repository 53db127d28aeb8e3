"""Subclasses that wrap another tensor, and so have no memory of their own."""

from functools import partial

import pytest
import torch
from support.ranks import on_ranks
from support.subclasses import Doubled, Flattening, Passing, PassingAndFlattening, holding
from torch import nn

import shardckpt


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


@pytest.mark.parametrize("columns", [slice(None), slice(1, None)], ids=["contiguous", "strided"])
def test_wrappers_with_equal_offsets_are_not_tied(run, columns):
    plain = {name: torch.randn(3, 4)[1:, columns] for name in "ab"}
    shardckpt.save(nn.ParameterDict({name: Passing(tensor) for name, tensor in plain.items()}), run)
    torch.testing.assert_close(dict(shardckpt.read(run)["model"]), plain, rtol=0, atol=0)


def test_overlap_saves_a_wrapper_as_it_was_at_the_call(run):
    model = holding(Passing(torch.ones(20_000_000)))
    pending = shardckpt.save_async(model, run, overlap=True)
    model["weight"].data[-1:].zero_()
    pending.result()
    assert shardckpt.read(run)["model"]["weight"].all()


@pytest.mark.filterwarnings("ignore:.*MaskedTensor")
def test_a_mask_is_not_dropped_in_silence(run):
    masked = torch.masked.masked_tensor(torch.ones(2), torch.tensor([True, False]))
    with pytest.raises(shardckpt.UnsupportedError, match="model.masked: its MaskedTensor holds more than its values"):
        shardckpt.save(nn.ParameterDict({"whole": Passing(torch.ones(2)), "masked": masked}), run)


def with_hook(model):
    model.register_load_state_dict_pre_hook(lambda _, state, *rest: state.update(weight=state["weight"] - 1))
    return model


@pytest.mark.parametrize("kind", [Passing, PassingAndFlattening])
def test_a_wrapper_s_load_hook_gets_the_weight_before_it_is_rounded(run, kind):
    shardckpt.save(saved := holding(torch.tensor([1.001, 1.003])), run)
    ours, theirs = (with_hook(holding(kind(torch.zeros(2, dtype=torch.bfloat16)))) for _ in range(2))
    shardckpt.load(ours, run)
    theirs.load_state_dict(saved.state_dict())
    assert torch.equal(ours["weight"].inner, theirs["weight"].inner) and ours["weight"].inner.all()


@pytest.mark.parametrize("kind", [Passing, PassingAndFlattening])
@pytest.mark.parametrize("prepare", [lambda model: model, with_hook], ids=["filled", "hooked"])
def test_a_wrapper_is_resized_like_a_plain_weight(run, kind, prepare):
    shardckpt.save(holding(torch.arange(2.0)), run)
    plain, wrapped = prepare(holding(torch.full((3,), 9.0))), prepare(holding(kind(torch.full((3,), 9.0))))
    for model in (plain, wrapped):
        shardckpt.load(model, run, resize=["model.weight"])
    assert torch.equal(wrapped["weight"].inner, plain["weight"])


@pytest.mark.parametrize("prepare", [lambda model: model, with_hook], ids=["filled", "hooked"])
def test_a_wrapper_is_resized_from_one_of_its_own_class(tmp_path, prepare):
    found = []
    for kind in (torch.clone, PassingAndFlattening):
        shardckpt.save(holding(kind(torch.arange(2.0))), run := tmp_path / kind.__name__)
        shardckpt.load(model := prepare(holding(kind(torch.full((3,), 9.0)))), run, resize=["model.weight"])
        found.append(model["weight"])
    assert torch.equal(found[1].inner, found[0])
