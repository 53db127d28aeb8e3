"""Whatever continues bit for bit after torch.save and load_state_dict does so after save and resume."""

import contextlib
import importlib
import inspect
import io
import random
import sys
import types
from functools import partial
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from support.trees import assert_same
from torch import nn
from torch.optim import lr_scheduler, swa_utils

import shardckpt

pytestmark = pytest.mark.filterwarnings("ignore")
BATCH = torch.linspace(-1, 1, 256).view(4, 64)


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 8))


def train(state, steps):
    model, optimizer, scheduler = state["model"], state["optimizer"], state.get("scheduler")
    needs_graph = "num_samples" in vars(optimizer) or "update_period" in vars(optimizer)

    def loss():
        optimizer.zero_grad()
        value = model(BATCH).square().mean()
        value.backward(create_graph=needs_graph)
        return value

    getattr(optimizer, "train", lambda: None)()
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(steps)
    rates = []
    for _ in range(steps):
        value = loss()
        optimizer.step(loss) if isinstance(optimizer, torch.optim.LBFGS) else optimizer.step()
        if scheduler:
            scheduler.step(*[value.item()] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
            rates.append(optimizer.param_groups[0]["lr"])
    return [parameter.detach().clone() for parameter in model.parameters()], rates


def after_torch_save(make):
    """How the run goes on, or None where torch.save does not give that either."""
    try:
        first, second, file = make(0), make(1), io.BytesIO()
        train(first, 3)
        torch.save({key: item.state_dict() for key, item in first.items()}, file)
        for key, saved in torch.load(io.BytesIO(file.getvalue()), weights_only=False).items():
            second[key].load_state_dict(saved)
        expected = train(first, 8)
        assert_same(train(second, 8), expected)
    except Exception:
        return None
    return expected


def sweep(makers, root):
    """Returns how many torch.save resumes."""
    wrong, count = {}, 0
    for name, make in makers.items():
        if (expected := after_torch_save(make)) is None:
            continue
        count += 1
        try:
            train(saved := make(0), 3)
            shardckpt.save(saved, root / name, step=3)
            fresh = make(1)
            assert shardckpt.resume(fresh, root / name) == 3
            assert_same(train(fresh, 8), expected)
            if rolls_back(make, expected):
                shardckpt.resume(fresh, root / name)
                assert_same(train(fresh, 8), expected, "rolled back")
        except Exception as error:
            wrong[name] = f"{type(error).__name__}: {error}"[:300]
    assert not wrong, "\n".join(f"{name}: {problem}" for name, problem in wrong.items())
    print(f"{count} of {len(makers)} resume exactly after torch.save, and all of those with shardckpt.")
    return count


def rolls_back(make, expected):
    train(state := make(0), 3)
    try:
        file = io.BytesIO()
        torch.save({key: item.state_dict() for key, item in state.items()}, file)
        train(state, 8)
        for key, saved in torch.load(io.BytesIO(file.getvalue()), weights_only=False).items():
            state[key].load_state_dict(saved)
        assert_same(train(state, 8), expected)
    except Exception:
        return False
    return True


def with_optimizer(build):
    def make(seed):
        model = network(seed)
        return {"model": model, "optimizer": build(model)}

    return make


def by_class(classes):
    def build(kind, model):
        options = {"momentum": 0.9} if kind is torch.optim.SGD else {}
        matrices = [parameter for parameter in model.parameters() if parameter.dim() == 2]
        for parameters in (list(model.parameters()), matrices, [{"params": matrices, "use_muon": True}], model):
            for more in ({"lr": 0.01}, {}, {"num_iterations": 20}, {"num_data": 4}):
                with contextlib.suppress(Exception):
                    return kind(parameters, **options, **more)
        return kind(torch.optim.AdamW(model.parameters(), lr=0.01))  # a wrapper

    return {name: with_optimizer(lambda model, kind=kind: build(kind, model)) for name, kind in classes.items()}


def optimizers_in(module):
    members = inspect.getmembers(module, inspect.isclass)
    return {name: kind for name, kind in members if issubclass(kind, torch.optim.Optimizer) and name != "Optimizer"}


@pytest.mark.slow
def test_torch_s_optimizers(tmp_path):
    assert sweep(by_class(optimizers_in(torch.optim)), tmp_path) >= 13


@pytest.mark.slow
def test_pytorch_optimizer_s(tmp_path):
    assert sweep(by_class(optimizers_in(pytest.importorskip("pytorch_optimizer"))), tmp_path) >= 110


@pytest.mark.slow
def test_bitsandbytes_optimizers(tmp_path):
    classes = optimizers_in(pytest.importorskip("bitsandbytes").optim)
    assert sweep(by_class({name: kind for name, kind in classes.items() if "Paged" not in name}), tmp_path) >= 10


@pytest.mark.slow
def test_torchao_s_optimizers(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    assert sweep(by_class(optimizers_in(pytest.importorskip("torchao.optim"))), tmp_path) >= 6


@pytest.mark.slow
def test_timm_s_optimizers(tmp_path, monkeypatch):
    if not (found := find_spec("timm")):
        pytest.skip("needs timm")
    # The package's own __init__ imports its models, which need torchvision.
    package, models = types.ModuleType("timm"), types.ModuleType("timm.models")
    package.__path__, models.group_parameters = found.submodule_search_locations, None
    for module in (package, models):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr(torch, "compile", lambda function=None, **_: function or (lambda inner: inner))
    assert sweep(by_class(optimizers_in(importlib.import_module("timm.optim"))), tmp_path) >= 20


class Halving:
    """LambdaLR saves the attributes of a callable object."""

    def __init__(self):
        self.factor = 1.0

    def __call__(self, _):
        self.factor /= 2
        return self.factor


def two_schedulers(optimizer):
    return [lr_scheduler.LinearLR(optimizer, total_iters=5), lr_scheduler.ExponentialLR(optimizer, 0.5)]


SCHEDULER_ARGUMENTS = {
    "LambdaLR": lambda o: (o, Halving()),
    "MultiplicativeLR": lambda o: (o, lambda _: 0.9),
    "StepLR": lambda o: (o, 2),
    "MultiStepLR": lambda o: (o, [2, 5]),
    "ExponentialLR": lambda o: (o, 0.5),
    "SequentialLR": lambda o: (o, two_schedulers(o), [5]),
    "ChainedScheduler": lambda o: (two_schedulers(o),),
    "CosineAnnealingLR": lambda o: (o, 7),
    "CosineAnnealingWarmRestarts": lambda o: (o, 2, 2),
    "ReduceLROnPlateau": lambda o: (o, "max", 0.5, 1),
    "CyclicLR": lambda o: (o, 0.001, 0.1, 2),
    "OneCycleLR": lambda o: (o, 0.1, 20),
    "SWALR": lambda o: (o, 0.001),
}


def test_torch_s_schedulers(tmp_path):
    def make(name, kind, seed):
        optimizer = torch.optim.SGD((model := network(seed)).parameters(), 0.01, 0.9)
        scheduler = kind(*SCHEDULER_ARGUMENTS.get(name, lambda o: (o,))(optimizer))
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    kinds = {name: getattr(lr_scheduler, name) for name in lr_scheduler.__all__ if name != "LRScheduler"}
    kinds["SWALR"] = swa_utils.SWALR
    assert sweep({name: partial(make, name, kind) for name, kind in kinds.items()}, tmp_path) == len(kinds)
