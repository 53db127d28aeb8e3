"""Optimizers, schedulers, data loaders and generators: a resumed run equals the unbroken one."""

import random

import numpy as np
import pytest
import torch
from support.ranks import in_new_process
from support.trees import assert_same, frozen, network, state_dicts, take_step, training_state
from torch import nn, optim

import shardckpt


def train(run, stop, reverse, workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    model = network()
    random.seed(1)
    np.random.seed(2)
    data = StatefulDataLoader(torch.arange(120.0).view(20, 6) / 100, 4, shuffle=True, num_workers=workers)
    optimizer = optim.AdamW(model.parameters(), lr=0.1)
    scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20)
    noise = torch.Generator().manual_seed(3)
    entries = [("model", model), ("optimizer", optimizer), ("scheduler", scheduler), ("data", data), ("noise", noise)]
    state = dict(entries[::-1] if reverse else entries)
    step, log = shardckpt.resume(state, run), []
    while step < stop:
        for batch in data:
            target = random.random() + np.random.normal() + torch.rand(1, generator=noise)
            loss = (model(batch) - target).square().mean()
            log.append((loss.item(), optimizer.param_groups[0]["lr"]))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            step += 1
            shardckpt.save(state, run, step=step, keep=1)
            if step == stop:
                break
    return log


@pytest.mark.slow
@pytest.mark.parametrize("pause, reverse, workers", [(3, False, 0), (3, True, 0), (5, False, 0), (3, False, 1)])
def test_a_new_process_continues_bit_for_bit(tmp_path, pause, reverse, workers):
    pytest.importorskip("torchdata")
    unbroken = in_new_process(train, tmp_path / "unbroken", 12, False, workers)
    first = in_new_process(train, tmp_path / "broken", pause, False, workers)
    assert first + in_new_process(train, tmp_path / "broken", 12, reverse, workers) == unbroken


def test_load_leaves_the_generators_alone_and_resume_restores_them(run):
    def draw():
        return random.random(), np.random.rand(), torch.rand(1).item()

    state = {"x": 1, "own": [random.Random(1), np.random.default_rng(2), np.random.RandomState(3)]}
    shardckpt.save(state, run, step=1)
    expected, own = draw(), [generator.random() for generator in state["own"]]
    shardckpt.load(state, run)
    assert draw() != expected and [generator.random() for generator in state["own"]] == own
    shardckpt.resume(state, run)
    assert draw() == expected


def test_a_grad_scaler_needs_no_dummy_step(run):
    scaler = torch.amp.GradScaler("cpu", init_scale=123.0, growth_interval=7)
    state = training_state(steps=0)
    scaler.scale(state["model"](torch.randn(4, 6)).sum()).backward()
    scaler.step(state["optimizer"])
    scaler.update()
    shardckpt.save({"scaler": scaler}, run)
    fresh = torch.amp.GradScaler("cpu")
    shardckpt.load({"scaler": fresh}, run)
    assert fresh.state_dict() == scaler.state_dict() and fresh.get_scale() == 123.0


@pytest.mark.parametrize("hooked", [False, True])
def test_fp32_moments_of_a_bf16_parameter_keep_their_bits(run, hooked):
    def build():
        model = nn.Linear(3, 3, bias=False).bfloat16()
        return {"model": model, "optimizer": optim.AdamW(model.parameters())}

    saved, target = build(), build()
    moments = {"step": torch.tensor(5.0), "exp_avg": torch.randn(3, 3), "exp_avg_sq": torch.rand(3, 3)}
    saved["optimizer"].state[saved["model"].weight] = moments
    if hooked:
        target["optimizer"].register_load_state_dict_post_hook(lambda _: None)
    shardckpt.save(saved, run)
    shardckpt.load(target, run)
    assert_same(target["optimizer"].state[target["model"].weight], moments)


def test_state_and_learning_rates_follow_names_not_positions(run):
    def build(order):
        model = nn.ModuleDict({name: nn.Linear(3, 3) for name in order})
        optimizer = optim.AdamW([{"params": model[name].parameters(), "lr": at + 1} for at, name in enumerate(order)])
        return {
            "model": model,
            "optimizer": optimizer,
            "scheduler": optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1),
        }

    saved, target = build("ab"), build("ba")
    sum(parameter.square().sum() for parameter in saved["model"].parameters()).backward()
    saved["optimizer"].step()
    shardckpt.save(saved, run)
    shardckpt.load(target, run)
    for name, parameter in saved["model"].named_parameters():
        assert_same(target["optimizer"].state[target["model"].get_parameter(name)], saved["optimizer"].state[parameter])
    target["scheduler"].step()
    assert [group["lr"] for group in target["optimizer"].param_groups] == [2, 1]


@pytest.mark.parametrize("has_stepped", [False, True])
def test_saved_state_returns_and_absent_state_stays_absent(run, has_stepped):
    def build():
        model = nn.ParameterDict({name: torch.randn(3) for name in ("trained", "later_frozen", "unused")})
        return {"model": model, "optimizer": optim.Adam(model.parameters())}

    def step(state, *names):
        state["optimizer"].zero_grad()
        sum(state["model"][name].sum() for name in names).backward()
        state["optimizer"].step()

    saved, target = build(), build()
    step(saved, "trained", "later_frozen")
    saved["model"]["later_frozen"].requires_grad_(False)
    step(saved, "trained")
    if has_stepped:
        step(target, "unused", "trained")
    target["model"]["later_frozen"].requires_grad_(False)
    shardckpt.save(saved, run)
    shardckpt.load(target, run)
    assert_same(state_dicts(target), state_dicts(saved))
    assert target["model"]["unused"] not in target["optimizer"].state


@pytest.mark.parametrize(
    "name",
    [
        "SGD",
        "Adam",
        "Adafactor",
        "Adagrad",
        "Adadelta",
        "Adamax",
        "ASGD",
        "NAdam",
        "RAdam",
        "RMSprop",
        "Rprop",
        "LBFGS",
    ],
)
def test_each_torch_optimizer_continues_exactly(run, name):
    def build(seed):
        model = network(seed)
        options = {"SGD": {"momentum": 0.9}, "Adam": {"amsgrad": True, "fused": True}, "LBFGS": {"max_iter": 2}}
        return {"model": model, "optimizer": getattr(optim, name)(model.parameters(), **options.get(name, {}))}

    def steps(state):
        def loss():
            state["optimizer"].zero_grad()
            value = state["model"](torch.randn(4, 6)).square().mean()
            value.backward()
            return value

        return [state["optimizer"].step(loss).item() for _ in range(3)]

    saved = build(0)
    steps(saved)
    shardckpt.save(saved, run, step=3)
    expected, target = steps(saved), build(1)
    shardckpt.resume(target, run)
    assert steps(target) == expected
    assert_same(frozen(target["model"]), frozen(saved["model"]))


def test_an_optimizer_made_on_the_meta_device_trains_the_loaded_model(run):
    saved = training_state()
    shardckpt.save(saved, run, step=2)
    take_step(**saved)
    with torch.device("meta"):
        target = training_state(steps=0, device="meta")
    shardckpt.resume(target, run)
    take_step(**target)
    assert_same(state_dicts(target), state_dicts(saved))


def test_an_optimizer_without_its_model_is_matched_by_position(run):
    saved, target = training_state(0), training_state(1)
    shardckpt.save({"optimizer": saved["optimizer"]}, run)
    shardckpt.load({"optimizer": target["optimizer"]}, run)
    assert_same(frozen(target["optimizer"]), frozen(saved["optimizer"]))
    other = optim.AdamW([nn.Parameter(torch.ones(1)) for _ in range(6)])
    with pytest.raises(shardckpt.MismatchError, match="shape"):
        shardckpt.load({"optimizer": other}, run)


class Averager:
    def __init__(self, values):
        self.values = values

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = state["values"]


def test_any_object_with_a_state_dict(run):
    shardckpt.save({"nested": [Averager([torch.ones(2), 3])]}, run)
    target = Averager(None)
    shardckpt.load({"nested": [target]}, run)
    assert_same(target.values, [torch.ones(2), 3])
