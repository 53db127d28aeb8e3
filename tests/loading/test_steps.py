"""The count of steps, between optimizers that keep it in different places."""

import pytest
import torch
from support.ranks import on_ranks
from support.setups import Model, build, groups

import shardckpt


class ApexAdam(torch.optim.Optimizer):
    """Has the state of Apex's FusedAdam, which needs CUDA to build: moments, and one count for each group."""

    __module__ = "apex.optimizers.fused_adam"

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01, "bias_correction": True, "betas": (0.9, 0.999), "eps": 1e-8})

    def step(self):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            for parameter in group["params"]:
                self.state[parameter].update(exp_avg=parameter.grad.clone(), exp_avg_sq=parameter.grad.square())


def stepped(target, count):
    for _ in range(count):
        target["model"](torch.arange(6).view(2, 3)).backward()
        target["optimizer"].step()
    return target


def with_optimizer(kind):
    return {"model": (model := Model()), "optimizer": kind(groups(model))}


def test_the_count_moves_between_apex_and_torch(tmp_path):
    shardckpt.save(stepped(with_optimizer(ApexAdam), 3), tmp_path / "apex")
    shardckpt.load(target := with_optimizer(torch.optim.Adam), tmp_path / "apex")
    assert {int(state["step"]) for state in stepped(target, 2)["optimizer"].state.values()} == {5}
    shardckpt.save(target, tmp_path / "torch")
    shardckpt.load(target := with_optimizer(ApexAdam), tmp_path / "torch")
    assert [group["step"] for group in stepped(target, 1)["optimizer"].param_groups] == [6, 6]


class OwnCount(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, momentum=0.9)
        self.defaults["bias_correction"] = True

    def step(self):
        super().step()
        for group in self.param_groups:
            group.update(step=group.get("step", 0) + 1, bias_correction=True)


def test_a_subclass_of_torch_s_optimizers_keeps_a_count_of_its_own(tmp_path):
    shardckpt.save(stepped(with_optimizer(OwnCount), 3), tmp_path)
    shardckpt.load(target := with_optimizer(OwnCount), tmp_path)
    assert [group["step"] for group in stepped(target, 1)["optimizer"].param_groups] == [4, 4]


def from_fused_adam_and_back(root):
    fused = build("zero0+fused", 0)
    fused.train(range(3))
    shardckpt.save(fused.engine, root / "fused")
    expected = fused.train(range(3, 6))
    for kind in ("zero2+fused", "plain"):
        shardckpt.resume((other := build(kind, 1)).target, root / "fused")
        assert other.gathered()["up.weight"]["step"] == 3
        assert other.train([3]) == pytest.approx(expected[:1], rel=1e-4)
    shardckpt.save(other.target, root / "plain", step=4)
    shardckpt.resume((fused := build("zero0+fused", 2)).engine, root / "plain")
    assert fused.train([4, 5]) == pytest.approx(expected[1:], rel=1e-4)


@pytest.mark.slow
@pytest.mark.xdist_group("fused")
def test_the_count_moves_between_fused_adam_at_stage_0_and_torch(tmp_path):
    pytest.importorskip("deepspeed")
    on_ranks(1, from_fused_adam_and_back, tmp_path)
