"""A run that turns to NaN or Inf keeps its last finite checkpoint, and goes on from there."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.ranks import on_ranks
from support.runs import rewrite_manifest, steps
from support.setups import build
from support.trees import take_step, training_state
from torch import nn

import shardckpt
from shardckpt.format.dtypes import DTYPES
from shardckpt.format.manifest import Use
from shardckpt.integrations.dcp import Writer
from shardckpt.shards.writing.non_finite import Scan, Stretch

NAN, INF = float("nan"), float("inf")
NARROW = [name for name in DTYPES if "float8" in name or name.endswith("float16")]


def marks(run):
    return {each.step: each.nan for each in shardckpt.checkpoints(run)}


def found_in(tensors):
    """For each that is not finite, whether it has NaN."""
    data, stretches = bytearray(), []
    for at, tensor in enumerate(tensors):
        start, dtype = len(data), str(tensor.dtype).removeprefix("torch.")
        data += tensor.reshape(-1).view(torch.uint8).numpy().tobytes()
        stretches.append(Stretch(str(at), Use.WEIGHT, dtype, start, len(data)))
    return {int(each.name): each.has_nan for each in Scan(stretches).findings(memoryview(data))}


@pytest.mark.parametrize("name", [name for name in NARROW if hasattr(torch, name)])
def test_F1_the_scan_agrees_with_torch_on_every_bit_pattern(name):
    dtype = getattr(torch, name)
    values = torch.arange(256**dtype.itemsize).to(torch.int16 if dtype.itemsize == 2 else torch.uint8).view(dtype)
    wide = values.float()
    assert found_in(values.split(1)) == {
        at: bool(wide[at].isnan()) for at in (~wide.isfinite()).nonzero()[:, 0].tolist()
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64, torch.complex128])
@pytest.mark.parametrize("place", [0, 1_048_576, -1])
def test_one_element_is_found_wherever_it_is(dtype, place):
    largest = torch.finfo(dtype).max
    tensors = [torch.zeros(1_100_000, dtype=dtype) for _ in range(6)]
    for tensor, value in zip(tensors, (largest, -largest, INF, -INF, NAN, -NAN), strict=True):
        tensor.view(dtype.to_real())[place] = value
    assert found_in([*tensors, torch.full((4,), -1)]) == {2: False, 3: False, 4: True, 5: True}


def diverging(run, save, dtype=torch.float32, **options):
    model = nn.Sequential(nn.Linear(4, 300), nn.Linear(300, 300)).to(dtype)
    for step in range(1, 6):
        if step == 3:
            model[1].weight.data[123, 45] = float("nan")
        save(model, run, step=step, keep=2, **options)
    shardckpt.wait()
    return model


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize("save", [shardckpt.save, shardckpt.save_async])
def test_nan_is_marked_and_the_last_good_checkpoint_stays(run, save, dtype, caplog):
    model = diverging(run, save, dtype, compress=dtype is torch.bfloat16)
    assert [(each.step, each.nan) for each in shardckpt.checkpoints(run)] == [(2, False), (4, True), (5, True)]
    assert caplog.text.count("saved with NaN or Inf in model.1.weight") == 3
    assert shardckpt.prune(run, keep=1) == [run / "step-00000004"]
    assert shardckpt.load(model, run).step == 5 and "The last good one is of step 2" in caplog.text
    assert shardckpt.resume(model, run) == 2 and "Going on from step 2" in caplog.text
    assert model[1].weight.isfinite().all() and shardckpt.resume(model, run, step=5) == 5


def nan_on_the_last_rank(kind, run):
    setup = build(kind, 0)
    weight = setup.module.up.weight.to_local() if kind == "fsdp" else setup.engine.module.up.weight.ds_tensor
    if torch.distributed.get_rank() == 1:
        weight.data.fill_(float("nan"))
    shardckpt.save(setup.target, run, metrics={"rank": torch.distributed.get_rank()})


@pytest.mark.parametrize("kind", ["fsdp", pytest.param("zero3+bf16", marks=pytest.mark.slow)])
def test_any_rank_s_nan_and_the_first_rank_s_metrics_are_recorded(run, kind):
    on_ranks(2, nan_on_the_last_rank, kind, run)
    assert [(each.nan, each.metrics) for each in shardckpt.checkpoints(run)] == [(True, {"rank": 0})]


def through_dcp(state, run, **options):
    dcp.save({name: each.state_dict() for name, each in state.items()}, storage_writer=Writer(run, **options))


def as_state_dicts(state, run, **options):
    shardckpt.save({name: each.state_dict() for name, each in state.items()}, run, **options)


@pytest.mark.parametrize("save", [shardckpt.save, as_state_dicts, through_dcp])
@pytest.mark.parametrize("part", ["weight", "moment"])
@pytest.mark.parametrize("value", [NAN, INF])
def test_every_way_of_saving_finds_it(run, save, part, value):
    state = training_state(0, steps=1)
    weight = next(state["model"].parameters())
    for step in range(1, 6):
        save(state, run, step=step, keep=2)
        if step == 2:
            (weight.data if part == "weight" else state["optimizer"].state[weight]["exp_avg_sq"]).view(-1)[-1] = value
    assert marks(run) == {2: False, 4: True, 5: True}
    assert shardckpt.resume(state, run) == 2


def test_moments_that_are_infinite_from_the_first_step_have_turned(run):
    shardckpt.save(state := training_state(0, steps=0), run, step=0)
    take_step(state["model"], state["optimizer"])
    next(iter(state["optimizer"].state.values()))["exp_avg_sq"].fill_(INF)
    shardckpt.save(state, run, step=1)
    assert marks(run) == {0: False, 1: True}


@pytest.mark.parametrize("save", [shardckpt.save, as_state_dicts])
def test_F2_a_buffer_keeps_the_last_finite_one_and_sets_no_run_back(run, save):
    state = {"model": nn.BatchNorm1d(4)}
    for step in range(1, 5):
        save(state, run, step=step, keep=1)
        state["model"](torch.full((2, 4), NAN))
    assert marks(run) == {1: False, 4: True} and shardckpt.resume(state, run) == 4


def test_inf_from_the_start_does_not_count_and_hides_nothing(run):
    state = {"model": nn.Linear(4, 4), "best": torch.tensor(INF)}
    state["model"].register_buffer("mask", torch.full((4, 4), -INF).triu(1))
    for step in (1, 2, 3):
        shardckpt.save(state, run, step=step, keep=2)
        state["later"] = torch.tensor(-INF)
    assert marks(run) == {2: False, 3: False}
    state["model"].mask[0, 0] = NAN
    shardckpt.save(state, run, step=4, keep=1)
    assert marks(run) == {3: False, 4: True}


def test_a_frozen_weight_that_turns_is_found_though_its_shard_is_usually_linked(run):
    model = nn.Linear(64, 64).requires_grad_(False)
    for step in (1, 2, 3, 4):
        shardckpt.save(model, run, step=step)
        model.weight[5, 5] = NAN if step >= 2 else model.weight[5, 5]
    assert marks(run) == {1: False, 2: False, 3: True, 4: True}


def test_a_run_that_went_back_prunes_what_had_diverged(run):
    model = diverging(run, shardckpt.save)
    for step in range(shardckpt.resume(model, run) + 1, 7):
        shardckpt.save(model, run, step=step, keep=2)
    assert marks(run) == {5: False, 6: False}


def test_a_run_without_a_finite_checkpoint_resumes_from_its_newest(run, caplog):
    (model := nn.Linear(2, 2)).weight.data.fill_(NAN)
    for step in (1, 2):
        shardckpt.save(model, run, step=step, keep=1)
    assert shardckpt.resume(model, run) == 2 and steps(run) == [2] and "was saved with NaN" in caplog.text


@pytest.mark.parametrize("save", [shardckpt.save, as_state_dicts])
def test_nan_that_was_always_there_hides_no_divergence(run, save):
    (model := nn.Linear(2, 2)).unused = nn.Parameter(torch.tensor(NAN), requires_grad=False)
    for step in range(1, 6):
        save({"model": model}, run, step=step, keep=2)
        model.weight.data *= NAN if step == 2 else 1
    assert steps(run) == [2, 4, 5] and shardckpt.resume({"model": model}, run) == 2


def test_an_inf_that_was_meant_is_accepted_by_resuming_from_it_by_name(run):
    shardckpt.save(model := nn.Linear(2, 2), run, step=1)
    model.bias.data[0] = -INF
    shardckpt.save(model, run, step=2)
    assert shardckpt.resume(model, run) == 1 and shardckpt.resume(model, run, step=2) == 2
    for step in (3, 4):
        shardckpt.save(model, run, step=step, keep=1)
        assert shardckpt.resume(model, run) == step and marks(run) == {step: False}


@pytest.mark.parametrize("has_turned", [False, True])
def test_after_a_checkpoint_of_1_1_its_values_tell_what_is_new(run, has_turned):
    (model := nn.Linear(2, 2)).register_buffer("mask", torch.tensor(-INF))
    path = shardckpt.save(model.state_dict(), run, step=1).path
    rewrite_manifest(path, lambda fields: [fields.pop(name) for name in ("saved_for", "infinite")])
    model.weight.data.fill_(INF if has_turned else 1)
    shardckpt.save(model.state_dict(), run, step=2)
    assert marks(run) == {1: False, 2: has_turned}
