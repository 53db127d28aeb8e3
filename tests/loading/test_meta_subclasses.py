"""Tensor subclasses that are built on the meta device, and get their memory from a load."""

import pytest
import torch
from support.subclasses import Doubled, Flattening, Passing, PassingAndFlattening, holding
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import shardckpt


def float8(values):
    from torchao.float8.float8_training_tensor import LinearMMConfig
    from torchao.float8.fsdp_utils import WeightWithDynamicFloat8CastTensor

    return WeightWithDynamicFloat8CastTensor(values, LinearMMConfig(), torch.float8_e4m3fn)


def int8(values):
    from torchao.prototype.quantized_training import Int8QuantizedTrainingLinearWeight

    return Int8QuantizedTrainingLinearWeight.from_float(values)


def two(values):
    return TwoTensor(values, values * 2)


def nested(values):
    return TwoTensor(two(values), two(values + 1))


def contents(tensor):
    if not hasattr(tensor, "__tensor_flatten__"):
        return tensor.tolist()
    return type(tensor), tensor.device, [contents(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0]]


def training(kind, device, has_hook=False):
    model = holding(kind(torch.arange(8.0, device=device).view(2, 4)))
    if has_hook:
        model.register_load_state_dict_pre_hook(lambda *_: None)
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), momentum=0.9)}


@pytest.mark.parametrize("has_hook", [False, True], ids=["filled", "hooked"])
@pytest.mark.parametrize("kind", [float8, int8, two, nested, PassingAndFlattening])
def test_a_subclass_comes_back_as_it_was_saved(run, kind, has_hook, caplog):
    saved, loaded = training(kind, "cpu"), training(kind, "meta", has_hook)
    saved["optimizer"].state[saved["model"]["weight"]]["momentum_buffer"] = torch.ones(2, 4)
    shardckpt.save(saved, run)
    weight = loaded["model"]["weight"]
    shardckpt.load(loaded, run)
    assert loaded["model"]["weight"] is weight and isinstance(weight, nn.Parameter) and weight.requires_grad
    assert contents(weight.detach()) == contents(saved["model"]["weight"])
    assert loaded["optimizer"].state[weight]["momentum_buffer"].tolist() == [[1] * 4] * 2
    assert "meta device" not in caplog.text


@pytest.mark.parametrize("kind", [float8, two])
def test_so_does_one_outside_a_module(run, kind):
    shardckpt.save(saved := {"alone": kind(torch.ones(2)), "listed": [kind(torch.zeros(3))]}, run)
    loaded = {"alone": kind(torch.ones(2, device="meta")), "listed": [kind(torch.ones(3, device="meta"))]}
    shardckpt.load(loaded, run)
    assert contents(loaded["alone"]) == contents(saved["alone"])
    assert contents(loaded["listed"][0]) == contents(saved["listed"][0])


@pytest.mark.parametrize("kind", [float8, Passing, PassingAndFlattening])
def test_a_wrapper_takes_a_plain_weight(run, kind):
    shardckpt.save(holding(torch.arange(4.0)), run)
    shardckpt.load(model := holding(empty := kind(torch.empty(4, device="meta"))), run)
    assert type(model["weight"]) is type(empty)
    assert torch.zeros(4).copy_(model["weight"]).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("kind", [Doubled, Flattening])
def test_a_class_that_cannot_be_kept_is_refused(run, kind):
    shardckpt.save(holding(torch.arange(4.0)), run)
    with pytest.raises(shardckpt.MismatchError, match=f"{kind.__name__} would leave the meta device as"):
        shardckpt.load(model := holding(kind(torch.empty(4, device="meta"))), run)
    assert type(model["weight"]) is kind


def test_a_subclass_of_parameter_keeps_its_class(run):
    class Marked(torch.nn.Parameter):
        pass

    shardckpt.save(holding(torch.arange(4.0)), run)
    shardckpt.load(model := torch.nn.ParameterDict({"weight": Marked(torch.empty(4, device="meta"))}), run)
    assert type(model["weight"]) is Marked and model["weight"].tolist() == [0, 1, 2, 3]


def test_inner_tensors_are_refused_where_the_class_cannot_be_kept(run):
    shardckpt.save(holding(Flattening(torch.ones(4))), run)
    with pytest.raises(shardckpt.MismatchError, match="needs __tensor_unflatten__"):
        shardckpt.load(model := holding(Flattening(torch.ones(4, device="meta"))), run)
    assert type(model["weight"]) is Flattening and model["weight"].half_of_it.is_meta


@pytest.mark.filterwarnings("ignore:.*MaskedTensor")
@pytest.mark.filterwarnings("ignore:empty_like is not implemented")
def test_a_class_that_cannot_get_memory_is_refused_by_name(run):
    shardckpt.save(holding(torch.ones(2)), run)
    masked = torch.masked.MaskedTensor(torch.ones(2, device="meta"), torch.ones(2, dtype=torch.bool, device="meta"))
    with pytest.raises(shardckpt.UnsupportedError, match="MaskedTensor cannot leave the meta device"):
        shardckpt.load(holding(masked), run)


def test_an_inner_tensor_that_the_target_holds_too_stays_shared(run):
    def sharing(device):
        inner = torch.arange(4.0, device=device)
        return {"inner": inner, "outer": TwoTensor(inner, inner + 1)}

    shardckpt.save(sharing("cpu"), run)
    shardckpt.load(loaded := sharing("meta"), run)
    assert loaded["outer"].a.data_ptr() == loaded["inner"].data_ptr()
    assert (loaded["outer"].a.tolist(), loaded["outer"].b.tolist()) == ([0, 1, 2, 3], [1, 2, 3, 4])


class NamingItsDevice(PassingAndFlattening):
    def __tensor_flatten__(self):
        return ["inner"], self.device

    @staticmethod
    def __tensor_unflatten__(parts, device, size, stride):
        return NamingItsDevice(parts["inner"].to(device))


class MakingItsParent(PassingAndFlattening):
    @staticmethod
    def __tensor_unflatten__(parts, context, size, stride):
        return PassingAndFlattening(parts["inner"])


class TakingTwoArguments(PassingAndFlattening):
    @staticmethod
    def __tensor_unflatten__(parts, context):
        return TakingTwoArguments(parts["inner"])


class NeverCompiled(PassingAndFlattening):
    @staticmethod
    def __tensor_unflatten__(parts, context, size, stride):
        raise RuntimeError("torch.compile is not supported")


def test_a_hook_gets_a_clone_where_unflatten_raises(run):
    shardckpt.save(holding(NeverCompiled(torch.ones(2, 4))), run)
    shardckpt.load(model := training(NeverCompiled, "cpu", has_hook=True)["model"], run)
    assert model["weight"].inner.tolist() == [[1] * 4] * 2


@pytest.mark.parametrize("has_hook", [False, True], ids=["filled", "hooked"])
@pytest.mark.parametrize("kind", [NamingItsDevice, MakingItsParent, TakingTwoArguments, NeverCompiled])
def test_empty_like_serves_where_unflatten_does_not(run, kind, has_hook):
    shardckpt.save(saved := training(torch.clone, "cpu")["model"], run)
    shardckpt.load(model := training(kind, "meta", has_hook)["model"], run)
    assert type(model["weight"]) is kind and torch.equal(model["weight"].inner, saved["weight"])


@pytest.mark.parametrize("kind", [torch.clone, Passing, float8])
def test_growth_through_a_hook_is_refused_since_the_new_part_has_no_values(run, kind):
    shardckpt.save(holding(torch.ones(1, 4)), run)
    with pytest.raises(shardckpt.MismatchError, match="model.weight: it is on the meta device, so its new part has no"):
        shardckpt.load(training(kind, "meta", has_hook=True)["model"], run, resize=["model.weight"])


def test_nf4_loads_through_a_hook_and_is_refused_on_the_meta_device(run):
    from torchao.quantization import to_nf4

    def hooked(device, *block_sizes):
        weight = to_nf4(torch.randn(128, 128, device=device), *block_sizes)
        model = nn.ParameterDict({"weight": nn.Parameter(weight, requires_grad=False)})
        model.register_load_state_dict_pre_hook(lambda *_: None)
        return model

    for block_sizes in ((16, 4), ()):
        shardckpt.save(saved := hooked("cpu", *block_sizes), run)
        shardckpt.load(loaded := hooked("cpu", *block_sizes), run)
        assert contents(loaded["weight"]) == contents(saved["weight"])
    with pytest.raises(shardckpt.MismatchError, match="build it off the meta device"):
        shardckpt.load(hooked("meta"), run)
