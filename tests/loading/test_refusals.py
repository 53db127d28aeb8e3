"""Loads that could only give a wrong state."""

import dataclasses
import enum
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.ranks import on_ranks
from support.trees import assert_same, frozen, network, state_dicts, take_step, training_state
from torch import nn, optim

import shardckpt
from shardckpt.integrations.dcp import Reader

CALLS = pytest.mark.parametrize("call", [shardckpt.load, shardckpt.resume])


def with_buffer(tensor, has_hook=False):
    module = nn.Linear(2, 2)
    module.register_buffer("value", tensor)
    if has_hook:
        module.register_load_state_dict_pre_hook(lambda *_: None)
    return module


RUINOUS = [
    ([1.0, 0.75], torch.float32, torch.int64),
    ([float("nan")], torch.float32, torch.int32),
    ([300], torch.int64, torch.int8),
    ([-1], torch.int8, torch.uint8),
    ([2], torch.uint8, torch.bool),
    ([1001], torch.int64, torch.bfloat16),
    ([2**53 + 1], torch.int64, torch.float64),
    ([float("nan"), float("-inf"), 1e5], torch.float32, torch.float16),
    ([-3.4e38], torch.float32, torch.bfloat16),
    ([1e300], torch.float64, torch.float32),
    ([1000.0], torch.bfloat16, torch.float8_e4m3fn),
    ([1e300j], torch.complex128, torch.complex64),
]
HARMLESS = [
    ([0.1, 65510.0, 1e-30, float("-inf"), float("nan")], torch.float32, torch.float16),
    ([0.0, 1.0], torch.float32, torch.bool),
    ([-3.0], torch.float32, torch.int8),
    ([-128, 127], torch.int64, torch.int8),
    ([256], torch.int64, torch.bfloat16),
    ([1.5], torch.float8_e4m3fn, torch.bfloat16),
]


@pytest.mark.parametrize("call, has_hook", [(shardckpt.load, False), (shardckpt.resume, False), (shardckpt.load, True)])
@pytest.mark.parametrize("values, saved, live", RUINOUS, ids=str)
def test_a_cast_that_changes_a_value_in_kind_is_refused(run, call, has_hook, values, saved, live):
    shardckpt.save(with_buffer(torch.tensor(values, dtype=saved)), run, step=1)
    before = frozen(model := with_buffer(torch.zeros(len(values), dtype=live), has_hook))
    with pytest.raises(shardckpt.MismatchError, match="(?s)model.value: .* does not fit.*Nothing was changed"):
        call(model, run, strict=False)
    assert_same(frozen(model), before)


@pytest.mark.parametrize("values, saved, live", HARMLESS, ids=str)
def test_any_other_cast_is_that_of_load_state_dict(run, values, saved, live):
    shardckpt.save(source := with_buffer(torch.tensor(values).to(saved)), run)
    ours, theirs = (with_buffer(torch.zeros(len(values), dtype=live)) for _ in range(2))
    shardckpt.load(ours, run)
    theirs.load_state_dict(source.state_dict())
    assert_same(frozen(ours), frozen(theirs))


def test_one_value_in_a_large_tensor_is_found_by_every_reader(run, monkeypatch, small_shards):
    monkeypatch.setattr("shardckpt.loading.plan.reads._QUICK_TO_READ_TWICE", 0)
    values = torch.ones(1000, 1000)
    values[777, 123] = 1e6
    shardckpt.save({"w": values}, run, step=1)
    for call in (shardckpt.load, shardckpt.resume):
        with pytest.raises(shardckpt.MismatchError, match="1000000 does not fit"):
            call({"w": values.half()}, run)
    with pytest.raises(shardckpt.MismatchError, match="1000000 does not fit"):
        shardckpt.read(run, dtype="fp16")
    with pytest.raises(dcp.CheckpointException, match="1000000 does not fit"):
        dcp.load({"w": values.half()}, storage_reader=Reader(run), no_dist=True)


@pytest.mark.parametrize("codes", [torch.float8_e4m3fn, torch.int8, torch.uint8])
@pytest.mark.parametrize("scale", ["weight_scale", "weight_scale_inv", "SCB", "weight.absmax"])
@pytest.mark.parametrize("target", [nn.Sequential, lambda layer: nn.Sequential(layer).state_dict()])
def test_codes_are_not_loaded_without_their_scales(run, codes, scale, target):
    shardckpt.save({"model": {"0.weight": torch.ones(2, 2).to(codes), f"0.{scale}": torch.tensor(0.1)}}, run)
    with pytest.raises(shardckpt.MismatchError, match="model.0.weight: quantized codes"):
        shardckpt.load({"model": target(nn.Linear(2, 2, bias=False))}, run, strict=False)


def test_plain_weights_do_not_become_codes(run):
    def quantized(value):
        layer = nn.Module()
        layer.register_buffer("weight", torch.full((2, 2), value).to(torch.float8_e4m3fn))
        layer.register_buffer("weight_scale", torch.tensor(value))
        return layer

    shardckpt.save(nn.Linear(2, 2, bias=False), run, step=1)
    shardckpt.save(quantized(2.0), run, step=2)
    with pytest.raises(shardckpt.MismatchError, match="quantized codes in the target"):
        shardckpt.load(quantized(1.0), run, step=1, strict=False)
    shardckpt.load(layer := quantized(1.0), run)
    assert_same(frozen(layer), frozen(quantized(2.0)))


def test_resume_refuses_a_state_dict_and_load_fills_one(run):
    def job(steps):
        state = training_state(steps=steps)
        scheduler = optim.lr_scheduler.StepLR(state["optimizer"], 1)
        for _ in range(steps):
            scheduler.step()
        return {**state, "scheduler": scheduler, "scaler": torch.amp.GradScaler("cpu", 2.0**steps)}

    shardckpt.save({"job": state_dicts(saved := job(2))}, run, step=2)
    for name in ("optimizer", "scheduler", "scaler"):
        with pytest.raises(shardckpt.MismatchError, match=rf"job.{name}: the state_dict\(\) of"):
            shardckpt.resume({"job": {name: job(0)[name].state_dict()}}, run)
    new = job(0)
    states = {name: each.state_dict() for name, each in new.items()}
    shardckpt.load({"job": states}, run)
    for name, each in new.items():
        each.load_state_dict(states[name])
    assert_same(state_dicts(new), state_dicts(saved))


def test_a_module_s_state_dict_is_the_module(run):
    shardckpt.save({"model": (saved := network(1))}, run, step=1)
    shardckpt.resume({"model": (model := network(2)).state_dict()}, run)
    assert_same(frozen(model), frozen(saved))


@pytest.mark.parametrize(
    "weights",
    [
        lambda state: {f"encoder.{name}": each for name, each in state.items()},
        lambda state: {"encoder": dict(state)},
        lambda state: {**state, "gain": torch.ones(2)},
        lambda state: {**state, "weight": nn.Linear(3, 2).weight.detach(), "bias": state["weight"]},
    ],
)
def test_a_dict_of_weights_is_loaded_whole_or_not_at_all(run, weights):
    shardckpt.save({"model": nn.Linear(2, 2)}, run)
    before = frozen(model := nn.Linear(2, 2))
    with pytest.raises(shardckpt.MismatchError):
        shardckpt.load({"model": weights(model.state_dict())}, run)
    assert_same(frozen(model), before)


@pytest.mark.parametrize("skip", ["model.O", "modle", "model.0.weights", "optimizer.stat"])
def test_a_skip_that_matches_nothing_is_refused(run, skip):
    shardckpt.save(training_state(), run)
    with pytest.raises(shardckpt.MismatchError, match=f"{skip}: named in skip="):
        shardckpt.load(training_state(), run, skip=["model.3", skip], strict=False)


def test_a_skip_may_name_what_one_side_has_or_what_is_skipped_anyway(run):
    shardckpt.save({**training_state(), "old": {"a": 1}}, run)
    skip = ["model", "model.0", "model.2", "model.3.bias", "old.a", "new", "new.b"]
    assert shardckpt.load({**training_state(), "new": {"b": 1}, "optimizer": None}, run, skip=skip).skipped


def skip_on_one_stage(run):
    stage = {"model": nn.ModuleDict({f"layer{dist.get_rank()}": nn.Linear(2, 2)})}
    shardckpt.save(stage, run)
    stage["model"].update({"head": nn.Linear(2, 2)} if dist.get_rank() else {})
    shardckpt.load(stage, run, skip=["model.head"])
    with pytest.raises(shardckpt.MismatchError, match="model.tail: named in skip="):
        shardckpt.load(stage, run, skip=["model.head", "model.tail"])


def test_on_several_ranks_a_skip_has_to_match_on_one(run):
    on_ranks(2, skip_on_one_stage, run)


class Clipping(optim.AdamW):
    pass


class Lion(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "betas": (0.9, 0.99), "weight_decay": 0.0})


def with_optimizer(kind, steps=0):
    model = network()
    optimizer = kind(model.parameters())
    for _ in range(steps):
        take_step(model, optimizer)
    return {"model": model, "optimizer": optimizer}


@pytest.mark.parametrize(
    "saved, live",
    [
        *((optim.AdamW, other) for other in (optim.SGD, optim.Adamax, optim.NAdam, optim.RMSprop, Lion)),
        *((other, optim.Adam) for other in (optim.SGD, optim.Adamax, optim.NAdam, optim.Adagrad)),
    ],
)
def test_another_algorithm_s_state_is_refused(run, saved, live):
    shardckpt.save(with_optimizer(saved, 1), run)
    with pytest.raises(shardckpt.MismatchError, match=r"cannot use. To start afresh, pass skip=\['optimizer'\]"):
        shardckpt.load(with_optimizer(live), run)
    shardckpt.load(target := with_optimizer(live), run, skip=["optimizer"])
    assert_same(frozen(target["optimizer"]), frozen(with_optimizer(live)["optimizer"]))


@pytest.mark.parametrize("saved, live", [(optim.Adam, optim.AdamW), (optim.AdamW, Clipping), (Clipping, optim.AdamW)])
def test_the_same_algorithm_s_state_loads_as_with_load_state_dict(run, saved, live):
    shardckpt.save(source := with_optimizer(saved, 1), run)
    shardckpt.load(ours := with_optimizer(live), run)
    (theirs := with_optimizer(live)["optimizer"]).load_state_dict(source["optimizer"].state_dict())
    assert_same(frozen(ours["optimizer"]), frozen(theirs))


@CALLS
@pytest.mark.parametrize("base", [enum.Enum, enum.IntEnum, enum.Flag])
def test_an_enum_comes_back_by_its_name(run, call, base):
    shardckpt.save({"phase": base("Phase", "WARM DECAY").DECAY}, run, step=1)
    call(target := {"phase": (longer := base("Phase", "WARM STABLE DECAY")).WARM}, run)
    assert target["phase"] is longer.DECAY
    with pytest.raises(shardckpt.MismatchError, match="Phase has no member DECAY"):
        call({"phase": base("Phase", "WARM ANNEAL").WARM}, run)


class Outer:
    @dataclasses.dataclass(frozen=True, slots=True)
    class Best:
        loss: float
        weights: torch.Tensor | None = None


class Point(NamedTuple):
    x: int


class Rights(enum.Flag):
    READ, WRITE = 1, 2


@dataclasses.dataclass
class Opening:
    path: str

    def __setstate__(self, state):
        raise AssertionError("never run")


@CALLS
def test_an_empty_slot_takes_an_object_of_an_imported_class(run, call):
    saved = {"best": Outer.Best(0.5), "history": [Outer.Best(1.0), Point(1), {"a": Rights.READ | Rights.WRITE}]}
    shardckpt.save(saved, run, step=1)
    call(target := {"best": None, "history": []}, run)
    assert target == saved and type(target["history"][1]) is Point
    assert isinstance(shardckpt.read(run)["best"], shardckpt.ForeignObject)


@CALLS
@pytest.mark.parametrize("value", [Opening("a"), dataclasses.make_dataclass("Gone", ["a"])(1)])
def test_and_refuses_any_other(run, call, value):
    shardckpt.save({"model": network(1), "history": [value]}, run, step=1)
    with pytest.raises(shardckpt.MismatchError, match=r"(?s)history.0: .*read\(\).*Nothing was changed"):
        call(target := {"model": network(2), "history": []}, run)
    assert_same(frozen(target["model"]), frozen(network(2)))


def test_a_dataclass_s_new_fields_take_their_defaults_or_are_refused(run, monkeypatch):
    def define(*fields):
        kind = dataclasses.make_dataclass("Record", ["loss", *fields])
        kind.__module__ = __name__
        monkeypatch.setitem(globals(), "Record", kind)
        return kind

    shardckpt.save({"history": [define()(0.5)]}, run)
    longer = define(("notes", list, dataclasses.field(default_factory=list)))
    shardckpt.load(target := {"history": []}, run)
    assert target["history"] == [longer(0.5, [])]
    define("epoch")
    with pytest.raises(shardckpt.MismatchError, match="lacks the field epoch"):
        shardckpt.load({"history": []}, run)


def test_another_library_s_optimizer_of_the_same_name_is_refused(run):
    theirs = pytest.importorskip("transformers.optimization").Adafactor
    for saved, live in ((optim.Adafactor, theirs), (theirs, optim.Adafactor)):
        shardckpt.save(with_optimizer(saved, 1), run)
        with pytest.raises(shardckpt.MismatchError, match="cannot use"):
            shardckpt.load(with_optimizer(live), run)


def test_resume_refuses_a_state_dict_whose_tensors_are_not_the_module_s(run):
    shardckpt.save({"model": nn.Linear(2, 2)}, run, step=1)
    with pytest.raises(shardckpt.MismatchError, match="offloaded or on the meta device"):
        shardckpt.resume({"model": nn.Linear(2, 2, device="meta").state_dict()}, run)


def test_a_snapshot_beside_its_optimizer_and_metrics_that_came_later_are_plain_data(run):
    def job(steps, metrics):
        state = with_optimizer(optim.Adam, steps)
        return {**state, "best": {"optimizer": frozen(state["optimizer"])}, "metrics": metrics}

    shardckpt.save(saved := job(1, {}), run, step=1)
    assert shardckpt.resume(target := job(0, {"loss": torch.tensor(0.5)}), run) == 1
    assert_same([target["best"], target["metrics"]], [saved["best"], {}])
