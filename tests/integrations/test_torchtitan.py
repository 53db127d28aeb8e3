"""torchtitan's real manager, optimizers and scheduler, on FSDP2."""

import os
import shutil
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from support.files import flip, names, shards
from support.ranks import on_ranks
from support.runs import steps
from support.setups import whole
from support.trees import assert_same
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardckpt

checkpointer = pytest.importorskip("torchtitan.components.checkpointer")
from torchtitan.components import optim  # noqa: E402
from torchtitan.config import Function  # noqa: E402

from shardckpt.integrations.torchtitan import CheckpointManager  # noqa: E402

pytestmark = pytest.mark.slow


class Progress(dict):
    state_dict, load_state_dict = dict.copy, dict.update


class Job:
    def __init__(self, seed, folder, kind=CheckpointManager, **config):
        torch.manual_seed(seed)
        layers = torch.nn.Sequential(torch.nn.Linear(5, 9), torch.nn.Linear(9, 1))
        self.model = fully_shard(layers, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        adamw = optim.OptimizersContainer.Config(optimizers=[optim.AdamW.Config(pattern=".*")])
        self.optimizers = adamw.build(model_parts=[self.model])
        warmup = optim.LRSchedulersContainer.Config(warmup_steps=8)
        self.schedulers, self.progress = warmup.build(optimizers=self.optimizers, training_steps=20), Progress(step=0)
        self.manager = kind.Config(**{"folder": str(folder), "interval": 1, "keep_latest_k": 2, **config}).build(
            model_parts=[self.model],
            optimizers=self.optimizers,
            lr_schedulers=self.schedulers,
            ema=None,
            sd_adapter=None,
            extra_states={"train_state": self.progress},
        )

    def train(self, until, is_last=False):
        states = {}
        for step in range(self.progress["step"] + 1, until + 1):
            self.model(torch.linspace(0, step, 10).view(2, 5)).square().mean().backward()
            self.optimizers.step()
            self.optimizers.zero_grad()
            self.schedulers.step()
            self.progress["step"] = step
            self.manager.save(step, last_step=is_last and step == until)
            states[step] = self.state()
        self.manager.close()
        return states

    def state(self):
        (optimizer,) = self.optimizers
        moments = [{name: whole(x) for name, x in optimizer.state.get(p, {}).items()} for p in self.model.parameters()]
        weights = [whole(parameter) for parameter in self.model.parameters()]
        return [weights, moments, optimizer.param_groups[0]["lr"], dict(self.progress)]

    def loaded(self, step=-1):
        assert self.manager.load(step)
        return self


def first(folder):
    expected = Job(0, folder / "stock", checkpointer.CheckpointManager).train(5)
    for mode in ("disabled", "async"):
        assert not (job := Job(0, folder / mode, async_mode=mode)).manager.load()
        job.train(3)
        assert_same(Job(1, folder / mode, async_mode=mode).loaded().train(5)[5], expected[5])
    Job(0, folder / "switched", checkpointer.CheckpointManager).train(2)
    Job(1, folder / "switched").loaded().train(4)
    assert_same(Job(2, folder / "switched").loaded().state(), expected[4])
    assert_same(Job(2, folder / "switched").loaded(2).state(), expected[2])
    exempt = Function.Config(fn=lambda step: step == 1)
    Job(0, folder / "final", purge_exempt=exempt, export_dtype="bfloat16", save_options={"compress": True}).train(
        4, True
    )
    return expected


def second(folder, expected):
    run = folder / "async"
    assert_same(Job(1, run).loaded().state(), expected[5])
    assert_same(Job(1, run).loaded(4).state(), expected[4])
    with pytest.raises(FileNotFoundError):
        Job(1, run).loaded(3)
    started = Job(1, folder / "new", initial_load_path=str(run)).loaded()
    assert_same([started.state()[0], started.progress["step"]], [expected[5][0], 0])
    flip(shards(run / "step-00000005")[0])
    assert_same(Job(1, run).loaded().state(), expected[4])
    for step in (4, 5):
        os.remove(run / f"step-0000000{step}/manifest")
    with pytest.raises(CheckpointException, match="manifest is missing"):
        Job(1, run).loaded()
    options = {"fallback": folder / "spare"}
    with patch("shardckpt.run.space.is_short", lambda place, _: place.name == "lost"):
        Job(0, folder / "lost", save_options=options).train(1)
    shutil.rmtree(folder / "lost")
    assert Job(1, folder / "lost", save_options=options).loaded().progress["step"] == 1
    with pytest.raises(TypeError, match="'kept'"):
        Job(0, run, save_options={"kept": 1})


def test_resumes_as_torchtitan_does(tmp_path):
    expected = on_ranks(2, first, tmp_path)[0]
    assert steps(tmp_path / "disabled") == steps(tmp_path / "async") == [4, 5]
    assert names(tmp_path / "switched") == ["step-00000003", "step-00000004", "step-1", "step-2"]
    assert steps(tmp_path / "final") == [1, 3, 4]
    assert_same(list(shardckpt.read(tmp_path / "final").values()), [weight.bfloat16() for weight in expected[4][0]])
    on_ranks(1, second, tmp_path, expected)
