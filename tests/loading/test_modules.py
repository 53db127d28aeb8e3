"""Modules: ties, wrappers, the meta device, hooks, and targets that do not fit."""

import pytest
import torch
from support.files import contents
from support.ranks import on_ranks
from support.trees import assert_same, frozen, network, take_step
from torch import nn

import shardckpt


class Tied(nn.Module):
    def __init__(self, tie=True):
        super().__init__()
        self.embed, self.head = nn.Embedding(500, 100), nn.Linear(100, 500, bias=False)
        self.a, self.b = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(4))
        if tie:
            self.head.weight = self.embed.weight


def test_a_tie_is_stored_once_and_equal_tensors_stay_independent(run):
    model = Tied()
    assert shardckpt.save(model, run).bytes_written < 1.2 * model.embed.weight.nbytes
    tree = shardckpt.read(run)["model"]
    assert tree["embed.weight"] is tree["head.weight"] and tree["a"].data_ptr() != tree["b"].data_ptr()
    for target in (Tied(), Tied(tie=False)):
        was_tied = target.head.weight is target.embed.weight
        shardckpt.load(target, run)
        assert_same(frozen(target), frozen(model))
        assert (target.head.weight.data_ptr() == target.embed.weight.data_ptr()) == was_tied


def test_two_different_tensors_do_not_load_into_one_tie(run):
    shardckpt.save(Tied(tie=False), run)
    with pytest.raises(shardckpt.MismatchError, match="tied"):
        shardckpt.load(Tied(), run)


def test_a_model_on_the_meta_device_gets_memory_and_keeps_its_ties(run):
    model = Tied()
    shardckpt.save(model, run)
    with torch.device("meta"):
        target = Tied()
    parameters = list(target.parameters())
    shardckpt.load(target, run)
    assert_same(frozen(target), frozen(model))
    assert target.head.weight is target.embed.weight and target.a.requires_grad
    assert all(before is after for before, after in zip(parameters, target.parameters(), strict=True))


class WithChildNamedModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.module = nn.Linear(3, 3)


def wrappers_load_each_other(root):
    def compile_inside(model):
        model.module = torch.compile(model.module)
        return model

    ddp = nn.parallel.DistributedDataParallel
    wrappers = [lambda model: model, ddp, torch.compile, lambda model: torch.compile(ddp(model)), compile_inside]
    for first, wrap_first in enumerate(wrappers):
        for second, wrap_second in enumerate(wrappers):
            original = WithChildNamedModule()
            expected, current, run = list(original.parameters()), wrap_first(original), root / f"{first}-{second}"
            for wrap in (wrap_second, wrap_first):
                shardckpt.save(current, run)
                assert list(shardckpt.read(run)["model"]) == ["module.weight", "module.bias"]
                current = wrap(WithChildNamedModule())
                shardckpt.load(current, run)
                assert_same(list(current.parameters()), expected)
    return True


def test_plain_ddp_and_compiled_models_load_each_other_over_two_cycles(tmp_path):
    assert on_ranks(1, wrappers_load_each_other, tmp_path) == [True]


@pytest.mark.parametrize("target", [lambda: nn.Linear(2, 2), lambda: {"other": nn.Linear(2, 2)}])
def test_a_load_that_matches_nothing_fails_even_when_not_strict(run, target):
    shardckpt.save(network(), run)
    with pytest.raises(shardckpt.MismatchError, match="match"):
        shardckpt.load(target(), run, strict=False)


def test_every_mismatch_is_listed_before_any_weight_changes(run):
    def build(rows):
        return nn.ModuleDict({"fits": nn.Linear(2, 2), "words": nn.Embedding(rows, 4), "out": nn.Linear(4, rows)})

    shardckpt.save(build(10), run)
    target, files = build(8), contents(run)
    before = frozen(target)
    with pytest.raises(shardckpt.MismatchError) as raised:
        shardckpt.load(target, run, strict=False)
    for part in ("words.weight: shape (10, 4)", "(8, 4)", "out.weight", "out.bias: shape (10,)", "Nothing was changed"):
        assert part in str(raised.value)
    assert_same(frozen(target), before)
    assert contents(run) == files


def test_missing_and_unexpected_names_fail_or_are_reported(run):
    saved = nn.ModuleDict({"both": nn.Linear(2, 2), "old": nn.Linear(2, 2, bias=False)})
    target = nn.ModuleDict({"both": nn.Linear(2, 2), "new": nn.Linear(2, 2, bias=False)})
    shardckpt.save(saved, run)
    with pytest.raises(shardckpt.MismatchError, match=r"(?s)new\.weight.*old\.weight.*strict=False"):
        shardckpt.load(target, run)
    assert shardckpt.load(target, run, strict=False).skipped == (
        "model.new.weight: not in the checkpoint",
        "model.old.weight: not in the target",
    )
    assert_same(frozen(target["both"]), frozen(saved["both"]))


def test_skip_leaves_a_resized_head_and_its_optimizer_state_alone(run):
    def build(classes):
        model = nn.Sequential(nn.Linear(6, 2), nn.Linear(2, classes))
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    saved, target = build(3), build(5)
    take_step(**saved)
    shardckpt.save(saved, run)
    head = frozen(target["model"][1])
    assert len(shardckpt.load(target, run, skip=["model.1"]).skipped) == 2
    assert_same([frozen(layer) for layer in target["model"]], [frozen(saved["model"][0]), head])
    assert list(frozen(target["optimizer"])["state"]) == [0, 1]


def test_a_change_through_data_is_seen(run):
    model = nn.Linear(600, 600).requires_grad_(False)
    before = frozen(model)
    shardckpt.save(model, run, step=1)
    model.weight.data[300, 300] += 1
    shardckpt.save(model, run, step=2)
    assert_same(shardckpt.read(run, step=1)["model"], before)
    assert_same(shardckpt.read(run, step=2)["model"], frozen(model))


class Doubling(nn.Linear):
    """Its state dict holds a copy that is not the weight, and extra state."""

    note = None

    def __init__(self):
        super().__init__(2, 2)
        self.register_state_dict_post_hook(lambda _, state, prefix, *rest: self.scale(state, prefix, 2))
        self.register_load_state_dict_pre_hook(lambda _, state, prefix, *rest: self.scale(state, prefix, 0.5))

    @staticmethod
    def scale(state, prefix, factor):
        state[prefix + "weight"] = state[prefix + "weight"] * factor

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]


def test_hooks_and_extra_state_go_through_load_state_dict(run):
    model, target = nn.Sequential(Doubling()), nn.Sequential(Doubling())
    model[0].note = torch.arange(3)
    shardckpt.save(model, run)
    shardckpt.load(target, run)
    assert_same(shardckpt.read(run)["model"]["0.weight"], model[0].weight * 2)
    assert_same([target[0].weight, target[0].note], [model[0].weight, model[0].note])


def test_a_lazy_module_takes_its_shape_from_the_checkpoint(run):
    model, target = nn.Linear(3, 2), nn.LazyLinear(2)
    shardckpt.save(model, run)
    shardckpt.load(target, run)
    assert_same(target.weight, model.weight)


def test_another_dtype_is_cast_as_load_state_dict_does(run):
    model, target, reference = network(0), network(1).bfloat16(), network(2).bfloat16()
    shardckpt.save(model, run)
    shardckpt.load(target, run)
    reference.load_state_dict(model.state_dict())
    assert_same(frozen(target), frozen(reference))


def test_autograd_notices_a_load_between_forward_and_backward(run):
    model = nn.Linear(2, 2)
    shardckpt.save(model, run)
    loss = model(torch.ones(1, 2, requires_grad=True)).sum()
    shardckpt.load(model, run)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
