"""FSDP1 and ZeroRedundancyOptimizer on real ranks, against what torch itself gathers."""

from copy import deepcopy

import pytest
import torch
import torch.distributed as dist
from support.ranks import on_ranks
from support.trees import assert_same
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.optim import ZeroRedundancyOptimizer

import shardckpt

pytestmark = pytest.mark.slow
FSDP, Strategy = fsdp.FullyShardedDataParallel, fsdp.ShardingStrategy
KINDS = {
    "original": {"use_orig_params": True},
    "flat": {},
    "gradients only": {"use_orig_params": True, "sharding_strategy": Strategy.SHARD_GRAD_OP},
    "flat, gradients only": {"sharding_strategy": Strategy.SHARD_GRAD_OP},
    "unsharded": {"use_orig_params": True, "sharding_strategy": Strategy.NO_SHARD},
    "mixed precision": {"mixed_precision": fsdp.MixedPrecision(torch.bfloat16)},
    "zero": None,
    "plain": None,
}


class Net(nn.Module):
    """Its sizes are odd, so that shards are padded. It has a tie, a buffer, extra state and a channels-last weight."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 2, 2).to(memory_format=torch.channels_last)
        self.inner = checkpoint_wrapper(nn.Sequential(nn.Linear(8, 13), nn.Tanh(), nn.Linear(13, 7)))
        self.first, self.second = nn.Linear(7, 7), nn.Linear(7, 7)
        self.second.weight = self.first.weight
        self.register_buffer("shift", torch.randn(7))
        self.seed = torch.initial_seed()

    def get_extra_state(self):
        return self.seed

    def set_extra_state(self, seed):
        self.seed = seed

    def forward(self, x):
        return self.second(self.first(self.inner(self.conv(x).flatten(1)))) + self.shift


def build(kind, seed, optimizer=torch.optim.AdamW):
    torch.manual_seed(seed)
    model = Net()
    if KINDS[kind] is not None:
        policy = fsdp.wrap.ModuleWrapPolicy([nn.Sequential])
        model = FSDP(model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **KINDS[kind])
    if kind == "zero":
        stepper = ZeroRedundancyOptimizer(model.parameters(), optimizer, lr=0.01)
    else:
        stepper = optimizer(model.parameters(), lr=0.01)
    return {"optimizer": stepper, "model": model, "scheduler": torch.optim.lr_scheduler.ExponentialLR(stepper, 0.9)}


def train(state, steps):
    """Every rank has the same batch, so that the kinds without DDP stay in step."""
    losses = []
    for step in steps:
        loss = state["model"](torch.randn(4, 3, 3, 3, generator=torch.manual_seed(step))).square().mean()
        loss.backward()
        state["optimizer"].step(), state["optimizer"].zero_grad(), state["scheduler"].step()
        losses.append(loss.item())
    return losses


def gathered(state):
    model, optimizer = state["model"], state["optimizer"]
    if isinstance(model, FSDP):
        FSDP.set_state_dict_type(model, fsdp.StateDictType.FULL_STATE_DICT, None, fsdp.FullOptimStateDictConfig(False))
        moments = FSDP.optim_state_dict(model, optimizer)["state"]
    else:
        for rank in range(dist.get_world_size()) if isinstance(optimizer, ZeroRedundancyOptimizer) else [None]:
            if rank is not None:
                optimizer.consolidate_state_dict(rank)
            if rank is None or rank == dist.get_rank():
                by_position = optimizer.state_dict()["state"]
        names = [name.replace("_checkpoint_wrapped_module.", "") for name, _ in model.named_parameters()]
        moments = {names[at]: fields for at, fields in by_position.items()}
    moments = {name: dict(sorted(fields.items())) for name, fields in sorted(moments.items())}
    return deepcopy({"model": dict(sorted(model.state_dict().items())), "moments": moments})


def save_and_resume(folder):
    found = {}
    for kind in KINDS:
        train(first := build(kind, 0), range(3))
        with pytest.MonkeyPatch.context() as patch:
            for collective in ("all_gather", "all_gather_into_tensor", "broadcast"):
                patch.setattr(dist, collective, None)
            shardckpt.save(first, folder / kind, step=3)
        found[kind], losses = gathered(first), train(first, range(3, 6))
        with torch.no_grad():  # leaves a whole copy of the root unit behind
            first["model"](torch.ones(1, 3, 3, 3))
        for target in (build(kind, 1), first):
            assert shardckpt.resume(target, folder / kind) == 3
            assert train(target, range(3, 6)) == losses, kind
        shardckpt.save(target, folder / "again" / kind)  # the ranks still agree on the steps
    return found


def load_each_into_each(folder, expected):
    for source in ("original", "flat", "zero", "plain"):
        for kind in ("original", "flat", "zero"):
            shardckpt.load(target := build(kind, 1), folder / source)
            assert_same(gathered(target), expected[source], f"{source} into {kind}")
            train(target, range(1))


def test_each_kind_resumes_exactly_and_reshards(tmp_path):
    expected = on_ranks(2, save_and_resume, tmp_path)[0]
    for kind in KINDS:
        shardckpt.load(target := build("plain", 1), tmp_path / kind)
        assert_same(gathered(target), expected[kind], kind)
    on_ranks(3, load_each_into_each, tmp_path, expected)


class Normed(torch.optim.Optimizer):
    """Its state is not per element."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for parameter in (each for each in self.param_groups[0]["params"] if each.grad is not None):
            norms = self.state[parameter].setdefault("norms", torch.ones(2, 1))
            parameter -= 0.01 * parameter.grad / norms.add_(parameter.grad.norm()).sum()


def the_unusual(folder):
    for kind in ("original", "flat", "zero"):
        train(first := build(kind, 0, Normed), range(3))
        shardckpt.save(first, folder / kind, step=3)
        shardckpt.resume(second := build(kind, 1, Normed), folder / kind)
        assert train(first, range(3, 6)) == train(second, range(3, 6)), kind
    state = build("flat", 0)
    with pytest.raises(shardckpt.UsageError, match="Put that model in the target too"):
        shardckpt.save({"optimizer": state["optimizer"]}, folder / "no")
    with FSDP.summon_full_params(state["model"]), pytest.raises(shardckpt.UsageError, match="outside summon_full"):
        shardckpt.save(state, folder / "no")


def test_state_that_is_not_per_element_resumes_only_on_the_same_ranks(tmp_path):
    on_ranks(2, the_unusual, tmp_path)
    with pytest.raises(shardckpt.MismatchError, match="saved for each rank by itself"):
        shardckpt.load(build("plain", 1, Normed), tmp_path / "flat")
    shardckpt.load(build("plain", 1, Normed), tmp_path / "zero")
